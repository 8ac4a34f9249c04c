//! A loaded model, as seen from outside the engine's thread.

use std::sync::{Arc, OnceLock};

use futures_util::stream::{self, BoxStream, StreamExt};
use laguna_runtime::{Constraint, Engine, Limits, ModelFiles, Request, RequestError};

use crate::BoxError;
use crate::generation::{Choice, Event, Job};
use crate::guide::Compiler;
use crate::metrics::Metrics;
use crate::text::TextModel;
use crate::vocabulary::Vocabulary;
use crate::worker::Intake;

/// Where a model comes from. `files` and `load` are called once, in that order, on the thread that
/// will drive the engine; both may block.
pub trait ModelSource: Send + 'static {
    /// What clients call the model.
    fn name(&self) -> &str;

    /// What the trace calls its drafter, if it has one.
    fn drafter_name(&self) -> Option<&str> {
        None
    }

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
    /// Each takes up to a second to build, and many servers never need them.
    vocabulary: OnceLock<Result<Arc<Vocabulary>, String>>,
    grammars: OnceLock<Result<Compiler, String>>,
}

impl Model {
    pub(crate) fn new(
        text: TextModel,
        limits: Limits,
        metrics: Arc<Metrics>,
        intake: Intake,
    ) -> Self {
        Self {
            text,
            limits,
            metrics,
            intake,
            vocabulary: OnceLock::new(),
            grammars: OnceLock::new(),
        }
    }

    pub(crate) fn vocabulary(&self) -> Result<Arc<Vocabulary>, String> {
        let TextModel { tokenizer, end_tokens, .. } = &self.text;
        let build = || match Vocabulary::new(tokenizer, end_tokens, self.limits.vocab_size) {
            Ok(vocabulary) => Ok(Arc::new(vocabulary)),
            Err(reason) => Err(format!("this model's tokenizer does not support it: {reason}")),
        };
        self.vocabulary.get_or_init(build).clone()
    }

    pub(crate) fn grammars(&self) -> Result<&Compiler, String> {
        let compiler = self.grammars.get_or_init(|| Compiler::new(self.vocabulary()?));
        compiler.as_ref().map_err(String::clone)
    }

    /// Starts all of the job's choices, or none of them.
    pub(crate) fn start(&self, job: &Job) -> Result<Events, RequestError> {
        let count = job.prompts.len() * job.choices_per_prompt;
        let requests = (0..count).map(|index| self.request(job, index));
        let (mut submissions, mut choices) = (Vec::new(), Vec::new());
        for (index, request) in requests.collect::<Result<Vec<_>, _>>()?.into_iter().enumerate() {
            let (submission, updates) = self.intake.prepare(request, job.max_unread_steps);
            choices
                .push(Choice::new(index, job, &self.text, self.metrics.clone(), updates).follow());
            submissions.push(submission);
        }
        self.intake.submit(submissions);
        Ok(stream::select_all(choices).boxed())
    }

    fn request(&self, job: &Job, choice: usize) -> Result<Request, RequestError> {
        let prompt = job.prompts[choice / job.choices_per_prompt].clone();
        // The engine stops at the end of the context.
        let mut request = Request::new(prompt, job.max_tokens.unwrap_or(usize::MAX).max(1));
        request.min_tokens = job.min_tokens;
        request.stop_tokens.clone_from(&job.stop_tokens);
        if !job.ignore_eos || job.has_grammar() {
            request.stop_tokens.extend(&self.text.end_tokens);
        }
        request.sampling =
            job.sampling.resolve(&self.text.default_sampling, choice % job.choices_per_prompt);
        request.penalties = job.penalties;
        request.logit_bias.clone_from(&job.logit_bias);
        request.constraint = job.guide.as_ref().map(Constraint::boxed_clone);
        request.logprobs = job.logprobs.as_ref().map(|asked| asked.top);
        request.prompt_logprobs = job.logprobs.is_some() && !job.echoes.is_empty();
        request.landmarks.clone_from(&job.landmarks);
        request.draft_width = job.draft_width;
        self.limits.check(&request).map(|()| request)
    }
}
