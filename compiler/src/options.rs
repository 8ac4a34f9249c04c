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
}

impl Options {
    /// Entries for each sequence in a page table.
    pub fn table_len(&self) -> u32 {
        self.max_model_len.div_ceil(PAGE)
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
