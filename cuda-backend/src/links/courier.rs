//! The lists from which a card's graph makes a job's writes and reads by itself.

use super::near::pinned_near;
use crate::Result;
use crate::card::OpenCard;
use crate::driver::{Address, Pinned};
use crate::kernels::{Across, COURIER_COPIES, COURIER_ENTRY_WORDS, Dispatch};

const LIST_WORDS: usize = COURIER_COPIES * COURIER_ENTRY_WORDS;

/// One copy, between a card and host memory.
#[derive(Clone, Copy)]
pub(crate) struct Delivery {
    pub from: Address,
    pub to: Address,
    pub words: usize,
}

/// A card's two lists: of what its graph copies first, and last.
pub(crate) struct Courier(Pinned);

impl Courier {
    /// Also gives the two kernels.
    pub(crate) fn new(card: &mut OpenCard) -> Result<(Self, [Dispatch; 2])> {
        let lists = pinned_near(card, 2 * LIST_WORDS)?;
        let kernels = [0, LIST_WORDS].map(|offset| {
            card.emitter.emit_across(Across::Courier { list: lists.address(offset, LIST_WORDS) })
        });
        Ok((Self(lists), kernels))
    }

    pub(crate) fn has_room_for(deliveries: usize) -> bool {
        deliveries < COURIER_COPIES
    }

    /// No graph may be reading the lists.
    pub(crate) fn set(&mut self, lists: [&[Delivery]; 2]) {
        for (list, offset) in lists.into_iter().zip([0, LIST_WORDS]) {
            let end = Delivery { from: 0, to: 0, words: 0 };
            let entries = list.iter().copied().filter(|each| each.words > 0).chain([end]);
            for (Delivery { from, to, words }, index) in entries.zip(0..COURIER_COPIES) {
                let entry = [from, to, words as u64];
                self.0.write(offset + index * COURIER_ENTRY_WORDS, bytemuck::cast_slice(&entry));
            }
        }
    }
}
