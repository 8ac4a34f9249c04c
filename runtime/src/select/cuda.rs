//! Opening CUDA cards, where the `cuda` feature allows it.

use laguna_device::{Device, DeviceError};

use super::DeviceSettings;

/// The ids of the cards that `settings` ask for. The outer error says what is missing to use CUDA at
/// all, and the inner one that the cards are too few.
#[cfg(feature = "cuda")]
pub(super) fn ids(
    settings: &DeviceSettings,
) -> Result<Result<Vec<usize>, DeviceError>, DeviceError> {
    let (ids, count) = (&settings.device_ids, laguna_cuda::cards()?.len());
    let too_few = |needed: String, count: usize| {
        Ok(Err(DeviceError::new(format!(
            "this needs {needed}, but there are {count}; an id of --device-ids may repeat, as in 0,0"
        ))))
    };
    if ids.iter().any(|&id| id >= count) {
        return too_few(format!("the CUDA cards {ids:?}"), count);
    }
    if !ids.is_empty() {
        return Ok(Ok(ids.clone()));
    }
    let usable = laguna_cuda::usable_ids()?;
    let wanted = settings.card_count.unwrap_or(usable.len());
    match usable.get(..wanted) {
        Some(first) => Ok(Ok(first.into())),
        None => too_few(format!("{wanted} CUDA cards"), usable.len()),
    }
}

#[cfg(feature = "cuda")]
pub(super) fn open(ids: &[usize]) -> Result<Box<dyn Device>, DeviceError> {
    Ok(Box::new(laguna_cuda::Cuda::open(ids)?))
}

#[cfg(not(feature = "cuda"))]
pub(super) fn ids(_: &DeviceSettings) -> Result<Result<Vec<usize>, DeviceError>, DeviceError> {
    Err(DeviceError::new("laguna-runtime was built without its `cuda` feature".into()))
}

#[cfg(not(feature = "cuda"))]
pub(super) fn open(_: &[usize]) -> Result<Box<dyn Device>, DeviceError> {
    unreachable!("there are no ids to open")
}
