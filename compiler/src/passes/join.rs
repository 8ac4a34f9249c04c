//! Joining: in a step of one row, routing and the sum over slots move into the experts' launches.
//!
//! Each is a few microseconds of work for one workgroup or a few, during which the rest of the card
//! would idle. The arithmetic stays the same, and so do a row's bits. This pass follows splitting,
//! since it must know which weights a launch has, and how many bindings it has left.

use crate::Capabilities;
use crate::plan::*;

pub(super) fn join(launches: &mut Vec<Launch>, cards: &[Capabilities]) {
    launches.dedup_by(|next, launch| {
        let joined = match (&launch.kernel, &next.kernel) {
            _ if launch.card != next.card => None,
            (Kernel::Route(route), Kernel::Matmul(matmul)) => with_route(matmul, route),
            (Kernel::Matmul(matmul), Kernel::Map(map)) => with_combine(matmul, map),
            _ => None,
        };
        let most = cards[launch.card].max_bindings;
        let fits = |kernel: &Kernel| kernel.bindings().len() as u32 <= most;
        let Some(kernel) = joined.map(Kernel::Matmul).filter(fits) else { return false };
        launch.kernel = kernel;
        launch.ops.append(&mut next.ops);
        true
    });
}

fn with_route(matmul: &Matmul, route: &Route) -> Option<Matmul> {
    (matmul.experts?.source == TileSource::Routing(route.out))
        .then(|| Matmul { route: Some(Box::new(route.clone())), ..matmul.clone() })
}

fn with_combine(matmul: &Matmul, map: &Map) -> Option<Matmul> {
    let Some(MapSource::Combine { pairs, routing }) = map.source else { return None };
    let (experts, parts) = (matmul.experts?, &matmul.weights.parts);
    let all_experts = experts.routed + matmul.rows.slots - experts.top_k;
    let makes_all_pairs = matmul.epilogue.out == pairs
        && parts.iter().all(|part| part.rows == (0..pairs.width))
        && parts.iter().map(|part| part.experts.len() as u32).sum::<u32>() == all_experts;
    let can_join = experts.source == TileSource::Routing(routing)
        && makes_all_pairs
        && pairs.width <= Matmul::WIDEST_COMBINE
        && matmul.route.is_none();
    can_join.then(|| Matmul { combine: Some(Box::new(map.epilogue.clone())), ..matmul.clone() })
}
