//! The compiler's result: plain data that every backend runs in the same way.

mod buffer;
mod cost;
mod expr;
mod kernel;
mod print;

pub use buffer::{Access, BufferId, CacheHalf, CacheLayer, CacheView, Pool, View};
pub use cost::Cost;
pub use expr::{Binary, Epilogue, Expr, Unary};
pub use kernel::*;

use crate::tensors::Role;

/// The two families of kernels.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Family {
    /// For segments of up to 16 rows. A row's arithmetic does not depend on the other rows.
    Decode,
    /// For longer segments.
    Prefill,
}

/// The steps that a plan can run: those within these counts.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct StepShape {
    /// The target's pass, or the drafter's.
    pub role: Role,
    pub family: Family,
    pub rows: u32,
    /// Rows that get logits.
    pub outputs: u32,
    /// Sequences that have rows in the step.
    pub segments: u32,
}

/// A value that the host can read after a step.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Output {
    /// For each output row, the sampled id as a `u32`.
    Tokens,
    /// For each output row that asks, its [`Score`].
    Scores,
    /// If the two above come from an [`Elect`], the same from all the logits. They are for the rows
    /// that [cannot be elected](Nomination::suffices_for), and need the plan's [`Plan::gathering`].
    GatheredTokens,
    GatheredScores,
    /// For each output row, the logits.
    Logits,
    /// For each row, the residual stream after this many layers.
    Hidden(u32),
    /// For each row, the [`Route`] of a layer. Its first `top_k` slots are routed.
    Routing {
        layer: u32,
        top_k: u32,
    },
}

/// One run of a kernel.
#[derive(Clone, Debug, PartialEq)]
pub struct Launch {
    /// The card that runs it, and whose buffers it names; for an exchange, the first source.
    pub card: usize,
    /// Where in the model it is.
    pub scope: String,
    /// The graph's ops that it does the work of.
    pub ops: Vec<&'static str>,
    pub kernel: Kernel,
}

/// One step of one model, as launches to run in order.
#[derive(Clone, Debug, PartialEq)]
pub struct Plan {
    pub shape: StepShape,
    /// The most rows in one [`Tile`](crate::step::Tile) of the step.
    pub attention_rows: u32,
    pub launches: Vec<Launch>,
    /// What a step runs next, as a plan of its own, if it needs [`Output::GatheredTokens`]. Only
    /// decode plans have any: beside a prefill step's work, gathering costs nothing.
    pub gathering: Vec<Launch>,
    /// Where the outputs that were kept lie when the step is over: a card, and a view on it.
    pub outputs: Vec<(Output, usize, View)>,
}

impl Plan {
    pub fn output(&self, wanted: Output) -> Option<(usize, View)> {
        let found = self.outputs.iter().find(|(output, ..)| *output == wanted);
        found.map(|&(_, card, view)| (card, view))
    }

    /// Each with its card.
    pub fn admissions(&self) -> impl Iterator<Item = (usize, &Admit)> {
        self.launches.iter().filter_map(|launch| match &launch.kernel {
            Kernel::Admit(admit) => Some((launch.card, &**admit)),
            _ => None,
        })
    }

    /// Moves the last exchange, which gathers the logits, and all after it to [`Self::gathering`].
    pub(crate) fn set_gathering_apart(&mut self) {
        if self.shape.family == Family::Decode && self.output(Output::GatheredTokens).is_some() {
            let exchange = self.launches.iter().rposition(|launch| launch.kernel.crosses_cards());
            self.gathering = self.launches.split_off(exchange.expect("the logits are gathered"));
        }
    }

    /// A plan of launches that depend on no step.
    pub fn of(launches: Vec<Launch>) -> Self {
        let shape = StepShape {
            role: Role::Target,
            family: Family::Decode,
            rows: 1,
            outputs: 0,
            segments: 1,
        };
        Self { shape, attention_rows: 1, launches, gathering: Vec::new(), outputs: Vec::new() }
    }

    /// A plan of some of this one's launches, which keeps no output.
    pub fn with_launches(&self, launches: Vec<Launch>) -> Self {
        Self { launches, gathering: Vec::new(), outputs: Vec::new(), ..*self }
    }
}
