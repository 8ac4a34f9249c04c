//! The kernels that read weights.

use std::ops::Range;

use super::{Group, Kernel, Map, MapSource, Norm, Places, Route, Rows};
use crate::format::Format;
use crate::plan::{BufferId, Epilogue, Family, View};

/// The rows of a stack of matrices that one launch covers.
#[derive(Clone, Debug, PartialEq)]
pub struct Weights {
    pub columns: u32,
    pub parts: Vec<Part>,
}

/// Consecutive rows in one format, for each of some experts. A dense matrix is expert 0.
#[derive(Clone, Debug, PartialEq)]
pub struct Part {
    pub experts: Range<u32>,
    /// Which rows of the stack these are.
    pub rows: Range<u32>,
    pub format: Format,
    pub buffer: BufferId,
    /// Bytes to the first expert's first row.
    pub offset: u64,
    /// Bytes from one expert to the next.
    pub expert_stride: u64,
}

/// Decodes each token's row of a table. A token outside every part is left to another launch.
#[derive(Clone, Debug, PartialEq)]
pub struct Embed {
    pub rows: Rows,
    pub weights: Weights,
    pub out: View,
}

#[derive(Clone, Debug, PartialEq)]
pub struct Matmul {
    /// Whose kernel runs it, which need not be that of the plan.
    pub family: Family,
    /// The rows of the result.
    pub rows: Rows,
    /// Rows for which a weight is read once.
    pub tile_rows: u32,
    pub input: View,
    /// Reads, for each output, the input row that the step names.
    pub select_outputs: bool,
    pub norm: Option<Norm>,
    pub weights: Weights,
    /// Rows `2c` and `2c + 1` of the stack are the two results of column `c`.
    pub paired: bool,
    pub experts: Option<ExpertTiles>,
    pub epilogue: Epilogue,
    /// In a step of one row, the launch may first make the routing that it needs.
    pub route: Option<Box<Route>>,
    /// Or it may end by adding up its pairs. Then each of its parts has all the rows, and together
    /// they have all the experts.
    pub combine: Option<Box<Combine>>,
    /// A router may end by picking the experts. Then it has one part, of floats.
    pub select: Option<Box<Selection>>,
    /// Room for the input in 16 bits, if one product of such numbers will do.
    pub narrowed: Option<BufferId>,
    /// For weights that [take integers](Format::takes_integers), each 32 values of the input are
    /// first rounded to 8 bits and a scale.
    pub integers: bool,
    /// Room for an [`ArrangedRow`](super::ArrangedRow) for each row of the input.
    pub arranged: Option<BufferId>,
}

/// A [`MapSource::Combine`] of a matmul's own result.
#[derive(Clone, Debug, PartialEq)]
pub struct Combine {
    pub routing: View,
    pub epilogue: Epilogue,
}

/// What follows a router's scores. A step of one row needs no groups.
#[derive(Clone, Debug, PartialEq)]
pub struct Selection {
    pub route: Route,
    pub group: Option<Group>,
}

impl Matmul {
    /// The most columns that a matmul may combine. Backends size grids and counters by it.
    pub const WIDEST_COMBINE: u32 = 1 << 16;

    pub(super) fn stages(&self) -> Option<Vec<Kernel>> {
        if self.route.is_none() && self.combine.is_none() && self.select.is_none() {
            return None;
        }
        let mut stages = Vec::from_iter(self.route.as_deref().cloned().map(Kernel::Route));
        let plain = Self { route: None, combine: None, select: None, ..self.clone() };
        stages.push(Kernel::Matmul(plain));
        if let Some(Combine { routing, epilogue }) = self.combine.as_deref().cloned() {
            let source = Some(MapSource::Combine { pairs: self.epilogue.out, routing });
            let rows = Rows { slots: 1, ..self.rows };
            stages.push(Kernel::Map(Map { rows, source, epilogue }));
        }
        if let Some(Selection { route, group }) = self.select.as_deref().cloned() {
            stages.push(Kernel::Route(route));
            stages.extend(group.map(Kernel::Group));
        }
        Some(stages)
    }
}

/// How an expert matmul finds its work.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ExpertTiles {
    /// Routed experts. The shared one, if merged, has this id.
    pub routed: u32,
    pub top_k: u32,
    /// The input has a row for each pair, not for each token.
    pub input_is_pairs: bool,
    pub source: TileSource,
    /// If the routed experts live in host memory.
    pub places: Option<Places>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TileSource {
    /// Each pair of this [`Route`] result is a tile. One row needs no more.
    Routing(View),
    Groups(Groups),
}

/// Pairs sorted by expert, as `u32`: `tiles` times `[expert, first, count, 0]`, then the list of
/// pairs. `first` is an index into the whole buffer. Spare tiles are all zero.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Groups {
    pub buffer: BufferId,
    pub tiles: u32,
    pub tile_rows: u32,
}
