//! Five requests on four slots, as an engineer would look into them.

use std::sync::{Arc, LazyLock};

use egui_kittest::kittest::Queryable;
use laguna_chat::{
    Chat, ChatRequest, Figures, Format, Generation, Message, Overrides, ResponseFormat, Session,
    TextModel, Timings, ToolChoice,
};
use laguna_runtime::trace::{Event, Reason, Stage, Step};
use laguna_runtime::{Backend, Checkpoint, DeviceSettings, Engine, ModelFiles, Settings, builtin};
use pollster::block_on;
use serde_json::{Value, json};

use super::{Window, viewer_of};
use crate::clock::Clock;
use crate::recording::Activity;
use crate::summary::Summary;
use crate::words::{duration, number};

const CODE: u64 = 0;
const WORDS: u64 = 1;
const SCHEMA: u64 = 2;
const LONG: u64 = 3;
/// It shares most of the long one's prompt.
const LATE: u64 = 4;
const SHARED_TOKENS: usize = 5856;

struct Run {
    events: Vec<Event>,
    /// What each client was told.
    replies: Vec<(Figures, Timings)>,
}

static RUN: LazyLock<Run> = LazyLock::new(|| {
    let mut session =
        session(|settings| (settings.max_num_seqs, settings.max_model_len) = (4, Some(8192)));
    let chat = |text: &str, format: Option<Format>| {
        let mut request =
            ChatRequest::new(Chat::new(vec![Message::text("user", text)]), ToolChoice::Auto);
        request.chat.set_thinking(format.is_none());
        request.format = format.map(|format| ResponseFormat { format, param: String::new() });
        Generation { max_tokens: Some(120), ..request.generation(session.model()).unwrap() }
    };
    let schema = json!({"type": "object", "properties": {"code": {"type": "integer"}}, "required": ["code"]});
    let words = chat(builtin::EXAMPLES[5], None);
    let long = |tail: u32| {
        let shared = words.prompts[0].iter().copied().cycle().take(SHARED_TOKENS);
        let prompt = shared.chain([tail; 6000 - SHARED_TOKENS]).collect();
        Generation { max_tokens: Some(3), ignore_eos: true, ..Generation::new(vec![prompt]) }
    };
    let (long, late) = (long(100), long(101));
    let code = chat(builtin::EXAMPLES[0], None);
    let formatted = Generation {
        max_tokens: Some(40),
        ..chat(
            builtin::EXAMPLES[0],
            Some(Format { schema: schema.as_object().unwrap().clone(), is_strict: true }),
        )
    };
    record(&mut session, [code, Generation { ignore_eos: true, ..words }, formatted, long, late])
});

fn session(adjust: impl FnOnce(&mut Settings)) -> Session {
    let files = ModelFiles::locate(builtin::NAME).unwrap();
    let [target, drafter] = [&files, &ModelFiles::locate_drafter(builtin::NAME).unwrap()]
        .map(|files| Checkpoint::from_files(files).unwrap());
    let mut settings = Settings::default();
    settings.num_speculative_tokens = Some(15);
    adjust(&mut settings);
    let device = block_on(DeviceSettings::new(Backend::Cpu).open()).unwrap();
    let engine = block_on(Engine::new(device, &target, Some(&drafter), &settings, |_| {})).unwrap();
    let text = TextModel::load_with(&files, &Overrides::default()).unwrap();
    Session::new(text, engine, Arc::new(Clock::default()))
}

fn record<const N: usize>(session: &mut Session, generations: [Generation; N]) -> Run {
    session.set_tracing(true);
    let mut events = vec![Event::Header(Box::new(
        session.trace_header("the built-in toy model", Some("its DFlash drafter")),
    ))];
    let start = |(index, mut generation): (usize, Generation)| {
        generation.id =
            Some(format!("chatcmpl-{:032x}", fastrand::Rng::with_seed(index as u64).u128(..)));
        (generation.sampling.temperature, generation.sampling.seed) = (Some(0.7), Some(1));
        session.start(&generation).unwrap().remove(0)
    };
    let mut choices: Vec<_> = generations.into_iter().enumerate().map(start).collect();
    let mut replies = vec![(Figures::default(), Timings::default()); N];
    while !session.is_idle() {
        block_on(session.poll(|_| {})).unwrap();
        events.extend(session.take_trace().map(Event::Step));
        for (choice, (figures, timings)) in choices.iter_mut().zip(&mut replies) {
            while let Some(event) = choice.ready().map(Result::unwrap) {
                figures.add(&event);
                *timings = event.timings;
            }
        }
    }
    Run { events, replies }
}

