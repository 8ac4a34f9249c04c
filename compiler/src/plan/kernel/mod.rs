//! The kernels that a backend must provide. The CPU device's are the reference for each.

mod across;
mod admit;
mod arranged;
mod attention;
mod bindings;
mod election;
mod matmul;
mod narrowed;

pub use across::{Exchange, Piece, Sum, Term};
pub use admit::{Admit, Bank, Hosted, HostedMatrix, Ledger, Places};
pub use arranged::ArrangedRow;
pub use attention::Attention;
pub use election::{Candidate, Elect, Nominate, Nomination};
pub use matmul::*;
pub use narrowed::NarrowedRow;

use super::{BufferId, CacheHalf, CacheView, Epilogue, View};
use crate::step::MOST_RANKED;

#[derive(Clone, Debug, PartialEq)]
pub enum Kernel {
    Embed(Embed),
    Matmul(Matmul),
    Map(Map),
    Spans(Spans),
    Attention(Attention),
    Route(Route),
    Group(Group),
    Admit(Box<Admit>),
    SliceMax(Slices),
    Sample(Sample),
    Score(Score),
    Nominate(Nominate),
    Elect(Elect),
    Exchange(Exchange),
    Sum(Sum),
}

impl Kernel {
    /// Whether it involves more than its launch's own card.
    pub fn crosses_cards(&self) -> bool {
        matches!(self, Self::Exchange(_) | Self::Sum(_))
    }

    /// If the launch joins several, the plain ones that do the same.
    pub fn stages(&self) -> Option<Vec<Self>> {
        match self {
            Self::Matmul(matmul) => matmul.stages(),
            Self::Attention(attention) => attention.stages(),
            _ => None,
        }
    }

    /// It has work only in a step whose longest sequence has more positions than this.
    pub fn first_key(&self) -> u32 {
        if let Self::Attention(attention) = self { attention.keys.start } else { 0 }
    }

    /// Whether it may round its operands to 16 bits or fewer.
    pub fn is_rounded(&self) -> bool {
        match self {
            Self::Matmul(matmul) => matmul.narrowed.is_some() || matmul.integers,
            Self::Attention(attention) => attention.rounded,
            Self::Sum(sum) => sum.rounded,
            _ => false,
        }
    }
}

/// Bytes of weights that a launch asks into the card's L2 while it leaves memory idle, if the
/// step's header says so. The next launches read them.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Stretch {
    pub buffer: BufferId,
    pub offset: u64,
    pub bytes: u32,
}

/// The rows that a kernel works on. How many are active is in the step's header.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rows {
    /// Counts the step's outputs instead of its rows.
    pub outputs: bool,
    /// The most that a step of the plan has.
    pub capacity: u32,
    /// Above 1, the kernel's row `r * slots + s` is the pair of row `r` and expert slot `s`.
    pub slots: u32,
}

impl Rows {
    pub fn total(self) -> u32 {
        self.capacity * self.slots
    }
}

/// `weight * x / sqrt(mean(x^2) + eps)`.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Norm {
    pub weight: BufferId,
    pub eps: f32,
}

/// An elementwise expression, around a short sum if it has a `source`.
#[derive(Clone, Debug, PartialEq)]
pub struct Map {
    pub rows: Rows,
    pub source: Option<MapSource>,
    pub epilogue: Epilogue,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MapSource {
    /// A row's pairs times their weights, added in slot order.
    Combine { pairs: View, routing: View },
    /// Attention's output, from the [`Attention::partials`] of its splits.
    Merge { partials: View, splits: u32, head_dim: u32 },
}

/// Independent jobs that copy, norm or rotate spans of each row.
#[derive(Clone, Debug, PartialEq)]
pub struct Spans {
    pub rows: Rows,
    pub jobs: Vec<SpanJob>,
}

/// The stages run in the order of the fields.
#[derive(Clone, Debug, PartialEq)]
pub struct SpanJob {
    pub input: View,
    pub select_outputs: bool,
    /// Columns in a span: a head, or the whole input.
    pub span: u32,
    pub norm: Option<Norm>,
    pub rotation: Option<Rotation>,
    pub sink: Sink,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Rotation {
    /// Where this table starts among a row's rotary values in the step.
    pub offset: u32,
    pub rotated: u32,
}

#[derive(Clone, Debug, PartialEq)]
pub enum Sink {
    View(View),
    /// One span for each head of the view, at the row's page and position.
    Cache(CacheView, CacheHalf),
}

/// Picks each row's experts. A row of `out` holds an id (`u32`) for each slot, best first and the
/// lower id among equals, then a weight for each slot.
#[derive(Clone, Debug, PartialEq)]
pub struct Route {
    pub rows: Rows,
    pub scores: View,
    /// Added to the scores for choosing, but not for weighting.
    pub bias: Option<BufferId>,
    pub top_k: u32,
    /// The chosen experts' weights sum to `scale`, in proportion to their scores or, with `softmax`,
    /// to the exponentials of those.
    pub softmax: bool,
    pub scale: f32,
    /// One more slot holds the shared expert, with a weight of 1.
    pub shared: bool,
    pub out: View,
}

/// Sorts the active pairs into tiles of one expert each. Their order within an expert is free.
#[derive(Clone, Debug, PartialEq)]
pub struct Group {
    pub rows: Rows,
    pub routing: View,
    /// The shared one included.
    pub experts: u32,
    pub out: Groups,
}

/// The largest logit of each slice of the vocabulary, as a `u32` that sorts like the float, and
/// all ones if the slice has a NaN or plus infinity. Sampling then reads only slices that matter.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Slices {
    pub rows: Rows,
    pub logits: View,
    /// Whose logit comes first. It is 0 unless a [`Nominate`] follows.
    pub first_token: u32,
    /// For a row with a mask or edits, the logits after those, which then count in their place.
    pub shaped: View,
    pub slice: u32,
    pub maxima: View,
}

/// Filters each row of logits and takes the largest after adding Gumbel noise.
#[derive(Clone, Debug, PartialEq)]
pub struct Sample {
    pub slices: Slices,
    pub out: View,
}

/// The model's own log-probabilities, before any edit or filter, for the rows that ask for them.
///
/// A row of `out` holds the scored token's, then an id (`u32`) and a log-probability for each of the
/// likeliest tokens: the best first, and the lower id among equals. None is below [`Self::LOWEST`].
#[derive(Clone, Debug, PartialEq)]
pub struct Score {
    pub rows: Rows,
    pub logits: View,
    pub tokens: View,
    pub out: View,
}

impl Score {
    pub const WIDTH: u32 = 1 + 2 * MOST_RANKED;
    /// What OpenAI's API writes for minus infinity.
    pub const LOWEST: f32 = -9999.0;
}
