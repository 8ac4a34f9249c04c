//! The ways to place a model, from the fastest down. Each is a *rung*, and the first that has room
//! for an agent's context is taken.
//!
//! No rung changes a bit of a result, given the layout.

use laguna_compiler::Offload;
use laguna_device::Memory;

use super::{Candidate, Fitting, Settings, with_cache};
use crate::LoadError;

/// A coding agent's system prompt and a few files take half of this.
const AGENT_CONTEXT: u32 = 64 << 10;
/// Requests at once and the share of memory, to keep a model resident that would else not be. With
/// fewer than four requests, prefill would be divided otherwise.
const TIGHTER: [(usize, f64); 4] = [(usize::MAX, 0.0), (8, 0.0), (8, 0.98), (4, 0.98)];
/// The same where experts live on the host, and all room that is left goes to their slots.
const OFFLOADED: (usize, f64) = (4, 0.95);

impl<'a> Fitting<'a> {
    /// The first rung on which `plan` gives a candidate that has room enough. Or else the one with
    /// the most, of the first and of those that offload.
    pub(super) fn climb<T>(
        &self,
        plan: impl Fn(&Self) -> Result<T, LoadError>,
        chosen: fn(&T) -> &Candidate,
    ) -> Result<(Self, T), LoadError> {
        let (mut best, mut failure) = (None::<(Self, T)>, None);
        for (index, rung) in self.rungs()?.into_iter().enumerate() {
            let planned = match plan(&rung) {
                Ok(planned) => planned,
                Err(error) => {
                    failure.get_or_insert(error);
                    continue;
                }
            };
            let room = |planned: &T| (chosen(planned).fits, chosen(planned).kv_tokens);
            if room(&planned) >= (true, self.enough_context().into()) {
                return Ok((rung, planned));
            }
            let is_better = best.as_ref().is_none_or(|(_, best)| room(&planned) >= room(best));
            if is_better && (index == 0 || rung.hosted_bytes > 0) {
                best = Some((rung, planned));
            }
        }
        best.ok_or_else(|| failure.expect("the first rung has either"))
    }

    /// More memory would not lengthen a cache whose size was given.
    fn enough_context(&self) -> u32 {
        match self.asked.cache_bytes {
            Some(_) => self.shortest_context,
            None => AGENT_CONTEXT.clamp(self.shortest_context, self.wanted.max_model_len),
        }
    }

    pub(super) fn rungs(&self) -> Result<Vec<Self>, LoadError> {
        let layers = self.blueprint.model.expert_bytes(self.formats, self.wanted.rounded);
        let (hosted_layers, hosted_bytes) = self.hosted(&layers);
        let off_card = self.bytes_off_card(&layers);
        let offload = |mut rung: Self| {
            rung.hosted_bytes = hosted_bytes;
            rung.wanted.offload = Offload {
                layers: hosted_layers,
                most_share: hosted_bytes.saturating_sub(off_card) as f64 / hosted_bytes as f64,
                cpu_computes: self.asked.cpu_computes_misses,
                ..Offload::default()
            };
            rung
        };
        let is_dedicated =
            self.cards.iter().all(|it| matches!(it.memory, Memory::Dedicated { .. }));
        // A desktop may hold some of a card whose driver does not tell what is free.
        let share = if self.cards.iter().all(|it| it.tiling.is_none()) { OFFLOADED.1 } else { 0.0 };
        let lean = || self.lean((OFFLOADED.0, share)).map(offload);
        if off_card > 0 && hosted_bytes > 0 {
            return Ok(vec![offload(self.clone()), lean()?]);
        }
        let mut rungs = vec![self.clone()];
        if !is_dedicated {
            return Ok(rungs);
        }
        for tighter in TIGHTER {
            let rung = self.lean(tighter)?;
            let usable: u64 = (0..self.cards.len()).map(|card| rung.usable(card)).sum();
            let key = |it: &Self| {
                (it.is_lean, it.settings.max_num_seqs, it.settings.gpu_memory_utilization)
            };
            if layers.iter().sum::<u64>() < usable && rungs.last().map(key) != Some(key(&rung)) {
                rungs.push(rung);
            }
        }
        if hosted_bytes > 0 {
            rungs.push(lean()?);
        }
        Ok(rungs)
    }

    /// With no more requests at once and no less of the memory than these, as far as they may change.
    fn lean(&self, (sequences, share): (usize, f64)) -> Result<Self, LoadError> {
        let mut settings: Settings = self.asked.clone();
        if settings.may_lower_seqs {
            settings.max_num_seqs = settings.max_num_seqs.min(sequences);
        }
        if settings.may_raise_utilization {
            settings.gpu_memory_utilization = settings.gpu_memory_utilization.max(share);
        }
        let mut rung =
            Self::on_rung(self.blueprint, self.formats, self.cards, (self.asked, settings))?;
        rung.is_lean = true;
        if self.asked.cache_tokens.is_none() && self.asked.cache_bytes.is_none() {
            rung.wanted = with_cache(&rung.wanted, self.blueprint, self.enough_context(), 0);
        }
        Ok(rung)
    }

    /// What experts may take of the host's memory.
    pub fn usable_host_bytes(&self) -> u64 {
        self.asked.usable_host_bytes().unwrap_or(u64::MAX)
    }

    /// How many of the first layers' experts the host has room for, and their bytes.
    fn hosted(&self, layers: &[u64]) -> (u32, u64) {
        let usable = if layers.is_empty() { 0 } else { self.usable_host_bytes() };
        let sums = layers.iter().scan(0, |sum, bytes| {
            *sum += bytes;
            Some(*sum)
        });
        (1..).zip(sums).take_while(|&(_, sum)| sum <= usable).last().unwrap_or((0, 0))
    }

    /// Of experts, that the settings keep off the cards. The CPU reads them where they are.
    fn bytes_off_card(&self, layers: &[u64]) -> u64 {
        if self.cards.iter().all(|it| it.tiling.is_none() && matches!(it.memory, Memory::Host(_))) {
            return 0;
        }
        let by_layers: u64 = layers.iter().take(self.asked.cpu_moe_layers).sum();
        by_layers.max(self.asked.cpu_offload_bytes.saturating_mul(self.cards.len() as u64))
    }
}