fn first_step(is_wanted: impl Fn(&Step) -> bool) -> usize {
    RUN.events[1..]
        .iter()
        .position(|it| matches!(it, Event::Step(step) if is_wanted(step)))
        .unwrap()
}

fn has_rows(step: &Step, request: u64) -> bool {
    step.sequences.iter().any(|sequence| sequence.request == request)
}

impl Window {
    fn of_run() -> Self {
        let mut window = Self::open(&viewer_of(RUN.events.clone()));
        window.click("Newest step");
        window.click("Timeline");
        window
    }

    fn pick(&mut self, request: u64) {
        self.0.get_by_label_contains(&format!("Request #{request}, which lost")).click();
        self.settle();
    }

    fn lanes(&self) -> Vec<u64> {
        let top = |request| {
            let lane = self.0.query_by_label(&format!("Lane of #{request}"))?.rect();
            Some((lane.top() as i32, request))
        };
        let mut lanes: Vec<_> = (CODE..=LATE).filter_map(top).collect();
        lanes.sort_unstable();
        lanes.into_iter().map(|(_, request)| request).collect()
    }
}

#[test]
fn the_totals_and_the_speed_are_those_of_the_picked_request() {
    let mut window = Window::of_run();
    let lengths = [CODE, WORDS].map(|request| {
        let (figures, timings) = RUN.replies[request as usize];
        window.click("Newest step");
        window.pick(request);
        window.click("Overview");
        window.expect(&format!("Expert routing of request #{request}"));
        let (length, speed) = (
            figures.acceptance_length().unwrap(),
            (figures.tokens - 1) as f64 / timings.decode.as_secs_f64(),
        );
        window.expect(&format!("{} tokens per verify", number(length)));
        window.expect(&format!("{} tokens per second", number(speed)));
        window.click("Timeline");
        length
    });
    assert!(lengths[0] > 2.0 * lengths[1], "{lengths:?}");

    window.click("Newest step");
    window.click("All requests");
    window.click("Overview");
    window.expect("Expert routing of all requests");
    let all = |count: fn(&Figures) -> usize| {
        RUN.replies.iter().map(|it| count(&it.0)).sum::<usize>() as f64
    };
    let length = 1.0 + all(|it| it.accepted_drafts) / all(|it| it.draft_rounds);
    window.expect(&format!("{} tokens per verify", number(length)));
}

#[test]
fn a_stall_has_its_width_and_names_whom_it_was_for() {
    let mut window = Window::of_run();
    window.pick(WORDS);
    window.expect("): waiting for the prefill of #3");
    window.click("Fit request");
    let (time, stall) = {
        let viewer = viewer_of(RUN.events.clone());
        let state = viewer.feed.lock();
        let story = &state.recording.as_ref().unwrap().request(WORDS).unwrap().story;
        let stall = story.spans.iter().rfind(|it| it.activity == Activity::BehindPrefill(LONG));
        (story.time().unwrap(), stall.unwrap().time.clone())
    };
    let share = (stall.start.midpoint(stall.end) - time.start) / (time.end - time.start);
    let place = window.0.get_by_label("Lane of #1").rect().lerp_inside([share as f32, 0.5]);
    window.0.hover_at(place);
    window.0.run_steps(80);
    window.expect(&format!("{}: waiting for the prefill of #3", duration(stall.end - stall.start)));
    window.0.drag_at(place);
    window.0.drop_at(place);
    window.settle();
    window.expect("Request #1 spent this step waiting for the prefill of #3.");

    // The step on show stays where it is, and the stall spreads around it.
    (0..12).for_each(|_| window.click("Zoom in"));
    window.0.hover_at(window.0.get_by_label("Lane of #1").rect().lerp_inside([0.02, 0.5]));
    window.0.run_steps(80);
    window.expect(&format!("{}: waiting for the prefill of #3", duration(stall.end - stall.start)));
    window.click("Time");
    assert!(window.has("prefill: ") && !window.has("verify: "));
}

#[test]
fn a_queued_request_shows_its_wait_and_its_cached_tokens_and_stays_picked() {
    let mut window = Window::of_run();
    window.pick(LATE);
    window.expect("of its time went to waiting in the queue for");
    window.expect("): waiting in the queue for a free slot");
    window.expect("): waiting in the queue for a shared prefix");
    window.expect(
        "Its prompt has 6000 tokens, the first 5856 cached. It left the cached prefix between",
    );
    window.scrub_to(first_step(|step| has_rows(step, LATE)));
    window.expect("Read 144 tokens of the prompt.");
    window.click("Previous step");
    window.expect("Request #4 spent this step waiting");
    window.scrub_to(0);
    window.expect("Request #4 spent this step waiting in the queue for");
}

