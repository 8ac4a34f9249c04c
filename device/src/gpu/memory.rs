//! How much memory an adapter has. wgpu does not tell, but the APIs beneath it do.

use super::{Adapter, Kind};
use crate::Memory;

/// What a GPU that shares the host's chips can use, given the driver's largest heap or its limit.
fn shared(host: Memory, host_total: u64, heap: Option<Memory>, limit: Option<u64>) -> Memory {
    match (host, heap, limit) {
        // More than the host has must have been set aside by the firmware, as on a Strix Halo.
        (_, Some(heap @ Memory::Dedicated { total, .. }), _) if total > host_total => heap,
        (Memory::Host(free), _, Some(limit)) => Memory::Host(free.min(limit)),
        (Memory::Unknown, _, Some(limit)) => Memory::Host(limit),
        _ => host,
    }
}

#[cfg(feature = "native")]
fn host_total() -> u64 {
    let mut system = sysinfo::System::new();
    system.refresh_memory();
    Some(system.total_memory()).filter(|&total| total > 0).unwrap_or(u64::MAX)
}

#[cfg(not(feature = "native"))]
fn host_total() -> u64 {
    u64::MAX
}

impl Adapter {
    pub(super) fn memory(&self) -> Memory {
        let (heap, limit) = (self.largest_heap(), self.budget());
        let whole = limit.map(|total| Memory::Dedicated { total, free: total });
        match self.kind() {
            Kind::Software => Memory::of_host(),
            Kind::Integrated => shared(Memory::of_host(), host_total(), heap, limit),
            Kind::Discrete | Kind::Other => heap.or(whole).unwrap_or(Memory::Unknown),
        }
    }

    /// Beyond this, command buffers fail. On Apple's chips it is two thirds to three quarters of RAM.
    #[cfg(all(feature = "native", target_os = "macos"))]
    #[expect(unsafe_code)]
    fn budget(&self) -> Option<u64> {
        use objc2_metal::MTLDevice;
        // SAFETY: the device is only queried, while the guard keeps the adapter alive.
        let adapter = unsafe { self.0.as_hal::<wgpu::hal::api::Metal>() }?;
        Some(adapter.raw_device().recommendedMaxWorkingSetSize()).filter(|&bytes| bytes > 0)
    }

    /// On DX12. Beyond this, Windows moves buffers to host memory.
    #[cfg(all(feature = "native", target_os = "windows"))]
    #[expect(unsafe_code)]
    fn budget(&self) -> Option<u64> {
        // SAFETY: the adapter is only queried, while the guard keeps it alive.
        let adapter = unsafe { self.0.as_hal::<wgpu::hal::api::Dx12>() }?;
        // The default group of segments is the local one.
        let memory = adapter.raw_adapter().query_video_memory_info(Default::default()).ok()?;
        Some(memory.Budget).filter(|&bytes| bytes > 0)
    }

    #[cfg(not(all(feature = "native", any(target_os = "macos", target_os = "windows"))))]
    fn budget(&self) -> Option<u64> {
        None
    }

    /// On Vulkan.
    #[cfg(all(feature = "native", any(target_os = "linux", target_os = "windows")))]
    #[expect(unsafe_code)]
    fn largest_heap(&self) -> Option<Memory> {
        use ash::{ext, vk};
        let mut budget = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
        // SAFETY: the handles are only queried, while the guard keeps the adapter alive, and the
        // extension's structure is asked for only where the device has it and the instance is 1.1.
        let properties = unsafe {
            let adapter = self.0.as_hal::<wgpu::hal::api::Vulkan>()?;
            let (instance, device) = (adapter.shared_instance(), adapter.raw_physical_device());
            if adapter.physical_device_capabilities().supports_extension(ext::memory_budget::NAME)
                && instance.instance_api_version() >= vk::API_VERSION_1_1
            {
                let mut query =
                    vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budget);
                instance.raw_instance().get_physical_device_memory_properties2(device, &mut query);
            }
            instance.raw_instance().get_physical_device_memory_properties(device)
        };
        let heaps = properties.memory_heaps_as_slice().iter().zip(budget.heap_budget);
        let local =
            heaps.filter(|(heap, _)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
        let (heap, budget) = local.max_by_key(|(heap, _)| heap.size)?;
        Some(Memory::Dedicated {
            total: heap.size,
            free: if budget == 0 { heap.size } else { budget },
        })
    }

    #[cfg(not(all(feature = "native", any(target_os = "linux", target_os = "windows"))))]
    fn largest_heap(&self) -> Option<Memory> {
        None
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_integrated_gpu_keeps_to_its_drivers_limit_and_uses_what_was_set_aside_for_it() {
        let heap = |gib: u64| Memory::Dedicated { total: gib << 30, free: gib << 30 };
        let with = |heap, limit| shared(Memory::Host(30 << 30), 32 << 30, heap, limit);
        assert_eq!(with(None, Some(21 << 30)), Memory::Host(21 << 30));
        assert_eq!(with(None, Some(31 << 30)), Memory::Host(30 << 30));
        assert_eq!(with(Some(heap(96)), None), heap(96));
        assert_eq!(with(Some(heap(31)), None), Memory::Host(30 << 30));
    }
}
