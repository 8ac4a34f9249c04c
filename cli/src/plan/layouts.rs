//! `plan`'s table of layouts: what fits on some cards, and how fast it is predicted to be.

use laguna_compiler::predict::{Assumptions, Prediction, Turn};
use laguna_compiler::{Footprint, human_bytes};
use laguna_runtime::{Candidate, Survey, TierSizes};
use serde_json::{Value, json};

use super::constants;

/// A short and a long context of a coding agent.
const CONTEXTS: [u32; 2] = [4096, 150_000];

/// Other assumptions than the usual ones.
struct Case {
    key: &'static str,
    title: &'static str,
    change: fn(Assumptions) -> Assumptions,
    /// Whether it can make a difference to a layout.
    concerns: fn(&Candidate) -> bool,
}

const CASES: [Case; 4] = [
    Case {
        key: "cpu_computes_misses",
        title: "With --cpu-computes-misses",
        change: Assumptions::with_cpu_computing,
        concerns: |it| it.hosted().is_some() && !it.offload.cpu_computes && it.layout.cards() == 1,
    },
    Case {
        key: "poor_host",
        title: "On a poor host",
        change: Assumptions::on_a_poor_host,
        concerns: |candidate| candidate.exchanges > 0,
    },
    Case {
        key: "peer_access",
        title: "With peer access",
        change: Assumptions::with_peer_access,
        concerns: |candidate| candidate.exchanges > 0,
    },
    Case {
        key: "low_acceptance",
        title: "On text that is harder to draft",
        change: Assumptions::with_low_acceptance,
        concerns: |candidate| candidate.workload.has_drafts(),
    },
];

pub(super) struct Layouts {
    pub cards: String,
    pub survey: Survey,
    /// Unless the cards are of no kind that is modelled.
    pub assumed: Option<Assumptions>,
    pub turn: Turn,
    pub usable_host_bytes: u64,
    /// Beside the chosen layout.
    pub tiers: TierSizes,
    /// If that matters.
    pub lack_of_ram: Option<String>,
    /// If the chosen layout does not fit, one that does.
    pub command: Option<String>,
}

impl Layouts {
    fn predict(&self, assumed: &Assumptions, candidate: &Candidate) -> [Prediction; 2] {
        CONTEXTS.map(|context| {
            assumed.predict(&candidate.workload, context.min(self.survey.longest_context))
        })
    }

    /// The bytes and the tokens of the host tier, and of the disk tier.
    fn tier_rooms(&self) -> [(u64, u64); 2] {
        let tokens = |bytes| TierSizes::tokens_in(bytes, self.survey.chosen().page_bytes);
        [self.tiers.host_bytes, self.tiers.disk_bytes].map(|bytes| (bytes, tokens(bytes)))
    }

    /// Adds its fields to `report`.
    pub(super) fn add_json(&self, report: &mut Value) {
        let chosen = self.survey.chosen();
        let layouts = self.survey.candidates.iter().map(|it| (it, self.layout_json(it)));
        let mut all = Vec::new();
        report["rig"] = self.cards.as_str().into();
        (report["fits"], report["kv_tokens"]) = (chosen.fits.into(), chosen.kv_tokens.into());
        let [host, disk] =
            self.tier_rooms().map(|(bytes, tokens)| json!({ "bytes": bytes, "tokens": tokens }));
        report["cache_tiers"] =
            json!({ "device": { "tokens": chosen.kv_tokens }, "host": host, "disk": disk });
        for (candidate, layout) in layouts {
            if candidate.layout == chosen.layout {
                report["layout"] = layout.clone();
            }
            all.push(layout);
        }
        (report["layouts"], report["command"]) = (all.into(), json!(self.command));
        let (values, sources) = self.assumed.as_ref().map(constants::as_json).unwrap_or_default();
        (report["prediction_constants"], report["prediction_sources"]) = (values, sources);
        for Case { key, change, .. } in CASES {
            let values = self.assumed.map(|assumed| constants::as_json(&change(assumed)).0);
            report[format!("prediction_constants_{key}")] = json!(values);
        }
    }

    fn layout_json(&self, candidate: &Candidate) -> Value {
        let entry = |prediction: Prediction| {
            json!({
                "context": prediction.context, "first_token_seconds": prediction.first_token_seconds,
                "tokens_per_second": prediction.tokens_per_second,
                "drafted_tokens_per_second": prediction.drafting.map(|it| it.tokens_per_second),
            })
        };
        let card = |(used, kept): (&Footprint, &u64)| json!({ "weight_bytes": used.weights, "sliding_cache_bytes": used.cache, "kept_window_bytes": kept, "workspace_bytes": used.workspace, "slot_bytes": used.slots, "host_bytes": used.host });
        let turn = |assumed| {
            let Turn { cached_tokens, prompt_tokens, reply_tokens } = self.turn;
            let seconds = self.turn.seconds(&assumed, &candidate.workload);
            json!({
                "cached_tokens": cached_tokens, "prompt_tokens": prompt_tokens, "reply_tokens": reply_tokens,
                "first_token_seconds": seconds.first_token, "seconds": seconds.whole,
            })
        };
        let assumed = self.assumed.filter(|_| candidate.fits);
        let resident = candidate.hosted().map_or(1.0, |(_, share)| share);
        let usual = assumed.map(|assumed| self.predict(&assumed, candidate));
        let drafts = |prediction: Prediction| prediction.drafting.map(|it| it.drafts);
        let mut layout = json!({
            "tensor": candidate.layout.tensor, "pipeline": candidate.layout.pipeline(),
            "stage_layers": candidate.layout.stage_layers, "fits": candidate.fits, "kv_tokens": candidate.kv_tokens,
            "cards": candidate.footprints.iter().zip(&candidate.kept_window_bytes).map(card).collect::<Value>(),
            "weight_bytes_read": candidate.weight_bytes_read, "exchanges": candidate.exchanges,
            "predicted": usual.map(|usual| usual.map(entry)),
            "predicted_drafts": usual.map(|usual| usual.map(drafts)),
            "predicted_turn": assumed.map(turn),
            "max_num_seqs": candidate.sequences, "resident_share": resident,
            "predicted_hit_rate": assumed.map(|assumed| assumed.hit_rate(resident)),
        });
        for Case { key, change, .. } in CASES {
            let case = assumed.map(|assumed| self.predict(&change(assumed), candidate));
            layout[format!("predicted_{key}")] = json!(case.map(|case| case.map(entry)));
        }
        layout
    }

