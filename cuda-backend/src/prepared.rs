//! A plan that is bound to the cards' kernels and buffers, and the ways to submit it.

use std::collections::{BTreeSet, HashMap};
use std::sync::Arc;

use laguna_compiler::plan::{Family, Plan, Rows};
use laguna_compiler::step::Header;

use crate::Result;
use crate::actions::{self, Action, Work};
use crate::card::{self, OpenCard};
use crate::cubins::Cubins;
use crate::driver::{Event, Graph};
use crate::launchers::Launchers;
use crate::links::{Courier, Links, PlanMailboxes, Relay};
use crate::waiting::{Cards, Throttle};

/// What the host knows of a step.
#[derive(Clone, Copy)]
pub(crate) struct Step {
    /// Positions of the longest sequence.
    pub context: u32,
    /// Without it, all rows are taken to be active.
    pub header: Option<Header>,
}

impl Step {
    /// What a graph must be ready for.
    const ANY: Self = Self { context: u32::MAX, header: None };

    fn active(self, rows: Rows) -> usize {
        let count = |header: Header| if rows.outputs { header.outputs } else { header.rows };
        (self.header.map_or(rows.capacity, count) * rows.slots) as usize
    }
}

enum Replay {
    /// Launch by launch: in prefill the kernels take far longer than launching them.
    Direct,
    /// One graph on the first card's stream, as events order work only within a graph.
    Joint(Graph),
    /// With mailboxes or NCCL: for each of the device's cards, its graph.
    PerCard(Vec<Arc<Graph>>),
}

pub(crate) struct Prepared {
    replay: Replay,
    actions: Vec<Action>,
    /// For each launch, the context beyond which it has work.
    first_keys: Vec<u32>,
    relay: Relay,
    mailboxes: PlanMailboxes,
    /// If its graphs make a job's writes and reads, one for each card.
    pub couriers: Vec<Courier>,
    /// See [`actions::cache_turns`]; and for each action that is waited for, the event after it.
    cache_turns: HashMap<usize, usize>,
    cache_marks: HashMap<usize, Event>,
    /// The cards that have a part in it.
    used: BTreeSet<usize>,
    /// For each of the device's cards, how many actions there are up to its last.
    ends: Vec<usize>,
}

/// The job before, where it runs the same plan on the cards' other streams.
#[derive(Clone, Copy)]
pub(crate) struct Leader<'a> {
    pub prepared: &'a Prepared,
    /// How many of its actions the cards have been given.
    pub sent: usize,
}

/// For each card that has a part in a launch, the events before and after it.
pub(crate) type Stopwatch = Vec<(Event, Event)>;

