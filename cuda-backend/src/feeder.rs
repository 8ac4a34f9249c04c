//! Passes jobs on to the cards, as far as they have room.
//!
//! A job begins and ends on each card by itself. So the first stage of a pipeline is given the next
//! job while a later stage still has no room for all of this one.
//!
//! Where a program has twin buffers, each card has a second stream, and the two sets of streams are
//! its *lanes*. Consecutive steps of one prefill plan take turns at them, so that one computes while
//! the other's sums travel. On each card, a job still ends after the one before it.

use crate::Result;
use crate::card::OpenCard;
use crate::launchers::Launchers;
use crate::links::Links;
use crate::prepared::{Leader, Prepared};
use crate::queue::{Flight, Given};
use crate::waiting::{Cards, Milestone, Throttle};

pub(crate) struct Lane {
    /// After the writes of its latest job, and after all of it. Only the other lane waits for them.
    written: Milestone,
    ended: Milestone,
    throttle: Throttle,
    pub cards: Vec<OpenCard>,
}

impl Lane {
    pub(crate) fn new(cards: Vec<OpenCard>) -> Result<Self> {
        let (written, ended) = (Milestone::new(&cards)?, Milestone::new(&cards)?);
        Ok(Self { written, ended, throttle: Throttle::new(&cards)?, cards })
    }
}

/// The parts of a machine that feeding needs.
pub(crate) struct Feeder<'a> {
    pub lanes: &'a mut [Lane],
    pub links: &'a Links,
    /// For each plan, its form on each lane that may run it.
    pub plans: &'a mut [Vec<Prepared>],
    pub launchers: &'a Launchers,
}

impl Feeder<'_> {
    /// Sends as much of the jobs as the cards take without blocking. If some is left for later,
    /// gives a card that holds it up.
    pub(crate) fn feed<'f>(
        &mut self,
        flights: impl Iterator<Item = &'f mut Flight>,
    ) -> Result<Option<usize>> {
        let (mut earlier, mut held) = (Vec::<&Flight>::new(), None);
        for flight in flights {
            if !flight.is_sent() {
                held = held.or(self.advance(flight, &earlier)?);
            }
            earlier.push(flight);
        }
        Ok(held)
    }

    /// `earlier` are the jobs before it that have not been claimed.
    fn advance(&mut self, flight: &mut Flight, earlier: &[&Flight]) -> Result<Option<usize>> {
        let (leader, others) = match earlier {
            [others @ .., last] if flight.overlaps => {
                (Some(*last).filter(|it| !it.is_sent()), others)
            }
            _ => (None, earlier),
        };
        if let Some(last) = earlier.last().filter(|_| self.plans[flight.plan.0][0].has_mailboxes())
            && let Some(card) = last.straggler()?
        {
            return Ok(Some(card));
        }
        loop {
            let prepared = &self.plans[flight.plan.0][flight.lane];
            let is_last = flight.sent == prepared.len();
            for card in prepared.cards_of(flight.sent) {
                if flight.given[card] != Given::Nothing {
                    continue;
                }
                if others.iter().any(|other| other.given[card] != Given::All)
                    || leader.is_some_and(|leader| leader.given[card] == Given::Nothing)
                {
                    return Ok(Some(card));
                }
                self.begin(flight, card, true)?;
            }
            for card in 0..flight.given.len() {
                if flight.given[card] == Given::Writes
                    && self.plans[flight.plan.0][flight.lane].is_done_with(card, flight.sent)
                    && leader.is_none_or(|leader| leader.given[card] == Given::All)
                {
                    self.end(flight, card)?;
                }
            }
            if is_last {
                return Ok(flight.given.iter().position(|&given| given != Given::All));
            }

            let (own, other) = own_and_other(&mut self.plans[flight.plan.0], flight.lane);
            let sent = leader.map_or(usize::MAX, |leader| leader.sent);
            let leader =
                other.filter(|_| flight.overlaps).map(|prepared| Leader { prepared, sent });
            let Lane { cards, throttle, .. } = &mut self.lanes[flight.lane];
            let lane = (Cards { open: cards, links: self.links }, throttle);
            if let Some(card) =
                own.submit(flight.sent, lane, flight.step, leader, self.launchers)?
            {
                return Ok(Some(card));
            }
            flight.sent += 1;
        }
    }

    /// Sends the job's writes to a card, after those of all earlier jobs. Only a job that `replays`
    /// its plan's graphs can leave them to couriers.
    pub(crate) fn begin(&mut self, flight: &mut Flight, card: usize, replays: bool) -> Result<()> {
        let (lane, other) = own_and_other(self.lanes, flight.lane);
        let own = &lane.cards[card];
        if let Some(other) = other.filter(|_| flight.changes_lane) {
            own.stream
                .wait_for(if flight.overlaps { &other.written } else { &other.ended }.on(card))?;
            own.take_inputs_from(&other.cards[card])?;
        }
        let forms = &mut self.plans[flight.plan.0];
        flight.send_writes(
            card,
            own,
            forms[flight.lane].couriers.get_mut(card).filter(|_| replays),
        )?;
        if forms.len() > 1 { own.stream.record(lane.written.on(card)) } else { Ok(()) }
    }

    /// The card must have been given all of the job before it.
    pub(crate) fn end(&mut self, flight: &mut Flight, card: usize) -> Result<()> {
        let (lane, other) = own_and_other(self.lanes, flight.lane);
        let own = &lane.cards[card];
        if let Some(other) = other.filter(|_| flight.overlaps) {
            own.stream.wait_for(other.ended.on(card))?;
        }
        flight.send_reads(card, own)?;
        if self.plans[flight.plan.0].len() > 1 {
            own.stream.record(lane.ended.on(card))
        } else {
            Ok(())
        }
    }
}

/// Of one item, or two.
fn own_and_other<T>(items: &mut [T], own: usize) -> (&mut T, Option<&T>) {
    let (first, second) = items.split_at_mut(1);
    if own == 0 { (&mut first[0], second.first()) } else { (&mut second[0], first.first()) }
}
