//! Fusion: norms and elementwise chains move into the kernels beside them.
//!
//! Each rule takes a kernel that produces a value and one that reads it, and gives the one kernel
//! that does both, or nothing. A producer is dropped only if all its readers can take it in.

use std::collections::HashMap;

use super::{Context, Schedule, Task};
use crate::plan::*;

type Rule = fn(producer: &Task, reader: &Task, value: BufferId, context: Context) -> Option<Task>;

pub(super) fn fuse(schedule: &mut Schedule, context: Context) {
    apply(schedule, context, inline_map, Readers::One);
    into_sums(schedule);
    apply(schedule, context, into_epilogue, Readers::One);
    apply(schedule, context, chain_spans, Readers::One);
    apply(schedule, context, into_prologue, Readers::Any);
    join_neighbouring_spans(&mut schedule.tasks);
}

/// How many readers may each repeat a producer's work.
#[derive(PartialEq)]
enum Readers {
    One,
    Any,
}

/// The tasks that read each buffer, and those that write it.
fn uses(schedule: &Schedule) -> HashMap<(BufferId, Access), Vec<usize>> {
    let mut uses = HashMap::<_, Vec<usize>>::new();
    for (index, task) in schedule.tasks.iter().enumerate() {
        for binding in task.launch.kernel.bindings() {
            uses.entry(binding).or_default().push(index);
        }
    }
    uses
}

/// What the host may read.
fn kept(schedule: &Schedule) -> Vec<BufferId> {
    schedule.outputs.iter().map(|(.., view)| view.buffer).collect()
}

/// On each card, the elementwise kernel after a sum across cards. The sum cannot move, so all else
/// that the kernel reads must be there before it.
fn into_sums(schedule: &mut Schedule) {
    let (uses, kept) = (uses(schedule), kept(schedule));
    let mut dropped = vec![false; schedule.tasks.len()];
    for index in 0..schedule.tasks.len() {
        let (earlier, later) = schedule.tasks.split_at_mut(index + 1);
        let Launch { kernel: Kernel::Sum(sum), ops, .. } = &mut earlier[index].launch else {
            continue;
        };
        for term in &mut sum.terms {
            let out = term.epilogue.out;
            let Some(&[reader]) = uses.get(&(out.buffer, Access::Read)).map(Vec::as_slice) else {
                continue;
            };
            let task = &later[reader - index - 1];
            let is_ready = |(buffer, access)| {
                let mut writers = uses.get(&(buffer, Access::Write)).into_iter().flatten();
                access == Access::Write || writers.all(|&writer| writer <= index)
            };
            let whole = |view, repeat| (view == out && repeat == 1).then_some(Expr::Result(0));
            if !kept.contains(&out.buffer)
                && task.launch.kernel.bindings().into_iter().all(is_ready)
                && let Some(outer) = elementwise(task)
                && let Some(epilogue) = substitute(outer, out.buffer, whole)
            {
                (term.epilogue, dropped[reader]) = (epilogue, true);
                ops.truncate(1);
                ops.extend(&task.launch.ops);
            }
        }
    }
    let mut dropped = dropped.into_iter();
    schedule.tasks.retain(|_| dropped.next() == Some(false));
}

fn apply(schedule: &mut Schedule, context: Context, rule: Rule, allowed: Readers) {
    let (uses, kept) = (uses(schedule), kept(schedule));

    // A fused kernel takes its reader's place, where it may in turn be a producer. Its inputs'
    // producers come before it, so their entries in `uses` are not needed again.
    let tasks = &mut schedule.tasks;
    let mut dropped = vec![false; tasks.len()];
    for index in 0..tasks.len() {
        let Some(value) = only_result(&tasks[index]).filter(|value| !kept.contains(value)) else {
            continue;
        };
        let Some(readers) = uses.get(&(value, Access::Read)) else { continue };
        if uses[&(value, Access::Write)].len() > 1 || (allowed == Readers::One && readers.len() > 1)
        {
            continue;
        }
        let fuse_into = |&reader: &usize| {
            let mut fused = rule(&tasks[index], &tasks[reader], value, context)?;
            fused.launch.ops =
                [&tasks[index], &tasks[reader]].map(|task| task.launch.ops.clone()).concat();
            Some(fused).filter(|fused| fused.launch.kernel.bindings().len() <= MAX_FUSED_BINDINGS)
        };
        if let Some(fused) = readers.iter().map(fuse_into).collect::<Option<Vec<Task>>>() {
            readers.iter().zip(fused).for_each(|(&reader, fused)| tasks[reader] = fused);
            dropped[index] = true;
        }
    }
    let mut dropped = dropped.into_iter();
    tasks.retain(|_| dropped.next() == Some(false));
}

/// Of the eight bindings that every card has, two are left for weights and their grids.
const MAX_FUSED_BINDINGS: usize = 6;

fn only_result(task: &Task) -> Option<BufferId> {
    let bindings = task.launch.kernel.bindings();
    let mut written = bindings.iter().filter(|(_, access)| *access == Access::Write);
    written.next().filter(|_| written.next().is_none()).map(|&(buffer, _)| buffer)
}

/// The epilogue of a purely elementwise kernel.
fn elementwise(task: &Task) -> Option<&Epilogue> {
    match &task.launch.kernel {
        Kernel::Map(Map { source: None, epilogue, .. }) => Some(epilogue),
        _ => None,
    }
}

/// `epilogue` with each load from `value` replaced, if `replace` has an answer for all of them.
fn substitute(
    epilogue: &Epilogue,
    value: BufferId,
    replace: impl Fn(View, u32) -> Option<Expr>,
) -> Option<Epilogue> {
    let mut epilogue = epilogue.clone();
    for leaf in epilogue.expr.leaves_mut() {
        if let Expr::Load { view, repeat } = *leaf
            && view.buffer == value
        {
            *leaf = replace(view, repeat)?;
        }
    }
    Some(epilogue)
}

