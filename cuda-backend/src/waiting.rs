//! How the host waits for cards.
//!
//! It never blocks in the driver: on a sound card that waits for a failed one, that would not end.

use std::time::{Duration, Instant};

use laguna_device::{Deadline, DeviceError};

use crate::Result;
use crate::card::OpenCard;
use crate::driver::Event;
use crate::links::{IF_IT_HANGS, Links, Nccl, Transport};

/// A decode step ends within this, and a sleep would add a noticeable share to it.
const SPIN: Duration = Duration::from_millis(50);
const NAP: Duration = Duration::from_micros(200);

/// The cards of a lane, and how they are joined.
#[derive(Clone, Copy)]
pub(crate) struct Cards<'a> {
    pub open: &'a [OpenCard],
    pub links: &'a Links,
}

/// Polls until `busy` names no card, of those with these `ids`. A link that drops NCCL's traffic
/// reports no error, so only the deadline ends that wait.
pub(crate) fn wait(
    (ids, links): (&[usize], &Links),
    deadline: &Deadline,
    mut busy: impl FnMut() -> Result<Option<usize>>,
) -> Result<()> {
    let (started, mut straggler) = (Instant::now(), 0);
    let mut is_done = || {
        let Some(card) = busy()? else { return Ok(true) };
        straggler = card;
        if started.elapsed() < SPIN {
            std::thread::yield_now();
        } else {
            links.nccl.as_ref().map_or(Ok(()), Nccl::healthy)?;
            std::thread::sleep(NAP);
        }
        Ok(false)
    };
    let ended = deadline.wait(|_| is_done().map(|is_done| is_done.then_some(())).transpose());
    ended.unwrap_or_else(|| {
        let overdue = DeviceError::overdue(&format!("CUDA card {}", ids[straggler]));
        let advice = match (links.decode, links.prefill) {
            (Transport::Host, Transport::Host) => return Err(overdue),
            (Transport::Nccl, _) | (_, Transport::Nccl) => format!("NCCL; or {IF_IT_HANGS}"),
            _ => "mailboxes".into(),
        };
        Err(DeviceError::new(format!("{overdue}; LAGUNA_CUDA_TRANSPORT=host avoids {advice}")))
    })
}

/// An event on each card.
pub(crate) struct Milestone(Vec<Event>);

impl Milestone {
    pub(crate) fn new(cards: &[OpenCard]) -> Result<Self> {
        cards.iter().map(|card| Event::new(&card.stream)).collect::<Result<_>>().map(Self)
    }

    /// Puts it after all that the cards have been given so far.
    pub(crate) fn set(&self, cards: &[OpenCard]) -> Result<()> {
        cards.iter().zip(&self.0).try_for_each(|(card, event)| card.stream.record(event))
    }

    pub(crate) fn on(&self, card: usize) -> &Event {
        &self.0[card]
    }

    /// The first card that has not reached it. All are polled, as that is how a failure shows.
    pub(crate) fn straggler(&self) -> Result<Option<usize>> {
        let mut first = None;
        for (card, event) in self.0.iter().enumerate() {
            if !event.is_done()? {
                first = first.or(Some(card));
            }
        }
        Ok(first)
    }
}

/// Keeps the host fewer than 1,024 commands ahead of each card, where a launch starts to block.
pub(crate) struct Throttle {
    /// The ends of the last few batches of commands, in turn.
    ends: Vec<Milestone>,
    /// For each card.
    commands: Vec<usize>,
}

impl Throttle {
    const BATCH: usize = 128;
    const BATCHES: usize = 5;

    pub(crate) fn new(cards: &[OpenCard]) -> Result<Self> {
        let ends = (0..Self::BATCHES).map(|_| Milestone::new(cards)).collect::<Result<_>>()?;
        Ok(Self { ends, commands: vec![0; cards.len()] })
    }

    /// The event that is to end the card's batch, if so many more commands complete it.
    fn end_after(&self, card: usize, commands: usize) -> Option<&Event> {
        let batch = self.commands[card] / Self::BATCH;
        let completes = (self.commands[card] + commands) / Self::BATCH > batch;
        completes.then(|| &self.ends[batch % Self::BATCHES].0[card])
    }

    pub(crate) fn has_room(&self, card: usize, commands: usize) -> Result<bool> {
        self.end_after(card, commands).map_or(Ok(true), Event::is_done)
    }

    /// Notes that the card has been given the commands that it had room for.
    pub(crate) fn count(&mut self, cards: &[OpenCard], card: usize, commands: usize) -> Result<()> {
        self.end_after(card, commands).map_or(Ok(()), |end| cards[card].stream.record(end))?;
        self.commands[card] += commands;
        Ok(())
    }
}
