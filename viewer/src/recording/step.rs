//! One step, checked and made compact.

use std::ops::Range;

use laguna_chat::Section;
use laguna_runtime::trace::{
    self, ExpertCache, Model, Pass, Phases, Reason, Routes, Sequence, Stage,
};

use super::sums::Sums;

/// The shape of the routing. It is empty for a dense model.
#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Grid {
    /// Sparse ones only.
    pub(crate) layers: usize,
    pub(crate) experts: usize,
    /// Experts that one layer sends one row to.
    pub(crate) top_k: usize,
}

impl Grid {
    /// Twenty times Laguna S's. A header that claims more is not believed.
    const MOST_CELLS: usize = 1 << 18;

    pub(super) fn of(model: &Model) -> Self {
        let (experts, top_k) = (model.experts as usize, model.experts_per_token as usize);
        let layers = model.sparse_layers.len();
        let is_sound = (1..=Self::MOST_CELLS).contains(&layers.saturating_mul(experts))
            && (1..=experts).contains(&top_k);
        if is_sound { Self { layers, experts, top_k } } else { Self::default() }
    }

    pub(crate) fn cells(self) -> usize {
        self.layers * self.experts
    }
}

/// The experts of a sequence's last rows, as `[row, layer, slot]`, in three bytes each.
#[derive(Default)]
pub(crate) struct Routing {
    pub(crate) rows: usize,
    grid: Grid,
    experts: Box<[u16]>,
    /// In 255ths of `heaviest`.
    weights: Box<[u8]>,
    heaviest: f32,
}

impl Routing {
    /// `None` unless the routes fit the grid.
    fn new(layers: &[Routes], grid: Grid) -> Option<Self> {
        let rows = layers.first()?.experts.len().checked_div(grid.top_k)?;
        let fits = |routes: &Routes| {
            [routes.experts.len(), routes.weights.len()] == [rows * grid.top_k; 2]
                && routes.experts.iter().all(|&expert| usize::from(expert) < grid.experts)
        };
        if layers.len() != grid.layers || !layers.iter().all(fits) {
            return None;
        }
        let heaviest = layers.iter().flat_map(|routes| &routes.weights).fold(0.0, |a, b| b.max(a));
        let mut experts = Vec::with_capacity(rows * grid.layers * grid.top_k);
        let mut weights = Vec::with_capacity(experts.capacity());
        for row in 0..rows {
            let slots = row * grid.top_k..(row + 1) * grid.top_k;
            for routes in layers {
                experts.extend(&routes.experts[slots.clone()]);
                let shares = routes.weights[slots.clone()].iter().map(|weight| weight / heaviest);
                weights.extend(shares.map(|share| (share * 255.0 + 0.5) as u8));
            }
        }
        Some(Self { rows, grid, experts: experts.into(), weights: weights.into(), heaviest })
    }

    /// Calls `visit` with the cell, `layer * experts + expert`, of each pick of these rows.
    pub(crate) fn visit(&self, rows: Range<usize>, mut visit: impl FnMut(usize)) {
        let Grid { layers, experts, top_k } = self.grid;
        for row in rows {
            let picks = &self.experts[row * layers * top_k..][..layers * top_k];
            for (layer, picks) in picks.chunks(top_k).enumerate() {
                picks.iter().for_each(|&expert| visit(layer * experts + usize::from(expert)));
            }
        }
    }

    /// A row's experts in one layer, with their weights.
    pub(crate) fn picks(&self, row: usize, layer: usize) -> impl Iterator<Item = (usize, f32)> {
        let first = (row * self.grid.layers + layer) * self.grid.top_k;
        (first..first + self.grid.top_k).map(|slot| {
            let weight = f32::from(self.weights[slot]) / 255.0 * self.heaviest;
            (usize::from(self.experts[slot]), weight)
        })
    }
}

/// How a token came to be in the text.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Mark {
    /// A draft that the target agreed with.
    Accepted,
    /// The target's choice in place of a draft.
    Correction,
    /// The target's choice where there was no draft.
    Plain,
    /// Part of the prompt, or of a step that is not in the trace.
    Given,
    /// Stands for tokens that are not known.
    Gap,
}

