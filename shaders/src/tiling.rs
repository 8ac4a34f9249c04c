//! The tile sizes of the WGSL templates.

use laguna_compiler::step::DECODE_ROWS;
use laguna_compiler::{Blocking, Capabilities, FastPaths};

/// The parameters of the templates. They change speed and rounding, never meaning.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Tiling {
    /// Those that shape a plan, and reach a template through its launch.
    pub blocking: Blocking,
    /// The workgroup memory that a kernel may take.
    pub workgroup_bytes: u32,
    /// Threads in a workgroup of the row-wise kernels, and the most that share a norm; powers of two.
    pub threads: u32,
    pub lanes: u32,
    /// The same for the decode matmul and its dot products. With one lane, no kernel passes its
    /// operands through workgroup memory.
    pub matmul_threads: u32,
    pub matmul_lanes: u32,
    /// The most threads in a workgroup of one that adds up a row's slots.
    pub combine_threads: u32,
    /// The fewest teams of threads that share a workgroup's queries: 1, 2 or 4.
    pub attention_teams: u32,
    /// Threads exchange values by shuffles. Needs subgroups of at least `lanes` threads.
    pub subgroups: bool,
    /// The adapter multiplies four pairs of bytes at once. Needs subgroups of at least eight threads,
    /// and 32 KiB of workgroup memory.
    pub integer_dots: bool,
    /// The decode matmul's inner loop is unrolled until the rows of its tile take this many groups
    /// of four columns in all; a power of two.
    pub unroll: u32,
    /// A thread that has its rows of weights to itself first runs through them once, to bring them
    /// into the cache. A CPU's prefetcher does not follow the 32 rows of eight threads.
    pub prefetch: bool,
    /// Where inputs may be rounded, prefill multiplies cooperative matrices of this size, 8 or 16,
    /// unless it is 0. That needs 32 KiB of workgroup memory, and subgroups of at most
    /// `largest_subgroup`, 128 or fewer.
    pub matrix_size: u32,
    pub largest_subgroup: u32,
}

impl Tiling {
    /// For real GPUs, within WebGPU's default limits. 256 workgroups of attention give every
    /// multiprocessor of a large card two.
    pub const GPU: Self = Self {
        blocking: Blocking {
            decode_rows: DECODE_ROWS,
            expert_rows: 8,
            staged_prefill: true,
            prefill_rows: 64,
            key_block: 64,
            queries: 48,
            splits: 32,
            attention_workgroups: 256,
            prefill_workgroups: 1024,
            query_runs: None,
        },
        workgroup_bytes: 16 << 10,
        threads: 128,
        lanes: 32,
        matmul_threads: 256,
        matmul_lanes: 64,
        combine_threads: 256,
        attention_teams: 4,
        subgroups: false,
        integer_dots: false,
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
        workgroup_bytes: 16 << 10,
        threads: 16,
        lanes: 1,
        matmul_threads: 16,
        matmul_lanes: 1,
        combine_threads: 16,
        attention_teams: 1,
        subgroups: false,
        integer_dots: false,
        unroll: 1,
        prefetch: true,
        matrix_size: 0,
        largest_subgroup: 32,
    };

    /// For a GPU that has 32 KiB of workgroup memory and 512 threads, as nearly all do natively.
    pub const NATIVE: Self =
        Self { workgroup_bytes: 32 << 10, matmul_lanes: 128, combine_threads: 512, ..Self::GPU };

    /// The threads that share the sum of squares of a matmul's input.
    pub(crate) fn norm_lanes(&self) -> u32 {
        self.matmul_threads.min(64)
    }

    /// `card` with what follows from these parameters.
    pub fn applied_to(&self, card: Capabilities) -> Capabilities {
        let is_staged = self.matmul_lanes > 1;
        Capabilities {
            workgroup_bytes: self.workgroup_bytes,
            arranges_inputs: is_staged,
            stages_keys: is_staged,
            fast: FastPaths {
                joins_spans: is_staged,
                integer_dots: self.integer_dots,
                rounds_prefill: self.matrix_size != 0,
                ..FastPaths::NONE
            },
            blocking: self.blocking,
            ..card
        }
    }
}
