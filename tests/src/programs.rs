//! Compiling a model without a checkpoint or an engine.

use laguna_compiler::format::{CacheElement, Format};
use laguna_compiler::plan::Family;
use laguna_compiler::tensors::Role;
use laguna_compiler::{Capabilities, Layout, Model, Options, Program, Rounded, compile_shapes};

/// Fused plans of these rows for a short context, with every matrix in `format` and cut across `cards`.
pub fn compile_in(
    format: Format,
    model: &Model,
    cards: &[Capabilities],
    shapes: &[(Role, Family, u32)],
) -> Program {
    compile_rounding(false, format, model, cards, shapes)
}

/// The same, where inputs may be rounded or not.
pub fn compile_rounding(
    round_inputs: bool,
    format: Format,
    model: &Model,
    cards: &[Capabilities],
    shapes: &[(Role, Family, u32)],
) -> Program {
    let options = Options {
        fuse: true,
        layout: Layout { tensor: cards.len() as u32, ..Layout::one_card() },
        cache_element: CacheElement::F16,
        rounded: Rounded::Neither,
        round_inputs,
        max_model_len: 64,
        pages: [4; 2],
        max_sequences: 1,
        decode_rows: 16,
        prefill_rows: 64,
        overlapped: false,
        usual_drafts: 0,
        inspect: false,
        offload: Default::default(),
    };
    let shape = |&(role, family, rows): &_| options.step_shape(role, family, rows);
    let shapes: Vec<_> = shapes.iter().map(shape).collect();
    let formats = vec![format; model.tensors().matrices.len()];
    compile_shapes(model, &formats, cards, &options, &shapes).expect("it compiles")
}
