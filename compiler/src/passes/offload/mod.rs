//! Offloading: a layer's routed experts live in host memory, and its matmuls read them from slots.
//!
//! It follows fusion, which decides whether gate and up are interleaved.

mod banks;

use std::collections::{BTreeMap, HashMap};
use std::ops::Range;

use super::{Context, Task};
use crate::Upload;
use crate::format::Order;
use crate::plan::*;
use crate::tensors::{MatrixId, Shard};

/// Where the experts lie. All plans of a program share it.
#[derive(Default)]
pub(crate) struct Store {
    /// By card and layer.
    layers: BTreeMap<(usize, u32), Hosted>,
    ledgers: HashMap<usize, Ledger>,
    /// The bytes of each card's buffers.
    pub buffers: HashMap<(usize, BufferId), u64>,
    pub uploads: Vec<Upload>,
}

/// A card's tasks from a layer's first expert matmul to its last.
struct Block {
    card: usize,
    layer: u32,
    tasks: Range<usize>,
    experts: ExpertTiles,
    routing: View,
}

/// A matrix of each expert, or two whose rows alternate.
type Unit<'a> = &'a [MatrixId];

pub(super) fn offload(
    tasks: Vec<Task>,
    shape: StepShape,
    context: Context,
    store: &mut Store,
) -> Vec<Task> {
    let blocks = blocks(&tasks, context);
    if blocks.is_empty() {
        return tasks;
    }
    if store.layers.is_empty() {
        store.lay_out(&blocks, &tasks, context);
    }
    let cpu_computes = context.options.offload.cpu_computes && shape.family == Family::Decode;
    let (mut all, mut done) = (Vec::new(), 0);
    for Block { card, layer, tasks: own, experts, routing } in blocks {
        all.extend_from_slice(&tasks[done..own.start]);
        done = own.end;
        let before = store.layers.range((card, 0)..(card, layer)).next_back();
        let next = store.layers.range((card, layer + 1)..(card + 1, 0)).next();
        let (layer, is_prefill) = (&store.layers[&(card, layer)], shape.family == Family::Prefill);
        let is_foreseen = is_prefill && before.is_some_and(|(_, it)| can_overlap(it, layer));
        let ahead = next.map(|(_, it)| it).filter(|it| is_prefill && can_overlap(layer, it));
        let picked = experts.routed.min(shape.rows * experts.top_k);
        let waves = if cpu_computes { 1 } else { picked.div_ceil(layer.bank.slots) };
        let table = BufferId::Places(card as u32);
        for wave in 0..waves {
            let admit = Admit {
                rows: Rows { outputs: false, capacity: shape.rows, slots: 1 },
                routing,
                top_k: experts.top_k,
                layer: layer.clone(),
                ledger: store.ledgers[&card],
                table,
                wave,
                is_foreseen,
                ahead: ahead.cloned(),
                cpu_computes,
            };
            let (scope, kernel) =
                (tasks[own.start].launch.scope.clone(), Kernel::Admit(admit.into()));
            all.push(Task {
                launch: Launch { card, scope, ops: Vec::new(), kernel },
                stack: Vec::new(),
            });
            let has_all = waves == 1 && !cpu_computes;
            let places = Places { table, slots: layer.bank.slots, wave, has_all };
            let mut matrices = layer.matrices.iter();
            let own = tasks[own.clone()].iter();
            all.extend(
                own.map(|task| from_slots(task, layer.bank, places, &mut matrices, context)),
            );
        }
    }
    all.extend_from_slice(&tasks[done..]);
    all
}

/// Whether all of `next` can arrive while all of `layer` is in use.
fn can_overlap(layer: &Hosted, next: &Hosted) -> bool {
    let beside = if layer.bank == next.bank { layer.experts } else { 0 };
    layer.bank.slots >= layer.experts && next.bank.slots >= next.experts + beside
}

fn expert_matmul(task: &Task) -> Option<(&Matmul, ExpertTiles)> {
    let Kernel::Matmul(matmul) = &task.launch.kernel else { return None };
    Some((matmul, matmul.experts?))
}

/// Those of one expert in a task, if it is an expert matmul.
fn units(task: &Task, expert: u32) -> impl Iterator<Item = Unit<'_>> {
    let each = expert_matmul(task).map(|(matmul, _)| 1 + usize::from(matmul.paired));
    each.into_iter().flat_map(move |each| task.stack[expert as usize].chunks(each))
}

/// The blocks to offload. One whose experts differ in format cannot share slots, and stays.
fn blocks(tasks: &[Task], context: Context) -> Vec<Block> {
    let (mut blocks, mut routings) = (Vec::<Block>::new(), HashMap::new());
    for (index, task) in tasks.iter().enumerate() {
        let card = task.launch.card;
        if let Kernel::Route(route) = &task.launch.kernel {
            routings.insert(card, route.out);
        }
        let Some((_, experts)) = expert_matmul(task) else { continue };
        let layer = context.resources.tensors[task.stack[0][0]].layer();
        let Some(layer) = layer.filter(|&layer| layer < context.options.offload.layers) else {
            continue;
        };
        match blocks.last_mut() {
            Some(last) if (last.card, last.layer) == (card, layer) => last.tasks.end = index + 1,
            _ => {
                let (tasks, routing) = (index..index + 1, routings[&card]);
                blocks.push(Block { card, layer, tasks, experts, routing });
            }
        }
    }
    blocks.retain(|block| {
        let formats = |expert| {
            let units = tasks[block.tasks.clone()].iter().flat_map(move |task| units(task, expert));
            units.map(|unit| context.format(unit[0]))
        };
        (1..block.experts.routed).all(|expert| formats(expert).eq(formats(0)))
    });
    blocks
}

