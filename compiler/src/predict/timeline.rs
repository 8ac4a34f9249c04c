//! Plays a prompt's steps on the cards, several at a time.
//!
//! Each card has a clock for its compute and one for its link. Of the tasks that come next in the
//! steps under way, the one that can start first does, and runs to its end.

use std::collections::HashMap;

use super::tasks::{Task, Unit};
use crate::plan::{Kernel, Sink};

/// The task of an earlier step that must have ended before a task starts.
#[derive(Clone, Copy)]
struct After {
    steps_before: usize,
    task: usize,
}

/// When the last of `steps` ends. All have these `tasks`, which last `seconds(step, task)`. A card
/// works on `streams` steps at a time.
pub(super) fn play(
    tasks: &[Task],
    steps: usize,
    streams: usize,
    seconds: impl Fn(usize, usize) -> f64,
) -> f64 {
    let conditions = conditions(tasks, streams);
    let cards = tasks.iter().map(|task| task.card + 1).max().unwrap_or(0);
    let mut clocks = vec![[0.0_f64; 2]; cards];
    // For each step, when each of its tasks so far has ended.
    let mut ends = vec![Vec::<f64>::new(); steps];
    let (mut oldest, mut begun) = (0, 0);
    while oldest < steps {
        let start = |step: usize| {
            let next = ends[step].len();
            let Task { card, unit, .. } = *tasks.get(next)?;
            let mut start = clocks[card][unit as usize].max(*ends[step].last().unwrap_or(&0.0));
            for after in conditions[next].iter().filter(|after| after.steps_before <= step) {
                start = start.max(*ends[step - after.steps_before].get(after.task)?);
            }
            Some((start, step))
        };
        let ready = (oldest..steps.min(begun + 1)).filter_map(start);
        let first = ready.min_by(|a, b| a.0.total_cmp(&b.0));
        let (start, step) = first.expect("the oldest step waits for no other");
        let task = ends[step].len();
        let end = start + seconds(step, task);
        clocks[tasks[task].card][tasks[task].unit as usize] = end;
        ends[step].push(end);
        begun = begun.max(step + 1);
        while ends.get(oldest).is_some_and(|ends| ends.len() == tasks.len()) {
            // No step waits for one that far back.
            if let Some(forgotten) = oldest.checked_sub(streams) {
                ends[forgotten] = Vec::new();
            }
            oldest += 1;
        }
    }
    clocks.into_iter().flatten().fold(0.0, f64::max)
}

/// A step starts on a card once its stream there is free, and touches a layer's cache only when the
/// step before it is done with that.
fn conditions(tasks: &[Task], streams: usize) -> Vec<Vec<After>> {
    let mut conditions = vec![Vec::new(); tasks.len()];
    let (mut cards, mut layers) = (HashMap::new(), HashMap::new());
    for (index, task) in tasks.iter().enumerate() {
        // What is sent to a card can arrive while it still works on other steps.
        if task.unit == Unit::Compute {
            cards.entry(task.card).or_insert((index, index)).1 = index;
        }
        if let Some(layer) = task.kernel.and_then(cache_layer) {
            layers.entry(layer).or_insert((index, index)).1 = index;
        }
    }
    for (uses, steps_before) in [(cards, streams), (layers, 1)] {
        for (first, last) in uses.into_values() {
            conditions[first].push(After { steps_before, task: last });
        }
    }
    conditions
}

fn cache_layer(kernel: &Kernel) -> Option<usize> {
    match kernel {
        Kernel::Attention(attention) => Some(attention.cache.layer),
        Kernel::Spans(spans) => spans.jobs.iter().find_map(|job| match &job.sink {
            Sink::Cache(cache, _) => Some(cache.layer),
            Sink::View(_) => None,
        }),
        _ => None,
    }
}
