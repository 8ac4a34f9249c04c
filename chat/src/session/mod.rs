//! An engine, and the choices that it works on.

#[cfg(test)]
mod tests;

use std::collections::HashMap;
use std::sync::Arc;
use std::time::Duration;

use laguna_runtime::{DeviceError, Engine, Load, RequestError, RequestId, Update, trace};

use crate::error::SetupError;
use crate::generation::{Choice, Generation, Outbox, Sequence, Submission, Timings};
use crate::host::Host;
use crate::model::Model;
use crate::pairing;
use crate::queue::Place;
use crate::source::ModelSource;
use crate::text::{Overrides, TextModel};

/// Runs generations, one step each time that it is polled. Like its engine, it stays on one thread.
/// When it is dropped, the choices that have not ended fail.
pub struct Session {
    engine: Engine,
    model: Arc<Model>,
    sequences: HashMap<RequestId, Tracked>,
    /// The last step, if it was traced and has not been taken.
    traced: Option<trace::Step>,
}

/// A sequence that the engine has.
struct Tracked {
    outbox: Outbox,
    /// Held until the engine starts on it.
    place: Option<Place>,
    /// When it joined the queue, and later when it left it.
    since: Duration,
    timings: Timings,
    /// The prompt's length, until its first update.
    uncounted_prompt: usize,
}

/// What a poll tells its caller, always before a choice can read the event that goes with it.
#[derive(Debug)]
pub enum Notice<'a> {
    /// How busy the engine is now.
    Load(Load),
    /// The engine has started on a choice, which waited so long for room.
    Started(Duration),
    /// A choice has its first token, so long after the engine started on it.
    Prefilled(Duration),
    /// `prompt_tokens` is the prompt's length with a choice's first update, and 0 afterwards.
    Update { update: &'a Update, prompt_tokens: usize },
}

impl Session {
    pub fn new(text: TextModel, engine: Engine, host: Arc<dyn Host>) -> Self {
        let model = Arc::new(Model::new(text, engine.limits(), host));
        Self { engine, model, sequences: HashMap::new(), traced: None }
    }

    /// Takes as long as the source does.
    pub fn load(
        source: &impl ModelSource,
        overrides: &Overrides,
        host: Arc<dyn Host>,
    ) -> Result<Self, SetupError> {
        // The text files come first: a mistake in them should not wait for the weights.
        let text = TextModel::load_with(&source.files().map_err(SetupError::Load)?, overrides)?;
        let engine = source.load().map_err(SetupError::Load)?;
        if text.has_markup && engine.limits().draft_width == 0 && source.drafter_name().is_none() {
            tracing::info!("{}", pairing::hint(source.name()));
        }
        Ok(Self::new(text, engine, host))
    }

    /// What prepares requests for this session, on any thread.
    pub fn model(&self) -> &Arc<Model> {
        &self.model
    }

    /// [`Model::open`], and then [`Self::submit`].
    pub fn start(&mut self, generation: &Generation) -> Result<Vec<Choice>, RequestError> {
        let (submission, choices) = self.model.open(generation)?;
        self.submit(submission);
        Ok(choices)
    }

    /// Queues what this session's model has opened.
    pub fn submit(&mut self, Submission { sequences, opened }: Submission) {
        for Sequence { mut request, place, outbox } in sequences {
            request.waited = self.model.host.now().saturating_sub(opened);
            let (place, uncounted_prompt) = (Some(place), request.prompt.len());
            match self.engine.submit(request) {
                Ok(id) => {
                    let (since, timings) = (opened, Timings::default());
                    let tracked = Tracked { outbox, place, since, timings, uncounted_prompt };
                    self.sequences.insert(id, tracked);
                }
                Err(error) => outbox.send(Err(error.to_string())),
            }
        }
    }

    /// See [`Engine::reset_prefix_cache`].
    pub fn reset_prefix_cache(&mut self) {
        self.engine.reset_prefix_cache();
    }

    /// Whether polling would do nothing until more is submitted.
    pub fn is_idle(&self) -> bool {
        self.engine.is_idle()
    }

