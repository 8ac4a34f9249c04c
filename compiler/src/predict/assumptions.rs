//! The constants of the predictions, each with where it comes from.

use std::fmt::{self, Display, Formatter};

use super::{CARDS, CardModel};
use crate::Capabilities;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Source {
    Guess,
    Maker,
    /// By whom, and on what.
    Measured(&'static str),
}

impl Display for Source {
    fn fmt(&self, f: &mut Formatter<'_>) -> fmt::Result {
        match self {
            Self::Guess => f.write_str("a guess"),
            Self::Maker => f.write_str("the maker's figure"),
            Self::Measured(how) => write!(f, "measured {how}"),
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Constant {
    pub value: f64,
    pub source: Source,
}

const fn guess(value: f64) -> Constant {
    Constant { value, source: Source::Guess }
}

/// A way for cards to exchange values.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    /// Of one sum or exchange, however small.
    pub seconds: Constant,
    /// For one card. In decode it counts what the card writes and what it then reads. In prefill
    /// the two overlap, and it counts what the card receives.
    pub bytes_per_second: Constant,
}

impl Link {
    const fn guessed(seconds: f64, bytes_per_second: f64) -> Self {
        Self { seconds: guess(seconds), bytes_per_second: guess(bytes_per_second) }
    }

    pub(super) fn time(self, bytes: f64) -> f64 {
        self.seconds.value + bytes / self.bytes_per_second.value
    }
}

/// Mailboxes in the host's memory, the launch included. Between two cards, NCCL's kernels are
/// reported to take 6 to 11 µs that way. No figure for eight cards is known.
const MAILBOXES: Link = Link::guessed(12e-6, 8e9);
/// Mailboxes in the readers' own memory, which on GeForce cards takes a patched driver.
const PEER_MAILBOXES: Link = Link::guessed(6e-6, 12e9);
/// Narrow slots, or two sockets.
const POOR_MAILBOXES: Link = Link::guessed(25e-6, 4e9);
/// Copy engines, through pinned memory. With eight cards the host's memory then moves 100 GB/s.
const COPIES: Link = Link {
    seconds: Constant {
        value: 39e-6,
        source: Source::Measured("by others, for NCCL between two cards through the host"),
    },
    bytes_per_second: guess(8e9),
};
/// What is left of a 16 GB/s slot when the host itself carries every exchange.
const CARRIED: Link = Link { bytes_per_second: guess(6e9), ..COPIES };
const NVLINK: Link = Link::guessed(10e-6, 200e9);

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Assumptions {
    pub card: CardModel,
    /// The share of the card's bandwidth that kernels reach.
    pub bandwidth_share: Constant,
    /// And of its BF16 rate, where activations go in as two parts and half is the most there is.
    pub compute_share: Constant,
    /// The same for a matmul and for attention that round their operands, and take one product.
    pub rounded_matmul_share: Constant,
    pub rounded_attention_share: Constant,
    /// What a launch costs even if it does nothing, in a replayed graph.
    pub launch_seconds: Constant,
    /// The host's part of a step.
    pub host_seconds: Constant,
    /// The share of their reading time that prefetched weights save.
    pub prefetch_share: Constant,
    /// The share of drafts that is accepted, given that those before were.
    pub acceptance: Constant,
    pub decode_link: Link,
    pub prefill_link: Link,
    pub offload: OffloadAssumptions,
}

/// For experts that live in host memory.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct OffloadAssumptions {
    /// The share of a row's experts that is on a card which holds a quarter of all.
    pub hit_rate: Constant,
    /// From pinned memory to the card.
    pub copy_bytes_per_second: Constant,
    /// What the CPU's kernels read.
    pub cpu_bytes_per_second: Constant,
    /// Where the host must learn a layer's routing before the card can go on.
    pub round_trip_seconds: Constant,
    pub card_fetches: bool,
    /// As if the plans said so.
    pub cpu_computes: bool,
}

impl Assumptions {
    /// For cards of this name.
    pub fn new(name: &str, capabilities: &Capabilities) -> Self {
        let card = CardModel::find(name).unwrap_or(CARDS[0]);
        let (decode_link, prefill_link) = match (capabilities.sums, card.has_nvlink) {
            (false, _) => (CARRIED, CARRIED),
            (true, false) => (MAILBOXES, COPIES),
            (true, true) => (NVLINK, NVLINK),
        };
        Self {
            card,
            bandwidth_share: guess(0.75),
            compute_share: guess(0.25),
            // Of a 3090's 71 TFLOP/s. Marlin is reported to reach 63, and FlashAttention 54.
            rounded_matmul_share: guess(55.0 / 71.0),
            rounded_attention_share: guess(45.0 / 71.0),
            launch_seconds: guess(3e-6),
            host_seconds: guess(100e-6),
            prefetch_share: guess(0.65),
            // The low end of what poolside's acceptance lengths imply, on short greedy prompts.
            acceptance: guess(0.75),
            decode_link,
            prefill_link,
            offload: OffloadAssumptions {
                // llama.cpp's pull request 27861 estimates 81% from another model's traces.
                hit_rate: guess(0.75),
                // Of the 32 GB/s of 16 lanes of PCIe 4.
                copy_bytes_per_second: guess(if card.has_narrow_slot { 12.5e9 } else { 25e9 }),
                // Two channels of DDR5.
                cpu_bytes_per_second: guess(60e9),
                round_trip_seconds: guess(40e-6),
                card_fetches: capabilities.fast.fetches_experts,
                cpu_computes: false,
            },
        }
    }

    #[must_use]
    pub fn with_cpu_computing(self) -> Self {
        Self { offload: OffloadAssumptions { cpu_computes: true, ..self.offload }, ..self }
    }

    /// On a card that holds this share of the experts.
    pub fn hit_rate(&self, resident: f64) -> f64 {
        super::experts::hit_rate(resident, self.offload.hit_rate.value)
    }

    #[must_use]
    pub fn on_a_poor_host(self) -> Self {
        let prefill_link = Link { bytes_per_second: POOR_MAILBOXES.bytes_per_second, ..COPIES };
        Self { decode_link: POOR_MAILBOXES, prefill_link, ..self }
    }

    /// Cards with NVLink have it anyway.
    #[must_use]
    pub fn with_peer_access(self) -> Self {
        if self.card.has_nvlink { self } else { Self { decode_link: PEER_MAILBOXES, ..self } }
    }

    /// As is likely with a long prompt, or at a temperature of 1.
    #[must_use]
    pub fn with_low_acceptance(self) -> Self {
        Self { acceptance: guess(0.6), ..self }
    }
}
