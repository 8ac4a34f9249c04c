//! A program: the plans of a model for a few step shapes, and the buffers that they share.

use std::collections::BTreeMap;

use crate::PageMap;
use crate::plan::{BufferId, Plan};
use crate::step::Encoder;
use crate::tensors::Shard;

/// Parts of a checkpoint's matrices, to be written to a weight buffer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Upload {
    pub card: usize,
    pub buffer: BufferId,
    pub offset: u64,
    /// One, or two of the same shape and format whose rows alternate.
    pub shards: Vec<Shard>,
}

#[derive(Clone, Debug)]
pub struct Program {
    /// For each card, every buffer that a plan binds, with its bytes: a multiple of 16.
    pub buffers: Vec<BTreeMap<BufferId, u64>>,
    /// For each card, the bytes that each page of the full-attention pool takes there.
    pub page_bytes: Vec<u64>,
    pub page_map: PageMap,
    pub uploads: Vec<Upload>,
    pub plans: Vec<Plan>,
    /// For the step buffer that the plans share.
    pub encoder: Encoder,
}

/// Bytes of memory, by use.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Footprint {
    pub weights: u64,
    pub cache: u64,
    pub workspace: u64,
    /// For the experts that live in host memory.
    pub slots: u64,
    /// Those experts. All else is the device's.
    pub host: u64,
}

impl Footprint {
    pub fn of<'a>(buffers: impl IntoIterator<Item = (&'a BufferId, &'a u64)>) -> Self {
        let mut footprint = Self::default();
        for (id, bytes) in buffers {
            *match id {
                BufferId::Weights(_) | BufferId::Vector(_) | BufferId::Grids => {
                    &mut footprint.weights
                }
                BufferId::Cache(_) | BufferId::PageTable(_) => &mut footprint.cache,
                BufferId::Step
                | BufferId::Scratch(_)
                | BufferId::Twin(_)
                | BufferId::Ledger
                | BufferId::Places(_) => &mut footprint.workspace,
                BufferId::Slots(_) => &mut footprint.slots,
                BufferId::Host(_) => &mut footprint.host,
            } += bytes;
        }
        footprint
    }

    /// On the device.
    pub fn total(self) -> u64 {
        self.weights + self.cache + self.workspace + self.slots
    }
}

impl Program {
    /// Of all cards together.
    pub fn footprint(&self) -> Footprint {
        Footprint::of(self.buffers.iter().flatten())
    }
}
