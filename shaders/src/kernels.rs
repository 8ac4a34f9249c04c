//! For each kernel that works row by row, its template, parameters and grid.

use laguna_compiler::format::CacheElement;
use laguna_compiler::plan::Access::{Read, Write};
use laguna_compiler::plan::{
    Access, CacheHalf, Group, Map, MapSource, Route, Sample, Score, Sink, Slices, Spans, View,
};
use serde_json::{Value, json};

use crate::Tiling;
use crate::parameters::{Binder, F32, Specialised, U32, U32X4, float};

/// The most threads that WebGPU promises a workgroup, for kernels that have just one for a row.
/// The sampler needs exactly this many: one for each value of a byte.
pub(crate) const WIDE: u32 = 256;

pub(crate) fn map(map: &Map, tiling: &Tiling) -> Specialised {
    let mut binder = Binder::new();
    let mut values = match map.source {
        Some(MapSource::Combine { pairs, routing }) => {
            json!({ "combine": combine(&mut binder, pairs, Read, routing) })
        }
        Some(MapSource::Merge { partials, splits, head_dim }) => json!({ "merge": {
            "partials": binder.view("partials", partials, Read, F32),
            "splits": splits,
            "head_dim": head_dim,
        }}),
        None => json!({}),
    };
    values["epilogue"] = binder.epilogue(&map.epilogue);
    let blocks = map.epilogue.out.width.div_ceil(tiling.threads);
    binder.finish("map", map.rows, tiling.threads, [blocks, map.rows.total(), 1], values)
}

/// What the template `combine` needs. A kernel that makes the pairs itself has them for writing.
pub(crate) fn combine(binder: &mut Binder, pairs: View, access: Access, routing: View) -> Value {
    json!({
        "pairs": binder.view("pairs", pairs, access, F32),
        "routing": binder.view("routing", routing, Read, U32),
        "slots": routing.width / 2,
    })
}

pub(crate) fn spans(spans: &Spans, tiling: &Tiling) -> Specialised {
    let mut binder = Binder::new();
    let (values, blocks) = span_jobs(&mut binder, spans, None, tiling);
    binder.finish("spans", spans.rows, tiling.threads, [blocks, spans.rows.total(), 1], values)
}

/// What the template `span_jobs` needs, and the workgroups that a row takes in a launch of their own.
/// What goes to `kept` stays in workgroup memory.
pub(crate) fn span_jobs(
    binder: &mut Binder,
    spans: &Spans,
    kept: Option<View>,
    tiling: &Tiling,
) -> (Value, u32) {
    let widest = spans.jobs.iter().map(|job| job.span).max().unwrap_or(1);
    // Few enough loop iterations for every driver, even with a tiling of one lane.
    let lanes = tiling
        .lanes
        .min(widest.next_power_of_two())
        .max(widest.div_ceil(1 << 14).next_power_of_two());
    let (mut jobs, mut total_blocks) = (Vec::new(), 0);
    for job in &spans.jobs {
        let count = job.input.width / job.span;
        let blocks = (count * lanes).div_ceil(tiling.threads);
        let mut values = json!({
            "input": binder.view("input", job.input, Read, F32),
            "select_outputs": job.select_outputs,
            "span": job.span,
            "spans": count,
            "norm": binder.norm(job.norm, F32),
            "rotation": job.rotation.map(|rotation| json!({ "offset": rotation.offset, "rotated": rotation.rotated })),
            "first_block": total_blocks,
            "blocks": blocks,
        });
        match &job.sink {
            Sink::View(out) if Some(*out) == kept => values["is_kept"] = true.into(),
            Sink::View(out) => values["out"] = binder.view("out", *out, Write, F32),
            Sink::Cache(cache, half) => {
                let word = if cache.element == CacheElement::Int8 { U32 } else { U32X4 };
                values["cache"] = binder.cache(cache, Write, word);
                values["cache_word"] = word.into();
                values["keys"] = (*half == CacheHalf::Keys).into();
            }
        }
        jobs.push(values);
        total_blocks += blocks;
    }
    let subgroups = tiling.subgroups && lanes <= tiling.lanes;
    (json!({ "jobs": jobs, "lanes": lanes, "subgroups": subgroups }), total_blocks)
}

/// What the template `routing` needs.
pub(crate) fn routing(binder: &mut Binder, route: &Route) -> Value {
    json!({
        "bias": route.bias.map(|bias| binder.bind("bias", bias, Read, F32)),
        "softmax": route.softmax,
        "scores": binder.view("scores", route.scores, Read, F32),
        "out": binder.view("routing", route.out, Write, U32),
        "top_k": route.top_k,
        "scale": float(route.scale),
    })
}

pub(crate) fn route(route: &Route) -> Specialised {
    let mut binder = Binder::new();
    let values = json!({ "route": routing(&mut binder, route) });
    let threads = route.scores.width.next_multiple_of(32).min(WIDE);
    binder.finish("route", route.rows, threads, [1, route.rows.total(), 1], values)
}

pub(crate) fn group(group: &Group) -> Specialised {
    let mut binder = Binder::new();
    let values = json!({
        "routing": binder.view("routing", group.routing, Read, U32),
        "groups": binder.groups(group.out, Write),
        "tiles": group.out.tiles,
        "tile_rows": group.out.tile_rows,
        "experts": group.experts,
    });
    let threads = group.experts.next_multiple_of(32).min(WIDE);
    binder.finish("group", group.rows, threads, [1, 1, 1], values)
}

pub(crate) fn slice_max(slices: &Slices, tiling: &Tiling) -> Specialised {
    let mut binder = Binder::new();
    let values = json!({
        "logits": binder.view("logits", slices.logits, Read, U32),
        "shaped": binder.view("shaped", slices.shaped, Write, U32),
        "maxima": binder.view("maxima", slices.maxima, Write, U32),
        "slice": slices.slice,
    });
    let workgroups = [slices.maxima.width, slices.rows.total(), 1];
    binder.finish("slice_max", slices.rows, tiling.threads, workgroups, values)
}

pub(crate) fn sample(Sample { slices, out }: &Sample) -> Specialised {
    let mut binder = Binder::new();
    let values = json!({
        "logits": binder.view("logits", slices.logits, Read, U32),
        "shaped": binder.view("shaped", slices.shaped, Read, U32),
        "maxima": binder.view("maxima", slices.maxima, Read, U32),
        "out": binder.view("out", *out, Write, U32),
        "slice": slices.slice,
    });
    binder.finish("sample", slices.rows, WIDE, [1, slices.rows.total(), 1], values)
}

pub(crate) fn score(score: &Score) -> Specialised {
    let mut binder = Binder::new();
    let values = json!({
        "logits": binder.view("logits", score.logits, Read, U32),
        "tokens": binder.view("tokens", score.tokens, Read, U32),
        "out": binder.view("out", score.out, Write, U32),
        "lowest": float(Score::LOWEST),
    });
    // A software driver pays for each thread, even of a row that asks for nothing.
    let threads = score.logits.width.div_ceil(64).next_multiple_of(32).min(WIDE);
    binder.finish("score", score.rows, threads, [1, score.rows.total(), 1], values)
}
