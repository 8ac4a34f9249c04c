//! Lays segments out as the input of a step.

use laguna_compiler::plan::{BufferId, Plan, StepShape};
use laguna_compiler::step::{self, DRAWN, Encoder, Row, StepInput};
use laguna_compiler::tensors::Role;

use super::segment::Segment;
use crate::engine::cache::TableUpdate;
use crate::engine::shaping::Shaping;

/// Below this a temperature is greedy: dividing by it would overflow.
const LOWEST_TEMPERATURE: f32 = 1e-5;

/// All that a device is given for one step.
pub(super) struct Input {
    pub step: StepInput,
    tables: Vec<TableUpdate>,
}

impl Input {
    pub(super) fn new(plan: &Plan, segments: &[Segment], tables: Vec<TableUpdate>) -> Self {
        Self { step: lay_out(plan, segments), tables }
    }

    pub(super) fn writes<'a>(
        &'a self,
        encoder: &'a mut Encoder,
    ) -> Vec<(BufferId, usize, &'a [u32])> {
        let tables = self
            .tables
            .iter()
            .map(|update| (BufferId::PageTable(update.pool), update.at, &update.pages[..]));
        let step = encoder.encode(&self.step).map(|(at, words)| (BufferId::Step, at, words));
        tables.chain(step).collect()
    }
}

fn lay_out(plan: &Plan, segments: &[Segment]) -> StepInput {
    // A target's row predicts the next position; a drafter's row predicts its own.
    let ahead = u32::from(plan.shape.role == Role::Target);
    let mut step = StepInput::default();
    step.rows.reserve(plan.shape.rows as usize);
    step.tiles.reserve(plan.shape.segments as usize);
    step.outputs.reserve(plan.shape.outputs as usize);
    for segment in segments {
        let Segment { pages, position, tokens, .. } = segment;
        let row = |(position, &token)| Row { token, position, pages: pages.at(position) };
        step.push_segment(
            (*position as u32..).zip(tokens).map(row),
            pages.table_at,
            plan.attention_rows,
        );
        push_outputs(&mut step, segment, ahead);
    }
    let StepShape { rows, outputs, segments: most_segments, .. } = plan.shape;
    let counts =
        [(step.rows.len(), rows), (step.outputs.len(), outputs), (segments.len(), most_segments)];
    assert!(
        counts.iter().all(|&(count, most)| count <= most as usize),
        "the step exceeds its plan"
    );
    step
}

/// For the segment that was pushed last, whose rows draw the token `ahead` positions on.
fn push_outputs(step: &mut StepInput, segment: &Segment, ahead: u32) {
    let Segment { sampling, given, shaping, .. } = segment;
    let edits = step.push_edits(shaping.map_or(&[], |shaping| &shaping.edits));
    for (index, row) in (step.rows.len() - segment.outputs..step.rows.len()).enumerate() {
        let mut output = step::Output {
            row: row as u32,
            scores: segment.ranked.map_or(0, |ranked| ranked as u32 + 1),
            scored: given.get(index).copied().unwrap_or(DRAWN),
            ..step::Output::default()
        };
        if let Some(index) = index.checked_sub(given.len()) {
            if sampling.temperature >= LOWEST_TEMPERATURE {
                output.temperature = sampling.temperature;
            }
            (output.top_k, output.top_p, output.min_p) =
                (sampling.top_k, sampling.top_p, sampling.min_p);
            output.noise_key = noise_key(sampling.seed, step.rows[row].position + ahead);
            if let Some(Shaping { repetition, rows, .. }) = shaping {
                (output.edits, output.repetition) = (edits, [*repetition, repetition.recip()]);
                if let Some(own) = rows.get(index) {
                    output.mask_at = own.mask.as_ref().map_or(0, |mask| step.push_mask(mask));
                    output.own_edits = step.push_edits(&own.edits);
                }
            }
        }
        step.outputs.push(output);
    }
}

/// SplitMix64's `position`th output, from a state that is itself mixed so that neighbouring seeds
/// share nothing. Written out because a seed must give the same tokens in every release.
fn noise_key(seed: u64, position: u32) -> [u32; 2] {
    fn mix(x: u64) -> u64 {
        let x = (x ^ (x >> 30)).wrapping_mul(0xbf58_476d_1ce4_e5b9);
        let x = (x ^ (x >> 27)).wrapping_mul(0x94d0_49bb_1331_11eb);
        x ^ (x >> 31)
    }
    let key =
        mix(mix(seed).wrapping_add((u64::from(position) + 1).wrapping_mul(0x9e37_79b9_7f4a_7c15)));
    [key as u32, (key >> 32) as u32]
}
