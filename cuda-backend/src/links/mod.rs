//! How values get from card to card. Every transport gives the same bits.

pub(crate) mod choice;
mod courier;
mod mailboxes;
mod nccl;
mod nccl_api;
mod near;
mod relay;
mod transfer;
mod trial;

use std::sync::atomic::Ordering;

pub(crate) use courier::{Courier, Delivery};
use laguna_compiler::plan::Family;
use laguna_device::DeviceError;
pub(crate) use mailboxes::PlanMailboxes;
pub(crate) use nccl::{IF_IT_HANGS, Nccl};
pub(crate) use near::pinned_near;
pub(crate) use relay::Relay;
pub(crate) use transfer::{Route, Transfer};
pub use trial::{Timing, Trial};

use crate::Result;
use crate::card::OpenCard;
use crate::driver::Pinned;

/// A way for cards to exchange values.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Transport {
    /// Kernels write to mailboxes in one another's memory. For decode only.
    Peer,
    /// Kernels write to mailboxes in host memory. For decode only.
    Mailbox,
    /// NVIDIA's library of collectives.
    Nccl,
    /// Copies through pinned host memory, ordered by events.
    #[default]
    Host,
}

impl Transport {
    /// The plain one first.
    pub const ALL: [Self; 4] = [Self::Host, Self::Mailbox, Self::Peer, Self::Nccl];

    /// As `LAGUNA_CUDA_TRANSPORT` names it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Peer => "peer",
            Self::Mailbox => "mailbox",
            Self::Nccl => "nccl",
            Self::Host => "host",
        }
    }

    pub(crate) fn has_mailboxes(self) -> bool {
        matches!(self, Self::Peer | Self::Mailbox)
    }
}

/// The cards that exchange values in a layout: the first `tensor * pipeline`, stage by stage.
#[derive(Clone, Copy)]
pub(crate) struct Groups {
    pub tensor: usize,
    pub pipeline: usize,
}

impl Groups {
    fn cards(self) -> usize {
        self.tensor * self.pipeline
    }

    fn stages(self) -> impl Iterator<Item = Vec<usize>> {
        (0..self.pipeline)
            .map(move |stage| (stage * self.tensor..(stage + 1) * self.tensor).collect())
    }

    /// Each sender and receiver: any two cards of a stage, and a card and its like in the next.
    fn pairs(self) -> impl Iterator<Item = (usize, usize)> {
        let all =
            (0..self.cards()).flat_map(move |from| (0..self.cards()).map(move |to| (from, to)));
        all.filter(move |&(from, to)| {
            (from != to && from / self.tensor == to / self.tensor) || to == from + self.tensor
        })
    }
}

/// The transports in use, and what they need. They may change only while there is no plan.
#[derive(Default)]
pub(crate) struct Links {
    pub decode: Transport,
    pub prefill: Transport,
    pub nccl: Option<Nccl>,
    /// With mailboxes: a word that ends every kernel's wait. A card that gives up writes one more
    /// than its id there.
    pub alarm: Option<Pinned>,
}

impl Links {
    pub(crate) fn of(&self, family: Family) -> Transport {
        if family == Family::Decode { self.decode } else { self.prefill }
    }

    /// After an alarm, kernels go on without what they waited for, so their results mean nothing.
    pub(crate) fn check_alarm(&self) -> Result<()> {
        match self.alarm.as_ref().map_or(0, |alarm| alarm.first_word().load(Ordering::Relaxed)) {
            0 => Ok(()),
            name => Err(DeviceError::new(format!(
                "CUDA card {} waited in vain for another; LAGUNA_CUDA_TRANSPORT=host avoids mailboxes",
                name - 1
            ))),
        }
    }

    /// Tells all kernels that wait for another card to stop. No plan may run again.
    pub(crate) fn abort(&mut self, transport: Transport) {
        match transport {
            Transport::Nccl => self.nccl.take().into_iter().for_each(Nccl::abort),
            Transport::Peer | Transport::Mailbox => {
                let raise = |alarm: &Pinned| alarm.first_word().store(u32::MAX, Ordering::Relaxed);
                self.alarm.iter().for_each(raise);
            }
            Transport::Host => {}
        }
    }
}

fn repeats_a_card(cards: &[OpenCard]) -> bool {
    let id = |card: &OpenCard| card.stream.context.id;
    (1..cards.len()).any(|index| cards[..index].iter().any(|other| id(other) == id(&cards[index])))
}
