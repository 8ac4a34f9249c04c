//! One matrix of a checkpoint, and its rows, repacked for a device.

use laguna_compiler::format::Format;
use laguna_compiler::tensors::Shard;

use super::files::{Element, Tensor};
use crate::LoadError;
use crate::repack::{Encoding, Source};

pub(crate) struct StoredMatrix<'a> {
    pub format: Format,
    source: Source<'a>,
    /// Where the matrix starts among the rows of its tensors.
    first_row: usize,
    /// The rows of a head, if its first and second halves are stored in turns.
    interleaved_head: Option<u32>,
    codes: Tensor<'a>,
    /// Scales, zero points and the like.
    others: Vec<Tensor<'a>>,
}

impl<'a> StoredMatrix<'a> {
    /// The shapes of the tensors must have been checked against `columns` and `encoding`.
    pub(super) fn new(
        codes: Tensor<'a>,
        columns: u32,
        encoding: Encoding<'a>,
        first_row: usize,
        others: Vec<Tensor<'a>>,
    ) -> Self {
        let source = Source { codes: codes.bytes, columns, encoding };
        Self { format: source.format(), source, first_row, interleaved_head: None, codes, others }
    }

    /// A matrix that needs no other tensor: floats, or ggml's blocks.
    pub(super) fn plain(weight: Tensor<'a>, first_row: usize) -> Result<Self, LoadError> {
        let encoding = match weight.element {
            Element::Ggml(ggml) => Encoding::Ggml(ggml),
            Element::Safetensors(_) => Encoding::Float(weight.float()?),
        };
        let columns = weight.shape.last().map_or(1, |&columns| columns as u32);
        Ok(Self::new(weight, columns, encoding, first_row, Vec::new()))
    }

    pub(super) fn interleaved(self, head_rows: u32) -> Self {
        Self { interleaved_head: Some(head_rows), ..self }
    }

    pub(super) fn tensors(&self) -> impl Iterator<Item = Tensor<'a>> {
        std::iter::once(self.codes).chain(self.others.iter().copied())
    }

    /// No kernel spends instructions on FP8's NaN, so it would be taken for a number.
    pub(crate) fn refuse_nan(&self, shard: &Shard) -> Result<(), LoadError> {
        let [start, end] =
            [shard.rows.start, shard.rows.end].map(|row| self.first_row + row as usize);
        // Unlike `any`, this becomes vector instructions.
        let largest = self
            .source
            .fp8_numbers(start..end)
            .iter()
            .fold(0, |most, byte| (byte & 0x7f).max(most));
        if largest == 0x7f {
            return Err(self.codes.error("has a NaN among its FP8 weights or scales; the file is damaged, or was badly quantised"));
        }
        Ok(())
    }

    /// Writes a shard's rows in the device's layout, each into the next of `out`, which are zeroed.
    pub(crate) fn pack<'b>(
        &self,
        shard: &Shard,
        out: impl Iterator<Item = &'b mut [u8]>,
    ) -> Result<(), LoadError> {
        let head = self.interleaved_head.unwrap_or(1);
        let (start, end) = (shard.rows.start / head * head, shard.rows.end.next_multiple_of(head));
        let rows = self.first_row + start as usize..self.first_row + end as usize;
        match self.codes.fetch(rows, self.source.row_bytes())? {
            // Only GGUFs are streamed, and each of their rows holds its own scales.
            Some(codes) => {
                let rows = shard.rows.start - start..shard.rows.end - start;
                let source = Source { codes: &codes, ..self.source };
                self.pack_from(source, 0, &Shard { rows, ..shard.clone() }, out);
            }
            None => self.pack_from(self.source, self.first_row, shard, out),
        }
        Ok(())
    }

    fn pack_from<'b>(
        &self,
        source: Source,
        first_row: usize,
        shard: &Shard,
        out: impl Iterator<Item = &'b mut [u8]>,
    ) {
        if let Some(head) = self.interleaved_head {
            for (row, out) in shard.rows.clone().zip(out) {
                let (channel, half) = (row % head, head / 2);
                let stored = row - channel + 2 * (channel % half) + channel / half;
                let one_row = Shard { rows: stored..stored + 1, ..shard.clone() };
                source.repack(first_row, &one_row, std::iter::once(out));
            }
        } else {
            source.repack(first_row, shard, out);
        }
    }

    /// Lets the system take back the pages of the file that a shard's rows were read from.
    pub(crate) fn release(&self, shard: &Shard) {
        let byte_of = |row: u32| (self.first_row + row as usize) * self.source.row_bytes();
        let mapped = self.codes.bytes.get(byte_of(shard.rows.start)..byte_of(shard.rows.end));
        mapped.into_iter().for_each(|bytes| self.codes.release(bytes));
        self.others.iter().for_each(|tensor| tensor.release(tensor.bytes));
    }
}
