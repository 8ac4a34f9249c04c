//! The CPU device: the reference for every kernel, and the fallback where there is no GPU.
//!
//! Each row is computed by itself, in an order that neither the step nor the thread count affects.

mod attention;
mod buffers;
pub(super) mod cache;
mod device;
mod election;
mod epilogue;
mod float;
mod instructions;
mod integer;
mod matmul;
mod processor;
mod routing;
mod rowwise;
mod sample;
mod simd;
mod worker;

use buffers::Buffers;
pub use device::Cpu;
use fearless_simd::Level;
pub use instructions::Instructions;
use laguna_compiler::plan::Rows;
use laguna_compiler::step::StepView;
pub(crate) use processor::{Processor, Stage};

/// What a kernel may read.
struct Inputs<'a> {
    buffers: &'a Buffers,
    step: StepView<'a>,
    level: Level,
}

impl Inputs<'_> {
    fn active(&self, rows: Rows) -> usize {
        rows.slots as usize
            * if rows.outputs { self.step.outputs.len() } else { self.step.rows.len() }
    }

    /// The input row that a result's row comes from.
    fn source_row(&self, row: usize, select_outputs: bool) -> usize {
        if select_outputs { self.step.outputs[row].row as usize } else { row }
    }
}

/// How many tasks of so many multiplications are worth handing to another thread.
fn grain(work: usize) -> usize {
    (1_usize << 16).div_ceil(work.max(1))
}

/// A dot product in an order that is fixed and that the compiler can vectorise.
fn dot(a: &[f32], b: &[f32]) -> f32 {
    const LANES: usize = 16;
    let ((a_chunks, a_rest), (b_chunks, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut sums = [0.0; LANES];
    for (a, b) in a_chunks.iter().zip(b_chunks) {
        for lane in 0..LANES {
            sums[lane] += a[lane] * b[lane];
        }
    }
    sums.iter().sum::<f32>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f32>()
}

fn normalise(x: &mut [f32], weight: &[f32], eps: f32) {
    let scale = (dot(x, x) / x.len() as f32 + eps).sqrt().recip();
    x.iter_mut().zip(weight).for_each(|(x, weight)| *x *= scale * weight);
}
