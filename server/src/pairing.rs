//! Advice on which drafter goes with a model. No config records that, so it follows from names.

use laguna_runtime::Update;

/// Poolside's releases that have a drafter of their own. The rest take the plain one.
const OWN_DRAFTERS: [&str; 3] = ["FP8", "NVFP4", "INT4"];

/// So many rounds that even noisy text shows whether the drafter helps.
const TRIAL_ROUNDS: usize = 500;
/// A drafter for another release is right by chance alone: far less than once in this many rounds.
const ROUNDS_PER_CHANCE_HIT: usize = 20;

/// What to tell somebody who serves the Laguna model `name` without a drafter.
pub(crate) fn hint(name: &str) -> String {
    let drafter = drafter_of(name).unwrap_or_else(|| {
        "and the DFlash drafter of this model's release, such as poolside/Laguna-S-2.1-DFlash-INT4 \
         for poolside/Laguna-S-2.1-INT4"
            .to_owned()
    });
    format!("decoding without a drafter; for the same tokens in fewer steps, add --draft {drafter}")
}

fn drafter_of(name: &str) -> Option<String> {
    let name = name.to_ascii_uppercase();
    let (size, rest) = ["XS", "S"]
        .into_iter()
        .find_map(|size| Some((size, name.rsplit_once(&format!("LAGUNA-{size}-2.1"))?.1)))?;
    let release = OWN_DRAFTERS.iter().find(|release| rest.starts_with(&format!("-{release}")));
    let suffix = release.map(|release| format!("-{release}")).unwrap_or_default();
    Some(format!("poolside/Laguna-{size}-2.1-DFlash{suffix}"))
}

/// Judges a drafter by its first rounds.
#[derive(Default)]
pub(crate) struct Trial {
    rounds: usize,
    accepted: usize,
}

impl Trial {
    pub(crate) fn record(&mut self, update: &Update) {
        if update.drafted > 0 && self.has_just_failed(update.accepted) {
            tracing::warn!(
                "only {} drafts were accepted in {TRIAL_ROUNDS} rounds, so drafting slows this \
                 model down; is --draft the drafter that was made for this release?",
                self.accepted
            );
        }
    }

    fn has_just_failed(&mut self, accepted: usize) -> bool {
        self.rounds += 1;
        self.accepted += accepted;
        self.rounds == TRIAL_ROUNDS && self.accepted * ROUNDS_PER_CHANCE_HIT < self.rounds
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_hint_names_the_drafter_of_the_release() {
        for (model, ending) in [
            ("poolside/Laguna-XS-2.1-INT4", "--draft poolside/Laguna-XS-2.1-DFlash-INT4"),
            ("/models/laguna-s-2.1-nvfp4/", "--draft poolside/Laguna-S-2.1-DFlash-NVFP4"),
            ("someone/Laguna-S-2.1-W8A16", "--draft poolside/Laguna-S-2.1-DFlash"),
            (".", "for poolside/Laguna-S-2.1-INT4"),
        ] {
            assert!(hint(model).ends_with(ending), "{}", hint(model));
        }
    }

    #[test]
    fn only_a_useless_drafter_is_reported_and_only_once() {
        let reports = |rounds_per_hit: usize| {
            let mut trial = Trial::default();
            let rounds =
                (0..3 * TRIAL_ROUNDS).map(|round| usize::from(round % rounds_per_hit == 0));
            rounds.filter(|&accepted| trial.has_just_failed(accepted)).count()
        };
        assert_eq!([reports(100), reports(2)], [1, 0]);
    }
}
