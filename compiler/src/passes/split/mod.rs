//! Splitting: weights and the cache get their buffers, and a launch that would bind too many of
//! them, or run too long, becomes several.

mod cache;
mod weights;

use std::collections::HashMap;

use super::{Context, Task};
use crate::plan::*;
use crate::tensors::MatrixId;
use crate::{Capabilities, CompileError, Upload};

/// Each pair of a buffer and a format is one more copy of a matmul's inner loop in its shader.
const MAX_WEIGHT_SOURCES: usize = 3;

/// Where weights and caches lie. All plans of a program share it.
#[derive(Default)]
pub(crate) struct Placement {
    /// Bytes of each weight buffer, and of each cache shard. Each belongs to the card whose
    /// launches bind it.
    pub weight_buffers: Vec<u64>,
    pub cache_buffers: Vec<u64>,
    pub uploads: Vec<Upload>,
    /// For a card's matrix, or two interleaved, its parts as a stack of its own.
    units: HashMap<(usize, MatrixId, Option<MatrixId>), Vec<Part>>,
    /// For each cache layer, its groups of heads.
    pub caches: HashMap<usize, Vec<CacheView>>,
}

pub(super) fn split(
    tasks: Vec<Task>,
    context: Context,
    placement: &mut Placement,
) -> Result<Vec<Launch>, CompileError> {
    let mut launches = Vec::new();
    for Task { launch: Launch { card, scope, ops, kernel }, stack } in tasks {
        let limits = &context.cards[card];
        let kernels = match kernel {
            Kernel::Matmul(mut matmul)
                if let Some(ExpertTiles { routed, places: Some(_), .. }) = matmul.experts =>
            {
                // It has its slots already, and its stack is the shared expert or nothing.
                let mut parts = std::mem::take(&mut matmul.weights.parts);
                if !stack.is_empty() {
                    let shared = placement.place_stack(card, &stack, matmul.paired, context);
                    let experts = routed..routed + 1;
                    parts.extend(
                        shared.into_iter().map(|it| Part { experts: experts.clone(), ..it }),
                    );
                }
                within_limits(&Kernel::Matmul(matmul), parts, limits)
            }
            Kernel::Embed(_) | Kernel::Matmul(_) => {
                let paired = matches!(&kernel, Kernel::Matmul(matmul) if matmul.paired);
                let parts = placement.place_stack(card, &stack, paired, context);
                within_limits(&kernel, parts, limits)
            }
            Kernel::Spans(spans) => spans_by_binding(spans, card, context, placement)?,
            Kernel::Attention(attention) => {
                let heads = placement.place_cache(card, &attention.cache, context)?;
                let passes = |cache| key_passes(Attention { cache, ..attention.clone() }, limits);
                heads.into_iter().flat_map(passes).collect()
            }
            other => vec![other],
        };
        let launch = |kernel| Launch { card, scope: scope.clone(), ops: ops.clone(), kernel };
        launches.extend(kernels.into_iter().map(launch));
    }
    Ok(launches)
}

fn within_limits(kernel: &Kernel, parts: Vec<Part>, card: &Capabilities) -> Vec<Kernel> {
    let kernels = by_source(kernel, parts, card).into_iter();
    kernels.flat_map(|kernel| by_work(kernel, card.longest_submission)).collect()
}

fn with_parts(kernel: &Kernel, parts: Vec<Part>) -> Kernel {
    let mut kernel = kernel.clone();
    kernel.weights_mut().expect("the kernel reads weights").parts = parts;
    kernel
}

/// Deals `parts` out to as few copies of `kernel` as can bind them.
fn by_source(kernel: &Kernel, parts: Vec<Part>, card: &Capabilities) -> Vec<Kernel> {
    let grids = usize::from(parts.iter().any(|part| part.format.has_grid()));
    let free_bindings = (card.max_bindings - kernel.bound_at_once()) as usize - grids;
    let mut sources = Vec::new();
    for part in &parts {
        if !sources.contains(&(part.buffer, part.format)) {
            sources.push((part.buffer, part.format));
        }
    }
    let launch = |sources: &[_]| {
        let own = parts.iter().filter(|part| sources.contains(&(part.buffer, part.format)));
        with_parts(kernel, own.cloned().collect())
    };
    sources.chunks(free_bindings.min(MAX_WEIGHT_SOURCES)).map(launch).collect()
}

