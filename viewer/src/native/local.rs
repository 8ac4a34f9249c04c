//! A model in this process: a chat session, polled on a thread of its own.

use std::io;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Duration;

use laguna_chat::{Choice, ModelSource, Overrides, Session};
use laguna_runtime::trace::Event;

use crate::clock::Clock;
use crate::feed::{Feed, Status};
use crate::prompter::{Inbox, Prompter};

/// Shader compilers recurse deeply, and expect more than a spawned thread's usual 2 MiB.
const STACK_BYTES: usize = 16 << 20;
/// How long the last step may delay the exit.
const EXIT_PATIENCE: Duration = Duration::from_secs(5);

/// The handle of the session's thread.
pub(crate) struct LocalModel {
    feed: Feed,
    /// Until it is dropped.
    prompter: Option<Prompter>,
    /// Closes when the session is gone.
    ended: mpsc::Receiver<()>,
}

impl LocalModel {
    /// Loads the model, and then answers the prompts in `inbox`, which is that of `prompter`.
    pub(crate) fn start(
        source: impl ModelSource,
        feed: Feed,
        prompter: Prompter,
        inbox: Inbox,
    ) -> io::Result<Self> {
        feed.set_status(Status::Loading);
        let (is_running, ended) = mpsc::channel();
        let fed = feed.clone();
        let thread = thread::Builder::new().name("engine".to_owned()).stack_size(STACK_BYTES);
        let engine = thread.spawn(move || serve(&source, &fed, &inbox))?;
        let fed = feed.clone();
        // From outside, so that a panic too ends the view.
        thread::Builder::new().spawn(move || {
            let lost = |_| Err(anyhow::anyhow!("the engine's thread ended unexpectedly"));
            if let Err(error) = engine.join().unwrap_or_else(lost) {
                fed.set_status(Status::Stopped(format!("{error:#}")));
            }
            drop(is_running);
        })?;
        Ok(Self { feed, prompter: Some(prompter), ended })
    }
}

impl Drop for LocalModel {
    /// Graphics drivers may crash if the process exits while another thread holds their device.
    fn drop(&mut self) {
        self.prompter.take().inspect(|prompter| prompter.stop());
        // Loading cannot be interrupted.
        if self.feed.lock().status == Status::Live {
            self.ended.recv_timeout(EXIT_PATIENCE).ok();
        }
    }
}

/// Ends when no more prompts can come. An error is the model's or the device's, not a prompt's.
fn serve(source: &impl ModelSource, feed: &Feed, inbox: &Inbox) -> anyhow::Result<()> {
    let mut session = Session::load(source, &Overrides::default(), Arc::new(Clock::default()))?;
    session.set_tracing(true);
    feed.push(Event::Header(Box::new(session.trace_header(source.name(), source.drafter_name()))));
    feed.set_status(Status::Live);
    while let Some(asked) = inbox.next() {
        let (mut choice, mut error) = match asked.prompt.start(&mut session) {
            Ok(choice) => (choice, None),
            Err(refusal) => (None, Some(refusal.to_string())),
        };
        while !session.is_idle() {
            choice.take_if(|_| !inbox.is_wanted(&asked));
            pollster::block_on(session.poll(|_| {}))
                .map_err(|error| anyhow::Error::from(error).context("the device failed"))?;
            if let Some(step) = session.take_trace() {
                feed.push(Event::Step(step));
            }
            // The text is drawn from the trace. Reading finds the ends that only the text shows.
            while let Some(event) = choice.as_mut().and_then(Choice::ready) {
                error = event.err().map(|failure| failure.message);
            }
        }
        inbox.settle(error);
    }
    Ok(())
}
