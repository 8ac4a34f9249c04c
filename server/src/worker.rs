//! The engine's thread.
//!
//! A session cannot move between threads, so it is loaded and polled on this one. Nothing else is
//! done here: requests are prepared, and their events read, by the threads that hold an [`Intake`].

use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use laguna_chat::{Generation, Model, ModelSource, Notice, Overrides, Session, Submission};
use laguna_runtime::RequestError;
use tokio::sync::{oneshot, watch};

use crate::error::Error;
use crate::events::{self, Events};
use crate::host::SystemHost;
use crate::metrics::Metrics;
use crate::record::Record;
use crate::recorder::{Recorder, Tap};
use crate::shield;
use crate::watchdog::Watchdog;

/// Shader compilers recurse deeply, and expect more than a spawned thread's usual 2 MiB.
const STACK_BYTES: usize = 16 << 20;
/// How often an idle engine is asked about the copies of its cache, for the metrics.
const COPY_POLL: Duration = Duration::from_millis(50);

/// The way to the engine's thread.
pub(crate) struct Intake {
    pub(crate) model: Arc<Model>,
    commands: mpsc::Sender<Command>,
    stall: watch::Receiver<()>,
    metrics: Arc<Metrics>,
}

impl Intake {
    /// Starts all of the generation's choices, or none of them.
    pub(crate) fn start(&self, generation: &Generation) -> Result<Events, RequestError> {
        let (submission, choices) = self.model.open(generation)?;
        // If the engine is gone, the submission is dropped and its choices report that.
        self.commands.send(Command::Submit(submission)).ok();
        let streams = choices.into_iter().enumerate().map(|(index, choice)| {
            let record = Record::new(generation, index, self.metrics.clone());
            events::follow(choice, record, self.stall.clone())
        });
        Ok(stream::select_all(streams).boxed())
    }

    /// Ends once the engine has forgotten its cached prefixes, which it does between two steps.
    pub(crate) async fn reset_prefix_cache(&self) -> Result<(), Error> {
        let (report, done) = oneshot::channel();
        self.commands.send(Command::ResetPrefixCache(report)).map_err(|_| Error::EngineLost)?;
        done.await.map_err(|_| Error::EngineLost)
    }
}

enum Command {
    Submit(Submission),
    ResetPrefixCache(oneshot::Sender<()>),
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
        on_ready: impl FnOnce(Intake) + Send + 'static,
    ) -> Result<Self, Error> {
        let (commands, inbox) = mpsc::channel();
        let (report_end, ended) = oneshot::channel();
        let (report_stall, stall) = watch::channel(());
        let watchdog = Arc::new(Watchdog::default());
        let (watched, submissions) = (watchdog.clone(), commands.clone());
        let subscriber = shield::shielded_subscriber();
        let load_and_run = move || {
            shield::log_to(&subscriber);
            let session = Session::load(&source, &overrides, Arc::new(SystemHost::new()))?;
            let model = session.model().clone();
            metrics.announce(model.limits.draft_width, model.limits.cache_tokens);
            let header = || session.trace_header(source.name(), source.drafter_name());
            let tap = recorder.map(|it| it.start(header())).transpose()?;
            metrics.record(Notice::Load(session.engine_load()));
            on_ready(Intake { model, commands: submissions, stall, metrics: metrics.clone() });
            Driver { session, tap, metrics, watchdog: watched }.run(&inbox)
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

struct Driver {
    session: Session,
    tap: Option<Tap>,
    metrics: Arc<Metrics>,
    watchdog: Arc<Watchdog>,
}

impl Driver {
    fn run(mut self, inbox: &mpsc::Receiver<Command>) -> Result<(), Error> {
        loop {
            let awaited = match (self.session.is_idle(), self.session.is_copying()) {
                (true, false) => Some(inbox.recv().unwrap_or(Command::Stop)),
                (true, true) => inbox.recv_timeout(COPY_POLL).ok(),
                (false, _) => None,
            };
            for command in awaited.into_iter().chain(inbox.try_iter()) {
                match command {
                    Command::Submit(submission) => self.session.submit(submission),
                    Command::ResetPrefixCache(report) => {
                        self.session.reset_prefix_cache();
                        // Whoever asked may have hung up.
                        report.send(()).ok();
                    }
                    Command::Stop => return Ok(()),
                }
            }
            self.step()?;
        }
    }

    fn step(&mut self) -> Result<(), Error> {
        let Self { session, tap, metrics, watchdog } = self;
        tap.iter_mut().for_each(|tap| tap.before_step(session));
        let poll = session.poll(|notice| metrics.record(notice));
        watchdog.watch(|| pollster::block_on(poll)).map_err(|error| Error::Device(error.into()))?;
        tap.iter().for_each(|tap| tap.after_step(session));
        Ok(())
    }
}
