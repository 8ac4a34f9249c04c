//! Sampling from logits that stay cut across cards, by sorting.

use std::cmp::Reverse;
use std::iter::{repeat, repeat_n};

use bytemuck::{cast_slice, cast_slice_mut};
use laguna_compiler::plan::{Candidate, Elect, Nominate, Nomination, Slices};
use laguna_compiler::step::{DRAWN, NOT_FINITE, Output, StepView};

use super::sample::{
    best_token, floor, likeliest, shape, sortable, sum_of_exponentials, write_scores,
};
use super::{Buffers, Inputs};

pub(super) fn nominate(nominate: &Nominate, inputs: &Inputs, out: &mut Buffers) {
    let Slices { logits, shaped, maxima, first_token, .. } = nominate.slices;
    for (row, output) in inputs.step.outputs.iter().enumerate() {
        let own: &[f32] = inputs.buffers.row(logits, row);
        let shaped = if output.is_shaped() { inputs.buffers.row(shaped, row) } else { own };
        let candidate =
            |token: u32| Candidate { token, logit: own[(token - first_token) as usize] };
        let fill = |places: &mut [Candidate], tokens: &[u32]| {
            places.fill(Candidate::NONE);
            let known = places.iter_mut().zip(tokens).filter(|&(_, &token)| token != NOT_FINITE);
            known.for_each(|(place, &token)| *place = candidate(token));
        };
        let nomination: &mut Nomination =
            &mut cast_slice_mut(out.row_mut::<u32>(nominate.out, row))[0];

        nomination.top = inputs.buffers.row::<u32>(maxima, row).iter().copied().fold(0, u32::max);
        let (ties, tokens) = match largest_logit(nomination.top) {
            Some(largest) => candidates(shaped, first_token, largest, output),
            None => (0, Vec::new()),
        };
        nomination.ties = ties;
        fill(&mut nomination.candidates, &tokens);

        if output.scores != 0 {
            let count = (output.scores as usize - 1).max(1);
            let ranked: Vec<u32> =
                likeliest(own, count).iter().map(|at| first_token + at).collect();
            fill(&mut nomination.likeliest[..count], &ranked);
            let largest = nomination.likeliest[0].logit;
            nomination.mass = match largest {
                f32::NEG_INFINITY => 0.0,
                _ => sum_of_exponentials(own, largest) as f32,
            };
            let scored = own.get(output.scored.wrapping_sub(first_token) as usize);
            nomination.scored = scored.copied().unwrap_or(f32::NEG_INFINITY);
        }
    }
}

/// The logit of a [`Nomination::top`], unless the row is broken or allows no token.
fn largest_logit(top: u32) -> Option<f32> {
    let logit = f32::from_bits(if top >= 1 << 31 { top & !(1 << 31) } else { !top });
    logit.is_finite().then_some(logit)
}

/// A [`Nomination`]'s ties, and the tokens of its candidates.
fn candidates(shaped: &[f32], first_token: u32, largest: f32, output: &Output) -> (u32, Vec<u32>) {
    let finite = (first_token..).zip(shaped.iter().copied()).filter(|(_, logit)| logit.is_finite());
    let Some(last) = (Nomination::top_k(output) as usize).checked_sub(1) else {
        return (1, vec![best_token(finite, largest, output)]);
    };
    let mut ranked: Vec<(u32, f32)> = finite.collect();
    ranked.sort_by_key(|&(_, logit)| Reverse(sortable(logit)));
    let floor = ranked.get(last).map_or(f32::MIN, |&(_, logit)| logit);
    let above = ranked.iter().filter(|&&(_, logit)| logit > floor).map(|&(token, _)| token);
    let tied = ranked.iter().copied().filter(|&(_, logit)| logit == floor);
    let winner = best_token(tied.clone(), largest, output);
    (tied.count() as u32, [winner].into_iter().chain(above).collect())
}

pub(super) fn elect(elect: &Elect, inputs: &Inputs, out: &mut Buffers) {
    for (row, output) in inputs.step.outputs.iter().enumerate() {
        let of_card = |card: u32| -> &Nomination {
            let at = (card * elect.rows.capacity) as usize + row;
            &cast_slice(inputs.buffers.row::<u32>(elect.nominations, at))[0]
        };
        let nominations: Vec<&Nomination> = (0..elect.cards).map(of_card).collect();
        let token = draw(&nominations, output, &inputs.step);
        let stored = out.row_mut::<u32>(elect.out, row);
        stored[0] = token;
        if token != NOT_FINITE && output.scores != 0 {
            score(&nominations, output, token, &mut stored[Elect::SCORES_AT as usize..]);
        }
    }
}

fn draw(nominations: &[&Nomination], output: &Output, step: &StepView) -> u32 {
    let top = nominations.iter().map(|nomination| nomination.top).fold(0, u32::max);
    let Some(largest) = largest_logit(top) else { return NOT_FINITE };
    let mut shaped = Vec::new();
    for nomination in nominations {
        let counts = [nomination.ties as usize].into_iter().chain(repeat(1));
        let listed = nomination.candidates.iter().zip(counts);
        for (candidate, count) in listed.filter(|(candidate, _)| candidate.token != NOT_FINITE) {
            let mut logit = [0.0];
            shape(&[candidate.logit], candidate.token, output, step, &mut logit);
            shaped.extend(repeat_n((candidate.token, logit[0]), count));
        }
    }
    let logits: Vec<f32> = shaped.iter().map(|&(_, logit)| logit).collect();
    let floor = floor(&logits, largest, &Output { top_k: Nomination::top_k(output), ..*output });
    best_token(shaped.into_iter().filter(|&(_, logit)| logit >= floor), largest, output)
}

fn score(nominations: &[&Nomination], output: &Output, drawn: u32, stored: &mut [u32]) {
    let most = |of: fn(&Nomination) -> f32| {
        nominations.iter().map(|nomination| of(nomination)).fold(f32::NEG_INFINITY, f32::max)
    };
    let largest = most(|nomination| nomination.likeliest[0].logit);
    let mass = nominations.iter().map(|nomination| {
        f64::from(nomination.mass) * f64::from(nomination.likeliest[0].logit - largest).exp()
    });
    let scored = if output.scored == DRAWN {
        let mut candidates = nominations.iter().flat_map(|nomination| &nomination.candidates);
        candidates.find(|candidate| candidate.token == drawn).expect("it was nominated").logit
    } else {
        most(|nomination| nomination.scored)
    };
    let count = output.scores as usize - 1;
    let listed = nominations.iter().flat_map(|nomination| &nomination.likeliest[..count]);
    let mut ranked: Vec<(u32, f32)> = listed.map(|each| (each.token, each.logit)).collect();
    ranked.sort_unstable_by_key(|&(token, logit)| (Reverse(sortable(logit)), token));
    write_scores(stored, largest, mass.sum(), scored, ranked.into_iter().take(count));
}
