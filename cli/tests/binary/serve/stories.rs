//! The viewer's summary of each of five requests, against what the server said of them.

use std::collections::BTreeMap;
use std::fs::File;
use std::io::BufReader;
use std::thread;

use laguna_runtime::builtin;
use laguna_runtime::trace::{Event, Reader, Stage, Step};
use serde_json::{Value, json};

use super::trace::view;
use super::{CHAT, COMPLETIONS, ServerProcess, command};

const LONG: usize = 3;
const LATE: usize = 4;

fn requests() -> [(&'static str, Value); 5] {
    let chat = |text: &str| json!({"messages": [{"role": "user", "content": text}], "max_tokens": 100, "ignore_eos": true, "seed": 1});
    let mut formatted = chat(builtin::EXAMPLES[0]);
    let schema =
        json!({"type": "object", "properties": {"code": {"type": "string"}}, "required": ["code"]});
    formatted["response_format"] =
        json!({"type": "json_schema", "json_schema": {"name": "code", "schema": schema}});
    let long = |tail: u32| {
        let prompt: Vec<u32> = (0..5856).map(|at| 100 + at % 97).chain([tail; 144]).collect();
        (COMPLETIONS, json!({"prompt": prompt, "max_tokens": 4, "ignore_eos": true, "seed": 1}))
    };
    [
        (CHAT, chat(builtin::EXAMPLES[0])),
        (CHAT, chat(builtin::EXAMPLES[5])),
        (CHAT, formatted),
        long(300),
        long(301),
    ]
}

/// The text between two others.
fn between<'a>(text: &'a str, before: &str, after: &str) -> Option<&'a str> {
    text.split_once(before)?.1.split_once(after).map(|(figure, _)| figure)
}

fn seconds(duration: &str) -> f64 {
    let (number, unit) = duration.trim().split_once(' ').unwrap();
    number.parse::<f64>().unwrap() * BTreeMap::from([("µs", 1e-6), ("ms", 1e-3), ("s", 1.0)])[unit]
}

/// Seconds by cause, from the reply's own time in the queue and from who had rows in each step.
fn causes(steps: &[Step], reply: &Value) -> Vec<(&'static str, f64)> {
    let mut changes = steps.iter().flat_map(|step| &step.changes);
    let own = changes
        .find(|it| it.arrival.as_ref().is_some_and(|it| it.id.as_deref() == reply["id"].as_str()));
    let (request, arrival) = (own.unwrap().request, own.unwrap().arrival.as_ref().unwrap().time);
    let has_rows = |step: &Step| step.sequences.iter().any(|it| it.request == request);
    let queue = if own.unwrap().awaits.is_some() {
        reply["timings"]["queue_ms"].as_f64().unwrap() / 1e3
    } else {
        0.0
    };
    let mut causes = BTreeMap::from([("waiting in the queue", queue)]);
    for step in &steps[..=steps.iter().rposition(has_rows).unwrap()] {
        let cause = match (has_rows(step), step.stage) {
            (true, Stage::Prefill) => "its own prefill",
            (true, _) => "its own decode",
            (false, Stage::Prefill) => "waiting for the prefill of",
            (false, _) => "waiting for others' decode",
        };
        let left = (step.time + f64::from(step.seconds.total() + step.overhead) - arrival - queue)
            .max(0.0);
        let work = left.min(step.seconds.total().into());
        *causes.entry(cause).or_default() += work;
        *causes.entry("tracing").or_default() += (left - work).min(step.overhead.into());
    }
    causes.into_iter().collect()
}

#[test]
fn each_summary_adds_up_agrees_with_the_log_and_names_the_true_cause() {
    let folder = tempfile::tempdir().unwrap();
    let (path, export) = (folder.path().join("run.jsonl"), folder.path().join("run.json"));
    let mut serve = command("serve", builtin::NAME.as_ref());
    serve.args("--max-num-seqs 4 --max-model-len 8192 --num-speculative-tokens 15".split(' '));
    let mut server = ServerProcess::start(serve.arg("--trace-file").arg(&path));
    let requests = requests();
    let replies = thread::scope(|scope| {
        let ask = |index: usize| {
            let (server, (route, request)) = (&server, &requests[index]);
            scope.spawn(move || server.ask(route, request))
        };
        let long = ask(LONG);
        server.wait_for_metric("num_requests_running", |count| count > 0.0);
        [ask(0), ask(1), ask(2), long, ask(LATE)].map(|reply| reply.join().unwrap())
    });
    let lines = replies.each_ref().map(|reply| server.wait_for_log(reply["id"].as_str().unwrap()));
    assert_eq!(server.terminate(), Some(0));
    let events = Reader::new(BufReader::new(File::open(&path).unwrap())).map(Result::unwrap);
    let steps: Vec<_> = events
        .filter_map(|it| if let Event::Step(step) = it { Some(step) } else { None })
        .collect();

    let shown = view(&mut command("view", &path));
    for (index, (reply, line)) in replies.iter().zip(lines).enumerate() {
        let summary = between(&shown, reply["id"].as_str().unwrap(), "\n\n").unwrap();
        println!("{line}\n{summary}\n");
        let timings = ["queue_ms", "prompt_ms", "predicted_ms"]
            .map(|key| reply["timings"][key].as_f64().unwrap());
        let wall = timings.iter().sum::<f64>() / 1e3;
        let times = summary
            .lines()
            .filter(|it| it.contains("%): "))
            .map(|it| seconds(it.split_once('(').unwrap().0));
        let total: f64 = times.sum();
        assert!((total - wall).abs() <= 0.02 * wall, "{total} of {wall}");

        let line = line + ";";
        for (logged, summarised) in [
            (("prompt ", " tokens"), ("prompt has ", " tokens")),
            (("generated ", ";"), ("generated ", ";")),
            (("first token in ", " s"), ("first token in ", " s")),
            (("then ", " tok/s"), ("then ", " tok/s")),
            (("acceptance length ", ";"), ("acceptance length ", " (")),
        ] {
            assert_eq!(
                between(summary, summarised.0, summarised.1),
                between(&line, logged.0, logged.1)
            );
        }
        let cached = between(summary, "the first ", " cached").unwrap_or("0");
        assert_eq!(Some(cached), between(&line, "the first ", " cached"));
        assert_eq!(cached == "5856", index == LATE);

        // Two causes may be too close to tell apart from here.
        let causes = causes(&steps, reply);
        let largest = causes.iter().map(|&(_, seconds)| seconds).fold(0.0, f64::max);
        let named = between(summary, "of its time went to ", "\n").unwrap();
        let is_true = |&(cause, seconds): &(&str, f64)| {
            named.starts_with(cause) && seconds >= largest - 0.02 * wall
        };
        assert!(causes.iter().any(is_true), "{causes:?}");
        assert!(index != LATE || named.starts_with("waiting in the queue"));
    }

    let export_to = || command("view", &path).arg("--export").arg(&export).output().unwrap();
    assert!(export_to().status.success());
    let written = std::fs::read_to_string(&export).unwrap();
    assert!(
        written.parse::<Value>().is_ok() && written.contains(replies[0]["id"].as_str().unwrap())
    );
    assert!(!export_to().status.success(), "it replaces nothing");
}
