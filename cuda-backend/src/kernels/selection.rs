//! The parameters of the kernels that choose experts for a row, and rows for an expert.

use laguna_compiler::format::{Float, Format};
use laguna_compiler::plan::{Group, Matmul, Part, Route, Selection};
use serde_json::json;

use super::WARP;
use super::parameters::{Geometry, Parameters, Specialised};

const MOST_GROUP_THREADS: u32 = 1024;
/// What a block of the joined router scores. Laguna's 256 experts make 64 blocks.
const BLOCK_EXPERTS: u32 = 4;
const BLOCK_TOKENS: u32 = 4;
/// Columns that one of its threads takes at a time: 16 bytes of 16-bit weights.
const RUN: u32 = 8;
/// Its last block routes a row with each warp, so even a narrow router has a few.
const FEWEST_ROUTER_THREADS: u32 = 128;
/// A run for each thread at S's width.
const MOST_ROUTER_THREADS: u32 = 384;

/// Declares `routing` and the function `router_of`, from a row to its `Router`. Gives the
/// `experts_per_lane` of the template `routing`.
pub(super) fn router(parameters: &mut Parameters, route: &Route) -> u32 {
    parameters.view("scores", "const float", route.scores);
    router_on_scores(parameters, route)
}

/// As [`router`], once `scores` is declared.
fn router_on_scores(parameters: &mut Parameters, route: &Route) -> u32 {
    let (experts, row_slots) = (route.scores.width, route.out.width / 2);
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

/// Declares what `group_pairs` takes beside the routing. Gives the shared memory that it needs.
fn grouping(parameters: &mut Parameters, group: &Group) -> u32 {
    parameters.buffer("groups", "unsigned", group.out.buffer);
    parameters.words([
        ("grouped_experts", group.experts),
        ("tiles", group.out.tiles),
        ("tile_rows", group.out.tile_rows),
    ]);
    3 * 4 * group.experts
}

pub(super) fn group(group: &Group) -> Specialised {
    let row_slots = group.routing.width / 2;
    let mut parameters = Parameters::new(group.rows);
    parameters.view("routing", "const unsigned", group.routing);
    parameters.word("row_slots", row_slots);
    let shared_bytes = grouping(&mut parameters, group);
    let items = group.experts.max(group.rows.total() * row_slots);
    let threads = items.next_multiple_of(WARP).min(MOST_GROUP_THREADS);
    parameters.finish("group", Geometry { grid: [1; 3], threads, shared_bytes }, json!({}))
}

/// A router's matmul, with the selection that it has joined.
pub(super) fn joined_router(
    matmul: &Matmul,
    Selection { route, group }: &Selection,
) -> Specialised {
    let [Part { format: format @ Format::Float(float), buffer, offset, .. }] =
        matmul.weights.parts[..]
    else {
        unreachable!("only a router that is one matrix of floats is joined")
    };
    let (capacity, columns) = (matmul.rows.capacity, matmul.weights.columns);
    let mut parameters = Parameters::new(matmul.rows);
    parameters.buffer("matrix", "const unsigned char", buffer);
    parameters.view("input", "const float", matmul.input);
    parameters.words([
        ("matrix_offset", offset as u32),
        ("row_bytes", format.row_layout(columns).bytes),
        ("columns", columns),
        ("capacity", capacity),
    ]);
    match matmul.norm {
        Some(norm) => parameters.norm("", norm),
        None => parameters.local("const float *const gains = nullptr, eps = 0.0f;".into()),
    }
    parameters.epilogue("", &matmul.epilogue);
    parameters.local("const View<float> scores = out;".into());
    let experts_per_lane = router_on_scores(&mut parameters, route);
    let grouping_bytes = group.as_ref().map_or(0, |group| grouping(&mut parameters, group));

    // This sets the order of a dot product's sum, so it must not depend on the number of rows.
    let runs = columns.div_ceil(RUN);
    let threads = runs.div_ceil(runs.div_ceil(MOST_ROUTER_THREADS));
    let threads = threads.next_multiple_of(WARP).max(FEWEST_ROUTER_THREADS);
    let tokens = if capacity == 1 { 1 } else { BLOCK_TOKENS };
    let geometry = Geometry {
        grid: [route.scores.width.div_ceil(BLOCK_EXPERTS), capacity.div_ceil(tokens), 1],
        threads,
        shared_bytes: grouping_bytes.max(4 * threads / WARP * tokens * (BLOCK_EXPERTS + 1)),
    };
    // With wider weights or more keys for a lane, the registers of two full blocks would spill.
    let resident_blocks = if float == Float::F32 || experts_per_lane > 8 { 1 } else { 2 };
    let values = json!({
        "resident_blocks": resident_blocks,
        "experts_per_lane": experts_per_lane,
        "groups": group.is_some(),
        "block_experts": BLOCK_EXPERTS,
        "block_tokens": tokens,
        "run": RUN,
        "most_threads": MOST_ROUTER_THREADS,
        "float": float.name(),
        "norm": matmul.norm.is_some(),
        "ragged": !columns.is_multiple_of(RUN),
    });
    parameters.finish("router", geometry, values)
}
