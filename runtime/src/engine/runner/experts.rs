//! Follows the cards' caches of experts, by reading their ledgers with a step's tokens.

use std::collections::BTreeMap;
use std::ops::{Add, Range};

use laguna_compiler::plan::{BufferId, Ledger, Plan};
use laguna_device::experts::Traffic;

#[derive(Default)]
pub(in crate::engine) struct Watch {
    /// By card.
    ledgers: BTreeMap<usize, Ledger>,
    /// For each layer whose experts live in host memory, the first card that has it, and where that
    /// card's ledger has their slots.
    layers: BTreeMap<u32, (usize, Range<usize>)>,
    /// What the ledgers last said together.
    counted: Traffic,
    /// Of the steps that served requests.
    pub traffic: Traffic,
    pub wants_residents: bool,
    /// By layer, whether each expert was on the card when the ledgers were last read, if that was wanted.
    pub residents: BTreeMap<u32, Vec<bool>>,
}

impl Watch {
    pub(super) fn new(plans: &[Plan]) -> Self {
        let mut watch = Self::default();
        for (card, admit) in plans.iter().flat_map(Plan::admissions) {
            let first = (Ledger::SLOTS_AT + admit.layer.first_entry) as usize;
            watch.ledgers.insert(card, admit.ledger);
            let slots = first..first + admit.layer.experts as usize;
            watch.layers.entry(admit.layer.index).or_insert((card, slots));
        }
        watch
    }

    pub(in crate::engine) fn is_on(&self) -> bool {
        !self.ledgers.is_empty()
    }

    pub(super) fn reads(&self) -> impl Iterator<Item = (usize, BufferId, usize)> {
        self.ledgers.iter().map(|(&card, ledger)| {
            let words = if self.wants_residents { ledger.scores_at() } else { Ledger::SLOTS_AT };
            (card, BufferId::Ledger, words as usize)
        })
    }

    /// Takes the answers to [`Self::reads`] off the end of `read`. Gives what is new in them.
    pub(super) fn take(&mut self, read: &mut Vec<Vec<u32>>) -> Traffic {
        let own = read.split_off(read.len() - self.ledgers.len());
        let counted =
            own.iter().map(|words| Traffic::read(words)).fold(Traffic::default(), Add::add);
        self.residents.clear();
        if self.wants_residents {
            let by_card: BTreeMap<_, _> = self.ledgers.keys().zip(&own).collect();
            for (&layer, (card, slots)) in &self.layers {
                let slots = &by_card[card][slots.clone()];
                self.residents.insert(layer, slots.iter().map(|&slot| slot != 0).collect());
            }
        }
        counted - std::mem::replace(&mut self.counted, counted)
    }
}
