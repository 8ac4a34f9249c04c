//! A recording in Chrome's trace format, which Perfetto opens. It has none of the users' text.

use std::io::{self, Write};
use std::ops::Range;

use laguna_runtime::trace::Phases;
use serde_json::{Value, json};

use crate::recording::{RecordedStep, Recording, Request};
use crate::summary::{Summary, doing};

/// The format's processes. The engine has one thread, and each request is one.
const ENGINE: u64 = 1;
const REQUESTS: u64 = 2;

pub(crate) fn write(recording: &Recording, mut out: impl Write) -> io::Result<()> {
    let names = [(ENGINE, "Engine"), (REQUESTS, "Requests")]
        .map(|(pid, name)| json!({"ph": "M", "name": "process_name", "pid": pid, "args": {"name": name}}));
    let steps = recording.numbers().filter_map(|number| recording.step(number)).flat_map(of_step);
    let events = names.into_iter().chain(steps).chain(recording.requests().flat_map(of_request));
    for (index, event) in events.enumerate() {
        write!(out, "{}\n{event}", if index == 0 { r#"{"traceEvents":["# } else { "," })?;
    }
    writeln!(out, "\n]}}")?;
    out.flush()
}

/// In whole microseconds, so that a slice that ends with its parent does not pass it.
fn slice(name: &str, (pid, tid): (u64, u64), time: Range<f64>, args: Value) -> Value {
    let [start, end] = [time.start, time.end].map(|seconds| (seconds * 1e6).round() as u64);
    json!({"ph": "X", "name": name, "pid": pid, "tid": tid, "ts": start, "dur": end - start, "args": args})
}

fn of_step(step: &RecordedStep) -> Vec<Value> {
    let requests: Vec<_> = step.parts.iter().map(|part| part.event.request).collect();
    let rows: u64 = step.parts.iter().map(|part| u64::from(part.event.rows)).sum();
    let args = json!({"step": step.number + 1, "requests": requests, "rows": rows});
    let name = format!("{:?}", step.stage).to_lowercase();
    let mut events = vec![slice(&name, (ENGINE, 1), step.time.clone(), args)];
    let Phases { schedule, draft, verify, accept } = step.seconds;
    let mut start = step.time.start;
    for (name, seconds) in
        [("schedule", schedule), ("draft", draft), ("target", verify), ("accept", accept)]
    {
        let end = (start + f64::from(seconds)).min(step.time.end).max(start);
        events.extend((end > start).then(|| slice(name, (ENGINE, 1), start..end, json!({}))));
        start = end;
    }
    events
}

fn of_request(request: &Request) -> Vec<Value> {
    // Thread 0 is special to Perfetto, and thread 1 is the engine's.
    let lane = (REQUESTS, request.id.saturating_add(2));
    let name = format!("#{} {}", request.id, request.reply_id.as_deref().unwrap_or_default());
    let name = name.trim_end();
    let facts = json!({
        "cause": Summary::of(request).cause,
        "prompt_tokens": request.prompt_length,
        "cached_tokens": request.cached,
        "restored": request.restored,
        "generated_tokens": request.text.generated(),
    });
    let mut events = vec![
        json!({"ph": "M", "name": "thread_name", "pid": lane.0, "tid": lane.1, "args": {"name": name}}),
    ];
    events.extend(request.story.time().map(|time| slice(name, lane, time, facts)));
    let spans = request.story.spans.iter();
    events
        .extend(spans.map(|span| slice(&doing(span.activity), lane, span.time.clone(), json!({}))));
    events
}
