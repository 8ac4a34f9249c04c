//! One step of one request: the drafted block over the target's choices.

use eframe::egui::{
    Align, Align2, CursorIcon, FontId, Label, Layout, Rect, RichText, Role, ScrollArea, Sense,
    Stroke, StrokeKind, Ui, Vec2, pos2, vec2,
};
use eframe::epaint::text::{LayoutJob, TextWrapping};
use laguna_runtime::trace::{Choice, Decision, Draft, Ending, Reason, Stage};

use super::text::fill;
use super::theme::small;
use super::view::View;
use super::widgets::{caption, describe, is_narrow, notice};
use crate::playback::Playback;
use crate::recording::{Mark, Part, token_label};
use crate::summary::doing;
use crate::words::{counted, duration, percent};

const NAMES_WIDTH: f32 = 56.0;
const NUMBERS_HEIGHT: f32 = 15.0;
/// There is room for this many columns even in a narrow step, so that cells stay where they are.
const USUAL_COLUMNS: usize = 16;
/// A narrower window scrolls.
const NARROWEST_COLUMN: f32 = 56.0;

pub(super) fn show(ui: &mut Ui, view: View<'_>, playback: &mut Playback) {
    heading(ui, view);
    let Some(part) = view.part else {
        return notice(ui, &absence(view));
    };
    let columns = part.event.choices.len().max(part.event.drafts.len());
    if columns == 0 {
        return notice(ui, "The prompt is still being read.");
    }
    let least = NAMES_WIDTH + columns.max(USUAL_COLUMNS) as f32 * NARROWEST_COLUMN;
    let size = ui.available_size().max(vec2(least, 0.0));
    ScrollArea::horizontal().show(ui, |ui| cells(ui, view, part, size, playback));
}

/// What the request on show was doing in a step that had no rows of its own.
pub(super) fn absence(view: View<'_>) -> String {
    let (time, number) = (&view.step.time, view.step.number);
    let Some(request) = view.request else { return "This step has no request.".to_owned() };
    match request.story.during(time.start..time.end.next_down()).last() {
        Some(span) => format!("Request #{} spent this step {}.", request.id, doing(span.activity)),
        None if number > request.last_step && request.has_ended() => {
            format!("Request #{} had ended before this step.", request.id)
        }
        None if number <= request.first_step && request.has_arrival => {
            format!("Request #{} had not arrived yet.", request.id)
        }
        None => format!("What request #{} was doing in this step is unknown.", request.id),
    }
}

fn cells(ui: &mut Ui, view: View<'_>, part: &Part, size: Vec2, playback: &mut Playback) {
    let columns = part.event.choices.len().max(part.event.drafts.len());
    let (id, area) = ui.allocate_space(size);
    let pitch = (area.width() - NAMES_WIDTH) / columns.max(USUAL_COLUMNS) as f32;
    let halves = |rect: Rect| {
        let cells = rect.with_min_y(rect.top() + NUMBERS_HEIGHT);
        let (upper, lower) = cells.split_top_bottom_at_fraction(0.5);
        [upper.shrink(2.0), lower.shrink(2.0)]
    };
    for (row, name) in halves(area).into_iter().zip([source(part), "target"]) {
        let font = FontId::proportional(13.0);
        ui.painter().text(row.left_center(), Align2::LEFT_CENTER, name, font, view.palette.weak);
    }
    for column in 0..columns {
        let left = area.left() + NAMES_WIDTH + column as f32 * pitch;
        let rect = Rect::from_x_y_ranges(left..=left + pitch, area.y_range());
        let [upper, lower] = halves(rect);
        let mark = part.mark(column);
        let (place, colour) = match mark {
            Some(Mark::Correction) => (format!("{} refused", column + 1), view.palette.orange),
            _ if forbidden(part) == Some(column) => {
                (format!("{} cut", column + 1), view.palette.orange)
            }
            _ if first_looked_up(part) == Some(column) && column > 0 => {
                (format!("{} look-up", column + 1), view.palette.weak)
            }
            _ => ((column + 1).to_string(), view.palette.weak),
        };
        ui.painter().text(rect.center_top(), Align2::CENTER_TOP, place, small(), colour);
        if let Some(draft) = part.event.drafts.get(column) {
            let is_refused = mark == Some(Mark::Correction);
            let mark = mark.filter(|&mark| mark != Mark::Plain);
            cell(ui, view, upper, (draft.token, draft.probability), mark, is_refused);
        }
        if let Some(choice) = part.event.choices.get(column) {
            cell(ui, view, lower, (choice.token, choice.probability), mark, false);
            if column == playback.column {
                let stroke = Stroke::new(1.0, view.palette.text);
                ui.painter().rect_stroke(lower, 5, stroke, StrokeKind::Inside);
            }
        }
        let response = ui.interact(rect, id.with(column), Sense::CLICK);
        describe(&response, Role::Label, || story(view, part, column));
        let response = response.on_hover_ui(|ui| _ = ui.label(story(view, part, column)));
        if column < part.event.choices.len()
            && response.on_hover_cursor(CursorIcon::PointingHand).clicked()
        {
            playback.set_playing(false);
            playback.column = column;
        }
    }
}

