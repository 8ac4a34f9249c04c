//! `cargo test --release -p laguna-viewer benchmark -- --ignored --nocapture`

use std::io::{BufWriter, Write};
use std::time::{Duration, Instant};

use eframe::egui::{self, RawInput, Rect};

use super::events;
use crate::Viewer;
use crate::feed::Status;
use crate::synthetic::Synthetic;
use crate::ui::{self, TABS};

const FRAMES: usize = 200;

#[test]
#[ignore = "a benchmark"]
fn laguna_s_over_ten_thousand_steps() {
    let steps = 10_000;
    let file = tempfile::NamedTempFile::new().unwrap();
    let mut writer = BufWriter::new(file.as_file());
    for event in events(Synthetic::new(48, 256, 10), steps) {
        writer.write_all(&event.to_line()).unwrap();
    }
    drop(writer);
    let started = Instant::now();
    let viewer = Viewer::replay(file.path()).unwrap();
    while viewer.feed.lock().status == Status::Reading {
        std::thread::sleep(Duration::from_millis(10));
    }
    let size = laguna_compiler::human_bytes(file.as_file().metadata().unwrap().len());
    println!("read {size} in {:.1?}; {}", started.elapsed(), peak_memory());
    assert_eq!(viewer.feed.lock().recording.as_ref().unwrap().numbers(), 0..steps);

    let context = egui::Context::default();
    ui::set_up(&context);
    let (mut app, mut rng) = (viewer.app(), fastrand::Rng::with_seed(0));
    let screen_rect = Some(Rect::from_min_size(egui::Pos2::ZERO, egui::vec2(1280.0, 720.0)));
    for (tab, name) in TABS {
        app.panels.tab = tab;
        let frame = |_| {
            // Dragging the scrubber is the worst case: each frame is at an unrelated step.
            app.playback.seek(viewer.feed.lock().recording.as_ref().unwrap(), rng.usize(..steps));
            let started = Instant::now();
            let input = RawInput { screen_rect, ..RawInput::default() };
            let mut output = context.run_ui(input, |ui| app.show(ui));
            context.tessellate(std::mem::take(&mut output.shapes), 1.0);
            output.drop_without_applying_deltas();
            started.elapsed()
        };
        let mut times: Vec<_> = (0..FRAMES).map(frame).collect();
        times.sort();
        let (median, slow) = (times[FRAMES / 2], times[FRAMES * 95 / 100]);
        println!("{name}: a frame takes {median:.2?}, and {slow:.2?} at the 95th percentile");
    }

    for event in events(Synthetic::new(48, 256, 10), 2 * steps) {
        viewer.feed.push(event);
    }
    let kept = viewer.feed.lock().recording.as_ref().unwrap().numbers();
    println!("after {} steps, {} are kept; {}", kept.end, kept.len(), peak_memory());
}

fn peak_memory() -> String {
    let status = std::fs::read_to_string("/proc/self/status").unwrap_or_default();
    let peak = status.lines().find_map(|line| line.strip_prefix("VmHWM:"));
    format!("peak memory: {}", peak.map_or("unknown", str::trim))
}