/// `g(f(x))` of two elementwise kernels.
fn inline_map(producer: &Task, reader: &Task, value: BufferId, _: Context) -> Option<Task> {
    let inner = elementwise(producer)?;
    let epilogue = substitute(elementwise(reader)?, value, |view, outer_repeat| {
        let mut expr = inner.expr.clone();
        for leaf in expr.leaves_mut() {
            if let Expr::Load { repeat, .. } = leaf {
                *repeat *= outer_repeat;
            }
        }
        (view == inner.out).then_some(expr)
    })?;
    let mut fused = reader.clone();
    *fused.launch.kernel.epilogue_mut()? = epilogue;
    Some(fused)
}

/// An elementwise kernel after an anchor. One that joins the two halves of a matmul's result, as
/// SwiGLU does, pairs their rows.
fn into_epilogue(
    producer: &Task,
    reader: &Task,
    value: BufferId,
    context: Context,
) -> Option<Task> {
    let outer = elementwise(reader)?;
    let mut fused = producer.clone();
    let inner = fused.launch.kernel.epilogue_mut()?.clone();
    let whole = |view, repeat| (view == inner.out && repeat == 1).then(|| inner.expr.clone());
    if let Some(epilogue) = substitute(outer, value, whole) {
        *fused.launch.kernel.epilogue_mut()? = epilogue;
        return Some(fused);
    }

    let Kernel::Matmul(matmul) = &mut fused.launch.kernel else { return None };
    let width = outer.out.width;
    let tensors = &context.resources.tensors;
    let pairable = producer.stack.iter().all(|stack| {
        matches!(stack[..], [a, b] if context.format(a) == context.format(b)
            && tensors[a].row_count() == width && tensors[b].row_count() == width)
    });
    if !pairable || inner.expr != Expr::Result(0) || matmul.paired {
        return None;
    }
    let halves = [inner.out.slice(0, width), inner.out.slice(width, width)];
    matmul.paired = true;
    matmul.epilogue = substitute(outer, value, |view, repeat| {
        halves.iter().position(|&half| half == view && repeat == 1).map(Expr::Result)
    })?;
    Some(fused)
}

fn only_job(task: &Task) -> Option<&SpanJob> {
    match &task.launch.kernel {
        Kernel::Spans(Spans { jobs, .. }) if jobs.len() == 1 => jobs.first(),
        _ => None,
    }
}

/// Select, norm, rotate and store, in that order, as one job.
fn chain_spans(producer: &Task, reader: &Task, _: BufferId, _: Context) -> Option<Task> {
    let (first, second) = (only_job(producer)?, only_job(reader)?);
    let stages = |job: &SpanJob| {
        let stores = matches!(job.sink, Sink::Cache(..));
        [job.select_outputs, job.norm.is_some(), job.rotation.is_some(), stores]
    };
    let last_of_first = stages(first).iter().rposition(|&used| used);
    let first_of_second = stages(second).iter().position(|&used| used).unwrap_or(usize::MAX);
    // A job that only copies can be cut into spans of any width.
    let fixed_span = |job: &SpanJob| stages(job)[1..].contains(&true).then_some(job.span);
    let span = fixed_span(first).or(fixed_span(second)).unwrap_or(first.span);
    if first.sink != Sink::View(second.input)
        || last_of_first >= Some(first_of_second)
        || fixed_span(second).is_some_and(|other| other != span)
    {
        return None;
    }
    let job = SpanJob {
        span,
        norm: first.norm.or(second.norm),
        rotation: first.rotation.or(second.rotation),
        select_outputs: first.select_outputs || second.select_outputs,
        input: first.input,
        sink: second.sink.clone(),
    };
    let mut fused = reader.clone();
    let Kernel::Spans(spans) = &mut fused.launch.kernel else { return None };
    spans.jobs = vec![job];
    Some(fused)
}

/// A selection and a norm of whole rows before a matmul, which scales after its dot product.
fn into_prologue(producer: &Task, reader: &Task, value: BufferId, _: Context) -> Option<Task> {
    let job = only_job(producer)?;
    let mut fused = reader.clone();
    let Kernel::Matmul(matmul) = &mut fused.launch.kernel else { return None };
    let whole_rows = job.span == job.input.width && job.input.offset % 4 == 0;
    let has_prologue = matmul.norm.is_some() || matmul.select_outputs;
    if !whole_rows || has_prologue || job.rotation.is_some() || job.sink != Sink::View(matmul.input)
    {
        return None;
    }
    (matmul.input, matmul.norm, matmul.select_outputs) = (job.input, job.norm, job.select_outputs);
    let still_read = fused.launch.kernel.bindings().contains(&(value, Access::Read));
    (!still_read).then_some(fused)
}

/// Neighbouring jobs that do not depend on each other share a launch. If they bind too many
/// buffers, the split pass parts them again.
fn join_neighbouring_spans(tasks: &mut Vec<Task>) {
    tasks.dedup_by(|next, task| {
        let reads = next.launch.kernel.bindings();
        let feeds = |&(buffer, access): &_| {
            access == Access::Write && reads.contains(&(buffer, Access::Read))
        };
        let independent = task.launch.card == next.launch.card
            && !task.launch.kernel.bindings().iter().any(feeds);
        match (&mut task.launch.kernel, &mut next.launch.kernel) {
            (Kernel::Spans(spans), Kernel::Spans(more))
                if independent && spans.rows == more.rows =>
            {
                spans.jobs.append(&mut more.jobs);
                task.launch.ops.append(&mut next.launch.ops);
                true
            }
            _ => false,
        }
    });
}
