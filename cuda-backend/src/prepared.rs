//! A plan that is bound to the cards' kernels and buffers, and the ways to submit it.

use std::collections::BTreeSet;

use laguna_compiler::plan::{Family, Kernel, Plan};
use rayon::ThreadPool;

use crate::Result;
use crate::card::{self, OpenCard};
use crate::cubins::Cubins;
use crate::driver::{Call, Event, Graph};
use crate::nccl::Nccl;
use crate::relay::Relay;
use crate::transfer::Transfer;
use crate::waiting::{Cards, Throttle};

/// One of the plan's launches.
enum Action {
    Compute { card: usize, calls: Vec<(usize, Call)>, kernel: Box<Kernel> },
    Relay(Transfer),
    Nccl(Transfer),
}

impl Action {
    fn cards(&self) -> BTreeSet<usize> {
        match self {
            Self::Compute { card, .. } => [*card].into(),
            Self::Relay(transfer) | Self::Nccl(transfer) => transfer.route.cards(),
        }
    }

    /// The cards that it gives commands, and how many it gives each.
    fn commands(&self) -> (BTreeSet<usize>, usize) {
        let cards = self.cards();
        // An exchange is at most two copies, two records, and a wait for each peer.
        let each = if matches!(self, Self::Compute { .. }) { 1 } else { cards.len() + 3 };
        (cards, each)
    }
}

enum Replay {
    /// Launch by launch: in prefill the kernels take far longer than launching them.
    Direct,
    /// One graph on the first card's stream, as events order work only within a graph.
    Joint(Graph),
    /// With NCCL: for each of the device's cards, its graph.
    PerCard(Vec<Graph>),
}

pub(crate) struct Prepared {
    replay: Replay,
    actions: Vec<Action>,
    relay: Relay,
    /// The cards that have a part in it.
    used: BTreeSet<usize>,
}

/// For each card that has a part in a launch, the events before and after it.
pub(crate) type Stopwatch = Vec<(Event, Event)>;

impl Prepared {
    /// The cards must be idle. Adds the kernels that it loads to `objects`.
    pub(crate) fn new(
        plan: &Plan,
        cards: &mut [OpenCard],
        mut nccl: Option<&mut Nccl>,
        cubins: &Cubins,
        objects: &mut u64,
    ) -> Result<Self> {
        let mut dispatches = Vec::new();
        for launch in &plan.launches {
            if !launch.kernel.crosses_cards() {
                dispatches.push(cards[launch.card].emitter.emit(&launch.kernel));
            }
        }
        *objects += card::load_kernels(cards, cubins)?;

        let decode = plan.shape.family == Family::Decode;
        let (mut actions, mut dispatches) = (Vec::new(), dispatches.iter());
        for launch in &plan.launches {
            actions.push(if let Kernel::Exchange(exchange) = &launch.kernel {
                carry(Transfer::new(exchange, cards), nccl.as_deref_mut(), decode)?
            } else {
                let dispatch = dispatches.next().expect("each kernel has a dispatch");
                let (card, kernel) = (launch.card, Box::new(launch.kernel.clone()));
                let calls = dispatch.iter().map(|it| Ok((it.source, cards[card].bind(it)?)));
                Action::Compute { card, calls: calls.collect::<Result<_>>()?, kernel }
            });
        }
        let relayed = actions.iter().filter_map(|action| match action {
            Action::Relay(transfer) => Some(transfer),
            _ => None,
        });
        let mut prepared = Self {
            replay: Replay::Direct,
            relay: Relay::new(relayed, !decode, cards)?,
            used: actions.iter().flat_map(Action::cards).collect(),
            actions,
        };
        if decode && !prepared.actions.is_empty() {
            match prepared.capture(Cards { open: cards, nccl: nccl.as_deref() }) {
                Ok(replay) => prepared.replay = replay,
                Err(error) => tracing::warn!("decoding without a CUDA graph, slowly: {error}"),
            }
            prepared.relay.rewind();
        }
        Ok(prepared)
    }

    fn capture(&mut self, cards: Cards) -> Result<Replay> {
        if self.actions.iter().any(|action| matches!(action, Action::Nccl(_))) {
            let mut streams = cards.open.iter().map(|card| &card.stream);
            let begun = streams.try_for_each(|stream| stream.begin_capture());
            let recorded = begun.and_then(|()| self.record(cards));
            // Whatever has failed, no stream may be left capturing.
            let ended: Vec<_> = cards.open.iter().map(|card| card.stream.end_capture()).collect();
            recorded?;
            let graphs = ended.into_iter().map(|captured| captured?.instantiate());
            return graphs.collect::<Result<_>>().map(Replay::PerCard);
        }
        let origin = &cards.open[self.origin()].stream;
        origin.begin_capture()?;
        let recorded = card::fork(cards.open, &self.used)
            .and_then(|()| self.record(cards))
            .and_then(|()| card::join(cards.open, &self.used));
        let ended = origin.end_capture();
        recorded.and(ended)?.instantiate().map(Replay::Joint)
    }

