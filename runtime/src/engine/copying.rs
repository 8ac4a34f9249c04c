//! Fits the copies between the cache's tiers in among the steps.

use std::time::Duration;

use laguna_compiler::plan::Family;
use web_time::Instant;

use super::scheduler::Share;
use super::{Engine, Tier};
use crate::DeviceError;

/// With nothing to run, a step waits so long for copies. Then its caller may bring other requests.
const PATIENCE: Duration = Duration::from_millis(50);

impl Engine {
    /// The next step, and when work on it began.
    pub(super) async fn schedule(&mut self) -> Result<(Instant, Family, Vec<Share>), DeviceError> {
        // Copies may share a queue with steps, and a request starts only between two. So one that waits
        // for copies gets as much time as a prompt's last step did.
        let (called, turn) = (Instant::now(), std::mem::take(&mut self.last_prefill));
        let (mut began, mut patience) = (called, Duration::ZERO);
        loop {
            self.scheduler.catch_up(patience)?;
            if !patience.is_zero() {
                began = Instant::now();
            }
            if self.scheduler.awaits_copies() && called.elapsed() < turn {
                self.start_copies().await?;
                patience = turn.saturating_sub(called.elapsed());
                continue;
            }
            let (family, shares) = self.scheduler.next_step();
            self.start_copies().await?;
            patience = PATIENCE.saturating_sub(called.elapsed());
            if !shares.is_empty() || self.is_idle() || patience.is_zero() {
                return Ok((began, family, shares));
            }
        }
    }

    async fn start_copies(&mut self) -> Result<(), DeviceError> {
        if self.scheduler.cache.has_orders() {
            self.runner.leave_in_flight(0).await?;
            self.scheduler.cache.start_copies();
        }
        Ok(())
    }

    /// If jobs are in flight, the next step does it.
    pub(super) fn start_copies_if_settled(&mut self) {
        if self.runner.is_settled() {
            self.scheduler.cache.start_copies();
        }
    }

    /// Whether pages are on their way between the cache's tiers. A step of an idle engine takes note
    /// of those that have arrived.
    #[doc(hidden)]
    pub fn is_copying(&self) -> bool {
        self.scheduler.cache.is_copying()
    }

    /// Waits for all copies between the cache's tiers.
    #[doc(hidden)]
    pub async fn finish_copies(&mut self) -> Result<(), DeviceError> {
        while self.scheduler.cache.is_copying() {
            self.start_copies().await?;
            self.scheduler.catch_up(PATIENCE)?;
        }
        Ok(())
    }

    /// Leaves an idle engine's cached prefixes only in `tier` and below.
    #[doc(hidden)]
    pub async fn push_down_to(&mut self, tier: Tier) -> Result<(), DeviceError> {
        self.finish_copies().await?;
        if tier == Tier::Host {
            self.scheduler.cache.evict_all();
            self.finish_copies().await?;
        }
        self.scheduler.cache.forget_above(tier);
        Ok(())
    }

    /// Panics if an idle engine whose copies have ended has lost track of a page.
    #[doc(hidden)]
    pub fn audit_cache(&self) {
        self.scheduler.cache.audit();
    }
}
