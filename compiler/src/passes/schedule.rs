//! What the passes between lowering and splitting work on.

use crate::plan::{Launch, Output, View};
use crate::tensors::MatrixId;

/// A launch whose weights and cache have no place yet.
#[derive(Clone, Debug)]
pub(super) struct Task {
    pub launch: Launch,
    /// For each expert, the matrices that a matmul or an embedding stacks.
    pub stack: Vec<Vec<MatrixId>>,
}

/// A plan in the making: each value still has a scratch buffer to itself.
pub(super) struct Schedule {
    pub tasks: Vec<Task>,
    /// The card and the bytes of each scratch buffer.
    pub sizes: Vec<(usize, u64)>,
    pub outputs: Vec<(Output, usize, View)>,
    pub attention_rows: u32,
}
