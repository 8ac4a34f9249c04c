//! Joining: in decode, launches of a few microseconds move into their neighbours.
//!
//! Each is work for one workgroup or a few, during which the rest of the card would idle. On any
//! card, a step of one row routes and combines within the experts' launches; the other joins are
//! [fast paths](FastPaths). This pass follows splitting, since it must know which weights and keys a
//! launch has, and how many bindings it has left.

use super::Context;
use crate::format::{CacheElement, Format};
use crate::plan::*;
use crate::{Capabilities, FastPaths};

pub(super) fn join(launches: &mut Vec<Launch>, context: Context) {
    launches.dedup_by(|next, launch| {
        let card = &context.cards[launch.card];
        let fits = |kernel: &Kernel| kernel.bindings().len() as u32 <= card.max_bindings;
        let all_keys = context.options.max_model_len;
        if launch.card != next.card {
            return false;
        }
        let Some(kernel) = joined(&launch.kernel, &next.kernel, card, all_keys).filter(fits) else {
            return false;
        };
        launch.kernel = kernel;
        launch.ops.append(&mut next.ops);
        true
    });
}

fn joined(first: &Kernel, second: &Kernel, card: &Capabilities, all_keys: u32) -> Option<Kernel> {
    let fast = card.fast;
    let is_whole = |attention: &Attention| {
        let heads = attention.cache.heads.len() as u32 * attention.group;
        attention.keys == (0..all_keys)
            && heads * attention.cache.head_dim == attention.queries.width
    };
    let joins = |attention: &Attention| fast.joins_attention && is_whole(attention);
    // The one new key is then read only by the workgroup that writes it. That reads and writes
    // whole 16-byte words, which in an int8 cache have several positions.
    let joins_one_row = |attention: &Attention| {
        fast.joins_spans
            && attention.rows.capacity == 1
            && attention.cache.element != CacheElement::Int8
            && attention.joined_bytes() <= card.workgroup_bytes
            && is_whole(attention)
    };
    match (first, second) {
        (Kernel::Spans(spans), Kernel::Attention(attention))
            if joins(attention) || joins_one_row(attention) =>
        {
            with_spans(attention, spans).map(Kernel::Attention)
        }
        (Kernel::Attention(attention), Kernel::Map(map)) if joins(attention) => {
            let merge = Some(Box::new(map.epilogue.clone()));
            (map.source == Some(attention.merge_source()))
                .then(|| Kernel::Attention(Attention { merge, ..attention.clone() }))
        }
        (Kernel::Matmul(router), Kernel::Route(route)) if fast.joins_router => {
            with_selection(router, route).map(Kernel::Matmul)
        }
        (Kernel::Matmul(router), Kernel::Group(group)) => {
            let mut router = router.clone();
            let select = router.select.as_mut().filter(|it| it.route.out == group.routing)?;
            select.group = Some(group.clone());
            Some(Kernel::Matmul(router))
        }
        (Kernel::Route(route), Kernel::Matmul(matmul)) => {
            with_route(matmul, route).map(Kernel::Matmul)
        }
        (Kernel::Matmul(matmul), Kernel::Map(map)) => {
            with_combine(matmul, map, fast).map(Kernel::Matmul)
        }
        _ => None,
    }
}

fn with_spans(attention: &Attention, spans: &Spans) -> Option<Attention> {
    let sinks = [
        Sink::View(attention.queries),
        Sink::Cache(attention.cache.clone(), CacheHalf::Keys),
        Sink::Cache(attention.cache.clone(), CacheHalf::Values),
    ];
    let has_job = |sink: &Sink| spans.jobs.iter().any(|job| job.sink == *sink);
    (spans.jobs.len() == sinks.len() && sinks.iter().all(has_job))
        .then(|| Attention { spans: Some(Box::new(spans.clone())), ..attention.clone() })
}

fn with_selection(router: &Matmul, route: &Route) -> Option<Matmul> {
    let [part] = &router.weights.parts[..] else { return None };
    let can_join = router.epilogue.out == route.scores
        && part.rows == (0..route.scores.width)
        && matches!(part.format, Format::Float(_));
    let select = Some(Box::new(Selection { route: route.clone(), group: None }));
    can_join.then(|| Matmul { select, ..router.clone() })
}

fn with_route(matmul: &Matmul, route: &Route) -> Option<Matmul> {
    (matmul.experts?.source == TileSource::Routing(route.out))
        .then(|| Matmul { route: Some(Box::new(route.clone())), ..matmul.clone() })
}

fn with_combine(matmul: &Matmul, map: &Map, fast: FastPaths) -> Option<Matmul> {
    let Some(MapSource::Combine { pairs, routing }) = map.source else { return None };
    let (experts, parts) = (matmul.experts?, &matmul.weights.parts);
    let routed = experts.places.map_or(experts.routed, |places| places.slots);
    let all_experts = routed + matmul.rows.slots - experts.top_k;
    let makes_all_pairs = matmul.epilogue.out == pairs
        && experts.places.is_none_or(|places| places.has_all)
        && parts.iter().all(|part| part.rows == (0..pairs.width))
        && parts.iter().map(|part| part.experts.len() as u32).sum::<u32>() == all_experts;
    let can_join = (fast.joins_combine || experts.source == TileSource::Routing(routing))
        && makes_all_pairs
        && pairs.width <= Matmul::WIDEST_COMBINE
        && matmul.route.is_none();
    let combine = Some(Box::new(Combine { routing, epilogue: map.epilogue.clone() }));
    can_join.then(|| Matmul { combine, ..matmul.clone() })
}
