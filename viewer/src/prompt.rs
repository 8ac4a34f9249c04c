//! A message of the user's, with its settings, as a server or a session takes it.

use laguna_chat::{
    BoxError, Chat, ChatError, ChatRequest, Choice, Generation, Message, Model, Session, ToolChoice,
};
use laguna_runtime::builtin;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

/// How many drafts each step of a request verifies.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum DraftCount {
    /// All that the drafter can give.
    Full,
    /// Whatever the engine does unasked: adaptive, unless it was given a count.
    Default,
    Fixed(u32),
}

impl DraftCount {
    /// `None` leaves it to the engine.
    fn within(self, most: u32) -> Option<u32> {
        match self {
            Self::Full => Some(most),
            Self::Default => None,
            Self::Fixed(count) => Some(count.min(most)),
        }
    }
}

#[derive(Clone, Debug, Serialize, Deserialize)]
#[serde(default)]
pub(crate) struct Prompt {
    pub(crate) text: String,
    pub(crate) draft_count: DraftCount,
    pub(crate) temperature: f64,
    pub(crate) top_k: u32,
    pub(crate) top_p: f64,
    pub(crate) max_tokens: u32,
    pub(crate) thinks: bool,
    pub(crate) offers_tools: bool,
}

impl Default for Prompt {
    fn default() -> Self {
        Self {
            text: String::new(),
            draft_count: DraftCount::Full,
            temperature: 0.7,
            top_k: 20,
            top_p: 1.0,
            max_tokens: 1024,
            thinks: true,
            offers_tools: false,
        }
    }
}

impl Prompt {
    /// A chat completion's body. `max_drafts` is absent if the server has no drafter.
    pub(crate) fn body(&self, max_drafts: Option<u32>) -> Value {
        let mut request = json!({
            "messages": [{"role": "user", "content": self.text}],
            "stream": true,
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "max_tokens": self.max_tokens,
            "chat_template_kwargs": {"enable_thinking": self.thinks},
        });
        if let Some(count) = max_drafts.and_then(|most| self.draft_count.within(most)) {
            request["num_speculative_tokens"] = count.into();
        }
        if self.offers_tools {
            request["tools"] = tools();
        }
        request
    }

    pub(crate) fn start(&self, session: &mut Session) -> Result<Option<Choice>, BoxError> {
        Ok(session.start(&self.generation(session.model())?)?.pop())
    }

    /// What a server would make of [`Self::body`].
    pub(crate) fn generation(&self, model: &Model) -> Result<Generation, ChatError> {
        let mut chat = Chat::new(vec![Message::text("user", &self.text)]);
        chat.set_thinking(self.thinks);
        if self.offers_tools {
            chat.tools = serde_json::from_str(&tools().to_string()).expect("they are tools");
        }
        let mut generation = ChatRequest::new(chat, ToolChoice::Auto).generation(model)?;
        generation.sampling.temperature = Some(self.temperature as f32);
        generation.sampling.top_k = Some(self.top_k);
        generation.sampling.top_p = Some(self.top_p as f32);
        generation.max_tokens = Some(self.max_tokens as usize);
        let count = self.draft_count.within(model.limits.draft_width as u32);
        generation.draft_count = count.map(|count| count as usize);
        Ok(generation)
    }
}

/// What the demo asks the built-in model, each with whether tools are on offer.
pub fn demo_prompts() -> impl Iterator<Item = (&'static str, bool)> {
    let (unpredictable, others) = builtin::EXAMPLES.split_last().expect("there are examples");
    others
        .iter()
        .map(|&text| (text, false))
        .chain([("Read src/main.rs", true), (unpredictable, false)])
}

fn tools() -> Value {
    json!([
        tool("read_file", "Read a file", "path"),
        tool("run_command", "Run a shell command", "command"),
    ])
}

fn tool(name: &str, description: &str, parameter: &str) -> Value {
    let properties = json!({parameter: {"type": "string"}});
    let parameters = json!({"type": "object", "properties": properties, "required": [parameter]});
    let function = json!({"name": name, "description": description, "parameters": parameters});
    json!({"type": "function", "function": function})
}
