//! A toy Laguna and its drafter, embedded so that there is a model to run without a download.
//!
//! [`ModelFiles::locate`] and [`ModelFiles::locate_drafter`] find them under [`NAME`]. Their weights,
//! and so what they write, may change with any release.
//!
//! [`ModelFiles::locate`]: crate::ModelFiles::locate
//! [`ModelFiles::locate_drafter`]: crate::ModelFiles::locate_drafter

use laguna_compiler::tensors::Role;

/// What both models are called. A folder of this name is `./builtin`.
pub const NAME: &str = "builtin";

/// Requests that the model understands. It answers the last with words that no drafter can foresee.
pub const EXAMPLES: &[&str] = &[
    "Write a Python function that returns the nth Fibonacci number.",
    "Write a Rust function called quick_check that checks whether a number is prime.",
    "Write a JavaScript function that sorts a list of numbers.",
    "Write FizzBuzz up to 30 in Rust.",
    "Hello!",
    "Give me a long list of random words.",
];

/// Files of `runtime/builtin`, which `scripts/train_builtin.py` writes.
macro_rules! embed {
    ($folder:literal: $($name:literal),+) => {
        &[$(($name, include_bytes!(concat!("../builtin/", $folder, "/", $name)))),+]
    };
}

// Statics, since each use of a constant could put another copy in the binary.
static TARGET: &[(&str, &[u8])] = embed!("target":
    "config.json", "model.safetensors", "generation_config.json", "tokenizer.json",
    "tokenizer_config.json", "chat_template.jinja"
);
static DRAFTER: &[(&str, &[u8])] = embed!("drafter": "config.json", "model.safetensors");

/// What a model is called in messages, and its files by name.
pub(crate) fn files(role: Role) -> (&'static str, &'static [(&'static str, &'static [u8])]) {
    match role {
        Role::Target => (NAME, TARGET),
        Role::Drafter => ("builtin's drafter", DRAFTER),
    }
}
