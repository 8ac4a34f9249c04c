//! The graph compiler: from a model's config to the [`Program`] that a device runs.
//!
//! A [`Model`] holds the graphs of a target and its drafter, written as unfused mathematics.
//! [`compile`] takes them through the passes and gives one [`Plan`](plan::Plan) per step shape.
//! Nothing here touches a file, a GPU or a thread.
//!
//! This crate is internal to laguna-rt: its items are public for the sibling crates only.

pub mod config;
pub mod format;
mod ir;
mod layout;
mod models;
mod passes;
pub mod plan;
pub mod predict;
mod program;
pub mod rope;
pub mod step;
mod target;
pub mod tensors;

pub use layout::Layout;
pub use models::{Model, Rounded};
pub use program::{CompileError, Footprint, Options, Program, Upload, compile, compile_shapes};
pub use target::{Target, Tiling};
