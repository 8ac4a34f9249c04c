//! The check of a card that admits experts by itself, against the host doing that for the CPU.

use std::collections::BTreeMap;

use bytemuck::cast_slice;
use fastrand::Rng;
use laguna_compiler::plan::*;
use laguna_compiler::tensors::Role;

use crate::cpu::Cpu;
use crate::experts::Served;
use crate::{Device, DeviceError, Job, Reads};

const LAYERS: u32 = 3;
const EXPERTS: u32 = 37;
const TOP_K: u32 = 5;
/// A few blocks' worth, and no whole number of them.
const EXPERT_BYTES: u64 = 16 * 2500;
const ROUTING: View =
    View { buffer: BufferId::Scratch(0), offset: 0, width: 2 * TOP_K, stride: 12 };
/// The long steps stream.
const STEPS: [u32; 8] = [1, 3, 0, 1, 320, 2, 320, 9];

/// Runs some steps with room for two layers, and with room for a few experts. It replaces the
/// device's buffers.
pub async fn fetching(device: &mut dyn Device, card: usize) -> Result<(), DeviceError> {
    for slots in [2 * EXPERTS + 3, 2 * TOP_K] {
        let expected = run(&mut Served::new(Box::new(Cpu::new()), false), 0, slots).await?;
        if run(device, card, slots).await? != expected {
            return Err(DeviceError::new(format!(
                "card {card} disagrees with the CPU on experts' slots"
            )));
        }
    }
    device.allocate(&vec![BTreeMap::new(); device.cards().len()]).await
}

/// After each step, the last table, the slots, and the ledger without its list of copies.
async fn run(device: &mut dyn Device, card: usize, slots: u32) -> Result<Vec<Reads>, DeviceError> {
    let ledger = Ledger { entries: LAYERS * EXPERTS, slots, widest: EXPERTS };
    let bank =
        Bank { buffer: BufferId::Slots(0), slots, slot_bytes: EXPERT_BYTES + 32, first_tenant: 0 };
    let (table, bank_bytes) = (BufferId::Places(0), u64::from(slots) * bank.slot_bytes);
    let most_rows = STEPS.into_iter().fold(0, u32::max);
    let mut buffers = vec![BTreeMap::new(); device.cards().len()];
    let words = [
        (BufferId::Step, 8),
        (ROUTING.buffer, most_rows * ROUTING.stride),
        (BufferId::Ledger, ledger.words()),
        (table, EXPERTS + 1),
    ];
    buffers[card].extend(words.map(|(id, words)| (id, 4 * u64::from(words.next_multiple_of(4)))));
    buffers[card].insert(bank.buffer, bank_bytes);
    let layer_bytes = u64::from(EXPERTS) * EXPERT_BYTES;
    buffers[card].extend((0..LAYERS).map(|index| (BufferId::Host(index), layer_bytes)));
    device.allocate(&buffers).await?;

    let (mut rng, mut launches) = (Rng::with_seed(0), Vec::new());
    let layer = |index| Hosted {
        index,
        experts: EXPERTS,
        buffer: BufferId::Host(index),
        expert_bytes: EXPERT_BYTES,
        matrices: Vec::new(),
        first_entry: index * EXPERTS,
        bank,
    };
    let overlaps = slots >= 2 * EXPERTS;
    for index in 0..LAYERS {
        let content: Vec<u64> = (0..layer_bytes / 8).map(|_| rng.u64(..)).collect();
        device.write(card, BufferId::Host(index), 0, cast_slice(&content))?;
        for wave in 0..EXPERTS.div_ceil(slots) {
            let admit = Admit {
                rows: Rows { outputs: false, capacity: most_rows, slots: 1 },
                routing: ROUTING,
                top_k: TOP_K,
                layer: layer(index),
                ledger,
                table,
                wave,
                is_foreseen: overlaps && index > 0,
                ahead: (overlaps && index + 1 < LAYERS).then(|| layer(index + 1)),
                cpu_computes: false,
            };
            let kernel = Kernel::Admit(admit.into());
            launches.push(Launch { card, scope: String::new(), ops: Vec::new(), kernel });
        }
    }
    let shape = StepShape {
        role: Role::Target,
        family: Family::Prefill,
        rows: most_rows,
        outputs: 0,
        segments: 1,
    };
    let plan = device.prepare(&Plan { shape, ..Plan::of(launches) }).await?;

    let reads = [
        (card, table, EXPERTS as usize + 1),
        (card, bank.buffer, bank_bytes as usize / 4),
        (card, BufferId::Ledger, ledger.copies_at() as usize),
    ];
    let mut found = Vec::new();
    for rows in STEPS {
        let row = |_| {
            let mut picks = rng.choose_multiple(0..EXPERTS, TOP_K as usize);
            picks.resize(ROUTING.stride as usize, 0);
            picks
        };
        let routing: Vec<u32> = (0..rows.max(1)).flat_map(row).collect();
        let writes = [(BufferId::Step, 0, &[rows][..]), (ROUTING.buffer, 0, &routing)];
        found
            .push(device.complete(Job { writes: &writes, plan, context: 1, reads: &reads }).await?);
    }
    Ok(found)
}
