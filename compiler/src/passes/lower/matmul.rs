//! How a matmul's rows are divided into tiles, and experts' rows into groups.

use super::Lowering;
use crate::ir::{Node, NodeId, RowKind};
use crate::passes::narrow::expert_tile_rows;
use crate::plan::*;

impl Lowering<'_> {
    pub(super) fn matmul(&self, node: &Node, rows: Rows, input: View, out: View) -> Kernel {
        assert_eq!(input.offset % 4, 0, "a matmul reads its input as vec4");
        let input_is_pairs = matches!(self.graph[node.inputs[0]].shape.rows, RowKind::Pairs(_));
        let experts =
            node.inputs.get(1).map(|route| ExpertTiles { input_is_pairs, ..self.tiles[route] });
        let blocking = &self.context.cards[self.card].blocking;
        // The head sees a few rows even in prefill.
        let family = if rows.outputs { Family::Decode } else { self.shape.family };
        let tile_rows = match (experts.map(|experts| experts.source), family) {
            (Some(TileSource::Routing(_)), _) => 1,
            (Some(TileSource::Groups(groups)), _) => groups.tile_rows,
            (None, Family::Decode) => rows.capacity.min(blocking.decode_rows),
            (None, Family::Prefill) => blocking.prefill_rows,
        };
        Kernel::Matmul(Matmul {
            family: if blocking.staged_prefill { family } else { Family::Decode },
            rows,
            tile_rows,
            input,
            select_outputs: false,
            norm: None,
            weights: Weights { columns: input.width, parts: Vec::new() },
            paired: false,
            experts,
            epilogue: Epilogue::store(out),
            route: None,
            combine: None,
            select: None,
            narrowed: None,
            integers: false,
            arranged: None,
        })
    }

    pub(super) fn route(&mut self, id: NodeId, route: Route) -> Vec<Kernel> {
        let Route { rows, top_k, out: routing, .. } = route;
        let routed = route.scores.width;
        let tiles =
            |source| ExpertTiles { routed, top_k, input_is_pairs: false, source, places: None };
        if rows.capacity == 1 && self.shape.family == Family::Decode {
            self.tiles.insert(id, tiles(TileSource::Routing(routing)));
            return vec![Kernel::Route(route)];
        }
        let blocking = &self.context.cards[self.card].blocking;
        let per_expert = (rows.capacity * top_k).div_ceil(routed);
        let tile_rows = match self.shape.family {
            Family::Decode => rows.capacity.min(blocking.expert_rows),
            Family::Prefill if self.context.narrows(self.card) => expert_tile_rows(per_expert),
            Family::Prefill => {
                let fewest = if blocking.staged_prefill { 16 } else { 2 };
                per_expert.next_power_of_two().clamp(fewest, blocking.prefill_rows)
            }
        };
        let experts = routed + u32::from(route.shared);
        let pairs = rows.capacity * routing.width / 2;
        // At worst, every expert leaves a tile with one pair.
        let count = pairs.min((pairs + experts * (tile_rows - 1)) / tile_rows);
        let out =
            Groups { buffer: self.value(1, 4 * count + pairs).buffer, tiles: count, tile_rows };
        self.tiles.insert(id, tiles(TileSource::Groups(out)));
        vec![Kernel::Route(route), Kernel::Group(Group { rows, routing, experts, out })]
    }
}
