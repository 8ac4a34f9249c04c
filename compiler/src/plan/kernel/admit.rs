//! Experts that live in host memory, and the slots that a card has for some of them.

use super::Rows;
use crate::format::Format;
use crate::plan::{BufferId, View};

/// Gives slots to the experts that a step has picked in one layer, and copies in those that had
/// none. Where they are more than the slots, the layer's expert matmuls run in several waves, each
/// after one of these.
///
/// It writes [`Places::table`]. An expert that needs a slot takes one that is empty, or else that
/// of the tenant with the lowest score which this wave does not need; the lower slot among equals.
#[derive(Clone, Debug, PartialEq)]
pub struct Admit {
    pub rows: Rows,
    /// A [`Route`](super::Route)'s result, whose first `top_k` slots are routed.
    pub routing: View,
    pub top_k: u32,
    pub layer: Hosted,
    pub ledger: Ledger,
    pub table: BufferId,
    pub wave: u32,
    /// The layer before has this one as its `ahead`.
    pub is_foreseen: bool,
    /// In a step that [streams](Self::streams), it goes on to admit all the experts of this layer,
    /// which may arrive while its own compute.
    pub ahead: Option<Hosted>,
    /// Misses get no slot, and there is one wave: the host writes their pairs of the last matmul.
    pub cpu_computes: bool,
}

impl Admit {
    /// A step that gives an average expert this many rows picks nearly all of them.
    pub const STREAMING_ROWS: u32 = 40;
    /// A score is an expert's share of recent rows, out of this.
    pub const FULL_SCORE: u32 = 1 << 24;
    /// What is left of a score after one row, out of 2^16. It halves in 22 rows.
    pub const DECAY: u32 = (1 << 16) - (1 << 11);

    pub fn streams(&self, rows: u32) -> bool {
        rows * self.top_k >= Self::STREAMING_ROWS * self.layer.experts
    }
}

/// A card's part of one layer's routed experts, one after another in host memory.
#[derive(Clone, Debug, PartialEq)]
pub struct Hosted {
    /// Among all the model's.
    pub index: u32,
    pub experts: u32,
    pub buffer: BufferId,
    /// A multiple of 16.
    pub expert_bytes: u64,
    /// Those of an expert, in their order.
    pub matrices: Vec<HostedMatrix>,
    /// Its first expert's entry in the ledger.
    pub first_entry: u32,
    pub bank: Bank,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct HostedMatrix {
    /// Within an expert, and within a slot.
    pub offset: u64,
    pub rows: u32,
    pub columns: u32,
    /// As the host has it.
    pub format: Format,
    /// That is interleaved, and a slot wants it bundled.
    pub is_rebundled: bool,
}

/// Slots in one buffer, which some layers share.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Bank {
    pub buffer: BufferId,
    pub slots: u32,
    pub slot_bytes: u64,
    /// Its first slot's place among the ledger's tenants.
    pub first_tenant: u32,
}

impl Bank {
    /// A kernel may keep a word for each slot in workgroup memory.
    pub const MOST_SLOTS: u32 = 8192;
}

/// Where things lie in a card's [`BufferId::Ledger`], in words. All zeros is an empty cache.
///
/// It starts with three `u64`: the hits, the misses and the bytes copied so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Ledger {
    /// An entry is one expert of one layer.
    pub entries: u32,
    pub slots: u32,
    /// The most experts in a layer.
    pub widest: u32,
}

impl Ledger {
    /// For each entry, 0 or one more than its slot in its bank.
    pub const SLOTS_AT: u32 = 8;

    pub fn scores_at(self) -> u32 {
        Self::SLOTS_AT + self.entries
    }

    /// For each slot, 0 or one more than its entry.
    pub fn tenants_at(self) -> u32 {
        self.scores_at() + self.entries
    }

    /// For each expert of the present layer, whether it waits for a later wave.
    pub fn pending_at(self) -> u32 {
        self.tenants_at() + self.slots
    }

    /// How many experts the last admission must copy, and for each its number and its slot.
    pub fn copies_at(self) -> u32 {
        self.pending_at() + self.widest
    }

    pub fn words(self) -> u32 {
        self.copies_at() + 1 + 2 * self.widest
    }
}

/// How an expert matmul finds weights that are in slots. Its parts then count slot `s` as expert
/// `routed + 1 + s`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Places {
    /// For each routed expert and then the shared one, what it counts as. That is 0, which no part
    /// has, if this wave leaves it out.
    pub table: BufferId,
    pub slots: u32,
    pub wave: u32,
    /// No expert that was picked is left out.
    pub has_all: bool,
}
