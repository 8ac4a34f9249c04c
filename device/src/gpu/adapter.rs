//! Finding adapters, and what to ask of one.

use laguna_shaders::Tiling;
use wgpu::Features;

use super::Gpu;
use super::capabilities::{Kind, capabilities, webgpu};
use crate::{Description, DeviceError};

pub struct Adapter(pub(super) wgpu::Adapter);

const MATRIX_FEATURES: Features =
    Features::EXPERIMENTAL_COOPERATIVE_MATRIX.union(Features::SHADER_F16).union(Features::SUBGROUP);

/// The adapters that can run the kernels, best first. wgpu's `WGPU_BACKEND` limits the APIs tried,
/// and `WGPU_ADAPTER_NAME` keeps the adapters whose name has that text.
pub async fn adapters() -> Vec<Adapter> {
    if wgpu::Instance::enabled_backend_features().is_empty() {
        return Vec::new();
    }
    let mut descriptor = wgpu::InstanceDescriptor::new_without_display_handle();
    // The same in every build: validation layers and shader debug info only on request.
    descriptor.flags = wgpu::InstanceFlags::empty();
    let instance = wgpu::Instance::new(descriptor.with_env());
    let wanted = std::env::var("WGPU_ADAPTER_NAME").unwrap_or_default().to_lowercase();
    let usable = |Adapter(adapter): &Adapter| {
        adapter.get_downlevel_capabilities().flags.contains(wgpu::DownlevelFlags::COMPUTE_SHADERS)
            && adapter.get_info().name.to_lowercase().contains(&wanted)
    };
    let found = instance.enumerate_adapters(wgpu::Backends::all()).await;
    let mut adapters: Vec<Adapter> = found.into_iter().map(Adapter).filter(usable).collect();
    adapters.sort_by_key(|adapter| {
        (adapter.kind(), adapter.0.get_info().backend == wgpu::Backend::Dx12)
    });
    adapters
}

/// The fewest and the most threads. wgpu gives one range for all Metal devices, Intel's and AMD's too.
fn subgroup_sizes(info: &wgpu::AdapterInfo) -> [u32; 2] {
    if info.backend == wgpu::Backend::Metal && info.name.starts_with("Apple M") {
        return [32; 2];
    }
    [info.subgroup_min_size, info.subgroup_max_size]
}

impl Adapter {
    pub fn raw(&self) -> &wgpu::Adapter {
        &self.0
    }

    pub fn kind(&self) -> Kind {
        match self.0.get_info().device_type {
            wgpu::DeviceType::DiscreteGpu => Kind::Discrete,
            wgpu::DeviceType::IntegratedGpu => Kind::Integrated,
            wgpu::DeviceType::VirtualGpu | wgpu::DeviceType::Other => Kind::Other,
            wgpu::DeviceType::Cpu => Kind::Software,
        }
    }

    pub fn name(&self) -> String {
        let info = self.0.get_info();
        let driver = format!("{} {} {}", info.backend, info.driver, info.driver_info);
        // A browser may keep the name to itself.
        format!("{} [{}]", if info.name.is_empty() { "a GPU" } else { &info.name }, driver.trim())
    }

    /// What stays of its name when the driver is updated.
    #[cfg(feature = "native")]
    pub(super) fn model(&self) -> String {
        let info = self.0.get_info();
        format!("{} {} {} {}", info.name, info.backend, info.vendor, info.device)
    }

    /// The size of its largest cooperative matrices that the kernels can use: f16, with f32 sums.
    pub fn matrix_size(&self) -> Option<u32> {
        use wgpu::CooperativeScalarType::{F16, F32};
        let usable = self.0.features().contains(MATRIX_FEATURES)
            && self.0.limits().max_compute_workgroup_storage_size >= 32 << 10
            && self.subgroup_sizes()[1] <= 128;
        let shapes = self.0.cooperative_matrix_properties();
        [16, 8].into_iter().filter(|_| usable).find(|&size| {
            shapes.iter().any(|shape| {
                [shape.m_size, shape.n_size, shape.k_size] == [size; 3]
                    && (shape.ab_type, shape.cr_type) == (F16, F32)
            })
        })
    }

    /// The fewest threads that a subgroup may have, if there are subgroups.
    pub fn subgroup_size(&self) -> Option<u32> {
        self.0.features().contains(Features::SUBGROUP).then(|| self.subgroup_sizes()[0])
    }

    /// Only Vulkan tells whether `dot4I8Packed` is an instruction, and not a few dozen.
    #[cfg(all(feature = "native", any(target_os = "linux", target_os = "windows")))]
    #[expect(unsafe_code)]
    fn has_integer_dots(&self) -> bool {
        use ash::{khr, vk};
        let mut dots = vk::PhysicalDeviceShaderIntegerDotProductProperties::default();
        // SAFETY: the handles are only queried, while the guard keeps the adapter alive, and only
        // where the device has the extension and the instance is 1.1.
        unsafe {
            if let Some(adapter) = self.0.as_hal::<wgpu::hal::api::Vulkan>()
                && adapter.shared_instance().instance_api_version() >= vk::API_VERSION_1_1
                && adapter
                    .physical_device_capabilities()
                    .supports_extension(khr::shader_integer_dot_product::NAME)
            {
                let mut query = vk::PhysicalDeviceProperties2::default().push_next(&mut dots);
                let instance = adapter.shared_instance().raw_instance();
                instance.get_physical_device_properties2(adapter.raw_physical_device(), &mut query);
            }
        }
        dots.integer_dot_product4x8_bit_packed_signed_accelerated == vk::TRUE
    }

