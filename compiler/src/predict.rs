//! Predicted speeds, from plans and a few constants. Nothing here is a measurement: it is for
//! comparing layouts, and for sizing a rig before there is one.

use crate::plan::{Exchange, Kernel, Plan};

/// The share of a card's bandwidth, and of its BF16 tensor-core rate, that kernels are taken to reach.
pub const BANDWIDTH_SHARE: f64 = 0.75;
/// Activations go in as two BF16 parts, so half of the rate is the most that there is.
pub const COMPUTE_SHARE: f64 = 0.25;
/// What a launch costs even if it does nothing, in a replayed graph.
pub const LAUNCH_SECONDS: f64 = 3e-6;
/// The host's part of a step.
pub const HOST_SECONDS: f64 = 100e-6;
/// The share of drafts that is accepted, given that those before were.
pub const ACCEPTANCE: f64 = 0.75;

/// A kind of card, by its maker's figures, and how several are joined.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CardModel {
    pub name: &'static str,
    pub memory_bytes: u64,
    pub bytes_per_second: f64,
    /// Dense BF16 with f32 sums.
    pub flops_per_second: f64,
    pub link: Link,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Link {
    pub name: &'static str,
    /// Of one exchange, however small.
    pub seconds: f64,
    /// Into one card.
    pub bytes_per_second: f64,
}

/// The latency is one reported for NCCL between two cards through host memory; the rate is a guess
/// at what is left of a 16 GB/s slot when every byte crosses it twice and the cards contend.
const PCIE: Link = Link { name: "PCIe through host memory", seconds: 39e-6, bytes_per_second: 6e9 };
const NVLINK: Link = Link { name: "NVLink", seconds: 10e-6, bytes_per_second: 200e9 };

const fn card(
    name: &'static str,
    gib: u64,
    gb_per_second: f64,
    tflops: f64,
    link: Link,
) -> CardModel {
    CardModel {
        name,
        memory_bytes: gib << 30,
        bytes_per_second: gb_per_second * 1e9,
        flops_per_second: tflops * 1e12,
        link,
    }
}

/// The first stands in for any card that is not listed.
pub const CARDS: [CardModel; 6] = [
    card("3090", 24, 936.0, 71.0, PCIE),
    card("4090", 24, 1008.0, 165.0, PCIE),
    card("5090", 32, 1792.0, 210.0, PCIE),
    card("A100", 80, 2039.0, 312.0, NVLINK),
    card("H100", 80, 3350.0, 989.0, NVLINK),
    card("H200", 140, 4800.0, 989.0, NVLINK),
];

/// The plans that a prediction rests on.
#[derive(Clone, Copy)]
pub struct Workload<'a> {
    pub cards: usize,
    pub one_row: &'a Plan,
    pub prefill: &'a Plan,
    /// The drafter's pass and the target's pass over its drafts.
    pub speculation: Option<(&'a Plan, &'a Plan)>,
}

/// For one request alone, at one length of context.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Prediction {
    pub context: u32,
    /// For a prompt of the whole context, with nothing cached.
    pub first_token_seconds: f64,
    pub tokens_per_second: f64,
    pub drafted_tokens_per_second: Option<f64>,
}

impl CardModel {
    /// The listed card whose name occurs in `name`.
    pub fn find(name: &str) -> Option<Self> {
        CARDS.into_iter().find(|card| name.to_uppercase().contains(card.name))
    }

    pub fn predict(&self, workload: Workload, context: u32) -> Prediction {
        let seconds = |plan| {
            let mut clocks = vec![0.0; workload.cards];
            self.advance(&mut clocks, plan, context);
            latest(&clocks) + HOST_SECONDS
        };
        // No card waits for a chunk's end before it starts on the next, so stages overlap.
        let mut clocks = vec![0.0; workload.cards];
        let chunk = workload.prefill.shape.rows;
        for chunks in 1..=context.div_ceil(chunk) {
            self.advance(&mut clocks, workload.prefill, context.min(chunks * chunk));
        }
        let drafted = workload.speculation.map(|(draft, verify)| {
            let tokens: f64 = (0..verify.shape.rows).map(|row| ACCEPTANCE.powi(row as i32)).sum();
            tokens / (seconds(draft) + seconds(verify))
        });
        Prediction {
            context,
            first_token_seconds: latest(&clocks) + HOST_SECONDS,
            tokens_per_second: seconds(workload.one_row).recip(),
            drafted_tokens_per_second: drafted,
        }
    }

    /// Moves each card's clock over one step. A launch is bound by memory or by arithmetic.
    fn advance(&self, clocks: &mut [f64], plan: &Plan, context: u32) {
        for launch in plan.launches.iter().filter(|launch| launch.kernel.runs_at(context)) {
            if let Kernel::Exchange(exchange) = &launch.kernel {
                let cards = exchange.sources.iter().map(|piece| piece.card);
                let cards = cards.chain(exchange.destinations.iter().map(|&(card, _)| card));
                let start = cards.clone().map(|card| clocks[card]).fold(0.0, f64::max);
                cards.for_each(|card| clocks[card] = start + self.link.time(exchange));
                continue;
            }
            if let Kernel::Sum(sum) = &launch.kernel {
                let cards = sum.terms.iter().map(|term| term.card);
                let start = cards.clone().map(|card| clocks[card]).fold(0.0, f64::max);
                let bytes = f64::from(sum.received_bytes_per_row()) * f64::from(sum.rows.total());
                let end = start + self.link.seconds + bytes / self.link.bytes_per_second;
                cards.for_each(|card| clocks[card] = end);
                continue;
            }
            let cost = launch.kernel.cost_for(context, 1);
            let bytes = cost.weight_bytes + cost.cache_bytes + cost.value_bytes;
            let reading = bytes as f64 / (self.bytes_per_second * BANDWIDTH_SHARE);
            let computing = cost.flops as f64 / (self.flops_per_second * COMPUTE_SHARE);
            clocks[launch.card] += LAUNCH_SECONDS + reading.max(computing);
        }
    }
}

impl Link {
    fn time(&self, exchange: &Exchange) -> f64 {
        let (receiver, _) = exchange.destinations[0];
        let others = exchange.sources.iter().filter(|piece| piece.card != receiver);
        let received: f64 = others.map(|piece| 4.0 * f64::from(piece.words)).sum();
        self.seconds + received / self.bytes_per_second
    }
}

fn latest(clocks: &[f64]) -> f64 {
    clocks.iter().copied().fold(0.0, f64::max)
}
