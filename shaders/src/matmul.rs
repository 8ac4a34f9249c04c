//! A matmul's dispatches: one that multiplies, perhaps after one that makes its input ready.

use laguna_compiler::format::{COLUMN_ALIGNMENT, Float, Format};
use laguna_compiler::plan::Access::{Read, Write};
use laguna_compiler::plan::{
    ArrangedRow, BufferId, Family, Matmul, NarrowedRow, Part, TileSource, Weights,
};
use serde_json::{Value, json};

use crate::kernels::{combine, routing};
use crate::parameters::{Binder, F32X4, Specialised, U32, U32X2, U32X4};
use crate::weights::weights;
use crate::{Tiling, decode};

/// The prefill templates are written for 16 x 8 threads and 64 rows of weights.
const PREFILL_THREADS: u32 = 128;
const PREFILL_BLOCK: u32 = 64;

pub(crate) fn matmul(matmul: &Matmul, tiling: &Tiling) -> Vec<Specialised> {
    let prefill = |template, matmul: &Matmul| {
        let (binder, mut values, workgroups) = operands(matmul, PREFILL_BLOCK, tiling);
        values["matrix_size"] = tiling.matrix_size.into();
        values["matrix_subgroups"] = (PREFILL_THREADS / tiling.largest_subgroup.max(32)).into();
        binder.finish(template, matmul.rows, PREFILL_THREADS, workgroups, values)
    };
    let arranged = |matmul: &Matmul| matmul.arranged.map(|room| arrange(matmul, room, tiling));
    if matmul.family == Family::Decode {
        return arranged(matmul).into_iter().chain([decode::matmul(matmul, tiling)]).collect();
    }
    if let Some(room) = matmul.narrowed {
        return vec![narrow(matmul, room, tiling), prefill("matmul_cooperative", matmul)];
    }
    let is_rounded = |part: &Part| matmul.integers && part.format.takes_integers();
    let (rounded, plain): (Vec<_>, _) = matmul.weights.parts.iter().cloned().partition(is_rounded);
    let with = |parts| Matmul { weights: Weights { parts, ..matmul.weights }, ..matmul.clone() };
    let mut dispatches = Vec::new();
    if !rounded.is_empty() {
        let matmul = with(rounded);
        dispatches.extend(arranged(&matmul));
        dispatches.push(prefill("matmul_integer", &matmul));
    }
    if !plain.is_empty() {
        dispatches.push(prefill("matmul_prefill", &Matmul { arranged: None, ..with(plain) }));
    }
    dispatches
}

/// What every kernel that multiplies needs, and its grid, where a workgroup has `block` rows of weights.
pub(crate) fn operands(matmul: &Matmul, block: u32, tiling: &Tiling) -> (Binder, Value, [u32; 3]) {
    let mut binder = Binder::new();
    let (mut values, blocks) = weights(&mut binder, &matmul.weights, block, matmul.integers);
    if let Some(room) = matmul.arranged.or(matmul.narrowed) {
        let name = if matmul.arranged.is_some() { "arranged" } else { "narrowed" };
        binder.bind(name, room, Read, U32X4);
        values[name] =
            if matmul.arranged.is_some() { arranged_row(matmul) } else { narrowed_row(matmul) };
        values["norm"] = matmul.norm.is_some().into();
    } else {
        input(&mut binder, matmul, tiling, &mut values);
    }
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
    values["pairs_per_input"] = (matmul.rows.slots / matmul.input_rows().slots).into();
    values["in_order"] = is_in_order(matmul).into();
    values["paired"] = matmul.paired.into();
    values["tile_rows"] = matmul.tile_rows.into();
    values["block"] = block.into();
    (binder, values, [blocks, tiles, 1])
}

/// What the templates `inputs` and `squares` need.
fn input(binder: &mut Binder, matmul: &Matmul, tiling: &Tiling, values: &mut Value) {
    values["input"] = binder.view("input", matmul.input, Read, F32X4);
    values["norm"] = binder.norm(matmul.norm, F32X4);
    values["select_outputs"] = matmul.select_outputs.into();
    values["norm_lanes"] = tiling.norm_lanes().into();
    values["normed_rows"] = 1.into();
}

fn formats(matmul: &Matmul) -> impl Iterator<Item = Format> {
    matmul.weights.parts.iter().map(|part| part.format)
}

/// Whether integer inputs keep the order of their columns, as only codes of 8 bits do.
fn is_in_order(matmul: &Matmul) -> bool {
    formats(matmul).filter(|format| format.takes_integers()).all(|format| format.bits() == 8)
}

fn arranged_row(matmul: &Matmul) -> Value {
    let row = ArrangedRow::new(matmul.weights.columns, matmul.integers, formats(matmul));
    json!({
        "has_floats": row.has_floats,
        "has_integers": row.has_integers,
        "run": if matmul.family == Family::Decode { ArrangedRow::RUN } else { 1 },
        "integers_at": row.integers_at(),
        "scale_at": row.scale_at(),
        "words": row.words(),
    })
}

/// Cooperative matrices hold only f16.
fn narrowed_row(matmul: &Matmul) -> Value {
    json!({ "words": NarrowedRow::new(matmul.weights.columns, [Format::Float(Float::F16)]).words() })
}

fn arrange(matmul: &Matmul, room: BufferId, tiling: &Tiling) -> Specialised {
    let (mut binder, columns) = (Binder::new(), matmul.weights.columns);
    let blocks = (columns.next_multiple_of(COLUMN_ALIGNMENT) / 4).div_ceil(tiling.matmul_threads);
    let mut values = json!({
        "columns": columns,
        "arranged": arranged_row(matmul),
        "in_order": is_in_order(matmul),
        "blocks": blocks,
    });
    input(&mut binder, matmul, tiling, &mut values);
    binder.bind("arranged", room, Write, U32);
    let rows = matmul.input_rows();
    let workgroups = [blocks + u32::from(matmul.norm.is_some()), rows.total(), 1];
    binder.finish("arrange", rows, tiling.matmul_threads, workgroups, values)
}

fn narrow(matmul: &Matmul, room: BufferId, tiling: &Tiling) -> Specialised {
    let (mut binder, rows) = (Binder::new(), matmul.input_rows());
    let mut values = json!({ "columns": matmul.weights.columns, "narrowed": narrowed_row(matmul) });
    input(&mut binder, matmul, tiling, &mut values);
    binder.bind("narrowed", room, Write, U32X2);
    binder.finish("narrow", rows, PREFILL_THREADS, [1, rows.total(), 1], values)
}