    #[cfg(not(all(feature = "native", any(target_os = "linux", target_os = "windows"))))]
    fn has_integer_dots(&self) -> bool {
        false
    }

    fn subgroup_sizes(&self) -> [u32; 2] {
        subgroup_sizes(&self.0.get_info())
    }

    /// The tile sizes that suit the adapter's kind.
    pub fn tiling(&self, portable: bool) -> Tiling {
        if self.kind() == Kind::Software {
            return Tiling::SOFTWARE;
        }
        let limits = self.0.limits();
        let threads =
            limits.max_compute_invocations_per_workgroup.min(limits.max_compute_workgroup_size_x);
        let is_roomy = limits.max_compute_workgroup_storage_size >= Tiling::NATIVE.workgroup_bytes
            && threads >= Tiling::NATIVE.combine_threads;
        if portable || !is_roomy {
            return Tiling::GPU;
        }
        // Below 16 lanes, too few threads would share a norm.
        let subgroup = self.subgroup_size().filter(|&size| size >= 16);
        Tiling {
            subgroups: subgroup.is_some(),
            lanes: subgroup.unwrap_or(u32::MAX).min(Tiling::GPU.lanes),
            integer_dots: subgroup.is_some() && self.has_integer_dots(),
            largest_subgroup: self.subgroup_sizes()[1].min(128),
            ..Tiling::NATIVE
        }
    }

    /// With no files to keep what it finds, tuning would be repeated at every start.
    #[cfg(not(feature = "native"))]
    pub async fn open_tuned(&self, portable: bool) -> Result<Gpu, DeviceError> {
        self.open(portable, None).await
    }

    /// `portable` keeps to WebGPU's default limits and features. `tiling` replaces the adapter's.
    pub async fn open(&self, portable: bool, tiling: Option<Tiling>) -> Result<Gpu, DeviceError> {
        let name = self.name();
        let tiling = tiling.unwrap_or_else(|| self.tiling(portable));
        let limits = if portable { wgpu::Limits::default() } else { self.0.limits() };
        let (capabilities, least) = (capabilities(self.kind(), &limits, tiling), webgpu(tiling));
        if capabilities.max_bindings < least.max_bindings
            || limits.max_compute_workgroup_storage_size < tiling.workgroup_bytes
            || limits.max_compute_invocations_per_workgroup < 256
        {
            return Err(DeviceError::new(format!(
                "{name} is below WebGPU's default limits for compute"
            )));
        }
        let mut required_features = Features::empty();
        required_features.set(Features::SUBGROUP, tiling.subgroups);
        if !portable {
            required_features |=
                self.0.features() & (Features::PIPELINE_CACHE | Features::TIMESTAMP_QUERY);
        }
        let mut experimental_features = wgpu::ExperimentalFeatures::disabled();
        #[expect(unsafe_code)]
        if tiling.matrix_size != 0 {
            required_features |= MATRIX_FEATURES;
            // SAFETY: the one kernel that has cooperative matrices loads and stores them within its
            // workgroup memory, in uniform control flow, in a shape that the adapter lists.
            experimental_features = unsafe { wgpu::ExperimentalFeatures::enabled() };
        }
        let descriptor = wgpu::DeviceDescriptor {
            required_features,
            experimental_features,
            required_limits: limits,
            memory_hints: wgpu::MemoryHints::MemoryUsage,
            ..Default::default()
        };
        let opened = self.0.request_device(&descriptor).await;
        let (device, queue) =
            opened.map_err(|error| DeviceError::new(format!("cannot open {name}: {error}")))?;
        let memory = self.memory();
        let least_flops_per_second = self.kind().least_flops_per_second();
        let description = Description {
            name,
            capabilities,
            tiling: Some(tiling),
            memory,
            least_flops_per_second,
        };
        Ok(Gpu::new(device, queue, description, tiling))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_apples_own_gpus_are_known_to_have_subgroups_of_32() {
        let sizes = |name: &str| {
            subgroup_sizes(&wgpu::AdapterInfo {
                name: name.into(),
                subgroup_min_size: 4,
                subgroup_max_size: 64,
                ..wgpu::AdapterInfo::new(wgpu::DeviceType::IntegratedGpu, wgpu::Backend::Metal)
            })
        };
        assert_eq!(sizes("Apple M3 Max"), [32, 32]);
        assert_eq!(sizes("Intel(R) Iris(TM) Plus Graphics"), [4, 64]);
        assert_eq!(sizes("Apple Paravirtual device"), [4, 64]);
    }
}
