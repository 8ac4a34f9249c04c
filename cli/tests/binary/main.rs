//! The `laguna-rt` binary, as its users meet it.
#![cfg(test)]

mod commands;
mod cuda;
mod defaults;
mod gguf;
mod hub;
mod launch_flags;
mod offload;
mod predictions;
mod rigs;
mod serve;
mod server_process;
#[cfg(unix)]
mod terminal;