    pub(super) fn as_text(&self) -> String {
        let chosen = self.survey.chosen();
        let mut text = format!(
            "\nLayouts on {}, as tensor x pipeline; * is the one that would run.\n",
            self.cards
        );
        text += "  layout  fullest card  cache tokens  step reads  exchanges";
        let assumed = self.assumed.filter(|_| self.survey.candidates.iter().any(|it| it.fits));
        if assumed.is_some() {
            for context in CONTEXTS.map(|context| context.min(self.survey.longest_context)) {
                text += &format!(" | {:^28}", format!("PREDICTED at {context}"));
            }
            text += " |   a turn";
        }
        // Where something fits, the layouts that do not are only noise.
        let shown = |it: &&Candidate| it.fits || !chosen.fits || it.layout == chosen.layout;
        for candidate in self.survey.candidates.iter().filter(shown) {
            let mark = if candidate.layout == chosen.layout { '*' } else { ' ' };
            let tokens = match candidate.fits {
                true => candidate.kv_tokens.to_string(),
                false => "does not fit".into(),
            };
            let [used, read] = [candidate.fullest(), candidate.weight_bytes_read].map(human_bytes);
            let (name, exchanges) = (candidate.name(), candidate.exchanges);
            text += &format!("\n{mark} {name:6} {used:>13} {tokens:>13} {read:>11} {exchanges:10}");
            text.extend(assumed.filter(|_| candidate.fits).map(|it| self.speeds(&it, candidate)));
        }
        text += "\nThe fullest card is counted without the full-attention cache and waiting conversations' windows, which take the rest.\n";
        text += &self.placement(chosen);
        text.extend(assumed.map(|assumed| self.assumptions(&assumed, chosen)));
        match (&self.command, chosen.fits) {
            (_, true) => text,
            (Some(command), _) => text + &format!("\nIt does not fit. This does:\n{command}\n"),
            (None, _) => {
                text + "\nIt does not fit, and no smaller file or setting would: it needs more memory, or more cards.\n"
            }
        }
    }

    fn placement(&self, chosen: &Candidate) -> String {
        let mut text = match chosen.hosted() {
            _ if !chosen.fits => String::new(),
            None => format!(
                "All weights are on the device, and {} requests run at once.\n",
                chosen.sequences
            ),
            Some((bytes, share)) => {
                let hits = self.assumed.map(|it| {
                    format!(", for a predicted {:.0}% of hits", 100.0 * it.hit_rate(share))
                });
                format!(
                    "{} of experts live in host memory, of {} that can be used there (see --host-memory).\n\
                     The device keeps {:.0}% of them{}, and {} requests run at once.\n",
                    human_bytes(bytes),
                    human_bytes(self.usable_host_bytes),
                    100.0 * share,
                    hits.unwrap_or_default(),
                    chosen.sequences,
                )
            }
        };
        if chosen.fits {
            let [host, disk] = self.tier_rooms().map(|(bytes, tokens)| match bytes {
                0 => "none".to_owned(),
                _ => format!("{tokens} in {}", human_bytes(bytes)),
            });
            text += &format!(
                "Tokens that each tier of the cache has room for: the device {}; host memory {host} (--cache-ram); \
                 disk {disk} (--cache-dir).\n",
                chosen.kv_tokens
            );
        }
        text.extend(
            self.lack_of_ram.iter().map(|clause| format!("More RAM would help: {clause}.\n")),
        );
        text
    }

    fn assumptions(&self, assumed: &Assumptions, chosen: &Candidate) -> String {
        let mut text = format!(
            "\nPredictions, not measurements: time to the first token, then tok/s without / with the best number of drafts,\n\
             for one request. Layouts are chosen by {}, without drafts.\n{}",
            self.turn,
            constants::as_text(assumed, chosen.hosted().is_some()),
        );
        for Case { title, change, .. } in
            CASES.iter().filter(|case| chosen.fits && (case.concerns)(chosen))
        {
            let case = change(*assumed);
            if case != *assumed {
                let (title, speeds) =
                    (format!("{title}, {}", chosen.name()), self.speeds(&case, chosen));
                text += &format!("\n{title:59}{speeds}\n{}", constants::changes(assumed, &case));
            }
        }
        text
    }

    /// The last columns of a row.
    fn speeds(&self, assumed: &Assumptions, candidate: &Candidate) -> String {
        let column = |Prediction { first_token_seconds, tokens_per_second, drafting, .. }| {
            let drafted = drafting.map_or("-".into(), |it| format!("{:.0}", it.tokens_per_second));
            format!(" | {first_token_seconds:7.2} s {tokens_per_second:5.0} / {drafted:>4} tok/s")
        };
        let turn = self.turn.seconds(assumed, &candidate.workload).whole;
        format!("{} | {turn:6.2} s", self.predict(assumed, candidate).map(column).concat())
    }
}
