//! Narrowing: where inputs may be rounded, a prefill matmul gets room for its input in 16 bits.
//!
//! It follows fusion, which would otherwise take that room for a second result.

use super::{Context, Schedule, Task};
use crate::CompileError;
use crate::ir::Graph;
use crate::models::routers;
use crate::plan::{BufferId, Family, Kernel, NarrowedRow};
use crate::tensors::MatrixId;

/// With one product, smaller tiles would ask more of L2 than it can give.
const MOST_TILE_ROWS: u32 = 128;

impl Context<'_> {
    pub(super) fn narrows(&self, card: usize) -> bool {
        self.options.round_inputs && self.cards[card].fast.rounds_prefill
    }
}

/// For experts that get so many rows on average. Spare rows of their tiles cost no products, and a
/// second tile reads the weights again. So there is room for half as many more.
pub(super) fn expert_tile_rows(mean: u32) -> u32 {
    (mean + mean / 2).next_power_of_two().clamp(MOST_TILE_ROWS / 4, MOST_TILE_ROWS)
}

pub(super) fn narrow(
    Schedule { tasks, sizes, .. }: &mut Schedule,
    graph: &Graph,
    context: Context,
) -> Result<(), CompileError> {
    let routers: Vec<MatrixId> = routers(graph).collect();
    for Task { launch, stack } in tasks.iter_mut().filter(|task| context.narrows(task.launch.card))
    {
        let Kernel::Matmul(matmul) = &mut launch.kernel else { continue };
        // A small error in a router picks another expert.
        let routes = stack[0].iter().any(|matrix| routers.contains(matrix));
        if matmul.family != Family::Prefill || routes {
            continue;
        }
        let formats = stack.iter().flatten().map(|&matrix| context.format(matrix));
        let row = NarrowedRow::new(matmul.weights.columns, formats);
        let bytes = 4 * u64::from(matmul.input_rows().total()) * u64::from(row.words());
        if bytes > context.cards[launch.card].max_binding_bytes {
            return Err(CompileError::StepTooLarge(matmul.rows.capacity));
        }
        matmul.narrowed = Some(BufferId::Scratch(sizes.len() as u32));
        sizes.push((launch.card, bytes));
        if matmul.experts.is_none() && matmul.rows.capacity > matmul.tile_rows {
            matmul.tile_rows = MOST_TILE_ROWS;
        }
    }
    Ok(())
}