#[test]
fn requests_are_found_by_id_and_sorted_by_time_lost() {
    let mut window = Window::of_run();
    assert_eq!(window.lanes(), [CODE, WORDS, SCHEMA, LONG, LATE]);
    window.click("Sort by time lost");
    assert_eq!(window.lanes()[0], LATE);
    let id = format!("chatcmpl-{:032x}", fastrand::Rng::with_seed(SCHEMA).u128(..));
    window.0.get_by_label("Find a request").focus();
    window.0.get_by_label("Find a request").type_text(&id);
    window.settle();
    assert_eq!(window.lanes(), [SCHEMA]);
    window.pick(SCHEMA);
    window.expect(&format!("#2  {id}"));
}

#[test]
fn drafts_that_a_schema_cut_are_explained_and_a_bar_of_one_verify_is_unsure() {
    let mut window = Window::of_run();
    window.pick(SCHEMA);
    window.expect("Its format cut the drafts short in");
    let is_cut = |step: &Step| {
        let mut decisions = step.sequences.iter().filter_map(|it| it.decision.as_ref());
        decisions.any(|it| it.reason == Reason::Forbidden)
    };
    window.scrub_to(first_step(is_cut));
    window.expect(" accepted. Its format forbids draft ");
    window.expect(", cut short by its format");

    window.pick(CODE);
    window.scrub_to(first_step(|step| step.stage == Stage::Decode && has_rows(step, CODE)));
    window.click("Overview");
    window.expect("Draft 1: 1 of 1 accepted; too few to tell: anywhere from 21% to 100%");
    window.click("Newest step");
    window.click("All requests");
    assert!(window.0.get_by_label_contains("Draft 1: ").value().unwrap().contains("; probably"));
}

#[test]
fn a_preempted_request_and_a_cancelled_one_say_so() {
    let mut session = session(|it| {
        (it.max_model_len, it.cache_tokens, it.prefix_caching) = (Some(160), Some(160), false)
    });
    let generation = |token| Generation {
        max_tokens: Some(100),
        ignore_eos: true,
        ..Generation::new(vec![vec![token; 20]])
    };
    let mut events = record(&mut session, [generation(100), generation(101)]).events;
    let mut choices = [102, 103].map(|token| session.start(&generation(token)).unwrap());
    for step in 0..4 {
        if step == 2 {
            choices[0].clear();
        }
        block_on(session.poll(|_| {})).unwrap();
        events.extend(session.take_trace().map(Event::Step));
    }
    let mut window = Window::open(&viewer_of(events));
    window.click("Timeline");
    for (request, text) in [
        (1, "): waiting after it was preempted"),
        (2, "It was cancelled"),
        (3, "So far it has taken"),
    ] {
        window.pick(request);
        window.expect(text);
    }
}

#[test]
fn the_export_has_each_requests_time_and_none_of_its_text() {
    let mut window = Window::of_run();
    window.click("Export");
    let text = String::from_utf8(window.0.state_mut().take_export().unwrap()).unwrap();
    assert!(!text.contains("Fibonacci") && window.0.state_mut().take_export().is_none());
    let export: Value = text.parse().unwrap();
    let events = export["traceEvents"].as_array().unwrap();
    assert_eq!(
        events.iter().filter(|it| it["args"]["step"].is_u64()).count(),
        RUN.events.len() - 1
    );
    let viewer = viewer_of(RUN.events.clone());
    for request in viewer.feed.lock().recording.as_ref().unwrap().requests() {
        let own = events.iter().filter(|it| it["ph"] == "X" && it["tid"] == request.id + 2);
        let lengths: Vec<u64> = own.map(|it| it["dur"].as_u64().unwrap()).collect();
        assert_eq!(lengths[0], lengths[1..].iter().sum::<u64>());
        let seconds = Summary::of(request).seconds;
        assert!((lengths[0] as f64 / 1e6 - seconds).abs() < 0.02 * seconds);
    }
}

#[test]
fn a_phone_has_every_panel_and_its_controls_within_its_width() {
    let mut window = Window::of_size(&viewer_of(RUN.events.clone()), [390.0, 740.0]);
    window.click("Newest step");
    window.visit_every_tab();
    window.click("Text");
    window.expect("correction token");
    window.click("Timeline");
    for label in ["Plan", "All requests", "Export", "Lane of #0", "Pace", "Scrubber"] {
        let rect = window.0.get_by_label(label).rect();
        assert!(
            rect.left() >= 0.0 && rect.right() <= 390.0 && rect.width() > 20.0,
            "{label}: {rect}"
        );
    }
}
