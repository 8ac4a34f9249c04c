//! Copies between cards, with their buffers resolved to addresses.

use std::collections::BTreeSet;

use laguna_compiler::plan::{Exchange, Piece, Rows, Sum};

use crate::Result;
use crate::card::OpenCard;
use crate::driver::Address;

/// A card, and an address on it.
type Place = (usize, Address);

/// Words that go from one place to some others.
pub(crate) struct Move {
    pub from: Place,
    pub to: Vec<Place>,
    pub words: usize,
}

impl Move {
    /// Where they arrive on a card, if they go there.
    pub(crate) fn address_on(&self, card: usize) -> Option<Address> {
        self.to.iter().find(|to| to.0 == card).map(|to| to.1)
    }

    pub(crate) fn copy_on_its_own_card(&self, cards: &[OpenCard]) -> Result<()> {
        let (card, from) = self.from;
        let to = self.address_on(card).filter(|&to| to != from);
        to.map_or(Ok(()), |to| cards[card].stream.copy_within(from, to, 4 * self.words))
    }
}

/// Each rank's card, its `words`, and where all ranks' go on it, one after another.
pub(crate) struct AllGather {
    pub ranks: Vec<(usize, Address, Address)>,
    pub words: usize,
}

impl AllGather {
    pub(crate) fn cards(&self) -> Vec<usize> {
        self.ranks.iter().map(|rank| rank.0).collect()
    }
}

pub(crate) struct Transfer {
    pattern: Pattern,
    pub rows: Rows,
    pub route: Route,
}

enum Pattern {
    /// Each source, with the words of a row, goes to every destination. There they lie one after
    /// another, each with room for all rows.
    Pieces { sources: Vec<(Place, usize)>, destinations: Vec<Place> },
    /// In a sum's workspaces, each card's parts go to the owners of their shares.
    Parts(Shares),
    /// And each owner's result goes to all the others.
    Results(Shares),
}

/// See `sum_shares.cu`.
struct Shares {
    workspaces: Vec<Place>,
    row_words: usize,
}

#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Route {
    pub senders: BTreeSet<usize>,
    pub receivers: BTreeSet<usize>,
}

impl Route {
    pub(crate) fn of(exchange: &Exchange) -> Self {
        Self {
            senders: exchange.sources.iter().map(|piece| piece.card).collect(),
            receivers: exchange.destinations.iter().map(|&(card, _)| card).collect(),
        }
    }

    /// Whether each card waits for all the others, so that none can run ahead.
    pub(crate) fn is_mutual(&self) -> bool {
        self.senders == self.receivers
    }

    pub(crate) fn cards(&self) -> BTreeSet<usize> {
        &self.senders | &self.receivers
    }
}

impl Transfer {
    pub(crate) fn of_exchange(exchange: &Exchange, cards: &[OpenCard]) -> Self {
        let Exchange { rows, sources, destinations } = exchange;
        let place = |card: usize, buffer, words: u32| {
            (card, cards[card].address(buffer, 0, 4 * words as usize))
        };
        let source = |&Piece { card, buffer, words }| {
            (place(card, buffer, words), (words / rows.total()) as usize)
        };
        let all_words = sources.iter().map(|piece| piece.words).sum();
        let destination = |&(card, buffer)| place(card, buffer, all_words);
        let pattern = Pattern::Pieces {
            sources: sources.iter().map(source).collect(),
            destinations: destinations.iter().map(destination).collect(),
        };
        Self { pattern, rows: *rows, route: Route::of(exchange) }
    }

    /// Brings all parts of a decode step's sum, whole, to each card's workspace.
    pub(crate) fn of_whole_parts(sum: &Sum, cards: &[OpenCard]) -> Self {
        let words = sum.rows.total() * sum.terms[0].part.stride;
        let terms = sum.terms.iter();
        let sources =
            terms.clone().map(|term| Piece { card: term.card, buffer: term.part.buffer, words });
        let destinations = terms.map(|term| (term.card, term.workspace)).collect();
        let exchange = Exchange { rows: sum.rows, sources: sources.collect(), destinations };
        Self::of_exchange(&exchange, cards)
    }

