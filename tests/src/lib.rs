//! What the tests that cross crates share: their data, and the devices that they run on.
//!
//! Nothing here skips: what is missing is a panic. A test that needs more than a bare clone and the
//! CPU says so in `#[ignore = "needs ..."]`, and `scripts/test` runs those whose needs it can meet.

pub mod checks;
mod data;
mod devices;
mod emulator;
mod generate;
mod gguf;
mod programs;
mod watcher;

pub use data::{
    Tensors, as_really_sent, config, copy_of, golden, has_published_data, max_difference,
    published, rewrite_tensors,
};
pub use devices::{Kind, Setup, best_adapter};
pub use emulator::{emulated_command, emulator_counts, log_on_emulator, on_emulator};
pub use generate::{Generated, generate, logits};
pub use gguf::Gguf;
pub use programs::{compile_in, compile_rounding};
pub use watcher::{Load, Watcher};

/// Whether checks try every combination of case and setting, as `scripts/test --long` has them do.
/// Otherwise each case and each setting is run at least once.
pub fn exhaustive() -> bool {
    std::env::var("LAGUNA_EXHAUSTIVE").is_ok_and(|value| value == "1")
}
