//! The WGSL kernels: templates in `wgsl/`, and the emitter that specialises one for each launch.
//!
//! Sizes, offsets, formats and fused expressions become constants of the shader, but buffers'
//! identities do not, so the launches of like layers share one shader.
//!
//! This crate is internal to laguna-rt: its items are public for the sibling crates only.

mod attention;
mod decode;
mod kernels;
mod matmul;
mod parameters;
pub mod templates;
mod tiling;
mod weights;

use laguna_compiler::plan::{Access, BufferId, Kernel};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use parameters::Specialised;
use templates::Templates;
pub use tiling::Tiling;

macro_rules! templates {
    ($($name:literal),*) => { [$(($name, include_str!(concat!("wgsl/", $name, ".wgsl")))),*] };
}

/// Each is a name and its text.
pub const TEMPLATES: &[(&str, &str)] = &templates![
    "arrange",
    "arranged",
    "attention",
    "attention_cache",
    "combine",
    "decode_inputs",
    "decode_sums",
    "embed",
    "epilogue",
    "formats",
    "group",
    "inputs",
    "integers",
    "lanes",
    "map",
    "matmul_common",
    "matmul_cooperative",
    "matmul_decode",
    "matmul_integer",
    "matmul_prefill",
    "narrow",
    "prelude",
    "rounding",
    "route",
    "routing",
    "sample",
    "score",
    "shaping",
    "slice_max",
    "sortable",
    "span_jobs",
    "spans",
    "squares",
    "zip"
];

/// One dispatch of a launch, as a backend needs it. The entry point is `main`, and all bindings are in group 0.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Dispatch {
    /// An index into [`Emitter::shaders`].
    pub shader: usize,
    /// The storage buffers, in binding order.
    pub bindings: Vec<(BufferId, Access)>,
    /// The contents of a uniform buffer, bound after them.
    pub uniform: Option<[u32; 2]>,
    pub workgroups: [u32; 3],
}

#[derive(Clone, Debug)]
pub struct Shader {
    /// The template's name.
    pub name: &'static str,
    pub source: String,
}

/// Makes shaders for one device, each once.
pub struct Emitter {
    templates: Templates<Shader>,
    tiling: Tiling,
}

impl Emitter {
    pub fn new(tiling: Tiling) -> Self {
        Self { templates: Templates::new(TEMPLATES), tiling }
    }

    /// A launch's dispatches run in order.
    pub fn emit(&mut self, kernel: &Kernel) -> Vec<Dispatch> {
        specialise(kernel, &self.tiling).into_iter().map(|it| self.dispatch(it)).collect()
    }

    fn dispatch(&mut self, specialised: Specialised) -> Dispatch {
        let name = specialised.template;
        let shader =
            self.templates.render(name, &specialised.values, |source| Shader { name, source });
        Dispatch {
            shader,
            bindings: specialised.bindings,
            uniform: specialised.uniform,
            workgroups: specialised.workgroups,
        }
    }

    /// The shaders so far, in the order of their first use.
    pub fn shaders(&self) -> &[Shader] {
        self.templates.rendered()
    }
}

impl Shader {
    /// Parses and validates the shader. An error, which quotes the source, is a bug in a template.
    pub fn check(&self) -> Result<(naga::Module, ModuleInfo), String> {
        let source = &self.source;
        let module =
            naga::front::wgsl::parse_str(source).map_err(|error| error.emit_to_string(source))?;
        let capabilities = Capabilities::SUBGROUP
            | Capabilities::SHADER_FLOAT16_IN_FLOAT32
            | Capabilities::SHADER_FLOAT16
            | Capabilities::COOPERATIVE_MATRIX;
        let info = Validator::new(ValidationFlags::all(), capabilities).validate(&module);
        Ok((module, info.map_err(|error| error.emit_to_string(source))?))
    }
}

fn specialise(kernel: &Kernel, tiling: &Tiling) -> Vec<Specialised> {
    vec![match kernel {
        Kernel::Matmul(kernel) => return matmul::matmul(kernel, tiling),
        Kernel::Embed(kernel) => weights::embed(kernel, tiling),
        Kernel::Map(kernel) => kernels::map(kernel, tiling),
        Kernel::Spans(kernel) => kernels::spans(kernel, tiling),
        Kernel::Attention(kernel) => attention::attention(kernel, tiling),
        Kernel::Route(kernel) => kernels::route(kernel),
        Kernel::Group(kernel) => kernels::group(kernel),
        Kernel::SliceMax(kernel) => kernels::slice_max(kernel, tiling),
        Kernel::Sample(kernel) => kernels::sample(kernel),
        Kernel::Score(kernel) => kernels::score(kernel),
        Kernel::Admit(_) => unreachable!("the host admits experts"),
        Kernel::Nominate(_) | Kernel::Elect(_) => unreachable!("no adapter offers that fast path"),
        Kernel::Exchange(_) | Kernel::Sum(_) => unreachable!("an exchange is copies, not a shader"),
    }]
}
