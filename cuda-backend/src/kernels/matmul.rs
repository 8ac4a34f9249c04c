//! The parameters of the kernels that read weights.

use std::ops::Range;

use laguna_compiler::format::{COLUMN_ALIGNMENT, Float, Format, Quantised, RowLayout};
use laguna_compiler::plan::{BufferId, Embed, Family, Matmul, TileSource, View, Weights};
use laguna_shaders::templates;
use serde_json::{Value, json};

use super::parameters::{Geometry, Parameters, Specialised};
use super::{Card, WARP, matmul_decode};

pub(super) const WARPS: u32 = 4;
/// Tiles whose blocks are launched together, and so share their weights in L2.
const TILES_TOGETHER: u32 = 8;
/// Parameters may take 4 KiB in all. The table of a launch with more parts goes into its source.
const MOST_PASSED_PARTS: usize = 16;
const EMBED_THREADS: u32 = 256;

/// Where a kernel of prefill finds its tiles.
#[derive(Clone, Copy)]
enum Tiles {
    Dense,
    Groups,
}

pub(super) fn embed(embed: &Embed) -> Specialised {
    let mut parameters = Parameters::new(embed.rows);
    let (formats, parts, _) = weights(&mut parameters, &embed.weights, 1);
    parameters.view("out", "float", embed.out);
    let formats: Vec<Value> = formats.into_iter().map(describe).collect();
    let grid = [embed.weights.columns.div_ceil(EMBED_THREADS), embed.rows.total(), 1];
    let geometry = Geometry { grid, threads: EMBED_THREADS, shared_bytes: 0 };
    parameters.finish("embed", geometry, json!({ "formats": formats, "parts": parts }))
}

pub(super) fn matmul(matmul: &Matmul, card: &Card) -> Specialised {
    match matmul.family {
        Family::Decode => matmul_decode::matmul(matmul, card),
        Family::Prefill => prefill(matmul, card),
    }
}

/// Declares what the template `matmul_part` needs beside the weights.
pub(super) fn operands(parameters: &mut Parameters, matmul: &Matmul, block_rows: u32) {
    let input_is_pairs = matmul.experts.is_some_and(|experts| experts.input_is_pairs);
    places(parameters, matmul);
    parameters.view("input", "const float", matmul.input);
    parameters.words([
        ("select_outputs", matmul.select_outputs.into()),
        ("pairs_per_input", if input_is_pairs { 1 } else { matmul.rows.slots }),
        ("block_rows", block_rows),
    ]);
    match matmul.norm {
        Some(norm) => parameters.norm("", norm),
        None => parameters.local("const float *const gains = nullptr, eps = 0.0f;".into()),
    }
    parameters.epilogue("", &matmul.epilogue);
}

/// Declares the function `counts_as`, from a tile's expert to that of the parts.
pub(super) fn places(parameters: &mut Parameters, matmul: &Matmul) {
    let mut found = "picked";
    if let Some(experts) = matmul.experts
        && let Some(places) = experts.places
    {
        parameters.buffer("places", "const unsigned", places.table);
        parameters.word("last_place", experts.routed);
        // A spare row's expert is any number.
        found = "places[min(picked, last_place)]";
    }
    parameters.local(format!("const auto counts_as = [&](unsigned picked) {{ return {found}; }};"));
}

fn prefill(matmul: &Matmul, card: &Card) -> Specialised {
    let mut parameters = Parameters::new(matmul.rows);
    let tiles = tiles(&mut parameters, matmul);
    let shape = Shape::new(matmul, tiles, card);
    let (formats, parts, blocks) = weights(&mut parameters, &matmul.weights, shape.block_rows());
    operands(&mut parameters, matmul, shape.block_rows());

    let ring_bytes = formats.iter().map(|&format| shape.ring(format).bytes).max().unwrap_or(0);
    let with_ring = |&format: &Format| {
        let (mut described, ring) = (describe(format), shape.ring(format));
        described["stage_units"] = ring.stage_units.into();
        described["stages"] = ring.stages.into();
        described
    };
    let values = json!({
        "formats": formats.iter().map(with_ring).collect::<Vec<_>>(),
        "parts": parts,
        "warps": WARPS,
        "warp_tiles": shape.warp_tiles,
        "token_tiles": shape.token_tiles,
        "ring_bytes": ring_bytes,
        "norm": matmul.norm.is_some(),
        "paired": matmul.paired,
        "ragged": !matmul.weights.columns.is_multiple_of(COLUMN_ALIGNMENT),
        "tile_sources": tile_sources(),
    });
    // Two units of activations, each as a high and a low plane of bf16, with two totals for each
    // token if there are minimums; at the end, the sums.
    let tokens = 8 * shape.token_tiles;
    let has_minimums = |format: &Format| matches!(format, Format::Quantised(quantised) if quantised.has_minimums());
    let total_bytes = if formats.iter().any(has_minimums) { 2 * 4 } else { 0 };
    let activation_bytes = 2 * tokens * (2 * COLUMN_ALIGNMENT * 2 + total_bytes);
    let result_bytes = 4 * tokens * (shape.block_rows() + 4);
    let shared_bytes = result_bytes.max(WARPS * ring_bytes + activation_bytes);
    let geometry = Geometry { grid: grid(tiles, blocks), threads: WARPS * WARP, shared_bytes };
    parameters.finish("matmul_prefill", geometry, values)
}

