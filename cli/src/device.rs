//! The flags that name a device, and the choice of a backend.

use anyhow::{Result, bail};
use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use laguna_cuda::Cuda;
use laguna_device::gpu::{self, Kind};
use laguna_device::{Description, check};
use laguna_runtime::{Backend, DeviceError, DeviceSettings, Instructions, OpenDevice, Settings};
use pollster::block_on;

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub(crate) enum BackendName {
    /// CUDA, else a hardware GPU through wgpu, if it passes a start-up check; else the CPU
    Auto,
    /// NVIDIA cards, through the driver and NVRTC
    Cuda,
    /// The best adapter that wgpu finds, even a software driver
    Wgpu,
    /// The CPU
    Cpu,
}

#[derive(Clone, clap::Args)]
#[command(next_help_heading = "Device")]
pub(crate) struct DeviceArgs {
    /// Where to run [default: auto]
    #[arg(long)]
    pub backend: Option<BackendName>,
    /// The cards to use, as `doctor` numbers them; one may repeat [default: all CUDA cards, or the best adapter]
    #[arg(long, value_name = "IDS", value_delimiter = ',')]
    device_ids: Vec<usize>,
    /// Keep a GPU to WebGPU's default limits, with no optional feature
    #[arg(long)]
    pub portable: bool,
    /// Cut weights and the cache into buffers of at most this size, such as 64KiB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub max_binding_size: Option<u64>,
    /// Each card's memory, such as 24GiB, in place of what it reports
    #[arg(long, value_name = "SIZE", value_parser = size)]
    device_memory: Option<u64>,
    /// The vector instructions that the CPU uses [default: the best that it has]
    #[arg(long, value_name = "SET", value_parser = instructions())]
    cpu_instructions: Option<Instructions>,
}

fn instructions() -> impl TypedValueParser<Value = Instructions> {
    PossibleValuesParser::new(Instructions::ALL.map(Instructions::name)).map(|name| {
        let named = Instructions::ALL.into_iter().find(|set| set.name() == name);
        named.expect("the parser takes only these names")
    })
}

fn size(text: &str) -> Result<u64, String> {
    text.parse::<bytesize::ByteSize>().map(|size| size.as_u64())
}

impl DeviceArgs {
    fn settings(&self, engine: &Settings) -> DeviceSettings {
        let mut settings = DeviceSettings::new(match self.backend {
            Some(BackendName::Wgpu) => Backend::Wgpu,
            Some(BackendName::Cpu) => Backend::Cpu,
            None | Some(BackendName::Auto | BackendName::Cuda) => Backend::Auto,
        });
        (settings.portable, settings.max_binding_size) = (self.portable, self.max_binding_size);
        (settings.memory, settings.device_ids) = (self.device_memory, self.device_ids.clone());
        settings.cpu_instructions = self.cpu_instructions;
        let sizes = [engine.tensor_parallel_size, engine.pipeline_parallel_size];
        if settings.device_ids.is_empty() && sizes != [None; 2] {
            settings.device_ids = (0..sizes.into_iter().flatten().product()).collect();
        }
        settings
    }

    pub(crate) fn open(&self, engine: &Settings) -> Result<OpenDevice> {
        let settings = self.settings(engine);
        let adopt = |cuda, reason: &str| {
            let device = settings.adopt(Box::new(cuda));
            tracing::info!("running on {}: {reason}", device.name());
            Ok(device)
        };
        match (self.backend.unwrap_or(BackendName::Auto), &settings.device_ids[..]) {
            (BackendName::Cuda, ids) => {
                return adopt(open_cuda(ids, laguna_cuda::cards()?.len())?, "CUDA, as asked");
            }
            (BackendName::Auto, ids) if !self.portable => match laguna_cuda::cards() {
                Ok(cards) if ids.iter().any(|&id| id >= cards.len()) => {
                    bail!(
                        "this needs the CUDA cards {ids:?}, but there are {}; an id of --device-ids may repeat, as in 0,0",
                        cards.len()
                    );
                }
                Ok(cards) => match open_checked_cuda(ids, cards.len()) {
                    Ok(cuda) => return adopt(cuda, "CUDA passed its start-up check"),
                    Err(error) => tracing::warn!("not using CUDA: {error}"),
                },
                Err(error) => tracing::info!("not using CUDA: {error}"),
            },
            _ => {}
        }
        Ok(block_on(settings.open())?)
    }

    /// The cards of the backend that was named; or else those that `open` would most likely take,
    /// without its check of their kernels.
    pub(crate) fn describe(&self, engine: &Settings) -> Result<Vec<Description>> {
        let mut settings = self.settings(engine);
        if self.backend.is_some() {
            return Ok(self.open(engine)?.cards().to_vec());
        }
        if let Ok(cards) = laguna_cuda::cards()
            && let Ok(cuda) = open_cuda(&settings.device_ids, cards.len())
        {
            return Ok(settings.adopt(Box::new(cuda)).cards().to_vec());
        }
        let adapters = block_on(gpu::adapters());
        let has_gpu = adapters.first().is_some_and(|adapter| adapter.kind() != Kind::Software);
        settings.backend = if has_gpu { Backend::Wgpu } else { Backend::Cpu };
        Ok(block_on(settings.open())?.cards().to_vec())
    }
}

/// The cards with these ids, or all `count` of them.
fn open_cuda(ids: &[usize], count: usize) -> Result<Cuda, DeviceError> {
    let all: Vec<usize> = (0..count).collect();
    Cuda::open(if ids.is_empty() { &all } else { ids })
}

fn open_checked_cuda(ids: &[usize], count: usize) -> Result<Cuda, DeviceError> {
    let mut cuda = open_cuda(ids, count)?;
    block_on(check::start_up(&mut cuda)).map(|()| cuda)
}
