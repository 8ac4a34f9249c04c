//! The mailboxes of one plan, and the kernels that use them.

use std::collections::{BTreeSet, HashMap};

use laguna_compiler::plan::{Exchange, Sum};

use super::near::pinned_near;
use super::{Links, Route, Transport};
use crate::Result;
use crate::card::OpenCard;
use crate::driver::{Address, Buffer, Pinned};
use crate::kernels::{Across, Dispatch, MailboxSizes, Mailboxes};

/// The addresses of some boxes, and of each card's counters for them.
#[derive(Clone)]
struct Set {
    boxes: Vec<Address>,
    counters: HashMap<usize, Address>,
}

#[derive(Default)]
pub(crate) struct PlanMailboxes {
    /// By their cards, their shares, and whether they count outputs: sums that are alike take turns.
    sums: HashMap<(Vec<usize>, u32, bool, MailboxSizes), Set>,
    on_host: Vec<Pinned>,
    on_cards: Vec<Buffer>,
}

impl PlanMailboxes {
    pub(crate) fn is_empty(&self) -> bool {
        self.on_cards.is_empty()
    }

    /// Each card's kernel. It may run once the cards are next idle, as they clear its memory.
    pub(crate) fn sum(
        &mut self,
        sum: &Sum,
        cards: &mut [OpenCard],
        links: &Links,
    ) -> Result<Vec<(usize, Dispatch)>> {
        let ranks: Vec<usize> = sum.terms.iter().map(|term| term.card).collect();
        let (peers, sizes) = (links.decode == Transport::Peer, MailboxSizes::of_sum(sum));
        let key = (ranks.clone(), sum.share(), sum.rows.outputs, sizes.clone());
        if !self.sums.contains_key(&key) {
            let set =
                self.allocate(&sizes, &ranks, peers, &ranks.iter().copied().collect(), cards)?;
            self.sums.insert(key.clone(), set);
        }
        let emit = |(rank, &card): (usize, &usize)| {
            let mailboxes = self.sums[&key].for_card(card, cards, links);
            (
                card,
                cards[card].emitter.emit_across(Across::MailboxSum { sum, rank, mailboxes, peers }),
            )
        };
        Ok(ranks.iter().enumerate().map(emit).collect())
    }

    /// The same for an exchange. Several cards may read one of its boxes, so they are in host memory.
    pub(crate) fn exchange(
        &mut self,
        exchange: &Exchange,
        cards: &mut [OpenCard],
        links: &Links,
    ) -> Result<Vec<(usize, Dispatch)>> {
        let (sizes, among) = (MailboxSizes::of_exchange(exchange), Route::of(exchange).cards());
        let readers = vec![exchange.destinations[0].0; sizes.boxes.len()];
        let set = self.allocate(&sizes, &readers, false, &among, cards)?;
        let emit = |&card: &usize| {
            let mailboxes = set.for_card(card, cards, links);
            let kernel = Across::MailboxExchange { exchange, card, mailboxes };
            (card, cards[card].emitter.emit_across(kernel))
        };
        Ok(among.iter().map(emit).collect())
    }

    /// Each box lies near its reader, or with `peers` on it.
    fn allocate(
        &mut self,
        sizes: &MailboxSizes,
        readers: &[usize],
        peers: bool,
        among: &BTreeSet<usize>,
        cards: &[OpenCard],
    ) -> Result<Set> {
        let mut on_card = |card: usize, words: usize| {
            let buffer = Buffer::zeroed(&cards[card].stream, 4 * words as u64)?;
            let address = buffer.at(0, 0);
            self.on_cards.push(buffer);
            Ok(address)
        };
        let counters = among.iter().map(|&card| Ok((card, on_card(card, sizes.counters)?)));
        let mut set = Set { boxes: Vec::new(), counters: counters.collect::<Result<_>>()? };
        for (&words, &reader) in sizes.boxes.iter().zip(readers) {
            set.boxes.push(if peers {
                on_card(reader, words)?
            } else {
                let pinned = pinned_near(&cards[reader], words)?;
                let address = pinned.address(0, words);
                self.on_host.push(pinned);
                address
            });
        }
        Ok(set)
    }
}

impl Set {
    fn for_card(&self, card: usize, cards: &[OpenCard], links: &Links) -> Mailboxes<'_> {
        Mailboxes {
            boxes: &self.boxes,
            counters: self.counters[&card],
            alarm: links.alarm.as_ref().expect("mailboxes come with an alarm").address(0, 1),
            name: cards[card].stream.context.id as u32 + 1,
        }
    }
}
