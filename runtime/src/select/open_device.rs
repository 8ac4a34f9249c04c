//! A device with the user's settings applied.

use laguna_device::{Description, Device, DeviceError, names};

use super::DeviceSettings;

/// A device that is ready for an [`Engine`](crate::Engine).
pub struct OpenDevice {
    pub(crate) device: Box<dyn Device>,
    /// The device's own, with the settings applied.
    pub(crate) cards: Vec<Description>,
    /// Whether an engine is to check its model's kernels on it.
    pub(crate) needs_check: bool,
    /// If it was chosen automatically: by what settings, and the GPUs that have failed before it.
    pub(super) choice: Option<(DeviceSettings, Vec<String>)>,
}

impl OpenDevice {
    /// The device to take after this one's `failure` of a model's check, if another may be taken.
    pub(crate) async fn next_best(self, failure: DeviceError) -> Result<Self, DeviceError> {
        let (name, Self { device, cards, choice, .. }) = (self.name(), self);
        let Some((settings, mut failed)) = choice else {
            return Err(DeviceError::new(format!("{name} failed the start-up check: {failure}")));
        };
        tracing::warn!("not using {name}: {failure}");
        // The next may be the same card through another API, and needs its memory.
        drop(device);
        failed.push(cards[0].name.clone());
        settings.open_after(failed).await
    }

    /// Makes a failed check an error, so that no other device takes this one's place.
    #[doc(hidden)]
    pub fn insist(&mut self) {
        self.choice = None;
    }

    /// The names of its cards, with their API and driver.
    pub fn name(&self) -> String {
        names(&self.cards)
    }

    /// Measures the bytes a second that the first card reads and writes in a copy.
    #[doc(hidden)]
    pub async fn copy_bandwidth(&mut self) -> Result<f64, DeviceError> {
        const TIMES: u32 = 8;
        // Far more than any card's cache.
        let affordable = self.cards[0].memory.usable(0.4).unwrap_or(u64::MAX);
        let bytes = (512 << 20)
            .min(self.cards[0].capabilities.max_binding_bytes)
            .min(affordable)
            .next_multiple_of(16)
            .max(16);
        let time = self.device.time_copies(bytes, TIMES).await?;
        Ok(2.0 * bytes as f64 * f64::from(TIMES) / time.as_secs_f64())
    }

    #[doc(hidden)]
    pub fn cards(&self) -> &[Description] {
        &self.cards
    }
}
