//! The step buffer: everything that changes from one step to the next.
//!
//! It is an array of 32-bit words: a [`Header`], then the sections that the header points to.
//! Kernels find every offset there, so one shader serves plans of any size.

mod encoder;

use bytemuck::{Pod, Zeroable, cast_slice};
pub use encoder::Encoder;

/// Positions in one page of the cache.
pub const PAGE: u32 = 16;

/// The longest segment that goes through the decode kernels, and their largest tile of rows.
pub const DECODE_ROWS: u32 = 16;

/// What the sampler gives for a row that has a NaN or an infinite logit.
pub const NOT_FINITE: u32 = u32::MAX;

/// The most alternatives that a row's scores can list.
pub const MOST_RANKED: u32 = 20;

/// In [`Output::scored`]: the token that the row draws.
pub const DRAWN: u32 = u32::MAX;

/// Counts, and word offsets from the start of the buffer.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Header {
    /// Active rows. A plan's further rows pick no experts and write nothing.
    pub rows: u32,
    pub outputs: u32,
    pub tiles: u32,
    pub rows_at: u32,
    pub tiles_at: u32,
    pub outputs_at: u32,
    /// For each row, the offset of its rotary values: a row of each table, one after another.
    pub rope_at: u32,
    /// Unless it is 0, launches ask for their [stretches](crate::plan::Stretch) of weights.
    pub prefetch: u32,
}

/// One token of the step.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Row {
    pub token: u32,
    pub position: u32,
    /// The page that takes this row's keys and values, in each [`Pool`](crate::plan::Pool).
    pub pages: [u32; 2],
}

/// Consecutive rows of one sequence, which attention handles together.
#[derive(Clone, Copy, Debug, Pod, Zeroable)]
#[repr(C)]
pub struct Tile {
    pub first_row: u32,
    pub rows: u32,
    /// The position of the first row.
    pub position: u32,
    /// Where the sequence's pages start in each pool's page table.
    pub table_at: u32,
}

/// A row whose logits are needed, and how to sample from them.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Output {
    pub row: u32,
    /// 0 is greedy.
    pub temperature: f32,
    /// 0 is off.
    pub top_k: u32,
    pub top_p: f32,
    pub min_p: f32,
    /// A hash of the seed and of the position being sampled.
    pub noise_key: [u32; 2],
    /// Where a bit for each token id says that it may be drawn; 0 if any may.
    pub mask_at: u32,
    /// Edits that the rows of a sequence share, and this row's own, which replace those.
    pub edits: Edits,
    pub own_edits: Edits,
    /// The repetition penalty, for negative logits, and its reciprocal, for positive ones.
    pub repetition: [f32; 2],
    /// 0, or one more than the likeliest tokens to list with the log-probability of `scored`.
    pub scores: u32,
    /// A token id, or [`DRAWN`].
    pub scored: u32,
}

impl Output {
    /// Whether the row draws from other logits than the model's.
    pub fn is_shaped(&self) -> bool {
        self.mask_at | self.edits.count | self.own_edits.count != 0
    }
}

/// A list of [`Edit`], sorted by token.
#[derive(Clone, Copy, Debug, Default, Pod, Zeroable)]
#[repr(C)]
pub struct Edits {
    pub at: u32,
    pub count: u32,
}

/// A change to one token's logit: the repetition penalty if the token was seen, then an addend.
#[derive(Clone, Copy, Debug, PartialEq, Pod, Zeroable)]
#[repr(C)]
pub struct Edit {
    /// Twice the token id, plus 1 if it was seen.
    pub key: u32,
    pub addend: f32,
}

impl Edit {
    pub fn new(token: u32, seen: bool, addend: f32) -> Self {
        Self { key: token << 1 | u32::from(seen), addend }
    }

    pub fn token(self) -> u32 {
        self.key >> 1
    }

    pub fn is_seen(self) -> bool {
        self.key & 1 == 1
    }

    /// The shared edits that a step has room for: a few sequences' at their worst.
    pub fn budget(vocab: u32) -> u32 {
        4 * vocab
    }
}

/// What a device is told of a step, before it is laid out as words.
#[derive(Clone, Debug, Default)]
pub struct StepInput {
    pub rows: Vec<Row>,
    pub tiles: Vec<Tile>,
    pub outputs: Vec<Output>,
    /// Masks and edits. They follow the header, so that their places are known as they are added.
    shaping: Vec<u32>,
}

const fn words<T>() -> u32 {
    size_of::<T>() as u32 / 4
}

impl StepInput {
    /// Adds a mask of the whole vocabulary, and gives its place.
    pub fn push_mask(&mut self, mask: &[u32]) -> u32 {
        self.shaping.extend_from_slice(mask);
        words::<Header>() + (self.shaping.len() - mask.len()) as u32
    }

    pub fn push_edits(&mut self, edits: &[Edit]) -> Edits {
        let at = words::<Header>() + self.shaping.len() as u32;
        self.shaping.extend_from_slice(cast_slice(edits));
        Edits { at, count: edits.len() as u32 }
    }

    /// Adds the rows of one sequence, in tiles of at most `tile_rows`, and gives the first's index.
    pub fn push_segment(
        &mut self,
        rows: impl Iterator<Item = Row>,
        table_at: u32,
        tile_rows: u32,
    ) -> u32 {
        let first = self.rows.len() as u32;
        self.rows.extend(rows);
        let tiles = self.rows[first as usize..].chunks(tile_rows as usize);
        self.tiles.extend(tiles.zip((first..).step_by(tile_rows as usize)).map(
            |(rows, first_row)| Tile {
                first_row,
                rows: rows.len() as u32,
                position: rows[0].position,
                table_at,
            },
        ));
        first
    }

    /// The positions that the longest sequence has once the step is done.
    pub fn context(&self) -> u32 {
        self.rows.iter().map(|row| row.position + 1).max().unwrap_or(1)
    }
}

/// A step buffer, read in place.
#[derive(Clone, Copy, Debug)]
pub struct StepView<'a> {
    pub rows: &'a [Row],
    pub tiles: &'a [Tile],
    pub outputs: &'a [Output],
    rope_places: &'a [u32],
    buffer: &'a [u32],
}

fn section<T: Pod>(buffer: &[u32], at: u32, count: u32) -> &[T] {
    cast_slice(&buffer[at as usize..(at + count * words::<T>()) as usize])
}

impl<'a> StepView<'a> {
    pub fn new(buffer: &'a [u32]) -> Self {
        let header = section::<Header>(buffer, 0, 1)[0];
        Self {
            rows: section(buffer, header.rows_at, header.rows),
            tiles: section(buffer, header.tiles_at, header.tiles),
            outputs: section(buffer, header.outputs_at, header.outputs),
            rope_places: section(buffer, header.rope_at, header.rows),
            buffer,
        }
    }

    pub fn edits(&self, edits: Edits) -> &'a [Edit] {
        section(self.buffer, edits.at, edits.count)
    }

    pub fn allows(&self, output: &Output, token: u32) -> bool {
        let word = || self.buffer[(output.mask_at + token / 32) as usize];
        output.mask_at == 0 || word() >> (token % 32) & 1 == 1
    }

    /// Starts with the rotary values of `row`, of all tables.
    pub fn rope(&self, row: usize) -> &'a [f32] {
        cast_slice(&self.buffer[self.rope_places[row] as usize..])
    }
}
