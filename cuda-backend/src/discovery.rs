//! Finds the cards, and says what is missing to use them.

use laguna_device::{Description, DeviceError};

use crate::driver::{self, Properties};
use crate::{Result, kernels, nvrtc};

/// The kernels need `cp.async` and bf16 tensor cores.
const OLDEST_CAPABILITY: (u32, u32) = (8, 0);

pub(crate) struct Found {
    pub description: Description,
    pub card: kernels::Card,
}

/// The cards that the CUDA driver shows, in the order of their ids. What is free on a card is
/// known only once it is open, so here all of it is taken to be.
///
/// # Errors
///
/// If the driver, NVRTC or a card is missing. The error says what to install.
pub fn cards() -> Result<Vec<Description>> {
    Ok(find()?.into_iter().map(|found| found.description).collect())
}

/// The ids of the cards that can run the kernels. The log names the others.
///
/// # Errors
///
/// As [`cards`], or if every card is too old.
pub fn usable_ids() -> Result<Vec<usize>> {
    let found = find()?;
    let (usable, old): (Vec<usize>, _) = (0..found.len()).partition(|&id| pick(&found, id).is_ok());
    if usable.is_empty() {
        pick(&found, 0)?;
    }
    for id in old {
        tracing::info!(
            "leaving out CUDA card {id}, {}: it is before sm_80",
            found[id].description.name
        );
    }
    Ok(usable)
}

pub(crate) fn find() -> Result<Vec<Found>> {
    let (driver, count) = driver::start()?;
    let (driver_major, driver_minor) = (driver as u32 / 1000, driver % 1000 / 10);
    nvrtc::version().map_err(DeviceError::new)?;
    if count == 0 {
        return Err(DeviceError::new(
            "the CUDA driver shows no card; see CUDA_VISIBLE_DEVICES".into(),
        ));
    }
    let describe = |id| {
        let Properties { name, bytes, card } = Properties::of(id)?;
        let (major, minor) = card.compute_capability;
        let name = format!("{name} (CUDA {driver_major}.{driver_minor}, sm_{major}{minor})");
        Ok(Found { description: card.describe(name, bytes), card })
    };
    (0..count).map(describe).collect()
}

/// The card with this id, if the kernels can run on it.
pub(crate) fn pick(found: &[Found], id: usize) -> Result<&Found> {
    match found.get(id) {
        None => Err(DeviceError::new(format!(
            "there is no CUDA card {id}: the ids go from 0 to {}, and may repeat",
            found.len() - 1
        ))),
        Some(old) if old.card.compute_capability < OLDEST_CAPABILITY => {
            Err(DeviceError::new(format!(
                "the CUDA kernels need sm_80 or later, and card {id} is {}: use --backend wgpu",
                old.description.name
            )))
        }
        Some(found) => Ok(found),
    }
}
