//! What the compiler knows of a device.

use crate::step::DECODE_ROWS;

/// A device's limits, and the tile sizes that suit it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Target {
    /// The largest buffer that a kernel can bind.
    pub max_binding_bytes: u64,
    /// Weights and the cache are cut into buffers of this size. It is `max_binding_bytes`, unless
    /// lowered to exercise the cuts; then a buffer is larger only where it cannot be cut further.
    pub split_bytes: u64,
    /// Storage buffers that one kernel can bind; at least 8.
    pub max_bindings: u32,
    pub workgroup_bytes: u32,
    /// The cards can add a value up among themselves, in an order of their own.
    pub all_reduce: bool,
    /// It can round a matmul's input to 8 bits and multiply integers, given weights that are
    /// [interleaved](crate::format::Order::Interleaved).
    pub integer_products: bool,
    pub tiling: Tiling,
}

impl Target {
    /// Vulkan and DX12 bind no more than this, and shaders index with 32 bits.
    pub const LARGEST_BINDING: u64 = 1 << 31;

    /// A desktop GPU: what `plan` assumes when no device is named.
    pub const DESKTOP: Self = Self {
        max_binding_bytes: Self::LARGEST_BINDING,
        split_bytes: Self::LARGEST_BINDING,
        max_bindings: 16,
        workgroup_bytes: 32 << 10,
        all_reduce: false,
        integer_products: false,
        tiling: Tiling::GPU,
    };

    /// The limits that every WebGPU device offers.
    pub const WEBGPU: Self = Self {
        max_binding_bytes: 128 << 20,
        split_bytes: 128 << 20,
        max_bindings: 8,
        workgroup_bytes: 16 << 10,
        all_reduce: false,
        integer_products: false,
        tiling: Tiling::GPU,
    };

    /// What two cards can both run. Any card can run a plan in another's tiles.
    pub fn shared_with(self, other: Self) -> Self {
        Self {
            max_binding_bytes: self.max_binding_bytes.min(other.max_binding_bytes),
            split_bytes: self.split_bytes.min(other.split_bytes),
            max_bindings: self.max_bindings.min(other.max_bindings),
            workgroup_bytes: self.workgroup_bytes.min(other.workgroup_bytes),
            all_reduce: self.all_reduce && other.all_reduce,
            integer_products: self.integer_products && other.integer_products,
            tiling: self.tiling,
        }
    }
}

/// The parameters of the kernel templates. They change speed and rounding, never meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    /// Threads in a workgroup of the decode matmul and of the row-wise kernels; a power of two.
    pub threads: u32,
    /// The most threads that share one dot product or norm; a power of two.
    pub lanes: u32,
    /// Lanes add up by subgroup shuffles. Needs subgroups of at least `lanes` threads.
    pub subgroups: bool,
    /// The most rows in a tile of the decode matmul: of a dense one, and of one expert.
    pub decode_rows: u32,
    pub expert_rows: u32,
    /// The decode matmul's inner loop is unrolled until the rows of its tile take this many groups
    /// of four columns in all; a power of two.
    pub unroll: u32,
    /// A thread that has its rows of weights to itself first runs through them once, to bring them
    /// into the cache. A CPU's prefetcher does not follow the 32 rows of eight threads.
    pub prefetch: bool,
    /// Prefill passes its operands through workgroup memory. Where that is no nearer than any other
    /// memory, the decode matmul is faster and takes its place.
    pub staged_prefill: bool,
    /// Rows in a tile of a matmul in prefill: 16, 32 or 64 if it is staged, and else 2 to 16.
    pub prefill_rows: u32,
    /// Staged prefill multiplies cooperative matrices of this size, 8 or 16, unless it is 0. That
    /// needs 32 KiB of workgroup memory, and subgroups of at most `largest_subgroup`, 128 or fewer.
    pub matrix_size: u32,
    pub largest_subgroup: u32,
    /// Keys that attention scores at a time, one per thread.
    pub key_block: u32,
    /// Query vectors (rows times heads of a group) that a workgroup of attention aims to hold.
    pub queries: u32,
    /// Workgroups that share the keys of a full-attention layer in decode.
    pub splits: u32,
    /// Where a layer has few KV heads, it takes more splits, to reach this many workgroups.
    pub attention_workgroups: u32,
    /// In prefill, attention splits its keys only to reach about this many workgroups.
    pub prefill_workgroups: u32,
}

impl Tiling {
    /// For real GPUs: a warp reads 512 consecutive bytes of a row, and 8 KV heads in 32 splits
    /// give every SM of a large card a workgroup or two.
    pub const GPU: Self = Self {
        threads: 128,
        lanes: 32,
        subgroups: false,
        decode_rows: DECODE_ROWS,
        expert_rows: DECODE_ROWS,
        unroll: 8 * DECODE_ROWS,
        prefetch: false,
        staged_prefill: true,
        prefill_rows: 64,
        matrix_size: 0,
        largest_subgroup: 32,
        key_block: 64,
        queries: 48,
        splits: 32,
        attention_workgroups: 0,
        prefill_workgroups: 1024,
    };

    /// For software drivers, where barriers are dear, and a load is cheap only if all threads make
    /// the same. On old ones each load in a shader's text takes some 10 ms to compile, so the tiles
    /// are small until tuning has found that larger ones pay.
    pub const SOFTWARE: Self = Self {
        threads: 16,
        lanes: 1,
        subgroups: false,
        decode_rows: 4,
        expert_rows: 2,
        unroll: 1,
        prefetch: true,
        staged_prefill: false,
        prefill_rows: 4,
        matrix_size: 0,
        largest_subgroup: 32,
        key_block: 32,
        queries: 1,
        splits: 2,
        attention_workgroups: 0,
        prefill_workgroups: 1,
    };
}
