//! `plan`'s table of layouts: what fits on some cards, and how fast it is predicted to be.

use laguna_compiler::Footprint;
use laguna_compiler::human_bytes;
use laguna_compiler::predict::{self, CARDS, CardModel, Prediction};
use laguna_device::Description;
use laguna_runtime::Candidate;
use serde_json::{Value, json};

/// Cards that need not be there.
#[derive(Clone)]
pub(super) struct PlannedCards {
    count: usize,
    card: CardModel,
}

impl std::str::FromStr for PlannedCards {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let (count, name) = text.split_once(['x', '×']).unwrap_or(("1", text));
        let count = count.trim().parse().ok().filter(|count| (1..=64).contains(count));
        let card = CARDS.into_iter().find(|card| card.name.eq_ignore_ascii_case(name.trim()));
        let names = CARDS.map(|card| card.name).join(", ");
        count
            .zip(card)
            .map(|(count, card)| Self { count, card })
            .ok_or(format!("expected COUNTxCARD, with 1 to 64 of: {names}"))
    }
}

impl PlannedCards {
    /// As the CUDA backend would describe them.
    pub(super) fn cards(&self) -> Vec<Description> {
        let card = laguna_cuda::kernels::Card {
            compute_capability: (8, 6),
            multiprocessors: 82,
            shared_bytes: 99 << 10,
            has_watchdog: false,
        };
        vec![card.describe(self.card.name.into(), self.card.memory_bytes); self.count]
    }
}

pub(super) struct Survey {
    pub cards: String,
    /// The card that speeds are predicted for, unless the cards are of no kind that is modelled.
    pub model: Option<CardModel>,
    pub candidates: Vec<Candidate>,
    pub chosen: Candidate,
}

fn fullest(candidate: &Candidate) -> Footprint {
    candidate
        .footprints
        .iter()
        .copied()
        .max_by_key(|footprint| footprint.total())
        .unwrap_or_default()
}

impl Survey {
    /// Adds its fields to `report`.
    pub(super) fn add_json(&self, report: &mut Value) {
        let predicted = |prediction: &Prediction| {
            json!({
                "context": prediction.context, "first_token_seconds": prediction.first_token_seconds,
                "tokens_per_second": prediction.tokens_per_second,
                "drafted_tokens_per_second": prediction.drafted_tokens_per_second,
            })
        };
        let card = |(used, kept): (&Footprint, &u64)| json!({ "weight_bytes": used.weights, "sliding_cache_bytes": used.cache, "kept_window_bytes": kept, "workspace_bytes": used.workspace });
        let layout = |candidate: &Candidate| {
            json!({
                "tensor": candidate.layout.tensor, "pipeline": candidate.layout.pipeline(),
                "stage_layers": candidate.layout.stage_layers, "fits": candidate.fits, "kv_tokens": candidate.kv_tokens,
                "cards": candidate.footprints.iter().zip(&candidate.kept_window_bytes).map(card).collect::<Value>(),
                "weight_bytes_read": candidate.weight_bytes_read, "exchanges": candidate.exchanges,
                "predicted": self.model.map(|_| candidate.predictions.iter().map(predicted).collect::<Value>()),
            })
        };
        report["rig"] = self.cards.as_str().into();
        (report["fits"], report["kv_tokens"]) =
            (self.chosen.fits.into(), self.chosen.kv_tokens.into());
        report["layout"] = layout(&self.chosen);
        report["layouts"] = self.candidates.iter().map(layout).collect();
        report["prediction_constants"] = json!(self.model.map(|card| json!({
            "card": card.name, "bytes_per_second": card.bytes_per_second, "flops_per_second": card.flops_per_second,
            "bandwidth_share": predict::BANDWIDTH_SHARE, "compute_share": predict::COMPUTE_SHARE,
            "launch_seconds": predict::LAUNCH_SECONDS, "host_seconds": predict::HOST_SECONDS,
            "exchange_seconds": card.link.seconds, "link_bytes_per_second": card.link.bytes_per_second,
            "acceptance": predict::ACCEPTANCE,
        })));
    }

    pub(super) fn as_text(&self) -> String {
        let mut text = format!(
            "\nLayouts on {}, as tensor x pipeline; * is the one that would run.\n",
            self.cards
        );
        text += "  layout  fullest card  cache tokens  step reads  exchanges";
        for prediction in self.chosen.predictions.iter().filter(|_| self.model.is_some()) {
            text += &format!(" | {:^28}", format!("PREDICTED at {}", prediction.context));
        }
        // Where something fits, the layouts that do not are only noise.
        let shown = |candidate: &&Candidate| {
            candidate.fits || !self.chosen.fits || candidate.layout == self.chosen.layout
        };
        for candidate in self.candidates.iter().filter(shown) {
            let mark = if candidate.layout == self.chosen.layout { '*' } else { ' ' };
            let tokens = if candidate.fits {
                candidate.kv_tokens.to_string()
            } else {
                "does not fit".into()
            };
            let (name, used, read) = (
                candidate.name(),
                human_bytes(fullest(candidate).total()),
                human_bytes(candidate.weight_bytes_read),
            );
            text += &format!(
                "\n{mark} {name:6} {used:>13} {tokens:>13} {read:>11} {:10}",
                candidate.exchanges
            );
            for prediction in candidate.predictions.iter().filter(|_| self.model.is_some()) {
                let drafted = prediction
                    .drafted_tokens_per_second
                    .map_or("-".into(), |rate| format!("{rate:.0}"));
                text += &format!(
                    " | {:7.2} s {:5.0} / {drafted:>4} tok/s",
                    prediction.first_token_seconds, prediction.tokens_per_second
                );
            }
        }
        text += "\nThe fullest card is counted without the full-attention cache and waiting conversations' windows, which take the rest.\n";
        if let Some(card) = self.model {
            text += &format!(
                "Predictions, not measurements: time to the first token, then tok/s without / with drafting, for one request.\n\
                 They assume a {} at {:.0}% of {:.0} GB/s and {:.0}% of {:.0} TFLOP/s; {:.0} us a launch and {:.0} us a step on the host;\n\
                 {} at {:.0} us an exchange and {:.0} GB/s; and {:.0}% of drafts accepted in turn.\n",
                card.name,
                100.0 * predict::BANDWIDTH_SHARE,
                card.bytes_per_second / 1e9,
                100.0 * predict::COMPUTE_SHARE,
                card.flops_per_second / 1e12,
                1e6 * predict::LAUNCH_SECONDS,
                1e6 * predict::HOST_SECONDS,
                card.link.name,
                1e6 * card.link.seconds,
                card.link.bytes_per_second / 1e9,
                100.0 * predict::ACCEPTANCE,
            );
        }
        text
    }
}
