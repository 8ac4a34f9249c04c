//! The layouts that some cards allow, and the choice among them.

use laguna_compiler::plan::Family;
use laguna_compiler::predict::{CARDS, CardModel, Prediction, Workload};
use laguna_compiler::step::{DECODE_ROWS, PAGE};
use laguna_compiler::tensors::Role;
use laguna_compiler::{CompileError, Footprint, Layout, Options, compile_shapes, deal_layers};
use rayon::prelude::*;

use super::{Fitting, with_cache};
use crate::LoadError;

/// A short and a long context of a coding agent.
const CONTEXTS: [u32; 2] = [4096, 150_000];
/// Layouts are ranked by their time for a prompt of the first context and a reply of this length.
const REPLY_TOKENS: f64 = 512.0;
/// A layout that was asked for gets a warning if its prompt, or the whole request, is predicted to
/// take this much longer than the best's.
const MUCH_WORSE: f64 = 1.5;

/// One layout, planned but not loaded.
#[derive(Clone, Debug)]
pub struct Candidate {
    pub layout: Layout,
    /// For each card, with only the sliding pages that running sequences need. The rest of the
    /// cache takes what is left.
    pub footprints: Vec<Footprint>,
    /// For each card, the sliding pages beyond those, for conversations that wait.
    pub kept_window_bytes: Vec<u64>,
    /// Tokens that the full-attention pool has room for.
    pub kv_tokens: u64,
    /// It holds the context that was asked for, or else a useful one.
    pub fits: bool,
    /// Of a one-row step, on all cards together.
    pub weight_bytes_read: u64,
    pub exchanges: usize,
    /// For each of [`CONTEXTS`], cut to the model's.
    pub predictions: [Prediction; 2],
}

impl Candidate {
    fn reference_seconds(&self) -> f64 {
        let short = self.predictions[0];
        short.first_token_seconds
            + REPLY_TOKENS / short.drafted_tokens_per_second.unwrap_or(short.tokens_per_second)
    }

    fn is_much_worse_than(&self, other: &Self) -> bool {
        let first_token = |candidate: &Self| candidate.predictions[0].first_token_seconds;
        first_token(self) > MUCH_WORSE * first_token(other)
            || self.reference_seconds() > MUCH_WORSE * other.reference_seconds()
    }

    /// Tensor by pipeline, as in `4x2`.
    pub fn name(&self) -> String {
        format!("{}x{}", self.layout.tensor, self.layout.pipeline())
    }
}

