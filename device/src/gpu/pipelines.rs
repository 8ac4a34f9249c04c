//! From launches to pipelines and bind groups, which are made once and replayed.

use std::collections::HashMap;

use laguna_compiler::plan::{Access, BufferId, Kernel};
use laguna_shaders::Tiling;
use laguna_shaders::{Dispatch, Emitter, Shader};
use wgpu::util::DeviceExt;

#[cfg(feature = "native")]
use super::tuning::Files;
use crate::Counters;

/// A dispatch, ready to record.
pub(super) struct Bound {
    pub pipeline: wgpu::ComputePipeline,
    pub bind_group: wgpu::BindGroup,
    pub workgroups: [u32; 3],
}

impl Bound {
    pub(super) fn record(&self, pass: &mut wgpu::ComputePass) {
        let [x, y, z] = self.workgroups;
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bind_group, &[]);
        pass.dispatch_workgroups(x, y, z);
    }
}

pub(super) struct Pipelines {
    /// Whether shaders keep each access within its array.
    pub checks_bounds: bool,
    emitter: Emitter,
    /// One for each of the emitter's shaders.
    compiled: Vec<(wgpu::BindGroupLayout, wgpu::ComputePipeline)>,
    uniforms: HashMap<[u32; 2], wgpu::Buffer>,
    /// The driver's compiled code, where it lets us keep that.
    cache: Option<wgpu::PipelineCache>,
    /// Where `cache` is saved, and its size there.
    #[cfg(feature = "native")]
    saved: Option<(Files, usize)>,
}

#[cfg(feature = "native")]
impl Pipelines {
    /// Every model adds to the file, so at this size it is begun anew.
    const MOST_SAVED_BYTES: usize = 64 << 20;

    /// Starts from the pipelines that are in `files`, and saves new ones there.
    pub(super) fn keep_in(&mut self, device: &wgpu::Device, files: Files) {
        if !device.features().contains(wgpu::Features::PIPELINE_CACHE) {
            return;
        }
        let data = files.read("pipelines").filter(|data| data.len() < Self::MOST_SAVED_BYTES);
        let descriptor =
            wgpu::PipelineCacheDescriptor { label: None, data: data.as_deref(), fallback: true };
        #[expect(unsafe_code)]
        // SAFETY: by its checksum, the data is what `save` had from `get_data` of this driver.
        let cache = unsafe { device.create_pipeline_cache(&descriptor) };
        (self.cache, self.saved) = (Some(cache), Some((files, data.map_or(0, |data| data.len()))));
    }

    pub(super) fn save(&mut self) {
        if let Some((files, bytes)) = &mut self.saved
            && let Some(data) = self.cache.as_ref().and_then(wgpu::PipelineCache::get_data)
            && data.len() != *bytes
        {
            files.write("pipelines", &data);
            *bytes = data.len();
        }
    }
}

impl Pipelines {
    pub(super) fn new(tiling: Tiling) -> Self {
        Self {
            checks_bounds: true,
            emitter: Emitter::new(tiling),
            compiled: Vec::new(),
            uniforms: HashMap::new(),
            cache: None,
            #[cfg(feature = "native")]
            saved: None,
        }
    }

    pub(super) fn bind(
        &mut self,
        device: &wgpu::Device,
        kernel: &Kernel,
        buffers: &HashMap<BufferId, wgpu::Buffer>,
        counters: &mut Counters,
    ) -> Vec<Bound> {
        let dispatches = self.emitter.emit(kernel);
        dispatches.iter().map(|it| self.bind_dispatch(device, it, buffers, counters)).collect()
    }

    fn bind_dispatch(
        &mut self,
        device: &wgpu::Device,
        dispatch: &Dispatch,
        buffers: &HashMap<BufferId, wgpu::Buffer>,
        counters: &mut Counters,
    ) -> Bound {
        if dispatch.shader == self.compiled.len() {
            self.compiled.push(compile(
                device,
                &self.emitter.shaders()[dispatch.shader],
                dispatch,
                self.cache.as_ref(),
                self.checks_bounds,
            ));
            counters.objects += 1;
        }
        let uniform = dispatch.uniform.map(|words| {
            &*self.uniforms.entry(words).or_insert_with(|| {
                counters.objects += 1;
                device.create_buffer_init(&wgpu::util::BufferInitDescriptor {
                    label: None,
                    contents: bytemuck::cast_slice(&[words, [0; 2]]),
                    usage: wgpu::BufferUsages::UNIFORM,
                })
            })
        });
        let bound = dispatch.bindings.iter().map(|(id, _)| &buffers[id]).chain(uniform);
        let entries: Vec<_> = (0..)
            .zip(bound)
            .map(|(binding, buffer)| wgpu::BindGroupEntry {
                binding,
                resource: buffer.as_entire_binding(),
            })
            .collect();
        let (layout, pipeline) = &self.compiled[dispatch.shader];
        counters.objects += 1;
        let bind_group = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label: None,
            layout,
            entries: &entries,
        });
        Bound { pipeline: pipeline.clone(), bind_group, workgroups: dispatch.workgroups }
    }
}

fn compile(
    device: &wgpu::Device,
    shader: &Shader,
    dispatch: &Dispatch,
    cache: Option<&wgpu::PipelineCache>,
    bounds_checks: bool,
) -> (wgpu::BindGroupLayout, wgpu::ComputePipeline) {
    let label = Some(shader.name);
    let storage =
        |&(_, access): &_| wgpu::BufferBindingType::Storage { read_only: access == Access::Read };
    let types = dispatch
        .bindings
        .iter()
        .map(storage)
        .chain(dispatch.uniform.map(|_| wgpu::BufferBindingType::Uniform));
    let entry = |(binding, ty)| wgpu::BindGroupLayoutEntry {
        binding,
        visibility: wgpu::ShaderStages::COMPUTE,
        ty: wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None },
        count: None,
    };
    let entries: Vec<_> = (0..).zip(types).map(entry).collect();
    let layout = device
        .create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &entries });
    let pipeline_layout = device.create_pipeline_layout(&wgpu::PipelineLayoutDescriptor {
        label,
        bind_group_layouts: &[Some(&layout)],
        ..Default::default()
    });

    let descriptor = wgpu::ShaderModuleDescriptor {
        label,
        source: wgpu::ShaderSource::Wgsl(shader.source.as_str().into()),
    };
    // The guards on loops and divisions keep drivers from unrolling and folding.
    let checks = wgpu::ShaderRuntimeChecks {
        bounds_checks,
        force_loop_bounding: false,
        int_div_checks: false,
        ..wgpu::ShaderRuntimeChecks::checked()
    };
    #[expect(unsafe_code)]
    // SAFETY: every loop of the templates counts up to a bound, and every integer division is by a
    // positive constant. Indices follow from a plan's sizes and from a step that the engine has made,
    // and the tests of the kernels watch that each stays within its array.
    let module = unsafe { device.create_shader_module_trusted(descriptor, checks) };
    let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
        label,
        layout: Some(&pipeline_layout),
        module: &module,
        entry_point: Some("main"),
        // The templates write workgroup memory before they read it.
        compilation_options: wgpu::PipelineCompilationOptions {
            zero_initialize_workgroup_memory: false,
            ..Default::default()
        },
        cache,
    });
    (layout, pipeline)
}
