//! The summary of the request on show.

use eframe::egui::{Label, Rect, RichText, ScrollArea, Ui, vec2};

use super::lanes::colour;
use super::view::View;
use super::widgets::swatch;
use crate::summary::Summary;

/// Shorter times are only in the bar.
const LISTED_TIMES: usize = 8;

pub(super) fn show(ui: &mut Ui, view: View<'_>) {
    let Some(request) = view.request else { return };
    let summary = Summary::of(request);
    ui.separator();
    ScrollArea::vertical().id_salt("summary").auto_shrink(false).show(ui, |ui| {
        ui.spacing_mut().interact_size.y = 14.0;
        ui.spacing_mut().item_spacing.y = 5.0;
        let name = format!("#{}  {}", request.id, request.reply_id.as_deref().unwrap_or_default());
        ui.add(Label::new(RichText::new(name.trim_end()).small().weak()).selectable(true));
        ui.add(Label::new(RichText::new(&summary.cause).size(15.0)).wrap());

        let (_, bar) = ui.allocate_space(vec2(ui.available_width() - 10.0, 8.0));
        let total: f64 = summary.times.iter().map(|(_, seconds)| seconds).sum();
        let mut left = bar.left();
        for &(activity, seconds) in &summary.times {
            let right = left + (seconds / total) as f32 * bar.width();
            let piece = Rect::from_x_y_ranges(left..=right, bar.y_range());
            ui.painter().rect_filled(piece, 0, colour(activity, view.palette));
            left = right;
        }
        ui.horizontal_wrapped(|ui| {
            for &time in summary.times.iter().take(LISTED_TIMES) {
                swatch(ui, colour(time.0, view.palette), &summary.line(time));
            }
        });
        ui.add_space(2.0);
        for fact in &summary.facts {
            ui.add(Label::new(RichText::new(fact).size(12.5)).wrap());
        }
    });
}
