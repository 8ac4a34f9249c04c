//! `laguna-rt view`: the viewer, on a model, a server or a recording.

use std::path::{Path, PathBuf};

use anyhow::anyhow;
use laguna_chat::BoxError;
use laguna_viewer::Viewer;

use crate::model::EngineArgs;

const SOURCE_HELP: &str = "A model to run, the http:// address of a server that has --trace, or a \
                           file that --trace-file wrote";

#[derive(clap::Args)]
#[command(mut_arg("model", |model| model.value_name("MODEL|URL|FILE").help(SOURCE_HELP)))]
pub(crate) struct Args {
    /// Send this as soon as the model is ready; may be repeated
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Vec<String>,
    /// The key of the server at URL
    #[arg(long, value_name = "KEY", env = "LAGUNA_API_KEY", hide_env_values = true)]
    api_key: Option<String>,
    /// Print coloured text, as without a display, and open no window
    #[arg(long)]
    terminal: bool,
    /// Write the recording to this new file in Chrome's trace format, for Perfetto, and open no window
    #[arg(long, value_name = "OUT", conflicts_with_all = ["prompt", "terminal"])]
    export: Option<PathBuf>,
    #[command(flatten)]
    engine: EngineArgs,
}

pub(crate) fn main(args: Args) -> anyhow::Result<()> {
    view(args).map_err(|error| match error.downcast::<std::io::Error>() {
        Ok(error) => (*error).into(),
        Err(error) => anyhow!(error),
    })
}

fn view(args: Args) -> Result<(), BoxError> {
    let source = args.engine.name();
    if let Some(out) = &args.export {
        if source.contains("://") || !is_recording(source.as_ref()) {
            return Err("--export takes a recording, which `serve --trace-file` makes".into());
        }
        return laguna_viewer::export(source.as_ref(), out);
    }
    let viewer = if source.contains("://") {
        Viewer::attach(source, args.api_key)?
    } else if is_recording(source.as_ref()) {
        Viewer::replay(source.as_ref())?
    } else {
        Viewer::run(args.engine)?
    };
    args.prompt.iter().try_for_each(|prompt| viewer.ask(prompt, false))?;
    if args.terminal { viewer.show_in_terminal() } else { viewer.show() }
}

/// Any file that is not a part of a checkpoint. A missing `.jsonl` is reported as a missing file.
fn is_recording(path: &Path) -> bool {
    match path.extension().and_then(|extension| extension.to_str()) {
        Some("jsonl") => true,
        Some("gguf" | "safetensors") => false,
        _ => path.is_file() && !path.ends_with("config.json"),
    }
}
