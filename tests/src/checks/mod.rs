//! What every backend must get right.

pub mod golden;
pub mod kernels;
pub mod nans;
pub mod offload;
pub mod shaping;
pub mod speculation;
pub mod tiers;
