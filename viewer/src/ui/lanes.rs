//! Draws the timeline: its clock, a lane for each request, and its legend.

use std::ops::Range;

use eframe::egui::{
    Align2, Color32, CursorIcon, Mesh, Rangef, Rect, Role, Sense, Stroke, Ui, pos2, vec2,
};
use eframe::epaint::text::{LayoutJob, TextWrapping};

use super::charts;
use super::theme::{Palette, small};
use super::view::View;
use super::widgets::{describe, is_narrow, swatch};
use crate::playback::Playback;
use crate::recording::{Activity, Request};
use crate::summary::doing;
use crate::words::{counted, duration};

pub(super) const LANE_HEIGHT: f32 = 22.0;

/// Where a stretch of time is on the screen.
pub(super) struct Axis {
    pub(super) x: Rangef,
    pub(super) window: Range<f64>,
}

impl Axis {
    pub(super) fn time_at(&self, x: f32) -> f64 {
        let share = f64::from((x - self.x.min) / self.x.span());
        self.window.start + share * (self.window.end - self.window.start)
    }

    /// What is out of sight is at the edge.
    fn x_of(&self, time: f64) -> f32 {
        let share = (time - self.window.start) / (self.window.end - self.window.start);
        self.x.min + share.clamp(0.0, 1.0) as f32 * self.x.span()
    }
}

pub(super) fn colour(activity: Activity, palette: &Palette) -> Color32 {
    match activity {
        Activity::Queued(_) => palette.tint(palette.weak, 0.45),
        Activity::Preempted => palette.text,
        Activity::BehindPrefill(_) => palette.tint(palette.orange, 0.85),
        Activity::BehindDecode => palette.tint(palette.orange, 0.45),
        Activity::Prefill => palette.tint(palette.purple, 0.85),
        Activity::Decode => palette.tint(palette.blue, 0.85),
        Activity::Host => palette.tint(palette.green, 0.45),
        Activity::Unknown => palette.well,
    }
}

pub(super) fn heading(ui: &Ui, view: View<'_>, rect: Rect, axis: &Axis) {
    let label = |x, anchor, text: String| {
        ui.painter().text(pos2(x, rect.center().y), anchor, text, small(), view.palette.weak);
    };
    for tick in charts::ticks((axis.window.start, axis.window.end), 1e-4) {
        label(axis.x_of(tick.value), Align2::CENTER_CENTER, charts::seconds(tick.value));
    }
    label(rect.right(), Align2::RIGHT_CENTER, "lost".to_owned());
}

/// Gives how far it was dragged.
pub(super) fn lane(
    ui: &mut Ui,
    view: View<'_>,
    request: &Request,
    rect: Rect,
    axis: &Axis,
    playback: &mut Playback,
) -> f32 {
    let (palette, id) = (view.palette, ui.scope_id().with(request.id));
    let name_area = rect.with_max_x(axis.x.min - 6.0);
    let track = Rect::from_x_y_ranges(axis.x, rect.y_range());
    let name = ui.interact(name_area, id.with("name"), Sense::click());
    if playback.request == Some(request.id) || name.hovered() || name.has_focus() {
        ui.painter().rect_filled(rect, 4, palette.tint(palette.blue, 0.16));
    }
    let (title, lost) = (request.text.title(), duration(request.story.lost()));
    let short = if is_narrow(ui) { format!("#{}", request.id) } else { request.name() };
    let mut job = LayoutJob::simple_singleline(format!("{short}  {title}"), small(), palette.text);
    job.wrap = TextWrapping::truncate_at_width(name_area.width() - 4.0);
    let text = ui.painter().layout_job(job);
    let place = name_area.left_center() + vec2(4.0, -text.size().y / 2.0);
    ui.painter().galley(place, text, palette.text);
    ui.painter().text(
        rect.right_center() - vec2(3.0, 0.0),
        Align2::RIGHT_CENTER,
        &lost,
        small(),
        palette.weak,
    );
    describe(&name, Role::Button, || format!("Request #{}, which lost {lost}", request.id));
    let reply_id = request.reply_id.as_deref().unwrap_or("Its id is unknown");
    if name
        .on_hover_text(format!("{reply_id}\n{title}"))
        .on_hover_cursor(CursorIcon::PointingHand)
        .clicked()
    {
        playback.pick(view.recording, request.id);
    }

    paint_spans(ui, view, request, track, axis);
    let response = ui.interact(track, id.with("track"), Sense::CLICK | Sense::DRAG);
    describe(&response, Role::Image, || format!("Lane of #{}", request.id));
    if let Some(place) = response.interact_pointer_pos().filter(|_| response.clicked()) {
        playback.pick(view.recording, request.id);
        playback.seek(view.recording, view.recording.step_at(axis.time_at(place.x)));
    }
    let dragged = response.drag_delta().x;
    if let Some(span) = response.hover_pos().and_then(|it| request.story.at(axis.time_at(it.x))) {
        let mut text =
            format!("{}: {}", duration(span.time.end - span.time.start), doing(span.activity));
        if let Some(cached) = request.cached.filter(|_| span.activity == Activity::Prefill) {
            text += &format!(", after {} from the cache", counted(cached, "token"));
        }
        response.on_hover_text_at_pointer(text);
    }
    dragged
}

