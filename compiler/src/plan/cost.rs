//! What launches cost, counted from the plan alone, with all of its rows active.

use crate::step::PAGE;
use std::iter::Sum;
use std::ops::Add;

use super::{Attention, Kernel, MapSource, Matmul, Part, Plan, Rows, View};

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Cost {
    pub flops: u64,
    /// Matrices read, each once. With several rows, no two are taken to share a routed expert
    /// until all experts are in use, so this is exact for one row and an upper bound otherwise.
    pub weight_bytes: u64,
    /// Keys and values read, once for each part of each attention tile.
    pub cache_bytes: u64,
    /// Activations read and written.
    pub value_bytes: u64,
}

impl Cost {
    pub const UNLIMITED: Self = Self::at_most(u64::MAX, u64::MAX);

    /// A limit of so many FLOPs, and of so many bytes of each kind.
    pub const fn at_most(flops: u64, bytes: u64) -> Self {
        Self { flops, weight_bytes: bytes, cache_bytes: bytes, value_bytes: bytes }
    }

    pub fn within(self, limit: Self) -> bool {
        self.flops <= limit.flops
            && self.weight_bytes <= limit.weight_bytes
            && self.cache_bytes <= limit.cache_bytes
            && self.value_bytes <= limit.value_bytes
    }

    fn values(rows: Rows, views: &[View]) -> Self {
        let elements =
            u64::from(rows.total()) * views.iter().map(|v| u64::from(v.width)).sum::<u64>();
        Self { flops: elements, value_bytes: 4 * elements, ..Self::default() }
    }
}

impl Add for Cost {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self {
            flops: self.flops + other.flops,
            weight_bytes: self.weight_bytes + other.weight_bytes,
            cache_bytes: self.cache_bytes + other.cache_bytes,
            value_bytes: self.value_bytes + other.value_bytes,
        }
    }
}

impl Sum for Cost {
    fn sum<I: Iterator<Item = Self>>(costs: I) -> Self {
        costs.fold(Self::default(), Add::add)
    }
}

impl Kernel {
    /// Whether there is work for this launch when the longest sequence has `context` positions.
    pub fn runs_at(&self, context: u32) -> bool {
        !matches!(self, Self::Attention(attention) if attention.keys.start >= context)
    }

    /// As [`Self::cost`], but for a step that is known to have so many sequences, each of whose
    /// keys and values count once.
    pub fn cost_for(&self, context: u32, sequences: u32) -> Cost {
        match self {
            Self::Attention(attention) => {
                let workgroup_rows = attention.tile_rows;
                let attention = Attention { tiles: sequences, workgroup_rows, ..attention.clone() };
                Self::Attention(attention).cost(context)
            }
            _ => self.cost(context),
        }
    }

    pub fn cost(&self, context: u32) -> Cost {
        if let Some(stages) = self.stages() {
            return stages.iter().map(|stage| stage.cost(context)).sum();
        }
        match self {
            Self::Embed(embed) => {
                let table_row = |bytes: u32| u64::from(bytes) * u64::from(embed.rows.capacity);
                // A token lies in one part only; charge it to the launch that has the first.
                let first = embed.weights.parts.iter().find(|part| part.rows.start == 0);
                let bytes =
                    first.map_or(0, |part| part.format.row_layout(embed.weights.columns).bytes);
                Cost { weight_bytes: table_row(bytes), ..Cost::values(embed.rows, &[embed.out]) }
            }
            // How the waves share the work is not known, so the first is charged for all.
            Self::Matmul(matmul) if matmul.is_later_wave() => Cost::default(),
            Self::Matmul(matmul) => matmul.cost(),
            Self::Admit(admit) => Cost::values(admit.rows, &[admit.routing]),
            Self::Map(map) => {
                let out = map.epilogue.out;
                let read = match map.source {
                    Some(MapSource::Combine { routing, .. }) => out.width * routing.width / 2,
                    Some(MapSource::Merge { partials, .. }) => partials.width,
                    None => out.width,
                };
                Cost::values(map.rows, &[out, View { width: read, ..out }])
            }
            Self::Spans(spans) => {
                spans.jobs.iter().map(|job| Cost::values(spans.rows, &[job.input; 2])).sum()
            }
            Self::Attention(attention) => attention.cost(context),
            Self::Route(route) => Cost::values(route.rows, &[route.scores, route.out]),
            Self::Group(group) => Cost::values(group.rows, &[group.routing]),
            Self::SliceMax(slices) => Cost::values(slices.rows, &[slices.logits]),
            Self::Sample(sample) => Cost::values(sample.slices.rows, &[sample.slices.logits]),
            // Most rows do not ask for it.
            Self::Score(score) => Cost::values(score.rows, &[score.tokens]),
            Self::Nominate(it) => Cost::values(it.slices.rows, &[it.slices.logits, it.out]),
            Self::Elect(elect) => {
                (0..elect.cards).map(|_| Cost::values(elect.rows, &[elect.nominations])).sum()
            }
            Self::Exchange(exchange) => {
                let words: u64 = exchange.sources.iter().map(|piece| u64::from(piece.words)).sum();
                Cost { value_bytes: 4 * words, ..Cost::default() }
            }
            Self::Sum(sum) => {
                sum.terms.iter().map(|term| Cost::values(sum.rows, &[term.part; 2])).sum()
            }
        }
    }
}

