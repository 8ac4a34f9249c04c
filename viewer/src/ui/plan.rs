//! A compiled plan, launch by launch.

use eframe::egui::{Align2, Color32, ComboBox, Rect, Role, ScrollArea, Sense, TextEdit, Ui, vec2};
use laguna_compiler::human_bytes;
use laguna_runtime::trace::Launch;

use super::theme::small;
use super::view::View;
use super::widgets::{caption, describe, notice};
use crate::words::{duration, number};

const ROW_HEIGHT: f32 = 18.0;
/// Each column's name and share of the width. The last four hold numbers.
const COLUMNS: [(&str, f32); 8] = [
    ("#", 0.05),
    ("where", 0.19),
    ("kernel", 0.10),
    ("fused operations", 0.34),
    ("card", 0.04),
    ("bytes", 0.10),
    ("FLOPs", 0.09),
    ("time", 0.09),
];

#[derive(Default)]
pub(super) struct PlanPanel {
    /// Absent while it shows the target's plan of the step on show.
    chosen: Option<usize>,
    filter: String,
}

impl PlanPanel {
    pub(super) fn show(&mut self, ui: &mut Ui, view: View<'_>) {
        let plans = &view.recording.header.plans;
        let index = self.chosen.or(view.step.passes.last().map(|pass| pass.plan)).unwrap_or(0);
        let Some(plan) = plans.get(index) else { return notice(ui, "The trace has no plan.") };
        let times = view.launch_times(index).map_or(&[][..], |(_, times)| times);

        ui.horizontal_wrapped(|ui| {
            let combo = ComboBox::from_id_salt("plan").width(270.0).height(320.0);
            let combo = combo.selected_text(&plan.name).show_ui(ui, |ui| {
                ui.selectable_value(&mut self.chosen, None, "The target's plan of each step");
                for (index, plan) in plans.iter().enumerate() {
                    ui.selectable_value(&mut self.chosen, Some(index), &plan.name);
                }
            });
            combo.response.accessible_name("Which plan");
            let filter = TextEdit::singleline(&mut self.filter).hint_text("Filter");
            ui.add(filter.desired_width(130.0).margin(vec2(6.0, 3.0))).accessible_name("Filter");
            let ops: usize = plan.launches.iter().map(|launch| launch.ops.len()).sum();
            caption(ui, format!("{ops} operations in {} launches", plan.launches.len()));
        });
        let matches = |(_, launch): &(usize, &Launch)| {
            let mut words = [&launch.scope, &launch.kernel].into_iter().chain(&launch.ops);
            words.any(|word| word.contains(self.filter.trim()))
        };
        let launches: Vec<_> = plan.launches.iter().enumerate().filter(matches).collect();
        let slowest = times.iter().copied().fold(f32::MIN_POSITIVE, f32::max);

        let size = vec2(ui.available_width() - 12.0, ROW_HEIGHT);
        let (_, heading) = ui.allocate_space(size);
        paint_row(ui, heading, COLUMNS.map(|(name, _)| name.to_owned()), view.palette.weak);
        ui.spacing_mut().item_spacing.y = 0.0;
        let scroll = ScrollArea::vertical().auto_shrink(false);
        scroll.show_rows(ui, ROW_HEIGHT, launches.len(), |ui, visible| {
            for row in visible {
                let (place, launch) = launches[row];
                let (_, rect) = ui.allocate_space(size);
                let response = ui.interact(rect, ui.scope_id().with(place), Sense::hover());
                if row % 2 == 0 {
                    ui.painter().rect_filled(rect, 3, view.palette.tint(view.palette.well, 0.6));
                }
                let time = times.get(place).copied();
                if let Some(time) = time {
                    let length = rect.width() * COLUMNS[7].1 * (time / slowest).max(0.0);
                    let bar = rect.with_min_x(rect.right() - length).shrink2(vec2(0.0, 2.0));
                    ui.painter().rect_filled(bar, 2, view.palette.tint(view.palette.green, 0.35));
                }
                let ops = launch.ops.join(" + ");
                let cells = [
                    place.to_string(),
                    launch.scope.clone(),
                    launch.kernel.clone(),
                    ops.clone(),
                    launch.card.to_string(),
                    human_bytes(launch.bytes),
                    flops(launch.flops),
                    time.map_or(String::new(), |time| duration(time.into())),
                ];
                paint_row(ui, rect, cells, view.palette.text);
                let summary = format!("{} in {}: {ops}", launch.kernel, launch.scope);
                describe(&response, Role::Label, || summary.clone());
                response.on_hover_text_at_pointer(format!("{summary}\n{}", launch.detail));
            }
        });
    }
}

fn paint_row(ui: &Ui, row: Rect, cells: [String; COLUMNS.len()], colour: Color32) {
    let mut left = row.left();
    for (index, (text, (_, share))) in cells.into_iter().zip(COLUMNS).enumerate() {
        let right = left + share * row.width();
        let cell = Rect::from_x_y_ranges(left + 4.0..=right - 2.0, row.y_range());
        let anchor = if index < 4 { Align2::LEFT_CENTER } else { Align2::RIGHT_CENTER };
        ui.painter_at(cell).text(anchor.pos_in_rect(&cell), anchor, text, small(), colour);
        left = right;
    }
}

fn flops(count: u64) -> String {
    let power = (count.max(1).ilog10() / 3).min(4);
    let prefix = ["", "k", "M", "G", "T"][power as usize];
    format!("{} {prefix}", number(count as f64 / 1000f64.powi(power as i32)))
}
