//! How often drafts are accepted: by position, by kind of text, and over time.

use eframe::egui::{Color32, Ui};
use laguna_chat::Section;

use super::charts::{self, Column, Series};
use super::view::View;
use super::widgets::{caption, notice, side_by_side, split, title};
use crate::playback::Playback;
use crate::recording::{Sums, Tally};
use crate::words::{number, percent};

/// A figure that rests on fewer verifies says little.
const FEW: u64 = 5;

fn shade(view: View<'_>, is_unsure: bool) -> Color32 {
    view.palette.tint(view.palette.blue, if is_unsure { 0.35 } else { 1.0 })
}

pub(super) fn show(ui: &mut Ui, view: View<'_>, playback: &mut Playback) {
    let [upper, lower] = &mut split(ui, 0.5);
    let [left, right] = &mut side_by_side(upper);
    by_position(left, view);
    by_kind(right, view);
    over_time(lower, view, playback);
}

pub(super) fn by_position(ui: &mut Ui, view: View<'_>) {
    let help = "Of the drafts verified at each position of the block so far, the share that was \
                accepted. A draft counts only if all before it were accepted too. The \
                line spans the rates that could well have given it, and a pale bar rests on few drafts.";
    title(ui, "Acceptance by position, in %", help, |ui| _ = caption(ui, view.whose()));
    if view.totals.acceptance.positions.is_empty() {
        return notice(ui, "No draft has been verified yet.");
    }
    let column = |(position, tally): (usize, &Tally)| {
        let value = tally.accepted as f64 / tally.verified as f64;
        let [least, most] = tally.likely_rates();
        let is_unsure = tally.verified < FEW;
        let doubt = if is_unsure { "too few to tell: anywhere from" } else { "probably" };
        Column {
            label: position.to_string(),
            value,
            figure: if is_unsure { "?".to_owned() } else { format!("{:.0}", value * 100.0) },
            colour: shade(view, is_unsure),
            spread: Some([least, most]),
            tooltip: format!(
                "Draft {position}: {} of {} accepted; {doubt} {} to {}",
                tally.accepted,
                tally.verified,
                percent(least),
                percent(most),
            ),
        }
    };
    charts::columns(
        ui,
        &(1..).zip(&view.totals.acceptance.positions).map(column).collect::<Vec<_>>(),
        1.0,
    );
}

fn by_kind(ui: &mut Ui, view: View<'_>) {
    let help = "The acceptance length so far, by the kind of text in which a step began.";
    title(ui, "Tokens per verify, by kind of text", help, |ui| _ = caption(ui, view.whose()));
    let kinds = view.totals.acceptance.sections;
    let longest = kinds.iter().filter_map(|sums| sums.acceptance_length()).fold(1.0, f64::max);
    let gap = (ui.available_height() / 3.0 - 40.0).clamp(0.0, 10.0);
    ui.spacing_mut().item_spacing.y = 1.0;
    for (kind, sums) in Section::ALL.into_iter().zip(kinds) {
        ui.add_space(gap);
        let length = sums.acceptance_length();
        let figure =
            length.map_or("none yet".to_owned(), |length| format!("{} tokens", number(length)));
        let is_unsure = sums.verifies < FEW as f64;
        let colour = shade(view, is_unsure);
        charts::bar(ui, kind.name(), length.unwrap_or(0.0) / longest, colour, &figure);
        let counts = |rate| {
            let doubt = if is_unsure { ", too few to tell" } else { "" };
            format!(
                "{} of {} drafts accepted ({}){doubt}",
                sums.accepted,
                sums.drafts,
                percent(rate)
            )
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
            "The speed, with every wait",
        ),
    ];
    for (ui, (series, help)) in side_by_side::<3>(ui).iter_mut().zip(charts) {
        let now = (series.value)(view.step_sums()).map_or(String::new(), number);
        let help =
            format!("{help}, of {}, by the wall clock. Click to go to a step.", view.whose());
        title(ui, series.name, &help, |ui| _ = caption(ui, now));
        charts::over_time(ui, view, playback, &[series]);
    }
}
