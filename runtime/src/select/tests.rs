use std::collections::BTreeMap;
use std::time::Duration;

use laguna_compiler::FastPaths;
use laguna_compiler::plan::{BufferId, Family, Kernel, Matmul, Plan};

use super::*;
use crate::engine::fit_checked;
use crate::{Blueprint, Engine, LoadError, Request, Settings};
use laguna_device::{Counters, Deadline, Job, Pending, PlanId, Reads, Ticket};

/// The CPU under another name, with a fault if the name is one.
struct Pretend {
    cpu: Cpu,
    description: Description,
    fault: String,
}

impl Device for Pretend {
    fn cards(&self) -> &[Description] {
        std::slice::from_ref(&self.description)
    }

    fn allocate<'a>(&'a mut self, buffers: &'a [BTreeMap<BufferId, u64>]) -> Pending<'a, ()> {
        self.cpu.allocate(buffers)
    }

    fn write(
        &mut self,
        card: usize,
        buffer: BufferId,
        offset: u64,
        bytes: &[u8],
    ) -> Result<(), DeviceError> {
        self.cpu.write(card, buffer, offset, bytes)
    }

    fn copy(
        &mut self,
        card: usize,
        buffer: BufferId,
        from: u64,
        to: u64,
        bytes: u64,
    ) -> Result<(), DeviceError> {
        self.cpu.copy(card, buffer, from, to, bytes)
    }

    fn time<'a>(&'a mut self, job: Job<'a>, deadline: &'a Deadline) -> Pending<'a, Vec<Duration>> {
        self.cpu.time(job, deadline)
    }

    fn prepare<'a>(&'a mut self, plan: &'a Plan) -> Pending<'a, PlanId> {
        let mut plan = plan.clone();
        for launch in &mut plan.launches {
            match (&self.fault[..], &mut launch.kernel) {
                ("forgets norms", Kernel::Matmul(matmul)) => matmul.norm = None,
                ("forgets windows in prefill", Kernel::Attention(attention))
                    if plan.shape.family == Family::Prefill =>
                {
                    attention.window = None
                }
                ("selects badly", Kernel::Matmul(Matmul { select: Some(select), .. })) => {
                    select.route.scale *= 1.01;
                }
                ("rounds one row otherwise", Kernel::Matmul(Matmul { norm: Some(norm), .. }))
                    if plan.shape.rows == 1 =>
                {
                    norm.eps *= 1.5;
                }
                _ => {}
            }
        }
        Box::pin(async move { self.cpu.prepare(&plan).await })
    }

    fn wait<'a>(&'a mut self, ticket: Ticket, deadline: &'a Deadline) -> Pending<'a, Reads> {
        self.cpu.wait(ticket, deadline)
    }

    fn submit(&mut self, job: Job) -> Result<Ticket, DeviceError> {
        self.cpu.submit(if self.fault == "drops writes" { Job { writes: &[], ..job } } else { job })
    }

    fn counters(&self) -> Counters {
        self.cpu.counters()
    }
}

const JOINS: FastPaths =
    FastPaths { joins_attention: true, joins_router: true, joins_combine: true, ..FastPaths::NONE };

fn pretend(name: &str) -> Box<dyn Device> {
    let mut description = Description { name: name.into(), ..Cpu::new().cards()[0].clone() };
    description.capabilities.fast = JOINS;
    Box::new(Pretend { cpu: Cpu::new(), description, fault: name.into() })
}

fn choose(names: &[&'static str]) -> (Option<String>, &'static str) {
    let gpu = |&name: &&'static str| {
        let lost = DeviceError::new("the device was lost".into());
        (name.to_owned(), async move || if name == "lost" { Err(lost) } else { Ok(pretend(name)) })
    };
    let (device, reason) =
        pollster::block_on(first_that_passes(names.iter().map(gpu).collect(), true, Trial::Check));
    (device.map(|device| device.cards()[0].name.clone()), reason)
}

#[test]
fn auto_passes_over_gpus_that_fail_or_compute_wrongly() {
    assert_eq!(choose(&["lost", "forgets norms", "sound", "spare"]).0.unwrap(), "sound");
    assert!(
        matches!(choose(&["forgets norms"]), (None, reason) if reason.contains("start-up check"))
    );
    assert_eq!(choose(&["selects badly"]).0.unwrap(), "selects badly", "a fast path can be spared");
    assert!(choose(&[]).1.contains("software"));
}