impl Mark {
    /// Whether a step of the recording brought the token.
    pub(crate) fn is_traced(self) -> bool {
        !matches!(self, Self::Given | Self::Gap)
    }
}

/// One request's share of a step.
pub(crate) struct Part {
    /// Without its history and routes, and with counts that its lists bear out.
    pub(crate) event: Sequence,
    /// Of the text where the step began.
    pub(crate) section: Section,
    pub(crate) routing: Routing,
    /// Without seconds.
    pub(crate) sums: Sums,
}

impl Part {
    pub(super) fn new(mut event: Sequence, section: Section, grid: Grid) -> Self {
        let routing = Routing::new(&std::mem::take(&mut event.routes), grid).unwrap_or_default();
        let mut part = Self { event, section, routing, sums: Sums::default() };
        part.event.emitted = part.event.emitted.min(part.event.choices.len() as u32);
        part.event.accepted =
            part.event.accepted.min(part.event.emitted.min(part.verified() as u32));
        part
    }

    /// Drafts that the target checked.
    pub(crate) fn verified(&self) -> usize {
        self.event.choices.len().saturating_sub(1).min(self.event.drafts.len())
    }

    pub(crate) fn reason(&self) -> Option<Reason> {
        self.event.decision.as_ref().map(|decision| decision.reason)
    }

    /// The position of its first choice.
    pub(super) fn first_position(&self) -> usize {
        let last = self.event.position.saturating_add(self.event.rows).min(1 << 30) as usize;
        (last + 1).saturating_sub(self.event.choices.len())
    }

    fn counts(&self) -> Sums {
        Sums {
            turns: f64::from(self.event.emitted > 0),
            verifies: f64::from(self.verified() > 0),
            drafts: self.verified() as f64,
            accepted: self.event.accepted.into(),
            emitted: self.event.emitted.into(),
            ..Sums::default()
        }
    }

    /// How a choice came to be in the text. `None` if it is not.
    pub(crate) fn mark(&self, column: usize) -> Option<Mark> {
        if column >= self.event.emitted as usize {
            None
        } else if column < self.event.accepted as usize {
            Some(Mark::Accepted)
        } else if column < self.verified() {
            Some(Mark::Correction)
        } else {
            Some(Mark::Plain)
        }
    }

    /// The row of the routing that drew a choice.
    pub(crate) fn row_of(&self, column: usize) -> Option<usize> {
        let row = (self.routing.rows + column).checked_sub(self.event.choices.len());
        row.filter(|&row| row < self.routing.rows)
    }

    /// The rows of the routing that the text needed. The later ones followed a refused draft.
    pub(crate) fn needed_rows(&self) -> usize {
        self.routing.rows.saturating_sub(self.event.choices.len() - self.event.emitted as usize)
    }

    fn bytes(&self) -> usize {
        fn of<T>(list: &Vec<T>) -> usize {
            list.capacity() * size_of::<T>()
        }
        let Sequence { drafts, choices, .. } = &self.event;
        let candidates =
            self.event.decision.as_ref().map_or(0, |decision| of(&decision.candidates));
        size_of::<Self>() + of(drafts) + of(choices) + candidates + 3 * self.routing.experts.len()
    }
}

/// What one step asked of one expert.
#[derive(Clone, Copy, Default)]
pub(crate) struct Use {
    pub(crate) rows: u32,
    /// Whether any of those rows was needed.
    pub(crate) is_needed: bool,
}

/// What the recording keeps of one of the trace's steps.
pub(crate) struct RecordedStep {
    /// Its place in the recording.
    pub(crate) number: usize,
    /// Its place among the engine's steps.
    pub(crate) index: u64,
    /// In seconds since the engine started. It begins no earlier than the last one ended.
    pub(crate) time: Range<f64>,
    /// Whether steps before it are missing.
    pub(crate) follows_gap: bool,
    pub(crate) stage: Stage,
    pub(crate) seconds: Phases,
    pub(crate) passes: Vec<Pass>,
    pub(crate) parts: Vec<Part>,
    pub(crate) cache: Option<ExpertCache>,
    /// Of all earlier steps.
    pub(crate) before: Sums,
    pub(crate) sums: Sums,
}

