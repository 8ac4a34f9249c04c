//! A thread for each card, so that all start their graphs together. NCCL can also deadlock when one
//! thread launches several ranks'.

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender, TryRecvError};
use std::time::{Duration, Instant};

use laguna_device::DeviceError;

use crate::Result;
use crate::card::OpenCard;
use crate::driver::Graph;

/// Longer than a decode step. Waking a thread takes tens of microseconds, and all cards would wait.
const SPIN: Duration = Duration::from_millis(50);

pub(crate) struct Launchers {
    graphs: Vec<Sender<Arc<Graph>>>,
    outcomes: Receiver<Result<()>>,
    spin: Duration,
}

impl Launchers {
    pub(crate) fn new(cards: &[OpenCard]) -> Result<Self> {
        // Spinning must leave processors for the engine and the server.
        let processors = std::thread::available_parallelism().map_or(1, usize::from);
        let spin = if processors >= cards.len() + 3 { SPIN } else { Duration::ZERO };
        let (report, outcomes) = mpsc::channel();
        let start = |(index, card): (usize, &OpenCard)| {
            let (sender, graphs) = mpsc::channel::<Arc<Graph>>();
            let (stream, report) = (Arc::downgrade(&card.stream), report.clone());
            let launch = move || {
                while let Some(graph) = receive(&graphs, spin) {
                    let outcome = stream.upgrade().map_or(Ok(()), |stream| stream.replay(&graph));
                    // Only its owner may be the one to free it.
                    drop(graph);
                    let _ = report.send(outcome);
                }
            };
            let thread = std::thread::Builder::new().name(format!("cuda-launcher-{index}"));
            let started = thread.spawn(launch).map(|_| sender);
            started.map_err(|error| DeviceError::new(format!("cannot start a thread: {error}")))
        };
        Ok(Self {
            graphs: cards.iter().enumerate().map(start).collect::<Result<_>>()?,
            outcomes,
            spin,
        })
    }

    /// Launches a graph on each card, and returns when all are launched.
    pub(crate) fn replay(&self, graphs: &[Arc<Graph>]) -> Result<()> {
        for (launcher, graph) in self.graphs.iter().zip(graphs) {
            launcher.send(Arc::clone(graph)).expect("a launcher lives as long as its sender");
        }
        let outcome = |_| receive(&self.outcomes, self.spin).expect("a launcher does not panic");
        graphs.iter().map(outcome).fold(Ok(()), Result::and)
    }
}

/// `None` once all senders are gone.
fn receive<T>(receiver: &Receiver<T>, spin: Duration) -> Option<T> {
    let started = Instant::now();
    while started.elapsed() < spin {
        match receiver.try_recv() {
            Err(TryRecvError::Empty) => std::thread::yield_now(),
            outcome => return outcome.ok(),
        }
    }
    receiver.recv().ok()
}
