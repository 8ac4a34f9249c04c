//! A device with the user's settings applied.

use laguna_device::{Description, Device, DeviceError, names};

/// A device that is ready for an [`Engine`](crate::Engine).
pub struct OpenDevice {
    pub(crate) device: Box<dyn Device>,
    /// The device's own, with the settings applied.
    pub(crate) cards: Vec<Description>,
}

impl OpenDevice {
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
