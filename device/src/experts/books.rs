//! Which expert is in which slot: the reference for an [`Admit`].

use std::ops::{Add, Range, Sub};

use laguna_compiler::plan::{Admit, Hosted, Ledger};

/// Where the CPU computes misses, a layer may admit one of them in one step out of so many. Each
/// costs the step more than computing it does.
const STEPS_PER_ADMISSION: u32 = 8;

/// What a cache of experts has done. A hit or a miss is one expert of one layer that a step needed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Traffic {
    pub hits: u64,
    pub misses: u64,
    pub copied_bytes: u64,
}

impl Traffic {
    /// From the first words of a ledger.
    pub fn read(ledger: &[u32]) -> Self {
        let [hits, misses, copied_bytes] =
            bytemuck::pod_read_unaligned(bytemuck::cast_slice(&ledger[..6]));
        Self { hits, misses, copied_bytes }
    }

    fn write(self, ledger: &mut [u32]) {
        ledger[..6].copy_from_slice(bytemuck::cast_slice(&[
            self.hits,
            self.misses,
            self.copied_bytes,
        ]));
    }

    fn combine(self, other: Self, op: fn(u64, u64) -> u64) -> Self {
        Self {
            hits: op(self.hits, other.hits),
            misses: op(self.misses, other.misses),
            copied_bytes: op(self.copied_bytes, other.copied_bytes),
        }
    }
}

impl Add for Traffic {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        self.combine(other, u64::add)
    }
}

impl Sub for Traffic {
    type Output = Self;

    fn sub(self, earlier: Self) -> Self {
        self.combine(earlier, u64::sub)
    }
}

/// One card's [`Ledger`], kept by the host.
pub struct Books {
    pub words: Vec<u32>,
    steps: u32,
}

/// What an admission asks of the card.
pub struct Admitted {
    pub table: Vec<u32>,
    /// Each is an expert and its slot: of the launch's layer, and of the one ahead.
    pub copies: [Vec<(u32, u32)>; 2],
}

impl Books {
    pub fn new(words: usize) -> Self {
        Self { words: vec![0; words], steps: 0 }
    }

    /// `routing` holds the step's `rows`. Only the first wave reads it.
    pub fn admit(&mut self, admit: &Admit, routing: &[u32], rows: u32) -> Admitted {
        let (ledger, layer) = (admit.ledger, &admit.layer);
        let wanted = match admit.wave {
            0 => self.score(admit, routing, rows),
            _ => self.pending(admit).to_vec(),
        };
        let streams = admit.streams(rows);
        let mut missing = self.missing(layer, &wanted);
        if admit.wave == 0 && !(admit.is_foreseen && streams) {
            self.count(&wanted, &missing);
        }
        let mut victims = self.victims(ledger, layer, (&wanted, 0..0), missing.len());
        if admit.cpu_computes {
            self.ration(admit, &mut missing, &mut victims);
        }
        let copies = self.seat(ledger, layer, &missing, &victims);

        let mut table = Vec::with_capacity(wanted.len() + 1);
        for (expert, &rows) in (0..).zip(&wanted) {
            let slot = if rows > 0 { self.slot_of(layer, expert) } else { 0 };
            self.words[(ledger.pending_at() + expert) as usize] = u32::from(rows > 0 && slot == 0);
            table.push(if slot == 0 { 0 } else { layer.experts + slot });
        }
        table.push(if admit.wave == 0 { layer.experts } else { 0 });

        let ahead = admit.ahead.as_ref().filter(|_| streams).map(|next| {
            let wanted = vec![1; next.experts as usize];
            let missing = self.missing(next, &wanted);
            self.count(&wanted, &missing);
            let in_use = layer.first_entry..layer.first_entry + layer.experts;
            let victims = self.victims(ledger, next, (&wanted, in_use), missing.len());
            self.seat(ledger, next, &missing, &victims)
        });
        Admitted { table, copies: [copies, ahead.unwrap_or_default()] }
    }

    /// For each expert, whether the step needs it and the last wave has left it out.
    pub fn pending(&self, admit: &Admit) -> &[u32] {
        &self.words[admit.ledger.pending_at() as usize..][..admit.layer.experts as usize]
    }

    fn slot_of(&self, layer: &Hosted, expert: u32) -> u32 {
        self.words[(Ledger::SLOTS_AT + layer.first_entry + expert) as usize]
    }

