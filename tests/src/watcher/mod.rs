//! A wgpu device whose shaders are watched. Release builds have no bounds checks, so here any index
//! beyond its array is an error. It can also list the loads of a launch's first workgroup.

mod rewrite;

use std::collections::{BTreeMap, HashMap};
use std::time::Duration;

use laguna_compiler::plan::{Access, BufferId, Kernel, Plan};
use laguna_device::{
    Counters, Deadline, Description, Device, DeviceError, Job, Pending, PlanId, Reads, Ticket,
};
use laguna_shaders::{Dispatch, Emitter, Tiling};
use pollster::block_on;
use rewrite::{MOST_LOADS, Rewritten, rewrite};
use wgpu::BufferUsages as Usages;
use wgpu::util::DeviceExt;

use crate::Setup;

const MOST_THREADS: u32 = Tiling::NATIVE.combine_threads;

/// What 32 neighbouring threads ask for with one instruction.
#[derive(Debug)]
pub struct Load {
    /// The launch, and the template of its dispatch.
    pub launch: String,
    pub template: &'static str,
    pub array: String,
    /// Each thread reads so many bytes, from one of these.
    pub bytes: u32,
    pub addresses: Vec<u32>,
}

pub struct Watcher {
    device: wgpu::Device,
    queue: wgpu::Queue,
    description: Description,
    emitter: Emitter,
    buffers: HashMap<BufferId, wgpu::Buffer>,
    plans: Vec<Plan>,
    reads: Reads,
    /// If it is set, only each dispatch's first workgroup runs, and its accesses are added.
    pub loads: Option<Vec<Load>>,
}

impl Watcher {
    /// With the limits and the tiles of a setup on wgpu.
    pub fn new(setup: Setup) -> Self {
        let description = setup.device().cards()[0].clone();
        let adapter = crate::best_adapter().raw();
        let descriptor = wgpu::DeviceDescriptor {
            required_features: adapter.features() & wgpu::Features::SUBGROUP,
            required_limits: adapter.limits(),
            ..Default::default()
        };
        let (device, queue) = block_on(adapter.request_device(&descriptor)).expect("it opens");
        let emitter = Emitter::new(description.tiling.expect("the setup is wgpu's"));
        let (buffers, plans, reads) = Default::default();
        Self { device, queue, description, emitter, buffers, plans, reads, loads: None }
    }

    fn buffer(&self, size: u64, usage: Usages) -> wgpu::Buffer {
        let descriptor =
            wgpu::BufferDescriptor { label: None, size, usage, mapped_at_creation: false };
        self.device.create_buffer(&descriptor)
    }

    fn storage(&self, size: u64) -> wgpu::Buffer {
        self.buffer(size, Usages::STORAGE | Usages::COPY_SRC | Usages::COPY_DST)
    }

    fn read(&self, buffer: &wgpu::Buffer, size: u64) -> Vec<u32> {
        let readable = self.buffer(size, Usages::MAP_READ | Usages::COPY_DST);
        let mut encoder = self.device.create_command_encoder(&Default::default());
        encoder.copy_buffer_to_buffer(buffer, 0, &readable, 0, size);
        self.queue.submit([encoder.finish()]);
        readable.map_async(wgpu::MapMode::Read, .., |mapped| mapped.expect("it maps"));
        self.device.poll(wgpu::PollType::wait_indefinitely()).expect("the work ends");
        bytemuck::pod_collect_to_vec(&readable.get_mapped_range(..).expect("it is mapped"))
    }

