//! The parameters of the decode matmul.

use laguna_compiler::format::{COLUMN_ALIGNMENT, Format};
use laguna_compiler::plan::{BufferId, Matmul, TileSource, View};
use serde_json::{Value, json};

use super::matmul::{WARPS, describe, operands, weights};
use super::parameters::{Geometry, Parameters, Specialised};
use super::{Card, DecodeGrid, WARP, selection};

/// Runs of 32 columns that a warp takes in each turn of its loop.
const ROUND: u32 = 4;
/// What a warp can have if three blocks are to share the 100 KiB of an SM of sm_86, of which the
/// driver keeps 1 KiB for each.
const WARP_BYTES: u32 = ((100 << 10) / 3 - (1 << 10)) / 128 * 128 / WARPS;
/// Plans that need no more counters than this share a kernel.
const FEWEST_COUNTERS: u32 = 1 << 14;

pub(super) fn matmul(matmul: &Matmul, card: &Card) -> Specialised {
    let mut parameters = Parameters::new(matmul.rows);
    let grid = DecodeGrid::new(matmul, card);
    let (formats, parts, blocks) = weights(&mut parameters, &matmul.weights, grid.block_rows());
    operands(&mut parameters, matmul, grid.block_rows());
    parameters.words([("tile_rows", matmul.tile_rows), ("warp_rows", grid.warp_rows)]);
    let route = matmul.route.as_ref().map(|route| selection::router(&mut parameters, route));

    let (tile_source, launched) = match matmul.experts {
        None => ("dense", [grid.tiles, blocks, 1]),
        Some(experts) => {
            let (name, words) = match experts.source {
                TileSource::Routing(_) if route.is_some() => {
                    ("routing", View::whole(BufferId::Step, 0))
                }
                TileSource::Routing(routing) => ("routing", routing),
                TileSource::Groups(groups) => ("groups", View::whole(groups.buffer, 0)),
            };
            let shared_blocks = grid.shared_tiles << grid.shared_shift;
            parameters.view("tile_words", "const unsigned", words);
            parameters.words([
                ("routed_experts", experts.routed),
                ("shared_blocks", shared_blocks),
                ("shared_shift", grid.shared_shift),
            ]);
            (name, [blocks, shared_blocks + grid.tiles, 1])
        }
    };
    let combines = matmul.combine.as_ref().map(|combine| {
        parameters.view("combined_routing", "const unsigned", combine.routing);
        parameters.epilogue("combined_", &combine.epilogue);
        let counters = matmul.rows.capacity * blocks * (WARPS / grid.column_warps);
        let counters = counters.next_power_of_two().max(FEWEST_COUNTERS);
        json!({ "slots": matmul.rows.slots, "counters": counters })
    });

    let (warp_tiles, tokens) = (grid.warp_rows.div_ceil(16), matmul.tile_rows.next_power_of_two());
    let rooms: Vec<Room> =
        formats.iter().map(|&format| Room::new(format, warp_tiles, tokens)).collect();
    let warp_bytes = rooms.iter().map(|room| room.bytes).max().unwrap_or(0);
    let with_ring = |(&format, room): (&Format, &Room)| {
        let mut described = describe(format);
        described["stage_units"] = room.stage_units.into();
        described["stages"] = room.stages.into();
        described
    };
    let values = json!({
        "formats": formats.iter().zip(&rooms).map(with_ring).collect::<Value>(),
        "parts": parts,
        "warps": WARPS,
        "column_warps": grid.column_warps,
        "warp_tiles": warp_tiles,
        "tokens": tokens,
        "warp_bytes": warp_bytes,
        // A round of activations for 16 tokens takes too many registers for a third block.
        "resident_blocks": if tokens <= 8 && warp_bytes <= WARP_BYTES { 3 } else { 2 },
        "norm": matmul.norm.is_some(),
        "paired": matmul.paired,
        "ragged": !matmul.weights.columns.is_multiple_of(ROUND * COLUMN_ALIGNMENT),
        "tile_source": tile_source,
        "experts_per_lane": route,
        "combines": combines,
    });
    let geometry =
        Geometry { grid: launched, threads: WARPS * WARP, shared_bytes: WARPS * warp_bytes };
    parameters.finish("matmul_decode", geometry, values)
}

/// A warp's shared memory for one format: a ring of codes, a round's scales, and activations.
struct Room {
    /// Runs of 32 columns in a stage of the ring.
    stage_units: u32,
    stages: u32,
    bytes: u32,
}

impl Room {
    fn new(format: Format, warp_tiles: u32, tokens: u32) -> Self {
        let rows = 16 * warp_tiles;
        // The words that each 32 columns have for a row of weights, and for a token.
        let (low_bits, scales, totals) = match format {
            Format::Float(_) => (format.bits(), 0, 0),
            Format::Quantised(quantised) => {
                let groups = COLUMN_ALIGNMENT.div_ceil(quantised.group);
                let offsets = if quantised.has_minimums() { groups } else { 0 };
                let detail = u32::from(format.has_zero_points() || format.has_grid());
                (quantised.planes()[0], groups + offsets + detail, offsets)
            }
        };
        let others = 4 * ROUND * (rows * scales + tokens.min(4) * (COLUMN_ALIGNMENT + totals));
        // About 2 KiB: a cache line of each of 16 rows, or half of one of 32.
        let unit_bytes = |bits: u32| COLUMN_ALIGNMENT * bits / 8;
        let stage_units = (128 / warp_tiles / unit_bytes(low_bits)).clamp(1, ROUND);
        let stage_bytes = stage_units * (rows + 1) * unit_bytes(format.bits());
        let stages = ((WARP_BYTES - others) / stage_bytes).clamp(2, 4);
        Self { stage_units, stages, bytes: stages * stage_bytes + others }
    }
}
