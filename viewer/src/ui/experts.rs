//! Which experts the rows went to, and how many of them a verify had to read.

use eframe::egui::{Align2, Color32, Mesh, Pos2, Rect, Role, Sense, Stroke, Ui, vec2};

use laguna_runtime::trace::ExpertCache;

use super::charts::{self, Column, Series};
use super::theme::small;
use super::view::View;
use super::widgets::{caption, describe, is_narrow, notice, swatch, title};
use crate::playback::Playback;
use crate::recording::{Grid, Part, Sums, Use, token_label};
use crate::words::{counted, number};

/// In the map of all steps, an expert with this many times an even share has the full colour.
const HOTTEST_SHARE: f32 = 3.0;
/// An expert that is on the card and idle is only tinted.
const RESIDENT_STRENGTH: f32 = 0.35;

#[derive(Default)]
pub(super) struct HeatMap {
    is_cumulative: bool,
    hides_path: bool,
}

/// Where the cells are on the screen.
#[derive(Clone, Copy)]
struct Map {
    rect: Rect,
    grid: Grid,
}

impl Map {
    fn cell(self, layer: usize, expert: usize) -> Rect {
        let size = self.rect.size() / vec2(self.grid.experts as f32, self.grid.layers as f32);
        Rect::from_min_size(self.rect.min + size * vec2(expert as f32, layer as f32), size)
    }

    /// The layer and the expert.
    fn at(self, point: Pos2) -> (usize, usize) {
        let cells = (point - self.rect.min) / self.cell(0, 0).size();
        let (layer, expert) = (cells.y as usize, cells.x as usize);
        (layer.min(self.grid.layers - 1), expert.min(self.grid.experts - 1))
    }
}

impl HeatMap {
    /// `column` is the selected choice of the request on show.
    pub(super) fn show(&mut self, ui: &mut Ui, view: View<'_>, column: usize) {
        let (grid, palette) = (view.recording.grid, view.palette);
        let help = "Each row is a sparse layer, and each column one of its experts.";
        let name = if is_narrow(ui) { "Routing of" } else { "Expert routing of" };
        title(ui, &format!("{name} {}", view.whose()), help, |ui| {
            ui.selectable_value(&mut self.is_cumulative, true, "All steps");
            ui.selectable_value(&mut self.is_cumulative, false, "This step");
            if !is_narrow(ui) {
                ui.add_space(8.0);
                let mut shows_path = !self.hides_path;
                ui.checkbox(&mut shows_path, "Token's path");
                self.hides_path = !shows_path;
            }
        });
        if grid.cells() == 0 {
            return notice(ui, "This model has no experts.");
        }
        if view.all.experts.is_empty() {
            return notice(ui, "The routing of this step has made room for that of later ones.");
        }
        let (id, area) = ui.allocate_space(ui.available_size() - vec2(0.0, 22.0));
        let map = Map { rect: Rect::from_min_max(area.min + vec2(50.0, 15.0), area.max), grid };
        let uses = view.step.uses(grid, view.subject.map(|request| request.id));
        let picks: u64 =
            view.totals.experts[..grid.experts].iter().map(|&rows| u64::from(rows)).sum();
        let even_share = (picks as f32 / grid.experts as f32).max(f32::MIN_POSITIVE);
        let most_rows = uses.iter().map(|it| it.rows).max().unwrap_or(0).max(1) as f32;
        let shade = |colour, strength: f32| palette.well.lerp_to_gamma(colour, strength.min(1.0));
        paint_cells(ui, map, |cell| match uses[cell] {
            _ if self.is_cumulative => {
                shade(palette.blue, view.totals.experts[cell] as f32 / even_share / HOTTEST_SHARE)
            }
            Use { rows: 0, .. } if view.step.was_resident(grid, cell) == Some(true) => {
                shade(palette.weak, RESIDENT_STRENGTH)
            }
            Use { rows: 0, .. } => palette.well,
            _ if view.step.was_resident(grid, cell) == Some(false) => palette.text,
            Use { rows, is_needed } => {
                let (colour, least) =
                    if is_needed { (palette.blue, 0.55) } else { (palette.orange, 0.45) };
                shade(colour, least + 0.45 * rows as f32 / most_rows)
            }
        });
        paint_axes(ui, view, map);
        let selected = view.part.and_then(|part| Some((part, part.row_of(column)?)));
        let selected = selected.filter(|_| !self.hides_path);
        if let Some((part, row)) = selected {
            paint_path(ui, view, map, part, row);
        }

        let response = ui.interact(map.rect, id, Sense::hover());
        describe(&response, Role::Image, || "Heat map".to_owned());
        if let Some((layer, expert)) = response.hover_pos().map(|point| map.at(point)) {
            let cell = layer * grid.experts + expert;
            let total = view.totals.experts[cell];
            let mut text = format!(
                "Layer {}, expert {expert}\nThis step: {}\nAll steps: {}, {:.2} times an even share",
                view.recording.header.target.sparse_layers[layer],
                counted(uses[cell].rows as usize, "row"),
                counted(total as usize, "row"),
                total as f32 / even_share,
            );
            text += match view.step.was_resident(grid, cell) {
                Some(true) => "\nIt was on the card as the step began",
                Some(false) => "\nIt was only in host memory as the step began",
                None => "",
            };
            let mut picks = selected.iter().flat_map(|(part, row)| part.routing.picks(*row, layer));
            if let Some((_, weight)) = picks.find(|&(picked, _)| picked == expert) {
                text += &format!("\nWeight for the selected token: {weight:.2}");
            }
            response.on_hover_text_at_pointer(text);
        }
        ui.horizontal(|ui| self.legend(ui, view, selected.map(|(part, _)| part), column));
    }

