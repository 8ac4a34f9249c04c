//! Dealing layers out to the stages of a pipeline.

use crate::format::Format;
use crate::ir::{CacheId, Op};
use crate::passes::stage_of_each_node;
use crate::plan::Output;
use crate::{Model, Options};

/// The bytes of some layers, on all cards of a stage together.
#[derive(Clone, Copy, Default)]
struct Load {
    /// Weights, and sliding pages.
    fixed: f64,
    per_full_page: f64,
}

/// Deals layers out to stages whose cards have `capacities` bytes together. First it makes room
/// for as many full-attention pages as it can, up to those of `options`; then it evens out how
/// full the stages are. There must be no more stages than layers.
pub fn deal_layers(
    model: &Model,
    formats: &[Format],
    options: &Options,
    capacities: &[u64],
) -> Vec<u32> {
    let layers = loads(model, formats, options);
    let deal = |pages: f64, fullness: f64| {
        let mut rest = &layers[..];
        let mut counts = Vec::new();
        for (stage, &capacity) in capacities.iter().enumerate() {
            let mut room = capacity as f64 * fullness;
            let later_stages = capacities.len() - stage - 1;
            let taken = rest[..rest.len() - later_stages].iter().take_while(|layer| {
                room -= layer.fixed + pages * layer.per_full_page;
                room >= 0.0
            });
            let count = Some(taken.count()).filter(|&count| count > 0)?;
            counts.push(count as u32);
            rest = &rest[count..];
        }
        rest.is_empty().then_some(counts)
    };
    let pages = bisect(0.0, f64::from(options.pages[0]), |pages| deal(pages, 1.0).is_some());
    // So full that any stage could hold the whole model.
    let total: f64 = layers.iter().map(|layer| layer.fixed + pages * layer.per_full_page).sum();
    let ample = 2.0 * total / capacities.iter().min().map_or(1.0, |&least| least.max(1) as f64);
    deal(pages, bisect(ample, 0.0, |fullness| deal(pages, fullness).is_some()))
        .expect("ample room holds the model")
}

/// The value nearest to `bad` for which `holds`, or `good` if there is none.
fn bisect(mut good: f64, mut bad: f64, holds: impl Fn(f64) -> bool) -> f64 {
    for _ in 0..50 {
        let middle = good.midpoint(bad);
        *if holds(middle) { &mut good } else { &mut bad } = middle;
    }
    good
}

/// The load of each layer. The first carries the embedding, and the last the head and the drafter.
fn loads(model: &Model, formats: &[Format], options: &Options) -> Vec<Load> {
    let layers = model
        .target
        .outputs
        .iter()
        .filter(|(output, _)| matches!(output, Output::Hidden(1..)))
        .count();
    let mut loads = vec![Load::default(); layers];
    let roundings = model.roundings(formats, options.rounded);
    let mut counted = vec![false; formats.len()];
    let one_layer_each = vec![1; layers];
    for (graph, stores) in [(Some(&model.target), true), (model.draft.as_ref(), false)] {
        let Some(graph) = graph else { continue };
        for (node, layer) in graph.nodes.iter().zip(stage_of_each_node(graph, &one_layer_each)) {
            for id in node
                .op
                .matrices()
                .filter(|id| !std::mem::replace(&mut counted[id.0 as usize], true))
            {
                let matrix = &model.tensors()[id];
                let format = roundings[id.0 as usize].unwrap_or(formats[id.0 as usize]);
                let row_bytes = format.row_layout(matrix.columns).bytes;
                loads[layer].fixed += f64::from(matrix.row_count()) * f64::from(row_bytes);
            }
            if let (Op::Store(CacheId(cache)), true) = (&node.op, stores) {
                let cache = &model.caches()[*cache];
                let page_bytes = cache.page_bytes(options.cache_element) as f64;
                match cache.window {
                    Some(_) => loads[layer].fixed += page_bytes * f64::from(options.pages[1]),
                    None => loads[layer].per_full_page += page_bytes,
                }
            }
        }
    }
    loads
}