#[test]
fn the_start_up_check_covers_every_card_and_every_transfer() {
    let check = |names: [&str; 3]| {
        let mut rig = Rig::join(names.map(pretend).into());
        pollster::block_on(check::start_up(rig.as_mut())).map_err(|error| error.to_string())
    };
    assert_eq!(check(["sound"; 3]), Ok(()));
    assert!(check(["sound", "sound", "forgets norms"]).unwrap_err().starts_with("on card 2"));
    assert!(
        check(["sound", "drops writes", "sound"])
            .unwrap_err()
            .contains("to card 1 arrived damaged")
    );
}

/// Fits the built-in model across cards that are all described alike, whatever their faults.
fn fit(faults: &[&str], backend: Backend) -> Result<OpenDevice, LoadError> {
    let settings = DeviceSettings::new(backend);
    let mut open = settings.adopt(Rig::join(faults.iter().copied().map(pretend).collect()));
    open.cards.iter_mut().for_each(|card| card.name = "pretend".into());
    (open.needs_check, open.choice) =
        (true, (backend == Backend::Auto).then_some((settings, vec![])));
    let (blueprint, formats) = Blueprint::from_names("builtin", None, None, None)?;
    let pipeline_parallel_size = Some(faults.len());
    let settings =
        Settings { pipeline_parallel_size, max_model_len: Some(64), ..Settings::default() };
    pollster::block_on(fit_checked(open, &blueprint, &formats, &settings)).map(|(open, ..)| open)
}

#[test]
fn only_the_fast_path_that_fails_is_turned_off() {
    let paths = |faults| fit(faults, Backend::Wgpu).unwrap().cards[1].capabilities.fast;
    assert_eq!(paths(&["sound", "sound"]), JOINS);
    assert_eq!(paths(&["selects badly", "sound"]), FastPaths { joins_router: false, ..JOINS });
}

#[test]
fn a_plain_kernel_of_the_model_that_fails_is_an_error_unless_the_choice_was_automatic() {
    let error = |faults| fit(faults, Backend::Wgpu).err().expect("the check fails").to_string();
    let (faulty, of_prefill) =
        (&["forgets windows in prefill"], error(&["forgets windows in prefill"]));
    assert!(of_prefill.contains("attention") && of_prefill.contains("(prefill)"), "{of_prefill}");
    assert!(error(&["sound", "forgets norms"]).contains("on card 1"));
    assert_ne!(fit(faulty, Backend::Auto).unwrap().name(), "pretend");
}

#[test]
fn a_driver_whose_bits_depend_on_a_steps_width_gets_one_width() {
    let logprobs = |fault, needs_check| {
        let mut open = DeviceSettings::default().adopt(pretend(fault));
        (open.needs_check, open.cards[0].tiling) =
            (needs_check, Some(laguna_shaders::Tiling::SOFTWARE));
        open.cards[0].capabilities.fast = FastPaths::NONE;
        let (blueprint, formats) = Blueprint::from_names("builtin", None, None, None).unwrap();
        let settings = Settings { max_model_len: Some(64), ..Settings::default() };
        let engine = Engine::with_dummy_weights(open, &blueprint, &formats, &settings, |_| {});
        let mut engine = pollster::block_on(engine).unwrap();
        let mut request = Request::new(vec![1, 2, 3], 8);
        (request.logprobs, request.draft_width) = (Some(5), Some(0));
        engine.submit(request).unwrap();
        let mut found = Vec::new();
        while !engine.is_idle() {
            let updates = pollster::block_on(engine.step()).unwrap();
            found.extend(updates.into_iter().flat_map(|update| update.logprobs));
        }
        assert_eq!(found.len(), 8);
        found
    };
    let sound = logprobs("sound", true);
    assert_ne!(logprobs("rounds one row otherwise", false), sound);
    assert_eq!(logprobs("rounds one row otherwise", true), sound);
}

#[test]
fn memory_that_cards_share_counts_once() {
    let memory = |device: OpenDevice| {
        device.cards.iter().map(|card| card.memory.usable(1.0).unwrap_or(0)).sum::<u64>()
    };
    let of = |count| {
        memory(
            DeviceSettings::default().adopt(Rig::join((0..count).map(|_| pretend("")).collect())),
        )
    };
    assert!(of(8) < 2 * of(1));
}
