//! A loaded model, as seen from outside the engine's thread.

use std::sync::Arc;

use futures_util::stream::{self, BoxStream, StreamExt};
use laguna_runtime::{Engine, Limits, ModelFiles, Request, RequestError};

use crate::BoxError;
use crate::generation::{Choice, Event, Job};
use crate::metrics::Metrics;
use crate::text::TextModel;
use crate::worker::Intake;

/// Where a model comes from. `files` and `load` are called once, in that order, on the thread that
/// will drive the engine; both may block.
pub trait ModelSource: Send + 'static {
    /// What clients call the model.
    fn name(&self) -> &str;

    /// Where the tokenizer, the configs and the chat template are.
    fn files(&self) -> Result<ModelFiles, BoxError>;

    /// An engine that is ready to step.
    fn load(&self) -> Result<Engine, BoxError>;
}

/// The events of all of a job's choices, interleaved. An error is a message for the client, after
/// which the stream should be dropped. Dropping it cancels whatever still runs.
pub(crate) type Events = BoxStream<'static, Result<Event, String>>;

pub(crate) struct Model {
    pub(crate) text: TextModel,
    pub(crate) limits: Limits,
    pub(crate) metrics: Arc<Metrics>,
    pub(crate) intake: Intake,
}

impl Model {
    /// Starts all of the job's choices, or none of them.
    pub(crate) fn start(&self, job: &Job) -> Result<Events, RequestError> {
        let mut stop_tokens = job.stop_tokens.clone();
        if !job.ignore_eos {
            stop_tokens.extend(&self.text.end_tokens);
        }
        let stop_strings: Arc<[String]> = job.stop_strings.clone().into();

        let mut requests = Vec::new();
        for prompt in &job.prompts {
            let room = self.limits.max_model_len.saturating_sub(prompt.len());
            for choice in 0..job.choices_per_prompt {
                let max_tokens = job.max_tokens.map_or(room, |asked| asked.min(room));
                let mut request = Request::new(prompt.clone(), max_tokens);
                request.stop_tokens = stop_tokens.clone();
                request.sampling = job.sampling.resolve(&self.text.default_sampling, choice);
                self.limits.check(&request)?;
                requests.push(request);
            }
        }
        let (mut submissions, mut choices) = (Vec::new(), Vec::new());
        for (index, request) in requests.into_iter().enumerate() {
            let (submission, updates) = self.intake.prepare(request, job.max_unread_steps);
            let stop_strings = stop_strings.clone();
            let choice = Choice::new(index, self, job, stop_strings, &submission.request, updates);
            choices.push(choice.follow());
            submissions.push(submission);
        }
        self.intake.submit(submissions);
        Ok(stream::select_all(choices).boxed())
    }
}
