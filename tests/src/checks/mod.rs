//! What every backend must get right. A check gives `None` if it was skipped.

pub mod golden;
pub mod kernels;
pub mod shaping;
pub mod speculation;
