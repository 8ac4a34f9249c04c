//! How a launch of the decode matmul is cut into blocks, so that every SM reads about as much.

use std::collections::BTreeMap;

use laguna_compiler::plan::{Matmul, Part, TileSource};

use super::Card;
use super::matmul::WARPS;

/// A warp's rows of weights, in the order of preference. A tile of 16 rows costs the same instructions
/// whether or not it is full, and the narrower the codes, the fewer there are to spare. Two tiles
/// halve the activations that are split for each. Floats need not keep to bundles of four rows.
const NARROW_ROWS: &[u32] = &[32, 28, 16];
const BYTE_ROWS: &[u32] = &[32, 28, 16, 24, 20];
const FLOAT_ROWS: &[u32] = &[32, 28, 24, 20, 16, 14, 12, 10, 8, 6, 4];
/// The most that an SM should read, in percent of the mean.
const MOST_LOAD: u64 = 120;
/// A launch that reads less than this takes as long however it is cut.
const WORTH_BALANCING: u64 = 1 << 20;

/// Only `column_warps` changes a bit of the result.
#[derive(Clone, Copy, Debug)]
pub struct DecodeGrid {
    /// Warps that share the columns of a row of weights.
    pub column_warps: u32,
    pub warp_rows: u32,
    /// The tiles of the shared expert, which come first, and the most that there are of the others.
    pub shared_tiles: u32,
    pub tiles: u32,
    /// Each block of the shared expert is cut in two so many times.
    pub shared_shift: u32,
}

impl DecodeGrid {
    pub fn new(matmul: &Matmul, card: &Card) -> Self {
        let (capacity, parts) = (matmul.rows.capacity, &matmul.weights.parts);
        let dense_tiles = capacity.div_ceil(matmul.tile_rows);
        let tiles = matmul.experts.map_or(dense_tiles, |experts| match experts.source {
            TileSource::Routing(_) => experts.top_k,
            TileSource::Groups(groups) => groups.tiles.min(capacity * experts.top_k),
        });
        let has_shared = parts.iter().any(|part| is_shared(matmul, part));
        // This must not depend on the number of rows. It leaves a warp at least three rounds of 128 columns.
        let column_warps = match matmul.weights.columns {
            ..768 => 1,
            768..1536 => 2,
            _ => WARPS,
        };
        let shared_tiles = if has_shared { dense_tiles } else { 0 };
        let plain = Self { column_warps, warp_rows: 16, shared_tiles, tiles, shared_shift: 0 };

        let bytes = plain.bytes(matmul);
        if bytes < WORTH_BALANCING {
            return plain;
        }
        // Of all that stay within this, the first wins.
        let enough = bytes * MOST_LOAD / 100 / u64::from(card.multiprocessors);
        let load = |grid: &Self| busiest(&grid.runs(matmul), card).max(enough);
        plain.choices(matmul).min_by_key(load).unwrap_or(plain)
    }

    pub fn block_rows(&self) -> u32 {
        self.warp_rows * WARPS / self.column_warps
    }

    /// The best first.
    fn choices(self, matmul: &Matmul) -> impl Iterator<Item = Self> {
        let rows = match matmul.weights.parts.iter().map(|part| part.format.bits()).min() {
            Some(..8) => NARROW_ROWS,
            Some(8) => BYTE_ROWS,
            _ => FLOAT_ROWS,
        };
        // With few tokens, floats gain nothing from a second tile, and would read half of a cache line at a time.
        let most_rows = if rows == FLOAT_ROWS && matmul.tile_rows <= 4 { 16 } else { 32 };
        // Warps that combine must cover the same rows for every expert.
        let most_shift = if self.shared_tiles == 0 || matmul.combine.is_some() { 0 } else { 2 };
        let cuts = move |&warp_rows: &u32| {
            let shifts =
                (0..=most_shift).filter(move |&shift| shift == 0 || warp_rows % (4 << shift) == 0);
            shifts.map(move |shared_shift| Self { warp_rows, shared_shift, ..self })
        };
        rows.iter().filter(move |&&rows| rows <= most_rows).flat_map(cuts)
    }

    /// The parts that the shared expert's tiles read, and then those of any one of the other tiles.
    fn reads<'a>(&self, matmul: &'a Matmul) -> impl Iterator<Item = (&'a Part, u64, u32)> {
        let parts = &matmul.weights.parts;
        let shared = parts.iter().filter(|part| is_shared(matmul, part));
        let starts = parts.iter().map(|part| part.experts.start);
        let first =
            starts.filter(|&it| matmul.experts.is_none_or(|experts| it != experts.routed)).min();
        let others = parts.iter().filter(move |part| Some(part.experts.start) == first);
        let Self { shared_tiles, tiles, shared_shift, .. } = *self;
        let shared = shared.map(move |part| (part, shared_tiles.into(), shared_shift));
        shared.chain(others.map(move |part| (part, tiles.into(), 0)))
    }

    fn bytes(&self, matmul: &Matmul) -> u64 {
        let bytes = |(part, tiles, _): (&Part, u64, u32)| {
            tiles * part.rows.len() as u64 * row_bytes(matmul, part)
        };
        self.reads(matmul).map(bytes).sum()
    }

    /// In the order of their launch. A part's last block counts as a full one.
    fn runs(&self, matmul: &Matmul) -> Vec<Run> {
        let run = |(part, tiles, shift): (&Part, u64, u32)| {
            let rows = u64::from(self.block_rows() >> shift);
            let blocks = tiles * (part.rows.len() as u64).div_ceil(rows);
            Run { blocks, bytes: rows * row_bytes(matmul, part) }
        };
        self.reads(matmul).map(run).collect()
    }
}

fn is_shared(matmul: &Matmul, part: &Part) -> bool {
    matmul.experts.is_some_and(|experts| part.experts.contains(&experts.routed))
}

fn row_bytes(matmul: &Matmul, part: &Part) -> u64 {
    part.format.row_layout(matmul.weights.columns).bytes.into()
}

/// Blocks that each read so many bytes.
struct Run {
    blocks: u64,
    bytes: u64,
}

/// The bytes of the SM that gets the most, if each block goes to the one that has had the fewest.
fn busiest(runs: &[Run], card: &Card) -> u64 {
    // How many SMs have each load.
    let mut loads = BTreeMap::from([(0, u64::from(card.multiprocessors))]);
    for &Run { mut blocks, bytes } in runs {
        while blocks > 0 {
            let (load, idle) = loads.pop_first().expect("a card has SMs");
            let dealt = idle.min(blocks);
            *loads.entry(load + bytes).or_default() += dealt;
            if dealt < idle {
                loads.insert(load, idle - dealt);
            }
            blocks -= dealt;
        }
    }
    loads.into_keys().max().unwrap_or(0)
}
