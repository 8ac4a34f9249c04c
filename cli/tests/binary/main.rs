//! The `laguna-rt` binary, as its users meet it.
#![cfg(test)]

mod commands;
mod cuda;
mod defaults;
#[cfg(target_os = "linux")]
mod drivers;
mod gguf;
mod hub;
mod launch_flags;
mod offload;
mod predictions;
mod rigs;
mod serve;
mod server_process;
#[cfg(target_os = "linux")]
mod start_up;
#[cfg(unix)]
mod terminal;