/// Look-up drafts come after the drafter's, if it made any.
fn first_looked_up(part: &Part) -> Option<usize> {
    part.event.drafts.iter().position(|draft| draft.matched.is_some())
}

/// The draft that the request's format does not allow.
fn forbidden(part: &Part) -> Option<usize> {
    let is_cut = part.reason() == Some(Reason::Forbidden);
    Some(part.verified()).filter(|&column| is_cut && column < part.event.drafts.len())
}

fn source(part: &Part) -> &'static str {
    if first_looked_up(part) == Some(0) { "look-up" } else { "drafter" }
}

/// A token over its probability. Without a mark it is faint, as it is not in the text.
fn cell(
    ui: &Ui,
    view: View<'_>,
    rect: Rect,
    (id, p): (u32, f32),
    mark: Option<Mark>,
    is_refused: bool,
) {
    let (palette, painter) = (view.palette, ui.painter());
    let accent = match mark {
        Some(Mark::Accepted) => palette.blue,
        Some(Mark::Correction) => palette.orange,
        Some(_) => palette.weak,
        None => palette.tint(palette.weak, 0.45),
    };
    let background = mark.and_then(|mark| fill(mark, palette)).filter(|_| !is_refused);
    let outline = if is_refused { Stroke::new(1.0, accent) } else { Stroke::NONE };
    let background = background.unwrap_or(palette.tint(palette.well, 0.6));
    painter.rect(rect, 5, background, outline, StrokeKind::Inside);

    let ink = if mark.is_some() { palette.text } else { palette.tint(palette.weak, 0.85) };
    let label = token_label(id, &view.recording.header.vocabulary);
    let size = if label.chars().count() as f32 * 7.6 > rect.width() - 6.0 { 10.0 } else { 12.5 };
    let mut job = LayoutJob::simple_singleline(label, FontId::monospace(size), ink);
    job.wrap = TextWrapping::truncate_at_width(rect.width() - 4.0);
    let text = painter.layout_job(job);
    let place = Rect::from_center_size(pos2(rect.center().x, rect.top() + 13.0), text.size());
    painter.galley(place.min, text, ink);
    if is_refused {
        painter.hline(place.x_range(), place.center().y, Stroke::new(1.0, accent));
    }

    let y = rect.bottom() - 10.0;
    let track = Rect::from_x_y_ranges(rect.left() + 6.0..=rect.right() - 37.0, y - 2.0..=y + 2.0);
    let length = track.width() * p.clamp(0.0, 1.0);
    painter.rect_filled(track, 2, accent.gamma_multiply(0.25));
    painter.rect_filled(track.with_max_x(track.left() + length), 2, accent);
    painter.text(
        pos2(rect.right() - 4.0, y),
        Align2::RIGHT_CENTER,
        percent(p.into()),
        small(),
        ink,
    );
}

fn heading(ui: &mut Ui, view: View<'_>) {
    let step = view.step;
    ui.horizontal(|ui| {
        ui.label(RichText::new(format!("Step {}", step.number + 1)).size(15.0))
            .on_hover_text(format!("The engine's step {}", step.index));
        ui.with_layout(Layout::right_to_left(Align::Center), |ui| {
            let mut facts = vec![duration(step.seconds.total().into())];
            if step.parts.len() > 1 {
                facts.push(counted(step.parts.len(), "request"));
            }
            facts.extend(view.part.and_then(|part| part.event.decision.as_ref()).map(draft_count));
            facts.truncate(if is_narrow(ui) { 1 } else { 3 });
            caption(ui, facts.join("  ·  "));
            if let Some(part) = view.part {
                ui.with_layout(Layout::left_to_right(Align::Center), |ui| {
                    ui.add(Label::new(RichText::new(outcome(view, part)).weak()).truncate());
                });
            }
        });
    });
}

