//! The requests by the wall clock: which are listed, in what order, and over what stretch of time.

use std::ops::Range;

use eframe::egui::{Rect, ScrollArea, Sense, TextEdit, Ui, vec2};

use super::lanes::{self, Axis, LANE_HEIGHT};
use super::view::View;
use super::widgets::{caption, is_narrow, notice};
use crate::playback::Playback;
use crate::recording::Request;

/// The least time that the view can span.
const SHORTEST: f64 = 1e-3;

#[derive(Default)]
pub(crate) struct Timeline {
    search: String,
    sorts_by_loss: bool,
    /// Absent while it spans all that is listed.
    window: Option<Range<f64>>,
    /// The request that was last scrolled to, with its row.
    followed: Option<(u64, usize)>,
    pub(super) asks_for_export: bool,
    /// What became of the last export.
    pub(crate) export_note: Option<String>,
}

impl Timeline {
    pub(super) fn show(&mut self, ui: &mut Ui, view: View<'_>, playback: &mut Playback) {
        let listed = self.listed(view);
        let times = listed.iter().filter_map(|request| request.story.time());
        let whole = times.reduce(|a, b| a.start.min(b.start)..a.end.max(b.end));
        let mut window = self.window.clone().or(whole).unwrap_or(view.step.time.clone());
        window.end = window.end.max(window.start + SHORTEST);
        ui.horizontal_wrapped(|ui| self.controls(ui, view, &window));
        if let Some(note) = &self.export_note {
            caption(ui, note);
        }
        if listed.is_empty() {
            return notice(ui, "No request has that id or those words.");
        }

        let (_, heading) = ui.allocate_space(vec2(ui.available_width() - 10.0, 14.0));
        let names = if is_narrow(ui) { 96.0 } else { 210.0 };
        let axis = Axis { x: (heading.left() + names..=heading.right() - 58.0).into(), window };
        lanes::heading(ui, view, heading, &axis);
        let area = ui.available_rect_before_wrap();
        let area = area.with_max_y(area.bottom() - if is_narrow(ui) { 36.0 } else { 18.0 });
        let mut scroll = ScrollArea::vertical().auto_shrink(false).max_height(area.height());
        let picked =
            playback.request.and_then(|id| Some((id, listed.iter().position(|it| it.id == id)?)));
        if let Some((_, row)) = picked.filter(|_| self.followed != picked) {
            scroll = scroll.vertical_scroll_offset(
                ((row as f32 + 1.5) * LANE_HEIGHT - area.height()).max(0.0),
            );
        }
        self.followed = picked;
        ui.spacing_mut().item_spacing.y = 0.0;
        scroll.show_rows(ui, LANE_HEIGHT, listed.len(), |ui, rows| {
            for (row, request) in rows.clone().zip(&listed[rows]) {
                let (_, rect) = ui.allocate_space(vec2(heading.width(), LANE_HEIGHT));
                let dragged = lanes::lane(ui, view, request, rect, &axis, playback);
                if dragged != 0.0 {
                    let shift = axis.time_at(0.0) - axis.time_at(dragged);
                    self.window = Some(axis.window.start + shift..axis.window.end + shift);
                }
                // What was clicked is in sight already.
                if playback.request == Some(request.id) {
                    self.followed = Some((request.id, row));
                }
            }
        });
        let tracks = Rect::from_x_y_ranges(axis.x, area.y_range());
        let pointer = ui.interact(tracks, ui.scope_id().with("zoom"), Sense::hover());
        let (zoom, place) = ui.input(|input| (input.zoom_delta(), input.pointer.latest_pos()));
        if let Some(place) = place.filter(|_| zoom != 1.0 && pointer.contains_pointer()) {
            self.zoom(&axis.window, axis.time_at(place.x), zoom.into());
        }
        ui.add_space(3.0);
        lanes::legend(ui);
    }

    fn listed<'a>(&self, view: View<'a>) -> Vec<&'a Request> {
        let search = self.search.trim();
        let is_sought = |request: &&Request| match search.strip_prefix('#') {
            Some(number) => number.parse() == Ok(request.id),
            None => {
                search.is_empty()
                    || request.reply_id.as_ref().is_some_and(|id| id.contains(search))
                    || request.text.title().contains(search)
            }
        };
        let mut listed: Vec<_> = view.recording.requests().filter(is_sought).collect();
        if self.sorts_by_loss {
            listed.sort_by_cached_key(|request| std::cmp::Reverse(request.story.lost().to_bits()));
        }
        listed
    }

    fn controls(&mut self, ui: &mut Ui, view: View<'_>, window: &Range<f64>) {
        ui.spacing_mut().item_spacing.x = 4.0;
        let search = TextEdit::singleline(&mut self.search).hint_text("Find by id or words");
        let search = ui.add(search.desired_width(170.0).margin(vec2(6.0, 3.0)));
        if search.accessible_name("Find a request").changed() {
            self.window = None;
        }
        ui.checkbox(&mut self.sorts_by_loss, "Sort by time lost")
            .on_hover_text("The time in which the engine did nothing for a request");
        let now = view.step.time.start.midpoint(view.step.time.end);
        let middle = if window.contains(&now) { now } else { window.start.midpoint(window.end) };
        for (sign, name, factor) in [("+", "Zoom in", 2.0), ("−", "Zoom out", 0.5)] {
            let help = "Or pinch, or scroll with Ctrl. Drag a lane to move.";
            if ui.button(sign).accessible_name(name).on_hover_text(help).clicked() {
                self.zoom(window, middle, factor);
            }
        }
        if ui.button("Fit request").clicked() {
            self.window = view.request.and_then(|request| request.story.time());
        }
        if ui.button("Fit all").clicked() {
            self.window = None;
        }
        let help = "Saves the steps and the lanes in Chrome's trace format, for Perfetto";
        self.asks_for_export |= ui.button("Export").on_hover_text(help).clicked();
    }

    /// `fixed` stays where it is.
    fn zoom(&mut self, window: &Range<f64>, fixed: f64, factor: f64) {
        let span = window.end - window.start;
        let scale = (span / factor).clamp(SHORTEST, 1e9) / span;
        self.window =
            Some(fixed + (window.start - fixed) * scale..fixed + (window.end - fixed) * scale);
    }
}
