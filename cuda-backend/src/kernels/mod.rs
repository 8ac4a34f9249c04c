//! The CUDA kernels: templates in `cu/`, and the emitter that specialises one for each launch.
//!
//! Formats, tile shapes and fused expressions become part of the source. Sizes, offsets and strides
//! are arguments, so that layers, cards and plans of different sizes share a kernel.

mod across;
mod admit;
mod attention;
mod decode_grid;
mod matmul;
mod matmul_decode;
mod matmul_rounded;
mod parameters;
mod prefetch;
mod rowwise;
mod sampling;
mod selection;
mod sources;
mod span;

pub use across::{Across, COURIER_COPIES, COURIER_ENTRY_WORDS, MailboxSizes, Mailboxes, Stage};
pub use decode_grid::DecodeGrid;
use laguna_compiler::plan::{BufferId, Cost, Kernel};
use laguna_compiler::step::DECODE_ROWS;
use laguna_compiler::{Blocking, Capabilities, FastPaths, QueryRuns};
use laguna_device::{Description, Memory};
use laguna_shaders::templates::Templates;
use parameters::{Geometry, Specialised};
use sources::{PTX, TEMPLATES};

const WARP: u32 = 32;

/// What the kernels know of a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card {
    pub compute_capability: (u32, u32),
    pub multiprocessors: u32,
    /// The most shared memory that a block can opt in to.
    pub shared_bytes: u32,
    /// The driver ends a kernel that runs for seconds, as it does on a card that drives a display.
    pub has_watchdog: bool,
}

/// The kernels count a buffer's bytes in 32 bits.
const LARGEST_BUFFER: u64 = (1 << 32) - 16;
/// The smallest card that can run the kernels does this much in under a second, at a quarter of its
/// 10 TFLOP/s and half of its 170 GB/s.
const WITHIN_WATCHDOG: Cost = Cost::at_most(1 << 41, 64 << 30);

impl Card {
    /// Its limits, and the blocking that the kernels want.
    pub fn capabilities(&self) -> Capabilities {
        let blocking = Blocking {
            decode_rows: DECODE_ROWS,
            expert_rows: DECODE_ROWS,
            staged_prefill: true,
            prefill_rows: 64,
            key_block: 64,
            queries: attention::BLOCK_QUERIES,
            // One wave of two blocks for each SM, however few KV heads a card holds.
            splits: 1,
            attention_workgroups: (2 * self.multiprocessors).min(attention::MOST_SPLITS),
            // Six waves, so that a last one that is partly empty costs little.
            prefill_workgroups: 6 * self.multiprocessors,
            query_runs: Some(QueryRuns { window_key_block: 32 }),
        };
        Capabilities {
            max_binding_bytes: LARGEST_BUFFER,
            split_bytes: LARGEST_BUFFER,
            // With their offsets and strides, these stay well within 4 KiB of parameters.
            max_bindings: 16,
            workgroup_bytes: self.shared_bytes,
            sums: true,
            overlaps_prefill: true,
            // A grid's second and third axes, where the kernels put rows.
            max_grid: 65_535,
            longest_submission: if self.has_watchdog { WITHIN_WATCHDOG } else { Cost::UNLIMITED },
            fast: FastPaths {
                joins_attention: true,
                joins_router: true,
                joins_combine: true,
                rounds_attention: true,
                rounds_prefill: true,
                samples_slices: true,
                prefetches: true,
                fetches_experts: true,
                ..FastPaths::NONE
            },
            ..Capabilities::unlimited(blocking)
        }
    }

    pub fn describe(&self, name: String, memory_bytes: u64) -> Description {
        Description {
            name,
            capabilities: self.capabilities(),
            tiling: None,
            memory: Memory::Dedicated { total: memory_bytes, free: memory_bytes },
            least_flops_per_second: 1e12,
        }
    }
}

#[derive(Clone, Debug)]
pub struct Source {
    /// The `extern "C"` entry point.
    pub name: &'static str,
    /// Complete: it includes no header.
    pub text: String,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Argument {
    /// A device pointer.
    Buffer(BufferId),
    Word(u32),
    /// A pointer to memory that no plan names.
    Address(u64),
}

/// One launch, as the driver needs it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dispatch {
    /// An index into [`Emitter::sources`].
    pub source: usize,
    pub grid: [u32; 3],
    /// Blocks have one dimension.
    pub threads: u32,
    /// Dynamic shared memory. No kernel has any other.
    pub shared_bytes: u32,
    pub arguments: Vec<Argument>,
}

/// Makes sources for one kind of card, each once.
pub struct Emitter {
    templates: Templates<Source>,
    card: Card,
}

impl Emitter {
    pub fn new(card: &Card) -> Self {
        let templates = Templates::new(TEMPLATES);
        Self { templates, card: *card }
    }

    /// `kernel` is any that stays on one card. Its dispatches run in order.
    pub fn emit(&mut self, kernel: &Kernel) -> Vec<Dispatch> {
        let specialised = match kernel {
            Kernel::Matmul(kernel) if let Some(selection) = &kernel.select => {
                vec![selection::joined_router(kernel, selection)]
            }
            Kernel::Embed(kernel) => vec![matmul::embed(kernel)],
            Kernel::Matmul(kernel) if let Some(narrowed) = kernel.narrowed => {
                matmul_rounded::matmul(kernel, narrowed, &self.card).into()
            }
            Kernel::Matmul(kernel) => vec![matmul::matmul(kernel, &self.card)],
            Kernel::Map(kernel) => vec![rowwise::map(kernel)],
            Kernel::Spans(kernel) => vec![rowwise::spans(kernel)],
            Kernel::Attention(kernel) => vec![attention::attention(kernel)],
            Kernel::Route(kernel) => vec![selection::route(kernel)],
            Kernel::Group(kernel) => vec![selection::group(kernel)],
            Kernel::Admit(kernel) => admit::admit(kernel),
            Kernel::SliceMax(kernel) => vec![sampling::slice_max(kernel)],
            Kernel::Sample(kernel) => vec![sampling::sample(kernel)],
            Kernel::Score(kernel) => vec![sampling::score(kernel)],
            Kernel::Nominate(kernel) => vec![sampling::nominate(kernel)],
            Kernel::Elect(kernel) => vec![sampling::elect(kernel)],
            Kernel::Exchange(_) | Kernel::Sum(_) => unreachable!("that depends on the transport"),
        };
        specialised.into_iter().map(|specialised| self.dispatch(specialised)).collect()
    }

    pub fn emit_across(&mut self, kernel: Across) -> Dispatch {
        self.dispatch(kernel.specialise())
    }

    fn dispatch(&mut self, specialised: Specialised) -> Dispatch {
        let Specialised { template: name, values, geometry, arguments } = specialised;
        let source = self
            .templates
            .render(name, &values, |text| Source { name, text: format!("{PTX}\n{text}") });
        let Geometry { grid, threads, shared_bytes } = geometry;
        Dispatch { source, grid, threads, shared_bytes, arguments }
    }

    /// The sources so far, in the order of their first use.
    pub fn sources(&self) -> &[Source] {
        self.templates.rendered()
    }
}
