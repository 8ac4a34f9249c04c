//! Choosing experts, and sorting rows by expert.

use laguna_compiler::plan::{Group, Route};

use super::sample::sortable;
use super::{Buffers, Inputs};

pub(super) fn route(route: &Route, inputs: &Inputs, out: &mut Buffers) {
    let bias: Option<&[f32]> = route.bias.map(|bias| inputs.buffers.get(bias));
    // The best so far, with their keys. The lower id wins a tie.
    let mut best: Vec<(u32, usize)> = Vec::new();
    for row in 0..inputs.active(route.rows) {
        let scores: &[f32] = inputs.buffers.row(route.scores, row);
        best.clear();
        for (expert, &score) in scores.iter().enumerate() {
            let key = sortable(bias.map_or(score, |bias| score + bias[expert]));
            if best.get(route.top_k as usize - 1).is_none_or(|&(worst, _)| key > worst) {
                best.truncate(route.top_k as usize - 1);
                best.insert(best.partition_point(|&(other, _)| other >= key), (key, expert));
            }
        }
        let share = |expert: usize| match route.softmax {
            true => (scores[expert] - scores[best[0].1]).exp(),
            false => scores[expert],
        };
        let total: f32 = best.iter().map(|&(_, expert)| share(expert)).sum();

        let routed = best.iter().map(|&(_, expert)| (expert, share(expert) / total * route.scale));
        let slots = routed.chain(route.shared.then_some((scores.len(), 1.0)));
        let (ids, weights) =
            out.row_mut::<u32>(route.out, row).split_at_mut(route.out.width as usize / 2);
        for (slot, (expert, weight)) in slots.enumerate() {
            (ids[slot], weights[slot]) = (expert as u32, weight.to_bits());
        }
    }
}

pub(super) fn group(group: &Group, inputs: &Inputs, out: &mut Buffers) {
    let slots = group.routing.width as usize / 2;
    let expert = |&pair: &u32| {
        inputs.buffers.row::<u32>(group.routing, pair as usize / slots)[pair as usize % slots]
    };
    let mut pairs: Vec<u32> = (0..(inputs.active(group.rows) * slots) as u32).collect();
    pairs.sort_by_cached_key(expert);

    let (tiles, list) =
        out.get_mut::<u32>(group.out.buffer).split_at_mut(4 * group.out.tiles as usize);
    list[..pairs.len()].copy_from_slice(&pairs);
    tiles.fill(0);
    let runs = pairs.chunk_by(|a, b| expert(a) == expert(b));
    let mut first = 4 * group.out.tiles;
    for (index, pairs) in runs.flat_map(|run| run.chunks(group.out.tile_rows as usize)).enumerate()
    {
        tiles[4 * index..][..3].copy_from_slice(&[expert(&pairs[0]), first, pairs.len() as u32]);
        first += pairs.len() as u32;
    }
}
