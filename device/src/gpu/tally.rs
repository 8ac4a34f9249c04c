//! Proof that the device did all that it was given.
//!
//! Metal reports a command buffer that ran out of memory, or met the watchdog, as done. A step would
//! then give the tokens of the one before. wgpu makes a command buffer of each compute pass, of the
//! copies between passes, and of the queue's own writes, so each of those adds to a count on the
//! device. Every job reads the count back, and the host knows what it should be.

use wgpu::BufferUsages;
use wgpu::util::{BufferInitDescriptor, DeviceExt};

/// Copies cannot add, so they leave marks, which the next pass takes.
const SHADER: &str = "
struct Tally { count: u32, written: u32, copied: u32 }
@group(0) @binding(0) var<storage, read_write> tally: Tally;

@compute @workgroup_size(1)
fn main() {
    tally = Tally(tally.count + 1u + tally.written + tally.copied, 0u, 0u);
}";
pub(super) const DROPPED: &str = "the driver dropped some of its work, as it may when memory runs out; close other \
                                  programs that use the GPU, or lower --gpu-memory-utilization";
const WRITTEN_AT: u64 = 4;
const COPIED_AT: u64 = 8;
const MARK: [u8; 4] = 1_u32.to_le_bytes();

pub(super) struct Tally {
    /// The count is its first word.
    pub buffer: wgpu::Buffer,
    mark: wgpu::Buffer,
    pipeline: wgpu::ComputePipeline,
    bind_group: wgpu::BindGroup,
    /// The count once all that has been recorded is done. It wraps, as the device's does.
    pub expected: u32,
}

impl Tally {
    pub(super) fn new(device: &wgpu::Device) -> Self {
        let label = Some("tally");
        let create = |contents, usage| {
            device.create_buffer_init(&BufferInitDescriptor { label, contents, usage })
        };
        let usage = BufferUsages::STORAGE | BufferUsages::COPY_SRC | BufferUsages::COPY_DST;
        let (buffer, mark) = (create(&[0; 12], usage), create(&MARK, BufferUsages::COPY_SRC));
        let source = wgpu::ShaderSource::Wgsl(SHADER.into());
        let pipeline = device.create_compute_pipeline(&wgpu::ComputePipelineDescriptor {
            label,
            layout: None,
            module: &device.create_shader_module(wgpu::ShaderModuleDescriptor { label, source }),
            entry_point: None,
            compilation_options: Default::default(),
            cache: None,
        });
        let bind_group = device.create_bind_group(&wgpu::BindGroupDescriptor {
            label,
            layout: &pipeline.get_bind_group_layout(0),
            entries: &[wgpu::BindGroupEntry { binding: 0, resource: buffer.as_entire_binding() }],
        });
        Self { buffer, mark, pipeline, bind_group, expected: 0 }
    }

    /// Counts the queue's writes since its last submission. The next must have a pass.
    pub(super) fn mark_writes(&mut self, queue: &wgpu::Queue) {
        queue.write_buffer(&self.buffer, WRITTEN_AT, &MARK);
        self.expect_one();
    }

    /// Counts the copies since the encoder's last pass. Another pass must follow.
    pub(super) fn mark_copies(&mut self, encoder: &mut wgpu::CommandEncoder) {
        encoder.copy_buffer_to_buffer(&self.mark, 0, &self.buffer, COPIED_AT, 4);
        self.expect_one();
    }

    /// Records a compute pass that has what `record` puts in it, and then counts itself.
    pub(super) fn pass(
        &mut self,
        encoder: &mut wgpu::CommandEncoder,
        record: impl FnOnce(&mut wgpu::ComputePass),
    ) {
        let mut pass = encoder.begin_compute_pass(&wgpu::ComputePassDescriptor::default());
        record(&mut pass);
        pass.set_pipeline(&self.pipeline);
        pass.set_bind_group(0, &self.bind_group, &[]);
        pass.dispatch_workgroups(1, 1, 1);
        self.expect_one();
    }

    fn expect_one(&mut self) {
        self.expected = self.expected.wrapping_add(1);
    }
}
