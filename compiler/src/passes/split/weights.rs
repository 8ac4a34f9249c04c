//! Packs matrices into buffers.

use super::Placement;
use crate::Upload;
use crate::passes::Context;
use crate::plan::{BufferId, Part};
use crate::tensors::{MatrixId, Shard};

impl Placement {
    /// The parts of a stack, placing what has no place yet.
    ///
    /// Each stack starts a buffer of its own. Like layers then have like offsets, and so share
    /// their shaders.
    pub(super) fn place_stack(
        &mut self,
        card: usize,
        stack: &[Vec<MatrixId>],
        paired: bool,
        context: Context,
    ) -> Vec<Part> {
        let first_buffer = self.weight_buffers.len();
        let columns = context.resources.tensors[stack[0][0]].columns;
        let mut parts: Vec<Part> = Vec::new();
        for (expert, matrices) in (0..).zip(stack) {
            let mut own: Vec<Part> = Vec::new();
            for unit in matrices.chunks(if paired { 2 } else { 1 }) {
                let key = (card, unit[0], unit.get(1).copied());
                if !self.units.contains_key(&key) {
                    let placed = self.place_unit(card, unit, first_buffer, context);
                    self.units.insert(key, placed);
                }
                let above = own.last().map_or(0, |part| part.rows.end);
                for part in &self.units[&key] {
                    let rows = above + part.rows.start..above + part.rows.end;
                    let part = Part { experts: expert..expert + 1, rows, ..part.clone() };
                    if !own.last_mut().is_some_and(|last| append_rows(last, &part, columns)) {
                        own.push(part);
                    }
                }
            }
            for part in own {
                if !parts.iter_mut().rev().any(|earlier| append_expert(earlier, &part)) {
                    parts.push(part);
                }
            }
        }
        parts
    }

    /// Places a matrix, or two with their rows interleaved. It is cut only if no buffer holds it.
    fn place_unit(
        &mut self,
        card: usize,
        unit: &[MatrixId],
        first_buffer: usize,
        context: Context,
    ) -> Vec<Part> {
        let (matrix, format) = (&context.resources.tensors[unit[0]], context.format(unit[0]));
        let interleaved = unit.len() as u32;
        let (layout, limit) = (format.row_layout(matrix.columns), context.cards[card].split_bytes);
        let fitting = layout.rows_within(limit) / u64::from(interleaved);
        let rows_per_buffer = fitting.clamp(1, u64::from(matrix.row_count())) as u32;

        let place = |start: u32| {
            let rows = start..matrix.row_count().min(start + rows_per_buffer);
            let bytes = layout.matrix_bytes(rows.len() as u32 * interleaved);
            let open = self.weight_buffers[first_buffer..].last();
            if open.is_none_or(|used| used + bytes > limit) {
                self.weight_buffers.push(0);
            }
            let index = self.weight_buffers.len() - 1;
            let (buffer, offset) = (BufferId::Weights(index as u32), self.weight_buffers[index]);
            self.weight_buffers[index] += bytes;
            let own_rows = |id: &MatrixId| {
                let shard = &context.shards[id.0 as usize];
                Shard {
                    rows: shard.rows.start + rows.start..shard.rows.start + rows.end,
                    ..shard.clone()
                }
            };
            self.uploads.push(Upload {
                card,
                buffer,
                offset,
                shards: unit.iter().map(own_rows).collect(),
            });
            let rows = rows.start * interleaved..rows.end * interleaved;
            Part { experts: 0..1, rows, format, buffer, offset, expert_stride: 0 }
        };
        (0..matrix.row_count()).step_by(rows_per_buffer as usize).map(place).collect()
    }
}

/// Extends `part` by the rows of `next`, if they follow it in memory with no padding between.
fn append_rows(part: &mut Part, next: &Part, columns: u32) -> bool {
    let bytes = part.rows.len() as u64 * u64::from(part.format.row_layout(columns).bytes);
    let follows =
        (part.buffer, part.format, part.offset + bytes) == (next.buffer, next.format, next.offset);
    if follows {
        part.rows.end = next.rows.end;
    }
    follows
}

/// Extends `part` by the one expert of `next`, if it keeps the stride.
fn append_expert(part: &mut Part, next: &Part) -> bool {
    let alike = (part.buffer, part.format, &part.rows) == (next.buffer, next.format, &next.rows);
    if !alike || part.experts.end != next.experts.start || next.offset < part.offset {
        return false;
    }
    let (count, distance) = (part.experts.len() as u64, next.offset - part.offset);
    if count > 1 && distance != count * part.expert_stride {
        return false;
    }
    (part.experts.end, part.expert_stride) = (next.experts.end, distance / count);
    true
}
