//! A plan as text, one launch to a line.

use std::fmt::{self, Display, Formatter};

use super::{
    Access, Binary, BufferId, Expr, Family, Kernel, Nominate, Output, Plan, Pool, StepShape,
    Weights,
};
use crate::tensors::Role;

impl Display for BufferId {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Step => write!(f, "step"),
            Self::PageTable(Pool::Full) => write!(f, "full_pages"),
            Self::PageTable(Pool::Sliding) => write!(f, "sliding_pages"),
            Self::Vector(id) => write!(f, "v{}", id.0),
            Self::Weights(index) => write!(f, "w{index}"),
            Self::Cache(index) => write!(f, "kv{index}"),
            Self::Host(index) => write!(f, "host{index}"),
            Self::Slots(index) => write!(f, "slots{index}"),
            Self::Ledger => f.write_str("ledger"),
            Self::Places(_) => f.write_str("places"),
            Self::Grids => f.write_str("grids"),
            Self::Scratch(index) => write!(f, "s{index}"),
            Self::Twin(index) => write!(f, "twin{index}"),
        }
    }
}

impl Display for Output {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Tokens => write!(f, "tokens"),
            Self::Scores => write!(f, "scores"),
            Self::GatheredTokens => write!(f, "gathered_tokens"),
            Self::GatheredScores => write!(f, "gathered_scores"),
            Self::Logits => write!(f, "logits"),
            Self::Hidden(layers) => write!(f, "hidden.{layers}"),
            Self::Routing { layer, .. } => write!(f, "routing.{layer}"),
        }
    }
}

impl Display for Expr {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Result(index) => write!(f, "r{index}"),
            Self::Load { view, .. } => write!(f, "{}", view.buffer),
            Self::Constant(constant) => write!(f, "{constant}"),
            Self::Unary(op, x) => write!(f, "{}({x})", op.name()),
            Self::Binary(Binary::Add, a, b) => write!(f, "({a} + {b})"),
            Self::Binary(Binary::Mul, a, b) => write!(f, "{a} * {b}"),
        }
    }
}

impl Display for Weights {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        for (index, part) in self.parts.iter().enumerate() {
            write!(f, "{}{}[", if index == 0 { "" } else { " + " }, part.format)?;
            if part.experts != (0..1) {
                write!(f, "{:?}, ", part.experts)?;
            }
            write!(f, "{:?}, {}]", part.rows, self.columns)?;
        }
        Ok(())
    }
}

impl Kernel {
    pub fn name(&self) -> &'static str {
        match self {
            Self::Embed(_) => "embed",
            Self::Matmul(matmul) if matmul.experts.is_some() => "experts",
            Self::Matmul(_) => "matmul",
            Self::Map(_) => "map",
            Self::Spans(_) => "spans",
            Self::Attention(_) => "attention",
            Self::Route(_) => "route",
            Self::Group(_) => "group",
            Self::Admit(_) => "admit",
            Self::SliceMax(_) => "slice_max",
            Self::Sample(_) => "sample",
            Self::Score(_) => "score",
            Self::Nominate(_) => "nominate",
            Self::Elect(_) => "elect",
            Self::Exchange(_) => "exchange",
            Self::Sum(_) => "sum",
        }
    }

    /// What sets this launch apart from others of its kernel.
    pub fn detail(&self) -> String {
        match self {
            Self::Embed(embed) => embed.weights.to_string(),
            Self::Matmul(matmul) => {
                let combined =
                    matmul.combine.as_ref().map(|last| format!(" => {}", last.epilogue.expr));
                format!(
                    "{} => {}{}",
                    matmul.weights,
                    matmul.epilogue.expr,
                    combined.unwrap_or_default()
                )
            }
            Self::Map(map) => format!("{} wide => {}", map.epilogue.out.width, map.epilogue.expr),
            Self::Spans(spans) => {
                let shapes = spans
                    .jobs
                    .iter()
                    .map(|job| format!("{}x{}", job.input.width / job.span, job.span));
                shapes.collect::<Vec<_>>().join(" + ")
            }
            Self::Attention(attention) => format!(
                "{} heads {:?}x{}, {}, {} splits",
                attention.cache.element.name(),
                attention.cache.heads,
                attention.group,
                match attention.window {
                    Some(window) => format!("window {window}"),
                    None => format!("keys {:?}", attention.keys),
                },
                attention.splits,
            ),
            Self::Route(route) => format!("top {} of {}", route.top_k, route.scores.width),
            Self::Group(group) => format!("{} tiles of {}", group.out.tiles, group.out.tile_rows),
            Self::Admit(admit) => {
                format!("wave {} into {} slots", admit.wave, admit.layer.bank.slots)
            }
            Self::SliceMax(slices) => format!("{} slices", slices.maxima.width),
            Self::Sample(sample) => format!("{} ids", sample.slices.logits.width),
            Self::Score(score) => format!("{} ids, on request", score.logits.width),
            Self::Nominate(Nominate { slices, .. }) => {
                format!("{} ids from {}", slices.logits.width, slices.first_token)
            }
            Self::Elect(elect) => format!("among {} cards", elect.cards),
            Self::Exchange(exchange) => {
                let from: Vec<usize> = exchange.sources.iter().map(|piece| piece.card).collect();
                let to: Vec<usize> = exchange.destinations.iter().map(|&(card, _)| card).collect();
                format!("copy {} words from cards {from:?} to {to:?}", exchange.sources[0].words)
            }
            Self::Sum(sum) => {
                let cards: Vec<usize> = sum.terms.iter().map(|term| term.card).collect();
                let wire = if sum.rounded { "int16" } else { "f32" };
                format!(
                    "{} wide, {wire}, cards {cards:?} => {}",
                    sum.width, sum.terms[0].epilogue.expr
                )
            }
        }
    }
}

impl Display for StepShape {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        let role = if self.role == Role::Target { "target" } else { "draft" };
        let family = if self.family == Family::Decode { "decode" } else { "prefill" };
        write!(f, "{role} {family}, rows: {}, outputs: {}", self.rows, self.outputs)
    }
}

impl Display for Plan {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        writeln!(f, "plan {}", self.shape)?;
        let has_cards = self.launches.iter().any(|launch| launch.card > 0);
        for (index, launch) in self.launches.iter().chain(&self.gathering).enumerate() {
            if index == self.launches.len() {
                writeln!(f, "and only if a row needs all the logits")?;
            }
            let card = if has_cards { format!(" @{}", launch.card) } else { String::new() };
            let bindings = launch.kernel.bindings();
            let list = |wanted| {
                let buffers = bindings[1..].iter().filter(|(_, access)| *access == wanted);
                buffers.map(|(buffer, _)| buffer.to_string()).collect::<Vec<_>>().join(" ")
            };
            writeln!(
                f,
                "{index:4}{card} {:<9} {:<20} {} | {} | {} -> {}",
                launch.kernel.name(),
                launch.scope,
                launch.ops.join(" "),
                launch.kernel.detail(),
                list(Access::Read),
                list(Access::Write),
            )?;
        }
        Ok(())
    }
}