impl Matmul {
    /// Of its weights, where the routed experts count with `share` and the others whole.
    pub(crate) fn weight_bytes(&self, share: f64) -> u64 {
        let columns = self.weights.columns;
        self.weighted_sum(share, |part| part.format.row_layout(columns).bytes.into())
    }

    fn weighted_sum(&self, routed_share: f64, per_row: impl Fn(&Part) -> f64) -> u64 {
        let of_part = |part: &Part| {
            let (routed, always) = match self.experts {
                // Its slots stand for all the routed experts.
                Some(experts) if part.experts.start > experts.routed => (experts.routed, 0),
                experts => {
                    let end = experts.map_or(0, |experts| part.experts.end.min(experts.routed));
                    let routed = end.saturating_sub(part.experts.start);
                    (routed, part.experts.len() as u32 - routed)
                }
            };
            let (routed, always) = (f64::from(routed), f64::from(always));
            part.rows.len() as f64 * per_row(part) * (always + routed * routed_share)
        };
        self.weights.parts.iter().map(of_part).sum::<f64>().round() as u64
    }

    pub(crate) fn is_later_wave(&self) -> bool {
        self.experts.and_then(|experts| experts.places).is_some_and(|places| places.wave > 0)
    }

    pub(crate) fn cost(&self) -> Cost {
        let (tokens, columns) = (f64::from(self.rows.capacity), f64::from(self.weights.columns));
        // The share of the routed experts that one row picks.
        let picked = self.experts.map_or(0.0, |it| f64::from(it.top_k) / f64::from(it.routed));
        Cost {
            flops: self.weighted_sum(picked, |_| 2.0 * columns * tokens),
            weight_bytes: self.weight_bytes((tokens * picked).min(1.0)),
            ..Cost::values(self.rows, &[self.input, self.epilogue.out])
        }
    }
}

impl Attention {
    /// The cost of each key that every row sees.
    pub(crate) fn cost_per_key(&self) -> Cost {
        let channels = self.cache.heads.len() as u64 * u64::from(self.cache.head_dim);
        let head_bytes = self.cache.element.head_page_bytes(self.cache.head_dim) / PAGE;
        Cost {
            flops: 4 * channels * u64::from(self.group * self.rows.capacity),
            cache_bytes: self.cache.heads.len() as u64
                * u64::from(head_bytes * self.tiles * self.parts_of_a_tile()),
            ..Cost::default()
        }
    }

    fn cost(&self, context: u32) -> Cost {
        let covered = self.keys.end.min(context).saturating_sub(self.keys.start);
        let seen = self.window.map_or(covered, |window| covered.min(window + self.tile_rows - 1));
        let Cost { flops, cache_bytes, .. } = self.cost_per_key();
        let (flops, cache_bytes) = (flops * u64::from(seen), cache_bytes * u64::from(seen));
        Cost { flops, cache_bytes, ..Cost::values(self.rows, &[self.queries, self.partials]) }
    }
}

impl Plan {
    /// The indices of the launches that run when the longest sequence has `context` positions.
    pub fn launches_at(&self, context: u32) -> Vec<usize> {
        let all = 0..self.launches.len();
        all.filter(|&index| self.launches[index].kernel.runs_at(context)).collect()
    }

    /// The same, in batches that each cost at most `limit`.
    pub fn submissions(&self, context: u32, limit: Cost) -> Vec<Vec<usize>> {
        let mut batches: Vec<Vec<usize>> = Vec::new();
        let mut load = Cost::default();
        for index in self.launches_at(context) {
            let cost = self.launches[index].kernel.cost(context);
            load = load + cost;
            match batches.last_mut() {
                Some(batch) if load.within(limit) => batch.push(index),
                _ => {
                    batches.push(vec![index]);
                    load = cost;
                }
            }
        }
        batches
    }

    /// The cost of the launches at these indices.
    pub fn cost(&self, launches: &[usize], context: u32) -> Cost {
        launches.iter().map(|&index| self.launches[index].kernel.cost(context)).sum()
    }
}
