//! What the tests that cross crates share: their data, and the devices that they run on.

pub mod checks;
mod data;
mod devices;
mod emulator;
mod generate;
mod gguf;

use std::io::Write;

pub use data::{Tensors, config, copy_of, golden, max_difference, published, rewrite_tensors};
pub use devices::{Kind, Setup, best_adapter};
pub use emulator::{emulated_command, emulator_counts, log_on_emulator, on_emulator};
pub use generate::{Generated, generate, logits};
pub use gguf::Gguf;

fn is_set(variable: &str) -> bool {
    std::env::var(variable).is_ok_and(|value| value == "1")
}

/// Whether to run every combination of case and setting, which takes about an hour on a software
/// driver. Otherwise each case and each setting is run at least once.
pub fn exhaustive() -> bool {
    is_set("LAGUNA_EXHAUSTIVE")
}

/// Says, past the harness's capture, that the current test leaves something out.
pub fn report_skip(reason: &str) {
    let test = std::thread::current().name().unwrap_or_default().to_owned();
    writeln!(std::io::stderr(), "SKIPPED: {test}: {reason}").expect("stderr is open");
}

/// Skips for lack of something that could be installed, unless `LAGUNA_NO_SKIP` forbids it.
pub fn skip(reason: &str) {
    assert!(!is_set("LAGUNA_NO_SKIP"), "a skip is a failure here: {reason}");
    report_skip(reason);
}
