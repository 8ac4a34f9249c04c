//! The CUDA kernels: templates in `cu/`, and the emitter that specialises one for each launch.
//!
//! Formats, tile shapes and fused expressions become part of the source. Sizes, offsets and strides
//! are arguments, so that layers, cards and plans of different sizes share a kernel.

mod attention;
mod matmul;
mod parameters;
mod rowwise;
mod selection;

use laguna_compiler::plan::{BufferId, Kernel};
use laguna_compiler::{Target, Tiling};
use laguna_shaders::templates::Templates;
use parameters::{Geometry, Specialised};

const WARP: u32 = 32;
/// The start of every source. It is no template, as PTX has braces and percent signs of its own.
const PTX: &str = include_str!("cu/ptx.cu");

macro_rules! templates {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("cu/", $name, ".cu")))),*] };
}

/// What the kernels know of a card.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Card {
    pub compute_capability: (u32, u32),
    pub multiprocessors: u32,
    /// The most shared memory that a block can opt in to.
    pub shared_bytes: u32,
}

/// The limits and tile sizes that the kernels want.
pub fn target(card: &Card) -> Target {
    let tiling = Tiling {
        queries: attention::BLOCK_QUERIES,
        // One wave of two blocks for each SM, however few KV heads a card holds.
        splits: 1,
        attention_workgroups: 2 * card.multiprocessors,
        ..Tiling::GPU
    };
    Target { workgroup_bytes: card.shared_bytes, tiling, ..Target::DESKTOP }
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
        let templates = Templates::new(&templates![
            "attention",
            "embed",
            "formats",
            "group",
            "map",
            "matmul_common",
            "matmul_decode",
            "matmul_prefill",
            "matmul_work",
            "merge",
            "prelude",
            "route",
            "routing",
            "sample",
            "score",
            "slice_max",
            "spans",
            "weight_stream"
        ]);
        Self { templates, card: *card }
    }

    /// `kernel` is any but an exchange, which is the device's own work.
    pub fn emit(&mut self, kernel: &Kernel) -> Dispatch {
        let Specialised { template: name, values, geometry, arguments } = match kernel {
            Kernel::Embed(kernel) => matmul::embed(kernel),
            Kernel::Matmul(kernel) => matmul::matmul(kernel, &self.card),
            Kernel::Map(kernel) => rowwise::map(kernel),
            Kernel::Spans(kernel) => rowwise::spans(kernel),
            Kernel::Attention(kernel) => attention::attention(kernel),
            Kernel::Route(kernel) => selection::route(kernel),
            Kernel::Group(kernel) => selection::group(kernel),
            Kernel::SliceMax(kernel) => selection::slice_max(kernel),
            Kernel::Sample(kernel) => selection::sample(kernel),
            Kernel::Score(kernel) => selection::score(kernel),
            Kernel::Exchange(_) => unreachable!("an exchange has no source"),
        };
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