impl Fitting<'_> {
    /// The card that predictions are made for.
    fn card_model(&self) -> CardModel {
        CardModel::find(&self.cards[0].name).unwrap_or(CARDS[0])
    }

    pub(super) fn check_sizes(&self) -> Result<(), LoadError> {
        let (tensor, pipeline) = self.named_size().unwrap_or((1, 1));
        if (1..=self.cards.len()).contains(&tensor.saturating_mul(pipeline)) {
            return Ok(());
        }
        Err(LoadError(format!(
            "--tensor-parallel-size {tensor} by --pipeline-parallel-size {pipeline} must make 1 to {} cards, which is \
             how many there are; an id of --device-ids may repeat, as in 0,0",
            self.cards.len(),
        )))
    }

    /// Each layout that the model can be cut into, on the first so many cards. If one was asked for
    /// and fits, only those on as many cards, which it is compared with.
    pub fn survey(&self) -> Result<Vec<Candidate>, LoadError> {
        self.check_sizes()?;
        let (cards, layers) = (self.cards.len(), self.blueprint.config.layers.len());
        let sizes = (1..=cards).flat_map(|tensor| {
            (1..=layers.min(cards / tensor)).map(move |pipeline| (tensor, pipeline))
        });
        let (rivals, others): (Vec<_>, Vec<_>) = sizes.partition(|(tensor, pipeline)| {
            self.named_size().is_none_or(|named| named.0 * named.1 == tensor * pipeline)
        });
        let plan = |sizes: Vec<_>| sizes.into_par_iter().map(|size| (size, self.candidate(size)));
        let mut planned: Vec<_> = plan(rivals).collect();
        let mut found = planned.iter().filter_map(|(_, planned)| planned.as_ref().ok());
        if !found.any(|candidate| candidate.fits && self.allows(&candidate.layout)) {
            planned.par_extend(plan(others));
            planned.sort_by_key(|&(size, _)| size);
        }

        let candidates: Vec<Candidate> =
            planned.iter().filter_map(|(_, planned)| planned.clone().ok()).collect();
        if candidates.iter().any(|candidate| self.allows(&candidate.layout)) {
            return Ok(candidates);
        }
        let size = self.named_size().unwrap_or((1, 1));
        let problem = match planned.iter().find(|(planned, _)| *planned == size) {
            Some((_, Err(error))) => error.to_string(),
            _ => format!("the model's {layers} layers cannot make {} stages", size.1),
        };
        let possible: Vec<String> = candidates.iter().map(Candidate::name).collect();
        let possible = if possible.is_empty() { "none".into() } else { possible.join(", ") };
        Err(LoadError(format!("{problem}; possible layouts, tensor x pipeline: {possible}")))
    }

    /// The tensor and pipeline sizes that were asked for. As in vLLM, one that is not given is 1 if
    /// the other is.
    fn named_size(&self) -> Option<(usize, usize)> {
        match (self.settings.tensor_parallel_size, self.settings.pipeline_parallel_size) {
            (None, None) => None,
            (tensor, pipeline) => Some((tensor.unwrap_or(1), pipeline.unwrap_or(1))),
        }
    }

    fn allows(&self, layout: &Layout) -> bool {
        self.named_size().is_none_or(|named| named == (layout.tensor as usize, layout.pipeline()))
    }

    /// The layout that was asked for, or else the best: of those whose cache is nearly the
    /// largest that is of use, the fastest. It may not fit.
    pub fn choose<'c>(&self, candidates: &'c [Candidate]) -> Result<&'c Candidate, LoadError> {
        let useful = u64::from(self.wanted.pages[0].max(1)) * u64::from(PAGE);
        let cache = |candidate: &Candidate| candidate.kv_tokens.min(useful);
        let fullest = |candidate: &Candidate| {
            candidate.footprints.iter().map(|footprint| footprint.total()).max()
        };
        let largest = candidates.iter().map(cache).max().unwrap_or(0);
        let roomy = candidates
            .iter()
            .filter(|candidate| candidate.fits && cache(candidate) >= largest / 5 * 4);
        let best = roomy.min_by(|a, b| a.reference_seconds().total_cmp(&b.reference_seconds()));

        let allowed = candidates.iter().filter(|candidate| self.allows(&candidate.layout));
        let nearest = allowed
            .max_by_key(|candidate| (cache(candidate), std::cmp::Reverse(fullest(candidate))));
        let chosen = best.filter(|best| self.allows(&best.layout)).or(nearest);
        let chosen = chosen.ok_or(LoadError("no layout was surveyed".into()))?;
        if let Some(best) = best.filter(|best| chosen.is_much_worse_than(best)) {
            let [chosen, best] = [chosen, best].map(|candidate| {
                let (first_token, all) = (candidate.predictions[0].first_token_seconds, candidate.reference_seconds());
                format!("{} is predicted to take {first_token:.2} s to the first token and {all:.2} s in all", candidate.name())
            });
            tracing::warn!(
                "for a prompt of up to {} tokens and a reply of {REPLY_TOKENS}, the layout {chosen}; \
                 {best} (tensor x pipeline)",
                CONTEXTS[0],
            );
        }
        Ok(chosen)
    }

    fn layout(&self, tensor: usize, pipeline: usize) -> Layout {
        let stage_bytes = |stage| {
            (0..tensor).map(|rank| self.usable(stage * tensor + rank)).min().unwrap_or(0)
                * tensor as u64
        };
        let capacities: Vec<u64> = (0..pipeline).map(stage_bytes).collect();
        Layout {
            tensor: tensor as u32,
            stage_layers: deal_layers(
                &self.blueprint.model,
                self.formats,
                &self.wanted,
                &capacities,
            ),
            cards_differ: self.cards[..tensor * pipeline]
                .windows(2)
                .any(|pair| pair[0].name != pair[1].name),
        }
    }

    fn candidate(&self, (tensor, pipeline): (usize, usize)) -> Result<Candidate, CompileError> {
        let layout = self.layout(tensor, pipeline);
        // The pool's size does not matter here, and a small one is sure to be bindable.
        let wanted = self.wanted_in(layout);
        let mut options = with_cache(&wanted, self.blueprint, wanted.max_model_len, 0);
        options = Options { pages: [options.pages[0].min(1), options.pages[1]], ..options };
        let (verify, decode) =
            (options.usual_drafts + 1, |role, rows| options.step_shape(role, Family::Decode, rows));
        let (mut busiest, mut chunk) =
            (options.decode_rows, options.prefill_rows.min(options.max_model_len));
        let mut program = loop {
            let family = if chunk > DECODE_ROWS { Family::Prefill } else { Family::Decode };
            let mut shapes = vec![
                decode(Role::Target, busiest),
                decode(Role::Target, 1),
                options.step_shape(Role::Target, family, chunk),
            ];
            if self.blueprint.drafter.is_some() {
                let drafting = [
                    decode(Role::Drafter, busiest),
                    decode(Role::Drafter, verify),
                    decode(Role::Target, verify),
                ];
                shapes.splice(0..0, drafting);
            }
            match compile_shapes(
                &self.blueprint.model,
                self.formats,
                &self.capabilities(&options.layout),
                &options,
                &shapes,
            ) {
                Err(CompileError::StepTooLarge(rows)) if rows > DECODE_ROWS => {
                    (busiest, chunk) = (busiest.min(rows / 2), chunk.min(rows / 2));
                }
                result => break result?,
            }
        };

        let room = self.room(&program, &options);
        let pages = self.full_pages(room.as_ref(), &options);
        let sliding = self.sliding_size(&options).wanted(pages);
        let kept_window_bytes = room.map_or(vec![0; program.buffers.len()], |room| {
            let kept = sliding.min(room.most_sliding_pages(pages)).saturating_sub(options.pages[1]);
            room.sliding_bytes(kept).collect()
        });
        let kv_tokens = u64::from(pages) * u64::from(PAGE);
        let plans = std::mem::take(&mut program.plans);
        let [drafting @ .., _, one_row, prefill] = &plans[..] else {
            unreachable!("there are three plans or six")
        };
        let speculation =
            if let [_, draft, verify] = drafting { Some((draft, verify)) } else { None };
        let workload = Workload { cards: options.layout.cards(), one_row, prefill, speculation };
        Ok(Candidate {
            footprints: program.buffers.iter().map(Footprint::of).collect(),
            kept_window_bytes,
            kv_tokens,
            fits: kv_tokens >= self.shortest_context.into(),
            weight_bytes_read: one_row.cost(&one_row.launches_at(1), 1).weight_bytes,
            exchanges: one_row
                .launches
                .iter()
                .filter(|launch| launch.kernel.crosses_cards())
                .count(),
            predictions: CONTEXTS.map(|context| {
                self.card_model().predict(workload, context.min(options.max_model_len))
            }),
            layout: options.layout.clone(),
        })
    }
}
