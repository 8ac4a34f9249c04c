//! The desktop's window.

use std::fs::File;
use std::io::{self, ErrorKind, Write};
use std::path::PathBuf;

use eframe::egui::{Ui, ViewportBuilder, ViewportCommand};

use crate::feed::{Feed, Status};
use crate::ui::{self, App};

struct Window {
    app: App,
    feed: Feed,
}

/// Blocks while the window is open. The error says why there is none.
pub(super) fn open(app: App, feed: Feed) -> Result<(), String> {
    let is_set = |name| std::env::var_os(name).is_some_and(|value| !value.is_empty());
    if cfg!(all(unix, not(target_os = "macos"))) && !is_set("DISPLAY") && !is_set("WAYLAND_DISPLAY")
    {
        return Err("neither DISPLAY nor WAYLAND_DISPLAY is set".to_owned());
    }
    let viewport = ViewportBuilder::default()
        .with_inner_size([1280.0, 720.0])
        .with_min_inner_size([360.0, 640.0]);
    let options = eframe::NativeOptions { viewport, ..Default::default() };
    let create = |context: &eframe::CreationContext<'_>| {
        ui::set_up(&context.egui_ctx);
        Ok(Box::new(Window { app, feed }) as Box<dyn eframe::App>)
    };
    eframe::run_native("laguna-rt", options, Box::new(create)).map_err(|error| error.to_string())
}

impl eframe::App for Window {
    fn ui(&mut self, ui: &mut Ui, _: &mut eframe::Frame) {
        if matches!(self.feed.lock().status, Status::Stopped(_)) {
            ui.ctx().send_viewport_cmd(ViewportCommand::Close);
        }
        self.app.show(ui);
        if let Some(export) = self.app.take_export() {
            self.app.panels.timeline.export_note = Some(match save(&export) {
                Ok(path) => format!("Saved as {}", path.display()),
                Err(error) => format!("It cannot be saved in the working folder: {error}"),
            });
        }
    }
}

/// Under the first free name in the working folder.
fn save(export: &[u8]) -> io::Result<PathBuf> {
    let mut number = 1;
    loop {
        let path = std::path::absolute(format!("laguna-trace-{number}.json"))?;
        match File::create_new(&path) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => number += 1,
            file => return file?.write_all(export).map(|()| path),
        }
    }
}
