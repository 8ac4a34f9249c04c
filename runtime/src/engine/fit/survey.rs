//! The layouts that some cards allow, and the choice among them.
//!
//! Layouts round differently, and drafting must change no token. So the choice is made for the target
//! alone, even if there is a drafter.

use std::cmp::Reverse;

use laguna_compiler::predict::{Assumptions, CardModel, Turn};
use laguna_compiler::step::PAGE;
use laguna_compiler::{Layout, Model};
use laguna_device::Description;
use rayon::prelude::*;

use super::candidate::{Candidate, Speeds};
use super::{Fitting, Settings};
use crate::{Blueprint, LoadError};

/// A layout that was asked for gets a warning if a turn's first token, or all of it, is predicted
/// to take this much longer than in the best.
const MUCH_WORSE: f64 = 1.5;

const DRAFTER_ADVICE: &str = "the automatic layout takes no account of the drafter, so that adding one changes no token: \
     name a layout with --tensor-parallel-size and --pipeline-parallel-size, or leave out --draft";

pub struct Survey {
    pub candidates: Vec<Candidate>,
    chosen: usize,
    /// What the context would be, with memory to spare.
    pub longest_context: u32,
}

impl Survey {
    /// The one that was asked for, or else the best. It may not fit.
    pub fn chosen(&self) -> &Candidate {
        &self.candidates[self.chosen]
    }
}

