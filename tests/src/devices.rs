//! The ways in which a test can be given a device.

use std::path::Path;
use std::sync::LazyLock;

use laguna_cuda::Cuda;
use laguna_device::cpu::Cpu;
use laguna_device::gpu::{self, Adapter};
use laguna_device::{Device, Rig};
use laguna_runtime::{
    CacheType, Checkpoint, DeviceSettings, Engine, Instructions, Precision, Settings,
};
use laguna_shaders::Tiling;
use pollster::block_on;

/// The adapter that `--backend wgpu` would take.
pub fn best_adapter() -> &'static Adapter {
    // One instance for all tests: some drivers do not survive being loaded from two threads.
    static ADAPTERS: LazyLock<Vec<Adapter>> = LazyLock::new(|| block_on(gpu::adapters()));
    ADAPTERS.first().expect("this test needs a wgpu adapter")
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kind {
    Cpu,
    Wgpu,
    /// Only within [`on_emulator`](crate::on_emulator), or on real cards.
    Cuda,
}

#[derive(Clone, Copy, Debug)]
pub struct Setup {
    pub kind: Kind,
    /// The tensor-parallel and the pipeline-parallel size.
    pub layout: (usize, usize),
    /// WebGPU's default limits, and no optional feature.
    pub portable: bool,
    /// In place of the adapter's own.
    pub tiling: Option<Tiling>,
    pub max_binding_size: Option<u64>,
    /// Each card's own, in place of what it reports.
    pub memory: Option<u64>,
    pub cache: CacheType,
    /// For the CPU, in place of the best.
    pub instructions: Option<Instructions>,
}

impl Setup {
    pub const CPU: Self = Self {
        kind: Kind::Cpu,
        layout: (1, 1),
        portable: false,
        tiling: None,
        max_binding_size: None,
        memory: None,
        cache: CacheType::Auto,
        instructions: None,
    };
    pub const WGPU: Self = Self { kind: Kind::Wgpu, ..Self::CPU };
    pub const CUDA: Self = Self { kind: Kind::Cuda, ..Self::CPU };
    pub const PORTABLE: Self = Self { portable: true, ..Self::WGPU };
    /// The shaders that a real GPU gets, on whatever adapter there is.
    pub const GPU_TILES: Self = Self { tiling: Some(Tiling::GPU), ..Self::PORTABLE };

    /// The same with all that a GPU may have natively, but for cooperative matrices.
    pub fn native_tiles() -> Self {
        let size = best_adapter().subgroup_size().expect("this test needs subgroups");
        let lanes = size.min(Tiling::NATIVE.lanes);
        let tiling = Tiling { subgroups: true, lanes, integer_dots: true, ..Tiling::NATIVE };
        Self { tiling: Some(tiling), ..Self::WGPU }
    }

    /// With buffers so small that every golden case's experts, head and cache are cut.
    pub fn split(self) -> Self {
        Self { max_binding_size: Some(16 << 10), ..self }
    }

    /// As a discrete card has. Experts never leave a CPU whose memory is the host's.
    pub fn with_own_memory(self) -> Self {
        Self { memory: Some(4 << 30), ..self }
    }

    pub fn with_int8_cache(self) -> Self {
        Self { cache: CacheType::Int8, ..self }
    }

    pub fn using(self, instructions: Instructions) -> Self {
        Self { instructions: Some(instructions), ..self }
    }

    pub fn across(self, tensor: usize, pipeline: usize) -> Self {
        Self { layout: (tensor, pipeline), ..self }
    }

    pub fn device(self) -> Box<dyn Device> {
        let cards = 0..self.layout.0 * self.layout.1;
        if self.kind == Kind::Cuda {
            let found = laguna_cuda::cards().expect("there is a CUDA driver").len();
            let ids: Vec<usize> = cards.map(|card| card % found).collect();
            return Box::new(Cuda::open(&ids).expect("the cards open"));
        }
        let open = |_| -> Box<dyn Device> {
            if self.kind == Kind::Cpu {
                let cpu = self.instructions.map_or_else(|| Ok(Cpu::new()), Cpu::with);
                return Box::new(cpu.expect("the processor has the instructions"));
            }
            let opened = block_on(best_adapter().open(self.portable, self.tiling));
            Box::new(opened.expect("the adapter opens"))
        };
        Rig::join(cards.map(open).collect())
    }

    /// An engine with exact precision, a short context and 7 drafts a step or none, unless `adjust` says otherwise.
    pub fn engine(
        self,
        target: &Path,
        drafter: Option<&Path>,
        adjust: impl FnOnce(&mut Settings),
    ) -> Engine {
        self.engine_on(self.device(), target, drafter, adjust)
    }

    pub fn engine_on(
        self,
        device: Box<dyn Device>,
        target: &Path,
        drafter: Option<&Path>,
        adjust: impl FnOnce(&mut Settings),
    ) -> Engine {
        let mut device_settings = DeviceSettings::default();
        device_settings.max_binding_size = self.max_binding_size;
        device_settings.memory = self.memory;
        let device = device_settings.adopt(device);
        let mut settings = Settings::default();
        (settings.precision, settings.max_model_len, settings.max_num_seqs) =
            (Precision::Exact, Some(128), 2);
        settings.tensor_parallel_size = Some(self.layout.0);
        settings.pipeline_parallel_size = Some(self.layout.1);
        settings.num_speculative_tokens = Some(drafter.map_or(0, |_| 7));
        settings.kv_cache_dtype = self.cache;
        adjust(&mut settings);
        let open = |folder| Checkpoint::open(folder).expect("the checkpoint opens");
        let (target, drafter) = (open(target), drafter.map(open));
        block_on(Engine::new(device, &target, drafter.as_ref(), &settings, |_| {}))
            .expect("the model loads")
    }
}