pub(super) fn grid(tiles: u32, blocks: u32) -> [u32; 3] {
    let together = tiles.div_ceil(tiles.div_ceil(TILES_TOGETHER));
    [together, blocks, tiles.div_ceil(together)]
}

pub(super) fn tile_sources() -> Value {
    json!({ "groups": Tiles::Groups as u32 })
}

/// Declares how the kernel finds its tiles, and gives their number.
pub(super) fn tiles(parameters: &mut Parameters, matmul: &Matmul) -> u32 {
    let rows = matmul.rows.total();
    let no_words = View::whole(BufferId::Step, 0);
    let (source, words, tiles) = match matmul.experts.map(|experts| experts.source) {
        Some(TileSource::Routing(_)) => unreachable!("prefill always groups its rows"),
        Some(TileSource::Groups(groups)) => {
            (Tiles::Groups, View::whole(groups.buffer, 0), groups.tiles)
        }
        None => (Tiles::Dense, no_words, rows.div_ceil(matmul.tile_rows)),
    };
    parameters.view("tile_words", "const unsigned", words);
    parameters.words([
        ("tile_source", source as u32),
        ("tiles", tiles),
        ("tile_rows", matmul.tile_rows),
    ]);
    tiles
}

/// How a block's warps share its work in prefill.
pub(super) struct Shape {
    /// Tiles of 16 rows of weights that a warp takes, and tiles of 8 tokens.
    pub warp_tiles: u32,
    pub token_tiles: u32,
}

/// A warp's pipeline for one format.
pub(super) struct Ring {
    /// Runs of 32 columns in a stage.
    pub stage_units: u32,
    pub stages: u32,
    pub bytes: u32,
}

impl Shape {
    fn new(matmul: &Matmul, tiles: u32, card: &Card) -> Self {
        let parts = &matmul.weights.parts;
        // Twice the rows for a warp halve the activations that it reads for each weight. That pays
        // as long as every SM still gets a block.
        let first_row = parts.iter().map(|part| part.rows.start).min().unwrap_or(0);
        let rows = parts.iter().map(|part| part.rows.end - first_row).max().unwrap_or(0);
        let wide = Self { warp_tiles: 2, token_tiles: matmul.tile_rows.div_ceil(8) };
        let fills_card = rows.div_ceil(wide.block_rows()) * tiles >= card.multiprocessors;
        if fills_card { wide } else { Self { warp_tiles: 1, ..wide } }
    }

    pub(super) fn block_rows(&self) -> u32 {
        16 * self.warp_tiles * WARPS
    }

    /// A stage is about 2 KiB of codes: a cache line of each of 16 rows, or half of one of 32.
    /// Three such stages leave room for two or three blocks on an SM of sm_86.
    pub(super) fn ring(&self, format: Format) -> Ring {
        let (rows, row_bytes) = (16 * self.warp_tiles, 128 / self.warp_tiles);
        let (planes, side_words) = match format {
            Format::Float(_) => ([format.bits(), 0], 0),
            Format::Quantised(quantised) => (quantised.planes(), side_words(quantised)),
        };
        let unit_bytes = planes.map(|bits| COLUMN_ALIGNMENT * bits / 8);
        let stage_units = (row_bytes / unit_bytes[0].max(16)).max(1);
        let stage_bytes =
            stage_units * ((rows + 1) * (unit_bytes[0] + unit_bytes[1]) + rows * 4 * side_words);
        // A stage of narrow codes keeps prefill busy for long, and its side data takes much room.
        let stages = if format.bits() < 8 { 2 } else { 3 };
        Ring { stage_units, stages, bytes: stages * stage_bytes }
    }
}

