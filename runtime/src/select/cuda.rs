//! Opening CUDA cards, where the `cuda` feature allows it.

use laguna_device::{Device, DeviceError};

/// How many cards the driver shows. The error says what is missing.
#[cfg(feature = "cuda")]
pub(super) fn count() -> Result<usize, DeviceError> {
    laguna_cuda::cards().map(|cards| cards.len())
}

/// The cards with these ids, or all of them.
#[cfg(feature = "cuda")]
pub(super) fn open(ids: &[usize]) -> Result<Box<dyn Device>, DeviceError> {
    let all: Vec<usize> = (0..count()?).collect();
    Ok(Box::new(laguna_cuda::Cuda::open(if ids.is_empty() { &all } else { ids })?))
}

#[cfg(not(feature = "cuda"))]
pub(super) fn count() -> Result<usize, DeviceError> {
    Err(DeviceError::new("laguna-runtime was built without its `cuda` feature".into()))
}

#[cfg(not(feature = "cuda"))]
pub(super) fn open(_: &[usize]) -> Result<Box<dyn Device>, DeviceError> {
    Err(count().expect_err("there is no CUDA to count"))
}
