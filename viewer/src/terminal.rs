//! The view without a display: each request's text, with coloured tokens.

use std::io::{self, IsTerminal, Write};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use anstream::AutoStream;

use crate::Viewer;
use crate::feed::Status;
use crate::prompts::Prompt;
use crate::recording::{Mark, Recording, Request};

/// How long after its reply a request's last step may take to arrive. A cancelled one has none.
const PATIENCE: Duration = Duration::from_secs(3);

pub(crate) fn run(viewer: &Viewer) -> io::Result<()> {
    let mut out = AutoStream::auto(io::stdout());
    let legend = [
        painted(Mark::Accepted, "accepted draft"),
        painted(Mark::Correction, "correction"),
        painted(Mark::Plain, "plain"),
        painted(Mark::Given, "prompt"),
    ];
    writeln!(out, "Tokens: {}\n", legend.join(", "))?;

    let (mut printer, mut run, mut reported) = (Printer::default(), 0, Status::default());
    let (mut last_activity, mut line) = (Instant::now(), None::<JoinHandle<io::Result<String>>>);
    loop {
        let mut state = viewer.feed.lock();
        if state.run != run {
            (printer, run) = (Printer::default(), state.run);
        }
        let is_answered =
            viewer.owns_server && state.status == Status::Live && state.unanswered == 0;
        let is_over = matches!(state.status, Status::Read(_) | Status::Stopped(_));
        let recording = state.recording.as_ref();
        let newest = recording.and_then(|recording| recording.requests().next_back());
        let is_finished = newest.is_none_or(|request| request.finish.is_some());
        let patience = if is_finished { PATIENCE / 10 } else { PATIENCE };
        let is_quiet = is_answered && last_activity.elapsed() > patience;
        let text = recording.map_or(String::new(), |it| printer.news(it, is_over || is_quiet));
        let (status, error) = (state.status.clone(), state.prompt_error.take());
        drop(state);

        out.write_all(text.as_bytes())?;
        out.flush()?;
        if !text.is_empty() || !is_answered {
            last_activity = Instant::now();
        }
        match &status {
            _ if status == reported => {}
            Status::Disconnected(reason) => eprintln!("Disconnected, and retrying: {reason}"),
            Status::Live if !viewer.owns_server => eprintln!("Connected."),
            Status::Read(Some(fault)) => eprintln!("The rest is missing: {fault}"),
            _ => {}
        }
        reported = status;
        if let Some(error) = error {
            eprintln!("The prompt failed: {error}");
        }
        if is_over {
            return Ok(());
        }
        if let Some(reading) = line.take_if(|reading| reading.is_finished()) {
            let text = reading.join().expect("reading a line does not panic")?;
            match &viewer.prompter {
                Some(prompter) if !text.trim().is_empty() => {
                    prompter.send(Prompt { text, ..Prompt::default() })
                }
                _ => return Ok(()),
            }
        } else if is_quiet && line.is_none() {
            line = Some(read_line());
        }
        thread::sleep(Duration::from_millis(20));
    }
}

/// Reads on another thread, since a read cannot be given up when Ctrl-C stops the server.
fn read_line() -> JoinHandle<io::Result<String>> {
    if io::stdin().is_terminal() {
        eprint!("Your prompt, or an empty line to leave: ");
    }
    thread::spawn(|| io::stdin().lines().next().unwrap_or(Ok(String::new())))
}

/// Blue and orange, and an underline besides, so that no eye has to tell red from green.
fn painted(mark: Mark, text: &str) -> String {
    let style = match mark {
        Mark::Accepted => "38;5;32",
        Mark::Correction => "4;38;5;208",
        Mark::Plain => return text.to_owned(),
        Mark::Given | Mark::Gap => "2",
    };
    format!("\x1b[{style}m{text}\x1b[0m")
}

/// Prints requests one after another, even if they ran together.
#[derive(Default)]
pub(crate) struct Printer {
    /// Requests with smaller ids are done.
    request: u64,
    /// Tokens of that request that are out.
    tokens: usize,
}

impl Printer {
    /// What has not been printed yet. `is_complete` says that no request will get further.
    pub(crate) fn news(&mut self, recording: &Recording, is_complete: bool) -> String {
        let (mut text, first) = (String::new(), self.request);
        for request in recording.requests().skip_while(|request| request.id < first) {
            if request.id != self.request {
                (self.request, self.tokens) = (request.id, 0);
            }
            for (index, token) in request.tokens.iter().enumerate().skip(self.tokens) {
                text += &painted(token.mark, request.text_of(index));
            }
            self.tokens = request.tokens.len();
            let runs = request.finish.is_none() && request.runs_at(recording.numbers().end);
            if runs && !is_complete {
                break;
            }
            text += &format!("\n{}\n\n", painted(Mark::Given, &summary(request)));
            (self.request, self.tokens) = (request.id.saturating_add(1), 0);
        }
        text
    }
}

fn summary(request: &Request) -> String {
    let sums = request.sums;
    let mut summary = format!("-- {} tokens in {} steps", sums.emitted, sums.turns);
    if let Some(length) = sums.acceptance_length() {
        summary += &format!("; {} of {} drafts accepted", sums.accepted, sums.drafts);
        summary += &format!(", acceptance length {length:.2}");
    }
    summary
}
