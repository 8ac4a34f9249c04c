//! What the host gives the cards for each launch of a plan.

use std::collections::{BTreeSet, HashMap};

use laguna_compiler::plan::{BufferId, Family, Kernel, Plan, Sum};

use crate::Result;
use crate::card::OpenCard;
use crate::driver::Call;
use crate::kernels::{Across, Dispatch, Stage};
use crate::links::{Links, PlanMailboxes, Transfer, Transport};

/// `K` is a kernel's launch: a [`Dispatch`] until its function is loaded, and then [`Bound`].
pub(crate) struct Action<K = Bound> {
    /// An index into the plan's launches.
    pub launch: usize,
    pub work: Work<K>,
}

pub(crate) enum Work<K> {
    /// On each of these cards, in order. One that waits for other cards is given to all at once.
    Kernels(Vec<(usize, K)>),
    /// On the card's second stream, after what the first has been given so far.
    Aside(usize, K),
    /// The card's first stream waits for that.
    Rejoin(usize),
    Relay(Transfer),
    Nccl(Transfer),
}

/// An index into a card's functions, and how to call it.
pub(crate) type Bound = (usize, Call);

impl Action {
    pub(crate) fn cards(&self) -> BTreeSet<usize> {
        match &self.work {
            Work::Kernels(kernels) => kernels.iter().map(|&(card, _)| card).collect(),
            Work::Aside(card, _) | Work::Rejoin(card) => [*card].into(),
            Work::Relay(transfer) | Work::Nccl(transfer) => transfer.route.cards(),
        }
    }

    /// The cards that it gives commands, and at most how many it gives each.
    pub(crate) fn commands(&self) -> (BTreeSet<usize>, usize) {
        let cards = self.cards();
        let each = match &self.work {
            Work::Kernels(kernels) => kernels.len() / cards.len(),
            Work::Aside(..) | Work::Rejoin(_) => 1,
            // A copy from each peer and a wait for it, two copies out, and two records.
            Work::Relay(_) | Work::Nccl(_) => 2 * cards.len() + 2,
        };
        (cards, each)
    }
}

impl Action<Dispatch> {
    /// The cards must have loaded its functions.
    pub(crate) fn bind(self, cards: &mut [OpenCard]) -> Result<Action> {
        let work = match self.work {
            Work::Kernels(kernels) => {
                let bind =
                    |(card, it): (usize, Dispatch)| Ok((card, (it.source, cards[card].bind(&it)?)));
                Work::Kernels(kernels.into_iter().map(bind).collect::<Result<_>>()?)
            }
            Work::Aside(card, it) => Work::Aside(card, (it.source, cards[card].bind(&it)?)),
            Work::Rejoin(card) => Work::Rejoin(card),
            Work::Relay(transfer) => Work::Relay(transfer),
            Work::Nccl(transfer) => Work::Nccl(transfer),
        };
        Ok(Action { launch: self.launch, work })
    }
}

/// The plan's actions, in order.
pub(crate) fn emit(
    plan: &Plan,
    cards: &mut [OpenCard],
    links: &Links,
    mailboxes: &mut PlanMailboxes,
) -> Result<Vec<Action<Dispatch>>> {
    let (family, mut actions) = (plan.shape.family, Vec::new());
    let transport = links.of(family);
    let carry = |transfer: Transfer| match &links.nccl {
        // NCCL holds a sender until its receiver is ready, which would keep a pipeline's stages from
        // working on different chunks of a prompt.
        Some(_)
            if transport == Transport::Nccl
                && (family == Family::Decode || transfer.route.is_mutual()) =>
        {
            Work::Nccl(transfer)
        }
        _ => Work::Relay(transfer),
    };
    for (index, launch) in plan.launches.iter().enumerate() {
        let works = match &launch.kernel {
            Kernel::Exchange(exchange) if transport.has_mailboxes() => {
                vec![Work::Kernels(mailboxes.exchange(exchange, cards, links)?)]
            }
            Kernel::Exchange(exchange) => vec![carry(Transfer::of_exchange(exchange, cards))],
            Kernel::Sum(sum) if transport.has_mailboxes() => {
                vec![Work::Kernels(mailboxes.sum(sum, cards, links)?)]
            }
            Kernel::Sum(sum) if sum.family == Family::Decode => vec![
                carry(Transfer::of_whole_parts(sum, cards)),
                on_each(sum, cards, |rank| Across::GatheredSum { sum, rank }),
            ],
            Kernel::Sum(sum) => {
                let [parts, results] = Transfer::of_shares(sum, cards).map(carry);
                let [pack, add, unpack] = [Stage::Pack, Stage::Add, Stage::Unpack]
                    .map(|stage| on_each(sum, cards, |rank| Across::Shares { sum, rank, stage }));
                vec![pack, parts, add, results, unpack]
            }
            kernel @ Kernel::Admit(admit) => {
                let card = launch.card;
                let mut dispatches = cards[card].emitter.emit(kernel);
                let aside = dispatches.pop_if(|_| admit.ahead.is_some());
                let own = Work::Kernels(dispatches.into_iter().map(|it| (card, it)).collect());
                let before = admit.is_foreseen.then_some(Work::Rejoin(card));
                before
                    .into_iter()
                    .chain([own])
                    .chain(aside.map(|it| Work::Aside(card, it)))
                    .collect()
            }
            kernel => {
                let dispatches = cards[launch.card].emitter.emit(kernel).into_iter();
                vec![Work::Kernels(dispatches.map(|it| (launch.card, it)).collect())]
            }
        };
        actions.extend(works.into_iter().map(|work| Action { launch: index, work }));
    }
    Ok(actions)
}

fn on_each<'a>(
    sum: &Sum,
    cards: &mut [OpenCard],
    kernel: impl Fn(usize) -> Across<'a>,
) -> Work<Dispatch> {
    let terms = sum.terms.iter().enumerate();
    let emit =
        terms.map(|(rank, term)| (term.card, cards[term.card].emitter.emit_across(kernel(rank))));
    Work::Kernels(emit.collect())
}

/// For each action that is the first to use a shard of the cache, the last that does. Where two
/// steps overlap, the former in the second step must wait for the latter in the first.
pub(crate) fn cache_turns(plan: &Plan, actions: &[Action]) -> HashMap<usize, usize> {
    let mut uses: HashMap<BufferId, (usize, usize)> = HashMap::new();
    for (index, action) in actions.iter().enumerate() {
        let kernel = &plan.launches[action.launch].kernel;
        let bindings = if kernel.crosses_cards() { Vec::new() } else { kernel.bindings() };
        for (buffer, _) in bindings.into_iter().filter(|(id, _)| matches!(id, BufferId::Cache(_))) {
            uses.entry(buffer).or_insert((index, index)).1 = index;
        }
    }
    let mut turns = HashMap::new();
    for (first, last) in uses.into_values() {
        let latest: &mut usize = turns.entry(first).or_default();
        *latest = last.max(*latest);
    }
    turns
}
