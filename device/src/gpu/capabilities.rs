//! What a plan may ask of a wgpu adapter.

use laguna_compiler::Capabilities;
use laguna_compiler::plan::Cost;
use laguna_shaders::Tiling;

/// In order of preference.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Kind {
    Discrete,
    Integrated,
    Other,
    Software,
}

/// Vulkan and DX12 bind no more than this, and shaders index with 32 bits.
const LARGEST_BINDING: u64 = 1 << 31;
/// More would only make longer shaders.
const MOST_BINDINGS: u32 = 16;
/// Debian's lavapipe silently ends an invocation's loops after 65,535 iterations in all.
const SOFTWARE_LOOP_ITERATIONS: u32 = 60_000;

impl Kind {
    /// Drivers reset a card that is busy for about two seconds. These take under one on a small
    /// discrete card (800 GFLOP/s, 40 GB/s) and on an integrated one (200 GFLOP/s, 20 GB/s).
    fn longest_submission(self) -> Cost {
        match self {
            Self::Discrete => Cost::at_most(1 << 39, 16 << 30),
            Self::Integrated | Self::Other => Cost::at_most(1 << 37, 8 << 30),
            Self::Software => Cost::UNLIMITED,
        }
    }

    pub(super) fn least_flops_per_second(self) -> f64 {
        match self {
            Self::Discrete => 1e11,
            Self::Integrated | Self::Other => 1e10,
            Self::Software => 1e8,
        }
    }
}

pub(super) fn capabilities(kind: Kind, limits: &wgpu::Limits, tiling: Tiling) -> Capabilities {
    let bindable = limits.max_storage_buffer_binding_size.min(limits.max_buffer_size);
    let max_binding_bytes = bindable.min(LARGEST_BINDING) / 16 * 16;
    tiling.applied_to(Capabilities {
        max_binding_bytes,
        split_bytes: max_binding_bytes,
        max_bindings: limits.max_storage_buffers_per_shader_stage.min(MOST_BINDINGS),
        max_grid: limits.max_compute_workgroups_per_dimension,
        max_loop_iterations: match kind {
            Kind::Discrete | Kind::Integrated => u32::MAX,
            // A browser does not tell what its adapter is.
            Kind::Other | Kind::Software => SOFTWARE_LOOP_ITERATIONS,
        },
        longest_submission: kind.longest_submission(),
        ..Capabilities::unlimited(tiling.blocking)
    })
}

/// A typical discrete GPU: what `plan` assumes when no device is named.
pub fn desktop(tiling: Tiling) -> Capabilities {
    let limits = wgpu::Limits {
        max_storage_buffer_binding_size: LARGEST_BINDING,
        max_buffer_size: LARGEST_BINDING,
        max_storage_buffers_per_shader_stage: MOST_BINDINGS,
        ..wgpu::Limits::default()
    };
    capabilities(Kind::Discrete, &limits, tiling)
}

/// What every WebGPU adapter offers.
pub fn webgpu(tiling: Tiling) -> Capabilities {
    capabilities(Kind::Other, &wgpu::Limits::default(), tiling)
}
