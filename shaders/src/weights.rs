//! How templates are told where weights lie and how to decode them.

use std::ops::Range;

use laguna_compiler::format::{COLUMN_ALIGNMENT, Format, Quantised};
use laguna_compiler::plan::Access::{Read, Write};
use laguna_compiler::plan::{BufferId, Embed, Weights};
use serde_json::{Value, json};

use crate::parameters::{Binder, F32, Specialised, U32, U32X4};
use crate::{Tiling, templates};

pub(crate) fn embed(embed: &Embed, tiling: &Tiling) -> Specialised {
    let mut binder = Binder::new();
    let (mut values, _) = weights(&mut binder, &embed.weights, 1, false);
    values["out"] = binder.view("out", embed.out, Write, F32);
    let blocks = embed.weights.columns.div_ceil(4 * tiling.threads);
    binder.finish("embed", embed.rows, tiling.threads, [blocks, embed.rows.total(), 1], values)
}

/// The columns that a thread loads at once: a 16-byte word of wide codes, or 32 narrow ones.
fn chunk_columns(format: Format) -> u32 {
    if format.bits() < 8 { COLUMN_ALIGNMENT } else { 128 / format.bits() }
}

/// The `sources` and `parts` of the templates, and how many blocks of `block` rows they make.
/// Parts that hold the same rows of different experts share their blocks.
pub(crate) fn weights(
    binder: &mut Binder,
    weights: &Weights,
    block: u32,
    integers: bool,
) -> (Value, u32) {
    let mut sources = Vec::new();
    let mut first_blocks: Vec<(&Range<u32>, u32)> = Vec::new();
    let (mut parts, mut total_blocks) = (Vec::new(), 0);
    for part in &weights.parts {
        if part.format.has_grid() {
            binder.bind("grids", BufferId::Grids, Read, U32);
        }
        let mut source =
            source(binder.bind("weights", part.buffer, Read, U32X4), part.format, weights.columns);
        source["integers"] = (integers && part.format.takes_integers()).into();
        let source = sources.iter().position(|known| *known == source).unwrap_or_else(|| {
            sources.push(source);
            sources.len() - 1
        });
        let blocks = (part.rows.len() as u32).div_ceil(block);
        let known =
            first_blocks.iter().find(|(rows, _)| **rows == part.rows).map(|&(_, first)| first);
        let first_block = known.unwrap_or_else(|| {
            first_blocks.push((&part.rows, total_blocks));
            total_blocks += blocks;
            total_blocks - blocks
        });
        parts.push(json!({
            "source": source,
            "at": part.offset / 16,
            "expert_words": part.expert_stride / 16,
            "first_expert": part.experts.start,
            "experts": part.experts.len(),
            "first_row": part.rows.start,
            "rows": part.rows.len(),
            "first_block": first_block,
            "blocks": blocks,
        }));
    }
    (json!({ "columns": weights.columns, "sources": sources, "parts": parts }), total_blocks)
}

fn source(name: String, format: Format, columns: u32) -> Value {
    let layout = format.row_layout(columns);
    json!({
        "name": name,
        "format": format.to_string(),
        "bits": format.bits(),
        "quads": chunk_columns(format) / 4,
        "chunks": columns.div_ceil(chunk_columns(format)),
        "code_words": layout.code_bytes / 16,
        "high_at": layout.high_at / 4,
        "side_quarters": layout.side_bytes / 4,
        "extras_bit": layout.extras_at * 8,
        "quantised": match format {
            Format::Float(_) => Value::Null,
            Format::Quantised(quantised) => describe(quantised),
        },
    })
}

fn describe(quantised: Quantised) -> Value {
    let mut values = templates::describe(quantised);
    if let Some(codebook) = quantised.codebook() {
        // The levels become codes of 8 bits, four to a word.
        let (levels, step) = codebook.levels();
        let codes = levels.map(|level| level.cast_unsigned() ^ 0x80);
        values["table"] =
            codes.as_chunks().0.iter().map(|&four| u32::from_le_bytes(four)).collect();
        (values["zero"], values["step"]) = (0x80.into(), step.into());
    }
    values
}
