//! Whether asking for weights ahead of their launch pays on these cards.

use laguna_compiler::plan::{Kernel, Launch};

use super::Engine;
use crate::DeviceError;

/// A sliding layer's attention takes its usual time from here on.
const CONTEXT: usize = 512;

impl Engine {
    /// Times a step of one row both ways, and keeps the faster. No result depends on it.
    pub(super) async fn choose_prefetching(&mut self) -> Result<(), DeviceError> {
        let prefetches = |launch: &Launch| match &launch.kernel {
            Kernel::Sum(sum) => sum.terms.iter().any(|term| !term.prefetch.is_empty()),
            Kernel::Attention(attention) => !attention.prefetch.is_empty(),
            _ => false,
        };
        if !self.is_idle() || !self.runner.plans().flat_map(|plan| &plan.launches).any(prefetches) {
            return Ok(());
        }
        let mut times = Vec::new();
        for is_on in [false, true] {
            self.runner.encoder.prefetch = is_on;
            let timing = self.time_step(1, CONTEXT.min(self.limits.max_model_len)).await?;
            times.extend(timing.map(|timing| timing.time));
        }
        if let [without, with] = times[..] {
            self.runner.encoder.prefetch = with < without;
            let verb = if with < without { "prefetching" } else { "not prefetching" };
            tracing::info!(
                "{verb} weights: a step took {with:.2?} with it and {without:.2?} without"
            );
        }
        Ok(())
    }
}
