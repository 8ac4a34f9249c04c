//! Host memory on a card's own NUMA node. A card that polls another node's waits for that link too.

use crate::Result;
use crate::card::OpenCard;
use crate::driver::Pinned;

/// Zeroed words. Memory comes from the node of the thread that first touches it, so a thread that
/// runs beside the card does, where the system says which processors those are.
pub(crate) fn pinned_near(card: &OpenCard, words: usize) -> Result<Pinned> {
    let stream = &*card.stream;
    let list = format!("/sys/bus/pci/devices/{}/local_cpulist", stream.context.bus_id()?);
    let Ok(list) = std::fs::read_to_string(list) else { return Pinned::zeroed(stream, words) };
    let allocate = || {
        run_only_on(processors(&list));
        Pinned::zeroed(stream, words)
    };
    std::thread::scope(|scope| scope.spawn(allocate).join()).expect("allocating does not panic")
}

/// Of a list such as `0-15,32-47`.
fn processors(list: &str) -> impl Iterator<Item = usize> {
    let run = |run: &str| {
        let (first, last) = run.split_once('-').unwrap_or((run, run));
        Some(first.parse::<usize>().ok()?..=last.parse().ok()?)
    };
    list.trim().split(',').filter_map(run).flatten()
}

/// If the process may use none of them, the thread stays as it is, which costs only time.
#[cfg(target_os = "linux")]
#[allow(unsafe_code)]
fn run_only_on(processors: impl Iterator<Item = usize>) {
    // SAFETY: zeros are an empty set, each index is within it, and the size given is its own.
    unsafe {
        let mut set: libc::cpu_set_t = std::mem::zeroed();
        let within = processors.filter(|&index| index < libc::CPU_SETSIZE as usize);
        within.for_each(|index| libc::CPU_SET(index, &mut set));
        libc::sched_setaffinity(0, size_of_val(&set), &set);
    }
}

#[cfg(not(target_os = "linux"))]
fn run_only_on(_: impl Iterator<Item = usize>) {}

#[cfg(test)]
mod tests {
    #[test]
    fn a_list_of_processors_is_runs_and_single_ones() {
        assert_eq!(Vec::from_iter(super::processors("0-2,7,32-33\n")), [0, 1, 2, 7, 32, 33]);
        assert_eq!(super::processors("\n").count(), 0);
    }
}
