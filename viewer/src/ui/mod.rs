//! The window. Each panel is a function of a [`View`], and moves the [`Playback`] when clicked.

mod acceptance;
mod block;
mod charts;
mod experts;
mod glyphs;
mod plan;
mod prompt_box;
mod text;
mod theme;
mod timing;
mod top_bar;
mod transport;
mod view;
mod widgets;

use eframe::egui::{self, CentralPanel, Frame, Margin, Panel, Ui, ViewportCommand};
use theme::Palette;
use view::View;

use crate::feed::{Feed, State, Status};
use crate::playback::{Pace, Playback};
use crate::prompter::Prompter;
use crate::recording::Totals;
use prompt_box::PromptBox;

/// Blocks while the window is open. The error says why there is none.
pub(crate) fn open_window(app: App) -> Result<(), String> {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    if cfg!(all(unix, not(target_os = "macos"))) && !is_set("DISPLAY") && !is_set("WAYLAND_DISPLAY")
    {
        return Err("neither DISPLAY nor WAYLAND_DISPLAY is set".to_owned());
    }
    let viewport = egui::ViewportBuilder::default()
        .with_inner_size([1280.0, 720.0])
        .with_min_inner_size([1000.0, 640.0]);
    let options = eframe::NativeOptions { viewport, ..Default::default() };
    let create = |context: &eframe::CreationContext<'_>| {
        set_up(&context.egui_ctx);
        Ok(Box::new(app) as Box<dyn eframe::App>)
    };
    eframe::run_native("laguna-rt", options, Box::new(create)).map_err(|error| error.to_string())
}

pub(crate) fn set_up(context: &egui::Context) {
    theme::install(context);
    glyphs::install(context);
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Tab {
    Overview,
    Acceptance,
    Experts,
    Time,
    Plan,
}

pub(crate) const TABS: [(Tab, &str); 5] = [
    (Tab::Overview, "Overview"),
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
    pub(crate) panels: Panels,
    prompt_box: Option<PromptBox>,
}

/// What the panels remember.
pub(crate) struct Panels {
    pub(crate) tab: Tab,
    text: text::TextPanel,
    heat_map: experts::HeatMap,
    plan: plan::PlanPanel,
}

impl eframe::App for App {
    fn ui(&mut self, ui: &mut Ui, _: &mut eframe::Frame) {
        self.show(ui);
    }
}

impl App {
    pub(crate) fn new(feed: Feed, prompter: Option<Prompter>, pace: Pace) -> Self {
        let (text, heat_map, plan) = Default::default();
        Self {
            feed,
            run: 0,
            playback: Playback::new(pace),
            totals: Totals::default(),
            panels: Panels { tab: Tab::Overview, text, heat_map, plan },
            prompt_box: prompter.map(PromptBox::new),
        }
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
        let Self { run, playback, totals, panels, prompt_box, .. } = self;
        if matches!(state.status, Status::Stopped(_)) {
            ui.ctx().send_viewport_cmd(ViewportCommand::Close);
        }
        if std::mem::replace(run, state.run) != state.run {
            (*playback, *totals) = (Playback::new(playback.pace), Totals::default());
            (panels.text, panels.plan) = Default::default();
        }
        let palette = Palette::of(ui);
        let view = state.recording.as_ref().and_then(|recording| {
            transport::read_keys(ui, recording, playback);
            if let Some(seconds) = playback.advance(recording, ui.input(|input| input.time)) {
                ui.ctx().request_repaint_after_secs(seconds.min(1.0) as f32);
            }
            let step = recording.step(playback.cursor)?;
            recording.bring(totals, step.number);
            let part = playback.request.and_then(|id| step.part(id));
            Some(View { recording, step, part, totals, palette })
        });

        let bare = |panel: Panel, [left, right, top, bottom]: [i8; 4]| {
            let margin = Margin { left, right, top, bottom };
            let frame = Frame::new().fill(palette.background).inner_margin(margin);
            panel.frame(frame).show_separator_line(false)
        };
        bare(Panel::top("top"), [16, 12, 6, 6]).exact_size(54.0).show(ui, |ui| {
            top_bar::show(ui, state, view);
        });
        if let Some(view) = view {
            bare(Panel::bottom("transport"), [12, 16, 6, 6]).exact_size(40.0).show(ui, |ui| {
                transport::show(ui, view, playback);
            });
            bare(Panel::bottom("block"), [10, 10, 8, 0]).exact_size(164.0).show(ui, |ui| {
                widgets::card(ui, |ui| block::show(ui, view, playback));
            });
        }
        let below = if view.is_some() { 0 } else { 10 };
        let left =
            Panel::left("text").resizable(true).default_size(510.0).size_range(440.0..=900.0);
        bare(left, [10, 4, 0, below]).show(ui, |ui| {
            if let Some(prompt_box) = prompt_box {
                bare(Panel::bottom("prompt"), [0, 0, 8, 0]).show(ui, |ui| {
                    prompt_box.show(ui, state, playback);
                });
            }
            widgets::card(ui, |ui| match view {
                Some(view) => panels.text.show(ui, view, playback),
                None => widgets::notice(ui, "The text will appear here."),
            });
        });
        let margin = Margin { left: 4, right: 10, top: 0, bottom: below };
        let frame = Frame::new().fill(palette.background).inner_margin(margin);
        CentralPanel::default().frame(frame).show(ui, |ui| {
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
        ui.horizontal(|ui| {
            for (tab, name) in TABS {
                ui.selectable_value(&mut self.tab, tab, name);
            }
        });
        ui.add_space(4.0);
        match self.tab {
            Tab::Overview => {
                let [upper, lower] = &mut widgets::split(ui, 0.62);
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
        Status::Live => "Waiting for a request. Write a prompt on the left.".to_owned(),
        Status::Disconnected(reason) => format!("No trace yet, and retrying: {reason}"),
        Status::Reading | Status::Read(_) | Status::Stopped(_) => "There are no steps.".to_owned(),
    }
}
