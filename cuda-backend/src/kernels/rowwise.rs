//! The parameters of the kernels that work on each row by itself.

use laguna_compiler::plan::{Access, Map, MapSource, Sink, Spans};
use serde_json::json;

use super::parameters::{Geometry, Parameters, Specialised};
use super::span::{self, Sizes};
use super::{WARP, attention};

const THREADS: u32 = 128;
/// A span wider than any head gets a whole block.
const WIDEST_FOR_A_WARP: u32 = 256;

pub(super) fn map(map: &Map) -> Specialised {
    let mut parameters = Parameters::new(map.rows);
    let combined_slots = match map.source {
        Some(MapSource::Merge { partials, splits, head_dim }) => {
            return attention::merge(map, partials, splits, head_dim);
        }
        Some(MapSource::Combine { pairs, routing }) => {
            parameters.view("pairs", "const float", pairs);
            parameters.view("routing", "const unsigned", routing);
            routing.width / 2
        }
        None => 0,
    };
    let width = map.epilogue.out.width;
    parameters.word("width", width);
    parameters.epilogue("", &map.epilogue);
    let grid = [width.div_ceil(THREADS), map.rows.total(), 1];
    let geometry = Geometry { grid, threads: THREADS, shared_bytes: 0 };
    parameters.finish("map", geometry, json!({ "combines": combined_slots }))
}

pub(super) fn spans(spans: &Spans) -> Specialised {
    let mut parameters = Parameters::new(spans.rows);
    let (mut jobs, mut blocks) = (Vec::new(), 0);
    for (index, job) in spans.jobs.iter().enumerate() {
        let name = format!("job{index}");
        let lanes = if job.span > WIDEST_FOR_A_WARP { THREADS } else { WARP };
        let count = job.input.width / job.span;
        blocks += (count * lanes).div_ceil(THREADS);
        parameters.word(&format!("{name}_spans"), count);
        parameters.word(&format!("{name}_end_block"), blocks);
        match &job.sink {
            Sink::View(out) => parameters.view(&format!("{name}_out"), "float", *out),
            Sink::Cache(cache, _) => {
                parameters.cache(&format!("{name}_cache"), cache, Access::Write);
            }
        }
        span::declare(&mut parameters, &name, job, &format!("{name}_cache"), Sizes::Arguments);
        jobs.push(json!({ "lanes": lanes, "caches": matches!(job.sink, Sink::Cache(..)) }));
    }
    let grid = [blocks, spans.rows.total(), 1];
    let geometry = Geometry { grid, threads: THREADS, shared_bytes: 4 * THREADS / WARP };
    let values = json!({ "threads": THREADS, "jobs": jobs, "int8_scales": span::INT8_SCALES });
    parameters.finish("spans", geometry, values)
}
