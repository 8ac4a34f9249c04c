//! Columns, bars and lines.

use std::ops::Range;

use eframe::egui::{Align2, Color32, Mesh, Rect, Role, Sense, Stroke, TextStyle, Ui, pos2, vec2};
use egui_plot::{GridMark, HoverPosition, Line, Plot};

use super::theme::{Palette, small};
use super::view::View;
use super::widgets::describe;
use crate::playback::Playback;
use crate::recording::Sums;
use crate::words::number;

/// A line over time has at most this many points, each the mean of some steps.
const POINTS: usize = 100;
/// Where the track of a [`bar`] begins.
pub(super) const NAME_WIDTH: f32 = 88.0;

pub(super) struct Column {
    pub(super) label: String,
    pub(super) value: f64,
    /// The value, as it is written above the column.
    pub(super) figure: String,
    pub(super) colour: Color32,
    /// The values that it might as well have had.
    pub(super) spread: Option<[f64; 2]>,
    pub(super) tooltip: String,
}

/// Fills the available space. A column of the value `top` is as tall as there is room for.
pub(super) fn columns(ui: &mut Ui, columns: &[Column], top: f64) {
    let palette = Palette::of(ui);
    let (id, area) = ui.allocate_space(ui.available_size());
    let (base, tallest) = (area.bottom() - 15.0, area.height() - 30.0);
    let pitch = (area.width() / columns.len() as f32).min(56.0);
    // Where they would collide, only some columns have their figure and label.
    let longest = columns.iter().map(|it| it.figure.len().max(it.label.len())).max().unwrap_or(0);
    let stride = ((longest as f32 * 6.2 + 2.0) / pitch).ceil().max(1.0) as usize;
    for (index, column) in columns.iter().enumerate() {
        let left = area.left() + index as f32 * pitch;
        let slot = Rect::from_x_y_ranges(left..=left + pitch, area.y_range());
        let response = ui.interact(slot, id.with(index), Sense::hover());
        let height = ((column.value / top).clamp(0.0, 1.0) as f32 * tallest).max(1.0);
        let bar = Rect::from_x_y_ranges(slot.x_range().shrink(pitch * 0.12), base - height..=base);
        let strength = if response.hovered() { 1.0 } else { 0.85 };
        let painter = ui.painter();
        painter.rect_filled(bar, 2, palette.tint(column.colour, strength));
        let mut above = bar.center_top();
        if let Some(spread) = column.spread {
            let [low, high] = spread.map(|it| base - (it / top).clamp(0.0, 1.0) as f32 * tallest);
            painter.vline(above.x, high..=low, Stroke::new(1.0, palette.tint(palette.text, 0.6)));
            above.y = above.y.min(high);
        }
        if index % stride == 0 {
            let below = bar.center_bottom() + vec2(0.0, 2.0);
            painter.text(above, Align2::CENTER_BOTTOM, &column.figure, small(), palette.text);
            painter.text(below, Align2::CENTER_TOP, &column.label, small(), palette.weak);
        }
        describe(&response, Role::Label, || column.tooltip.clone());
        response.on_hover_text_at_pointer(&column.tooltip);
    }
}

/// One row: a name, a bar that is `share` of its track, and a figure.
pub(super) fn bar(ui: &mut Ui, name: &str, share: f64, colour: Color32, figure: &str) {
    let palette = Palette::of(ui);
    let size = vec2(ui.available_width(), 16.0);
    let (row, response) = ui.allocate_exact_size(size, Sense::hover());
    let track = Rect::from_min_max(row.min + vec2(NAME_WIDTH, 3.0), row.max - vec2(92.0, 3.0));
    let length = (share.clamp(0.0, 1.0) as f32 * track.width()).max(0.0);
    let painter = ui.painter();
    painter.text(row.left_center(), Align2::LEFT_CENTER, name, small(), palette.text);
    painter.rect_filled(track, 2, palette.well);
    painter.rect_filled(track.with_max_x(track.left() + length), 2, palette.tint(colour, 0.85));
    painter.text(row.right_center(), Align2::RIGHT_CENTER, figure, small(), palette.weak);
    describe(&response, Role::Label, || format!("{name}: {figure}"));
}

pub(super) struct Series {
    pub(super) name: &'static str,
    pub(super) colour: Color32,
    pub(super) value: fn(Sums) -> Option<f64>,
}

/// Two to six round numbers from 0 up, at least `finest` apart.
pub(super) fn ticks((least, most): (f64, f64), finest: f64) -> Vec<GridMark> {
    let span = (most - least).clamp(finest, 1e15);
    let decade = 10f64.powf((span / 4.0).log10().floor()).max(finest);
    let step = [1.0, 2.0, 5.0].map(|it| it * decade).into_iter().find(|step| span / step <= 5.0);
    let step = step.unwrap_or(10.0 * decade);
    let first = (least.max(0.0) / step).ceil();
    // egui_plot fades marks whose step is small on the screen, and these are all wanted.
    let mark = |index| GridMark { value: (first + f64::from(index)) * step, step_size: span * 4.0 };
    (0..6).map(mark).filter(|mark| mark.value <= most).collect()
}