    fn legend(&self, ui: &mut Ui, view: View<'_>, selected: Option<&Part>, column: usize) {
        let palette = view.palette;
        ui.add_space(50.0);
        if self.is_cumulative {
            let even = palette.well.lerp_to_gamma(palette.blue, 1.0 / HOTTEST_SHARE);
            swatch(ui, palette.well, "never used");
            swatch(ui, even, "an even share of the rows");
            swatch(ui, palette.blue, &format!("{HOTTEST_SHARE} times that, or more"));
        } else {
            let help = "The stronger the colour, the more rows.";
            swatch(ui, palette.blue, "needed for the text").on_hover_text(help);
            swatch(ui, palette.orange, "read only for refused drafts").on_hover_text(help);
            if let Some(ExpertCache { hits, misses, copied_bytes, .. }) = &view.step.cache {
                let idle = palette.well.lerp_to_gamma(palette.weak, RESIDENT_STRENGTH);
                swatch(ui, idle, "on the card, unused");
                let (all, copied) = (hits.saturating_add(*misses), *copied_bytes as f64 / 1e6);
                swatch(ui, palette.text, &format!("in host memory: {misses} of {all}"))
                    .on_hover_text(format!("{} MB were copied to the card.", number(copied)));
            }
        }
        if let Some(choice) = selected.and_then(|part| part.event.choices.get(column)) {
            let label = token_label(choice.token, &view.recording.header.vocabulary);
            caption(ui, format!("●  the path that led to “{label}”")).on_hover_text(
                "The experts of the row that drew the selected token. A larger dot has more \
                 weight, and a line, if there is room, joins each layer's heaviest. Click any token to select it.",
            );
        }
    }
}

fn paint_cells(ui: &Ui, map: Map, colour: impl Fn(usize) -> Color32) {
    let size = map.cell(0, 0).size();
    let gap = vec2(f32::from(size.x > 8.0), f32::from(size.y > 8.0));
    let mut mesh = Mesh::default();
    for cell in 0..map.grid.cells() {
        let rect = map.cell(cell / map.grid.experts, cell % map.grid.experts);
        mesh.add_colored_rect(rect.shrink2(gap), colour(cell));
    }
    ui.painter().add(mesh);
}

