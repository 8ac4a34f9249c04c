//! Where experts live in host memory: what is left of a card goes to a streamed step, and to slots.

use laguna_compiler::config::Mlp;
use laguna_compiler::{CompileError, Footprint, Options, Program};

use super::Fitting;

/// A step of S with this many rows computes for longer than the copies of its experts take, on a card
/// that lacks this share of them.
const STREAMED: (f64, f64) = (8192.0, 0.75);
/// That step's values and windows may take one part in so many of what is left.
const STREAMED_PART: i64 = 4;

impl Fitting<'_> {
    /// For cards that hold this share of the experts. A chunk's size that was asked for is a limit.
    pub(super) fn streamed_rows(&self, options: &Options, resident: f64) -> u32 {
        if self.settings.max_num_batched_tokens != 0 {
            return 0;
        }
        let slots = self.blueprint.config.layers.iter().map(|layer| match layer.mlp {
            Mlp::Sparse(experts) => experts.top_k + 1,
            Mlp::Dense { .. } => 1,
        });
        let grid =
            self.cards.iter().map(|card| card.capabilities.max_grid).fold(u32::MAX, u32::min);
        let wanted = (STREAMED.0 * ((1.0 - resident) / STREAMED.1).min(1.0)) as u32;
        let rows =
            wanted.next_multiple_of(options.prefill_rows).min(grid / slots.fold(1, u32::max));
        rows - rows % options.prefill_rows
    }

    /// On a lean rung that offloads, `least` fits, with the fewest slots. Any other is left as it is.
    pub(super) fn fill_with_slots(
        &self,
        least: (Options, Program),
        compile: impl Fn(&Options) -> Result<Program, CompileError>,
    ) -> Result<(Options, Program), CompileError> {
        let (mut options, mut program) = least;
        let hosted = program.footprint().host;
        if !self.is_lean || hosted == 0 {
            return Ok((options, program));
        }
        let before = self.spare(&program);
        let resident =
            (before.iter().sum::<i64>() as f64 / hosted as f64).min(options.offload.most_share);
        let mut wider = options.clone();
        wider.offload.streamed_rows = self.streamed_rows(&options, resident);
        for rows in wider.streamed_sizes() {
            wider.offload.streamed_rows = rows;
            wider.pages[1] = options.pages[1].max(self.sliding_size(&wider).least);
            let Ok(tried) = compile(&wider) else { continue };
            let mut spare = self.spare(&tried).into_iter().zip(&before);
            if spare.all(|(after, before)| before - after <= before / STREAMED_PART)
                && self.room(&tried, &wider).is_some_and(|room| room.holds(wider.pages))
            {
                (options, program) = (wider, tried);
                break;
            }
        }
        // More slots also take a little more of the ledger, and other launches.
        loop {
            let slots = program.buffers.iter().map(|buffers| Footprint::of(buffers).slots);
            let room = slots
                .zip(self.spare(&program))
                .map(|(slots, spare)| slots.saturating_add_signed(spare));
            let most =
                options.offload.slot_bytes.iter().copied().chain(std::iter::repeat(u64::MAX));
            options.offload.slot_bytes =
                room.zip(most).map(|(room, most)| room.min(most)).collect();
            program = compile(&options)?;
            if self.spare(&program).iter().all(|&spare| spare >= 0) {
                return Ok((options, program));
            }
        }
    }

    /// For each card.
    fn spare(&self, program: &Program) -> Vec<i64> {
        let totals = program.buffers.iter().map(|buffers| Footprint::of(buffers).total());
        totals.enumerate().map(|(card, total)| self.usable(card) as i64 - total as i64).collect()
    }
}
