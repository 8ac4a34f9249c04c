//! Lays steps out as words.

use bytemuck::cast_slice;
use rustc_hash::FxHashMap;

use super::{DECODE_ROWS, Edit, Header, Output, Row, StepInput, Tile, words};
use crate::rope::Rope;

/// Makes the writes that put each step into one step buffer.
///
/// A verify has the positions of the drafter's pass before it, which has those of the drafts that
/// were last refused. So rotary rows stay at the end of the buffer until that part is full, and a
/// step sends only those that are not there.
#[derive(Clone, Debug)]
pub struct Encoder {
    /// For [`Header::prefetch`].
    pub prefetch: bool,
    ropes: Vec<Rope>,
    /// Where the rotary rows start, how many fit, and the words of each.
    rotary_at: u32,
    rotary_rows: u32,
    stride: u32,
    /// For each position whose rotary row the buffer holds, where that is.
    resident: FxHashMap<u32, u32>,
    records: Vec<u32>,
    new_rotary: Vec<f32>,
}

impl Encoder {
    /// For steps of at most so many rows and outputs.
    pub(crate) fn new(rows: u32, outputs: u32, vocab: u32, ropes: &[Rope]) -> Self {
        let per_row = words::<Row>() + words::<Tile>() + 1;
        let per_output = words::<Output>() + vocab.div_ceil(32) + DECODE_ROWS * words::<Edit>();
        let shared_edits = Edit::budget(vocab) * words::<Edit>();
        Self {
            prefetch: true,
            ropes: ropes.to_vec(),
            rotary_at: words::<Header>() + rows * per_row + outputs * per_output + shared_edits,
            rotary_rows: rows,
            stride: ropes.iter().map(Rope::rotated).sum(),
            resident: FxHashMap::default(),
            records: Vec::new(),
            new_rotary: Vec::new(),
        }
    }

    pub(crate) fn buffer_bytes(&self) -> u64 {
        4 * u64::from(self.rotary_at + self.rotary_rows * self.stride)
    }

    /// Offsets, with the words to write there: the step's records, then any new rotary rows. The
    /// buffer must have had the writes of all earlier steps.
    pub fn encode<'a>(
        &'a mut self,
        step: &StepInput,
    ) -> impl Iterator<Item = (usize, &'a [u32])> + use<'a> {
        let (rows, tiles) = (step.rows.len() as u32, step.tiles.len() as u32);
        let outputs = step.outputs.len() as u32;
        let rows_at = words::<Header>() + step.shaping.len() as u32;
        let tiles_at = rows_at + rows * words::<Row>();
        let outputs_at = tiles_at + tiles * words::<Tile>();
        let rope_at = outputs_at + outputs * words::<Output>();
        let prefetch = self.prefetch.into();
        let header =
            Header { rows, outputs, tiles, rows_at, tiles_at, outputs_at, rope_at, prefetch };

        self.records.clear();
        self.records.extend_from_slice(cast_slice(&[header]));
        self.records.extend_from_slice(&step.shaping);
        self.records.extend_from_slice(cast_slice(&step.rows));
        self.records.extend_from_slice(cast_slice(&step.tiles));
        self.records.extend_from_slice(cast_slice(&step.outputs));
        let new_at = self.place_rotary_rows(&step.rows);
        assert!(self.records.len() <= self.rotary_at as usize, "the step exceeds its buffer");

        let writes = [(0, &self.records[..]), (new_at as usize, cast_slice(&self.new_rotary))];
        writes.into_iter().filter(|(_, words)| !words.is_empty())
    }

    /// Adds the place of each row's rotary values to the records, and gives that of the new ones.
    fn place_rotary_rows(&mut self, rows: &[Row]) -> u32 {
        let missing = rows.iter().filter(|row| !self.resident.contains_key(&row.position));
        if self.resident.len() + missing.count() > self.rotary_rows as usize {
            self.resident.clear();
        }
        let new_at = self.rotary_at + self.resident.len() as u32 * self.stride;
        self.new_rotary.clear();
        for &Row { position, .. } in rows {
            let place = self.resident.entry(position).or_insert_with(|| {
                let place = new_at + self.new_rotary.len() as u32;
                for rope in &self.ropes {
                    let start = self.new_rotary.len();
                    self.new_rotary.resize(start + rope.rotated() as usize, 0.0);
                    rope.write_row(position, &mut self.new_rotary[start..]);
                }
                place
            });
            self.records.push(*place);
        }
        new_at
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::rope::Scaling;
    use crate::step::StepView;

    #[test]
    fn each_row_finds_its_rotary_values_and_only_missing_ones_are_sent() {
        let ropes = [Rope::new(8, 1e4, Scaling::None), Rope::new(4, 5e5, Scaling::None)];
        let mut encoder = Encoder::new(16, 1, 256, &ropes);
        let mut buffer = vec![0; encoder.buffer_bytes() as usize / 4];
        let steps = [
            (0, [90..98, 3..6], 11),
            (8, [90..94, 3..6], 0),
            (5, [4..9, 95..100], 5),
            // The buffer is full, and starts again.
            (2, [7..10, 8..11], 4),
            (0, [90..92, 10..11], 2),
        ];
        for (mask_words, segments, rows_to_send) in steps {
            let mut step = StepInput::default();
            step.push_mask(&vec![1; mask_words]);
            for positions in segments {
                let rows = positions.map(|position| Row { token: 0, position, pages: [0; 2] });
                step.push_segment(rows, 0, 4);
            }
            let mut rotary_words = 0;
            for (at, words) in encoder.encode(&step) {
                buffer[at..][..words.len()].copy_from_slice(words);
                rotary_words += if at > 0 { words.len() } else { 0 };
            }
            assert_eq!(rotary_words, 12 * rows_to_send);
            for (index, row) in step.rows.iter().enumerate() {
                let mut expected = [0.0; 12];
                ropes[0].write_row(row.position, &mut expected[..8]);
                ropes[1].write_row(row.position, &mut expected[8..]);
                assert_eq!(StepView::new(&buffer).rope(index)[..12], expected);
            }
        }
    }
}
