//! The tests that cross crates, as one binary: it is linked once, and keeps every core busy.
#![cfg(test)]

mod builtin;
mod bytes_read;
mod checkpoints;
mod coalescing;
mod compilers;
mod cuda;
mod cuda_attention;
mod cuda_decode;
mod cuda_device;
mod cuda_discovery;
mod cuda_emulator;
mod cuda_links;
mod cuda_rig;
mod cuda_rounded;
mod cuda_router;
mod cuda_sass;
mod cuda_shapes;
mod cuda_sums;
mod devices;
mod election;
mod engine;
mod gguf;
mod golden;
mod kernels;
mod look_up;
mod offload;
mod plans;
mod rounding;
mod shaping;
mod sharding;
mod sharing;
mod speculation;
mod tiers;
mod trace;
mod tuning;