    /// The two hops of a prefill step's sum.
    pub(crate) fn of_shares(sum: &Sum, cards: &[OpenCard]) -> [Self; 2] {
        let bytes = 4 * sum.workspace_words() as usize;
        let terms = sum.terms.iter();
        let workspaces: Vec<Place> = terms
            .map(|term| (term.card, cards[term.card].address(term.workspace, 0, bytes)))
            .collect();
        let among: BTreeSet<usize> = workspaces.iter().map(|place| place.0).collect();
        [Pattern::Parts, Pattern::Results].map(|pattern| Self {
            pattern: pattern(Shares {
                workspaces: workspaces.clone(),
                row_words: sum.share_words() as usize,
            }),
            rows: sum.rows,
            route: Route { senders: among.clone(), receivers: among.clone() },
        })
    }

    /// Of all its moves together, with all rows active.
    pub(crate) fn most_words(&self) -> usize {
        self.moves(self.rows.total() as usize).iter().map(|each| each.words).sum()
    }

    /// For a step with so many active rows.
    pub(crate) fn moves(&self, rows: usize) -> Vec<Move> {
        let capacity = self.rows.total() as usize;
        let at = |(card, address): Place, words: usize| (card, address + 4 * words as u64);
        match &self.pattern {
            Pattern::Pieces { sources, destinations } => {
                let mut offset = 0;
                let piece = |&(from, row_words): &(Place, usize)| {
                    let to = destinations.iter().map(|&to| at(to, offset)).collect();
                    offset += capacity * row_words;
                    Move { from, to, words: rows * row_words }
                };
                sources.iter().map(piece).collect()
            }
            Pattern::Parts(Shares { workspaces, row_words }) => {
                let (ranks, words) = (workspaces.len(), rows * row_words);
                let received = ranks * capacity * row_words;
                let part = |(sender, owner): (usize, usize)| Move {
                    from: at(workspaces[sender], owner * words),
                    to: vec![at(workspaces[owner], received + sender * words)],
                    words,
                };
                let pairs =
                    (0..ranks).flat_map(|sender| others(ranks, sender).map(move |to| (sender, to)));
                pairs.map(part).collect()
            }
            Pattern::Results(Shares { workspaces, row_words }) => {
                let (ranks, words) = (workspaces.len(), rows * row_words);
                let result = |owner: usize| {
                    let on = |rank: usize| at(workspaces[rank], owner * words);
                    Move { from: on(owner), to: others(ranks, owner).map(on).collect(), words }
                };
                (0..ranks).map(result).collect()
            }
        }
    }

    /// The same as one all-gather, if it is one. That may move spare rows too.
    pub(crate) fn all_gather(&self, rows: usize) -> Option<AllGather> {
        match &self.pattern {
            Pattern::Pieces { sources, destinations } => {
                let rank = |&((card, from), row_words): &(Place, usize)| {
                    let to = destinations.iter().find(|to| to.0 == card)?;
                    (row_words == sources[0].1).then_some((card, from, to.1))
                };
                let ranks: Vec<_> = sources.iter().map(rank).collect::<Option<_>>()?;
                let words = self.rows.total() as usize * sources[0].1;
                (ranks.len() == destinations.len()).then_some(AllGather { ranks, words })
            }
            Pattern::Parts(_) => None,
            Pattern::Results(Shares { workspaces, row_words }) => {
                let words = rows * row_words;
                let rank = |(&(card, all), rank): (&Place, u64)| {
                    (card, all + 4 * rank * words as u64, all)
                };
                Some(AllGather { ranks: workspaces.iter().zip(0..).map(rank).collect(), words })
            }
        }
    }
}

fn others(ranks: usize, own: usize) -> impl Iterator<Item = usize> {
    (0..ranks).filter(move |&rank| rank != own)
}
