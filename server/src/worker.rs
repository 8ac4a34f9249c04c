//! The engine's thread.
//!
//! An engine cannot move between threads, so it is built and driven on this one. Each sequence has
//! a channel for its updates, and dropping the receiver is what cancels it.

use std::collections::HashMap;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::{Duration, Instant};

use laguna_runtime::{Engine, Request, RequestId, Update};
use tokio::sync::mpsc::{Receiver, Sender, channel};
use tokio::sync::{oneshot, watch};

use crate::metrics::Metrics;
use crate::model::Model;
use crate::pairing;
use crate::queue::{Place, Queue};
use crate::recorder::{self, Recorder, Tap};
use crate::text::{Overrides, TextModel};
use crate::watchdog::Watchdog;
use crate::{Error, ModelSource};

/// Shader compilers recurse deeply, and expect more than a spawned thread's usual 2 MiB.
const STACK_BYTES: usize = 16 << 20;

/// One sequence, with where its updates go.
pub(crate) struct Submission {
    request: Request,
    /// An error is the last thing sent.
    updates: Sender<Result<Update, String>>,
    place: Place,
    queued: Instant,
}

pub(crate) struct Updates {
    receiver: Receiver<Result<Update, String>>,
    /// Changes when the engine's thread is stuck, and so can send no error.
    stall: watch::Receiver<()>,
}

impl Updates {
    pub(crate) async fn next(&mut self) -> Result<Update, String> {
        let stopped = || Err("The engine stopped before the answer was complete.".to_owned());
        tokio::select! {
            biased;
            Ok(()) = self.stall.changed() => Err("The device stopped responding.".to_owned()),
            update = self.receiver.recv() => update.unwrap_or_else(stopped),
        }
    }
}

/// The way to the engine's thread.
pub(crate) struct Intake {
    commands: mpsc::Sender<Command>,
    stall: watch::Receiver<()>,
    /// A sequence is in it until the engine starts on it.
    pub(crate) queue: Queue,
}

impl Intake {
    /// The sequence fails if more than `max_unread` of its updates wait to be read.
    pub(crate) fn prepare(&self, request: Request, max_unread: usize) -> (Submission, Updates) {
        let (updates, receiver) = channel(max_unread + 1);
        let place = self.queue.join();
        let submission = Submission { request, updates, place, queued: Instant::now() };
        (submission, Updates { receiver, stall: self.stall.clone() })
    }

    pub(crate) fn submit(&self, submissions: Vec<Submission>) {
        // If the engine is gone, the submissions are dropped and their `Updates` report that.
        self.commands.send(Command::Submit(submissions)).ok();
    }

    /// One that no engine listens to.
    #[cfg(test)]
    pub(crate) fn abandoned() -> Self {
        Self { commands: mpsc::channel().0, stall: watch::channel(()).1, queue: Queue::default() }
    }
}

enum Command {
    /// Sequences that enter the engine together.
    Submit(Vec<Submission>),
    Stop,
}

/// The handle of the engine's thread.
pub(crate) struct Worker {
    commands: mpsc::Sender<Command>,
    ended: oneshot::Receiver<Result<(), Error>>,
    watchdog: Arc<Watchdog>,
    stall: watch::Sender<()>,
}

impl Worker {
    /// Starts loading the model, and calls `on_ready` from the new thread if that succeeds.
    pub(crate) fn spawn(
        source: impl ModelSource,
        overrides: Overrides,
        metrics: Arc<Metrics>,
        recorder: Option<Arc<Recorder>>,
        on_ready: impl FnOnce(Model) + Send + 'static,
    ) -> Result<Self, Error> {
        let (commands, inbox) = mpsc::channel();
        let (report_end, ended) = oneshot::channel();
        let (report_stall, stall) = watch::channel(());
        let intake = Intake { commands: commands.clone(), stall, queue: Queue::default() };
        let watchdog = Arc::new(Watchdog::default());
        let watched = watchdog.clone();
        let load_and_run = move || {
            // The text files come first: a mistake in them should not wait for the weights.
            let text = TextModel::load_with(&source.files().map_err(Error::Load)?, &overrides)?;
            let engine = source.load().map_err(Error::Load)?;
            let limits = engine.limits();
            metrics.announce(limits.draft_width, limits.cache_tokens);
            if text.has_markup && limits.draft_width == 0 && source.drafter_name().is_none() {
                tracing::info!("{}", pairing::hint(source.name()));
            }
            let header = || recorder::header(&engine, &text, &source);
            let tap = recorder.map(|recorder| recorder.start(header())).transpose()?;
            on_ready(Model::new(text, limits, metrics.clone(), intake));
            let sequences = HashMap::new();
            Driver { engine, tap, metrics, watchdog: watched, sequences }.run(&inbox)
        };
        thread::Builder::new()
            .name("engine".to_owned())
            .stack_size(STACK_BYTES)
            .spawn(move || report_end.send(load_and_run()).ok())?;
        Ok(Self { commands, ended, watchdog, stall: report_stall })
    }

