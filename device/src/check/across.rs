//! The launches that involve several cards, on the processors that stand for those.

use bytemuck::cast_slice_mut;
use laguna_compiler::plan::{Epilogue, Exchange, Expr, Kernel, Map, Sum, Term, View};

use crate::cpu::Processor;

pub(super) fn exchange(cpus: &mut [Processor], exchange: &Exchange) {
    let mut words = Vec::new();
    for piece in &exchange.sources {
        words.extend_from_slice(&cpus[piece.card].words(piece.buffer)[..piece.words as usize]);
    }
    for &(card, buffer) in &exchange.destinations {
        cpus[card].words(buffer)[..words.len()].copy_from_slice(&words);
    }
}

/// It only makes inputs for later launches, so it need not round as a transport does.
pub(super) fn sum(cpus: &mut [Processor], sum: &Sum) {
    let mut totals = vec![0.0_f32; (sum.rows.total() * sum.terms[0].part.stride) as usize];
    for term in &sum.terms {
        let part: &[f32] = cast_slice_mut(cpus[term.card].words(term.part.buffer));
        totals.iter_mut().zip(part).for_each(|(total, value)| *total += value);
    }
    for Term { card, part, epilogue, .. } in &sum.terms {
        cast_slice_mut(cpus[*card].words(part.buffer))[..totals.len()].copy_from_slice(&totals);
        let epilogue = Epilogue { expr: loading(&epilogue.expr, *part), out: epilogue.out };
        cpus[*card].launch(&Kernel::Map(Map { rows: sum.rows, source: None, epilogue }));
    }
}

/// `expr`, with its result loaded from `view`.
fn loading(expr: &Expr, view: View) -> Expr {
    match expr {
        Expr::Result(_) => Expr::load(view),
        Expr::Unary(op, x) => Expr::unary(*op, loading(x, view)),
        Expr::Binary(op, a, b) => Expr::binary(*op, loading(a, view), loading(b, view)),
        Expr::Load { .. } | Expr::Constant(_) => expr.clone(),
    }
}
