//! Runs laguna-rt's plans on NVIDIA cards.
//!
//! The driver, NVRTC and NCCL are loaded when first needed, so a program that links this crate also
//! runs where they are missing. [`cards`] lists what there is, and [`Cuda::open`] gives a
//! [`Device`](laguna_device::Device).

mod actions;
mod card;
mod cubins;
mod device;
mod discovery;
mod driver;
mod feeder;
#[doc(hidden)]
pub mod kernels;
mod launchers;
mod libraries;
mod links;
mod machine;
#[doc(hidden)]
pub mod nvrtc;
mod plain;
mod porter;
mod prepared;
mod queue;
mod waiting;

pub use device::Cuda;
pub use discovery::{cards, usable_ids};
pub use links::{Timing, Transport, Trial};
#[doc(hidden)]
pub use plain::wanted_paths;

type Result<T> = std::result::Result<T, laguna_device::DeviceError>;