    /// Asks the thread to end after its current step, dropping the sequences that it has.
    pub(crate) fn stop(&self) {
        // If nobody listens, the thread has ended already.
        self.commands.send(Command::Stop).ok();
    }

    /// Waits until the engine is gone. Only the first call to finish gets the reason.
    pub(crate) async fn ended(&mut self) -> Result<(), Error> {
        if self.ended.is_terminated() {
            return Ok(());
        }
        (&mut self.ended).await.unwrap_or(Err(Error::EngineLost))
    }

    /// Like [`Self::ended`], but also gives the engine up, and fails its sequences, if a step takes
    /// longer than `step_timeout`. `None` is a timeout that follows the device's speed.
    pub(crate) async fn supervise(&mut self, step_timeout: Option<Duration>) -> Result<(), Error> {
        let watchdog = self.watchdog.clone();
        tokio::select! {
            result = self.ended() => result,
            timeout = watchdog.expiry(step_timeout) => {
                self.stall.send_replace(());
                Err(Error::StepTimeout(timeout))
            }
        }
    }
}

struct Sequence {
    updates: Sender<Result<Update, String>>,
    /// Held until the engine starts on it.
    place: Option<Place>,
    /// When it joined the queue, and later when it left it.
    since: Instant,
    /// The prompt's length, until its first update.
    uncounted_prompt: usize,
}

struct Driver {
    engine: Engine,
    tap: Option<Tap>,
    metrics: Arc<Metrics>,
    watchdog: Arc<Watchdog>,
    sequences: HashMap<RequestId, Sequence>,
}

impl Driver {
    fn run(mut self, inbox: &mpsc::Receiver<Command>) -> Result<(), Error> {
        loop {
            let awaited = self.engine.is_idle().then(|| inbox.recv().unwrap_or(Command::Stop));
            for command in awaited.into_iter().chain(inbox.try_iter()) {
                match command {
                    Command::Submit(submissions) => self.submit(submissions),
                    Command::Stop => return Ok(()),
                }
            }
            for (id, _) in self.sequences.extract_if(|_, sequence| sequence.updates.is_closed()) {
                self.engine.cancel(id);
            }
            self.metrics.record_load(self.engine.load());
            if !self.engine.is_idle() {
                self.step()?;
            }
        }
    }

    fn submit(&mut self, submissions: Vec<Submission>) {
        for Submission { request, updates, place, queued } in submissions {
            let uncounted_prompt = request.prompt.len();
            match self.engine.submit(request) {
                Ok(id) => {
                    let sequence =
                        Sequence { updates, place: Some(place), since: queued, uncounted_prompt };
                    self.sequences.insert(id, sequence);
                }
                Err(error) => _ = updates.try_send(Err(error.to_string())),
            }
        }
    }

    fn step(&mut self) -> Result<(), Error> {
        let started = Instant::now();
        self.tap.iter_mut().for_each(|tap| tap.before_step(&mut self.engine));
        let step = self.watchdog.watch(|| pollster::block_on(self.engine.step()));
        let updates = step.map_err(|error| {
            for sequence in self.sequences.values() {
                sequence.updates.try_send(Err(format!("The device failed: {error}"))).ok();
            }
            Error::Device(error.into())
        })?;
        self.tap.iter().for_each(|tap| tap.after_step(&mut self.engine));
        // The metrics go first, so that a client that has its answer also finds it counted.
        self.metrics.record_load(self.engine.load());
        for id in self.engine.running().chain(updates.iter().map(|update| update.id)) {
            let sequence = self.sequences.get_mut(&id).expect("the engine has only ours");
            if sequence.place.take().is_some() {
                self.metrics
                    .record_queueing(started - std::mem::replace(&mut sequence.since, started));
            }
        }
        updates.into_iter().for_each(|update| self.deliver(update));
        Ok(())
    }

    fn deliver(&mut self, update: Update) {
        let id = update.id;
        let sequence = self.sequences.get_mut(&id).expect("only live sequences get updates");
        if sequence.uncounted_prompt > 0 {
            self.metrics.record_prefill(sequence.since.elapsed());
        }
        self.metrics.record_update(&update, std::mem::take(&mut sequence.uncounted_prompt));
        // The channel's last slot is for the message that ends it.
        let is_unread = update.finish.is_none() && sequence.updates.capacity() == 1;
        let is_last = is_unread || update.finish.is_some();
        let message = if is_unread {
            let message = "An answer was given up, because the client stopped reading.";
            tracing::warn!("{message}");
            Err(message.to_owned())
        } else {
            Ok(update)
        };
        // A receiver that is gone is noticed before the next step.
        sequence.updates.try_send(message).ok();
        if is_last {
            self.sequences.remove(&id);
        }
        if is_unread {
            self.engine.cancel(id);
            self.metrics.record_load(self.engine.load());
        }
    }
}
