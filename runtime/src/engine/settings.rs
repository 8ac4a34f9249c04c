//! How an engine is set up, and the compiler options that follow from that.

use std::path::PathBuf;
use std::time::Duration;

use laguna_compiler::format::CacheElement;
use laguna_compiler::{Capabilities, Layout, Offload, Options, Rounded};
use laguna_device::Memory;

use super::cache::SlidingSize;
use crate::{Blueprint, LoadError};

/// Where the policy chooses, the largest step has room for so many drafts of every sequence. A verify
/// pays for every distinct expert that its rows touch, so more do not pay in a full batch.
const USUAL_DRAFTS: u32 = 7;
const MAX_SEQUENCES: usize = 1024;
/// Prompt tokens in a chunk, by default: on most devices, and where two halves of it overlap.
const CHUNK: usize = 512;
const OVERLAPPED_CHUNK: usize = 2048;
/// The halves of a shorter chunk would be too short to be worth a pass over the weights each.
const SHORTEST_OVERLAPPED_CHUNK: usize = 64;
/// Pinned memory cannot be swapped, so the rest of the host must keep some.
const HOST_SHARE: f64 = 0.9;

/// Where rounding is allowed for speed. Sums, residuals and scores are f32 in both.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// Keys and values are cached as f16, and a drafter's float matrices are held in 8 bits. A
    /// device may round a matmul's input to 8 or 16 bits, but for a router's.
    #[default]
    Fast,
    /// Everything but the stored weights is f32.
    Exact,
}

/// The type that keys and values are cached in.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum CacheType {
    /// Follows the [`Precision`].
    #[default]
    Auto,
    /// As they are computed.
    F32,
    /// Half the memory of f32.
    F16,
    /// Bytes, with a scale for each head at each position: about half the memory of f16.
    Int8,
}

/// What the matrices that a checkpoint stores as floats are rounded to, as they are loaded. Routers
/// never are, nor an embedding that is not also the head.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Quantize {
    /// Symmetric 8-bit integers, with a scale for each 32.
    Int8,
}

/// How an [`Engine`](super::Engine) is set up.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Settings {
    /// Where rounding is allowed.
    pub precision: Precision,
    /// The type of cached keys and values.
    pub kv_cache_dtype: CacheType,
    /// Trades a little accuracy for memory and speed, whatever the precision.
    pub quantize: Option<Quantize>,
    /// Prompt and output of one request, in tokens. By default the model's own, as far as it fits.
    pub max_model_len: Option<usize>,
    /// Prompt tokens of one request in one chunk. The default, 0, takes 2,048 on CUDA cards that
    /// share layers, and else 512.
    pub max_num_batched_tokens: usize,
    /// Requests that run at once; more wait.
    pub max_num_seqs: usize,
    /// The drafter's drafts that each step verifies. By default, in each step as many of those and
    /// of look-up drafts as are expected to give the most tokens per second.
    pub num_speculative_tokens: Option<usize>,
    /// Tokens that the full-attention cache holds for all requests together; never fewer than
    /// `max_model_len`, whose default it bounds. By default it follows from the device's memory.
    pub cache_tokens: Option<usize>,
    /// The bytes that the cache may take on each card, if the memory has that many to spare.
    pub cache_bytes: Option<u64>,
    /// A request starts from the longest prefix of its prompt that the cache still holds.
    pub prefix_caching: bool,
    /// The bytes of host memory for pages that a card with memory of its own evicts, as far as the
    /// host has them. By default half of what is left there, up to 64 GiB. 0 turns that off.
    pub cache_ram: Option<u64>,
    #[doc(hidden)]
    pub cache_ram_is_per_card: bool,
    /// A folder in which cached prefixes outlive the engine. Whoever can read it can recover the
    /// requests' text.
    pub cache_dir: Option<PathBuf>,
    /// The most that they take there.
    pub cache_dir_bytes: u64,
    /// Cards that share each layer. By default, what is predicted to be fastest.
    pub tensor_parallel_size: Option<usize>,
    /// Stages that the layers are dealt out to. By default, what is predicted to be fastest.
    pub pipeline_parallel_size: Option<usize>,
    /// The share of each card's memory that weights, workspace and cache may take.
    pub gpu_memory_utilization: f64,
    /// A card holds no more routed experts than if those of the first so many layers were left off
    /// it. They then all live in host memory, and the card keeps the most used.
    pub cpu_moe_layers: usize,
    /// The same, as the bytes of experts to leave off each card.
    pub cpu_offload_bytes: u64,
    /// In decode on one card, the CPU computes the experts that the card lacks. It rounds otherwise,
    /// so what the card happens to hold can change a token at a near tie.
    pub cpu_computes_misses: bool,
    /// The host's memory, in place of what is free.
    pub host_memory: Option<u64>,
    /// Whether `max_num_seqs` may fall, and `gpu_memory_utilization` rise, to make a model fit.
    #[doc(hidden)]
    pub may_lower_seqs: bool,
    #[doc(hidden)]
    pub may_raise_utilization: bool,
    /// Off, every op of the model is its own launch. That is slow, and for checking only.
    pub fuse: bool,
    /// Keeps what [`Engine::inspect`](super::Engine::inspect) reads, which takes more memory.
    pub inspect: bool,
    /// In place of the default `max_model_len`, as far as the model and the memory allow.
    #[doc(hidden)]
    pub preferred_model_len: Option<usize>,
    /// Compiles decode plans up to this size, even if no step would need them.
    #[doc(hidden)]
    pub min_decode_rows: usize,
    /// In place of the deadline that follows from a step's work and the cards' kind.
    #[doc(hidden)]
    pub step_deadline: Option<Duration>,
}

