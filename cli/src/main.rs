//! The `laguna-rt` command.

// First, so that the other modules get its `eprintln!`.
#[macro_use]
mod log;

mod aliases;
mod bench;
mod bench_tiers;
mod cache_type;
mod device;
mod digests;
mod doctor;
mod dump;
mod ending;
mod inspect;
mod links;
mod model;
mod offload;
mod output;
mod plan;
#[cfg(feature = "hub")]
mod pull;
mod run;
mod sampling;
mod serve;
mod tiers;
#[cfg(feature = "viewer")]
mod view;

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::{Parser, Subcommand};

/// Runs poolside's Laguna models, with their DFlash drafter, on any GPU or on the CPU.
#[derive(Parser)]
#[command(name = "laguna-rt", version)]
struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Subcommand)]
enum Command {
    /// Serve a model over an OpenAI-compatible HTTP API
    Serve(Box<serve::Args>),
    /// Answer one prompt, or chat in the terminal
    Run(run::Args),
    /// Download a model from huggingface.co, check every byte of it, and print where it is
    #[cfg(feature = "hub")]
    Pull(pull::Args),
    /// Watch drafts and experts: of a model, a live server or a recording
    #[cfg(feature = "viewer")]
    View(view::Args),
    /// Write the logits and experts for a list of token ids, to compare with another engine
    Dump(dump::Args),
    /// Show what a step launches and reads, and what fits on a rig, without reading weights
    Plan(plan::Args),
    /// Show what a checkpoint holds, and the template and stop tokens that would be used
    Inspect(inspect::Args),
    /// Time prefill, decode steps and each kernel
    Bench(bench::Args),
    /// Print digests of results that must not depend on a step's size, a transport or a run
    #[command(hide = true)]
    Digests(digests::Args),
    /// List the devices, and check every kernel on each against the CPU
    Doctor(doctor::Args),
    /// Check and time each way for CUDA cards to exchange values, and print JSON
    #[command(hide = true)]
    Links(links::Args),
}

fn main() -> ExitCode {
    let arguments = aliases::arguments();
    log::start();
    let cli = Cli::try_parse_from(arguments).unwrap_or_else(|error| {
        log::flush();
        error.exit()
    });
    let serves = matches!(cli.command, Command::Serve(_));
    if !serves {
        log::write_directly();
    }
    #[cfg(unix)]
    ending::explain_unreadable_mappings();
    let status = run(cli.command);
    log::flush();
    if serves {
        ending::exit_at_once(status);
    }
    status.into()
}

fn run(command: Command) -> u8 {
    let result = match command {
        Command::Serve(args) => serve::main(*args),
        Command::Run(args) => run::main(args),
        #[cfg(feature = "hub")]
        Command::Pull(args) => pull::main(args),
        #[cfg(feature = "viewer")]
        Command::View(args) => view::main(args),
        Command::Dump(args) => dump::main(args),
        Command::Plan(args) => plan::main(args),
        Command::Inspect(args) => inspect::main(args),
        Command::Bench(args) => bench::main(args),
        Command::Digests(args) => digests::main(args),
        Command::Doctor(args) => doctor::main(args),
        Command::Links(args) => links::main(args),
    };
    let Err(error) = result else { return 0 };
    // A reader such as `head` has seen enough.
    if error.downcast_ref::<std::io::Error>().is_some_and(|io| io.kind() == ErrorKind::BrokenPipe) {
        return 0;
    }
    eprintln!("error: {}", laguna_chat::visible(&format!("{error:#}")));
    1
}
