//! The kernels that a backend must provide. The CPU device's are the reference for each.

use std::ops::Range;

use super::{Access, BufferId, CacheHalf, CacheView, Epilogue, Expr, Family, View};
use crate::format::Format;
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
    SliceMax(Slices),
    Sample(Sample),
    Score(Score),
    Exchange(Exchange),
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
    /// Or it may end with a [`MapSource::Combine`] of its pairs, which has this epilogue. Then each
    /// of its parts has all the rows, and together they have all the experts.
    pub combine: Option<Box<Epilogue>>,
}

impl Matmul {
    /// The most columns that a matmul may combine. Backends size grids and counters by it.
    pub const WIDEST_COMBINE: u32 = 1 << 16;

    /// If the launch also routes or combines, the plain launches that do the same.
    pub fn stages(&self) -> Option<Vec<Kernel>> {
        let fused = self.route.is_some() || self.combine.is_some();
        let TileSource::Routing(routing) = self.experts.filter(|_| fused)?.source else {
            return None;
        };
        let route = self.route.as_deref().cloned().map(Kernel::Route);
        let plain = Kernel::Matmul(Self { route: None, combine: None, ..self.clone() });
        let combine = self.combine.as_deref().cloned().map(|epilogue| {
            let source = Some(MapSource::Combine { pairs: self.epilogue.out, routing });
            Kernel::Map(Map { rows: Rows { slots: 1, ..self.rows }, source, epilogue })
        });
        Some(route.into_iter().chain([plain]).chain(combine).collect())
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

/// An online softmax over paged keys, for each tile of the step and each KV head of `cache`.
#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    pub rows: Rows,
    /// All heads, whichever of them this launch covers.
    pub queries: View,
    pub cache: CacheView,
    /// Query heads for each KV head.
    pub group: u32,
    pub window: Option<u32>,
    /// The most tiles in a step, and the most rows in one.
    pub tiles: u32,
    pub tile_rows: u32,
    /// A tile is taken in parts of so many rows, each of which reads the keys and values.
    pub workgroup_rows: u32,
    /// Block `j` of this many positions belongs to split `j % splits`.
    pub key_block: u32,
    pub splits: u32,
    /// The positions that this launch covers. One that starts after 0 goes on from `partials`.
    pub keys: Range<u32>,
    /// `[row][head][split][head_dim + 4]`: the weighted values, the largest score, and the sum of
    /// the weights. Where the sum is 0 the split saw no key, and the values are undefined.
    pub partials: View,
}

impl Attention {
    pub fn parts_of_a_tile(&self) -> u32 {
        self.tile_rows.div_ceil(self.workgroup_rows)
    }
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

/// Moves values between cards. Every destination gets the sources' words one after another: an
/// all-gather if the same cards are on both sides, else a gather, a broadcast or a send.
///
/// It is the only launch that involves more than its own card.
#[derive(Clone, Debug, PartialEq)]
pub struct Exchange {
    pub rows: Rows,
    pub sources: Vec<Piece>,
    /// Each is a card and its buffer.
    pub destinations: Vec<(usize, BufferId)>,
    /// The destinations get the sources' f32 sum instead, added in any order. Only in prefill, and
    /// only for a [`Target`](crate::Target) with `all_reduce`.
    pub sum: bool,
}

/// The first words of a card's buffer.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Piece {
    pub card: usize,
    pub buffer: BufferId,
    pub words: u32,
}

type Uses<'a> = Vec<(&'a mut BufferId, Access)>;

impl Kernel {
    /// The distinct buffers that the kernel binds, the step's first.
    pub fn bindings(&self) -> Vec<(BufferId, Access)> {
        let mut bindings = vec![(BufferId::Step, Access::Read)];
        if let Self::Attention(attention) = self {
            bindings.push((BufferId::PageTable(attention.cache.pool), Access::Read));
        }
        if let Self::Matmul(Matmul { weights, .. }) | Self::Embed(Embed { weights, .. }) = self
            && weights.parts.iter().any(|part| part.format.has_grid())
        {
            bindings.push((BufferId::Grids, Access::Read));
        }
        for (&mut buffer, access) in self.clone().buffers_mut() {
            if !bindings.contains(&(buffer, access)) {
                bindings.push((buffer, access));
            }
        }
        bindings
    }

    pub(crate) fn epilogue_mut(&mut self) -> Option<&mut Epilogue> {
        match self {
            Self::Matmul(Matmul { epilogue, .. }) | Self::Map(Map { epilogue, .. }) => {
                Some(epilogue)
            }
            _ => None,
        }
    }

