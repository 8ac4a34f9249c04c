//! Chatting with a model in the same process.

use std::fmt;
use std::io::Write;
use std::sync::{Arc, mpsc};
use std::time::{Duration, Instant};

use futures_util::StreamExt;

use crate::chat::{Chat, Message};
use crate::generation::{End, Job};
use crate::metrics::Metrics;
use crate::model::Model;
use crate::parser::leaves_think_open;
use crate::text::Overrides;
use crate::worker::Worker;
use crate::{Error, ModelSource, SamplingOptions};

/// What stays the same for all turns of a [`Conversation`].
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ConversationOptions {
    /// The system prompt; `None` leaves it to the chat template.
    pub system: Option<String>,
    /// The most tokens in one answer; `None` is the rest of the context.
    pub max_tokens: Option<usize>,
    /// Whether the model reasons before it answers; `None` is the checkpoint's default.
    pub thinking: Option<bool>,
    /// How tokens are drawn.
    pub sampling: SamplingOptions,
}

/// A chat that remembers its turns. All its methods block.
pub struct Conversation {
    model: Model,
    worker: Worker,
    options: ConversationOptions,
    history: Vec<Message>,
}

impl Conversation {
    /// Loads the model.
    pub fn start(source: impl ModelSource, options: ConversationOptions) -> Result<Self, Error> {
        let settings = options.sampling.resolve(&options.sampling, 0);
        settings.validate().map_err(|error| Error::Request(error.to_string()))?;

        let (ready, loaded) = mpsc::channel();
        let metrics = Arc::new(Metrics::new(source.name()));
        let mut worker =
            Worker::spawn(source, Overrides::default(), metrics, None, move |model| {
                _ = ready.send(model)
            })?;
        let Ok(model) = loaded.recv() else {
            return Err(pollster::block_on(worker.ended()).err().unwrap_or(Error::EngineLost));
        };
        let history = options.system.iter().map(|text| Message::text("system", text)).collect();
        Ok(Self { model, worker, options, history })
    }

    /// Writes the answer to `text` to `out` as it is generated. A turn that fails is forgotten.
    pub fn ask(&mut self, text: &str, out: &mut impl Write) -> Result<Reply, Error> {
        let mut chat = Chat::new(self.history.clone());
        chat.messages.push(Message::text("user", text));
        let thinking = self.options.thinking.map(|on| ("enable_thinking".to_owned(), on.into()));
        chat.variables.extend(thinking);
        let prompt =
            self.model.text.render(&chat).map_err(|error| Error::Request(error.message))?;
        let (answer, reply) = self.generate(&prompt, out)?;
        chat.messages.push(assistant_message(&prompt, &answer));
        self.history = chat.messages;
        Ok(reply)
    }

    fn generate(&self, prompt: &str, out: &mut impl Write) -> Result<(String, Reply), Error> {
        let prompt = self.model.text.tokenizer.encode(prompt, false).map_err(Error::Request)?;
        let mut reply = Reply { prompt_tokens: prompt.len(), ..Reply::default() };
        let mut job = Job::new(vec![prompt]);
        job.max_tokens = self.options.max_tokens;
        job.sampling = self.options.sampling;
        // A pager may keep the reader waiting for as long as it likes.
        job.max_unread_steps = self.model.limits.max_model_len;

        let started = Instant::now();
        let mut events =
            self.model.start(&job).map_err(|error| Error::Request(error.to_string()))?;
        let mut answer = String::new();
        while let Some(event) = pollster::block_on(events.next()) {
            let event = event.map_err(Error::Request)?;
            if reply.tokens == 0 {
                reply.first_token_time = started.elapsed();
            }
            reply.total_time = started.elapsed();
            reply.tokens += event.tokens.len();
            reply.draft_rounds += usize::from(event.accepted_drafts.is_some());
            reply.accepted_drafts += event.accepted_drafts.unwrap_or(0);
            reply.was_cut = event.end == Some(End::Length);
            let text = event.text();
            out.write_all(text.as_bytes())?;
            out.flush()?;
            answer += &text;
        }
        Ok((answer, reply))
    }
}

impl Drop for Conversation {
    /// Graphics drivers may crash if the process exits while another thread holds their device.
    fn drop(&mut self) {
        self.worker.stop();
        // Whatever ended the engine early has already failed a turn.
        pollster::block_on(self.worker.ended()).ok();
    }
}

/// Templates write the think tags themselves, so the reasoning goes back in a field of its own.
fn assistant_message(prompt: &str, answer: &str) -> Message {
    if !leaves_think_open(prompt, false) {
        return Message::text("assistant", answer);
    }
    let (reasoning, content) = answer.split_once("</think>").unwrap_or((answer, ""));
    let mut message = Message::text("assistant", content);
    message.reasoning = Some(reasoning.to_owned());
    message
}

/// The figures of one answer. It displays as one line with the speed and the acceptance length.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reply {
    prompt_tokens: usize,
    tokens: usize,
    first_token_time: Duration,
    total_time: Duration,
    draft_rounds: usize,
    accepted_drafts: usize,
    was_cut: bool,
}

impl fmt::Display for Reply {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let waited = self.first_token_time.as_secs_f64();
        write!(formatter, "prompt: {} tokens in {waited:.2} s", self.prompt_tokens)?;
        write!(formatter, "; answer: {} tokens", self.tokens)?;
        // The first token comes out of the prompt's step, so it is no part of the speed.
        let decoding = (self.total_time - self.first_token_time).as_secs_f64();
        let (tokens, seconds) =
            if self.tokens > 1 { (self.tokens - 1, decoding) } else { (self.tokens, waited) };
        write!(formatter, " at {:.1} tok/s", tokens as f64 / seconds)?;
        if self.was_cut {
            write!(formatter, ", cut at the length limit")?;
        }
        if self.draft_rounds > 0 {
            let length = 1.0 + self.accepted_drafts as f64 / self.draft_rounds as f64;
            write!(formatter, "; acceptance length {length:.2}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::chat::ChatTemplate;

    #[test]
    fn the_next_prompt_starts_with_the_last_one_and_its_answer() {
        let template = ChatTemplate::new(ChatTemplate::LAGUNA, Vec::new()).unwrap();
        for (thinking, answer) in [(true, "Hm.</think>Four."), (false, "Four.")] {
            let mut chat = Chat::new(vec![Message::text("user", "2 + 2?")]);
            chat.variables.push(("enable_thinking".to_owned(), thinking.into()));
            let first = template.render(&chat).unwrap();
            chat.messages.push(assistant_message(&first, answer));
            let second = template.render(&chat).unwrap();
            assert!(second.starts_with(&format!("{first}{answer}</assistant>")), "{second}");
        }
    }

    #[test]
    fn a_reply_shows_its_speed_and_acceptance_length() {
        let reply = Reply {
            prompt_tokens: 100,
            tokens: 11,
            first_token_time: Duration::from_millis(500),
            total_time: Duration::from_millis(2500),
            draft_rounds: 4,
            accepted_drafts: 6,
            was_cut: false,
        };
        assert_eq!(
            reply.to_string(),
            "prompt: 100 tokens in 0.50 s; answer: 11 tokens at 5.0 tok/s; acceptance length 2.50"
        );
    }
}
