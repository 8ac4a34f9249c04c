//! The tile sizes of the WGSL templates.

use laguna_compiler::Blocking;
use laguna_compiler::step::DECODE_ROWS;

/// The parameters of the templates. They change speed and rounding, never meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    /// Those that shape a plan, and reach a template through its launch.
    pub blocking: Blocking,
    /// Threads in a workgroup of the decode matmul and of the row-wise kernels; a power of two.
    pub threads: u32,
    /// The most threads that share one dot product or norm; a power of two.
    pub lanes: u32,
    /// Lanes add up by subgroup shuffles. Needs subgroups of at least `lanes` threads.
    pub subgroups: bool,
    /// The decode matmul's inner loop is unrolled until the rows of its tile take this many groups
    /// of four columns in all; a power of two.
    pub unroll: u32,
    /// A thread that has its rows of weights to itself first runs through them once, to bring them
    /// into the cache. A CPU's prefetcher does not follow the 32 rows of eight threads.
    pub prefetch: bool,
    /// Staged prefill multiplies cooperative matrices of this size, 8 or 16, unless it is 0. That
    /// needs 32 KiB of workgroup memory, and subgroups of at most `largest_subgroup`, 128 or fewer.
    pub matrix_size: u32,
    pub largest_subgroup: u32,
}

impl Tiling {
    /// For real GPUs: a warp reads 512 consecutive bytes of a row, and 8 KV heads in 32 splits
    /// give every SM of a large card a workgroup or two.
    pub const GPU: Self = Self {
        blocking: Blocking {
            decode_rows: DECODE_ROWS,
            expert_rows: DECODE_ROWS,
            staged_prefill: true,
            prefill_rows: 64,
            key_block: 64,
            queries: 48,
            splits: 32,
            attention_workgroups: 0,
            prefill_workgroups: 1024,
            query_runs: None,
        },
        threads: 128,
        lanes: 32,
        subgroups: false,
        unroll: 8 * DECODE_ROWS,
        prefetch: false,
        matrix_size: 0,
        largest_subgroup: 32,
    };

    /// For software drivers, where barriers are dear, and a load is cheap only if all threads make
    /// the same. On old ones each load in a shader's text takes some 10 ms to compile, so the tiles
    /// are small until tuning has found that larger ones pay.
    pub const SOFTWARE: Self = Self {
        blocking: Blocking {
            decode_rows: 4,
            expert_rows: 2,
            staged_prefill: false,
            prefill_rows: 4,
            key_block: 32,
            queries: 1,
            splits: 2,
            attention_workgroups: 0,
            prefill_workgroups: 1,
            query_runs: None,
        },
        threads: 16,
        lanes: 1,
        subgroups: false,
        unroll: 1,
        prefetch: true,
        matrix_size: 0,
        largest_subgroup: 32,
    };
}
