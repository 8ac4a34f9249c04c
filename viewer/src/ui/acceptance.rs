//! How often drafts are accepted: by position, by kind of text, and over time.

use eframe::egui::Ui;
use laguna_chat::Section;

use super::charts::{self, Column, Series};
use super::view::View;
use super::widgets::{caption, notice, number, percent, side_by_side, split, title};
use crate::playback::Playback;
use crate::recording::{Sums, Tally};

pub(super) fn show(ui: &mut Ui, view: View<'_>, playback: &mut Playback) {
    let [upper, lower] = &mut split(ui, 0.5);
    let [left, right] = &mut side_by_side(upper);
    by_position(left, view);
    by_kind(right, view);
    over_time(lower, view, playback);
}

pub(super) fn by_position(ui: &mut Ui, view: View<'_>) {
    let help = "Of the drafts verified at each position of the block so far, the share that was \
                accepted. A draft counts only if all before it were accepted too.";
    title(ui, "Acceptance by position in the block", help, |ui| _ = caption(ui, "percent"));
    if view.totals.positions.is_empty() {
        return notice(ui, "No draft has been verified yet.");
    }
    let column = |(position, tally): (usize, &Tally)| {
        let value = tally.accepted as f64 / tally.verified as f64;
        Column {
            label: position.to_string(),
            value,
            figure: format!("{:.0}", value * 100.0),
            colour: view.palette.blue,
            tooltip: format!("Draft {position}: {} of {} accepted", tally.accepted, tally.verified),
        }
    };
    charts::columns(ui, &(1..).zip(&view.totals.positions).map(column).collect::<Vec<_>>(), 1.0);
}

fn by_kind(ui: &mut Ui, view: View<'_>) {
    let help = "The acceptance length so far, by the kind of text in which a step began.";
    title(ui, "Tokens per verify, by kind of text", help, |_| {});
    let kinds = view.totals.sections;
    let longest = kinds.iter().filter_map(|sums| sums.acceptance_length()).fold(1.0, f64::max);
    ui.spacing_mut().item_spacing.y = 1.0;
    for (kind, sums) in Section::ALL.into_iter().zip(kinds) {
        ui.add_space(10.0);
        let length = sums.acceptance_length();
        let figure =
            length.map_or("none yet".to_owned(), |length| format!("{} tokens", number(length)));
        charts::bar(ui, kind.name(), length.unwrap_or(0.0) / longest, view.palette.blue, &figure);
        let counts = |rate| {
            format!("{} of {} drafts accepted ({})", sums.accepted, sums.drafts, percent(rate))
        };
        ui.horizontal_top(|ui| {
            ui.add_space(charts::NAME_WIDTH);
            caption(ui, sums.acceptance_rate().map_or(String::new(), counts));
        });
    }
}

fn over_time(ui: &mut Ui, view: View<'_>, playback: &mut Playback) {
    let palette = view.palette;
    let charts = [
        (
            Series {
                name: "Tokens per verify",
                colour: palette.blue,
                value: Sums::acceptance_length,
            },
            "The acceptance length",
        ),
        (
            Series { name: "Draft count", colour: palette.purple, value: Sums::draft_count },
            "The drafts verified",
        ),
        (
            Series {
                name: "Tokens per second",
                colour: palette.green,
                value: Sums::tokens_per_second,
            },
            "The speed of all requests together",
        ),
    ];
    for (ui, (series, help)) in side_by_side::<3>(ui).iter_mut().zip(charts) {
        let now = (series.value)(view.step.sums).map_or(String::new(), number);
        let help = format!("{help}, step by step. Click to go to a step.");
        title(ui, series.name, &help, |ui| _ = caption(ui, now));
        charts::over_time(ui, view, playback, &[series]);
    }
}
