//! What is asked of a compilation.

use crate::format::CacheElement;
use crate::plan::{Family, Output, StepShape};
use crate::step::{DECODE_ROWS, PAGE};
use crate::tensors::Role;
use crate::{Layout, Rounded};

/// Sequences that may share a prefill step. Each is a row for the head.
const PREFILL_SEGMENTS: u32 = 4;

#[derive(Clone, Debug, PartialEq)]
pub struct Options {
    /// Off, each op of the graph is its own launch: the reference for everything else.
    pub fuse: bool,
    pub layout: Layout,
    pub cache_element: CacheElement,
    pub rounded: Rounded,
    /// A card uses its [integer products](crate::Capabilities::integer_products), or its ways of
    /// rounding operands and sums to 16 bits.
    pub round_inputs: bool,
    /// Positions of one sequence.
    pub max_model_len: u32,
    /// Pages in each [`Pool`].
    pub pages: [u32; 2],
    /// Sequences that have page tables, and so may run at once.
    pub max_sequences: u32,
    /// Rows in the largest decode step and in a prefill step, if the device can bind as many.
    pub decode_rows: u32,
    pub prefill_rows: u32,
    /// There is room for two prefill steps at once, so that one computes while the other is summed.
    pub overlapped: bool,
    /// Drafts that a step usually verifies for each sequence.
    pub usual_drafts: u32,
    /// Gives every row logits, and keeps those and the hidden states for the host.
    pub inspect: bool,
    pub offload: Offload,
}

/// Which routed experts live in host memory, and the room that cards have for them.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Offload {
    /// Those of the model's first so many layers.
    pub layers: u32,
    /// A card's slots hold at most this share of its experts there, in at most its entry's bytes.
    /// It has at least the slots that one row needs.
    pub most_share: f64,
    pub slot_bytes: Vec<u64>,
    /// If it is above [`Options::prefill_rows`], a multiple of that: the rows of one more plan, which
    /// gives each row the bits that steps of the usual size would.
    pub streamed_rows: u32,
    /// See [`Admit::cpu_computes`](crate::plan::Admit::cpu_computes). It is for decode, on one card.
    pub cpu_computes: bool,
}

impl Options {
    /// Entries for each sequence in a page table.
    pub fn table_len(&self) -> u32 {
        self.max_model_len.div_ceil(PAGE)
    }

    /// Rows in the largest prefill step, if the device can bind as many.
    pub fn longest_step(&self) -> u32 {
        self.prefill_rows.max(self.offload.streamed_rows.min(self.max_model_len))
    }

    /// The sizes to try for the streamed step, largest first.
    pub fn streamed_sizes(&self) -> impl Iterator<Item = u32> + use<> {
        let chunk = self.prefill_rows;
        let most = self.offload.streamed_rows.min(self.max_model_len) / chunk;
        let counts = std::iter::successors(Some(most), |count| Some(count / 2));
        counts.take_while(|&count| count > 1).map(move |count| count * chunk)
    }

    /// The shape whose order of sums a plan of this one keeps.
    pub(crate) fn model_shape(&self, shape: StepShape) -> StepShape {
        let is_streamed = shape.family == Family::Prefill
            && (self.prefill_rows + 1..=self.offload.streamed_rows).contains(&shape.rows);
        if is_streamed {
            self.step_shape(shape.role, shape.family, self.prefill_rows)
        } else {
            shape
        }
    }

    pub(crate) fn keeps(&self, output: Output) -> bool {
        self.inspect || !matches!(output, Output::Logits | Output::Hidden(_))
    }

    /// The shape of the plan that takes `rows` rows through a family of kernels.
    pub fn step_shape(&self, role: Role, family: Family, rows: u32) -> StepShape {
        let segments = self.max_sequences.min(match family {
            Family::Decode => rows,
            Family::Prefill => PREFILL_SEGMENTS.min(rows / (DECODE_ROWS + 1)).max(1),
        });
        let outputs = if self.inspect || family == Family::Decode { rows } else { segments };
        StepShape { role, family, rows, outputs, segments }
    }
}
