//! Where the user writes a prompt, and chooses how it is sampled and drafted.

use eframe::egui::{
    Align, Button, ComboBox, DragValue, Key, KeyboardShortcut, Label, Layout, Modifiers, RichText,
    ScrollArea, TextEdit, Ui, vec2,
};

use super::theme::Palette;
use super::widgets::{caption, card_frame};
use crate::feed::{State, Status};
use crate::playback::Playback;
use crate::prompt::{DraftCount, Prompt};
use crate::prompter::Prompter;

pub(super) struct PromptBox {
    prompter: Prompter,
    prompt: Prompt,
    outgoing: Option<Prompt>,
}

impl PromptBox {
    pub(super) fn new(prompter: Prompter) -> Self {
        Self { prompter, prompt: Prompt::default(), outgoing: None }
    }

    /// Sends what the user has submitted.
    pub(super) fn flush(&mut self) {
        if let Some(prompt) = self.outgoing.take() {
            self.prompter.send(prompt);
        }
    }

    pub(super) fn show(&mut self, ui: &mut Ui, state: &State, playback: &mut Playback) {
        card_frame(ui).show(ui, |ui| {
            if self.message(ui, state) {
                self.outgoing = Some(self.prompt.clone());
                if let Some(recording) = &state.recording {
                    playback.catch_up(recording);
                }
            }
            self.controls(ui, state.recording.as_ref().and_then(|it| it.max_drafts()));
            if let Some(error) = &state.prompt_error {
                let text = RichText::new(error).small().color(Palette::of(ui).orange);
                ui.add(Label::new(text).truncate());
            }
        });
    }

    /// Whether it was submitted.
    fn message(&mut self, ui: &mut Ui, state: &State) -> bool {
        let layout = Layout::right_to_left(Align::Min);
        let row = ui.allocate_ui_with_layout(vec2(ui.available_width(), 24.0), layout, |ui| {
            let is_busy = state.unanswered > 0;
            let can_send =
                !is_busy && state.status == Status::Live && !self.prompt.text.trim().is_empty();
            let button =
                Button::new(if is_busy { "Stop" } else { "Send" }).min_size(vec2(56.0, 24.0));
            let is_clicked = ui.add_enabled(is_busy || can_send, button).clicked();
            if is_clicked && is_busy {
                self.prompter.stop();
            }
            let field = TextEdit::multiline(&mut self.prompt.text)
                .desired_rows(1)
                .desired_width(f32::INFINITY)
                .margin(vec2(6.0, 4.0))
                .return_key(KeyboardShortcut::new(Modifiers::SHIFT, Key::Enter))
                .hint_text("Write a prompt, and press Enter");
            let scroll = ScrollArea::vertical().max_height(72.0).min_scrolled_height(24.0);
            let field = scroll.show(ui, |ui| ui.add(field).accessible_name("Prompt")).inner;
            let is_entered = field.has_focus()
                && ui.input(|input| input.key_pressed(Key::Enter) && !input.modifiers.shift);
            can_send && (is_clicked || is_entered)
        });
        row.inner
    }

    fn controls(&mut self, ui: &mut Ui, max_drafts: Option<u32>) {
        let prompt = &mut self.prompt;
        ui.spacing_mut().item_spacing.x = 5.0;
        ui.horizontal_wrapped(|ui| {
            let mut number = |name: &str, value: DragValue<'_>| {
                // A name stays on one line with its value.
                if ui.available_size_before_wrap().x < 115.0 {
                    ui.end_row();
                }
                let label = caption(ui, name);
                ui.add(value).labelled_by(label.id);
                ui.add_space(2.0);
            };
            let fraction = |value| DragValue::new(value).speed(0.01).max_decimals(2);
            number("temperature", fraction(&mut prompt.temperature).range(0.0..=2.0));
            number("top-k", DragValue::new(&mut prompt.top_k).range(0..=1000));
            number("top-p", fraction(&mut prompt.top_p).range(0.01..=1.0));
            number("max tokens", DragValue::new(&mut prompt.max_tokens).range(1..=1 << 20));
        });
        ui.horizontal_wrapped(|ui| {
            if let Some(max_drafts) = max_drafts {
                draft_count(ui, &mut prompt.draft_count, max_drafts);
                ui.add_space(6.0);
            }
            ui.checkbox(&mut prompt.thinks, "Think first");
            ui.add_space(6.0);
            ui.checkbox(&mut prompt.offers_tools, "Offer tools")
                .on_hover_text("Lets the model call read_file and run_command. Nothing is run.");
        });
    }
}

fn draft_count(ui: &mut Ui, chosen: &mut DraftCount, max_drafts: u32) {
    let name = |count| match count {
        DraftCount::Full => format!("full ({max_drafts} drafts)"),
        DraftCount::Default => "server's default".to_owned(),
        DraftCount::Fixed(0) => "no drafts".to_owned(),
        DraftCount::Fixed(drafts) => crate::words::counted(drafts as usize, "draft"),
    };
    let label = caption(ui, "draft count");
    let combo = ComboBox::from_id_salt("draft count").width(130.0).selected_text(name(*chosen));
    let shown = combo.show_ui(ui, |ui| {
        let fixed = (0..max_drafts.min(64)).map(DraftCount::Fixed);
        for choice in [DraftCount::Full, DraftCount::Default].into_iter().chain(fixed) {
            ui.selectable_value(chosen, choice, name(choice));
        }
    });
    shown.response.labelled_by(label.id).on_hover_text(
        "How many drafts each step verifies. The server's default is adaptive, unless it was \
         started with a fixed count. The count never changes a token.",
    );
}
