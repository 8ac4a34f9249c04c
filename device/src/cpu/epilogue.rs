//! Fused expressions, evaluated over runs of a row.

use fearless_simd::prelude::*;
use fearless_simd::{dispatch, f32x16};
use laguna_compiler::plan::{Binary, Expr, Unary};

use super::Inputs;
use super::simd::{LANES, exp};

/// The most columns in a run.
pub(super) const RUN: usize = 128;

/// Some consecutive columns of one row.
#[derive(Clone, Copy)]
pub(super) struct Run<'a> {
    pub row: usize,
    pub first_column: usize,
    /// What the kernel computed: `per_column` results for each column in turn.
    pub results: &'a [f32],
    pub per_column: usize,
}

pub(super) fn evaluate(expr: &Expr, inputs: &Inputs, run: Run, out: &mut [f32]) {
    match expr {
        Expr::Result(_) if run.per_column == 1 => out.copy_from_slice(&run.results[..out.len()]),
        Expr::Result(index) => out
            .iter_mut()
            .zip(run.results.as_chunks::<2>().0)
            .for_each(|(out, pair)| *out = pair[*index]),
        Expr::Load { view, repeat: 1 } => out
            .copy_from_slice(&inputs.buffers.row(*view, run.row)[run.first_column..][..out.len()]),
        Expr::Load { view, repeat } => {
            let (values, repeat) = (inputs.buffers.row::<f32>(*view, run.row), *repeat as usize);
            let (head, rest) = out.split_at_mut(out.len().min(repeat - run.first_column % repeat));
            let spans = [head].into_iter().chain(rest.chunks_mut(repeat));
            spans
                .zip(&values[run.first_column / repeat..])
                .for_each(|(span, &value)| span.fill(value));
        }
        Expr::Constant(constant) => out.fill(*constant),
        Expr::Unary(op, x) => {
            evaluate(x, inputs, run, out);
            match op {
                Unary::Silu => dispatch!(inputs.level, simd => logistic::<_, true>(simd, out)),
                Unary::Sigmoid => dispatch!(inputs.level, simd => logistic::<_, false>(simd, out)),
                Unary::Softplus => once_for_equals(out, |x| x.max(0.0) + (-x.abs()).exp().ln_1p()),
                Unary::Tanh => once_for_equals(out, f32::tanh),
            }
        }
        Expr::Binary(op, a, b) => {
            let others = &mut [0.0; RUN][..out.len()];
            evaluate(a, inputs, run, out);
            evaluate(b, inputs, run, others);
            let pairs = out.iter_mut().zip(others);
            match op {
                Binary::Add => pairs.for_each(|(a, b)| *a += *b),
                Binary::Mul => pairs.for_each(|(a, b)| *a *= *b),
            }
        }
    }
}

/// A head's gate is repeated over all its channels.
fn once_for_equals(values: &mut [f32], function: impl Fn(f32) -> f32) {
    values.chunk_by_mut(|a, b| a == b).for_each(|equals| equals.fill(function(equals[0])));
}

/// The sigmoid, or with `TIMES_X` the SiLU.
#[inline(always)]
fn logistic<S: Simd, const TIMES_X: bool>(simd: S, values: &mut [f32]) {
    let (lines, rest) = values.as_chunks_mut::<LANES>();
    let mut last = [0.0; LANES];
    last[..rest.len()].copy_from_slice(rest);
    for line in lines.iter_mut().chain((!rest.is_empty()).then_some(&mut last)) {
        let x = f32x16::load_array_ref(simd, line);
        let numerator = if TIMES_X { x } else { f32x16::splat(simd, 1.0) };
        (numerator / (exp(-x) + 1.0)).store_array(line);
    }
    rest.copy_from_slice(&last[..rest.len()]);
}
