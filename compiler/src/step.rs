//! The step buffer: everything that changes from one step to the next.
//!
//! It is an array of 32-bit words: a [`Header`], then the sections that the header points to.
//! Kernels find every offset there, so one shader serves plans of any size.

use bytemuck::{Pod, Zeroable, cast_slice, cast_slice_mut};

use crate::rope::Rope;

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
    pub rope_at: u32,
    /// Floats per row: a row of each rotary table, one after another.
    pub rope_stride: u32,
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

/// A step, before it is laid out as words.
#[derive(Clone, Debug, Default)]
pub struct Step {
    pub rows: Vec<Row>,
    pub tiles: Vec<Tile>,
    pub outputs: Vec<Output>,
    /// Masks and edits. They follow the header, so that their places are known as they are added.
    shaping: Vec<u32>,
}

const fn words<T>() -> u32 {
    size_of::<T>() as u32 / 4
}

impl Step {
    /// The most bytes that a step of so many rows and outputs can take.
    pub(crate) fn max_bytes(rows: u32, outputs: u32, vocab: u32, ropes: &[Rope]) -> u64 {
        let per_row = words::<Row>() + words::<Tile>() + rope_stride(ropes);
        let per_output = words::<Output>() + vocab.div_ceil(32) + DECODE_ROWS * words::<Edit>();
        let sections = [
            (1, words::<Header>()),
            (rows, per_row),
            (outputs, per_output),
            (Edit::budget(vocab), words::<Edit>()),
        ];
        sections.map(|(count, words)| 4 * u64::from(count) * u64::from(words)).iter().sum()
    }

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

/// Lays steps out as words.
///
/// A verify has the positions of the drafter's pass before it, which has those of the drafts that
/// were last refused. So most rotary rows are copied from the last step, which is quicker.
#[derive(Default)]
pub struct Encoder {
    ropes: Vec<Rope>,
    words: Vec<u32>,
    last_words: Vec<u32>,
    /// The positions of the last step, sorted, each with where its rotary row is.
    last_rows: Vec<(u32, u32)>,
}

impl Encoder {
    pub fn new(ropes: &[Rope]) -> Self {
        Self { ropes: ropes.to_vec(), ..Self::default() }
    }

    pub fn encode(&mut self, step: &Step) -> &[u32] {
        let (rows, tiles) = (step.rows.len() as u32, step.tiles.len() as u32);
        let outputs = step.outputs.len() as u32;
        let rows_at = words::<Header>() + step.shaping.len() as u32;
        let tiles_at = rows_at + rows * words::<Row>();
        let outputs_at = tiles_at + tiles * words::<Tile>();
        let rope_at = outputs_at + outputs * words::<Output>();
        let rope_stride = rope_stride(&self.ropes);
        let header =
            Header { rows, outputs, tiles, rows_at, tiles_at, outputs_at, rope_at, rope_stride };

        std::mem::swap(&mut self.words, &mut self.last_words);
        self.words.clear();
        self.words.extend_from_slice(cast_slice(&[header]));
        self.words.extend_from_slice(&step.shaping);
        self.words.extend_from_slice(cast_slice(&step.rows));
        self.words.extend_from_slice(cast_slice(&step.tiles));
        self.words.extend_from_slice(cast_slice(&step.outputs));
        step.rows.iter().for_each(|row| self.push_rotary_row(row.position, rope_stride));

        self.last_rows.clear();
        let place = |(index, row): (u32, &Row)| (row.position, rope_at + index * rope_stride);
        self.last_rows.extend((0..).zip(&step.rows).map(place));
        self.last_rows.sort_unstable();
        &self.words
    }

    fn push_rotary_row(&mut self, position: u32, stride: u32) {
        if let Ok(index) = self.last_rows.binary_search_by_key(&position, |&(known, _)| known) {
            let (_, at) = self.last_rows[index];
            return self.words.extend_from_slice(section(&self.last_words, at, stride));
        }
        for rope in &self.ropes {
            let start = self.words.len();
            self.words.resize(start + rope.rotated() as usize, 0);
            rope.write_row(position, cast_slice_mut(&mut self.words[start..]));
        }
    }
}

fn rope_stride(ropes: &[Rope]) -> u32 {
    ropes.iter().map(Rope::rotated).sum()
}

/// A step buffer, read in place.
#[derive(Clone, Copy, Debug)]
pub struct StepView<'a> {
    pub rows: &'a [Row],
    pub tiles: &'a [Tile],
    pub outputs: &'a [Output],
    rope: &'a [f32],
    rope_stride: usize,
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
            rope: section(buffer, header.rope_at, header.rows * header.rope_stride),
            rope_stride: header.rope_stride as usize,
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

    /// The rotary values of `row`, of all tables.
    pub fn rope(&self, row: usize) -> &'a [f32] {
        &self.rope[row * self.rope_stride..][..self.rope_stride]
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rope::Scaling;

    #[test]
    fn a_step_is_encoded_alike_whatever_came_before() {
        let ropes = [Rope::new(8, 1e4, Scaling::None), Rope::new(4, 5e5, Scaling::None)];
        let mut encoder = Encoder::new(&ropes);
        for (mask_words, segments) in [(0, [90..98, 3..6]), (5, [4..9, 95..99]), (2, [5..7, 6..8])]
        {
            let mut step = Step::default();
            step.push_mask(&vec![1; mask_words]);
            for positions in segments {
                let rows = positions.map(|position| Row { token: 0, position, pages: [0; 2] });
                step.push_segment(rows, 0, 4);
            }
            assert_eq!(encoder.encode(&step), Encoder::new(&ropes).encode(&step));
        }
    }
}
