//! What each launch of a step keeps busy, and for how long.

use super::experts::{share_missed, share_touched};
use super::{Assumptions, OffloadAssumptions};
use crate::plan::{
    Admit, Attention, Cost, Exchange, Family, Kernel, Matmul, Plan, StepShape, Stretch, Sum,
};

/// A mailbox's words carry a tag, so three words that must keep every bit travel in four.
const TAGGED_SIZE: f64 = 4.0 / 3.0;

/// A plan as the first card of each stage sees it. That card also samples; the others keep step
/// with it, and have no more to do.
#[derive(Clone, Debug)]
pub(super) struct Step {
    pub shape: StepShape,
    /// Each with its card.
    launches: Vec<(usize, Kernel)>,
}

impl Step {
    pub(super) fn of(plan: &Plan, tensor: u32) -> Self {
        let is_first = |card: &usize| card.is_multiple_of(tensor as usize);
        let launches = plan.launches.iter().filter_map(|launch| {
            let card = match &launch.kernel {
                Kernel::Exchange(exchange) => exchange.destinations.iter().map(|to| to.0).min()?,
                _ => launch.card,
            };
            is_first(&card).then(|| (card, launch.kernel.clone()))
        });
        Self { shape: plan.shape, launches: launches.collect() }
    }
}

/// The two parts of a card that can work at the same time.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Unit {
    Compute,
    Link,
}

#[derive(Clone, Copy, Debug)]
pub(super) struct Task<'a> {
    pub card: usize,
    pub unit: Unit,
    pub seconds: f64,
    /// The launch, if it is all of one.
    pub kernel: Option<&'a Kernel>,
}

/// One sequence's step through a plan.
#[derive(Clone, Copy)]
pub(super) struct Pass<'a> {
    pub assumed: &'a Assumptions,
    pub step: &'a Step,
    /// The active ones, which end at position `context`.
    pub rows: u32,
    pub context: u32,
}

/// What the last launch that prefetched has left in L2.
#[derive(Default)]
struct Prefetched<'a> {
    stretches: &'a [Stretch],
    seconds_saved_per_byte: f64,
}

