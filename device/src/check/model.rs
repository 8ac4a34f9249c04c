//! The check of the kernels that a model will run, which turns off the fast paths that fail it.

use std::collections::BTreeMap;

use laguna_compiler::plan::{Kernel, Plan};
use web_time::Instant;

use super::state::{Compiled, State};
use super::{Case, Loading, compare_launches, compile_together, require_agreement, transfers};
use crate::{Description, Device, DeviceError};

/// Checks an excerpt of the model on the cards of its layout, and the transfers between all cards.
///
/// `cards` describe the device's, and lose the fast paths that fail. It is an error if the plain
/// kernels do. Gives whether any card has changed.
pub async fn model(
    device: &mut dyn Device,
    cards: &mut [Description],
    loading: Loading<'_>,
) -> Result<bool, DeviceError> {
    let started = Instant::now();
    if cards.len() > 1 {
        transfers::between_all_cards(device).await?;
    }
    let used = &cards[..loading.options.layout.cards()];
    let mut trial =
        Trial { device, cards: used, cases: loading.cases(), passed: Vec::new(), state: None };
    let off = trial.faulty_paths().await?;
    let running = trial.paths_in_use(&off)?;
    // Give the buffers back.
    device.allocate(&vec![BTreeMap::new(); cards.len()]).await?;
    tracing::info!(
        "the model's kernels agree with the CPU's ({:.1?}); fast paths: {}",
        started.elapsed(),
        if running.is_empty() { "none".into() } else { running.join(", ") }
    );
    cards.iter_mut().for_each(|card| *card = without(card, &off));
    Ok(!off.is_empty())
}

type Paths = Vec<&'static str>;

fn without(card: &Description, off: &[&str]) -> Description {
    let mut card = card.clone();
    for (name, is_on) in card.capabilities.fast.each_mut() {
        *is_on &= !off.contains(&name);
    }
    card
}

struct Trial<'a> {
    device: &'a mut dyn Device,
    cards: &'a [Description],
    cases: Vec<Case>,
    /// Each with the first card of the kind that it passed on.
    passed: Vec<(usize, Plan)>,
    /// The last case's, whose weights serve the next.
    state: Option<State>,
}

impl Trial<'_> {
    /// The cards of each kind.
    fn kinds(&self) -> Vec<Vec<usize>> {
        let kind = |card: usize| (&self.cards[card].name, self.cards[card].capabilities);
        let all = 0..self.cards.len();
        let alike = |card| all.clone().filter(|&other| kind(other) == kind(card)).collect();
        let each = all.clone().map(|card| (card, alike(card)));
        each.filter_map(|(card, alike): (_, Vec<_>)| (alike[0] == card).then_some(alike)).collect()
    }

    fn offered_paths(&self) -> Paths {
        let mut offered = Paths::new();
        for mut fast in self.cards.iter().map(|card| card.capabilities.fast) {
            for (name, &mut is_on) in fast.each_mut() {
                if is_on && !offered.contains(&name) {
                    offered.push(name);
                }
            }
        }
        offered
    }

    /// A launch may use several paths, or only feed one, so they are told apart by trying each.
    async fn faulty_paths(&mut self) -> Result<Paths, DeviceError> {
        let Err(first) = self.pass_without(&[]).await else { return Ok(Paths::new()) };
        let offered = self.offered_paths();
        if offered.is_empty() {
            return Err(first);
        }
        match self.pass_without(&offered).await {
            Err(plain) if plain.to_string() == first.to_string() => return Err(first),
            Err(plain) => {
                return Err(DeviceError::new(format!("{first}; and with no fast path, {plain}")));
            }
            Ok(()) => {}
        }
        let mut off = offered.clone();
        for &path in &offered {
            let others: Paths = off.iter().copied().filter(|&other| other != path).collect();
            match self.pass_without(&others).await {
                Ok(()) => off = others,
                Err(error) => tracing::warn!("the fast path {path} is turned off: {error}"),
            }
        }
        if off.is_empty() {
            tracing::warn!("all fast paths are turned off, as a fault comes and goes: {first}");
            return Ok(offered);
        }
        Ok(off)
    }

    /// The first card of a kind runs every launch. The others repeat a matmul and an attention.
    async fn pass_without(&mut self, off: &[&str]) -> Result<(), DeviceError> {
        for kind in self.kinds() {
            let description = without(&self.cards[kind[0]], off);
            for (index, case) in self.cases.iter().enumerate() {
                let compiled = Compiled::new(case, &description)?;
                let run = (kind[0], compiled.plan().clone());
                if self.passed.contains(&run) {
                    continue;
                }
                let state = State::new(case, compiled, self.state.take())?;
                let state = self.state.insert(state);
                compile_together(self.device, kind[0], &description, state).await?;
                let (mut matmuls, mut attentions) = (0, 0);
                let cards_for = |kernel: &Kernel| {
                    let count = match kernel {
                        Kernel::Matmul(_) if index == 0 => &mut matmuls,
                        Kernel::Attention(_) if index == 0 => &mut attentions,
                        _ => return &kind[..1],
                    };
                    *count += 1;
                    if *count == 1 { &kind[..] } else { &kind[..1] }
                };
                let findings = compare_launches(self.device, state, case, cards_for).await?;
                require_agreement(case, findings, self.cards.len())?;
                self.passed.push(run);
            }
        }
        Ok(())
    }

    /// Those that make a difference to some plan.
    fn paths_in_use(&self, off: &Paths) -> Result<Paths, DeviceError> {
        let mut used = Paths::new();
        for path in self.offered_paths().into_iter().filter(|path| !off.contains(path)) {
            'path: for kind in self.kinds() {
                let with = without(&self.cards[kind[0]], off);
                let cards = [without(&with, &[path]), with];
                for case in self.cases.iter().rev() {
                    let [plain, fast] = cards.each_ref().map(|card| Compiled::new(case, card));
                    if plain?.plan() != fast?.plan() {
                        used.push(path);
                        break 'path;
                    }
                }
            }
        }
        Ok(used)
    }
}