/// The task, with slots for its routed experts. It takes its own of an expert's `matrices`.
fn from_slots<'a>(
    task: &Task,
    bank: Bank,
    places: Places,
    matrices: &mut impl Iterator<Item = &'a HostedMatrix>,
    context: Context,
) -> Task {
    let Some((matmul, experts)) = expert_matmul(task) else { return task.clone() };
    let (first, mut matmul) = (experts.routed + 1, matmul.clone());
    matmul.experts = Some(ExpertTiles { places: Some(places), ..experts });
    for (unit, &HostedMatrix { offset, rows, .. }) in units(task, 0).zip(matrices) {
        let above = matmul.weights.parts.last().map_or(0, |part| part.rows.end);
        matmul.weights.parts.push(Part {
            experts: first..first + bank.slots,
            rows: above..above + rows,
            format: context.format(unit[0]),
            buffer: bank.buffer,
            offset,
            expert_stride: bank.slot_bytes,
        });
    }
    let launch = Launch { kernel: Kernel::Matmul(matmul), ..task.launch.clone() };
    Task { launch, stack: task.stack[experts.routed as usize..].to_vec() }
}

impl Store {
    fn lay_out(&mut self, blocks: &[Block], tasks: &[Task], context: Context) {
        for card in 0..context.cards.len() {
            let blocks: Vec<&Block> = blocks.iter().filter(|block| block.card == card).collect();
            let matrices = |block: &&Block| expert_matrices(&tasks[block.tasks.clone()], context);
            let laid_out: Vec<_> = blocks.iter().map(matrices).collect();
            let demand = |(block, (_, expert_bytes)): (&&Block, &(_, u64))| banks::Demand {
                experts: block.experts.routed,
                top_k: block.experts.top_k,
                expert_bytes: *expert_bytes,
            };
            let demands: Vec<_> = blocks.iter().zip(&laid_out).map(demand).collect();
            let banks = banks::deal(&demands, card, context, self.buffers.len() as u32);

            let mut ledger = Ledger::default();
            for ((block, (matrices, expert_bytes)), bank) in blocks.iter().zip(laid_out).zip(banks)
            {
                let (index, experts) = (block.layer, block.experts.routed);
                let buffer = BufferId::Host(self.layers.len() as u32);
                let first_entry = ledger.entries;
                let layer =
                    Hosted { index, experts, buffer, expert_bytes, matrices, first_entry, bank };
                ledger = Ledger {
                    entries: first_entry + experts,
                    slots: ledger.slots.max(bank.first_tenant + bank.slots),
                    widest: ledger.widest.max(experts),
                };
                let sizes = [
                    (buffer, u64::from(experts) * expert_bytes),
                    (bank.buffer, u64::from(bank.slots) * bank.slot_bytes),
                    (BufferId::Ledger, 4 * u64::from(ledger.words())),
                    (BufferId::Places(card as u32), 4 * u64::from(ledger.widest + 1)),
                ];
                self.buffers.extend(sizes.map(|(id, bytes)| ((card, id), bytes)));
                self.upload(card, &layer, &tasks[block.tasks.clone()], context);
                self.layers.insert((card, index), layer);
            }
            self.ledgers.insert(card, ledger);
        }
    }

    fn upload(&mut self, card: usize, layer: &Hosted, tasks: &[Task], context: Context) {
        for expert in 0..layer.experts {
            let units = tasks.iter().flat_map(|task| units(task, expert));
            for (unit, &HostedMatrix { offset, format, .. }) in units.zip(&layer.matrices) {
                let shard =
                    |id: &MatrixId| Shard { format, ..context.shards[id.0 as usize].clone() };
                self.uploads.push(Upload {
                    card,
                    buffer: layer.buffer,
                    offset: u64::from(expert) * layer.expert_bytes + offset,
                    shards: unit.iter().map(shard).collect(),
                });
            }
        }
    }
}

/// The matrices of one expert of a block, and their bytes.
fn expert_matrices(tasks: &[Task], context: Context) -> (Vec<HostedMatrix>, u64) {
    let (options, mut bytes) = (context.options, 0);
    let place = |unit: Unit| {
        let (matrix, format) = (&context.resources.tensors[unit[0]], context.format(unit[0]));
        let (rows, columns) = (matrix.row_count() * unit.len() as u32, matrix.columns);
        // With other rows, the two orders would be padded differently.
        let for_integers = options.offload.cpu_computes
            && options.round_inputs
            && rows.is_multiple_of(Order::Interleaved.bundle_rows());
        let offset = bytes;
        bytes += format.row_layout(columns).matrix_bytes(rows);
        let on_host = if for_integers { format.interleaved() } else { format };
        HostedMatrix { offset, rows, columns, format: on_host, is_rebundled: on_host != format }
    };
    let matrices = tasks.iter().flat_map(|task| units(task, 0)).map(place).collect();
    (matrices, bytes)
}