impl<'a> Pass<'a> {
    /// In order. Which they are depends only on the plan.
    pub(super) fn tasks(self) -> Vec<Task<'a>> {
        let (mut tasks, mut prefetched) = (Vec::new(), Prefetched::default());
        // Of the card's work since the last admission, and of the CPU's that the card's may hide in.
        let (mut computed, mut hiding) = (0.0, 0.0);
        for &(card, ref kernel) in &self.step.launches {
            let part = |(unit, seconds)| Task { card, unit, seconds, kernel: None };
            let (unit, seconds) = match kernel {
                Kernel::Sum(sum) if sum.family == Family::Prefill => {
                    tasks.extend(self.copied_sum(sum).map(part));
                    continue;
                }
                Kernel::Sum(sum) => {
                    let bytes = f64::from(4 * sum.width + sum.received_bytes_per_row());
                    (Unit::Link, self.assumed.decode_link.time(f64::from(self.rows) * bytes))
                }
                Kernel::Exchange(exchange) => (Unit::Link, self.exchange(exchange, card)),
                Kernel::Admit(admit) => {
                    let seconds;
                    (seconds, hiding) = self.admit(admit, std::mem::take(&mut computed));
                    (Unit::Compute, seconds)
                }
                Kernel::Matmul(matmul) if matmul.is_later_wave() => {
                    (Unit::Compute, self.assumed.launch_seconds.value)
                }
                Kernel::Matmul(matmul) => {
                    let seconds = self.matmul(kernel, matmul, &prefetched);
                    let hidden = if matmul.experts.is_some() { seconds.min(hiding) } else { 0.0 };
                    hiding -= hidden;
                    (Unit::Compute, seconds - hidden)
                }
                Kernel::Attention(attention) => (Unit::Compute, self.attention(kernel, attention)),
                _ => (Unit::Compute, self.launch(kernel.cost(self.context), 0.0, None)),
            };
            computed += if matches!(kernel, Kernel::Admit(_)) { 0.0 } else { seconds };
            let stretches = match kernel {
                Kernel::Sum(sum) => &sum.terms[0].prefetch[..],
                Kernel::Attention(attention) => &attention.prefetch,
                _ => &[],
            };
            if !stretches.is_empty() {
                prefetched = self.prefetch(stretches, seconds);
            }
            tasks.push(Task { kernel: Some(kernel), ..part((unit, seconds)) });
        }
        tasks
    }

    /// The share of the plan's rows that is active.
    fn fullness(self) -> f64 {
        f64::from(self.rows) / f64::from(self.step.shape.rows)
    }

    fn reading(self, bytes: f64) -> f64 {
        bytes / (self.assumed.card.bytes_per_second * self.assumed.bandwidth_share.value)
    }

    /// A launch is bound by memory or by arithmetic. `cost` is for all of the plan's rows.
    fn launch(self, cost: Cost, seconds_saved: f64, rounded_share: Option<f64>) -> f64 {
        let Assumptions { card, compute_share, launch_seconds, .. } = self.assumed;
        let values = cost.value_bytes as f64 * self.fullness();
        let reading = self.reading((cost.weight_bytes + cost.cache_bytes) as f64 + values);
        let rate = card.flops_per_second * rounded_share.unwrap_or(compute_share.value);
        let computing = cost.flops as f64 * self.fullness() / rate;
        launch_seconds.value + computing.max(reading - seconds_saved)
    }

    fn matmul(self, kernel: &Kernel, matmul: &Matmul, prefetched: &Prefetched) -> f64 {
        let touched = matmul.experts.map(|it| share_touched(self.rows, it.top_k, it.routed));
        let weight_bytes = matmul.weight_bytes(touched.unwrap_or(0.0));
        let mut cost = Cost { weight_bytes, ..kernel.cost(self.context) };
        let saved = prefetched.seconds_saved_per_byte * bytes_among(matmul, prefetched.stretches);
        if matmul.narrowed.is_none() {
            return self.launch(cost, saved, None);
        }
        // A launch before it turns the input into 16 bits, of which it then reads half the bytes.
        let (rows, width) = (matmul.rows, u64::from(matmul.input.width));
        let reads_pairs = matmul.experts.is_some_and(|experts| experts.input_is_pairs);
        let inputs = if reads_pairs { rows.total() } else { rows.capacity };
        let narrowing = Cost { value_bytes: 6 * width * u64::from(inputs), ..Cost::default() };
        cost.value_bytes -= 2 * width * u64::from(rows.total());
        self.launch(narrowing, 0.0, None)
            + self.launch(cost, saved, Some(self.assumed.rounded_matmul_share.value))
    }

    /// Its seconds, given those that the card has `computed` since the one before; and those of them
    /// in which the card is free for the layer's hits. The first wave is charged for all misses.
    fn admit(self, admit: &Admit, computed: f64) -> (f64, f64) {
        let OffloadAssumptions { hit_rate, card_fetches, .. } = self.assumed.offload;
        let (offload, layer) = (&self.assumed.offload, &admit.layer);
        let launches = 2.0 * self.assumed.launch_seconds.value;
        if admit.wave > 0 {
            return (launches, 0.0);
        }
        let resident = f64::from(admit.ledger.slots) / f64::from(admit.ledger.entries);
        let one_row = f64::from(admit.top_k) / f64::from(layer.experts);
        let is_streamed = admit.is_foreseen && admit.streams(self.rows);
        let missed = match is_streamed {
            true => 1.0 - resident,
            false => share_missed(self.rows, one_row, resident, hit_rate.value),
        };
        let bytes = missed * f64::from(layer.experts) * layer.expert_bytes as f64;
        let round_trip = offload.round_trip_seconds.value;
        if admit.cpu_computes || (offload.cpu_computes && self.step.shape.family == Family::Decode)
        {
            let on_cpu = bytes / offload.cpu_bytes_per_second.value;
            return (round_trip + on_cpu, on_cpu);
        }
        let copying = bytes / offload.copy_bytes_per_second.value;
        let seconds = match card_fetches {
            true if is_streamed => 2.0 * launches + (copying - computed).max(0.0),
            true => launches + copying,
            false => round_trip + copying,
        };
        (seconds, 0.0)
    }

    pub(super) fn attention(self, kernel: &Kernel, attention: &Attention) -> f64 {
        if !kernel.runs_at(self.context) {
            return 0.0;
        }
        // In prefill the tiles pass over the keys together, and find them in L2.
        let readings = match attention.family {
            Family::Decode => self.rows.div_ceil(attention.tile_rows),
            Family::Prefill => 1,
        };
        // A row sees only the keys up to its own.
        let flops = kernel.cost(self.context.saturating_sub(self.rows / 2)).flops;
        let cost = Cost { flops, ..kernel.cost_for(self.context, readings) };
        let rounded = attention.rounded.then_some(self.assumed.rounded_attention_share.value);
        self.launch(cost, 0.0, rounded)
    }

    fn exchange(self, exchange: &Exchange, receiver: usize) -> f64 {
        let others = exchange.sources.iter().filter(|piece| piece.card != receiver);
        let pieces = others.map(|piece| 4.0 * f64::from(piece.words) * self.fullness());
        let (written, read) = (pieces.clone().fold(0.0, f64::max), pieces.sum::<f64>());
        match self.step.shape.family {
            Family::Decode => self.assumed.decode_link.time(TAGGED_SIZE * (written + read)),
            Family::Prefill => self.assumed.prefill_link.time(read),
        }
    }

    /// A card packs its part, gets the parts of its share, adds those, gets the other shares, and
    /// adds the residual to them.
    fn copied_sum(self, sum: &Sum) -> [(Unit, f64); 5] {
        let (row, share) = (4 * sum.width, 4 * sum.share_words());
        let shares = share * sum.terms.len() as u32;
        let launch = |row_bytes: u32| {
            let value_bytes = u64::from(row_bytes) * u64::from(sum.rows.total());
            (Unit::Compute, self.launch(Cost { value_bytes, ..Cost::default() }, 0.0, None))
        };
        let received = f64::from(self.rows) * f64::from(sum.received_bytes_per_row());
        let hop = (Unit::Link, self.assumed.prefill_link.time(received) / 2.0);
        [launch(row + shares), hop, launch(shares + share), hop, launch(shares + 2 * row)]
    }

    /// No more arrives than L2 holds, and no more time is saved than the launch has `waited`.
    fn prefetch(self, stretches: &'a [Stretch], waited: f64) -> Prefetched<'a> {
        let bytes: f64 = stretches.iter().map(|stretch| f64::from(stretch.bytes)).sum();
        let kept = bytes.min(self.assumed.card.l2_bytes.into());
        let saved = (self.assumed.prefetch_share.value * self.reading(kept)).min(waited);
        Prefetched { stretches, seconds_saved_per_byte: saved / bytes }
    }
}

/// The bytes of `stretches` that are weights of the matmul.
fn bytes_among(matmul: &Matmul, stretches: &[Stretch]) -> f64 {
    let mut bytes = 0;
    for part in &matmul.weights.parts {
        let layout = part.format.row_layout(matmul.weights.columns);
        let last_expert = part.offset + (part.experts.len() as u64 - 1) * part.expert_stride;
        let end = last_expert + layout.matrix_bytes(part.rows.len() as u32);
        for stretch in stretches.iter().filter(|stretch| stretch.buffer == part.buffer) {
            let shared_end = end.min(stretch.offset + u64::from(stretch.bytes));
            bytes += shared_end.saturating_sub(part.offset.max(stretch.offset));
        }
    }
    bytes as f64
}