/// The words that a stage keeps for each 32 columns of a row: the more of those that hold its
/// fields, and of the scales and minimums that are made from them, with a grid's spills.
fn side_words(quantised: Quantised) -> u32 {
    let copied = 1
        + u32::from(quantised.extra_field().is_some())
        + u32::from(quantised.scale_field().straddles());
    let made = COLUMN_ALIGNMENT.div_ceil(quantised.group) << u32::from(quantised.has_minimums());
    copied.max(made + u32::from(quantised.grid().is_some()))
}

/// What the templates' `Format` is made from.
pub(super) fn describe(format: Format) -> Value {
    describe_in(format, Float::Bf16)
}

/// The same, with any table's entries in `entry`, a type of 16 bits.
pub(super) fn describe_in(format: Format, entry: Float) -> Value {
    let quantised = match format {
        Format::Float(float) => return json!({ "float": float.name(), "bits": format.bits() }),
        Format::Quantised(quantised) => quantised,
    };
    let mut values = templates::describe(quantised);
    values["side_words"] = side_words(quantised).into();
    if let Some(codebook) = quantised.codebook() {
        // The low bytes of the entries, and then the high ones, four to a word.
        let (levels, step) = codebook.levels();
        let entries = levels.map(|level| entry.narrow(f32::from(level) * step));
        let bytes = [0, 8].map(|shift| entries.map(|entry| (entry >> shift) as u8));
        let words = bytes.as_flattened().as_chunks().0.iter();
        values["table"] = words.map(|&four| u32::from_le_bytes(four)).collect();
    }
    values
}

/// The position of `item` in `known`, and whether it had to be added.
fn intern<T: PartialEq>(known: &mut Vec<T>, item: T) -> (usize, bool) {
    let position = known.iter().position(|other| *other == item);
    if position.is_none() {
        known.push(item);
    }
    (position.unwrap_or(known.len() - 1), position.is_none())
}

/// Gives the distinct formats, the `parts` of the templates, and how many blocks of `block_rows`
/// rows they make. Parts that hold the same rows of different experts share their blocks.
pub(super) fn weights(
    parameters: &mut Parameters,
    weights: &Weights,
    block_rows: u32,
) -> (Vec<Format>, Vec<Value>, u32) {
    parameters.word("columns", weights.columns);
    if weights.parts.iter().any(|part| part.format.has_grid()) {
        parameters.buffer("grids", "const unsigned", BufferId::Grids);
    }
    let (mut formats, mut buffers, mut parts) = (Vec::new(), Vec::new(), Vec::new());
    let mut row_ranges: Vec<&Range<u32>> = Vec::new();
    let blocks = |ranges: &[&Range<u32>]| -> u32 {
        ranges.iter().map(|rows| (rows.len() as u32).div_ceil(block_rows)).sum()
    };
    for (index, part) in weights.parts.iter().enumerate() {
        let (format, is_new) = intern(&mut formats, part.format);
        if is_new {
            declare_layout(parameters, &format!("layout{format}"), part.format, weights.columns);
        }
        let (buffer, is_new) = intern(&mut buffers, part.buffer);
        let buffer = format!("weights{buffer}");
        if is_new {
            parameters.buffer(&buffer, "const unsigned char", part.buffer);
        }
        let (range, _) = intern(&mut row_ranges, &part.rows);
        let mut described = json!({ "format": format, "buffer": buffer });
        // Byte offsets fit 32 bits, as every buffer is smaller than 4 GiB.
        for (field, value) in [
            ("offset", part.offset as u32),
            ("expert_stride", part.expert_stride as u32),
            ("first_expert", part.experts.start),
            ("experts", part.experts.len() as u32),
            ("first_row", part.rows.start),
            ("rows", part.rows.len() as u32),
            ("first_block", blocks(&row_ranges[..range])),
        ] {
            described[field] = if weights.parts.len() > MOST_PASSED_PARTS {
                format!("{value}u").into()
            } else {
                let name = format!("part{index}_{field}");
                parameters.word(&name, value);
                name.into()
            };
        }
        parts.push(described);
    }
    (formats, parts, blocks(&row_ranges))
}

fn declare_layout(parameters: &mut Parameters, name: &str, format: Format, columns: u32) {
    let RowLayout { high_at, code_bytes, extras_at, side_bytes, .. } = format.row_layout(columns);
    let fields = [
        ("high_at", high_at),
        ("code_bytes", code_bytes),
        ("extras_at", extras_at),
        ("side_bytes", side_bytes),
    ];
    let names = fields.map(|(field, value)| {
        let name = format!("{name}_{field}");
        parameters.word(&name, value);
        name
    });
    let grids = if format.has_grid() { "grids" } else { "nullptr" };
    parameters.local(format!("const RowLayout {name} = {{{}, {grids}}};", names.join(", ")));
}