    fn origin(&self) -> usize {
        self.used.first().copied().unwrap_or(0)
    }

    /// Goes on after the launches that were `sent`, and counts them there. It stops early at a card
    /// that has no room for more, and gives that card. `launchers` has a thread for each card.
    pub(crate) fn submit(
        &mut self,
        sent: &mut usize,
        cards: Cards,
        context: u32,
        throttle: &mut Throttle,
        launchers: &ThreadPool,
    ) -> Result<Option<usize>> {
        match &self.replay {
            Replay::Direct => {
                for action in &self.actions[*sent..] {
                    let (among, commands) = action.commands();
                    for &card in &among {
                        if !throttle.has_room(card, commands)? {
                            return Ok(Some(card));
                        }
                    }
                    submit(action, &mut self.relay, cards, context)?;
                    among
                        .iter()
                        .try_for_each(|&card| throttle.count(cards.open, card, commands))?;
                    *sent += 1;
                }
            }
            Replay::Joint(graph) => {
                card::join(cards.open, &self.used)?;
                cards.open[self.origin()].stream.replay(graph)?;
                card::fork(cards.open, &self.used)?;
            }
            // NCCL can deadlock when one thread launches several ranks' graphs. The cards also
            // start together this way.
            Replay::PerCard(graphs) => {
                let streams: Vec<_> = cards.open.iter().map(|card| &card.stream).collect();
                let launch = |card: usize| streams[card].replay(&graphs[card]);
                launchers
                    .broadcast(|thread| launch(thread.index()))
                    .into_iter()
                    .collect::<Result<()>>()?;
            }
        }
        Ok(None)
    }

    fn record(&mut self, cards: Cards) -> Result<()> {
        self.actions.iter().try_for_each(|action| submit(action, &mut self.relay, cards, u32::MAX))
    }

    /// Submits the launches one by one, each between events. The cards must be idle.
    pub(crate) fn submit_timed(&mut self, cards: Cards, context: u32) -> Result<Vec<Stopwatch>> {
        // Made beforehand, so that the host keeps ahead of the cards.
        let events = |card: usize| {
            let stream = &cards.open[card].stream;
            Ok((Event::timed(stream)?, Event::timed(stream)?))
        };
        let stopwatch = |action: &Action| action.cards().into_iter().map(events).collect();
        let stopwatches: Vec<Stopwatch> =
            self.actions.iter().map(stopwatch).collect::<Result<_>>()?;
        for (action, stopwatch) in self.actions.iter().zip(&stopwatches) {
            // An exchange is not charged for the wait until its cards are ready.
            let among = action.cards();
            card::join(cards.open, &among)?;
            card::fork(cards.open, &among)?;
            let timed = || among.iter().map(|&card| &cards.open[card].stream).zip(stopwatch);
            timed().try_for_each(|(stream, (start, _))| stream.record(start))?;
            submit(action, &mut self.relay, cards, context)?;
            timed().try_for_each(|(stream, (_, end))| stream.record(end))?;
        }
        Ok(stopwatches)
    }
}

/// Chooses a transfer's transport.
fn carry(transfer: Transfer, nccl: Option<&mut Nccl>, decode: bool) -> Result<Action> {
    match (nccl, transfer.ranks()) {
        (Some(nccl), Some(ranks)) => nccl.connect(ranks).map(|()| Action::Nccl(transfer)),
        // NCCL holds a sender until its receiver is ready, which would keep a pipeline's stages from
        // working on different chunks of a prompt.
        (Some(_), None) if decode => Ok(Action::Nccl(transfer)),
        _ => Ok(Action::Relay(transfer)),
    }
}

fn submit(action: &Action, relay: &mut Relay, cards: Cards, context: u32) -> Result<()> {
    match action {
        Action::Compute { kernel, .. } if !kernel.runs_at(context) => Ok(()),
        Action::Compute { card, calls, .. } => {
            let card = &cards.open[*card];
            calls
                .iter()
                .try_for_each(|(index, call)| card.stream.launch(&card.functions[*index], call))
        }
        Action::Relay(transfer) => relay.submit(transfer, cards.open),
        Action::Nccl(transfer) => {
            cards.nccl.expect("the transport outlives its plans").submit(transfer, cards.open)
        }
    }
}
