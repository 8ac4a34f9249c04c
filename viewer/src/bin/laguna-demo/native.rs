//! The demo as a program.

use std::io::ErrorKind;
use std::process::ExitCode;

use clap::Parser;
use laguna_chat::{BoxError, ModelSource};
use laguna_runtime::{Backend, Checkpoint, DeviceSettings, Engine, ModelFiles, Settings, builtin};
use laguna_viewer::{Viewer, demo_prompts};
use pollster::block_on;

/// Shows speculative decoding and expert routing live, on a toy Laguna model that is built in.
#[derive(Parser)]
#[command(name = "laguna-demo", version)]
struct Args {
    /// Print coloured text, as without a display, and open no window
    #[arg(long)]
    terminal: bool,
    /// Run the model on the CPU even if there is a GPU
    #[arg(long)]
    cpu: bool,
}

struct Toy(Backend);

impl ModelSource for Toy {
    fn name(&self) -> &str {
        "the built-in toy model"
    }

    fn drafter_name(&self) -> Option<&str> {
        Some("its DFlash drafter")
    }

    fn files(&self) -> Result<ModelFiles, BoxError> {
        Ok(ModelFiles::locate(builtin::NAME)?)
    }

    fn load(&self) -> Result<Engine, BoxError> {
        let target = Checkpoint::from_files(&self.files()?)?;
        let drafter = Checkpoint::from_files(&ModelFiles::locate_drafter(builtin::NAME)?)?;
        // One request at a time needs few plans, and so few kernels to compile.
        let mut settings = Settings::default();
        (settings.max_num_seqs, settings.max_model_len) = (1, Some(4096));
        let device = block_on(DeviceSettings::new(self.0).open())?;
        let mut engine = block_on(Engine::new(device, &target, Some(&drafter), &settings, |_| {}))?;
        block_on(engine.warm_up())?;
        Ok(engine)
    }
}

fn show(args: &Args) -> Result<(), BoxError> {
    let mut viewer = Viewer::run(Toy(if args.cpu { Backend::Cpu } else { Backend::Auto }))?;
    viewer.slow_down();
    demo_prompts().try_for_each(|(text, offers_tools)| viewer.ask(text, offers_tools))?;
    if args.terminal { viewer.show_in_terminal() } else { viewer.show() }
}

pub(super) fn main() -> ExitCode {
    let Err(error) = show(&Args::parse()) else { return ExitCode::SUCCESS };
    // A reader such as `head` has seen enough.
    if error.downcast_ref::<std::io::Error>().is_some_and(|io| io.kind() == ErrorKind::BrokenPipe) {
        return ExitCode::SUCCESS;
    }
    eprintln!("error: {}", laguna_chat::visible(&error.to_string()));
    ExitCode::FAILURE
}
