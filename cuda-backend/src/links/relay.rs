//! The transport that needs nothing but the driver: copies through pinned host memory, ordered by
//! events.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use super::transfer::{Move, Route, Transfer};
use crate::Result;
use crate::card::OpenCard;
use crate::driver::{Address, Event, Pinned};

/// The staging memory of one plan. Each route has its own, so that a pipeline's first stage does
/// not wait for its last.
pub(crate) struct Relay {
    rings: HashMap<Route, Ring>,
}

/// Transfers take turns at the slots.
struct Ring {
    slots: Vec<Slot>,
    turn: usize,
}

struct Slot {
    memory: Pinned,
    /// By card.
    sent: BTreeMap<usize, Event>,
    received: BTreeMap<usize, Event>,
}

/// How many slots let the senders run as far ahead as they can, given a step's `uses` of the route.
fn depth(route: &Route, uses: usize, steps_overlap: bool) -> usize {
    let cards = route.cards();
    match (cards.first(), cards.last()) {
        // A card sends its third part only after it has the others' second, and they sent that
        // after taking the first.
        _ if route.is_mutual() => 2,
        // Each stage of a pipeline is a step ahead of the next.
        (Some(first), Some(last)) if steps_overlap => uses * (last - first + 1),
        _ => uses,
    }
}

impl Relay {
    pub(crate) fn new<'a>(
        transfers: impl Iterator<Item = &'a Transfer>,
        steps_overlap: bool,
        cards: &[OpenCard],
    ) -> Result<Self> {
        let mut needs: HashMap<&Route, (usize, usize)> = HashMap::new();
        for transfer in transfers.filter(|transfer| transfer.route.cards().len() > 1) {
            let (uses, words) = needs.entry(&transfer.route).or_default();
            (*uses, *words) = (*uses + 1, transfer.most_words().max(*words));
        }
        let events = |among: &BTreeSet<usize>| -> Result<_> {
            among.iter().map(|&card| Ok((card, Event::new(&cards[card].stream)?))).collect()
        };
        let mut rings = HashMap::new();
        for (route, (uses, words)) in needs {
            let slot = |_| {
                let memory = Pinned::new(&cards[0].stream, words)?;
                Ok(Slot {
                    memory,
                    sent: events(&route.senders)?,
                    received: events(&route.receivers)?,
                })
            };
            let slots = (0..depth(route, uses, steps_overlap)).map(slot).collect::<Result<_>>()?;
            rings.insert(route.clone(), Ring { slots, turn: 0 });
        }
        Ok(Self { rings })
    }

    /// Takes all earlier transfers as done. Events cannot order work across a capture's edge.
    pub(crate) fn rewind(&mut self) {
        self.rings.values_mut().for_each(|ring| ring.turn = 0);
    }

    /// Moves the first so many of the transfer's rows.
    pub(crate) fn submit(
        &mut self,
        transfer: &Transfer,
        rows: usize,
        cards: &[OpenCard],
    ) -> Result<()> {
        let (moves, route) = (transfer.moves(rows), &transfer.route);
        let Some(ring) = self.rings.get_mut(route) else {
            // All of it is on one card.
            return moves.iter().try_for_each(|each| each.copy_on_its_own_card(cards));
        };
        let slot = &ring.slots[ring.turn % ring.slots.len()];
        let may_be_unread = ring.turn >= ring.slots.len() && !route.is_mutual();
        ring.turn += 1;
        let wait_for_others = |card: usize, events: &BTreeMap<usize, Event>| {
            let mut others = events.iter().filter(|&(&other, _)| other != card);
            others.try_for_each(|(_, event)| cards[card].stream.wait_for(event))
        };

        for (&card, sent) in &slot.sent {
            let stream = &cards[card].stream;
            if may_be_unread {
                wait_for_others(card, &slot.received)?;
            }
            for run in runs(&moves, |each| (each.from.0 == card).then_some(each.from.1)) {
                stream.download(run.address, &slot.memory, run.offset, run.words)?;
            }
            stream.record(sent)?;
        }
        for (&card, received) in &slot.received {
            let stream = &cards[card].stream;
            wait_for_others(card, &slot.sent)?;
            for run in runs(&moves, |each| each.address_on(card)) {
                stream.upload(run.address, &slot.memory, run.offset, run.words)?;
            }
            if !route.is_mutual() {
                stream.record(received)?;
            }
        }
        Ok(())
    }
}

/// One copy between a card and a slot, where the moves lie one after another.
struct Run {
    address: Address,
    offset: usize,
    words: usize,
}

/// The fewest copies for the moves that `address` gives a place on some card.
fn runs(moves: &[Move], address: impl Fn(&Move) -> Option<Address>) -> Vec<Run> {
    let (mut runs, mut offset) = (Vec::<Run>::new(), 0);
    for each in moves {
        match (address(each), runs.last_mut()) {
            (Some(address), Some(last))
                if (last.address + 4 * last.words as u64, last.offset + last.words)
                    == (address, offset) =>
            {
                last.words += each.words;
            }
            (Some(address), _) => runs.push(Run { address, offset, words: each.words }),
            (None, _) => {}
        }
        offset += each.words;
    }
    runs
}
