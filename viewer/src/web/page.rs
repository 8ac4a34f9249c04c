//! The viewer in a canvas. The scripts fetch, read and run its sources, and pass their traces on.

use std::cell::RefCell;
use std::rc::Rc;

use eframe::egui::Ui;
use eframe::{WebOptions, WebRunner};
use laguna_runtime::trace::Parser;
use wasm_bindgen::prelude::*;
use web_sys::HtmlCanvasElement;

use crate::demo_prompts;
use crate::feed::{Feed, Status};
use crate::playback::Pace;
use crate::prompt::Prompt;
use crate::prompter::{Asked, Inbox, Prompter};
use crate::ui::{self, App};

#[wasm_bindgen]
extern "C" {
    /// What the scripts do for the viewer. None of it may call back before it returns.
    pub type Scripts;
    /// Has the source answer, and later calls `settle`. A model takes `prompt`, and a server `body`.
    #[wasm_bindgen(method)]
    fn ask(this: &Scripts, prompt: String, body: String);
    #[wasm_bindgen(method)]
    fn stop(this: &Scripts);
    #[wasm_bindgen(method)]
    fn save(this: &Scripts, name: &str, contents: Vec<u8>);
    #[wasm_bindgen(method)]
    fn shade(this: &Scripts, is_dark: bool);
}

/// All that belongs to one source.
struct Shown {
    app: App,
    feed: Feed,
    parser: Parser,
    prompter: Prompter,
    inbox: Inbox,
    /// The prompt that the source is answering.
    asked: Option<Asked>,
}

impl Shown {
    fn new(takes_prompts: bool, pace: Pace) -> Self {
        let feed = Feed::default();
        let (prompter, inbox) = Prompter::new(feed.clone());
        let app = App::new(feed.clone(), takes_prompts.then(|| prompter.clone()), pace);
        Self { app, feed, parser: Parser::default(), prompter, inbox, asked: None }
    }

    fn pass_on_prompts(&mut self, scripts: &Scripts) {
        if let Some(asked) = &self.asked {
            if !self.inbox.is_wanted(asked) {
                scripts.stop();
            }
        } else if self.feed.lock().status == Status::Live {
            self.asked = self.inbox.next();
            let max_drafts = self.feed.lock().recording.as_ref().and_then(|it| it.max_drafts());
            if let Some(Asked { prompt, .. }) = &self.asked {
                scripts.ask(
                    serde_json::json!(prompt).to_string(),
                    prompt.body(max_drafts).to_string(),
                );
            }
        }
    }
}

#[wasm_bindgen]
#[derive(Clone)]
pub struct Page {
    shown: Rc<RefCell<Shown>>,
    scripts: Rc<Scripts>,
}

impl eframe::App for Page {
    fn ui(&mut self, ui: &mut Ui, _: &mut eframe::Frame) {
        let mut shown = self.shown.borrow_mut();
        shown.app.show(ui);
        shown.pass_on_prompts(&self.scripts);
        if let Some(export) = shown.app.take_export() {
            self.scripts.save("laguna-trace.json", export);
        }
        self.scripts.shade(ui.visuals().dark_mode);
    }
}

#[wasm_bindgen]
impl Page {
    pub async fn start(canvas: HtmlCanvasElement, scripts: Scripts) -> Result<Self, JsValue> {
        let shown = Rc::new(RefCell::new(Shown::new(false, Pace::RealTime)));
        let page = Self { shown, scripts: Rc::new(scripts) };
        let app = page.clone();
        let create = |context: &eframe::CreationContext<'_>| {
            ui::set_up(&context.egui_ctx);
            app.shown.borrow().feed.wake(&context.egui_ctx);
            Ok(Box::new(app) as Box<dyn eframe::App>)
        };
        WebRunner::new().start(canvas, WebOptions::default(), Box::new(create)).await?;
        Ok(page)
    }

    /// Forgets the last source.
    pub fn begin(&self, takes_prompts: bool, is_slowed: bool) {
        let pace = if is_slowed { Pace::READABLE } else { Pace::RealTime };
        let last = self.shown.replace(Shown::new(takes_prompts, pace));
        // The frame that this asks for shows the new source.
        last.feed.update(|_| {});
    }

    /// The next bytes of the trace.
    pub fn push(&self, bytes: &[u8]) -> Result<(), JsError> {
        let Shown { parser, feed, .. } = &mut *self.shown.borrow_mut();
        Ok(parser.push(bytes, |event| feed.push(event))?)
    }

    /// The end of a file.
    pub fn finish(&self) -> Result<(), JsError> {
        let Shown { parser, feed, .. } = &mut *self.shown.borrow_mut();
        parser.finish()?.into_iter().for_each(|event| feed.push(event));
        Ok(())
    }

    /// Every status but `live` ends the stream, so that the next starts with a header.
    pub fn status(&self, name: &str, detail: Option<String>) {
        let mut shown = self.shown.borrow_mut();
        if name != "live" {
            shown.parser = Parser::default();
        }
        shown.feed.set_status(match name {
            "live" => Status::Live,
            "loading" => Status::Loading,
            "disconnected" => Status::Disconnected(detail.unwrap_or_default()),
            "reading" => Status::Reading,
            "read" => Status::Read(detail),
            _ => Status::Stopped(detail.unwrap_or_default()),
        });
        shown.pass_on_prompts(&self.scripts);
    }

    /// Queues a prompt, given as the JSON of some of its fields.
    pub fn ask(&self, prompt: &str) -> Result<(), JsError> {
        self.shown.borrow().prompter.send(serde_json::from_str(prompt)?);
        Ok(())
    }

    pub fn ask_examples(&self) {
        for (text, offers_tools) in demo_prompts() {
            let prompt = Prompt { text: text.to_owned(), offers_tools, ..Prompt::default() };
            self.shown.borrow().prompter.send(prompt);
        }
    }

    /// The source is done with its prompt, perhaps for an error.
    pub fn settle(&self, error: Option<String>) {
        let mut shown = self.shown.borrow_mut();
        if shown.asked.take().is_some() {
            shown.inbox.settle(error);
        }
        shown.pass_on_prompts(&self.scripts);
    }
}
