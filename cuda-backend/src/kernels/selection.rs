//! The parameters of the kernels that choose: experts for a row, rows for an expert, and tokens.

use laguna_compiler::plan::{Group, Route, Sample, Score, Slices};
use serde_json::json;

use super::WARP;
use super::parameters::{Geometry, Parameters, Specialised};

const SLICE_WARPS: u32 = 4;
const MOST_THREADS: u32 = 1024;
/// Room for the sampler's histogram and its few shared words.
const SAMPLER_STATE_BYTES: u32 = 1280;

/// Declares `routing` and the function `router_of`, from a row to its `Router`. Gives the
/// `experts_per_lane` of the template `routing`.
pub(super) fn router(parameters: &mut Parameters, route: &Route) -> u32 {
    let (experts, row_slots) = (route.scores.width, route.out.width / 2);
    parameters.view("scores", "const float", route.scores);
    match route.bias {
        Some(bias) => parameters.buffer("bias", "const float", bias),
        None => parameters.local("const float* const bias = nullptr;".into()),
    }
    parameters.view("routing", "unsigned", route.out);
    parameters.float("route_scale", route.scale);
    parameters.words([("experts", experts), ("top_k", route.top_k), ("row_slots", row_slots)]);
    let (has_bias, softmax) = (route.bias.is_some(), route.softmax);
    let fields = "scores.row(row), bias, experts, top_k, row_slots, route_scale";
    let router = format!("Router<{has_bias}, {softmax}>{{{fields}}}");
    parameters.local(format!("const auto router_of = [&](unsigned row) {{ return {router}; }};"));
    experts.div_ceil(WARP)
}

pub(super) fn route(route: &Route) -> Specialised {
    let mut parameters = Parameters::new(route.rows);
    let values = json!({ "experts_per_lane": router(&mut parameters, route) });
    let geometry = Geometry { grid: [route.rows.total(), 1, 1], threads: WARP, shared_bytes: 0 };
    parameters.finish("route", geometry, values)
}

pub(super) fn group(group: &Group) -> Specialised {
    let row_slots = group.routing.width / 2;
    let mut parameters = Parameters::new(group.rows);
    parameters.view("routing", "const unsigned", group.routing);
    parameters.buffer("groups", "unsigned", group.out.buffer);
    parameters.words([
        ("row_slots", row_slots),
        ("experts", group.experts),
        ("tiles", group.out.tiles),
        ("tile_rows", group.out.tile_rows),
    ]);
    let items = group.experts.max(group.rows.total() * row_slots);
    let threads = items.next_multiple_of(WARP).min(MOST_THREADS);
    let geometry = Geometry { grid: [1; 3], threads, shared_bytes: 3 * 4 * group.experts };
    parameters.finish("group", geometry, json!({}))
}

/// `qualifier` is `const` for the kernel that only reads what the other writes.
fn slice_parameters(slices: &Slices, qualifier: &str) -> Parameters {
    let mut parameters = Parameters::new(slices.rows);
    parameters.view("logits", "const float", slices.logits);
    parameters.view("shaped", &format!("{qualifier}float"), slices.shaped);
    parameters.view("maxima", &format!("{qualifier}unsigned"), slices.maxima);
    parameters.words([
        ("vocab", slices.logits.width),
        ("slice", slices.slice),
        ("slices", slices.maxima.width),
    ]);
    parameters
}

pub(super) fn slice_max(slices: &Slices) -> Specialised {
    let grid = [slices.maxima.width.div_ceil(SLICE_WARPS), slices.rows.total(), 1];
    let geometry = Geometry { grid, threads: SLICE_WARPS * WARP, shared_bytes: 0 };
    slice_parameters(slices, "").finish("slice_max", geometry, json!({}))
}

pub(super) fn sample(Sample { slices, out }: &Sample) -> Specialised {
    let mut parameters = slice_parameters(slices, "const ");
    parameters.view("out", "unsigned", *out);
    let geometry = Geometry {
        grid: [slices.rows.total(), 1, 1],
        // A warp reads a slice at a time.
        threads: (slices.maxima.width * WARP).min(MOST_THREADS),
        shared_bytes: SAMPLER_STATE_BYTES + 4 * slices.maxima.width,
    };
    let values = json!({ "most_threads": MOST_THREADS, "state_bytes": SAMPLER_STATE_BYTES });
    parameters.finish("sample", geometry, values)
}

pub(super) fn score(score: &Score) -> Specialised {
    let mut parameters = Parameters::new(score.rows);
    parameters.view("logits", "const float", score.logits);
    parameters.view("tokens", "const unsigned", score.tokens);
    parameters.view("out", "unsigned", score.out);
    parameters.word("vocab", score.logits.width);
    parameters.float("lowest", Score::LOWEST);
    let geometry = Geometry {
        grid: [score.rows.total(), 1, 1],
        threads: score.logits.width.div_ceil(16).next_multiple_of(WARP).min(MOST_THREADS),
        // A word for each warp.
        shared_bytes: 4 * WARP,
    };
    parameters.finish("score", geometry, json!({ "most_threads": MOST_THREADS }))
}