pub(super) fn draft_count(decision: &Decision) -> String {
    let reason = match decision.reason {
        Reason::Fixed => "fixed",
        Reason::Best => "expected to be fastest",
        Reason::Probe => "to see whether drafting pays again",
        Reason::Measure => "to measure what it costs",
        Reason::NoRoom => "all there was room for",
        Reason::Forbidden => "cut short by its format",
        Reason::End => "as the next draft would end it",
        Reason::Other => "for a reason that is newer than this viewer",
    };
    format!("draft count {}, {reason}", decision.drafts)
}

fn outcome(view: View<'_>, part: &Part) -> String {
    let event = &part.event;
    let (accepted, verified) = (event.accepted as usize, part.verified());
    let mut text = match (view.step.stage, verified) {
        (Stage::Prefill, _) => {
            format!("Read {} of the prompt.", counted(event.rows as usize, "token"))
        }
        (_, 0) if event.drafts.is_empty() => "No drafts.".to_owned(),
        (_, 0) => format!("{} made, and none verified.", counted(event.drafts.len(), "draft")),
        _ => format!("{accepted} of {} accepted.", counted(verified, "draft")),
    };
    let label = |id| token_label(id, &view.recording.header.vocabulary);
    if let Some(column) = forbidden(part) {
        let draft = label(event.drafts[column].token);
        text += &format!(
            " Its format forbids draft {}, “{draft}”, so the block was cut there.",
            column + 1
        );
    }
    if part.mark(accepted) == Some(Mark::Correction) {
        let (draft, choice) = (event.drafts[accepted], event.choices[accepted]);
        text += &format!(
            " It broke at draft {}: the target chose “{}” over “{}”. {}",
            accepted + 1,
            label(choice.token),
            label(draft.token),
            ranking(draft, choice),
        );
    }
    text + match event.finish {
        None => "",
        Some(Ending::Length) => " The request reached its limit.",
        Some(Ending::NotFinite) => " The request failed: a logit was not finite.",
        Some(Ending::Stop | Ending::Other) => " The request ended.",
    }
}

fn ranking(draft: Draft, choice: Choice) -> String {
    match (draft.matched, choice.rank) {
        (Some(matched), _) => format!("The {matched} tokens before it had come earlier too."),
        (_, Some(rank)) => format!("That was the drafter's number {rank}."),
        (_, None) => "That was not in the drafter's top 20.".to_owned(),
    }
}

/// All that is known about one column.
fn story(view: View<'_>, part: &Part, column: usize) -> String {
    let token = |id, probability: f32| {
        let label = token_label(id, &view.recording.header.vocabulary);
        format!("“{label}” (id {id}) at {:.1}%.", probability * 100.0)
    };
    let draft = part.event.drafts.get(column);
    let mut lines = vec![format!(
        "Position {}: {}",
        column + 1,
        match part.mark(column) {
            _ if forbidden(part) == Some(column) => "the request's format forbids this draft.",
            Some(Mark::Accepted) => "accepted.",
            Some(Mark::Correction) => "refused, and corrected.",
            Some(_) => "the target's own token.",
            None if column < part.event.choices.len() => "computed, and thrown away.",
            None if forbidden(part).is_some() =>
                "drafted, and cut with the forbidden one before it.",
            None => "drafted, and not worth verifying.",
        }
    )];
    lines.extend(draft.map(|draft| {
        let source = if draft.matched.is_some() { "Look-up" } else { "The drafter" };
        format!("{source} proposed {}", token(draft.token, draft.probability))
    }));
    if let Some(choice) = part.event.choices.get(column) {
        lines.push(format!("The target chose {}", token(choice.token, choice.probability)));
        let verified = draft.filter(|_| column < part.verified());
        lines.extend(verified.map(|&draft| ranking(draft, *choice)));
    }
    lines.join("\n")
}
