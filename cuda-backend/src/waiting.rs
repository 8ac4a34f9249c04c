//! How the host waits for cards.
//!
//! It never blocks in the driver: on a sound card that waits for a failed one, that would not end.

use std::time::{Duration, Instant};

use laguna_device::DeviceError;

use crate::Result;
use crate::card::OpenCard;
use crate::driver::Event;
use crate::nccl::Nccl;

/// A decode step ends within this, and a sleep would add a noticeable share to it.
const SPIN: Duration = Duration::from_millis(50);
const NAP: Duration = Duration::from_micros(200);
/// No step takes nearly this long. A link that drops NCCL's traffic reports no error.
const PATIENCE: Duration = Duration::from_secs(300);

/// The cards, and NCCL if it is their transport.
#[derive(Clone, Copy)]
pub(crate) struct Rig<'a> {
    pub cards: &'a [OpenCard],
    pub nccl: Option<&'a Nccl>,
}

impl Rig<'_> {
    /// `events` has one for each card. All are polled, as that is how a failure shows.
    pub(crate) fn wait(self, events: &[Event], awaited: impl Fn(usize) -> bool) -> Result<()> {
        let started = Instant::now();
        loop {
            let mut unfinished = None;
            for (card, event) in events.iter().enumerate() {
                if !event.is_done()? && awaited(card) {
                    unfinished = unfinished.or(Some(self.cards[card].stream.context.id));
                }
            }
            let Some(id) = unfinished else { return Ok(()) };
            let waited = started.elapsed();
            if waited < SPIN {
                std::thread::yield_now();
            } else if waited < PATIENCE {
                self.nccl.map_or(Ok(()), Nccl::healthy)?;
                std::thread::sleep(NAP);
            } else {
                let advice = self.nccl.map_or("", |_| "; LAGUNA_CUDA_TRANSPORT=host avoids NCCL");
                return Err(DeviceError::new(format!(
                    "CUDA card {id} has not finished a step in {PATIENCE:?}{advice}"
                )));
            }
        }
    }
}

pub(crate) fn event_for_each(cards: &[OpenCard]) -> Result<Vec<Event>> {
    cards.iter().map(|card| Event::new(&card.stream)).collect()
}

/// Keeps the host fewer than 1,024 commands ahead of each card, where a launch starts to block.
pub(crate) struct Throttle {
    /// For each batch in turn, an event for each card.
    ends: Vec<Vec<Event>>,
    /// For each card.
    commands: Vec<usize>,
}

impl Throttle {
    const BATCH: usize = 128;
    const BATCHES: usize = 5;

    pub(crate) fn new(cards: &[OpenCard]) -> Result<Self> {
        let ends = (0..Self::BATCHES).map(|_| event_for_each(cards)).collect::<Result<_>>()?;
        Ok(Self { ends, commands: vec![0; cards.len()] })
    }

    /// Notes that the card has been given more commands, and waits if it has too many.
    pub(crate) fn count(&mut self, rig: Rig, card: usize, commands: usize) -> Result<()> {
        let batch = self.commands[card] / Self::BATCH;
        self.commands[card] += commands;
        if self.commands[card] / Self::BATCH > batch {
            let ends = &self.ends[batch % Self::BATCHES];
            rig.wait(ends, |other| other == card)?;
            rig.cards[card].stream.record(&ends[card])?;
        }
        Ok(())
    }
}
