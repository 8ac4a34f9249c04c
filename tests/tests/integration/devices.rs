//! What every device promises of its jobs, and rigs of unlike devices.

use std::cell::Cell;
use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::Duration;

use laguna_compiler::plan::{BufferId, Plan};
use laguna_device::{
    Counters, Deadline, Description, Device, DeviceError, Job, Pending, PlanId, Reads, Rig, Ticket,
};
use laguna_tests::{Setup, Tensors, golden, max_difference, on_emulator};
use pollster::block_on;

const BUFFER: BufferId = BufferId::Scratch(0);

/// With one buffer on each card, and a job that does nothing.
fn open(setup: Setup, bytes: u64) -> (Box<dyn Device>, Job<'static>) {
    let mut device = setup.device();
    let buffers = vec![BTreeMap::from([(BUFFER, bytes)]); device.cards().len()];
    block_on(device.allocate(&buffers)).unwrap();
    let plan = block_on(device.prepare(&Plan::of(Vec::new()))).unwrap();
    (device, Job { writes: &[], plan, context: 1, reads: &[] })
}

/// Each job sees the writes of those before it and of none after it, in whatever order they are
/// waited for.
fn check_jobs_in_flight(setup: Setup) {
    let (mut device, job) = open(setup, 16);
    let (last_card, before) = (device.cards().len() - 1, device.counters().waits);
    let tickets = [0, 1, 2].map(|offset| {
        let (words, reads) = ([offset as u32 + 7], [(last_card, BUFFER, 3)]);
        device.submit(Job { writes: &[(BUFFER, offset, &words)], reads: &reads, ..job }).unwrap()
    });
    assert_eq!(device.counters().waits, before);
    let [first, second, third] = tickets;
    let found = [second, third, first]
        .map(|ticket| block_on(device.wait(ticket, &Deadline::usual())).unwrap());
    assert_eq!(found, [[[7, 8, 0]], [[7, 8, 9]], [[7, 0, 0]]]);
}

#[test]
fn cpu_jobs_in_flight() {
    check_jobs_in_flight(Setup::CPU);
    check_jobs_in_flight(Setup::CPU.across(2, 1));
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn wgpu_jobs_in_flight() {
    check_jobs_in_flight(Setup::WGPU);
}

#[test]
#[ignore = "needs the CUDA emulator"]
fn cuda_jobs_in_flight() {
    on_emulator(&[], || check_jobs_in_flight(Setup::CUDA.across(2, 1)));
}

#[test]
#[ignore = "needs a wgpu adapter"]
fn wgpu_gives_an_error_for_a_job_that_has_not_ended_by_its_deadline() {
    const BYTES: usize = 64 << 20;
    let (mut device, job) = open(Setup::WGPU, BYTES as u64);
    // A driver cannot be made to hang, but it seldom copies this much before the host can ask.
    let missed = (0..50).find_map(|_| {
        let ticket = device.submit(Job { reads: &[(0, BUFFER, BYTES / 4)], ..job }).unwrap();
        block_on(device.wait(ticket, &Deadline::after(Duration::ZERO))).err()
    });
    assert!(missed.unwrap().to_string().ends_with("has not finished its work by the deadline"));
    block_on(device.complete(job)).unwrap();
}

/// A device that notes when it is given work while another has some too.
struct Watched {
    device: Box<dyn Device>,
    /// Jobs in flight on all the watched devices, and on this one.
    all_jobs: Rc<Cell<usize>>,
    own_jobs: usize,
    overlaps: Rc<Cell<usize>>,
}

impl Device for Watched {
    fn cards(&self) -> &[Description] {
        self.device.cards()
    }

    fn allocate<'a>(&'a mut self, buffers: &'a [BTreeMap<BufferId, u64>]) -> Pending<'a, ()> {
        self.device.allocate(buffers)
    }

    fn write(
        &mut self,
        card: usize,
        id: BufferId,
        at: u64,
        bytes: &[u8],
    ) -> Result<(), DeviceError> {
        self.device.write(card, id, at, bytes)
    }

    fn copy(&mut self, _: usize, _: BufferId, _: u64, _: u64, _: u64) -> Result<(), DeviceError> {
        unreachable!("only dummy weights are copied")
    }

    fn prepare<'a>(&'a mut self, plan: &'a Plan) -> Pending<'a, PlanId> {
        self.device.prepare(plan)
    }

    fn submit(&mut self, job: Job) -> Result<Ticket, DeviceError> {
        self.overlaps.update(|count| count + usize::from(self.all_jobs.get() > self.own_jobs));
        self.all_jobs.update(|count| count + 1);
        self.own_jobs += 1;
        self.device.submit(job)
    }

    fn wait<'a>(&'a mut self, ticket: Ticket, deadline: &'a Deadline) -> Pending<'a, Reads> {
        self.all_jobs.update(|count| count - 1);
        self.own_jobs -= 1;
        self.device.wait(ticket, deadline)
    }

    fn time<'a>(&'a mut self, _: Job<'a>, _: &'a Deadline) -> Pending<'a, Vec<Duration>> {
        unreachable!("nothing is timed")
    }

    fn counters(&self) -> Counters {
        self.device.counters()
    }
}

/// Only the adapter is kept to WebGPU's limits, and the two have different tiles.
#[test]
#[ignore = "needs a wgpu adapter"]
fn an_adapter_and_the_cpu_work_at_once_and_give_the_golden_logits() {
    let folder = golden("w4a16-asym");
    let expected = Tensors::expected(&folder);
    for (cards, (tensor, pipeline)) in
        [([Setup::PORTABLE, Setup::CPU], (2, 1)), ([Setup::CPU, Setup::PORTABLE], (1, 2))]
    {
        let (all_jobs, overlaps) = (Rc::new(Cell::new(0)), Rc::new(Cell::new(0)));
        let watch = |setup: Setup| -> Box<dyn Device> {
            let (all_jobs, overlaps) = (Rc::clone(&all_jobs), Rc::clone(&overlaps));
            Box::new(Watched { device: setup.device(), all_jobs, own_jobs: 0, overlaps })
        };
        let devices = cards.map(watch).into();
        let mut engine =
            Setup::CPU.across(tensor, pipeline).engine_on(Rig::join(devices), &folder, None, |s| {
                // The prefill kernels take the first chunk, and the decode kernels the rest.
                (s.inspect, s.max_num_batched_tokens) = (true, expected.ids("input_ids").len() - 5);
            });
        let found = block_on(engine.inspect(&expected.ids("input_ids"), &[])).unwrap();
        assert_eq!(found.experts.concat(), expected.ids("experts"));
        let error = max_difference(&found.logits, &expected.floats("logits"));
        assert!(error <= 1e-3, "{tensor}x{pipeline}: logits differ by {error}");
        // Two sums in each layer of a step, when the cards share the layers.
        assert!(tensor == 1 || overlaps.get() >= 4, "{}", overlaps.get());
    }
}
