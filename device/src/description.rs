//! What a device says of each of its cards.

use std::time::Duration;

use laguna_compiler::Capabilities;
use laguna_shaders::Tiling;

use crate::deadline::PATIENCE;

/// One card of a device.
#[derive(Clone, Debug)]
pub struct Description {
    pub name: String,
    pub capabilities: Capabilities,
    /// If it runs the WGSL kernels.
    pub tiling: Option<Tiling>,
    pub memory: Memory,
    /// A speed that any sound card of its kind exceeds by far. It only sets deadlines.
    pub least_flops_per_second: f64,
}

impl Description {
    /// How long to wait for so much work before taking the card for dead.
    pub fn patience(&self, flops: u64) -> Duration {
        PATIENCE + Duration::from_secs_f64(flops as f64 / self.least_flops_per_second)
    }
}

/// The cards' names, with those that repeat counted.
pub fn names(cards: &[Description]) -> String {
    let runs = cards.chunk_by(|a, b| a.name == b.name);
    let name = |run: &[Description]| match run.len() {
        1 => run[0].name.clone(),
        count => format!("{count} x {}", run[0].name),
    };
    runs.map(name).collect::<Vec<_>>().join(" + ")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Memory {
    /// The card's own. Where the driver does not tell what is free, all of it is taken to be.
    Dedicated {
        total: u64,
        free: u64,
    },
    /// The host's, as far as it is free.
    Host(u64),
    Unknown,
}

impl Memory {
    #[cfg(feature = "native")]
    pub fn of_host() -> Self {
        let mut system = sysinfo::System::new();
        system.refresh_memory();
        // As in a root that has no /proc, where asking for a container's limit would panic.
        if system.total_memory() == 0 {
            return Self::Unknown;
        }
        // A container's page cache counts as used, though it can be had; so take its whole limit.
        let container = system.cgroup_limits().map_or(u64::MAX, |limits| limits.total_memory);
        match system.available_memory().min(container) {
            0 => Self::Unknown,
            bytes => Self::Host(bytes),
        }
    }

    #[cfg(not(feature = "native"))]
    pub fn of_host() -> Self {
        Self::Unknown
    }

    /// What a model may take of it. `share` leaves the rest to other programs.
    pub fn usable(self, share: f64) -> Option<u64> {
        match self {
            Self::Dedicated { total, free } => {
                let for_driver = DRIVER_BYTES.min(total / 16);
                Some(((total as f64 * share) as u64).min(free).saturating_sub(for_driver))
            }
            Self::Host(bytes) => Some((bytes as f64 * share) as u64),
            Self::Unknown => None,
        }
    }

    /// The part of one of `sharers` cards that are the same memory.
    pub fn divided(self, sharers: u64) -> Self {
        match self {
            Self::Dedicated { total, free } => {
                Self::Dedicated { total: total / sharers, free: free / sharers }
            }
            Self::Host(bytes) => Self::Host(bytes / sharers),
            Self::Unknown => Self::Unknown,
        }
    }
}

/// What a driver needs on a card for itself: its context, compiled kernels and graphs.
const DRIVER_BYTES: u64 = 512 << 20;
