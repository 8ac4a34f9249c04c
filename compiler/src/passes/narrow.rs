//! Narrowing: a matmul gets the form of its input that the card is fastest with, and room for that.
//!
//! It follows fusion, which would otherwise take that room for a second result.

use super::{Context, Schedule, Task};
use crate::CompileError;
use crate::format::Format;
use crate::ir::Graph;
use crate::models::routers;
use crate::plan::{ArrangedRow, BufferId, Family, Kernel, NarrowedRow};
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
    for Task { launch, stack } in tasks {
        let Kernel::Matmul(matmul) = &mut launch.kernel else { continue };
        let (card, columns) = (&context.cards[launch.card], matmul.weights.columns);
        let formats = || stack.iter().flatten().map(|&matrix| context.format(matrix));
        // A small error in a router picks another expert.
        let routes = stack[0].iter().any(|matrix| routers.contains(matrix));
        let (input_rows, capacity) = (matmul.input_rows().total(), matmul.rows.capacity);
        let mut room = |row_bytes: u32| {
            let bytes = u64::from(input_rows) * u64::from(row_bytes);
            if bytes > card.max_binding_bytes {
                return Err(CompileError::StepTooLarge(capacity));
            }
            sizes.push((launch.card, bytes));
            Ok(Some(BufferId::Scratch(sizes.len() as u32 - 1)))
        };

        if matmul.family == Family::Prefill && context.narrows(launch.card) && !routes {
            matmul.narrowed = room(4 * NarrowedRow::new(columns, formats()).words())?;
            if matmul.experts.is_none() && capacity > matmul.tile_rows {
                matmul.tile_rows = MOST_TILE_ROWS;
            }
            continue;
        }
        let may_round = context.options.round_inputs && card.fast.integer_dots && !routes;
        matmul.integers = may_round && formats().any(Format::takes_integers);
        let is_arranged = match matmul.family {
            // For one row, a launch more would cost more than each workgroup's doing the same.
            Family::Decode => {
                card.arranges_inputs
                    && capacity > 1
                    && formats().any(|format| matches!(format, Format::Quantised(_)))
            }
            Family::Prefill => matmul.integers,
        };
        if is_arranged {
            matmul.arranged =
                room(16 * ArrangedRow::new(columns, matmul.integers, formats()).words())?;
        }
    }
    Ok(())
}