impl Default for Settings {
    fn default() -> Self {
        Self {
            precision: Precision::default(),
            kv_cache_dtype: CacheType::default(),
            quantize: None,
            max_model_len: None,
            max_num_batched_tokens: 0,
            max_num_seqs: 16,
            num_speculative_tokens: None,
            cache_tokens: None,
            cache_bytes: None,
            prefix_caching: true,
            cache_ram: None,
            cache_ram_is_per_card: false,
            cache_dir: None,
            cache_dir_bytes: 64 << 30,
            tensor_parallel_size: None,
            pipeline_parallel_size: None,
            gpu_memory_utilization: 0.9,
            cpu_moe_layers: 0,
            cpu_offload_bytes: 0,
            cpu_computes_misses: false,
            host_memory: None,
            may_lower_seqs: false,
            may_raise_utilization: false,
            fuse: true,
            inspect: false,
            preferred_model_len: None,
            min_decode_rows: 0,
            step_deadline: None,
        }
    }
}

impl Settings {
    /// Options for one card and the longest context asked for, with a cache that holds one such request.
    #[doc(hidden)]
    pub fn options(&self, blueprint: &Blueprint) -> Result<Options, LoadError> {
        let within = |flag: &str, value: usize, least: usize, most: usize, why: &str| {
            if (least..=most).contains(&value) {
                return Ok(value as u32);
            }
            Err(LoadError(format!("{flag} is {value}, but must be from {least} to {most}{why}")))
        };
        if !(self.gpu_memory_utilization > 0.0 && self.gpu_memory_utilization <= 1.0) {
            let share = self.gpu_memory_utilization;
            return Err(LoadError(format!(
                "--gpu-memory-utilization is {share}, but must be above 0 and at most 1"
            )));
        }
        let positions = blueprint.config.max_positions as usize;
        let preferred = self.preferred_model_len.map_or(positions, |len| len.clamp(2, positions));
        let max_model_len = self.max_model_len.unwrap_or(preferred);
        let usual_drafts = match (&blueprint.drafter, self.num_speculative_tokens) {
            (Some(drafter), Some(drafts)) => within(
                "--num-speculative-tokens",
                drafts,
                0,
                drafter.max_drafts() as usize,
                " for this drafter",
            )?,
            (Some(drafter), None) => drafter.max_drafts().min(USUAL_DRAFTS),
            (None, None | Some(0)) => 0,
            (None, Some(_)) => {
                return Err(LoadError(
                    "--num-speculative-tokens needs a drafter: pass --draft".into(),
                ));
            }
        };
        let max_sequences = within("--max-num-seqs", self.max_num_seqs, 1, MAX_SEQUENCES, "")?;
        let options = Options {
            fuse: self.fuse,
            layout: Layout::one_card(),
            cache_element: match (self.kv_cache_dtype, self.precision) {
                (CacheType::F32, _) | (CacheType::Auto, Precision::Exact) => CacheElement::F32,
                (CacheType::F16, _) | (CacheType::Auto, Precision::Fast) => CacheElement::F16,
                (CacheType::Int8, _) => CacheElement::Int8,
            },
            rounded: match (self.quantize, self.precision) {
                (Some(Quantize::Int8), _) => Rounded::Both,
                // A drafter cannot change the output.
                (None, Precision::Fast) => Rounded::Drafter,
                (None, Precision::Exact) => Rounded::Neither,
            },
            round_inputs: self.precision == Precision::Fast,
            max_model_len: within(
                "--max-model-len",
                max_model_len,
                2,
                positions,
                ", the model's max_position_embeddings",
            )?,
            pages: [0; 2],
            max_sequences,
            // A verify for every sequence.
            decode_rows: (max_sequences * (usual_drafts + 1))
                .max(self.min_decode_rows as u32)
                .next_power_of_two(),
            // A larger step than the device can take is cut down when the plans are compiled.
            prefill_rows: within("--max-num-batched-tokens", self.chunk_or(CHUNK), 1, 1 << 24, "")?,
            overlapped: false,
            usual_drafts,
            inspect: self.inspect,
            offload: Offload::default(),
        };
        Ok(with_cache(&options, blueprint, options.max_model_len, 0))
    }

    /// `options` for the `cards` of a layout. Where they can, a chunk is two steps that overlap.
    #[doc(hidden)]
    pub fn in_layout(&self, options: &Options, layout: Layout, cards: &[Capabilities]) -> Options {
        let chunk = self.chunk_or(OVERLAPPED_CHUNK);
        let overlapped = layout.tensor > 1
            && chunk >= SHORTEST_OVERLAPPED_CHUNK
            && cards.iter().all(|card| card.overlaps_prefill);
        let prefill_rows = if overlapped { chunk as u32 / 2 } else { options.prefill_rows };
        Options { layout, prefill_rows, overlapped, ..options.clone() }
    }

    /// What experts and the cache's host tier may take, if that is known.
    pub(super) fn usable_host_bytes(&self) -> Option<u64> {
        self.host_memory.map_or_else(Memory::of_host, Memory::Host).usable(HOST_SHARE)
    }

    fn chunk_or(&self, default: usize) -> usize {
        if self.max_num_batched_tokens == 0 { default } else { self.max_num_batched_tokens }
    }
}

/// `options` for a context of `max_model_len`, with at least `full_pages` in the full pool, and the
/// least sliding pool.
pub(super) fn with_cache(
    options: &Options,
    blueprint: &Blueprint,
    max_model_len: u32,
    full_pages: u32,
) -> Options {
    let mut options = Options { max_model_len, ..options.clone() };
    let has_full = blueprint.model.caches().iter().any(|cache| cache.window.is_none());
    let full = if has_full { options.table_len().max(full_pages) } else { 0 };
    options.pages = [full, SlidingSize::new(&options, blueprint, false).least];
    options
}
