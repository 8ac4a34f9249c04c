//! The flags that name a device.

use anyhow::Result;
use clap::ValueEnum;
use clap::builder::{PossibleValuesParser, TypedValueParser};
use laguna_device::Description;
use laguna_runtime::{Backend, DeviceSettings, Instructions, OpenDevice, Settings};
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
    /// Use a GPU without first checking the model's kernels on it against the CPU's
    #[arg(long)]
    skip_start_up_check: bool,
    /// Keep a GPU to WebGPU's default limits, with no optional feature
    #[arg(long)]
    pub portable: bool,
    /// Cut weights and the cache into buffers of at most this size, such as 64KiB
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub max_binding_size: Option<u64>,
    /// Each card's memory, such as 24GiB, in place of what it reports
    #[arg(long, value_name = "SIZE", value_parser = size)]
    pub device_memory: Option<u64>,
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
            Some(BackendName::Cuda) => Backend::Cuda,
            None | Some(BackendName::Auto) => Backend::Auto,
        });
        (settings.portable, settings.max_binding_size) = (self.portable, self.max_binding_size);
        (settings.memory, settings.device_ids) = (self.device_memory, self.device_ids.clone());
        settings.cpu_instructions = self.cpu_instructions;
        let sizes = [engine.tensor_parallel_size, engine.pipeline_parallel_size];
        settings.card_count = sizes.into_iter().flatten().reduce(usize::saturating_mul);
        settings.skip_check = self.skip_start_up_check;
        settings
    }

    pub(crate) fn open(&self, engine: &Settings) -> Result<OpenDevice> {
        Ok(block_on(self.settings(engine).open())?)
    }

    /// The cards of the backend that was named; or else those that `open` would most likely take,
    /// without its check of their kernels.
    pub(crate) fn describe(&self, engine: &Settings) -> Result<Vec<Description>> {
        if self.backend.is_some() {
            return Ok(self.open(engine)?.cards().to_vec());
        }
        Ok(block_on(self.settings(engine).describe())?)
    }
}
