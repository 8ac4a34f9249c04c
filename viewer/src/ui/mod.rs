//! The window. Each panel is a function of a [`View`], and moves the [`Playback`] when clicked.

mod acceptance;
mod block;
mod charts;
mod experts;
mod glyphs;
mod lanes;
mod plan;
mod prompt_box;
mod summary;
mod text;
mod theme;
mod timeline;
mod timing;
mod top_bar;
mod transport;
mod view;
mod widgets;

use eframe::egui::{self, CentralPanel, Frame, Margin, Panel, Ui};
use theme::Palette;
use view::View;

use crate::feed::{Feed, State, Status};
use crate::playback::{Pace, Playback};
use crate::prompter::Prompter;
use crate::recording::Totals;
use prompt_box::PromptBox;

pub(crate) fn set_up(context: &egui::Context) {
    theme::install(context);
    glyphs::install(context);
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Tab {
    /// Only in a narrow window, which has no room for the text beside the others.
    Text,
    Overview,
    Timeline,
    Acceptance,
    Experts,
    Time,
    Plan,
}

pub(crate) const TABS: [(Tab, &str); 6] = [
    (Tab::Overview, "Overview"),
    (Tab::Timeline, "Timeline"),
    (Tab::Acceptance, "Acceptance"),
    (Tab::Experts, "Experts"),
    (Tab::Time, "Time"),
    (Tab::Plan, "Plan"),
];

pub(crate) struct App {
    feed: Feed,
    /// The feed's run that the rest belongs to.
    run: u64,
    pub(crate) playback: Playback,
    totals: Totals,
    /// Those of one request, with its id.
    own_totals: (u64, Totals),
    pub(crate) panels: Panels,
    prompt_box: Option<PromptBox>,
}

/// What the panels remember.
pub(crate) struct Panels {
    pub(crate) tab: Tab,
    /// Whether the figures are about all requests, and not the one on show.
    pub(crate) shows_all: bool,
    pub(crate) timeline: timeline::Timeline,
    text: text::TextPanel,
    heat_map: experts::HeatMap,
    plan: plan::PlanPanel,
}

impl App {
    pub(crate) fn new(feed: Feed, prompter: Option<Prompter>, pace: Pace) -> Self {
        let (timeline, text, heat_map, plan) = Default::default();
        Self {
            feed,
            run: 0,
            playback: Playback::new(pace),
            totals: Totals::default(),
            own_totals: Default::default(),
            panels: Panels { tab: Tab::Text, shows_all: false, timeline, text, heat_map, plan },
            prompt_box: prompter.map(PromptBox::new),
        }
    }

    /// The recording in Chrome's format, if the user has just asked for it.
    pub(crate) fn take_export(&mut self) -> Option<Vec<u8>> {
        let (state, mut bytes) = (self.feed.lock(), Vec::new());
        let is_asked = std::mem::take(&mut self.panels.timeline.asks_for_export);
        crate::export::write(state.recording.as_ref().filter(|_| is_asked)?, &mut bytes).ok()?;
        Some(bytes)
    }

    pub(crate) fn show(&mut self, ui: &mut Ui) {
        let feed = self.feed.clone();
        feed.wake(ui.ctx());
        self.show_state(ui, &feed.lock());
        // Sending needs the lock that drawing held.
        if let Some(prompt_box) = &mut self.prompt_box {
            prompt_box.flush();
        }
    }

    fn show_state(&mut self, ui: &mut Ui, state: &State) {
        let Self { run, playback, totals, own_totals, panels, prompt_box, .. } = self;
        if std::mem::replace(run, state.run) != state.run {
            (*playback, *totals) = (Playback::new(playback.pace), Totals::default());
            (*own_totals, panels.timeline, panels.text, panels.plan) = Default::default();
        }
        let palette = Palette::of(ui);
        let view = state.recording.as_ref().and_then(|recording| {
            transport::read_keys(ui, recording, playback);
            if let Some(seconds) = playback.advance(recording, ui.input(|input| input.time)) {
                ui.ctx().request_repaint_after_secs(seconds.min(1.0) as f32);
            }
            let step = recording.step(playback.cursor)?;
            recording.bring(totals, step.number);
            let request = playback.request.and_then(|id| recording.request(id));
            let part = request.and_then(|request| step.part(request.id));
            let (subject, all) = (request.filter(|_| !panels.shows_all), &*totals);
            let totals = subject.map_or(all, |request| {
                if own_totals.0 != request.id {
                    *own_totals = (request.id, Totals::default());
                }
                recording.bring_own(&mut own_totals.1, request, step.number);
                &own_totals.1
            });
            Some(View { recording, step, request, part, subject, totals, all, palette })
        });

        let bare = |panel: Panel, [left, right, top, bottom]: [i8; 4]| {
            let margin = Margin { left, right, top, bottom };
            let frame = Frame::new().fill(palette.background).inner_margin(margin);
            panel.frame(frame).show_separator_line(false)
        };
        let is_narrow = widgets::is_narrow(ui);
        let height = if is_narrow && view.is_some() { 118.0 } else { 54.0 };
        bare(Panel::top("top"), [16, 12, 6, 6]).exact_size(height).show(ui, |ui| {
            top_bar::show(ui, state, view, &mut panels.shows_all);
        });
        let has_text = !is_narrow || view.is_none() || panels.tab == Tab::Text;
        if let Some(view) = view {
            bare(Panel::bottom("transport"), [12, 16, 6, 6]).exact_size(40.0).show(ui, |ui| {
                transport::show(ui, view, playback);
            });
            if has_text {
                bare(Panel::bottom("block"), [10, 10, 8, 0]).exact_size(164.0).show(ui, |ui| {
                    widgets::card(ui, |ui| block::show(ui, view, playback));
                });
            }
        }
        let mut show_prompt_box = |ui: &mut Ui, playback: &mut Playback| {
            if let Some(prompt_box) = prompt_box {
                bare(Panel::bottom("prompt"), [0, 0, 8, 0]).show(ui, |ui| {
                    prompt_box.show(ui, state, playback);
                });
            }
        };
        let below = if view.is_some() { 0 } else { 10 };
        if !is_narrow {
            let left =
                Panel::left("text").resizable(true).default_size(510.0).size_range(440.0..=900.0);
            bare(left, [10, 4, 0, below]).show(ui, |ui| {
                show_prompt_box(ui, playback);
                widgets::card(ui, |ui| match view {
                    Some(view) => panels.text.show(ui, view, playback),
                    None => widgets::notice(ui, "The text will appear here."),
                });
            });
        }
        let margin =
            Margin { left: if is_narrow { 10 } else { 4 }, right: 10, top: 0, bottom: below };
        let frame = Frame::new().fill(palette.background).inner_margin(margin);
        CentralPanel::default().frame(frame).show(ui, |ui| {
            if is_narrow && has_text {
                show_prompt_box(ui, playback);
            }
            widgets::card(ui, |ui| match view {
                Some(view) => panels.show_tabs(ui, view, playback),
                None => widgets::notice(ui, &why_empty(&state.status)),
            });
        });
        if view.is_some_and(|view| view.step.number != playback.cursor) {
            ui.ctx().request_repaint();
        }
    }
}

impl Panels {
    fn show_tabs(&mut self, ui: &mut Ui, view: View<'_>, playback: &mut Playback) {
        let is_narrow = widgets::is_narrow(ui);
        let shown = if self.tab == Tab::Text && !is_narrow { Tab::Overview } else { self.tab };
        ui.horizontal_wrapped(|ui| {
            if is_narrow {
                ui.spacing_mut().item_spacing.x = 0.0;
                ui.spacing_mut().button_padding.x = 3.5;
                ui.style_mut().override_text_style = Some(egui::TextStyle::Small);
            }
            for (tab, name) in is_narrow.then_some((Tab::Text, "Text")).into_iter().chain(TABS) {
                if ui.selectable_label(tab == shown, name).clicked() {
                    self.tab = tab;
                }
            }
        });
        ui.add_space(4.0);
        match shown {
            Tab::Text => self.text.show(ui, view, playback),
            Tab::Timeline => {
                let [upper, lower] = &mut widgets::split(ui, 0.52);
                self.timeline.show(upper, view, playback);
                summary::show(lower, view);
            }
            Tab::Overview => {
                let [upper, lower] = &mut widgets::split(ui, if is_narrow { 0.52 } else { 0.62 });
                self.heat_map.show(upper, view, playback.column);
                let [left, right] = &mut widgets::side_by_side(lower);
                acceptance::by_position(left, view);
                experts::by_rows(right, view);
            }
            Tab::Acceptance => acceptance::show(ui, view, playback),
            Tab::Experts => {
                let [upper, lower] = &mut widgets::split(ui, 0.72);
                self.heat_map.show(upper, view, playback.column);
                experts::over_time(lower, view, playback);
            }
            Tab::Time => timing::show(ui, view),
            Tab::Plan => self.plan.show(ui, view),
        }
    }
}

fn why_empty(status: &Status) -> String {
    match status {
        Status::Connecting => "Connecting…".to_owned(),
        Status::Loading => "The model is loading…".to_owned(),
        Status::Live => {
            "Waiting for a request. Write a prompt, or send one to the server.".to_owned()
        }
        Status::Disconnected(reason) => format!("No trace yet, and retrying: {reason}"),
        Status::Stopped(error) => error.clone(),
        Status::Reading | Status::Read(_) => "There are no steps.".to_owned(),
    }
}
