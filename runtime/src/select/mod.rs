//! Choosing a device.

use laguna_device::cpu::{Cpu, Instructions};
use laguna_device::gpu::{self, Adapter, Kind};
use laguna_device::{Description, Device, DeviceError, Memory, Rig, check, names};

/// Which kind of device to run on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// A hardware GPU that passes a check of its main kernels, a discrete one first; else the CPU.
    #[default]
    Auto,
    /// The best adapter that wgpu finds, even a software driver.
    Wgpu,
    /// The CPU device.
    Cpu,
}

/// How to choose and set up a device.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DeviceSettings {
    /// Which kind of device.
    pub backend: Backend,
    /// Keeps a GPU to WebGPU's default limits, with no optional feature.
    pub portable: bool,
    /// Cuts weights and the cache into buffers of this many bytes, if the device's limit is higher.
    pub max_binding_size: Option<u64>,
    /// Each card's memory in bytes, in place of what it reports.
    pub memory: Option<u64>,
    /// The cards to spread a model over, as `doctor` numbers them; by default the best one. An id
    /// may repeat, and on the CPU only their count matters.
    pub device_ids: Vec<usize>,
    /// What the CPU device uses, in place of the best that the processor has.
    pub cpu_instructions: Option<Instructions>,
}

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
            .min(self.cards[0].target.max_binding_bytes)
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

impl DeviceSettings {
    /// The default settings for a backend.
    pub fn new(backend: Backend) -> Self {
        Self { backend, ..Self::default() }
    }

    /// Opens a device, and logs which one and why.
    pub async fn open(&self) -> Result<OpenDevice, DeviceError> {
        let (device, reason) = match self.backend {
            Backend::Cpu => (None, "as asked"),
            Backend::Wgpu => {
                let adapters = gpu::adapters().await;
                if adapters.is_empty() {
                    return Err(DeviceError::new(
                        "wgpu found no adapter: install a Vulkan driver for your GPU (mesa-vulkan-drivers \
                         has a software one), or use --backend cpu"
                            .into(),
                    ));
                }
                let ids = if self.device_ids.is_empty() { &[0] } else { &self.device_ids[..] };
                (Some(self.open_adapters(&adapters, ids).await?), "wgpu, as asked")
            }
            Backend::Auto => {
                let adapters = &gpu::adapters().await;
                let hardware =
                    adapters.iter().take_while(|adapter| adapter.kind() != Kind::Software).count();
                let choices: Vec<Vec<usize>> = match self.device_ids.clone() {
                    ids if ids.is_empty() || hardware == 0 => {
                        (0..hardware).map(|id| vec![id]).collect()
                    }
                    ids => vec![ids],
                };
                let gpus = choices.iter().map(|ids| {
                    let name = adapters.get(ids[0]).map_or("wgpu".into(), Adapter::name);
                    (name, async move || self.open_adapters(&adapters[..hardware], ids).await)
                });
                first_that_passes(gpus.collect(), !adapters.is_empty()).await
            }
        };
        let device = self.adopt(device.map_or_else(|| self.open_cpus(), Ok)?);
        tracing::info!("running on {}: {reason}", device.name());
        Ok(device)
    }

    /// Applies the settings to a device that was opened some other way.
    #[doc(hidden)]
    pub fn adopt(&self, device: Box<dyn Device>) -> OpenDevice {
        let own = device.cards();
        let id = |card: usize| self.device_ids.get(card).unwrap_or(&card).to_owned();
        let is_host = |card: usize| matches!(own[card].memory, Memory::Host(_));
        let adjust = |(card, description): (usize, &Description)| {
            let mut description = description.clone();
            let split_bytes = &mut description.target.split_bytes;
            *split_bytes = self.max_binding_size.unwrap_or(u64::MAX).min(*split_bytes);
            // A repeated card, and the host's memory, count once.
            let sharers = (0..own.len())
                .filter(|&other| id(other) == id(card) || (is_host(other) && is_host(card)));
            description.memory = match self.memory {
                Some(total) => Memory::Dedicated { total, free: total },
                None => description.memory.divided(sharers.count() as u64),
            };
            description
        };
        OpenDevice { cards: own.iter().enumerate().map(adjust).collect(), device }
    }

    fn open_cpus(&self) -> Result<Box<dyn Device>, DeviceError> {
        let open = |_| {
            let cpu = self.cpu_instructions.map_or_else(|| Ok(Cpu::new()), Cpu::with)?;
            Ok(Box::new(cpu) as _)
        };
        (0..self.device_ids.len().max(1)).map(open).collect::<Result<_, _>>().map(Rig::join)
    }

    async fn open_adapters(
        &self,
        adapters: &[Adapter],
        ids: &[usize],
    ) -> Result<Box<dyn Device>, DeviceError> {
        let mut gpus: Vec<Box<dyn Device>> = Vec::new();
        for &id in ids {
            let adapter = adapters.get(id).ok_or_else(|| {
                DeviceError::new(format!(
                    "there is no adapter {id}: wgpu found {}; an id of --device-ids may repeat, as in 0,0",
                    adapters.len(),
                ))
            })?;
            gpus.push(Box::new(adapter.open_tuned(self.portable).await?));
        }
        Ok(Rig::join(gpus))
    }
}

/// The first of the named GPUs that opens and passes the start-up check, if any; and why.
async fn first_that_passes(
    gpus: Vec<(String, impl AsyncFnOnce() -> Result<Box<dyn Device>, DeviceError>)>,
    any_adapter: bool,
) -> (Option<Box<dyn Device>>, &'static str) {
    let reason = match (gpus.is_empty(), any_adapter) {
        (false, _) => "no GPU passed the start-up check (`laguna-rt doctor` has details)",
        (true, true) => {
            "the only GPU driver is a software one, which is slower (--backend wgpu takes it)"
        }
        (true, false) => "no GPU was found",
    };
    for (name, open) in gpus {
        let checked = async {
            let mut device = open().await?;
            check::start_up(device.as_mut()).await.map(|()| device)
        };
        match checked.await {
            Ok(device) => {
                return (Some(device), "the best hardware GPU whose kernels agree with the CPU");
            }
            Err(error) => tracing::warn!("not using {name}: {error}"),
        }
    }
    (None, reason)
}

#[cfg(test)]
mod tests;
