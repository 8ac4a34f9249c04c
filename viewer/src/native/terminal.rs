//! The view without a display: each request's text, with coloured tokens.

use std::io::{self, IsTerminal, Write};
use std::thread;
use std::time::Duration;

use anstream::AutoStream;
use laguna_chat::visible;

use crate::feed::{Feed, Status};
use crate::prompt::Prompt;
use crate::prompter::Prompter;
use crate::recording::{Mark, Recording, Request};
use crate::summary::Summary;

/// With a model that `is_local`, it reads another prompt whenever all have been answered.
pub(crate) fn run(feed: &Feed, prompter: Option<&Prompter>, is_local: bool) -> io::Result<()> {
    let mut out = AutoStream::auto(io::stdout());
    let legend = [
        painted(Mark::Accepted, "accepted draft"),
        painted(Mark::Correction, "correction"),
        painted(Mark::Plain, "plain"),
        painted(Mark::Given, "prompt"),
    ];
    writeln!(out, "Tokens: {}\n", legend.join(", "))?;

    let (mut printer, mut run, mut reported) = (Printer::default(), 0, Status::default());
    loop {
        let mut state = feed.lock();
        if state.run != run {
            (printer, run) = (Printer::default(), state.run);
        }
        let is_answered = is_local && state.status == Status::Live && state.unanswered == 0;
        let is_over = matches!(state.status, Status::Read(_) | Status::Stopped(_));
        let recording = state.recording.as_ref();
        let text = recording.map_or(String::new(), |it| printer.news(it, is_over || is_answered));
        let (status, error) = (state.status.clone(), state.prompt_error.take());
        drop(state);

        out.write_all(text.as_bytes())?;
        out.flush()?;
        match &status {
            _ if status == reported => {}
            Status::Disconnected(reason) => {
                eprintln!("Disconnected, and retrying: {}", visible(reason))
            }
            Status::Live if !is_local => eprintln!("Connected."),
            Status::Read(Some(fault)) => eprintln!("The rest is missing: {}", visible(fault)),
            _ => {}
        }
        reported = status;
        if let Some(error) = error {
            eprintln!("The prompt failed: {}", visible(&error));
        }
        if is_over {
            return Ok(());
        }
        if let Some(prompter) = prompter.filter(|_| is_answered) {
            let text = read_line()?;
            if text.trim().is_empty() {
                return Ok(());
            }
            prompter.send(Prompt { text, ..Prompt::default() });
        }
        thread::sleep(Duration::from_millis(20));
    }
}

fn read_line() -> io::Result<String> {
    if io::stdin().is_terminal() {
        eprint!("Your prompt, or an empty line to leave: ");
    }
    io::stdin().lines().next().unwrap_or(Ok(String::new()))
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
            for (index, token) in request.text.tokens.iter().enumerate().skip(self.tokens) {
                text += &painted(token.mark, request.text.text_of(index));
            }
            self.tokens = request.text.tokens.len();
            let runs = !request.has_ended() && request.runs_at(recording.numbers().end);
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
    let sums = request.turns.sums();
    let mut summary = format!("-- {} tokens in {} steps", sums.emitted, sums.turns);
    if let Some(length) = sums.acceptance_length() {
        summary += &format!("; {} of {} drafts accepted", sums.accepted, sums.drafts);
        summary += &format!(", acceptance length {length:.2}");
    }
    let story = Summary::of(request);
    let name = format!("#{} {}", request.id, request.reply_id.as_deref().unwrap_or_default());
    let times = story.times.iter().map(|&time| format!("  {}", story.line(time)));
    let lines = [format!("{}: {}", name.trim_end(), story.cause)].into_iter().chain(times);
    lines.chain(story.facts.iter().cloned()).fold(summary, |all, line| all + "\n   " + &line)
}