impl Prepared {
    /// The cards must be idle, and again before it runs. Adds the kernels that it loads to `objects`.
    pub(crate) fn new(
        plan: &Plan,
        cards: &mut [OpenCard],
        links: &Links,
        cubins: &Cubins,
        objects: &mut u64,
    ) -> Result<Self> {
        let mut mailboxes = PlanMailboxes::default();
        let mut actions = actions::emit(plan, cards, links, &mut mailboxes)?;
        let mut couriers = Vec::new();
        let (mut first, mut last) = (Vec::new(), Vec::new());
        for (index, card) in cards.iter_mut().enumerate().filter(|_| !mailboxes.is_empty()) {
            let (courier, [before, after]) = Courier::new(card)?;
            couriers.push(courier);
            first.push((index, before));
            last.push((index, after));
        }
        actions.extend(
            [first, last].map(|kernels| Action { launch: 0, work: Work::Kernels(kernels) }),
        );
        *objects += card::load_kernels(cards, cubins)?;
        let mut actions: Vec<Action> =
            actions.into_iter().map(|action| action.bind(cards)).collect::<Result<_>>()?;
        let errands = actions.split_off(actions.len() - 2);

        let decode = plan.shape.family == Family::Decode;
        let relayed = actions.iter().filter_map(|action| match &action.work {
            Work::Relay(transfer) => Some(transfer),
            _ => None,
        });
        let cache_turns =
            if decode { HashMap::new() } else { actions::cache_turns(plan, &actions) };
        let mark = |&action: &usize| {
            Ok((action, Event::new(&cards[plan.launches[actions[action].launch].card].stream)?))
        };
        let end =
            |card| actions.iter().rposition(|it| it.cards().contains(&card)).map_or(0, |at| at + 1);
        let mut prepared = Self {
            replay: Replay::Direct,
            first_keys: plan.launches.iter().map(|launch| launch.kernel.first_key()).collect(),
            relay: Relay::new(relayed, !decode, cards)?,
            mailboxes,
            couriers,
            cache_marks: cache_turns.values().map(mark).collect::<Result<_>>()?,
            cache_turns,
            used: actions.iter().flat_map(Action::cards).collect(),
            ends: (0..cards.len()).map(end).collect(),
            actions,
        };
        if decode && !prepared.actions.is_empty() {
            match prepared.capture(Cards { open: cards, links }, &errands) {
                Ok(replay) => prepared.replay = replay,
                Err(error) => {
                    tracing::warn!("decoding without a CUDA graph, slowly: {error}");
                    prepared.couriers.clear();
                }
            }
            prepared.relay.rewind();
        }
        Ok(prepared)
    }

    /// Such a plan may begin only once all earlier jobs have ended, on every card.
    pub(crate) fn has_mailboxes(&self) -> bool {
        !self.mailboxes.is_empty()
    }

    /// `errands` are the couriers' kernels that come first, and those that come last.
    fn capture(&mut self, cards: Cards, errands: &[Action]) -> Result<Replay> {
        let uses_nccl = self.actions.iter().any(|action| matches!(action.work, Work::Nccl(_)));
        let relay = &mut self.relay;
        let mut all = errands[..1].iter().chain(&self.actions).chain(&errands[1..]);
        let mut record = || all.try_for_each(|action| submit(action, relay, cards, Step::ANY));
        if uses_nccl || !self.mailboxes.is_empty() {
            let mut streams = cards.open.iter().map(|card| &card.stream);
            let recorded =
                streams.try_for_each(|stream| stream.begin_capture()).and_then(|()| record());
            // Whatever has failed, no stream may be left capturing.
            let ended: Vec<_> = cards.open.iter().map(|card| card.stream.end_capture()).collect();
            recorded?;
            let graphs = ended.into_iter().map(|captured| captured?.instantiate().map(Arc::new));
            return graphs.collect::<Result<_>>().map(Replay::PerCard);
        }
        let origin = &cards.open[origin(&self.used)].stream;
        origin.begin_capture()?;
        let recorded = card::fork(cards.open, &self.used)
            .and_then(|()| record())
            .and_then(|()| card::join(cards.open, &self.used));
        let ended = origin.end_capture();
        recorded.and(ended)?.instantiate().map(Replay::Joint)
    }

    /// The actions that a job sends. A replay of its graphs counts as one.
    pub(crate) fn len(&self) -> usize {
        if matches!(self.replay, Replay::Direct) { self.actions.len() } else { 1 }
    }

    /// The cards that have a part in an action; past the last, all of the device's.
    pub(crate) fn cards_of(&self, action: usize) -> BTreeSet<usize> {
        match (&self.replay, self.actions.get(action)) {
            (Replay::Direct, Some(action)) => action.cards(),
            _ => (0..self.ends.len()).collect(),
        }
    }

    /// Whether the card has no part in the actions after those that were `sent`.
    pub(crate) fn is_done_with(&self, card: usize, sent: usize) -> bool {
        sent == self.len() || (matches!(self.replay, Replay::Direct) && sent >= self.ends[card])
    }

