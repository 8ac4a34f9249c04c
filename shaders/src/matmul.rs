//! The parameters of the kernels that read weights.

use std::ops::Range;

use laguna_compiler::format::{COLUMN_ALIGNMENT, Format, Quantised};
use laguna_compiler::plan::Access::{Read, Write};
use laguna_compiler::plan::{BufferId, Embed, Family, Matmul, TileSource, Weights};
use serde_json::{Value, json};

use crate::Tiling;
use crate::kernels::{combine, routing};
use crate::parameters::{Binder, F32, F32X4, Specialised, U32, U32X4};
use crate::templates;

/// The prefill templates are written for 16 x 8 threads and 64 rows of weights.
const PREFILL_THREADS: u32 = 128;
const PREFILL_BLOCK: u32 = 64;
/// In a matmul that adds up its slots, about a subgroup takes each. Were it the whole workgroup,
/// there would be too few of those to fill a card.
const TEAM_THREADS: u32 = 32;

pub(crate) fn embed(embed: &Embed, tiling: &Tiling) -> Specialised {
    let mut binder = Binder::new();
    let (mut values, _) = weights(&mut binder, &embed.weights, 1);
    values["out"] = binder.view("out", embed.out, Write, F32);
    let blocks = embed.weights.columns.div_ceil(4 * tiling.threads);
    binder.finish("embed", embed.rows, tiling.threads, [blocks, embed.rows.total(), 1], values)
}

pub(crate) fn matmul(matmul: &Matmul, tiling: &Tiling) -> Specialised {
    let Weights { columns, parts } = &matmul.weights;
    // This sets the order of a dot product's sum, so it must not depend on the number of rows.
    let chunks = parts.iter().map(|part| columns.div_ceil(chunk_columns(part.format)));
    let lanes = tiling.lanes.min(chunks.max().unwrap_or(1).next_power_of_two());
    let teams =
        matmul.combine.as_ref().map_or(1, |_| tiling.threads.div_ceil(TEAM_THREADS.max(lanes)));
    let (template, threads, block) = match matmul.family {
        Family::Decode => ("matmul_decode", tiling.threads, 4 * tiling.threads / teams / lanes),
        Family::Prefill if tiling.matrix_size != 0 => {
            ("matmul_cooperative", PREFILL_THREADS, PREFILL_BLOCK)
        }
        Family::Prefill => ("matmul_prefill", PREFILL_THREADS, PREFILL_BLOCK),
    };

    let mut binder = Binder::new();
    let (mut values, blocks) = weights(&mut binder, &matmul.weights, block);
    values["input"] = binder.view("input", matmul.input, Read, F32X4);
    values["norm"] = binder.norm(matmul.norm, F32X4);
    let tiles = match matmul.experts.map(|experts| experts.source) {
        Some(TileSource::Routing(view)) => {
            match &matmul.route {
                Some(route) => values["route"] = routing(&mut binder, route),
                None => values["routing"] = binder.view("routing", view, Read, U32),
            }
            match &matmul.combine {
                Some(combined) => {
                    values["combine"] = combine(&mut binder, matmul.epilogue.out, Write, view);
                    values["combined"] = binder.epilogue(&combined.epilogue);
                    values["teams"] = teams.into();
                    1
                }
                None => matmul.rows.total(),
            }
        }
        Some(TileSource::Groups(groups)) => {
            values["groups"] = binder.groups(groups, Read);
            groups.tiles
        }
        None => matmul.rows.total().div_ceil(matmul.tile_rows),
    };
    if let Some(experts) = matmul.experts
        && let Some(places) = experts.places
    {
        let name = binder.bind("places", places.table, Read, U32);
        values["places"] = json!({ "name": name, "last": experts.routed });
    }
    values["epilogue"] = binder.epilogue(&matmul.epilogue);
    let input_is_pairs = matmul.experts.is_some_and(|experts| experts.input_is_pairs);
    values["pairs_per_input"] = if input_is_pairs { 1 } else { matmul.rows.slots }.into();
    // An expert's tile is seldom full, so its rows are skipped one by one. A dense tile is mostly
    // full, as the smallest plan that fits is used, and runs without branches.
    let guarded = if matmul.experts.is_some() { 1..matmul.tile_rows } else { 0..0 };
    values["guarded_rows"] = guarded.collect();
    values["select_outputs"] = matmul.select_outputs.into();
    values["paired"] = matmul.paired.into();
    values["tile_rows"] = matmul.tile_rows.into();
    values["block"] = block.into();
    values["unroll"] = (tiling.unroll / matmul.tile_rows.next_power_of_two()).max(1).into();
    values["prefetch"] = (tiling.prefetch && lanes == 1).into();
    values["matrix_size"] = tiling.matrix_size.into();
    values["matrix_subgroups"] = (PREFILL_THREADS / tiling.largest_subgroup.max(32)).into();
    values["lanes"] = lanes.into();
    values["subgroups"] = tiling.subgroups.into();
    binder.finish(template, matmul.rows, threads, [blocks, tiles, 1], values)
}

/// The columns that a thread loads at once: a 16-byte word of wide codes, or 32 narrow ones.
fn chunk_columns(format: Format) -> u32 {
    if format.bits() < 8 { COLUMN_ALIGNMENT } else { 128 / format.bits() }
}

/// The `sources` and `parts` of the templates, and how many blocks of `block` rows they make.
/// Parts that hold the same rows of different experts share their blocks.
fn weights(binder: &mut Binder, weights: &Weights, block: u32) -> (Value, u32) {
    let mut sources = Vec::new();
    let mut first_blocks: Vec<(&Range<u32>, u32)> = Vec::new();
    let (mut parts, mut total_blocks) = (Vec::new(), 0);
    for part in &weights.parts {
        if part.format.has_grid() {
            binder.bind("grids", BufferId::Grids, Read, U32);
        }
        let source =
            source(binder.bind("weights", part.buffer, Read, U32X4), part.format, weights.columns);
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
