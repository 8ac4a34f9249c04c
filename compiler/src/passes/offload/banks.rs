//! Shares a card's room for slots out among its layers.
//!
//! Layers compete for slots within a bank. There are several because a matmul binds one buffer, and
//! because a GGUF's layers differ in size, so that slots of the largest would waste room.

use std::collections::BTreeMap;

use crate::passes::Context;
use crate::plan::{Bank, BufferId};

/// Of one layer.
pub(super) struct Demand {
    pub experts: u32,
    pub top_k: u32,
    pub expert_bytes: u64,
}

impl Demand {
    fn bytes(&self) -> u64 {
        u64::from(self.experts) * self.expert_bytes
    }
}

/// Each layer's bank. Their buffers are numbered from `first_buffer`.
pub(super) fn deal(
    layers: &[Demand],
    card: usize,
    context: Context,
    first_buffer: u32,
) -> Vec<Bank> {
    let (offload, limit) = (&context.options.offload, context.cards[card].split_bytes);
    let all: u64 = layers.iter().map(Demand::bytes).sum();
    let room = offload.slot_bytes.get(card).copied().unwrap_or(0);
    let room = room.min((all as f64 * offload.most_share) as u64);
    let room_of = |members: &[usize]| {
        let own: u64 = members.iter().map(|&layer| layers[layer].bytes()).sum();
        (u128::from(room) * u128::from(own) / u128::from(all)) as u64
    };

    let mut by_size: BTreeMap<u64, Vec<usize>> = BTreeMap::new();
    for (index, layer) in layers.iter().enumerate() {
        by_size.entry(layer.expert_bytes).or_default().push(index);
    }
    let mut classes: Vec<Vec<usize>> = by_size.into_values().collect();
    // Sharing one bank is better than waves.
    if classes.iter().any(|members| room_of(members) < layers[members[0]].bytes()) {
        classes = vec![(0..layers.len()).collect()];
    }

    let (mut banks, mut count, mut first_tenant) = (vec![None; layers.len()], 0, 0);
    for members in classes {
        let most =
            |of: fn(&Demand) -> u64| members.iter().map(|&it| of(&layers[it])).max().unwrap_or(1);
        let (slot_bytes, fewest) = (most(|it| it.expert_bytes), most(|it| it.top_k.into()));
        let most_slots = (limit / slot_bytes).min(Bank::MOST_SLOTS.into()).max(fewest);
        let slots = room_of(&members) / slot_bytes;
        let buffers = slots.div_ceil(most_slots).min(slots / fewest).clamp(1, members.len() as u64);
        for first in 0..buffers as usize {
            let own = members[first..].iter().copied().step_by(buffers as usize);
            let useful: u64 = own.clone().map(|layer| u64::from(layers[layer].experts)).sum();
            let slots = (slots / buffers).min(useful).clamp(fewest, most_slots) as u32;
            let buffer = BufferId::Slots(first_buffer + count);
            own.for_each(|layer| {
                banks[layer] = Some(Bank { buffer, slots, slot_bytes, first_tenant })
            });
            (count, first_tenant) = (count + 1, first_tenant + slots);
        }
    }
    banks.into_iter().flatten().collect()
}
