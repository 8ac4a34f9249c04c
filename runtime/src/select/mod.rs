//! Choosing among CUDA, wgpu and the CPU.

mod cuda;
mod open_device;

use laguna_device::cpu::{Cpu, Instructions};
use laguna_device::gpu::{self, Adapter, Kind};
use laguna_device::{Description, Device, DeviceError, Memory, Rig, check};
pub use open_device::OpenDevice;

/// A device, and why it was taken.
type Choice = (Box<dyn Device>, &'static str);

/// What [`Backend::Auto`] does with a GPU before it takes it.
#[derive(Clone, Copy, PartialEq)]
enum Trial {
    Check,
    Trust,
}

/// Which kind of device to run on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Backend {
    /// The first of these whose main kernels pass a check: the CUDA cards, a discrete GPU on wgpu,
    /// another hardware GPU. Else the CPU.
    #[default]
    Auto,
    /// The best adapter that wgpu finds, even a software driver.
    Wgpu,
    /// The CPU device.
    Cpu,
    /// NVIDIA cards, through the driver and NVRTC. It needs the `cuda` feature.
    Cuda,
}

/// How to choose and set up a device.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct DeviceSettings {
    /// Which kind of device.
    pub backend: Backend,
    /// Keeps a GPU to WebGPU's default limits, with no optional feature. `Auto` then skips CUDA.
    pub portable: bool,
    /// Cuts weights and the cache into buffers of this many bytes, if the device's limit is higher.
    pub max_binding_size: Option<u64>,
    /// Each card's memory in bytes, in place of what it reports.
    pub memory: Option<u64>,
    /// The cards to spread a model over, as `doctor` numbers them; by default all CUDA cards, or
    /// the best adapter. An id
    /// may repeat, and on the CPU only their count matters.
    pub device_ids: Vec<usize>,
    /// What the CPU device uses, in place of the best that the processor has.
    pub cpu_instructions: Option<Instructions>,
}

impl DeviceSettings {
    /// The default settings for a backend.
    pub fn new(backend: Backend) -> Self {
        Self { backend, ..Self::default() }
    }

    /// Opens a device, and logs which one and why.
    pub async fn open(&self) -> Result<OpenDevice, DeviceError> {
        let (device, reason) = self.choose(Trial::Check).await?;
        let device = self.adopt(device);
        tracing::info!("running on {}: {reason}", device.name());
        Ok(device)
    }

    /// The cards that [`Self::open`] would give, were their kernels to pass the check.
    #[doc(hidden)]
    pub async fn describe(&self) -> Result<Vec<Description>, DeviceError> {
        let (device, _) = self.choose(Trial::Trust).await?;
        Ok(self.adopt(device).cards)
    }

    async fn choose(&self, trial: Trial) -> Result<Choice, DeviceError> {
        match self.backend {
            Backend::Cpu => Ok((self.open_cpus()?, "as asked")),
            Backend::Cuda => Ok((cuda::open(&self.device_ids)?, "CUDA, as asked")),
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
                Ok((self.open_adapters(&adapters, ids).await?, "wgpu, as asked"))
            }
            Backend::Auto => {
                if let Some(cuda) = self.sound_cuda(trial).await? {
                    return Ok((cuda, "CUDA passed its start-up check"));
                }
                let (gpu, reason) = self.sound_gpu(trial).await;
                Ok((gpu.map_or_else(|| self.open_cpus(), Ok)?, reason))
            }
        }
    }

    /// The error is for ids that name no card, where there are CUDA cards.
    async fn sound_cuda(&self, trial: Trial) -> Result<Option<Box<dyn Device>>, DeviceError> {
        if self.portable {
            return Ok(None);
        }
        let ids = &self.device_ids;
        match cuda::count() {
            Err(error) if trial == Trial::Check => tracing::info!("not using CUDA: {error}"),
            Err(_) => {}
            Ok(count) if ids.iter().any(|&id| id >= count) => {
                return Err(DeviceError::new(format!(
                    "this needs the CUDA cards {ids:?}, but there are {count}; an id of --device-ids may repeat, as in 0,0"
                )));
            }
            Ok(_) => return Ok(passed("CUDA", cuda::open(ids), trial).await),
        }
        Ok(None)
    }

    /// A hardware GPU on wgpu, if one passes; and why or why not.
    async fn sound_gpu(&self, trial: Trial) -> (Option<Box<dyn Device>>, &'static str) {
        let adapters = &gpu::adapters().await;
        let hardware =
            adapters.iter().take_while(|adapter| adapter.kind() != Kind::Software).count();
        let choices: Vec<Vec<usize>> = match self.device_ids.clone() {
            ids if ids.is_empty() || hardware == 0 => (0..hardware).map(|id| vec![id]).collect(),
            ids => vec![ids],
        };
        let gpus = choices.iter().map(|ids| {
            let name = adapters.get(ids[0]).map_or("wgpu".into(), Adapter::name);
            (name, async move || self.open_adapters(&adapters[..hardware], ids).await)
        });
        first_that_passes(gpus.collect(), !adapters.is_empty(), trial).await
    }

    /// Applies the settings to a device that was opened some other way.
    #[doc(hidden)]
    pub fn adopt(&self, device: Box<dyn Device>) -> OpenDevice {
        let own = device.cards();
        let id = |card: usize| self.device_ids.get(card).unwrap_or(&card).to_owned();
        let is_host = |card: usize| matches!(own[card].memory, Memory::Host(_));
        let adjust = |(card, description): (usize, &Description)| {
            let mut description = description.clone();
            let split_bytes = self.max_binding_size.unwrap_or(u64::MAX);
            description.capabilities = description.capabilities.split_at(split_bytes);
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
    trial: Trial,
) -> (Option<Box<dyn Device>>, &'static str) {
    let reason = match (gpus.is_empty(), any_adapter) {
        (false, _) => "no GPU passed the start-up check (`laguna-rt doctor` has details)",
        (true, true) => {
            "the only GPU driver is a software one, which is slower (--backend wgpu takes it)"
        }
        (true, false) => "no GPU was found",
    };
    for (name, open) in gpus {
        if let Some(device) = passed(&name, open().await, trial).await {
            return (Some(device), "the best hardware GPU whose kernels agree with the CPU");
        }
    }
    (None, reason)
}

/// The device, if it has opened and passes the trial. Otherwise the log says why not.
async fn passed(
    name: &str,
    opened: Result<Box<dyn Device>, DeviceError>,
    trial: Trial,
) -> Option<Box<dyn Device>> {
    let checked = async {
        let mut device = opened?;
        if trial == Trial::Check {
            check::start_up(device.as_mut()).await?;
        }
        Ok::<_, DeviceError>(device)
    };
    checked.await.inspect_err(|error| tracing::warn!("not using {name}: {error}")).ok()
}

#[cfg(test)]
mod tests;
