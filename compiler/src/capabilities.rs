//! What the compiler knows of a card. Each backend states it for each of its cards.

use crate::plan::Cost;

/// A card's limits and features, and how its kernels want their work divided.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capabilities {
    /// The largest buffer that a kernel can bind.
    pub max_binding_bytes: u64,
    /// Weights and the cache are cut into buffers of this size. It is `max_binding_bytes`, unless
    /// lowered to exercise the cuts; then a buffer is larger only where it cannot be cut further.
    pub split_bytes: u64,
    /// Buffers that one kernel can bind; at least 8.
    pub max_bindings: u32,
    pub workgroup_bytes: u32,
    /// Workgroups along one axis of a launch. Kernels put a step's rows on one.
    pub max_grid: u32,
    /// Iterations that one invocation may make in all of its loops together.
    pub max_loop_iterations: u32,
    /// The most work that can be queued in one piece without a driver's watchdog resetting the card.
    pub longest_submission: Cost,
    /// It runs a [`Sum`](crate::plan::Sum) with the other cards that do.
    pub sums: bool,
    /// It can run two prefill steps at once, given the [twins](crate::plan::BufferId::twin) of
    /// their buffers.
    pub overlaps_prefill: bool,
    /// It can round a matmul's input to 8 bits and multiply integers, given weights that are
    /// [interleaved](crate::format::Order::Interleaved).
    pub integer_products: bool,
    /// A decode matmul of several rows reads quantised weights faster if its input has been
    /// [arranged](crate::plan::ArrangedRow).
    pub arranges_inputs: bool,
    /// Attention passes each block of keys and values through workgroup memory, if that has room.
    pub stages_keys: bool,
    pub fast: FastPaths,
    pub blocking: Blocking,
}

/// Forms of kernels that a card may have beside the plain ones. Each can be turned off by itself.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FastPaths {
    /// In decode, attention makes its queries, writes the cache and merges its splits.
    pub joins_attention: bool,
    /// In a step of one row, attention does the first two of those.
    pub joins_spans: bool,
    /// In decode, a router's launch picks the experts and groups the rows.
    pub joins_router: bool,
    /// In decode, the experts' last launch adds up their slots, however many rows it has.
    pub joins_combine: bool,
    /// Where inputs may be rounded, attention takes queries and weights in f16.
    pub rounds_attention: bool,
    /// Where inputs may be rounded, a prefill matmul takes one product of 16-bit numbers.
    pub rounds_prefill: bool,
    /// Where inputs may be rounded, any other matmul multiplies quantised weights by 8-bit integers.
    pub integer_dots: bool,
    /// Logits stay on the cards that made them.
    pub samples_slices: bool,
    /// Launches that leave memory idle ask for the next weights.
    pub prefetches: bool,
    /// It runs an [`Admit`](crate::plan::Admit) by itself, reading host memory. Else the host does.
    pub fetches_experts: bool,
}

impl FastPaths {
    pub const NONE: Self = Self {
        joins_attention: false,
        joins_spans: false,
        joins_router: false,
        joins_combine: false,
        rounds_attention: false,
        rounds_prefill: false,
        integer_dots: false,
        samples_slices: false,
        prefetches: false,
        fetches_experts: false,
    };

    /// Each with its name.
    pub fn each_mut(&mut self) -> [(&'static str, &mut bool); 10] {
        [
            ("joins_attention", &mut self.joins_attention),
            ("joins_spans", &mut self.joins_spans),
            ("joins_router", &mut self.joins_router),
            ("joins_combine", &mut self.joins_combine),
            ("rounds_attention", &mut self.rounds_attention),
            ("rounds_prefill", &mut self.rounds_prefill),
            ("integer_dots", &mut self.integer_dots),
            ("samples_slices", &mut self.samples_slices),
            ("prefetches", &mut self.prefetches),
            ("fetches_experts", &mut self.fetches_experts),
        ]
    }
}

impl Capabilities {
    /// No optional feature, and no limit but those of a plan itself, which counts a buffer's words
    /// and several words for each row in 32 bits.
    pub const fn unlimited(blocking: Blocking) -> Self {
        let max_binding_bytes = (4 << 32) - 16;
        Self {
            max_binding_bytes,
            split_bytes: max_binding_bytes,
            max_bindings: u32::MAX,
            workgroup_bytes: u32::MAX,
            max_grid: 1 << 24,
            max_loop_iterations: u32::MAX,
            longest_submission: Cost::UNLIMITED,
            sums: false,
            overlaps_prefill: false,
            integer_products: false,
            arranges_inputs: false,
            stages_keys: false,
            fast: FastPaths::NONE,
            blocking,
        }
    }

    /// With weights and the cache in buffers of at most `bytes`, if that is less than now.
    #[must_use]
    pub fn split_at(self, bytes: u64) -> Self {
        Self { split_bytes: self.split_bytes.min(bytes), ..self }
    }
}

/// How the passes divide a step's rows and keys among workgroups. It changes speed and rounding,
/// never meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Blocking {
    /// The most rows in a tile of the decode matmul: of a dense one, and of one expert.
    pub decode_rows: u32,
    pub expert_rows: u32,
    /// Prefill passes its operands through workgroup memory. Where that is no nearer than any other
    /// memory, the decode matmul is faster and takes its place.
    pub staged_prefill: bool,
    /// Rows in a tile of a matmul in prefill: 16, 32 or 64 if it is staged, and else 2 to 16.
    pub prefill_rows: u32,
    /// Keys that attention scores at a time.
    pub key_block: u32,
    /// Query vectors (rows times heads of a group) that a workgroup of attention aims to hold.
    pub queries: u32,
    /// Workgroups that share the keys of a full-attention layer in decode.
    pub splits: u32,
    /// Where a layer has few KV heads, it takes more splits, to reach this many workgroups.
    pub attention_workgroups: u32,
    /// In prefill, attention splits its keys only to reach about this many workgroups.
    pub prefill_workgroups: u32,
    /// For attention that shares its workgroups out by queries, not by rows.
    pub query_runs: Option<QueryRuns>,
}

/// A workgroup of attention takes any run of a tile's queries, and reads only the keys that those
/// see. So tiles need not be sized for a workgroup.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct QueryRuns {
    /// The `key_block` of a sliding layer in decode, whose few keys should reach many workgroups.
    pub window_key_block: u32,
}