fn paint_spans(ui: &Ui, view: View<'_>, request: &Request, track: Rect, axis: &Axis) {
    let (palette, painter, rows) = (view.palette, ui.painter(), track.y_range().shrink(3.0));
    let (mut mesh, mut labels) = (Mesh::default(), Vec::new());
    // Of spans that share a point of the screen, the one that crosses into the next is drawn.
    let mut drawn = f32::MIN;
    for span in request.story.during(axis.window.clone()) {
        let left = axis.x_of(span.time.start).floor().max(drawn);
        let right =
            axis.x_of(span.time.end).floor().max(if drawn < 0.0 { left + 1.0 } else { 0.0 });
        if right > left {
            let rect = Rect::from_x_y_ranges(left..=right, rows);
            mesh.add_colored_rect(rect, colour(span.activity, palette));
            labels.extend((rect.width() > 44.0).then_some((rect, span.activity)));
            drawn = right;
        }
    }
    painter.add(mesh);
    for (rect, activity) in labels {
        let (text, ink) = match activity {
            Activity::Queued(_) => ("queued".to_owned(), palette.text),
            Activity::BehindPrefill(other) => (format!("for #{other}"), palette.card),
            _ => continue,
        };
        painter.text(rect.center(), Align2::CENTER_CENTER, text, small(), ink);
    }
    let mut spans = request.story.spans.iter();
    let start = spans.find(|it| it.activity == Activity::Prefill).map(|it| it.time.start);
    if let Some(start) = start.filter(|it| request.cached > Some(0) && axis.window.contains(it)) {
        let place = pos2(axis.x_of(start), track.center().y);
        painter.circle(place, 4.5, palette.green, Stroke::new(1.0, palette.card));
    }
    let now = view.step.time.start.midpoint(view.step.time.end);
    if axis.window.contains(&now) {
        painter.vline(axis.x_of(now), track.y_range(), Stroke::new(1.0, palette.text));
    }
}

pub(super) fn legend(ui: &mut Ui) {
    let palette = Palette::of(ui);
    ui.spacing_mut().interact_size.y = 14.0;
    ui.horizontal_wrapped(|ui| {
        swatch(ui, palette.green, "cached prefix");
        for (activity, name) in [
            (Activity::Queued(None), "queued"),
            (Activity::Prefill, "prefill"),
            (Activity::Decode, "decode"),
            (Activity::BehindPrefill(0), "another's prefill"),
            (Activity::BehindDecode, "others' decode"),
            (Activity::Preempted, "preempted"),
        ] {
            swatch(ui, colour(activity, palette), name);
        }
    });
}
