//! The parameters with which a kernel norms, rotates and caches spans of a row.

use std::mem::offset_of;

use laguna_compiler::format::CacheElement;
use laguna_compiler::plan::{CacheHalf, Sink, SpanJob};
use laguna_compiler::step::{Output, Row};

use super::parameters::Parameters;

/// What the template `span` needs as `int8_scales`.
pub(super) const INT8_SCALES: [u32; 2] =
    [CacheElement::INT8_SCALES[0].to_bits(), CacheElement::INT8_SCALES[1].to_bits()];

/// How a span's width and its rotated channels reach the kernel.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Sizes {
    /// So that layers share a kernel.
    Arguments,
    /// So that its loops unroll, and all their loads are under way at once.
    Constants,
}

/// Declares the function `{name}_span`, from a row and an index in it to a `Span`. If the job's sink
/// is a cache, which must have been declared as `cache`, `{name}_write` puts that span there.
pub(super) fn declare(
    parameters: &mut Parameters,
    name: &str,
    job: &SpanJob,
    cache: &str,
    sizes: Sizes,
) {
    let size = |parameters: &mut Parameters, field: &str, value: u32| match sizes {
        Sizes::Constants => value.to_string(),
        Sizes::Arguments => {
            parameters.word(&format!("{name}_{field}"), value);
            format!("{name}_{field}")
        }
    };
    parameters.view(&format!("{name}_input"), "const float", job.input);
    let width = size(parameters, "width", job.span);
    let row = match job.select_outputs {
        true => format!("output_record(step, row)[{}]", offset_of!(Output, row) / 4),
        false => "row".into(),
    };
    let norm = job.norm.map_or("nullptr, 0.0f".into(), |norm| {
        parameters.norm(&format!("{name}_"), norm);
        format!("{name}_gains, {name}_eps")
    });
    let rotation = job.rotation.map_or("nullptr, 0".into(), |rotation| {
        parameters.word(&format!("{name}_angles_at"), rotation.offset);
        let pairs = size(parameters, "pairs", rotation.rotated / 2);
        format!("angles_of(step, row, {name}_angles_at), {pairs}")
    });
    let (norms, rotates) = (job.norm.is_some(), job.rotation.is_some());
    parameters.local(format!(
        "const auto {name}_span = [&](unsigned row, unsigned index) {{ return Span<{norms}, {rotates}>{{{name}_input.row({row}) + index * {width}, {width}, {norm}, {rotation}, 1.0f}}; }};"
    ));

    let Sink::Cache(view, half) = &job.sink else { return };
    let page_at = offset_of!(Row, pages) as u32 / 4 + view.pool as u32;
    parameters.word(&format!("{name}_page_at"), page_at);
    let head_bytes = size(parameters, "head_bytes", view.element.head_page_bytes(view.head_dim));
    let (is_key, bytes) = (*half == CacheHalf::Keys, view.element.bytes());
    let position_at = offset_of!(Row, position) / 4;
    parameters.local(format!(
        "const auto {name}_write = [&](unsigned row, unsigned head) {{ const unsigned* const record = row_record(step, row); {name}_span(row, head).cache<{is_key}, {bytes}>({cache}_page(record[{name}_page_at]) + head * {head_bytes}, record[{position_at}]); }};"
    ));
}