fn paint_axes(ui: &Ui, view: View<'_>, map: Map) {
    let label = |place, anchor, text: String| {
        ui.painter().text(place, anchor, text, small(), view.palette.weak);
    };
    let size = map.cell(0, 0).size();
    let stride = |room: f32, cell: f32| ((room / cell).ceil() as usize).next_power_of_two();
    let layers = &view.recording.header.target.sparse_layers;
    for (row, layer) in layers.iter().enumerate().step_by(stride(16.0, size.y.max(0.01))) {
        let place =
            map.cell(row, 0).left_center().max(map.rect.min + vec2(0.0, 6.0)) - vec2(5.0, 0.0);
        label(place, Align2::RIGHT_CENTER, format!("layer {layer}"));
    }
    label(map.rect.min - vec2(5.0, 1.0), Align2::RIGHT_BOTTOM, "expert".to_owned());
    for expert in (0..map.grid.experts).step_by(stride(24.0, size.x.max(0.01))) {
        let place = map.cell(0, expert).center_top() - vec2(0.0, 1.0);
        label(place, Align2::CENTER_BOTTOM, expert.to_string());
    }
}

fn paint_path(ui: &Ui, view: View<'_>, map: Map, part: &Part, row: usize) {
    let (painter, palette) = (ui.painter(), view.palette);
    let largest = (map.cell(0, 0).size().min_elem() * 0.3).clamp(1.6, 6.0);
    let heaviest = |layer| {
        let pick = part.routing.picks(row, layer).max_by(|a, b| a.1.total_cmp(&b.1));
        pick.unwrap_or_default()
    };
    let line = (0..map.grid.layers).map(|layer| map.cell(layer, heaviest(layer).0).center());
    // Through dozens of thin layers a line would only hide the map.
    if map.cell(0, 0).height() > 10.0 {
        painter.line(line.collect(), Stroke::new(1.2, palette.text.gamma_multiply(0.8)));
    }
    for layer in 0..map.grid.layers {
        let most = heaviest(layer).1.max(f32::MIN_POSITIVE);
        for (expert, weight) in part.routing.picks(row, layer) {
            let radius = largest * (weight / most).sqrt().max(0.4);
            painter.circle_filled(map.cell(layer, expert).center(), radius, palette.text);
        }
    }
}

/// What each further row of the step on show added.
pub(super) fn by_rows(ui: &mut Ui, view: View<'_>) {
    let (grid, palette) = (view.recording.grid, view.palette);
    let help = "The distinct experts in an average layer that this request's first rows touched \
                in this step. Each has to be read from memory, which is what a verify costs.";
    title(ui, "Distinct experts as rows are added", help, |ui| _ = caption(ui, "per layer"));
    let Some(part) = view.part.filter(|part| part.routing.rows > 0) else {
        return notice(ui, "This step has no routing for this request.");
    };
    let (mut is_seen, mut distinct) = (vec![false; grid.cells()], 0);
    let column = |row: usize| {
        part.routing.visit(row..row + 1, |cell| {
            distinct += usize::from(!std::mem::replace(&mut is_seen[cell], true));
        });
        let value = distinct as f64 / grid.layers as f64;
        Column {
            label: (row + 1).to_string(),
            value,
            figure: format!("{value:.0}"),
            colour: if row < part.needed_rows() { palette.blue } else { palette.orange },
            spread: None,
            tooltip: format!(
                "{}: {} of {} experts",
                counted(row + 1, "row"),
                number(value),
                grid.experts
            ),
        }
    };
    let columns: Vec<_> = (0..part.routing.rows.min(64)).map(column).collect();
    charts::columns(ui, &columns, grid.experts.min(columns.len().max(16) * grid.top_k) as f64);
}

pub(super) fn over_time(ui: &mut Ui, view: View<'_>, playback: &mut Playback) {
    let palette = view.palette;
    let series = [
        Series { name: "read", colour: palette.orange, value: Sums::experts_per_layer },
        Series { name: "needed", colour: palette.blue, value: Sums::needed_experts_per_layer },
    ];
    let help = "In an average layer, by the wall clock. The gap between the lines was \
                read for drafts that were refused. Click to go to a step.";
    title(ui, &format!("Distinct experts of {}", view.whose()), help, |ui| {
        for Series { name, colour, value } in series.iter().rev() {
            let now = value(view.step_sums()).map_or(String::new(), number);
            swatch(ui, *colour, &format!("{name} {now}"));
        }
    });
    charts::over_time(ui, view, playback, &series);
}
