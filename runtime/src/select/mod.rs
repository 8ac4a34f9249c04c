//! Choosing among CUDA, wgpu and the CPU.

mod cuda;
mod open_device;

use laguna_device::cpu::{Cpu, Instructions};
use laguna_device::gpu::{self, Adapter, Kind};
use laguna_device::{Description, Device, DeviceError, Memory, Rig, check};
pub use open_device::OpenDevice;

/// A GPU, or none for the CPU; and why.
type Choice = (Option<Box<dyn Device>>, &'static str);

const NONE_PASSED: &str = "no GPU passed the start-up check (`laguna-rt doctor` has details)";

/// What [`Backend::Auto`] does with a GPU before it takes it.
#[derive(Clone, Copy, PartialEq)]
enum Trial {
    Check,
    Trust,
    /// As `Trust`, but nothing will run on it.
    Describe,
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
    /// The cards to spread a model over, as `doctor` numbers them; by default all CUDA cards that
    /// are recent enough, or the best adapter. An id may repeat, and on the CPU only their count matters.
    pub device_ids: Vec<usize>,
    /// Where there are no ids: how many of the first usable cards to take.
    pub card_count: Option<usize>,
    /// Takes a GPU and all its fast paths without checking any kernel against the CPU's.
    pub skip_check: bool,
    /// What the CPU device uses, in place of the best that the processor has.
    pub cpu_instructions: Option<Instructions>,
}

impl DeviceSettings {
    /// The default settings for a backend.
    pub fn new(backend: Backend) -> Self {
        Self { backend, ..Self::default() }
    }

    /// Opens a device, and logs which one and why.
    ///
    /// An [`Engine`](crate::Engine) checks a GPU again, with its model's own kernels. If those fail,
    /// [`Backend::Auto`] then goes on to the next device.
    pub async fn open(&self) -> Result<OpenDevice, DeviceError> {
        self.open_after(Vec::new()).await
    }

    /// `failed` names the GPUs that have failed a model's check.
    async fn open_after(&self, failed: Vec<String>) -> Result<OpenDevice, DeviceError> {
        let trial = if self.skip_check { Trial::Trust } else { Trial::Check };
        let (gpu, reason) = self.choose(trial, &failed).await?;
        let needs_check = gpu.is_some() && !self.skip_check;
        let choice = (self.backend == Backend::Auto).then(|| (self.clone(), failed));
        let device = OpenDevice { needs_check, choice, ..self.adopt_or_take_cpus(gpu)? };
        let reason = if self.skip_check { "unchecked, as asked" } else { reason };
        tracing::info!("running on {}: {reason}", device.name());
        Ok(device)
    }

    /// The cards that [`Self::open`] would give, were their kernels to pass the check.
    #[doc(hidden)]
    pub async fn describe(&self) -> Result<Vec<Description>, DeviceError> {
        let (gpu, _) = self.choose(Trial::Describe, &[]).await?;
        Ok(self.adopt_or_take_cpus(gpu)?.cards)
    }

    /// The ids for wgpu and the CPU. There are none if nothing was asked.
    fn asked_ids(&self) -> Vec<usize> {
        if self.device_ids.is_empty() {
            (0..self.card_count.unwrap_or(0)).collect()
        } else {
            self.device_ids.clone()
        }
    }

    async fn choose(&self, trial: Trial, failed: &[String]) -> Result<Choice, DeviceError> {
        match self.backend {
            Backend::Cpu => Ok((None, "as asked")),
            Backend::Cuda => Ok((Some(cuda::open(&cuda::ids(self)??)?), "CUDA, as asked")),
            Backend::Wgpu => {
                let adapters = gpu::adapters().await;
                if adapters.is_empty() {
                    return Err(DeviceError::new(
                        "wgpu found no adapter: install a Vulkan driver for your GPU (mesa-vulkan-drivers \
                         has a software one), or use --backend cpu"
                            .into(),
                    ));
                }
                let ids = self.asked_ids();
                let ids = if ids.is_empty() { &[0] } else { &ids[..] };
                Ok((Some(self.open_adapters(&adapters, ids).await?), "wgpu, as asked"))
            }
            // CUDA comes first, so it has had its turn if any GPU has.
            Backend::Auto
                if failed.is_empty()
                    && let Some(cuda) = self.sound_cuda(trial).await? =>
            {
                Ok((Some(cuda), "CUDA passed its start-up check"))
            }
            Backend::Auto => self.sound_gpu(trial, failed).await,
        }
    }

    /// The error is for ids that name no card, where there are CUDA cards.
    async fn sound_cuda(&self, trial: Trial) -> Result<Option<Box<dyn Device>>, DeviceError> {
        if self.portable {
            return Ok(None);
        }
        match cuda::ids(self) {
            Err(_) if trial == Trial::Describe => {}
            Err(error) => tracing::info!("not using CUDA: {error}"),
            Ok(ids) => return Ok(passed("CUDA", cuda::open(&ids?), trial).await),
        }
        Ok(None)
    }

    /// A hardware GPU on wgpu, if one passes. The error is for ids that name none.
    async fn sound_gpu(&self, trial: Trial, failed: &[String]) -> Result<Choice, DeviceError> {
        let adapters = &gpu::adapters().await;
        let hardware =
            adapters.iter().take_while(|adapter| adapter.kind() != Kind::Software).count();
        // A count of cards alone, on a machine that has no GPU, is a layout for the CPU.
        let named = if hardware == 0 { self.device_ids.clone() } else { self.asked_ids() };
        // CUDA cards that exist have failed their check, which the log has told.
        let are_cudas = || !self.portable && matches!(cuda::ids(self), Ok(Ok(_)));
        if let Some(id) = named.into_iter().find(|&id| id >= hardware && !are_cudas()) {
            return Err(DeviceError::new(format!(
                "there is no GPU {id}: CUDA is not in use, and wgpu found {hardware}; `laguna-rt doctor` \
                 lists the ids for --device-ids, which may repeat, and --backend cpu needs no GPU"
            )));
        }
        let choices: Vec<Vec<usize>> = match self.asked_ids() {
            ids if ids.is_empty() || hardware == 0 => (0..hardware).map(|id| vec![id]).collect(),
            ids => vec![ids],
        };
        let gpus = choices.iter().map(|ids| {
            let name = adapters.get(ids[0]).map_or("wgpu".into(), Adapter::name);
            (name, async move || self.open_adapters(&adapters[..hardware], ids).await)
        });
        let untried = gpus.filter(|(name, _)| !failed.contains(name)).collect();
        Ok(match first_that_passes(untried, !adapters.is_empty(), trial).await {
            (None, _) if !failed.is_empty() => (None, NONE_PASSED),
            choice => choice,
        })
    }

    fn adopt_or_take_cpus(&self, gpu: Option<Box<dyn Device>>) -> Result<OpenDevice, DeviceError> {
        Ok(self.adopt(gpu.map_or_else(|| self.open_cpus(), Ok)?))
    }

    /// Applies the settings to a device that was opened some other way. Nothing checks it.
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
        let cards = own.iter().enumerate().map(adjust).collect();
        OpenDevice { cards, device, needs_check: false, choice: None }
    }

    fn open_cpus(&self) -> Result<Box<dyn Device>, DeviceError> {
        let open = |_| {
            let cpu = self.cpu_instructions.map_or_else(|| Ok(Cpu::new()), Cpu::with)?;
            Ok(Box::new(cpu) as _)
        };
        (0..self.asked_ids().len().max(1)).map(open).collect::<Result<_, _>>().map(Rig::join)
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
            let mut gpu = adapter.open_tuned(self.portable).await?;
            // A stray write by a software driver would be to our own memory.
            let is_trusted = !self.skip_check && !self.portable && adapter.kind() != Kind::Software;
            if is_trusted && !cfg!(debug_assertions) {
                gpu.drop_bounds_checks();
            }
            gpus.push(Box::new(gpu));
        }
        Ok(Rig::join(gpus))
    }
}

/// The first of the named GPUs that opens and passes the start-up check, if any; and why.
async fn first_that_passes(
    gpus: Vec<(String, impl AsyncFnOnce() -> Result<Box<dyn Device>, DeviceError>)>,
    any_adapter: bool,
    trial: Trial,
) -> Choice {
    let reason = match (gpus.is_empty(), any_adapter) {
        (false, _) => NONE_PASSED,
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
            check::plain_start_up(device.as_mut()).await?;
        }
        Ok::<_, DeviceError>(device)
    };
    checked.await.inspect_err(|error| tracing::warn!("not using {name}: {error}")).ok()
}

#[cfg(test)]
mod tests;
