//! The CUDA kernels: templates in `cu/`, and the emitter that specialises one for each launch.
//!
//! Formats, tile shapes and fused expressions become part of the source. Sizes, offsets and strides
//! are arguments, so that layers, cards and plans of different sizes share a kernel.

mod attention;
mod matmul;
mod parameters;
mod rowwise;
mod selection;

use std::collections::HashMap;

use laguna_compiler::plan::{BufferId, Kernel};
use laguna_compiler::{Target, Tiling};
use minijinja::syntax::SyntaxConfig;
use minijinja::value::Serde;
use minijinja::{Environment, UndefinedBehavior};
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
    templates: Environment<'static>,
    card: Card,
    sources: Vec<Source>,
    /// By template and parameters.
    known: HashMap<(&'static str, String), usize>,
}

impl Emitter {
    pub fn new(card: &Card) -> Self {
        let mut templates = Environment::new();
        let syntax = SyntaxConfig::builder().trim_blocks(true).keep_trailing_newline(true).build();
        templates.set_syntax(syntax.expect("the delimiters are the default ones"));
        templates.set_undefined_behavior(UndefinedBehavior::SemiStrict);
        for (name, source) in templates![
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
            "sample",
            "score",
            "slice_max",
            "spans",
            "weight_stream"
        ] {
            templates.add_template(name, source).unwrap_or_else(|error| panic!("{error:#}"));
        }
        for (name, value) in parameters::step_layout() {
            templates.add_global(name, Serde(value));
        }
        Self { templates, card: *card, sources: Vec::new(), known: HashMap::new() }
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
        let source = *self.known.entry((name, values.to_string())).or_insert_with(|| {
            let template = self.templates.get_template(name);
            let text = template.and_then(|template| template.render(Serde(&values)));
            let text = text.unwrap_or_else(|error| panic!("{error:#}"));
            self.sources.push(Source { name, text: format!("{PTX}\n{text}") });
            self.sources.len() - 1
        });
        let Geometry { grid, threads, shared_bytes } = geometry;
        Dispatch { source, grid, threads, shared_bytes, arguments }
    }

    /// The sources so far, in the order of their first use.
    pub fn sources(&self) -> &[Source] {
        &self.sources
    }
}