    /// Sends an action. If a card has no room for it, or must wait for what the leader has not been
    /// given, it gives that card instead.
    pub(crate) fn submit(
        &mut self,
        index: usize,
        (cards, throttle): (Cards, &mut Throttle),
        step: Step,
        leader: Option<Leader>,
        launchers: &Launchers,
    ) -> Result<Option<usize>> {
        match &self.replay {
            Replay::Direct => {
                let action = &self.actions[index];
                let (among, commands) = action.commands();
                let (own, turn) = (origin(&among), self.cache_turns.get(&index).zip(leader));
                let mark = self.cache_marks.get(&index);
                let commands = commands + usize::from(turn.is_some()) + usize::from(mark.is_some());
                for &card in &among {
                    if !throttle.has_room(card, commands)? {
                        return Ok(Some(card));
                    }
                }
                if let Some((last_use, leader)) = turn {
                    if leader.sent <= *last_use {
                        return Ok(Some(own));
                    }
                    cards.open[own].stream.wait_for(&leader.prepared.cache_marks[last_use])?;
                }
                if step.context > self.first_keys[action.launch] {
                    submit(action, &mut self.relay, cards, step)?;
                }
                mark.map_or(Ok(()), |mark| cards.open[own].stream.record(mark))?;
                among.iter().try_for_each(|&card| throttle.count(cards.open, card, commands))?;
            }
            Replay::Joint(graph) => {
                card::join(cards.open, &self.used)?;
                cards.open[origin(&self.used)].stream.replay(graph)?;
                card::fork(cards.open, &self.used)?;
            }
            Replay::PerCard(graphs) => launchers.replay(graphs)?,
        }
        Ok(None)
    }

    /// Submits the launches one by one, each between events. The cards must be idle.
    pub(crate) fn submit_timed(&mut self, cards: Cards, step: Step) -> Result<Vec<Stopwatch>> {
        // Made beforehand, so that the host keeps ahead of the cards.
        let events = |card: usize| {
            let stream = &cards.open[card].stream;
            Ok((Event::timed(stream)?, Event::timed(stream)?))
        };
        let launches = || self.actions.chunk_by(|a, b| a.launch == b.launch);
        let stopwatch = |launch: &[Action]| launch[0].cards().into_iter().map(events).collect();
        let stopwatches: Vec<Stopwatch> = launches().map(stopwatch).collect::<Result<_>>()?;
        for (launch, stopwatch) in launches().zip(&stopwatches) {
            // An exchange is not charged for the wait until its cards are ready.
            let among = launch[0].cards();
            card::join(cards.open, &among)?;
            card::fork(cards.open, &among)?;
            let timed = || among.iter().map(|&card| &cards.open[card].stream).zip(stopwatch);
            timed().try_for_each(|(stream, (start, _))| stream.record(start))?;
            let mut due = launch.iter().filter(|it| step.context > self.first_keys[it.launch]);
            due.try_for_each(|action| submit(action, &mut self.relay, cards, step))?;
            timed().try_for_each(|(stream, (_, end))| stream.record(end))?;
        }
        Ok(stopwatches)
    }
}

fn origin(cards: &BTreeSet<usize>) -> usize {
    cards.first().copied().unwrap_or(0)
}

fn submit(action: &Action, relay: &mut Relay, cards: Cards, step: Step) -> Result<()> {
    match &action.work {
        Work::Kernels(kernels) => kernels.iter().try_for_each(|(card, (function, call))| {
            let card = &cards.open[*card];
            card.stream.launch(&card.functions[*function], call)
        }),
        Work::Aside(card, (function, call)) => cards.open[*card].launch_aside(*function, call),
        Work::Rejoin(card) => cards.open[*card].rejoin(),
        Work::Relay(transfer) => relay.submit(transfer, step.active(transfer.rows), cards.open),
        Work::Nccl(transfer) => {
            let nccl = cards.links.nccl.as_ref().expect("the transport outlives its plans");
            nccl.submit(transfer, step.active(transfer.rows), cards.open)
        }
    }
}
