//! A request's text, with each token coloured by where it came from.

use eframe::egui::{
    Align, Align2, Color32, ComboBox, CursorIcon, Label, Layout, Rect, Role, ScrollArea, Sense,
    Stroke, StrokeKind, Ui, vec2,
};

use super::theme::{Palette, code};
use super::view::View;
use super::widgets::{describe, is_narrow, notice, swatch};
use crate::playback::Playback;
use crate::recording::{Mark, Request};
use crate::words::percent;

const LINE_HEIGHT: f32 = 21.0;
/// Keeps the characters of a coloured token off its edges.
const PADDING: f32 = 3.0;
/// The picker lists this many of the newest requests. The timeline has all.
const LISTED_REQUESTS: usize = 200;

/// A token, or as much of it as lies on one line.
struct Run {
    token: usize,
    line: usize,
    left: f32,
    width: f32,
    text: String,
}

/// A request's tokens laid out in lines. It grows with the text, and only visible lines are drawn.
#[derive(Default)]
struct Lines {
    /// The request, and the width that it is wrapped at.
    key: (u64, f32),
    runs: Vec<Run>,
    /// How many tokens are laid out.
    tokens: usize,
    line: usize,
    left: f32,
}

impl Lines {
    fn extend(&mut self, request: &Request, wrap: f32, mut width_of: impl FnMut(char) -> f32) {
        if self.key != (request.id, wrap) || self.tokens > request.text.tokens.len() {
            *self = Self { key: (request.id, wrap), ..Self::default() };
        }
        for token in self.tokens..request.text.tokens.len() {
            let padding = if request.text.tokens[token].mark.is_traced() { PADDING } else { 0.0 };
            for piece in request.text.text_of(token).replace('\t', "    ").split_inclusive('\n') {
                let characters = || piece.trim_end_matches('\n').chars();
                let whole = padding + characters().map(&mut width_of).sum::<f32>();
                let mut must_wrap = self.left + whole > wrap && whole <= wrap;
                for character in characters() {
                    let width = width_of(character);
                    if std::mem::take(&mut must_wrap) || self.left + width > wrap {
                        (self.line, self.left) = (self.line + 1, 0.0);
                    }
                    self.place(token, character, width, padding);
                }
                if piece.ends_with('\n') {
                    // It may hang in the margin.
                    self.place(token, '↵', width_of(' '), padding);
                    (self.line, self.left) = (self.line + 1, 0.0);
                }
            }
        }
        self.tokens = request.text.tokens.len();
    }

    fn place(&mut self, token: usize, character: char, mut width: f32, padding: f32) {
        let (line, left) = (self.line, self.left);
        match self.runs.last_mut() {
            Some(run) if (run.token, run.line) == (token, line) => {
                run.text.push(character);
                run.width += width;
            }
            _ => {
                width += padding;
                self.runs.push(Run { token, line, left, width, text: character.into() });
            }
        }
        self.left += width;
    }
}

#[derive(Default)]
pub(super) struct TextPanel {
    lines: Lines,
    /// The request and the step that were last scrolled to.
    followed: Option<(u64, usize)>,
}

impl TextPanel {
    pub(super) fn show(&mut self, ui: &mut Ui, view: View<'_>, playback: &mut Playback) {
        let Some(request) = view.request else {
            return notice(ui, "This step has no request.");
        };
        ui.horizontal(|ui| {
            ui.with_layout(Layout::right_to_left(Align::Center), |ui| {
                if !is_narrow(ui) {
                    legend(ui, view.palette);
                }
                picker(ui, view, request, playback);
            });
        });
        ui.add_space(2.0);

        let wrap = ui.available_width() - 16.0;
        ui.ctx().fonts_mut(|fonts| {
            let cell = fonts.glyph_width(&code(), 'm');
            self.lines.extend(request, wrap, |character| match character {
                ..='\u{7f}' | '\u{3008}' | '\u{3009}' => cell,
                _ => fonts.glyph_width(&code(), character).max(cell),
            });
        });
        let up_to = |step: usize| {
            self.lines.runs.partition_point(|run| request.text.tokens[run.token].step <= step)
        };
        let runs = &self.lines.runs[..up_to(playback.horizon)];
        let lines_of = |runs: &[Run]| runs.last().map_or(0, |run| run.line + 1) as f32;
        let current_bottom = lines_of(&self.lines.runs[..up_to(view.step.number)]) * LINE_HEIGHT;
        let place = Some((request.id, view.step.number));
        let has_moved = std::mem::replace(&mut self.followed, place) != place;

        let scroll = ScrollArea::vertical().id_salt(request.id).auto_shrink(false).animated(false);
        scroll.show_viewport(ui, |ui, viewport| {
            let (_, area) = ui.allocate_space(vec2(wrap, lines_of(runs) * LINE_HEIGHT));
            if has_moved {
                let bottom = area.top() + current_bottom;
                let line = Rect::from_x_y_ranges(area.x_range(), bottom - LINE_HEIGHT..=bottom);
                ui.scroll_to_rect(line, None);
            }
            let above = |y: f32| runs.partition_point(|run| run.line as f32 * LINE_HEIGHT < y);
            let visible = above(viewport.top() - LINE_HEIGHT)..above(viewport.bottom());
            for (index, run) in visible.clone().zip(&runs[visible]) {
                let corner = area.min + vec2(run.left + 1.0, run.line as f32 * LINE_HEIGHT + 1.0);
                let rect = Rect::from_min_size(corner, vec2(run.width, LINE_HEIGHT - 2.0));
                show_run(ui, view, request, (index, run), rect, playback);
            }
        });
    }
}