/// A tick of the wall clock.
pub(super) fn seconds(value: f64) -> String {
    format!("{} s", (value * 1e4).round() / 1e4)
}

/// The subject's steps up to `last`, a few at a time, with when they were.
fn stretches(view: View<'_>, last: usize) -> Vec<(Range<f64>, Sums)> {
    let recording = view.recording;
    let all = match view.subject {
        Some(request) => 0..request.turns.until(last),
        None => recording.numbers().start..last + 1,
    };
    let length = all.len().div_ceil(POINTS).max(1);
    let stretch = |start: usize| {
        let end = all.end.min(start + length);
        if let Some(request) = view.subject {
            return Some(request.turns.stretch(start..end));
        }
        let (from, to) = (recording.step(start)?, recording.step(end - 1)?);
        Some((from.time.start..to.time.end, to.before + to.sums - from.before))
    };
    all.clone().step_by(length).filter_map(stretch).collect()
}

/// Fills the available space with lines over the time shown so far. A click goes to its step.
pub(super) fn over_time(ui: &mut Ui, view: View<'_>, playback: &mut Playback, series: &[Series]) {
    let View { recording, palette, .. } = view;
    let stretches = stretches(view, playback.horizon);
    let start = stretches.first().map_or(view.step.time.start, |(time, _)| time.start);

    // A plot labels its axes in the style of body text.
    ui.style_mut().text_styles.insert(TextStyle::Body, small());
    let plot = Plot::new(series[0].name)
        .height(ui.available_height())
        .min_size(vec2(64.0, 32.0))
        .include_y(0.0)
        .include_y(1.0)
        .include_x(start)
        .include_x(stretches.last().map_or(start, |(time, _)| time.end).max(start + 0.01))
        .set_margin_fraction(vec2(0.01, 0.06))
        .allow_drag(false)
        .allow_zoom(false)
        .allow_scroll(false)
        .allow_boxed_zoom(false)
        .allow_axis_zoom_drag(false)
        .show_background(false)
        .show_grid([false, true])
        .grid_color(palette.line)
        .y_axis_min_width(26.0)
        .x_grid_spacer(|axis| ticks(axis.bounds, 1e-3))
        .y_grid_spacer(|axis| ticks(axis.bounds, 1.0))
        .x_axis_formatter(|mark, _| seconds(mark.value))
        .y_axis_formatter(|mark, _| mark.value.to_string())
        .label_formatter(|hover| match hover {
            HoverPosition::NearDataPoint { plot_name, position, .. } => {
                Some(format!("at {:.3} s\n{plot_name}: {}", position.x, number(position.y)))
            }
            HoverPosition::Elsewhere { .. } => None,
        });
    let corners = |series: &Series| -> Vec<[f64; 2]> {
        let level = |(time, sums): &(Range<f64>, Sums)| {
            (series.value)(*sums).map(|value| [[time.start, value], [time.end, value]])
        };
        stretches.iter().filter_map(level).flatten().collect()
    };
    let shown = plot.show(ui, |plot| {
        for series in series {
            // It sets the bounds, and answers a hover.
            plot.line(Line::new(series.name, corners(series)).color(series.colour).width(0.0));
        }
        plot.pointer_coordinate()
    });
    let frame = *shown.transform.frame();
    // The plot's own lines blur where they rise straight up.
    for series in series {
        let place = |[x, y]: [f64; 2]| {
            pos2(shown.transform.position_from_point_x(x), shown.transform.position_from_point_y(y))
        };
        let (corners, floor) = (corners(series), place([start, 0.0]).y);
        let mut mesh = Mesh::default();
        for &[from, to] in corners.as_chunks().0 {
            let area = Rect::from_two_pos(place(from), pos2(place(to).x, floor));
            mesh.add_colored_rect(area, series.colour.gamma_multiply(0.14));
        }
        ui.painter().add(mesh);
        for pair in corners.windows(2) {
            ui.painter()
                .line_segment([place(pair[0]), place(pair[1])], Stroke::new(1.5, series.colour));
        }
    }
    let x = shown
        .transform
        .position_from_point_x(view.step.time.end)
        .min(frame.right())
        .max(frame.left());
    let ends = [pos2(x, frame.top()), pos2(x, frame.bottom())];
    ui.painter().line_segment(ends, Stroke::new(1.0, palette.weak));
    if let Some(point) = shown.inner.filter(|_| shown.response.clicked()) {
        playback.seek(recording, recording.step_at(point.x));
    }
}
