//! Chatting with a model in the same process.

use std::fmt;
use std::io::Write;
use std::sync::{Arc, mpsc};

use futures_util::StreamExt;
use laguna_chat::{
    Chat, ChatRequest, End, Figures, Generation, Message, ModelSource, Overrides, SamplingOptions,
    ToolChoice, Turn,
};

use crate::error::Error;
use crate::metrics::Metrics;
use crate::worker::{Intake, Worker};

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
    intake: Intake,
    worker: Worker,
    options: ConversationOptions,
    history: Vec<Message>,
}

impl Conversation {
    /// Loads the model.
    pub fn start(source: impl ModelSource, options: ConversationOptions) -> Result<Self, Error> {
        options.sampling.validate().map_err(|error| Error::Request(error.to_string()))?;

        let (ready, loaded) = mpsc::channel();
        let metrics = Arc::new(Metrics::new(source.name()));
        let mut worker =
            Worker::spawn(source, Overrides::default(), metrics, None, move |intake| {
                _ = ready.send(intake)
            })?;
        let Ok(intake) = loaded.recv() else {
            return Err(pollster::block_on(worker.ended()).err().unwrap_or(Error::EngineLost));
        };
        let history = options.system.iter().map(|text| Message::text("system", text)).collect();
        Ok(Self { intake, worker, options, history })
    }

    /// Writes the answer to `text` to `out` as it is generated. A turn that fails is forgotten.
    pub fn ask(&mut self, text: &str, out: &mut impl Write) -> Result<Reply, Error> {
        let mut chat = Chat::new(self.history.clone());
        chat.messages.push(Message::text("user", text));
        if let Some(is_on) = self.options.thinking {
            chat.set_thinking(is_on);
        }
        let request = ChatRequest::new(chat, ToolChoice::None);
        let (prompt, tokens) =
            request.prompt(&self.intake.model).map_err(|error| Error::Request(error.message))?;
        let (answer, reply) = self.generate(tokens, out)?;
        self.history = request.chat.messages;
        self.history.push(Turn::message(&prompt, &answer));
        Ok(reply)
    }

    /// Without markup, so that the reader sees the text as the model writes it.
    fn generate(&self, prompt: Vec<u32>, out: &mut impl Write) -> Result<(String, Reply), Error> {
        let mut reply = Reply { prompt_tokens: prompt.len(), ..Reply::default() };
        let generation = Generation {
            max_tokens: self.options.max_tokens,
            sampling: self.options.sampling,
            // A pager may keep the reader waiting for as long as it likes.
            max_unread_steps: self.intake.model.limits.max_model_len,
            ..Generation::new(vec![prompt])
        };
        let mut events =
            self.intake.start(&generation).map_err(|error| Error::Request(error.to_string()))?;
        let mut answer = String::new();
        while let Some(event) = pollster::block_on(events.next()) {
            let event = event.map_err(|failure| Error::Request(failure.message))?;
            reply.figures.add(&event);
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

/// The figures of one answer. It displays as one line with the speed and the acceptance length.
#[derive(Clone, Copy, Debug, Default)]
pub struct Reply {
    prompt_tokens: usize,
    figures: Figures,
    was_cut: bool,
}

impl fmt::Display for Reply {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let (first, last) = self.figures.times.unwrap_or_default();
        let (tokens, waited) = (self.figures.tokens, first.as_secs_f64());
        write!(formatter, "prompt: {} tokens in {waited:.2} s", self.prompt_tokens)?;
        write!(formatter, "; answer: {tokens} tokens")?;
        // The first token comes out of the prompt's step, so it is no part of the speed.
        let decoding = (last - first).as_secs_f64();
        let (tokens, seconds) = if tokens > 1 { (tokens - 1, decoding) } else { (tokens, waited) };
        write!(formatter, " at {:.1} tok/s", tokens as f64 / seconds)?;
        if self.was_cut {
            write!(formatter, ", cut at the length limit")?;
        }
        if let Some(length) = self.figures.acceptance_length() {
            write!(formatter, "; acceptance length {length:.2}")?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn a_reply_shows_its_speed_and_acceptance_length() {
        let figures = Figures {
            tokens: 11,
            times: Some((Duration::from_millis(500), Duration::from_millis(2500))),
            draft_rounds: 4,
            accepted_drafts: 6,
            ..Figures::default()
        };
        let reply = Reply { prompt_tokens: 100, figures, was_cut: false };
        assert_eq!(
            reply.to_string(),
            "prompt: 100 tokens in 0.50 s; answer: 11 tokens at 5.0 tok/s; acceptance length 2.50"
        );
    }
}
