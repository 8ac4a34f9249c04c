//! What is running, whether it is reachable, and the headline figures.

use eframe::egui::{Align, Align2, FontId, Grid, Layout, Role, Sense, Theme, Ui, vec2};
use laguna_runtime::trace::Header;

use super::theme::{Palette, small};
use super::view::View;
use super::widgets::{caption, describe, is_narrow, swatch};
use crate::feed::{State, Status};
use crate::words::{counted, number, percent};

pub(super) fn show(ui: &mut Ui, state: &State, view: Option<View<'_>>, shows_all: &mut bool) {
    let Some(view) = view.filter(|_| is_narrow(ui)) else {
        return title(ui, state, |ui| {
            if let Some(view) = view {
                figures(ui, view, 104.0);
                let size = vec2(104.0, ui.available_height());
                ui.allocate_ui_with_layout(size, Layout::top_down_justified(Align::Center), |ui| {
                    switch(ui, shows_all);
                });
            }
        });
    };
    let (width, row) = (ui.available_width(), Layout::right_to_left(Align::Center));
    ui.spacing_mut().item_spacing.y = 2.0;
    ui.allocate_ui(vec2(width, 42.0), |ui| title(ui, state, |_| {}));
    ui.allocate_ui_with_layout(vec2(width, 40.0), row, |ui| {
        ui.spacing_mut().item_spacing.x = 0.0;
        figures(ui, view, width / 4.0);
    });
    ui.horizontal(|ui| switch(ui, shows_all));
}

fn switch(ui: &mut Ui, shows_all: &mut bool) {
    ui.spacing_mut().item_spacing.y = 1.0;
    ui.spacing_mut().interact_size.y = 18.0;
    ui.spacing_mut().button_padding.y = 1.0;
    for (value, name) in [(false, "This request"), (true, "All requests")] {
        ui.selectable_value(shows_all, value, name)
            .on_hover_text("Whom the figures, the charts and the heat map are about");
    }
}

/// `beside` is laid out from the right.
fn title(ui: &mut Ui, state: &State, beside: impl FnOnce(&mut Ui)) {
    ui.with_layout(Layout::right_to_left(Align::Center), |ui| {
        let (name, other) =
            if ui.visuals().dark_mode { ("Light", Theme::Light) } else { ("Dark", Theme::Dark) };
        if ui.button(name).on_hover_text("Change the colours").clicked() {
            ui.ctx().set_theme(other);
        }
        ui.add_space(8.0);
        beside(ui);
        ui.with_layout(Layout::top_down(Align::Min), |ui| {
            ui.spacing_mut().item_spacing.y = 1.0;
            ui.horizontal(|ui| {
                ui.heading("laguna-rt");
                ui.add_space(4.0);
                status(ui, state);
            });
            if let Some(recording) = &state.recording {
                let header = &recording.header;
                let drafter = header.drafter.as_ref().map_or("no drafter", |it| &it.name);
                let mut names = vec![&*header.target.name, drafter, &header.device];
                names.retain(|name| !name.is_empty());
                let names = names.join("  ·  ");
                caption(ui, names).on_hover_ui(|ui| settings(ui, header));
            }
        });
    });
}

fn status(ui: &mut Ui, state: &State) {
    let palette = Palette::of(ui);
    let (colour, name, detail) = match &state.status {
        Status::Connecting => (palette.weak, "Connecting", None),
        Status::Loading => (palette.weak, "Loading the model", None),
        Status::Live => (palette.green, "Live", None),
        Status::Disconnected(reason) => (palette.orange, "Disconnected, retrying", Some(reason)),
        Status::Reading => (palette.weak, "Reading the recording", None),
        Status::Read(None) => (palette.blue, "Recording", None),
        Status::Read(Some(fault)) => (palette.orange, "Recording, incomplete", Some(fault)),
        Status::Stopped(error) => (palette.orange, "Stopped", Some(error)),
    };
    swatch(ui, colour, name);
    if let Some(missed) = state.recording.as_ref().map(|it| it.missed).filter(|&steps| steps > 0) {
        swatch(ui, palette.orange, &format!("{} missed", counted(missed as usize, "step")))
            .on_hover_text("The engine never waits for a reader that is slow or away.");
    }
    if let Some(detail) = detail {
        caption(ui, detail);
    }
}

fn settings(ui: &mut Ui, header: &Header) {
    let target = &header.target;
    Grid::new("settings").min_row_height(14.0).show(ui, |ui| {
        let mut row = |name: &str, value: String| {
            ui.weak(name);
            ui.label(value);
            ui.end_row();
        };
        row("written by", header.producer.clone());
        row("layers", format!("{}, {} sparse", target.layers, target.sparse_layers.len()));
        row(
            "experts",
            format!("{} of {} for each token", target.experts_per_token, target.experts),
        );
        for (name, value) in &header.settings {
            row(name, value.as_str().map_or_else(|| value.to_string(), str::to_owned));
        }
    });
}

/// From right to left.
fn figures(ui: &mut Ui, view: View<'_>, width: f32) {
    let sums = view.totals.sums;
    let (speed, about_speed) = match view.subject {
        Some(request) => (
            request.turns.speed(view.step.number),
            "What its client saw after the first token, with every wait for other requests.",
        ),
        None => (
            sums.tokens_per_second(),
            "Of all requests together, over all steps so far. Tracing slows them a little.",
        ),
    };
    let figures = [
        (
            "experts per layer",
            sums.experts_per_layer().map(number),
            "The distinct experts that a step reads in an average layer, so far. A verify pays for \
             every expert that any of its rows touches.",
        ),
        (
            "drafts accepted",
            sums.acceptance_rate().map(percent),
            "Of all the drafts that were verified so far.",
        ),
        (
            "tokens per verify",
            sums.acceptance_length().map(number),
            "The acceptance length so far: accepted drafts, plus the target's own token.",
        ),
        ("tokens per second", speed.map(number), about_speed),
    ];
    for (name, value, help) in figures {
        let (rect, response) = ui.allocate_exact_size(vec2(width, 40.0), Sense::hover());
        let (value, painter) = (value.unwrap_or("–".to_owned()), ui.painter());
        let font = if width < 100.0 { FontId::proportional(10.0) } else { small() };
        let large = FontId::proportional(22.0);
        painter.text(rect.center_top(), Align2::CENTER_TOP, &value, large, view.palette.text);
        painter.text(rect.center_bottom(), Align2::CENTER_BOTTOM, name, font, view.palette.weak);
        describe(&response, Role::Label, || format!("{value} {name}"));
        response.on_hover_text(help);
    }
}