    /// Adds the step to the layer's scores, and gives the rows that picked each expert.
    fn score(&mut self, admit: &Admit, routing: &[u32], rows: u32) -> Vec<u32> {
        let mut counts = vec![0; admit.layer.experts as usize];
        if rows == 0 {
            return counts;
        }
        for row in 0..rows as usize {
            for &expert in &routing[admit.routing.row(row)][..admit.top_k as usize] {
                counts.get_mut(expert as usize).into_iter().for_each(|count| *count += 1);
            }
        }
        self.steps = self.steps.wrapping_add(u32::from(admit.layer.first_entry == 0));
        let left = decay_over(rows);
        let each = ((1 << 16) - left) * (Admit::FULL_SCORE >> 16) / rows;
        let scores =
            &mut self.words[(admit.ledger.scores_at() + admit.layer.first_entry) as usize..];
        for (score, count) in scores.iter_mut().zip(&counts) {
            *score = ((u64::from(*score) * u64::from(left)) >> 16) as u32 + count * each;
        }
        counts
    }

    fn missing(&self, layer: &Hosted, wanted: &[u32]) -> Vec<u32> {
        let is_missing =
            |&expert: &u32| wanted[expert as usize] > 0 && self.slot_of(layer, expert) == 0;
        (0..layer.experts).filter(is_missing).collect()
    }

    fn count(&mut self, wanted: &[u32], missing: &[u32]) {
        let misses = missing.len() as u64;
        let hits = wanted.iter().filter(|&&rows| rows > 0).count() as u64 - misses;
        self.add(Traffic { hits, misses, copied_bytes: 0 });
    }

    fn add(&mut self, traffic: Traffic) {
        (Traffic::read(&self.words) + traffic).write(&mut self.words);
    }

    /// Up to `count` slots, each after what its tenant is worth, the least first. None holds an
    /// expert that is wanted, or an entry that is in use.
    fn victims(
        &self,
        ledger: Ledger,
        layer: &Hosted,
        (wanted, in_use): (&[u32], Range<u32>),
        count: usize,
    ) -> Vec<(u32, u32)> {
        if count == 0 {
            return Vec::new();
        }
        let tenants = &self.words[(ledger.tenants_at() + layer.bank.first_tenant) as usize..];
        let worth = |(slot, &tenant): (u32, &u32)| {
            let Some(entry) = tenant.checked_sub(1) else { return Some((0, slot)) };
            let is_wanted = wanted.get(entry.wrapping_sub(layer.first_entry) as usize) > Some(&0);
            let score = self.words[(ledger.scores_at() + entry) as usize];
            (!is_wanted && !in_use.contains(&entry)).then_some((score + 1, slot))
        };
        let mut victims: Vec<_> = (0..layer.bank.slots).zip(tenants).filter_map(worth).collect();
        if count < victims.len() {
            victims.select_nth_unstable(count);
            victims.truncate(count);
        }
        victims.sort_unstable();
        victims
    }

    /// Leaves the best of the misses, if it gains an empty slot, or it is its layer's turn and it is
    /// worth more than the tenant.
    fn ration(&self, admit: &Admit, missing: &mut Vec<u32>, victims: &mut Vec<(u32, u32)>) {
        let scores = &self.words[(admit.ledger.scores_at() + admit.layer.first_entry) as usize..];
        let best = missing.iter().copied().max_by_key(|&expert| scores[expert as usize]);
        *missing = Vec::from_iter(best);
        let has_turn =
            self.steps.wrapping_add(admit.layer.index).is_multiple_of(STEPS_PER_ADMISSION);
        let score = best.filter(|_| has_turn).map_or(0, |expert| scores[expert as usize]);
        victims.retain(|&(worth, _)| worth <= score);
    }

    fn seat(
        &mut self,
        ledger: Ledger,
        layer: &Hosted,
        missing: &[u32],
        victims: &[(u32, u32)],
    ) -> Vec<(u32, u32)> {
        let copies: Vec<_> = missing.iter().copied().zip(victims.iter().map(|it| it.1)).collect();
        for &(expert, slot) in &copies {
            let entry = layer.first_entry + expert;
            let tenant =
                &mut self.words[(ledger.tenants_at() + layer.bank.first_tenant + slot) as usize];
            if let Some(evicted) = std::mem::replace(tenant, entry + 1).checked_sub(1) {
                self.words[(Ledger::SLOTS_AT + evicted) as usize] = 0;
            }
            self.words[(Ledger::SLOTS_AT + entry) as usize] = slot + 1;
        }
        let copied_bytes = copies.len() as u64 * layer.expert_bytes;
        self.add(Traffic { copied_bytes, ..Traffic::default() });
        copies
    }
}

/// What is left of a score after so many rows, out of 2^16.
fn decay_over(rows: u32) -> u32 {
    let (mut left, mut factor) = (1 << 16, Admit::DECAY);
    for bit in 0..u32::BITS - rows.leading_zeros() {
        if rows >> bit & 1 == 1 {
            left = (left * factor) >> 16;
        }
        factor = (factor * factor) >> 16;
    }
    left
}
