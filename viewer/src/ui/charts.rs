//! Columns, bars and lines.

use eframe::egui::{Align2, Color32, Rect, Role, Sense, Stroke, TextStyle, Ui, pos2, vec2};
use egui_plot::{GridMark, HoverPosition, Line, Plot};

use super::theme::{Palette, small};
use super::view::View;
use super::widgets::{describe, number};
use crate::playback::Playback;
use crate::recording::Sums;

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
        if index % stride == 0 {
            let (above, below) = (bar.center_top(), bar.center_bottom() + vec2(0.0, 2.0));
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

/// Two to five round whole numbers from 0 up.
fn ticks((least, most): (f64, f64)) -> Vec<GridMark> {
    let span = (most - least).clamp(1.0, 1e15);
    let decade = 10f64.powf((span / 4.0).log10().floor()).max(1.0);
    let step = [1.0, 2.0, 5.0].map(|it| it * decade).into_iter().find(|step| span / step <= 4.0);
    let step = step.unwrap_or(10.0 * decade);
    let first = (least.max(0.0) / step).ceil();
    // egui_plot fades marks whose step is small on the screen, and these are all wanted.
    let mark = |index| GridMark { value: (first + f64::from(index)) * step, step_size: span * 4.0 };
    (0..5).map(mark).filter(|mark| mark.value <= most).collect()
}

/// Fills the available space with lines over the steps shown so far. A click goes to its step.
pub(super) fn over_time(ui: &mut Ui, view: View<'_>, playback: &mut Playback, series: &[Series]) {
    let View { recording, palette, .. } = view;
    let (first, last) = (recording.numbers().start, playback.horizon);
    let span = (last + 1).saturating_sub(first).div_ceil(POINTS).max(1);
    let bucket = |start: usize| {
        let (from, to) = (recording.step(start)?, recording.step((start + span - 1).min(last))?);
        Some(((from.number + to.number) as f64 / 2.0 + 1.0, to.before + to.sums - from.before))
    };
    let buckets: Vec<_> = (first..=last).step_by(span).filter_map(bucket).collect();

    // A plot labels its axes in the style of body text.
    ui.style_mut().text_styles.insert(TextStyle::Body, small());
    let plot = Plot::new(series[0].name)
        .height(ui.available_height())
        .min_size(vec2(64.0, 32.0))
        .include_y(0.0)
        .include_y(1.0)
        .include_x(first as f64 + 1.0)
        .include_x(first as f64 + 10.0)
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
        .x_grid_spacer(|axis| ticks(axis.bounds))
        .y_grid_spacer(|axis| ticks(axis.bounds))
        .x_axis_formatter(|mark, _| mark.value.to_string())
        .y_axis_formatter(|mark, _| mark.value.to_string())
        .label_formatter(|hover| match hover {
            HoverPosition::NearDataPoint { plot_name, position, .. } => {
                Some(format!("step {:.0}\n{plot_name}: {}", position.x, number(position.y)))
            }
            HoverPosition::Elsewhere { .. } => None,
        });
    let shown = plot.show(ui, |plot| {
        for Series { name, colour, value } in series {
            let points = buckets.iter().filter_map(|&(step, sums)| Some([step, value(sums)?]));
            let line = Line::new(*name, points.collect::<Vec<_>>()).color(*colour).width(1.5);
            plot.line(line.fill(0.0).fill_alpha(0.08));
        }
        plot.pointer_coordinate()
    });
    let frame = *shown.transform.frame();
    let x = shown.transform.position_from_point_x(view.step.number as f64 + 1.0);
    let ends = [pos2(x, frame.top()), pos2(x, frame.bottom())];
    ui.painter().line_segment(ends, Stroke::new(1.0, palette.weak));
    if let Some(point) = shown.inner.filter(|_| shown.response.clicked()) {
        playback.seek(recording, (point.x - 0.5) as usize);
    }
}
