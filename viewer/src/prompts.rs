//! Sends the user's prompts, one after another. Their answers come back through the trace.

use std::io::BufRead;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use serde_json::{Value, json};

use crate::feed::{Feed, Status};
use crate::remote::{Remote, error_message};

/// How many drafts each step of a request verifies.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Width {
    /// All that the drafter can give.
    Full,
    /// Whatever the server does unasked: adaptive, unless it was given a width.
    Default,
    Fixed(u32),
}

#[derive(Clone, Debug)]
pub(crate) struct Prompt {
    pub(crate) text: String,
    pub(crate) width: Width,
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
            width: Width::Full,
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
    /// A chat request. `max_width` is absent if the server has no drafter.
    fn request(&self, max_width: Option<u32>) -> Value {
        let mut request = json!({
            "messages": [{"role": "user", "content": self.text}],
            "stream": true,
            "temperature": self.temperature,
            "top_k": self.top_k,
            "top_p": self.top_p,
            "max_tokens": self.max_tokens,
            "chat_template_kwargs": {"enable_thinking": self.thinks},
        });
        let width = max_width.and_then(|most| match self.width {
            Width::Full => Some(most),
            Width::Default => None,
            Width::Fixed(width) => Some(width.min(most)),
        });
        if let Some(width) = width {
            request["num_speculative_tokens"] = width.into();
        }
        if self.offers_tools {
            request["tools"] = json!([
                tool("read_file", "Read a file", "path"),
                tool("run_command", "Run a shell command", "command"),
            ]);
        }
        request
    }
}

fn tool(name: &str, description: &str, parameter: &str) -> Value {
    let properties = json!({parameter: {"type": "string"}});
    let parameters = json!({"type": "object", "properties": properties, "required": [parameter]});
    let function = json!({"name": name, "description": description, "parameters": parameters});
    json!({"type": "function", "function": function})
}

#[derive(Clone)]
pub(crate) struct Prompter {
    feed: Feed,
    queue: mpsc::Sender<(u64, Prompt)>,
    /// Counts the calls of `stop`. A prompt from before the last one is given up.
    stops: Arc<AtomicU64>,
}

impl Prompter {
    pub(crate) fn start(remote: Remote, feed: Feed) -> Self {
        let (queue, prompts) = mpsc::channel();
        let prompter = Self { feed: feed.clone(), queue, stops: Arc::default() };
        let stops = prompter.stops.clone();
        thread::spawn(move || {
            for (stops_before, prompt) in prompts {
                let is_wanted = || stops.load(Ordering::Relaxed) == stops_before;
                let error = ask(&remote, &feed, &prompt, is_wanted).err();
                feed.update(|state| {
                    state.unanswered -= 1;
                    state.prompt_error = error.or(state.prompt_error.take());
                });
            }
        });
        prompter
    }

    /// Takes the feed's lock.
    pub(crate) fn send(&self, prompt: Prompt) {
        self.feed.update(|state| {
            state.unanswered += 1;
            state.prompt_error = None;
        });
        let stops = self.stops.load(Ordering::Relaxed);
        self.queue.send((stops, prompt)).expect("the thread outlives its senders");
    }

    /// Hangs up on the running prompt, which cancels it, and forgets those that wait.
    pub(crate) fn stop(&self) {
        self.stops.fetch_add(1, Ordering::Relaxed);
    }
}

fn ask(
    remote: &Remote,
    feed: &Feed,
    prompt: &Prompt,
    is_wanted: impl Fn() -> bool,
) -> Result<(), String> {
    // Steps that run before the trace is connected would never be seen.
    while is_wanted() && feed.lock().status != Status::Live {
        thread::sleep(Duration::from_millis(20));
    }
    if !is_wanted() {
        return Ok(());
    }
    let max_width = feed.lock().recording.as_ref().and_then(|recording| recording.max_width());
    let reply = remote.chat(&prompt.request(max_width)).map_err(|refusal| refusal.reason)?;
    for line in reply.lines().take_while(|_| is_wanted()) {
        let line = line.map_err(|error| error.to_string())?;
        if let Some(message) = line.strip_prefix("data: ").and_then(error_message) {
            return Err(message);
        }
    }
    Ok(())
}
