//! `cargo test --release -p laguna-viewer benchmark -- --ignored --nocapture`

use std::time::{Duration, Instant};

use eframe::egui::{self, RawInput, Rect};
use laguna_runtime::trace::Event;

use super::viewer_of;
use crate::synthetic::{Synthetic, crowd};
use crate::ui::{self, TABS};

const REQUESTS: u64 = 200;
const STEPS: usize = 30_000;
const FRAMES: usize = 200;
const GOAL: Duration = Duration::from_millis(16);

#[test]
#[ignore = "a benchmark"]
fn a_long_day_of_laguna_s() {
    let (synthetic, started) = (Synthetic::new(48, 256, 10), Instant::now());
    let header = Event::Header(Box::new(synthetic.header()));
    let steps = crowd(synthetic, REQUESTS, STEPS as u64).map(Event::Step);
    let viewer = viewer_of([header].into_iter().chain(steps));
    println!("made and took in {STEPS} steps in {:.1?}; {}", started.elapsed(), peak_memory());
    let routed = {
        let state = viewer.feed.lock();
        let recording = state.recording.as_ref().unwrap();
        assert_eq!(
            (recording.numbers(), recording.requests().count()),
            (0..STEPS, REQUESTS as usize)
        );
        let is_routed = |&number: &usize| recording.step(number).unwrap().parts[0].routing.rows > 0;
        (0..STEPS).find(is_routed).unwrap()
    };
    println!("the last {} have their routing", STEPS - routed);

    let context = egui::Context::default();
    ui::set_up(&context);
    let (mut app, mut rng) = (viewer.app(), fastrand::Rng::with_seed(0));
    let screen_rect = Some(Rect::from_min_size(egui::Pos2::ZERO, egui::vec2(1280.0, 720.0)));
    let mut slowest = Duration::ZERO;
    for (shows_all, (tab, name)) in
        [false, true].into_iter().flat_map(|all| TABS.map(|tab| (all, tab)))
    {
        (app.panels.tab, app.panels.shows_all) = (tab, shows_all);
        let frame = |_| {
            // Dragging the scrubber is the worst case: each frame is at an unrelated step.
            app.playback
                .seek(viewer.feed.lock().recording.as_ref().unwrap(), rng.usize(routed..STEPS));
            let started = Instant::now();
            let input = RawInput { screen_rect, ..RawInput::default() };
            let mut output = context.run_ui(input, |ui| app.show(ui));
            context.tessellate(std::mem::take(&mut output.shapes), 1.0);
            output.drop_without_applying_deltas();
            started.elapsed()
        };
        let mut times: Vec<_> = (0..FRAMES).map(frame).collect();
        times.sort();
        let (median, slow) = (times[FRAMES / 2], times[FRAMES * 99 / 100]);
        let whose = if shows_all { "all" } else { "one" };
        println!(
            "{name}, {whose}: a frame takes {median:.2?}, and {slow:.2?} at the 99th percentile"
        );
        slowest = slowest.max(slow);
    }
    assert!(slowest < GOAL, "{slowest:.2?}");
}

fn peak_memory() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    format!("peak memory: {}", peak.map_or("unknown", str::trim))
}
