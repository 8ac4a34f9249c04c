//! What the operator of a server can choose.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use laguna_chat::{ChatTemplate, Json, Overrides, SamplingOptions};

use crate::error::Error;

/// The settings of a [`Server`](crate::Server). Its defaults for requests win over the checkpoint's.
#[derive(Clone)]
#[non_exhaustive]
pub struct ServerOptions {
    /// What clients may call the model; replies use the first. Empty means the source's name.
    pub model_names: Vec<String>,
    /// What every request must present, except those for `/health`, `/metrics`, `/version`, `/viewer` and `/`.
    pub api_key: Option<String>,
    /// A Jinja file, or its text, to use in place of the checkpoint's chat template.
    pub chat_template: Option<PathBuf>,
    /// A JSON object of defaults for the chat template's variables.
    pub chat_template_kwargs: Option<String>,
    /// The defaults for sampling. With a seed, equal requests that have none get equal answers.
    pub sampling: SamplingOptions,
    /// A JSON object to use in place of the defaults in the checkpoint's `generation_config.json`.
    pub generation_config: Option<String>,
    /// A JSON object with keys to use in place of that file's. `sampling` wins over them.
    pub override_generation_config: Option<String>,
    /// The default for how many tokens the model may reason.
    pub thinking_token_budget: Option<usize>,
    /// Where chat completions put the reasoning.
    pub reasoning_field: ReasoningField,
    /// The web pages that may send requests, such as `http://localhost:3000`, or `*` for all.
    pub allowed_origins: Vec<String>,
    /// With this many requests waiting to start, further ones get a 503.
    pub max_queued_requests: NonZero<usize>,
    /// How long running requests may go on after SIGTERM.
    pub shutdown_timeout: Duration,
    /// A step that takes longer ends the server. `None` is 5 minutes, or more on a slow device.
    pub step_timeout: Option<Duration>,
    /// Whether `/trace` streams every step, users' text included. Without a key it is for localhost.
    pub trace: bool,
    /// A file to record every step in. An earlier recording there is moved to a numbered name, and
    /// any other file is refused.
    pub trace_file: Option<PathBuf>,
    /// A folder from `scripts/build-web`, to offer at `/viewer` if `trace` is on.
    pub viewer_page: Option<PathBuf>,
}

impl Default for ServerOptions {
    fn default() -> Self {
        Self {
            model_names: Vec::new(),
            api_key: None,
            chat_template: None,
            chat_template_kwargs: None,
            sampling: SamplingOptions::default(),
            generation_config: None,
            override_generation_config: None,
            thinking_token_budget: None,
            reasoning_field: ReasoningField::default(),
            allowed_origins: Vec::new(),
            max_queued_requests: NonZero::new(1024).expect("it is not 0"),
            shutdown_timeout: Duration::from_secs(30),
            step_timeout: None,
            trace: false,
            trace_file: None,
            viewer_page: None,
        }
    }
}

/// The field that holds the reasoning in a chat completion.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum ReasoningField {
    /// Both fields. Most clients take the first one that they know.
    #[default]
    Both,
    /// `reasoning`, as in vLLM.
    Reasoning,
    /// `reasoning_content`, as in SGLang and llama-server.
    ReasoningContent,
}

impl ServerOptions {
    /// Also checks all the options, so that a mistake does not wait for the model.
    pub(super) fn overrides(&self) -> Result<Overrides, Error> {
        if self
            .api_key
            .as_ref()
            .is_some_and(|key| key.is_empty() || !key.bytes().all(|it| it.is_ascii_graphic()))
        {
            return Err(Error::Option(
                "the API key must be printable ASCII, without spaces".to_owned(),
            ));
        }
        let is_origin = |text: &str| {
            text.split_once("://").is_some_and(|(_, host)| !host.is_empty() && !host.contains('/'))
        };
        if let Some(text) = self.allowed_origins.iter().find(|it| *it != "*" && !is_origin(it)) {
            return Err(Error::Option(format!(
                "an origin is * or has the form http://localhost:3000, with no path, but one is {text}"
            )));
        }

        let kwargs = self.chat_template_kwargs.as_deref().unwrap_or("{}");
        let variables = serde_json::from_str::<Json>(kwargs).ok().and_then(|json| json.entries());
        let template_variables = variables.ok_or_else(|| {
            Error::Option(format!(
                "the chat template's kwargs must be a JSON object, but are {kwargs}"
            ))
        })?;
        let keys = |json: &Option<String>| {
            json.as_deref().map(serde_json::from_str).transpose().map_err(|error| {
                Error::Option(format!("a generation config must be a JSON object: {error}"))
            })
        };
        let overrides = Overrides {
            chat_template: self.chat_template.as_deref().map(read_template).transpose()?,
            template_variables,
            sampling: self.sampling,
            thinking_budget: self.thinking_token_budget,
            generation_config: keys(&self.generation_config)?,
            generation_keys: keys(&self.override_generation_config)?.unwrap_or_default(),
        };
        overrides.validate().map_err(Error::Option)?;
        Ok(overrides)
    }
}

/// As in other servers, a value with Jinja's marks in it is the template itself.
fn read_template(given: &Path) -> Result<String, Error> {
    let has_marks = |text: &&str| (text.contains("{{") || text.contains("{%")) && !given.exists();
    let inline = given.to_str().filter(has_marks);
    let invalid = |reason| match inline {
        Some(_) => Error::Option(format!("the chat template is not valid: {reason}")),
        None => Error::File { path: given.to_owned(), reason },
    };
    let source = inline.map_or_else(|| std::fs::read_to_string(given), |text| Ok(text.to_owned()));
    let source = source.map_err(|error| {
        invalid(format!(
            "{error}. A chat template is a Jinja file or its text, and not a name; leave it out \
             to use the model's own"
        ))
    })?;
    let source = source.trim_start_matches('\u{feff}');
    ChatTemplate::new(source, Vec::new()).map_err(|error| invalid(error.to_string()))?;
    Ok(source.to_owned())
}
