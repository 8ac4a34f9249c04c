//! What every pass may consult.

use crate::format::Format;
use crate::ir::Resources;
use crate::tensors::{MatrixId, Shard};
use crate::{Capabilities, Options};

#[derive(Clone, Copy)]
pub(super) struct Context<'a> {
    pub resources: &'a Resources,
    /// One for each matrix of `resources`.
    pub shards: &'a [Shard],
    /// One for each card of the options' layout.
    pub cards: &'a [Capabilities],
    pub options: &'a Options,
}

impl Context<'_> {
    pub(super) fn format(&self, matrix: MatrixId) -> Format {
        self.shards[matrix.0 as usize].format
    }
}
