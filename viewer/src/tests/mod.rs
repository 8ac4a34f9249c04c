//! The whole viewer, driven as a user would drive it. A glyph that no bundled font has fails a test.

mod benchmark;
mod local;
mod panels;
mod sources;
mod stories;

use std::time::{Duration, Instant};

use egui_kittest::Harness;
use egui_kittest::kittest::{NodeT, Queryable};
use laguna_runtime::trace::Event;

use crate::Viewer;
use crate::feed::Feed;
use crate::synthetic::Synthetic;
use crate::ui::{self, App};

/// A header, and so many steps.
fn events(synthetic: Synthetic, steps: usize) -> impl Iterator<Item = Event> {
    let header = Event::Header(Box::new(synthetic.header()));
    [header].into_iter().chain(synthetic.take(steps).map(Event::Step))
}

fn small_run(steps: usize) -> impl Iterator<Item = Event> {
    events(Synthetic::new(3, 16, 2), steps)
}

fn viewer_of(events: impl IntoIterator<Item = Event>) -> Viewer {
    let feed = Feed::default();
    events.into_iter().for_each(|event| feed.push(event));
    Viewer::of(feed)
}

struct Window(Harness<'static, App>);

impl Window {
    /// Each of its frames takes a hundredth of a second.
    fn open(viewer: &Viewer) -> Self {
        Self::of_size(viewer, [1280.0, 720.0])
    }

    fn of_size(viewer: &Viewer, size: [f32; 2]) -> Self {
        let builder = Harness::builder().with_size(size).with_step_dt(0.01);
        let builder = builder.with_context_setup(ui::set_up);
        let show = |ui: &mut eframe::egui::Ui, app: &mut App| {
            // The harness adds a margin, which the real window does not have.
            let whole = eframe::egui::UiBuilder::new().max_rect(ui.ctx().content_rect());
            app.show(&mut ui.new_child(whole));
        };
        Self(builder.build_ui_state(show, viewer.app()))
    }

    fn settle(&mut self) {
        self.0.run_steps(3);
    }

    #[track_caller]
    fn click(&mut self, label: &str) {
        self.0.get_by_label(label).click();
        self.settle();
    }

    fn has(&self, text: &str) -> bool {
        self.0.query_all_by_label_contains(text).next().is_some()
    }

    #[track_caller]
    fn expect(&self, text: &str) {
        let said = |node: egui_kittest::Node<'_>| node.value().or(node.accesskit_node().label());
        let all = || self.0.query_all_by_label_contains("").filter_map(said).collect::<Vec<_>>();
        assert!(self.has(text), "nothing says {text:?} in {:?}", all());
    }

    /// Draws frames until another thread has made the text appear.
    #[track_caller]
    fn wait_for(&mut self, text: &str) {
        let started = Instant::now();
        while !self.has(text) && started.elapsed() < Duration::from_secs(60) {
            std::thread::sleep(Duration::from_millis(10));
            self.0.step();
        }
        self.settle();
        self.expect(text);
    }

    fn cursor(&self) -> usize {
        self.0.state().playback.cursor
    }

    fn scrub_to(&mut self, number: usize) {
        self.0.get_by_label("Scrubber").set_value_accesskit(number as f64);
        self.settle();
    }

    fn visit_every_tab(&mut self) {
        for tab in ["Timeline", "Acceptance", "Experts", "Time", "Plan", "Overview"] {
            self.click(tab);
        }
    }
}
