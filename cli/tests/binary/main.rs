//! The `laguna-rt` binary, as its users meet it.
#![cfg(test)]

mod commands;
mod cuda;
mod gguf;
mod hub;
mod rigs;
mod serve;
mod server_process;
