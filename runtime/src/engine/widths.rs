//! Keeps drafting from changing a token under a driver that compiles each shader its own way.
//!
//! Tiles of 1, 4, 8 and 16 rows are different shaders. Their text has the same order of sums, but WGSL
//! lets a compiler split an `fma` and reassociate, and Metal's has fast math on.

use laguna_compiler::plan::{Family, StepShape};
use laguna_compiler::step::{DECODE_ROWS, MOST_RANKED};
use laguna_compiler::tensors::Role;

use super::runner::Segment;
use super::{Engine, Sampling};
use crate::DeviceError;

const TOKENS: usize = 8;

impl Engine {
    /// Runs the same tokens through each narrow decode plan and the first with the widest tiles. If
    /// any bit differs, no narrow plan is used again. The engine must be idle.
    pub(super) async fn keep_widths_alike(&mut self) -> Result<(), DeviceError> {
        let shapes = self.runner.shapes(Role::Target, Family::Decode);
        let narrow: Vec<_> = shapes.filter(|shape| shape.rows < DECODE_ROWS).collect();
        let wide = self.runner.shape_for(Role::Target, Family::Decode, DECODE_ROWS as usize);
        let traffic = self.runner.experts.traffic;
        let expected = self.score_bits(wide).await?;
        for shape in narrow {
            if self.score_bits(shape).await? != expected {
                tracing::warn!(
                    "this driver rounds steps of {} and {DECODE_ROWS} rows differently, so all steps take the \
                     tiles of {DECODE_ROWS}; that is slower, but drafting and batching change no token",
                    shape.rows
                );
                self.runner.fewest_rows = DECODE_ROWS;
                break;
            }
        }
        self.runner.experts.traffic = traffic;
        Ok(())
    }

    /// The likeliest tokens after each of a fixed few, with the bits of their log-probabilities.
    async fn score_bits(&mut self, shape: StepShape) -> Result<Vec<(u32, u32)>, DeviceError> {
        let (count, vocab) = (TOKENS.min(self.limits.max_model_len), self.limits.vocab_size as u32);
        let mut rng = fastrand::Rng::with_seed(0);
        let tokens: Vec<u32> = (0..count).map(|_| rng.u32(..vocab)).collect();
        let pages = self.pages_up_to(0, count).expect("an idle engine holds any one sequence");
        let cache = &mut self.scheduler.cache;
        let (mut bits, rows) = (Vec::new(), shape.rows as usize);
        for (position, chunk) in (0..).step_by(rows).zip(tokens.chunks(rows)) {
            let mut segment =
                Segment::new(&pages, position, chunk.into(), chunk.len(), Sampling::GREEDY);
            segment.ranked = Some(MOST_RANKED.min(vocab) as usize);
            let pass = self.runner.sample(shape, &[segment], cache, false).await?;
            let scored = pass.drawn.into_iter().flatten().filter_map(|drawn| drawn.logprobs);
            bits.extend(
                scored.flat_map(|it| it.top).map(|(token, logprob)| (token, logprob.to_bits())),
            );
        }
        cache.close(pages);
        Ok(bits)
    }
}
