//! Where a step's time went, and what each draft count was expected to give for its time.

use std::collections::BTreeMap;

use eframe::egui::{ScrollArea, Ui};
use laguna_runtime::trace::{Candidate, Phases, Plan, Stage};

use super::charts::{self, Column};
use super::view::View;
use super::widgets::{caption, notice, side_by_side, title};
use crate::words::{counted, duration, number, percent};

pub(super) fn show(ui: &mut Ui, view: View<'_>) {
    let [left, right] = &mut side_by_side(ui);
    by_phase(left, view);
    left.add_space(10.0);
    by_draft_count(left, view);
    by_kernel(right, view);
}

fn share_bar(ui: &mut Ui, view: View<'_>, name: &str, is_draft: bool, seconds: f32, total: f32) {
    let share = f64::from(seconds / total.max(f32::MIN_POSITIVE));
    let colour = if is_draft { view.palette.purple } else { view.palette.green };
    let figure = format!("{}  ({})", duration(seconds.into()), percent(share));
    charts::bar(ui, name, share, colour, &figure);
}

fn by_phase(ui: &mut Ui, view: View<'_>) {
    let total = view.step.seconds.total();
    let help = "This step by the host's clock: choosing its rows, the drafter's pass, the target's \
                pass, and comparing their tokens.";
    title(ui, "The whole step, by phase", help, |ui| _ = caption(ui, duration(total.into())));
    let Phases { schedule, draft, verify, accept } = view.step.seconds;
    if view.part.is_none() {
        caption(ui, super::block::absence(view));
    }
    let pass = if view.step.stage == Stage::Prefill { "prefill" } else { "verify" };
    let phases = [("schedule", schedule), ("draft", draft), (pass, verify), ("accept", accept)];
    for (name, seconds) in phases {
        share_bar(ui, view, name, name == "draft", seconds, total);
    }
}

fn by_kernel(ui: &mut Ui, view: View<'_>) {
    let help = "Timing each launch means running a pass again, so the engine does it only now and \
                then. These are the last passes that were timed in a step like this one.";
    title(ui, "By kernel", help, |_| {});
    ScrollArea::vertical().show(ui, |ui| {
        ui.spacing_mut().item_spacing.y = 2.0;
        for (name, is_draft) in [("Target", false), ("Drafter", true)] {
            let Some((step, plan, times)) = last_timed(view, is_draft) else {
                caption(ui, format!("{name}: not timed yet"));
                continue;
            };
            let mut kernels: BTreeMap<&str, (f32, usize)> = BTreeMap::new();
            for (launch, seconds) in plan.launches.iter().zip(times) {
                let (time, count) = kernels.entry(&launch.kernel).or_default();
                (*time, *count) = (*time + seconds, *count + 1);
            }
            let mut kernels: Vec<_> = kernels.into_iter().collect();
            kernels.sort_by(|(_, (a, _)), (_, (b, _))| b.total_cmp(a));
            let total: f32 = times.iter().sum();
            let (time, rows) = (duration(total.into()), counted(plan.rows as usize, "row"));
            caption(ui, format!("{name}: {time} in a plan for {rows}, at step {}", step + 1));
            for (kernel, (time, count)) in kernels {
                share_bar(ui, view, &format!("{kernel} ×{count}"), is_draft, time, total);
            }
            ui.add_space(6.0);
        }
    });
}

/// A step's number, with a plan of the drafter or of the target and its launches' times.
fn last_timed(view: View<'_>, is_draft: bool) -> Option<(usize, &Plan, &[f32])> {
    let timed = view.all.timed.keys().filter_map(|&index| {
        let plan = view.recording.header.plans.get(index)?;
        let (step, times) = view.launch_times(index)?;
        let is_alike = plan.is_draft == is_draft && step.stage == view.step.stage;
        is_alike.then_some((step.number, plan, times))
    });
    timed.max_by_key(|&(number, ..)| number)
}

fn by_draft_count(ui: &mut Ui, view: View<'_>) {
    let help = "Before a verify, the engine weighs the tokens that each draft count is likely to \
                give against what a step with so many drafts has been costing.";
    title(ui, "Expected tokens per second, by draft count", help, |_| {});
    let Some(decision) = view.part.and_then(|part| part.event.decision.as_ref()) else {
        return notice(ui, "This step could not speculate.");
    };
    caption(ui, super::block::draft_count(decision));
    if decision.candidates.is_empty() {
        return notice(ui, "No draft counts were weighed in this step.");
    }
    let column = |&Candidate { drafts, tokens, seconds }: &Candidate| {
        let value = if seconds > 0.0 { f64::from(tokens / seconds) } else { 0.0 };
        let (tokens, time) = (number(tokens.into()), duration(seconds.into()));
        let palette = view.palette;
        Column {
            label: drafts.to_string(),
            value,
            figure: format!("{value:.0}"),
            colour: if drafts == decision.drafts {
                palette.blue
            } else {
                palette.tint(palette.weak, 0.5)
            },
            spread: None,
            tooltip: format!("Draft count {drafts}: {tokens} tokens in {time}"),
        }
    };
    let columns: Vec<_> = decision.candidates.iter().map(column).collect();
    let top = columns.iter().map(|column| column.value).fold(f64::MIN_POSITIVE, f64::max);
    charts::columns(ui, &columns, top);
}