    pub(crate) fn weights_mut(&mut self) -> Option<&mut Weights> {
        match self {
            Self::Matmul(Matmul { weights, .. }) | Self::Embed(Embed { weights, .. }) => {
                Some(weights)
            }
            _ => None,
        }
    }

    /// Every mention of a buffer.
    pub(crate) fn buffers_mut(&mut self) -> Uses<'_> {
        use Access::{Read, Write};
        let mut uses = Uses::new();
        match self {
            Self::Embed(Embed { weights, out, .. }) => {
                uses.extend(weights.parts.iter_mut().map(|part| (&mut part.buffer, Read)));
                uses.push((&mut out.buffer, Write));
            }
            Self::Matmul(Matmul {
                input,
                norm,
                weights,
                experts,
                epilogue,
                route,
                combine,
                ..
            }) => {
                let routing_access = if route.is_some() { Write } else { Read };
                if let Some(route) = route {
                    route_uses(route, &mut uses);
                }
                uses.push((&mut input.buffer, Read));
                uses.extend(norm.iter_mut().map(|norm| (&mut norm.weight, Read)));
                uses.extend(weights.parts.iter_mut().map(|part| (&mut part.buffer, Read)));
                uses.extend(experts.iter_mut().map(|experts| match &mut experts.source {
                    TileSource::Routing(routing) => (&mut routing.buffer, routing_access),
                    TileSource::Groups(groups) => (&mut groups.buffer, Read),
                }));
                epilogue_uses(epilogue, &mut uses);
                if let Some(epilogue) = combine {
                    epilogue_uses(epilogue, &mut uses);
                }
            }
            Self::Map(Map { source, epilogue, .. }) => {
                match source {
                    Some(MapSource::Combine { pairs, routing }) => {
                        uses.extend([(&mut pairs.buffer, Read), (&mut routing.buffer, Read)]);
                    }
                    Some(MapSource::Merge { partials, .. }) => {
                        uses.push((&mut partials.buffer, Read))
                    }
                    None => {}
                }
                epilogue_uses(epilogue, &mut uses);
            }
            Self::Spans(Spans { jobs, .. }) => {
                for SpanJob { input, norm, sink, .. } in jobs {
                    uses.push((&mut input.buffer, Read));
                    uses.extend(norm.iter_mut().map(|norm| (&mut norm.weight, Read)));
                    match sink {
                        Sink::View(out) => uses.push((&mut out.buffer, Write)),
                        Sink::Cache(cache, _) => {
                            uses.extend(cache.shards.iter_mut().map(|shard| (shard, Write)));
                        }
                    }
                }
            }
            Self::Attention(Attention { queries, cache, partials, .. }) => {
                uses.push((&mut queries.buffer, Read));
                uses.extend(cache.shards.iter_mut().map(|shard| (shard, Read)));
                uses.push((&mut partials.buffer, Write));
            }
            Self::Route(route) => route_uses(route, &mut uses),
            Self::Group(Group { routing, out, .. }) => {
                uses.extend([(&mut routing.buffer, Read), (&mut out.buffer, Write)]);
            }
            Self::SliceMax(Slices { logits, shaped, maxima, .. }) => {
                uses.push((&mut logits.buffer, Read));
                uses.extend([(&mut shaped.buffer, Write), (&mut maxima.buffer, Write)]);
            }
            Self::Sample(Sample { slices: Slices { logits, shaped, maxima, .. }, out }) => {
                uses.extend([logits, shaped, maxima].map(|view| (&mut view.buffer, Read)));
                uses.push((&mut out.buffer, Write));
            }
            Self::Score(Score { logits, tokens, out, .. }) => {
                uses.extend([(&mut logits.buffer, Read), (&mut tokens.buffer, Read)]);
                uses.push((&mut out.buffer, Write));
            }
            Self::Exchange(Exchange { sources, destinations, .. }) => {
                uses.extend(sources.iter_mut().map(|piece| (&mut piece.buffer, Read)));
                uses.extend(destinations.iter_mut().map(|(_, buffer)| (buffer, Write)));
            }
        }
        uses
    }
}

fn route_uses<'a>(Route { scores, bias, out, .. }: &'a mut Route, uses: &mut Uses<'a>) {
    uses.extend([&mut scores.buffer].into_iter().chain(bias).map(|buffer| (buffer, Access::Read)));
    uses.push((&mut out.buffer, Access::Write));
}

fn epilogue_uses<'a>(epilogue: &'a mut Epilogue, uses: &mut Uses<'a>) {
    for leaf in epilogue.expr.leaves_mut() {
        if let Expr::Load { view, .. } = leaf {
            uses.push((&mut view.buffer, Access::Read));
        }
    }
    uses.push((&mut epilogue.out.buffer, Access::Write));
}
