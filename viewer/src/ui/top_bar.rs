//! What is running, whether it is reachable, and the headline figures.

use eframe::egui::{Align, Align2, FontId, Grid, Layout, Role, Sense, Theme, Ui, vec2};
use laguna_runtime::trace::Header;

use super::theme::{Palette, small};
use super::view::View;
use super::widgets::{caption, counted, describe, number, percent, swatch};
use crate::feed::{State, Status};

pub(super) fn show(ui: &mut Ui, state: &State, view: Option<View<'_>>) {
    ui.with_layout(Layout::right_to_left(Align::Center), |ui| {
        let (name, other) =
            if ui.visuals().dark_mode { ("Light", Theme::Light) } else { ("Dark", Theme::Dark) };
        if ui.button(name).on_hover_text("Change the colours").clicked() {
            ui.ctx().set_theme(other);
        }
        ui.add_space(8.0);
        if let Some(view) = view {
            figures(ui, view);
        }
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
fn figures(ui: &mut Ui, view: View<'_>) {
    let sums = view.totals.sums;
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
        (
            "tokens per second",
            sums.tokens_per_second().map(number),
            "Of all requests together, over the decode steps so far. Tracing slows them a little.",
        ),
    ];
    for (name, value, help) in figures {
        let (rect, response) = ui.allocate_exact_size(vec2(104.0, 40.0), Sense::hover());
        let (value, painter) = (value.unwrap_or("–".to_owned()), ui.painter());
        let large = FontId::proportional(22.0);
        painter.text(rect.center_top(), Align2::CENTER_TOP, &value, large, view.palette.text);
        painter.text(rect.center_bottom(), Align2::CENTER_BOTTOM, name, small(), view.palette.weak);
        describe(&response, Role::Label, || format!("{value} {name}"));
        response.on_hover_text(help);
    }
}
