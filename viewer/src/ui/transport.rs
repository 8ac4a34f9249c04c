//! Pause, single steps, the scrubber and the pace.

use eframe::egui::{
    Align, Button, ComboBox, Key, Layout, Modifiers, Rect, Shape, Slider, Stroke, Ui, vec2,
};

use super::view::View;
use super::widgets::is_narrow;
use crate::playback::{Pace, Playback};
use crate::recording::Recording;

#[derive(Clone, Copy)]
enum Action {
    Back,
    PlayOrPause,
    Forward,
    Newest,
}

const ACTIONS: [(Action, Key); 4] = [
    (Action::Back, Key::ArrowLeft),
    (Action::PlayOrPause, Key::Space),
    (Action::Forward, Key::ArrowRight),
    (Action::Newest, Key::End),
];

/// A part of an icon, placed by its distance in points from the middle.
enum Stamp {
    Bar(f32),
    Triangle { base: f32, tip: f32 },
}

impl Action {
    fn apply(self, recording: &Recording, playback: &mut Playback) {
        match self {
            Self::Back => playback.step_back(recording),
            Self::PlayOrPause => playback.set_playing(!playback.is_playing()),
            Self::Forward => playback.seek(recording, playback.cursor + 1),
            Self::Newest => playback.catch_up(recording),
        }
    }

    fn look(self, is_playing: bool) -> (&'static str, &'static [Stamp]) {
        use Stamp::{Bar, Triangle};
        match self {
            Self::Back => ("Previous step", &[Triangle { base: 1.0, tip: -6.0 }, Bar(4.0)]),
            Self::PlayOrPause if is_playing => ("Pause", &[Bar(-3.0), Bar(3.0)]),
            Self::PlayOrPause => ("Play", &[Triangle { base: -4.0, tip: 6.0 }]),
            Self::Forward => ("Next step", &[Bar(-4.0), Triangle { base: -1.0, tip: 6.0 }]),
            Self::Newest => (
                "Newest step",
                &[Triangle { base: -7.0, tip: -1.0 }, Triangle { base: -1.0, tip: 5.0 }, Bar(6.0)],
            ),
        }
    }
}

pub(super) fn read_keys(ui: &Ui, recording: &Recording, playback: &mut Playback) {
    if ui.ctx().egui_wants_keyboard_input() {
        return;
    }
    for (action, key) in ACTIONS {
        for _ in 0..ui.input_mut(|input| input.count_and_consume_key(Modifiers::NONE, key)) {
            action.apply(recording, playback);
            // An arrow key would also move the focus to a widget, which would take the next one.
            ui.memory_mut(|memory| memory.move_focus(eframe::egui::FocusDirection::None));
        }
    }
}

pub(super) fn show(ui: &mut Ui, view: View<'_>, playback: &mut Playback) {
    let recording = view.recording;
    ui.horizontal_centered(|ui| {
        if is_narrow(ui) {
            ui.spacing_mut().item_spacing.x = 4.0;
        }
        for (action, key) in ACTIONS {
            let (name, icon) = action.look(playback.is_playing());
            let button = ui.add(Button::new("").min_size(vec2(34.0, 26.0))).accessible_name(name);
            let middle = button.rect.center();
            ui.painter().extend(icon.iter().map(|stamp| match *stamp {
                Stamp::Bar(x) => {
                    let bar = Rect::from_center_size(middle + vec2(x, 0.0), vec2(2.0, 12.0));
                    Shape::rect_filled(bar, 0, view.palette.text)
                }
                Stamp::Triangle { base, tip } => {
                    let up = 6.0f32.copysign(base - tip);
                    let corners = [vec2(base, up), vec2(tip, 0.0), vec2(base, -up)];
                    let corners = corners.map(|corner| middle + corner).to_vec();
                    Shape::convex_polygon(corners, view.palette.text, Stroke::NONE)
                }
            }));
            if button.on_hover_text(format!("{name} ({})", key.name())).clicked() {
                action.apply(recording, playback);
            }
        }
        ui.with_layout(Layout::right_to_left(Align::Center), |ui| {
            pace(ui, &mut playback.pace);
            scrubber(ui, recording, playback);
        });
    });
}

fn scrubber(ui: &mut Ui, recording: &Recording, playback: &mut Playback) {
    let numbers = recording.numbers();
    let place = format!("step {} of {}", playback.cursor + 1, numbers.end);
    if !is_narrow(ui) {
        let label = ui.add_sized([140.0, 22.0], eframe::egui::Label::new(place));
        if numbers.start > 0 {
            label.on_hover_text(format!("The first {} steps have made room.", numbers.start));
        }
    }
    ui.spacing_mut().slider_width = ui.available_width() - 8.0;
    let mut number = playback.cursor;
    let slider = Slider::new(&mut number, numbers.start..=numbers.end - 1);
    let slider = slider.show_value(false).trailing_fill(true).smart_aim(false);
    if ui.add(slider).accessible_name("Scrubber").changed() {
        playback.seek(recording, number);
    }
}

fn pace(ui: &mut Ui, pace: &mut Pace) {
    let name = |pace| match pace {
        Pace::RealTime => "real time".to_owned(),
        Pace::StepsPerSecond(1) => "1 step/s".to_owned(),
        Pace::StepsPerSecond(steps) => format!("{steps} steps/s"),
    };
    let combo = ComboBox::from_id_salt("pace").width(100.0).selected_text(name(*pace));
    let shown = combo.show_ui(ui, |ui| {
        for choice in [1, 3, 10, 30].map(Pace::StepsPerSecond).into_iter().chain([Pace::RealTime]) {
            ui.selectable_value(pace, choice, name(choice));
        }
    });
    let help = "How fast the steps are shown. The model itself is never slowed.";
    shown.response.accessible_name("Pace").on_hover_text(help);
}
