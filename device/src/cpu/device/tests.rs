use std::sync::Barrier;

use pollster::block_on;
use rayon::ThreadPoolBuilder;

use super::*;
use crate::check;

const WORD: BufferId = BufferId::Scratch(0);

/// With one word, and a plan that does nothing.
fn small() -> Cpu {
    let mut cpu = Cpu::new();
    block_on(cpu.allocate(&[BTreeMap::from([(WORD, 16)])])).unwrap();
    block_on(cpu.prepare(&Plan::of(Vec::new()))).unwrap();
    cpu
}

fn echo(cpu: &mut Cpu, word: u32) -> Ticket {
    let (writes, reads) = ([(WORD, 0, &[word][..])], [(0, WORD, 1)]);
    cpu.submit(Job { writes: &writes, plan: PlanId(0), context: 1, reads: &reads }).unwrap()
}

/// Gives the device a job that ends only when enough others have reached the barrier too.
fn meet_at(cpu: &Cpu, barrier: &Arc<Barrier>) {
    let (barrier, job) =
        (Arc::clone(barrier), Job { writes: &[], plan: PlanId(0), context: 1, reads: &[] });
    cpu.start(job, move |_, _| barrier.wait());
}

#[test]
fn narrower_vectors_agree_with_the_widest() {
    for instructions in Instructions::available() {
        block_on(check::start_up(&mut Cpu::with(instructions).unwrap())).unwrap();
    }
}

#[test]
fn two_devices_and_the_host_are_at_work_at_once() {
    let (mut cpus, barrier) = ([small(), small()], Arc::new(Barrier::new(3)));
    // However few cores there are.
    let threads = ThreadPoolBuilder::new().num_threads(2).build().unwrap();
    let tickets = threads.install(|| {
        cpus.each_mut().map(|cpu| {
            meet_at(cpu, &barrier);
            echo(cpu, 7)
        })
    });
    barrier.wait();
    for (cpu, ticket) in cpus.iter_mut().zip(tickets) {
        assert_eq!(block_on(cpu.wait(ticket, &Deadline::usual())).unwrap(), [[7]]);
    }
}

#[test]
fn a_job_that_does_not_end_gives_an_error_at_its_deadline() {
    let (mut cpu, barrier) = (small(), Arc::new(Barrier::new(2)));
    meet_at(&cpu, &barrier);
    let (ticket, patience, started) =
        (echo(&mut cpu, 7), Duration::from_millis(20), Instant::now());
    let error = block_on(cpu.wait(ticket, &Deadline::after(patience))).unwrap_err().to_string();
    assert!(started.elapsed() >= patience);
    assert!(error.starts_with("CPU") && error.ends_with("by the deadline"), "{error}");
    barrier.wait();
}

#[test]
fn the_only_thread_of_a_pool_can_wait_for_its_own_job() {
    let thread = ThreadPoolBuilder::new().num_threads(1).build().unwrap();
    let reads = thread.install(|| {
        let mut cpu = small();
        let ticket = echo(&mut cpu, 7);
        block_on(cpu.wait(ticket, &Deadline::usual()))
    });
    assert_eq!(reads.unwrap(), [[7]]);
}
