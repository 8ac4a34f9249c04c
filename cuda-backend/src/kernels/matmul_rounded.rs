//! The parameters of the prefill matmul with one product, and of the kernel that rounds its input.

use laguna_compiler::format::{COLUMN_ALIGNMENT, Float, Format};
use laguna_compiler::plan::{BufferId, Matmul, NarrowedRow, View, Weights};
use serde_json::{Value, json};

use super::matmul::{self, Ring, Shape, WARPS};
use super::parameters::{Geometry, Parameters, Specialised};
use super::{Card, WARP};

/// The rows that an SM is narrowing should fit its L1, as each is read twice.
const MOST_NARROWING_THREADS: u32 = 256;
/// What the driver keeps of an SM's shared memory for each block. A card's figure allows for one.
const RESERVED_SHARED_BYTES: u32 = 1024;

pub(super) fn matmul(matmul: &Matmul, narrowed: BufferId, card: &Card) -> [Specialised; 2] {
    assert!(!matmul.select_outputs, "the head takes the decode kernel");
    let Weights { columns, parts } = &matmul.weights;
    let row = NarrowedRow::new(*columns, parts.iter().map(|part| part.format));
    let narrowed = View::whole(narrowed, row.words());
    [narrow(matmul, &row, narrowed), multiply(matmul, &row, narrowed, card)]
}

fn narrow(matmul: &Matmul, row: &NarrowedRow, narrowed: View) -> Specialised {
    let (rows, columns) = (matmul.input_rows(), matmul.weights.columns);
    let mut parameters = Parameters::new(rows);
    parameters.view("input", "const float", matmul.input);
    parameters.view("out", "unsigned", narrowed);
    parameters.word("columns", columns);
    parameters.words([("plane_words", row.plane_words), ("scale_at", row.scale_at())]);
    if let Some(norm) = matmul.norm {
        parameters.norm("", norm);
    }
    let threads = columns.div_ceil(4).next_multiple_of(WARP).min(MOST_NARROWING_THREADS);
    let values = json!({
        "planes": row.planes.iter().map(|plane| plane.name()).collect::<Value>(),
        "norm": matmul.norm.is_some(),
        "ragged": !columns.is_multiple_of(COLUMN_ALIGNMENT),
    });
    let geometry =
        Geometry { grid: [rows.total(), 1, 1], threads, shared_bytes: threads / WARP * 8 };
    parameters.finish("narrow", geometry, values)
}

fn multiply(matmul: &Matmul, row: &NarrowedRow, narrowed: View, card: &Card) -> Specialised {
    let mut parameters = Parameters::new(matmul.rows);
    let tiles = matmul::tiles(&mut parameters, matmul);
    let shape = shape(matmul, tiles, card);
    let (formats, parts, blocks) =
        matmul::weights(&mut parameters, &matmul.weights, shape.block_rows());
    matmul::places(&mut parameters, matmul);
    parameters.view("input", "const float", narrowed);
    parameters.words([
        ("pairs_per_input", matmul.rows.slots / matmul.input_rows().slots),
        ("block_rows", shape.block_rows()),
        ("plane_words", row.plane_words),
        ("scale_at", row.scale_at()),
    ]);
    parameters.local("constexpr bool select_outputs = false;".into());
    parameters.epilogue("", &matmul.epilogue);

    // Two units ahead, unless that leaves an SM room for only one block.
    let mut stages = Stages { shape: &shape, units_ahead: 2 };
    if 2 * stages.shared_bytes(&formats) + RESERVED_SHARED_BYTES > card.shared_bytes {
        stages.units_ahead = 1;
    }
    let values = json!({
        "formats": formats.iter().map(|&format| stages.describe(format, row)).collect::<Value>(),
        "parts": parts,
        "warps": WARPS,
        "warp_tiles": shape.warp_tiles,
        "token_tiles": shape.token_tiles,
        "ring_bytes": stages.ring_bytes(&formats),
        "units_ahead": stages.units_ahead,
        "experts": matmul.experts.is_some(),
        "paired": matmul.paired,
        // `narrow` has seen to both.
        "norm": false,
        "ragged": false,
        "tile_sources": matmul::tile_sources(),
    });
    let geometry = Geometry {
        grid: matmul::grid(tiles, blocks),
        threads: WARPS * WARP,
        shared_bytes: stages.shared_bytes(&formats),
    };
    parameters.finish("matmul_rounded", geometry, values)
}

/// Blocks of 128 rows of weights read the input half as often as blocks of 64. They are taken unless
/// they leave an SM idle, or give the busiest one a seventh more work. No sum depends on the choice.
fn shape(matmul: &Matmul, tiles: u32, card: &Card) -> Shape {
    let parts = &matmul.weights.parts;
    let first_row = parts.iter().map(|part| part.rows.start).min().unwrap_or(0);
    let rows = parts.iter().map(|part| part.rows.end - first_row).max().unwrap_or(0);
    let [wide, slim] =
        [2, 1].map(|warp_tiles| Shape { warp_tiles, token_tiles: matmul.tile_rows / 8 });
    let blocks = |shape: &Shape| rows.div_ceil(shape.block_rows()) * tiles;
    let busiest = |shape: &Shape| blocks(shape).div_ceil(card.multiprocessors) * shape.warp_tiles;
    let pays = blocks(&wide) >= card.multiprocessors && 7 * busiest(&wide) <= 8 * busiest(&slim);
    if pays { wide } else { slim }
}

/// What a block keeps in shared memory: a ring of weights for each warp, and one of the input.
struct Stages<'a> {
    shape: &'a Shape,
    /// Units of the input that arrive while one is read. Weights are asked for at least as early.
    units_ahead: u32,
}

impl Stages<'_> {
    fn ring(&self, format: Format) -> Ring {
        let usual = self.shape.ring(format);
        let stages = 1 + self.units_ahead.div_ceil(usual.stage_units);
        Ring { stages, bytes: usual.bytes / usual.stages * stages, ..usual }
    }

    /// At the end, a ring holds the padded sums of 32 tokens.
    fn ring_bytes(&self, formats: &[Format]) -> u32 {
        let result_bytes = 4 * WARP * (16 * self.shape.warp_tiles + 4);
        formats.iter().map(|&format| self.ring(format).bytes).fold(result_bytes, u32::max)
    }

    fn shared_bytes(&self, formats: &[Format]) -> u32 {
        let unit_bytes = 8 * self.shape.token_tiles * 2 * COLUMN_ALIGNMENT;
        WARPS * self.ring_bytes(formats) + (self.units_ahead + 1) * unit_bytes
    }

    fn describe(&self, format: Format, row: &NarrowedRow) -> Value {
        let (mut values, ring) = (matmul::describe_in(format, Float::F16), self.ring(format));
        let plane = row.planes.iter().position(|&plane| plane == NarrowedRow::operand_type(format));
        values["plane"] = plane.into();
        values["stage_units"] = ring.stage_units.into();
        values["stages"] = ring.stages.into();
        values
    }
}