/// The background of a token, if it has one.
pub(super) fn fill(mark: Mark, palette: &Palette) -> Option<Color32> {
    match mark {
        Mark::Accepted => Some(palette.tint(palette.blue, 0.28)),
        Mark::Correction => Some(palette.tint(palette.orange, 0.34)),
        Mark::Plain => Some(palette.tint(palette.weak, 0.2)),
        Mark::Given | Mark::Gap => None,
    }
}

fn name(mark: Mark) -> &'static str {
    match mark {
        Mark::Accepted => "accepted",
        Mark::Correction => "correction",
        Mark::Plain => "plain",
        Mark::Given => "given",
        Mark::Gap => "gap",
    }
}

fn explanation(mark: Mark) -> &'static str {
    match mark {
        Mark::Accepted => "A draft that the target agreed with.",
        Mark::Correction => "The target's choice, where it refused the draft.",
        Mark::Plain => "The target's choice, where there was no draft.",
        Mark::Given => "From the prompt, or from a step that is not in the trace.",
        Mark::Gap => "Tokens that the viewer does not have.",
    }
}

fn show_run(
    ui: &mut Ui,
    view: View<'_>,
    request: &Request,
    (index, run): (usize, &Run),
    rect: Rect,
    playback: &mut Playback,
) {
    let (palette, token) = (view.palette, request.text.tokens[run.token]);
    let fill = fill(token.mark, palette);
    let sense = if fill.is_some() { Sense::CLICK } else { Sense::hover() };
    let response = ui.interact(rect, ui.scope_id().with((request.id, index)), sense);
    // Text that comes after the step on show is faint.
    let strength = if token.step > view.step.number { 0.35 } else { 1.0 };
    let (painter, tile) = (ui.painter(), rect.with_max_x(rect.right() - 1.0));
    if let Some(fill) = fill {
        painter.rect_filled(tile, 3, palette.tint(fill, strength));
        if token.mark == Mark::Correction {
            let underline = tile.with_min_y(tile.bottom() - 2.0);
            painter.rect_filled(underline, 0, palette.tint(palette.orange, strength));
        }
        if token.step == view.step.number || response.hovered() {
            let is_selected = response.hovered() || token.column == playback.column;
            let colour = if is_selected { palette.text } else { palette.tint(palette.text, 0.35) };
            painter.rect_stroke(tile, 3, Stroke::new(1.0, colour), StrokeKind::Inside);
        }
    }
    let ink = palette.tint(if fill.is_some() { palette.text } else { palette.weak }, strength);
    let text = run.text.trim_end_matches('↵');
    let inset = if fill.is_some() { (PADDING - 1.0) / 2.0 } else { 0.0 };
    painter.text(rect.left_center() + vec2(inset, 0.0), Align2::LEFT_CENTER, text, code(), ink);
    if text.len() < run.text.len() {
        let faint = palette.tint(palette.weak, 0.6 * strength);
        painter.text(tile.right_center(), Align2::RIGHT_CENTER, "↵", code(), faint);
    }

    describe(&response, Role::Label, || format!("{} token {}", name(token.mark), run.text.trim()));
    let response = response.on_hover_ui(|ui| {
        ui.add(Label::new(explanation(token.mark)).extend());
        let part = view.recording.step(token.step).and_then(|step| step.part(request.id));
        if let Some(part) = part.filter(|_| fill.is_some())
            && let Some(choice) = part.event.choices.get(token.column)
        {
            let probability = percent(choice.probability.into());
            ui.weak(format!("Step {}. The target gave it {probability}.", token.step + 1));
        }
    });
    if fill.is_some() && response.on_hover_cursor(CursorIcon::PointingHand).clicked() {
        playback.seek(view.recording, token.step);
        playback.column = token.column;
    }
}

/// From right to left.
fn legend(ui: &mut Ui, palette: &Palette) {
    let entries = [
        (Mark::Plain, palette.tint(palette.weak, 0.5)),
        (Mark::Correction, palette.orange),
        (Mark::Accepted, palette.blue),
    ];
    for (mark, colour) in entries {
        swatch(ui, colour, name(mark)).on_hover_text(explanation(mark));
    }
}

fn picker(ui: &mut Ui, view: View<'_>, shown: &Request, playback: &mut Playback) {
    let name =
        |request: &Request| format!("{}  {}", request.name(), request.text.title().trim_end());
    let combo = ComboBox::from_id_salt("request").width(ui.available_width() - 6.0).truncate();
    let picker = combo.height(320.0).selected_text(name(shown)).show_ui(ui, |ui| {
        for request in view.recording.requests().rev().take(LISTED_REQUESTS) {
            if ui.selectable_label(request.id == shown.id, name(request)).clicked() {
                playback.pick(view.recording, request.id);
            }
        }
    });
    picker.response.accessible_name("Request");
}