    /// Whether an idle session's cache is still being copied, so that a poll may have news of its load.
    pub fn is_copying(&self) -> bool {
        self.engine.is_copying()
    }

    /// Lets go of the choices that were dropped, and runs one step for the rest. Gives how many of
    /// them have a new event. After an error they have all failed, and the session is of no more
    /// use.
    pub async fn poll(&mut self, mut notify: impl FnMut(Notice<'_>)) -> Result<usize, DeviceError> {
        for (id, _) in self.sequences.extract_if(|_, tracked| tracked.outbox.is_closed()) {
            self.engine.cancel(id);
        }
        notify(Notice::Load(self.engine.load()));
        if self.is_idle() && !self.is_copying() {
            return Ok(0);
        }
        let started = self.model.host.now();
        let updates = self.engine.step().await.inspect_err(|error| {
            for tracked in self.sequences.values() {
                tracked.outbox.send(Err(format!("The device failed: {error}")));
            }
        })?;
        let ended = self.model.host.now();
        notify(Notice::Load(self.engine.load()));
        for id in self.engine.running().chain(updates.iter().map(|update| update.id)) {
            let tracked = self.sequences.get_mut(&id).expect("the engine has only ours");
            if tracked.place.take().is_some() {
                let queued = std::mem::replace(&mut tracked.since, started);
                tracked.timings.queue = started.saturating_sub(queued);
                notify(Notice::Started(tracked.timings.queue));
            }
        }
        self.traced = self.engine.take_trace();
        let count = updates.len();
        updates.into_iter().for_each(|update| self.deliver(update, ended, &mut notify));
        Ok(count)
    }

    fn deliver(&mut self, update: Update, now: Duration, notify: &mut impl FnMut(Notice<'_>)) {
        let id = update.id;
        let tracked = self.sequences.get_mut(&id).expect("only live sequences get updates");
        let prompt_tokens = std::mem::take(&mut tracked.uncounted_prompt);
        let running = now.saturating_sub(tracked.since);
        if prompt_tokens > 0 {
            tracked.timings.prefill = running;
            notify(Notice::Prefilled(running));
        }
        tracked.timings.decode = running - tracked.timings.prefill;
        let mut traced = self.traced.iter_mut().flat_map(|step| &mut step.sequences);
        if let Some(sequence) = traced.find(|sequence| sequence.request == id.number()) {
            sequence.elapsed = Some(tracked.timings.total().as_secs_f64());
        }
        notify(Notice::Update { update: &update, prompt_tokens });
        if update.finish.is_some() {
            tracked.outbox.send(Ok((update, tracked.timings)));
        } else if tracked.outbox.is_full() {
            self.engine.cancel(id);
            notify(Notice::Load(self.engine.load()));
            let message = "An answer was given up, because the client stopped reading.";
            tracing::warn!("{message}");
            tracked.outbox.send(Err(message.to_owned()));
        } else {
            return tracked.outbox.send(Ok((update, tracked.timings)));
        }
        self.sequences.remove(&id);
    }

    pub fn engine_load(&self) -> Load {
        self.engine.load()
    }

    pub fn device_name(&self) -> &str {
        self.engine.device_name()
    }

    /// The first event of a trace of this session.
    pub fn trace_header(&self, name: &str, drafter_name: Option<&str>) -> trace::Header {
        let mut header = self.engine.trace_header();
        header.target.name = name.to_owned();
        if let Some(drafter) = &mut header.drafter {
            drafter.name = drafter_name.unwrap_or("a drafter").to_owned();
        }
        header.run = format!("{:016x}", fastrand::u64(..));
        match self.model.text.tokenizer.unmarked_token_bytes() {
            Ok(tokens) => header.vocabulary = tokens.into_iter().map(Into::into).collect(),
            Err(reason) => {
                tracing::warn!("the trace will have token ids without their text: {reason}");
            }
        }
        header
    }

    /// Whether steps are traced. After each call, the next step has the sequences' histories.
    pub fn set_tracing(&mut self, is_on: bool) {
        self.engine.set_tracing(is_on);
    }

    /// The last step, if it was traced and has not been taken.
    pub fn take_trace(&mut self) -> Option<trace::Step> {
        self.traced.take()
    }
}
