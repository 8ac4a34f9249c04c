//! The parameters of the kernels that work on each row by itself.

use laguna_compiler::format::CacheElement;
use laguna_compiler::plan::{Access, CacheHalf, Map, MapSource, Sink, Spans};
use serde_json::json;

use super::parameters::{Geometry, Parameters, Specialised};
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
        let name = |field: &str| format!("job{index}_{field}");
        let lanes = if job.span > WIDEST_FOR_A_WARP { THREADS } else { WARP };
        let count = job.input.width / job.span;
        blocks += (count * lanes).div_ceil(THREADS);
        parameters.view(&name("input"), "const float", job.input);
        parameters.word(&name("span"), job.span);
        parameters.word(&name("spans"), count);
        parameters.word(&name("end_block"), blocks);
        if let Some(norm) = job.norm {
            parameters.norm(&name(""), norm);
        }
        if let Some(rotation) = job.rotation {
            parameters.word(&name("angles_at"), rotation.offset);
            parameters.word(&name("pairs"), rotation.rotated / 2);
        }
        let cache = match &job.sink {
            Sink::View(out) => {
                parameters.view(&name("out"), "float", *out);
                None
            }
            Sink::Cache(cache, half) => {
                parameters.cache(&name("cache"), cache, Access::Write);
                parameters.word(&name("pool"), cache.pool as u32);
                let keys = *half == CacheHalf::Keys;
                parameters.word(&name("head_bytes"), cache.element.head_page_bytes(cache.head_dim));
                Some(json!({ "keys": keys, "element": cache.element.name() }))
            }
        };
        jobs.push(json!({
            "lanes": lanes,
            "select_outputs": job.select_outputs,
            "norm": job.norm.is_some(),
            "rotates": job.rotation.is_some(),
            "cache": cache,
        }));
    }
    let grid = [blocks, spans.rows.total(), 1];
    let geometry = Geometry { grid, threads: THREADS, shared_bytes: 4 * THREADS / WARP };
    parameters.finish("spans", geometry, json!({ "threads": THREADS, "jobs": jobs, "int8_scales": CacheElement::INT8_SCALES.map(f32::to_bits) }))
}