/// Cuts a matmul by rows of its weights until each piece fits in one submission.
fn by_work(kernel: Kernel, submission: Cost) -> Vec<Kernel> {
    let Kernel::Matmul(matmul @ Matmul { weights, .. }) = &kernel else { return vec![kernel] };
    let can_halve = weights.parts.iter().any(|part| part.rows.len() > 128);
    if matmul.cost().within(submission) || !can_halve {
        return vec![kernel];
    }
    let (mut low, mut high) = (Vec::new(), Vec::new());
    for part in &weights.parts {
        // On a whole tile of the prefill kernel, which also keeps pairs and bundles together.
        let kept = (part.rows.len() as u32 / 2).next_multiple_of(64);
        let cut = part.rows.end.min(part.rows.start + kept.max(64));
        let row_bytes = part.format.row_layout(weights.columns).bytes;
        let offset = part.offset + u64::from(cut - part.rows.start) * u64::from(row_bytes);
        low.push(Part { rows: part.rows.start..cut, ..part.clone() });
        if cut < part.rows.end {
            high.push(Part { rows: cut..part.rows.end, offset, ..part.clone() });
        }
    }
    [low, high]
        .into_iter()
        .flat_map(|parts| by_work(with_parts(&kernel, parts), submission))
        .collect()
}

/// Gives each group of cache heads its own job, and packs jobs into launches that can bind them.
fn spans_by_binding(
    Spans { rows, jobs }: Spans,
    card: usize,
    context: Context,
    placement: &mut Placement,
) -> Result<Vec<Kernel>, CompileError> {
    let mut placed = Vec::new();
    for job in jobs {
        let Sink::Cache(cache, half) = &job.sink else {
            placed.push((0, job));
            continue;
        };
        for cache in placement.place_cache(card, cache, context)? {
            let (first, count) = (cache.heads.start, cache.heads.len() as u32);
            let input = job.input.slice(first * job.span, count * job.span);
            placed.push((first, SpanJob { input, sink: Sink::Cache(cache, *half), ..job.clone() }));
        }
    }
    // The keys and the values of a head share their shards.
    placed.sort_by_key(|&(first_head, _)| first_head);

    let mut kernels: Vec<Spans> = Vec::new();
    for (_, job) in placed {
        let jobs = kernels.last().into_iter().flat_map(|last| &last.jobs).chain([&job]);
        let joined = Spans { rows, jobs: jobs.cloned().collect() };
        let fits = Kernel::Spans(joined.clone()).bindings().len() as u32
            <= context.cards[card].max_bindings;
        match kernels.last_mut() {
            Some(last) if fits => *last = joined,
            _ => kernels.push(Spans { rows, jobs: vec![job] }),
        }
    }
    Ok(kernels.into_iter().map(Kernel::Spans).collect())
}

/// Cuts attention by ranges of keys, so that a launch is bounded however long the context is. The
/// softmax goes on from one range to the next, so the cuts change no result.
fn key_passes(attention: Attention, card: &Capabilities) -> Vec<Kernel> {
    let iterations_per_block = attention.cache.head_dim / 8 + attention.key_block / 2 + 8;
    let round = attention.key_block * attention.splits;
    let (per_key, most) = (attention.cost_per_key(), card.longest_submission);
    let by_work = (most.flops / per_key.flops).min(most.cache_bytes / per_key.cache_bytes);
    let by_loops = card.max_loop_iterations / iterations_per_block;
    let rounds = (by_work / u64::from(round)).clamp(1, by_loops.into());
    let keys_per_pass = (rounds as u32).saturating_mul(round);

    if attention.window.is_some_and(|window| window + attention.tile_rows + round <= keys_per_pass)
    {
        return vec![Kernel::Attention(attention)];
    }
    let pass = |start: u32| {
        let keys = start..attention.keys.end.min(start.saturating_add(keys_per_pass));
        Kernel::Attention(Attention { keys, ..attention.clone() })
    };
    attention.keys.clone().step_by(keys_per_pass as usize).map(pass).collect()
}
