use std::sync::mpsc;

use laguna_chat::{BoxError, ModelSource, Section};
use laguna_runtime::trace::Ending;
use laguna_runtime::{Backend, Checkpoint, DeviceSettings, Engine, ModelFiles, Settings, builtin};
use pollster::block_on;

use super::Window;
use crate::Viewer;
use crate::feed::State;
use crate::prompt::Prompt;

/// The built-in model without its drafter. It loads once it is sent `Ok`.
struct Gated(mpsc::Receiver<Result<(), &'static str>>);

impl ModelSource for Gated {
    fn name(&self) -> &str {
        "gated"
    }

    fn files(&self) -> Result<ModelFiles, BoxError> {
        Ok(ModelFiles::locate(builtin::NAME)?)
    }

    fn load(&self) -> Result<Engine, BoxError> {
        self.0.recv()??;
        let mut settings = Settings::default();
        settings.max_model_len = Some(512);
        let device = block_on(DeviceSettings::new(Backend::Cpu).open())?;
        let target = Checkpoint::from_files(&self.files()?)?;
        Ok(block_on(Engine::new(device, &target, None, &settings, |_| {}))?)
    }
}

fn wait_until(viewer: &Viewer, holds: impl Fn(&State) -> bool) {
    for _ in 0..6000 {
        if holds(&viewer.feed.lock()) {
            return;
        }
        std::thread::sleep(std::time::Duration::from_millis(10));
    }
    panic!("it is still {:?}", viewer.feed.lock().status);
}

#[test]
fn a_local_model_answers_what_was_not_stopped_and_shows_a_refusal() {
    let (open_gate, gate) = mpsc::channel();
    let viewer = Viewer::run(Gated(gate)).unwrap();
    let (prompter, mut window) = (viewer.prompter.as_ref().unwrap(), Window::open(&viewer));
    window.wait_for("The model is loading");
    viewer.ask("Never mind", false).unwrap();
    prompter.stop();
    viewer.ask(&"\u{1}".repeat(600), false).unwrap();
    let text = builtin::EXAMPLES[0].to_owned();
    prompter.send(Prompt { text, temperature: 0.0, ..Prompt::default() });
    open_gate.send(Ok(())).unwrap();
    wait_until(&viewer, |state| state.unanswered == 0);
    window.wait_for("maximum context length is 512");

    let state = viewer.feed.lock();
    let recording = state.recording.as_ref().unwrap();
    let [request] = recording.requests().collect::<Vec<_>>()[..] else { panic!("not one request") };
    assert_eq!(
        (request.text.title().trim(), request.finish),
        (builtin::EXAMPLES[0], Some(Ending::Stop))
    );
    let section = |number| recording.step(number).unwrap().parts[0].section;
    let mut sections: Vec<_> = recording.numbers().map(section).collect();
    sections.dedup();
    assert_eq!(sections, [Section::Reasoning, Section::Content]);
}

#[test]
fn a_local_model_that_does_not_load_ends_the_view_with_its_error() {
    let (open_gate, gate) = mpsc::channel();
    let viewer = Viewer::run(Gated(gate)).unwrap();
    open_gate.send(Err("no weights")).unwrap();
    wait_until(&viewer, |state| state.status != crate::feed::Status::Loading);
    viewer.ask("Hello!", false).unwrap();
    assert_eq!(viewer.outcome().unwrap_err().to_string(), "no weights");
}
