//! The graph compiler: from a model's config to the [`Program`] that a device runs.
//!
//! A [`Model`] holds the graphs of a target and its drafter, written as unfused mathematics.
//! [`compile`] takes them through the passes and gives one [`Plan`](plan::Plan) per step shape.
//! Nothing here touches a file, a GPU or a thread.
//!
//! This crate is internal to laguna-rt: its items are public for the sibling crates only.

mod balance;
mod capabilities;
mod compile;
pub mod config;
mod error;
pub mod format;
mod ir;
mod layout;
mod models;
mod options;
mod page_map;
mod passes;
pub mod plan;
pub mod predict;
mod program;
pub mod rope;
pub mod step;
pub mod tensors;

pub use balance::deal_layers;
pub use capabilities::{Blocking, Capabilities, FastPaths, QueryRuns};
pub use compile::{compile, compile_shapes};
pub use error::CompileError;
pub use layout::Layout;
pub use models::{Model, Rounded};
pub use options::{Offload, Options};
pub use page_map::{PageMap, Place};
pub use program::{Footprint, Program, Upload};

/// A byte count for people.
pub fn human_bytes(bytes: u64) -> String {
    match bytes {
        0..0x10_0000 => format!("{:.1} KiB", bytes as f64 / 1024.0),
        0x10_0000..0x4000_0000 => format!("{:.1} MiB", bytes as f64 / f64::from(1 << 20)),
        _ => format!("{:.2} GiB", bytes as f64 / f64::from(1 << 30)),
    }
}