    /// Gives the shader's report.
    fn run(&self, dispatch: &Dispatch, source: &str, workgroups: [u32; 3]) -> Vec<u32> {
        let threads = if self.loads.is_some() { MOST_THREADS } else { 0 };
        let report = self.storage(4 * u64::from(1 + threads * 2 * MOST_LOADS));
        let uniform = dispatch.uniform.map(|words| {
            let (words, usage) = ([words, [0; 2]], Usages::UNIFORM);
            let contents = bytemuck::cast_slice(&words);
            self.device.create_buffer_init(&wgpu::util::BufferInitDescriptor {
                label: None,
                contents,
                usage,
            })
        });
        let storage =
            |access| wgpu::BufferBindingType::Storage { read_only: access == Access::Read };
        let bound =
            dispatch.bindings.iter().map(|&(id, access)| (&self.buffers[&id], storage(access)));
        let bound = bound
            .chain(uniform.iter().map(|buffer| (buffer, wgpu::BufferBindingType::Uniform)))
            .chain([(&report, storage(Access::Write))]);
        let describe = |(binding, (buffer, ty))| {
            let ty =
                wgpu::BindingType::Buffer { ty, has_dynamic_offset: false, min_binding_size: None };
            let (visibility, resource) =
                (wgpu::ShaderStages::COMPUTE, wgpu::Buffer::as_entire_binding(buffer));
            (
                wgpu::BindGroupLayoutEntry { binding, visibility, ty, count: None },
                wgpu::BindGroupEntry { binding, resource },
            )
        };
        let (kinds, entries): (Vec<_>, Vec<_>) = (0..).zip(bound).map(describe).unzip();

        let (device, label) = (&self.device, None);
        let layout = &device
            .create_bind_group_layout(&wgpu::BindGroupLayoutDescriptor { label, entries: &kinds });
        let layouts = wgpu::PipelineLayoutDescriptor {
            bind_group_layouts: &[Some(layout)],
            ..Default::default()
        };
        let source = wgpu::ShaderSource::Wgsl(source.into());
        // Guards on loops would take most of the time of compiling.
        let checks = wgpu::ShaderRuntimeChecks {
            force_loop_bounding: false,
            int_div_checks: false,
            ..wgpu::ShaderRuntimeChecks::checked()
        };
        #[expect(unsafe_code)]
        // SAFETY: the loops and divisions are those of the product's shaders, and bounds stay checked.
        let module = unsafe {
            device.create_shader_module_trusted(
                wgpu::ShaderModuleDescriptor { label, source },
                checks,
            )
        };
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: Some(&device.create_pipeline_layout(&layouts)),
            module: &module,
            entry_point: None,
            compilation_options: wgpu::PipelineCompilationOptions {
                zero_initialize_workgroup_memory: false,
                ..Default::default()
            },
            cache: None,
        });
        let mut encoder = device.create_command_encoder(&Default::default());
        let mut pass = encoder.begin_compute_pass(&Default::default());
        pass.set_pipeline(&pipeline);
        pass.set_bind_group(
            0,
            &device.create_bind_group(&wgpu::BindGroupDescriptor {
                label,
                layout,
                entries: &entries,
            }),
            &[],
        );
        pass.dispatch_workgroups(workgroups[0], workgroups[1], workgroups[2]);
        drop(pass);
        self.queue.submit([encoder.finish()]);
        self.read(&report, report.size())
    }

    fn launch(&mut self, kernel: &Kernel) -> Result<(), DeviceError> {
        let launch = format!("{} {}", kernel.name(), kernel.detail());
        for dispatch in self.emitter.emit(kernel) {
            let shader = &self.emitter.shaders()[dispatch.shader];
            let binding = dispatch.bindings.len() + usize::from(dispatch.uniform.is_some());
            let Rewritten { source, sites } =
                rewrite(&shader.source, binding, self.loads.is_some());
            let workgroups = if self.loads.is_some() { [1; 3] } else { dispatch.workgroups };
            let report = self.run(&dispatch, &source, workgroups);
            if let Some(site) = report[0].checked_sub(1) {
                let (template, (array, _)) = (shader.name, &sites[site as usize]);
                return Err(DeviceError::new(format!(
                    "{launch}: {template} goes beyond `{array}` at its access {site}"
                )));
            }
            let load = |((_, site, _), addresses): ((usize, u32, u32), _)| {
                let (array, bytes) = sites[site as usize - 1].clone();
                Load { launch: launch.clone(), template: shader.name, array, bytes, addresses }
            };
            if let Some(loads) = &mut self.loads {
                loads.extend(by_instruction(&report[1..]).into_iter().map(load));
            }
        }
        Ok(())
    }
}

/// The addresses by subgroup, by site, and by how often a thread has passed that before.
fn by_instruction(threads: &[u32]) -> BTreeMap<(usize, u32, u32), Vec<u32>> {
    let mut instructions = BTreeMap::<_, Vec<u32>>::new();
    for (thread, words) in threads.chunks(2 * MOST_LOADS as usize).enumerate() {
        assert_eq!(words[words.len() - 2], 0, "a thread has too many loads to list");
        let mut passes = HashMap::new();
        for &[site, address] in words.as_chunks().0.iter().take_while(|[site, _]| *site != 0) {
            let pass = passes.entry(site).or_insert(0);
            instructions.entry((thread / 32, site, *pass)).or_default().push(address);
            *pass += 1;
        }
    }
    instructions
}

/// As much as the check of kernels needs. A job runs as it is submitted.
impl Device for Watcher {
    fn cards(&self) -> &[Description] {
        std::slice::from_ref(&self.description)
    }

    fn allocate<'a>(&'a mut self, buffers: &'a [BTreeMap<BufferId, u64>]) -> Pending<'a, ()> {
        self.buffers = buffers[0].iter().map(|(&id, &size)| (id, self.storage(size))).collect();
        Box::pin(async { Ok(()) })
    }

    fn write(
        &mut self,
        _: usize,
        buffer: BufferId,
        offset: u64,
        bytes: &[u8],
    ) -> Result<(), DeviceError> {
        self.queue.write_buffer(&self.buffers[&buffer], offset, bytes);
        Ok(())
    }

    fn copy(&mut self, _: usize, _: BufferId, _: u64, _: u64, _: u64) -> Result<(), DeviceError> {
        unreachable!("the check copies nothing")
    }

    fn prepare<'a>(&'a mut self, plan: &'a Plan) -> Pending<'a, PlanId> {
        self.plans.push(plan.clone());
        Box::pin(async { Ok(PlanId(self.plans.len() - 1)) })
    }

    fn submit(&mut self, job: Job) -> Result<Ticket, DeviceError> {
        let plan = self.plans[job.plan.0].clone();
        plan.launches.iter().try_for_each(|launch| self.launch(&launch.kernel))?;
        let read = |&(_, buffer, words): &_| self.read(&self.buffers[&buffer], 4 * words as u64);
        self.reads = job.reads.iter().map(read).collect();
        Ok(Ticket(0))
    }

    fn wait<'a>(&'a mut self, _: Ticket, _: &'a Deadline) -> Pending<'a, Reads> {
        Box::pin(async { Ok(std::mem::take(&mut self.reads)) })
    }

    fn time<'a>(&'a mut self, _: Job<'a>, _: &'a Deadline) -> Pending<'a, Vec<Duration>> {
        unreachable!("the check times nothing")
    }

    fn counters(&self) -> Counters {
        Counters::default()
    }
}