impl Fitting<'_> {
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
    pub fn survey(&self) -> Result<Survey, LoadError> {
        if self.counts_drafter() {
            return Ok(self.climb(|rung| rung.compare(Speeds::AlsoDrafting), Survey::chosen)?.1);
        }
        let alone = self.compare_without_drafter()?;
        let Candidate { layout, fits, .. } = alone.chosen();
        let with_drafter = |rung: &Self| {
            let plan =
                |alone: &Candidate| rung.candidate(alone.layout.clone(), Speeds::AlsoDrafting);
            let planned: Vec<_> = alone.candidates.par_iter().map(plan).collect();
            if let Err(error) = &planned[alone.chosen] {
                return Err(self.with_drafter_advice(error, layout, *fits));
            }
            let chosen = planned[..alone.chosen].iter().flatten().count();
            let candidates = planned.into_iter().flatten().collect();
            Ok(Survey { candidates, chosen, longest_context: rung.wanted.max_model_len })
        };
        let (_, survey) = self.climb(with_drafter, Survey::chosen)?;
        if *fits && !survey.chosen().fits {
            tracing::warn!(
                "{}",
                self.with_drafter_advice("the drafter does not fit", layout, true)
            );
        }
        Ok(survey)
    }

    /// The rung and the layout, with no more planning than the choice needs; and whether the target
    /// alone fits.
    pub(super) fn choose(&self) -> Result<(Self, Layout, bool), LoadError> {
        if self.counts_drafter() {
            let (rung, survey) = self.climb(|rung| rung.compare(Speeds::Plain), Survey::chosen)?;
            return Ok((rung, survey.chosen().layout.clone(), survey.chosen().fits));
        }
        let alone = self.compare_without_drafter()?;
        let Candidate { layout, fits, .. } = alone.chosen();
        let climbed = self.climb(|rung| rung.plan(layout.clone(), Speeds::Plain), |it| it);
        let (rung, _) = climbed.map_err(|error| self.with_drafter_advice(error, layout, *fits))?;
        Ok((rung, layout.clone(), *fits))
    }

    /// For a problem with the layout that was `chosen`.
    pub(super) fn with_drafter_advice(
        &self,
        problem: impl ToString,
        chosen: &Layout,
        fits_alone: bool,
    ) -> LoadError {
        let problem = problem.to_string();
        if self.blueprint.drafter.is_none() || self.named_size().is_some() || !fits_alone {
            return LoadError(problem);
        }
        LoadError(format!("in the layout {chosen}, {problem}; {DRAFTER_ADVICE}"))
    }

    /// Of a named layout, only the dealing of layers is left to choose. Among cards of one kind that
    /// changes no bit, so there it may make room for the drafter.
    fn counts_drafter(&self) -> bool {
        self.blueprint.drafter.is_none()
            || self.cards.len() == 1
            || (self.named_size().is_some() && !self.cards_differ(self.cards.len()))
    }

    fn compare_without_drafter(&self) -> Result<Survey, LoadError> {
        let config = self.blueprint.config.clone();
        let model = Model::new(&config, None).map_err(|error| LoadError(error.to_string()))?;
        // The target's matrices come first.
        let formats = &self.formats[..model.tensors().matrices.len()];
        let blueprint = Blueprint { config, drafter: None, model };
        let settings = Settings { num_speculative_tokens: None, ..self.asked.clone() };
        let alone = Fitting::new(&blueprint, formats, self.cards, &settings)?;
        Ok(alone.climb(|rung| rung.compare(Speeds::Plain), Survey::chosen)?.1)
    }

    fn compare(&self, speeds: Speeds) -> Result<Survey, LoadError> {
        let candidates = self.candidates(speeds)?;
        let longest_context = self.wanted.max_model_len;
        Ok(Survey { chosen: self.pick(&candidates), candidates, longest_context })
    }

    /// At least one of them is allowed.
    fn candidates(&self, speeds: Speeds) -> Result<Vec<Candidate>, LoadError> {
        self.check_sizes()?;
        let (cards, layers) = (self.cards.len(), self.blueprint.config.layers.len());
        let sizes = (1..=cards).flat_map(|tensor| {
            (1..=layers.min(cards / tensor)).map(move |pipeline| (tensor, pipeline))
        });
        let (rivals, others): (Vec<_>, Vec<_>) = sizes.partition(|(tensor, pipeline)| {
            self.named_size().is_none_or(|named| named.0 * named.1 == tensor * pipeline)
        });
        let plan = |sizes: Vec<_>| {
            sizes.into_par_iter().map(|size| (size, self.candidate(self.layout(size), speeds)))
        };
        let mut planned: Vec<_> = plan(rivals).collect();
        let mut found = planned.iter().filter_map(|(_, planned)| planned.as_ref().ok());
        if !found.any(|candidate| candidate.fits && self.allows(&candidate.layout)) {
            planned.par_extend(plan(others));
            planned.sort_by_key(|&(size, _)| size);
        }

        let size = self.named_size().unwrap_or((1, 1));
        let problem = match planned.iter().find(|(planned, _)| *planned == size) {
            Some((_, Err(error))) => error.to_string(),
            _ => format!("the model's {layers} layers cannot make {} stages", size.1),
        };
        let candidates: Vec<_> = planned.into_iter().filter_map(|(_, it)| it.ok()).collect();
        if candidates.iter().any(|candidate| self.allows(&candidate.layout)) {
            return Ok(candidates);
        }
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

    /// The card that predictions go by: the slowest that is listed, or else the first.
    pub fn slowest_card(&self) -> &Description {
        let rates = self
            .cards
            .iter()
            .filter_map(|it| Some((it, CardModel::find(&it.name)?.bytes_per_second)));
        let slowest = rates.min_by(|a, b| a.1.total_cmp(&b.1));
        slowest.map_or(&self.cards[0], |(card, _)| card)
    }

    /// The best is the fastest of those whose cache is nearly the largest that is of use.
    fn pick(&self, candidates: &[Candidate]) -> usize {
        let useful = u64::from(self.wanted.pages[0].max(1)) * u64::from(PAGE);
        let cache = |index: usize| candidates[index].kv_tokens.min(useful);
        // No timing goes into this, or the choice could change from one start to the next.
        let (turn, card) = (Turn::within(self.wanted.max_model_len), self.slowest_card());
        let assumed = Assumptions::new(&card.name, &card.capabilities);
        let seconds = |index: usize| turn.seconds(&assumed, &candidates[index].workload);
        let is_allowed = |&index: &usize| self.allows(&candidates[index].layout);

        let all = 0..candidates.len();
        let largest = all.clone().map(cache).max().unwrap_or(0);
        let roomy = all.clone().filter(|&it| candidates[it].fits && cache(it) >= largest / 5 * 4);
        let timed = roomy.map(|index| (index, seconds(index).whole));
        let best = timed.min_by(|a, b| a.1.total_cmp(&b.1)).map(|(index, _)| index);
        let nearest = (all.filter(is_allowed))
            .max_by_key(|&index| (cache(index), Reverse(candidates[index].fullest())));
        let chosen = best.filter(is_allowed).or(nearest).expect("one candidate is allowed");

        if let Some(best) = best.filter(|&best| best != chosen) {
            let [own, least] = [chosen, best].map(seconds);
            if own.first_token > MUCH_WORSE * least.first_token
                || own.whole > MUCH_WORSE * least.whole
            {
                let [chosen, best] = [(chosen, own), (best, least)].map(|(index, seconds)| {
                    let (name, first_token, whole) = (candidates[index].name(), seconds.first_token, seconds.whole);
                    format!("{name} is predicted to take {first_token:.2} s to the first token and {whole:.2} s in all")
                });
                tracing::warn!("for {turn}, the layout {chosen}; {best} (tensor x pipeline)");
            }
        }
        chosen
    }
}
