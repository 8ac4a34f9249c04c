//! An exchange between cards, with its buffers resolved to addresses.

use std::collections::BTreeSet;

use laguna_compiler::plan::Exchange;

use crate::Result;
use crate::card::OpenCard;
use crate::driver::Address;

#[derive(Clone, Copy)]
pub(crate) struct Source {
    pub card: usize,
    pub address: Address,
    /// Where its words go in a destination.
    pub offset: usize,
    pub words: usize,
}

#[derive(Clone, Copy)]
pub(crate) struct Destination {
    pub card: usize,
    pub address: Address,
}

impl Destination {
    pub(crate) fn place_of(self, source: Source) -> Address {
        self.address + 4 * source.offset as u64
    }

    /// For a source on the same card.
    pub(crate) fn copy_from(self, source: Source, cards: &[OpenCard]) -> Result<()> {
        let to = self.place_of(source);
        if to == source.address {
            return Ok(());
        }
        cards[self.card].stream.copy_within(source.address, to, 4 * source.words)
    }
}

pub(crate) struct Transfer {
    pub sources: Vec<Source>,
    pub destinations: Vec<Destination>,
    /// That each destination gets.
    pub words: usize,
    pub route: Route,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Route {
    pub senders: BTreeSet<usize>,
    pub receivers: BTreeSet<usize>,
}

impl Route {
    /// Whether each card waits for all the others, so that none can run ahead.
    pub(crate) fn is_mutual(&self) -> bool {
        self.senders == self.receivers
    }

    pub(crate) fn cards(&self) -> BTreeSet<usize> {
        &self.senders | &self.receivers
    }
}

impl Transfer {
    pub(crate) fn new(exchange: &Exchange, cards: &[OpenCard]) -> Self {
        let mut sources = Vec::new();
        let mut end = 0;
        for piece in &exchange.sources {
            let (card, words) = (piece.card, piece.words as usize);
            let address = cards[card].address(piece.buffer, 0, 4 * words);
            let offset = end;
            sources.push(Source { card, address, offset, words });
            end = offset + words;
        }
        let destination = |&(card, buffer): &(usize, _)| Destination {
            card,
            address: cards[card].address(buffer, 0, 4 * end),
        };
        let destinations: Vec<_> = exchange.destinations.iter().map(destination).collect();
        let route = Route {
            senders: sources.iter().map(|source| source.card).collect(),
            receivers: destinations.iter().map(|destination| destination.card).collect(),
        };
        Self { sources, destinations, words: end, route }
    }

    /// The cards in rank order, if this is an all-gather of equal parts.
    pub(crate) fn ranks(&self) -> Option<Vec<usize>> {
        let Route { senders, receivers } = &self.route;
        let regular = self.route.is_mutual()
            && (self.sources.len(), self.destinations.len()) == (senders.len(), receivers.len())
            && self.sources.iter().all(|source| source.words == self.sources[0].words);
        (regular && senders.len() > 1)
            .then(|| self.sources.iter().map(|source| source.card).collect())
    }
}
