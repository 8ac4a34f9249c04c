//! `laguna-rt run`: one answer, or a chat in the terminal.

use std::io::{self, IsTerminal, Write};
use std::num::NonZero;

use anyhow::Context;
use laguna_server::{Conversation, ConversationOptions, Error};

use crate::model::EngineArgs;
use crate::output::stdout;
use crate::sampling::SamplingArgs;

#[derive(clap::Args)]
pub(crate) struct Args {
    /// Answer this and exit. Without it, each line of standard input is a turn of a chat.
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,
    /// The system prompt [default: the chat template's]
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,
    /// Whether the model reasons before it answers [default: the checkpoint's]
    #[arg(long, value_name = "BOOL")]
    thinking: Option<bool>,
    /// The most tokens in one answer [default: the rest of the context]
    #[arg(long, value_name = "N")]
    max_tokens: Option<NonZero<usize>>,
    #[command(flatten)]
    sampling: SamplingArgs,
    #[command(flatten)]
    engine: EngineArgs,
}

pub(crate) fn main(args: Args) -> anyhow::Result<()> {
    let mut options = ConversationOptions::default();
    options.system = args.system;
    options.thinking = args.thinking;
    options.max_tokens = args.max_tokens.map(NonZero::get);
    options.sampling = args.sampling.options();

    let mut conversation = Conversation::start(args.engine.for_one_request(), options)?;
    match args.prompt {
        Some(prompt) => answer(&mut conversation, &prompt),
        None => chat(&mut conversation),
    }
}

fn chat(conversation: &mut Conversation) -> anyhow::Result<()> {
    let is_interactive = io::stdin().is_terminal();
    if is_interactive {
        eprintln!("Type a message and press Enter. Ctrl-C leaves.");
    }
    let mut lines = io::stdin().lines();
    loop {
        if is_interactive {
            eprint!("> ");
        }
        let Some(line) = lines.next() else { return Ok(()) };
        let line = line.context("cannot read standard input")?;
        if !line.trim().is_empty() {
            answer(conversation, &line)?;
        }
    }
}

/// The answer goes to standard output and its figures to standard error.
fn answer(conversation: &mut Conversation, text: &str) -> anyhow::Result<()> {
    let mut out = stdout();
    let reply = match conversation.ask(text, &mut out) {
        // Unwrapped, so that `main` recognises a closed pipe.
        Err(Error::Io(error)) => return Err(error.into()),
        reply => reply?,
    };
    writeln!(out)?;
    eprintln!("[{reply}]");
    Ok(())
}
