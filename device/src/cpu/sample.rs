//! Sampling, by sorting: the plain form of what the shader does with histograms.

use std::cmp::Reverse;

use laguna_compiler::plan::{Sample, Score, Slices};
use laguna_compiler::step::{DRAWN, NOT_FINITE, Output, StepView};
use rayon::prelude::*;

use super::{Buffers, Inputs};

/// An integer that sorts like the float, with both zeros equal.
pub(super) fn sortable(value: f32) -> u32 {
    let bits = value.to_bits();
    if bits > 1 << 31 { !bits } else { bits | 1 << 31 }
}

/// Minus infinity is allowed: it rules a token out.
fn is_broken(logit: f32) -> bool {
    logit.is_nan() || logit == f32::INFINITY
}

/// As in [`Slices::maxima`].
fn key(logit: f32) -> u32 {
    if is_broken(logit) { u32::MAX } else { sortable(logit) }
}

pub(super) fn slice_max(slices: &Slices, inputs: &Inputs, out: &mut Buffers) {
    let maxima = |logits: &[f32]| -> Vec<u32> {
        let slices = logits.chunks(slices.slice as usize);
        slices.map(|slice| slice.iter().copied().map(key).max().unwrap_or(0)).collect()
    };
    for (row, output) in inputs.step.outputs.iter().enumerate() {
        let logits = inputs.buffers.row::<f32>(slices.logits, row);
        let found = if output.is_shaped() {
            let shaped = out.row_mut::<f32>(slices.shaped, row);
            shape(logits, slices.first_token, output, &inputs.step, shaped);
            maxima(shaped)
        } else {
            maxima(logits)
        };
        out.row_mut::<u32>(slices.maxima, row).copy_from_slice(&found);
    }
}

/// Of the tokens from `first_token` on. A logit that is not finite stays as it is, so that no mask
/// can hide a broken row.
pub(super) fn shape(
    logits: &[f32],
    first_token: u32,
    output: &Output,
    step: &StepView,
    shaped: &mut [f32],
) {
    shaped.copy_from_slice(logits);
    for edit in [output.edits, output.own_edits].into_iter().flat_map(|list| step.edits(list)) {
        let at = edit.token().wrapping_sub(first_token) as usize;
        let Some(&logit) = logits.get(at) else { continue };
        let factor = if edit.is_seen() { output.repetition[usize::from(logit > 0.0)] } else { 1.0 };
        shaped[at] = logit.mul_add(factor, edit.addend);
    }
    for (token, logit) in (first_token..).zip(shaped) {
        if logit.is_finite() && !step.allows(output, token) {
            *logit = f32::NEG_INFINITY;
        }
    }
}

pub(super) fn score(score: &Score, inputs: &Inputs, out: &mut Buffers) {
    let rows = out.get_mut::<u32>(score.out.buffer).par_chunks_mut(score.out.stride as usize);
    rows.zip(inputs.step.outputs).enumerate().for_each(|(row, (stored, output))| {
        let drawn = inputs.buffers.row::<u32>(score.tokens, row)[0];
        if output.scores == 0 || drawn == NOT_FINITE {
            return;
        }
        let logits = inputs.buffers.row::<f32>(score.logits, row);
        let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
        let scored = if output.scored == DRAWN { drawn } else { output.scored };
        let ranked = likeliest(logits, output.scores as usize - 1).into_iter();
        write_scores(
            &mut stored[score.out.offset as usize..],
            largest,
            sum_of_exponentials(logits, largest),
            logits[scored as usize],
            ranked.map(|token| (token, logits[token as usize])),
        );
    });
}

pub(super) fn sum_of_exponentials(logits: &[f32], largest: f32) -> f64 {
    logits.iter().map(|logit| f64::from((logit - largest).exp())).sum()
}

/// A row of a [`Score`], from the logits of the `scored` token and of the `ranked` ones.
pub(super) fn write_scores(
    stored: &mut [u32],
    largest: f32,
    mass: f64,
    scored: f32,
    ranked: impl Iterator<Item = (u32, f32)>,
) {
    let logprob = |logit: f32| (logit - largest - mass.ln() as f32).max(Score::LOWEST).to_bits();
    stored[0] = logprob(scored);
    for (pair, (token, logit)) in stored[1..].chunks_mut(2).zip(ranked) {
        pair.copy_from_slice(&[token, logprob(logit)]);
    }
}

pub(super) fn likeliest(logits: &[f32], count: usize) -> Vec<u32> {
    let Some(last) = count.min(logits.len()).checked_sub(1) else { return Vec::new() };
    let rank = |&token: &u32| (Reverse(sortable(logits[token as usize])), token);
    let mut tokens: Vec<u32> = (0..logits.len() as u32).collect();
    tokens.select_nth_unstable_by_key(last, rank);
    tokens.truncate(count);
    tokens.sort_unstable_by_key(rank);
    tokens
}