impl RecordedStep {
    pub(super) fn new(
        last: Option<&Self>,
        event: trace::Step,
        mut parts: Vec<Part>,
        follows_gap: bool,
        grid: Grid,
    ) -> Self {
        let trace::Step { index, time, stage, seconds, overhead, passes, experts: cache, .. } =
            event;
        let (number, before) =
            last.map_or((0, Sums::default()), |it| (it.number + 1, it.before + it.sums));
        let start = believable(time).max(last.map_or(0.0, |last| last.time.end));
        let time = start..believable(time + f64::from(seconds.total() + overhead)).max(start);

        let experts = |parts: &[Part]| match stage {
            Stage::Decode => distinct_experts(parts, grid),
            _ => Sums::default(),
        };
        let mut sums = Sums { seconds: time.end - time.start, ..experts(&parts) };
        for part in &mut parts {
            part.sums = part.counts() + experts(std::slice::from_ref(part));
            sums = sums + part.counts();
        }
        Self {
            number,
            index,
            time,
            follows_gap,
            stage,
            seconds,
            passes,
            parts,
            cache,
            before,
            sums,
        }
    }

    pub(crate) fn part(&self, request: u64) -> Option<&Part> {
        self.parts.iter().find(|part| part.event.request == request)
    }

    /// For each cell of the grid, over one request or all.
    pub(crate) fn uses(&self, grid: Grid, request: Option<u64>) -> Vec<Use> {
        let mut uses = vec![Use::default(); grid.cells()];
        for part in self.parts.iter().filter(|it| request.is_none_or(|id| id == it.event.request)) {
            part.routing.visit(0..part.routing.rows, |cell| uses[cell].rows += 1);
            part.routing.visit(0..part.needed_rows(), |cell| uses[cell].is_needed = true);
        }
        uses
    }

    /// Whether a cell's expert was on the card as the step began, if experts live in host memory.
    pub(crate) fn was_resident(&self, grid: Grid, cell: usize) -> Option<bool> {
        self.cache.as_ref()?.resident.get(cell / grid.experts)?.has(cell % grid.experts)
    }

    /// The passes whose launches were timed.
    pub(crate) fn timed_passes(&self) -> impl Iterator<Item = &Pass> {
        self.passes.iter().filter(|pass| !pass.launch_seconds.is_empty())
    }

    pub(super) fn bytes(&self) -> usize {
        let pass = |pass: &Pass| size_of::<Pass>() + 4 * pass.launch_seconds.capacity();
        let passes: usize = self.passes.iter().map(pass).sum();
        let layers = self.cache.iter().flat_map(|cache| &cache.resident);
        let residents: usize = layers.map(|it| size_of_val(it) + it.0.capacity()).sum();
        size_of::<Self>() + passes + residents + self.parts.iter().map(Part::bytes).sum::<usize>()
    }
}

/// Keeps a damaged time within thirty years.
pub(super) fn believable(seconds: f64) -> f64 {
    if seconds.is_nan() { 0.0 } else { seconds.clamp(0.0, 1e9) }
}

fn distinct_experts(parts: &[Part], grid: Grid) -> Sums {
    if parts.iter().all(|part| part.routing.rows == 0) {
        return Sums::default();
    }
    let mut is_seen = vec![false; grid.cells()];
    let mut per_layer = |rows: fn(&Part) -> Range<usize>| {
        parts.iter().for_each(|part| part.routing.visit(rows(part), |cell| is_seen[cell] = true));
        is_seen.iter().filter(|&&it| it).count() as f64 / grid.layers as f64
    };
    let needed_experts = per_layer(|part| 0..part.needed_rows());
    let experts = per_layer(|part| part.needed_rows()..part.routing.rows);
    Sums { routed_steps: 1.0, experts, needed_experts, ..Sums::default() }
}
