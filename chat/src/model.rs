//! A loaded model, as seen from any thread: all of a session but its engine.

use std::sync::{Arc, OnceLock};

use laguna_runtime::{Limits, RequestError};

use crate::error::{ChatError, ChatErrorKind};
use crate::generation::{Choice, Generation, Submission, engine_request};
use crate::guide::{Compiler, Format, Guide, Rules};
use crate::host::Host;
use crate::queue::Queue;
use crate::text::{StopStrings, TextModel};
use crate::vocabulary::Vocabulary;

/// Tokenising can take a hundred times a text's size in memory, so a text that is longer than this,
/// and than any usual prompt that fills the context, is first measured piece by piece.
const MODEST_TEXT_BYTES: usize = 1 << 20;
const USUAL_BYTES_PER_TOKEN: usize = 8;
const PIECE_BYTES: usize = 64 << 10;

pub struct Model {
    pub text: TextModel,
    pub limits: Limits,
    /// A choice is in it from when it is opened until the engine starts on it.
    pub queue: Queue,
    pub(crate) host: Arc<dyn Host>,
    /// Each takes up to a second to build, and many servers never need them.
    vocabulary: OnceLock<Result<Arc<Vocabulary>, String>>,
    grammars: OnceLock<Result<Compiler, String>>,
}

impl Model {
    pub(crate) fn new(text: TextModel, limits: Limits, host: Arc<dyn Host>) -> Self {
        let (queue, vocabulary, grammars) = Default::default();
        Self { text, limits, queue, host, vocabulary, grammars }
    }

    /// The tokens of the text in the field `param`. One that is far too long for the context is
    /// refused early, with an estimate of its length.
    pub fn tokenize(
        &self,
        text: &str,
        add_special_tokens: bool,
        param: &str,
    ) -> Result<Vec<u32>, ChatError> {
        let encode = |text, add_special_tokens| {
            let tokens = self.text.tokenizer.encode(text, add_special_tokens);
            tokens.map_err(|reason| ChatError::new(param, reason))
        };
        let limit = self.limits.max_model_len;
        if text.len() > MODEST_TEXT_BYTES.max(USUAL_BYTES_PER_TOKEN * limit) {
            let (mut read, mut tokens) = (0, 0);
            while read < text.len() {
                let end = text.floor_char_boundary(read + PIECE_BYTES);
                tokens += encode(&text[read..end], false)?.len();
                read = end;
                // Cutting the text adds a few tokens, but never as many again.
                if tokens > 2 * limit {
                    let prompt = (tokens as f64 * text.len() as f64 / read as f64) as usize;
                    let error = RequestError::PromptTooLong { prompt, limit };
                    let refusal = ChatError::new(param, error.to_string());
                    return Err(refusal.of_kind(ChatErrorKind::Engine(error)));
                }
            }
        }
        encode(text, add_special_tokens)
    }

    /// `param` is the field that needs it.
    pub fn vocabulary(&self, param: &str) -> Result<Arc<Vocabulary>, ChatError> {
        self.build_vocabulary().map_err(|reason| ChatError::cannot_apply(param, &reason))
    }

    fn build_vocabulary(&self) -> Result<Arc<Vocabulary>, String> {
        let TextModel { tokenizer, end_tokens, .. } = &self.text;
        let build = || match Vocabulary::new(tokenizer, end_tokens, self.limits.vocab_size) {
            Ok(vocabulary) => Ok(Arc::new(vocabulary)),
            Err(reason) => Err(format!("this model's tokenizer does not support it: {reason}")),
        };
        self.vocabulary.get_or_init(build).clone()
    }

    /// `param` is the field that needs it.
    pub(crate) fn compiler(&self, param: &str) -> Result<&Compiler, ChatError> {
        let build = || Compiler::new(self.build_vocabulary()?, self.host.clone());
        self.grammars.get_or_init(build).as_ref().map_err(|why| ChatError::cannot_apply(param, why))
    }

    /// Holds all of a completion's text to `format`, which came from the field `param`.
    pub fn guide(&self, format: &Format, param: &str) -> Result<Guide, ChatError> {
        let format = Some(self.compiler(param)?.format(format, param)?);
        let rules = Rules { format, ..Rules::default() };
        Ok(Guide::new(self.vocabulary(param)?, self.host.clone(), false, rules))
    }

    /// Opens all of the generation's choices, or none of them. They have no events until the
    /// session is given the submission. The longest list of stop strings takes a fraction of a second.
    pub fn open(&self, generation: &Generation) -> Result<(Submission, Vec<Choice>), RequestError> {
        let count = generation.prompts.len() * generation.choices_per_prompt;
        let requests = (0..count).map(|index| engine_request(self, generation, index));
        let requests = requests.collect::<Result<Vec<_>, _>>()?;
        let mut submission = Submission::new(self.host.now());
        let stop_strings = StopStrings::new(&generation.stop_strings);
        let open = |(index, request)| {
            let updates = submission.add(request, self.queue.join(), generation.max_unread_steps);
            Choice::new(index, generation, stop_strings.clone(), &self.text, updates)
        };
        let choices = requests.into_iter().enumerate().map(open).collect();
        Ok((submission, choices))
    }
}