pub(super) fn sample(sample: &Sample, inputs: &Inputs, out: &mut Buffers) {
    let Slices { logits, shaped, slice, maxima, .. } = sample.slices;
    let rows = out.get_mut::<u32>(sample.out.buffer).par_chunks_mut(sample.out.stride as usize);
    rows.zip(inputs.step.outputs).enumerate().for_each(|(row, (stored, output))| {
        let logits = inputs.buffers.row(if output.is_shaped() { shaped } else { logits }, row);
        let maxima = inputs.buffers.row(maxima, row);
        let rank = if output.temperature == 0.0 { 1 } else { output.top_k as usize };
        let (tokens, logits) = contenders(logits, slice, maxima, rank);
        stored[sample.out.offset as usize] = draw(&tokens, &logits, output);
    });
}

/// Some tokens in ascending order, and their logits: at least the `rank` best and their equals, and
/// any that is broken. A rank of 0 gives all.
fn contenders(logits: &[f32], slice: u32, maxima: &[u32], rank: usize) -> (Vec<u32>, Vec<f32>) {
    let least = match (1..=maxima.len()).contains(&rank) {
        true => *maxima.to_vec().select_nth_unstable(maxima.len() - rank).1,
        false => 0,
    };
    let slices = (0..).step_by(slice as usize).zip(logits.chunks(slice as usize)).zip(maxima);
    let slices = slices.filter(|&(_, &largest)| largest >= least);
    let tokens = slices.flat_map(|((first, logits), _)| (first..).zip(logits.iter().copied()));
    tokens.filter(|&(_, logit)| key(logit) >= least).unzip()
}

fn draw(tokens: &[u32], logits: &[f32], output: &Output) -> u32 {
    let largest = logits.iter().copied().fold(f32::NEG_INFINITY, f32::max);
    if largest == f32::NEG_INFINITY || logits.iter().copied().any(is_broken) {
        return NOT_FINITE;
    }
    let floor = floor(logits, largest, output);
    let all = tokens.iter().copied().zip(logits.iter().copied());
    best_token(all.filter(|&(_, logit)| logit >= floor), largest, output)
}

/// The winner among some tokens and their logits, and the lower id among equals.
pub(super) fn best_token(
    kept: impl Iterator<Item = (u32, f32)>,
    largest: f32,
    output: &Output,
) -> u32 {
    let score = |token, logit: f32| {
        if output.temperature == 0.0 {
            0.0
        } else {
            (logit - largest) / output.temperature + gumbel(output.noise_key, token)
        }
    };
    let best = kept.min_by_key(|&(token, logit)| (Reverse(sortable(score(token, logit))), token));
    best.map_or(NOT_FINITE, |(token, _)| token)
}

/// The lowest logit that top-k, top-p and min-p leave, applied in that order.
pub(super) fn floor(logits: &[f32], largest: f32, output: &Output) -> f32 {
    if output.temperature == 0.0 {
        return largest;
    }
    let descending = |a: &f32, b: &f32| b.total_cmp(a);
    let mut floor = f32::MIN;
    if (1..logits.len()).contains(&(output.top_k as usize)) {
        floor = floor
            .max(*logits.to_vec().select_nth_unstable_by(output.top_k as usize - 1, descending).1);
    }
    if output.top_p < 1.0 {
        let mut kept: Vec<f32> = logits.iter().copied().filter(|&logit| logit >= floor).collect();
        kept.sort_unstable_by(descending);
        let weight = |logit: f32| f64::from((logit - largest) / output.temperature).exp();
        let mut missing =
            f64::from(output.top_p) * kept.iter().map(|&logit| weight(logit)).sum::<f64>();
        let last = kept.iter().find(|&&logit| {
            missing -= weight(logit);
            missing <= 0.0
        });
        floor = last.copied().unwrap_or(floor);
    }
    floor.max(largest + output.temperature * output.min_p.ln())
}

/// A bijection of 32-bit words in which each input bit flips about half of the output's.
fn mix_bits(x: u32) -> u32 {
    let x = (x ^ (x >> 16)).wrapping_mul(0x7feb_352d);
    let x = (x ^ (x >> 15)).wrapping_mul(0x846c_a68b);
    x ^ (x >> 16)
}

fn gumbel(key: [u32; 2], token: u32) -> f32 {
    let bits = mix_bits(mix_bits(token.wrapping_add(key[0])) ^ key[1]);
    let uniform = ((bits as f32 + 0.5) / 2_f32.powi(32)).min(1.0_f32.next_down());
    -(-(-uniform).ln_1p()).ln()
}
