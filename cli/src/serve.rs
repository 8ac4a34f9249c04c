//! `laguna-rt serve`: the HTTP server.

use std::num::NonZero;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, ensure};
use clap::ValueEnum;
use laguna_runtime::{Engine, ModelFiles};
use laguna_server::{BoxError, ModelSource, ReasoningField, Server, ServerOptions};

use crate::model::EngineArgs;
use crate::offload::ForeignPlacement;
use crate::sampling::SamplingArgs;

#[derive(Clone, Copy, ValueEnum)]
enum ReasoningFieldName {
    Both,
    Reasoning,
    #[value(name = "reasoning_content")]
    ReasoningContent,
}

#[derive(clap::Args)]
pub(crate) struct Args {
    /// The address to listen on. 0.0.0.0 lets other machines in; see --api-key.
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port to listen on. 0 takes a free one, which is logged.
    #[arg(long, default_value_t = 8000)]
    port: u16,
    /// The key that every request must present, except those for /health, /metrics, /version and /
    #[arg(long, value_name = "KEY", env = "LAGUNA_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// What clients may call the model; replies use the first [default: MODEL]
    #[arg(long, value_name = "NAME", num_args = 1..)]
    served_model_name: Vec<String>,
    /// A Jinja file, or its text, to use in place of the checkpoint's chat template
    #[arg(long, value_name = "FILE")]
    chat_template: Option<PathBuf>,
    /// Defaults for the chat template's variables, such as {"enable_thinking": false}
    #[arg(long, value_name = "JSON")]
    default_chat_template_kwargs: Option<String>,
    /// Where the defaults for generation come from: auto (the checkpoint), vllm (nowhere), or a folder with a generation_config.json
    #[arg(long, value_name = "SOURCE", default_value = "auto")]
    generation_config: PathBuf,
    /// Keys to use in place of those of generation_config.json, such as {"max_new_tokens": 4096}
    #[arg(long, value_name = "JSON")]
    override_generation_config: Option<String>,
    /// End the reasoning after N tokens, unless a request has its own budget
    #[arg(long, value_name = "N")]
    thinking_token_budget: Option<usize>,
    /// Where chat completions put the reasoning
    #[arg(long, value_name = "FIELD", default_value = "both")]
    reasoning_field: ReasoningFieldName,
    /// The web pages that may send requests, such as http://localhost:3000, or * [default: none]
    #[arg(long, value_name = "ORIGINS", value_delimiter = ',')]
    allowed_origins: Vec<String>,
    /// With N requests waiting to start, further ones get a 503
    #[arg(long, value_name = "N", default_value_t = ServerOptions::default().max_queued_requests)]
    max_queued_requests: NonZero<usize>,
    /// How long running requests may go on after SIGTERM [default: 30]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    shutdown_timeout: Option<Duration>,
    /// Exit with an error if one step takes longer [default: 300, or more on a slow device]
    #[arg(long, value_name = "SECONDS", value_parser = seconds)]
    step_timeout: Option<Duration>,
    /// Offer every step at /trace, for `laguna-rt view`. It holds users' text, so without --api-key it is for localhost only
    #[arg(long)]
    trace: bool,
    /// Record every step, users' text included, for `laguna-rt view FILE`. An earlier recording there is moved to a numbered name, and any other file is refused
    #[arg(long, value_name = "FILE")]
    trace_file: Option<PathBuf>,
    /// Offer this folder from scripts/build-web at /viewer. A release archive's binary has the page built in
    #[arg(long, value_name = "DIR", requires = "trace", hide_short_help = true)]
    viewer_page: Option<PathBuf>,
    /// Fail unless the checkpoint's `quant_method` is this. It converts nothing.
    #[arg(long, value_name = "METHOD", hide_short_help = true)]
    quantization: Option<String>,
    /// llama-server's context, which all its requests share
    #[arg(long, hide = true)]
    ctx_size: Option<usize>,
    #[command(flatten)]
    placement: ForeignPlacement,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

fn seconds(text: &str) -> anyhow::Result<Duration> {
    Ok(Duration::try_from_secs_f64(text.parse()?)?)
}

pub(crate) fn main(args: Args) -> anyhow::Result<()> {
    let mut options = ServerOptions::default();
    options.api_key = args.api_key;
    options.model_names = args.served_model_name;
    options.chat_template = args.chat_template;
    options.chat_template_kwargs = args.default_chat_template_kwargs;
    options.thinking_token_budget = args.thinking_token_budget;
    options.reasoning_field = match args.reasoning_field {
        ReasoningFieldName::Both => ReasoningField::Both,
        ReasoningFieldName::Reasoning => ReasoningField::Reasoning,
        ReasoningFieldName::ReasoningContent => ReasoningField::ReasoningContent,
    };
    options.sampling = args.sampling.options();
    options.generation_config = generation_config(&args.generation_config)?;
    options.override_generation_config = args.override_generation_config;
    options.allowed_origins = args.allowed_origins;
    options.max_queued_requests = args.max_queued_requests;
    options.shutdown_timeout = args.shutdown_timeout.unwrap_or(options.shutdown_timeout);
    options.step_timeout = args.step_timeout;
    options.trace = args.trace;
    options.trace_file = args.trace_file;
    options.viewer_page = args.viewer_page;
    let server = Server::bind(&args.host, args.port)?;
    if let Some(method) = &args.quantization {
        check_quantization(&args.engine.files()?, method)?;
    }
    Ok(server.run(args.engine.with_foreign(args.ctx_size, args.placement), options)?)
}

fn generation_config(source: &Path) -> anyhow::Result<Option<String>> {
    match source.to_str() {
        Some("auto") => Ok(None),
        // Of our built-in defaults, only this one is not neutral.
        Some("vllm") => Ok(Some(r#"{"top_k": 0}"#.to_owned())),
        _ => {
            let path = source.join("generation_config.json");
            let text =
                std::fs::read_to_string(&path).with_context(|| path.display().to_string())?;
            Ok(Some(text.trim_start_matches('\u{feff}').to_owned()))
        }
    }
}

fn check_quantization(files: &ModelFiles, expected: &str) -> anyhow::Result<()> {
    let found = files.quantization_method()?.unwrap_or("none".into());
    ensure!(
        found == expected,
        "--quantization is {expected}, but the checkpoint's is {found}; leave the flag out"
    );
    Ok(())
}

impl ModelSource for EngineArgs {
    fn name(&self) -> &str {
        EngineArgs::name(self)
    }

    fn drafter_name(&self) -> Option<&str> {
        self.drafter()
    }

    fn files(&self) -> Result<ModelFiles, BoxError> {
        Ok(EngineArgs::files(self)?)
    }

    fn load(&self) -> Result<Engine, BoxError> {
        Ok(EngineArgs::load(self)?)
    }
}
