//! The session on the built-in model, with one thread and a made-up clock.

use laguna_runtime::{Backend, Checkpoint, DeviceSettings, ModelFiles, Settings, builtin};
use pollster::block_on;
use serde_json::{Value, json};

use super::*;
use crate::chat_request::{ChatRequest, ResponseFormat, ToolChoice};
use crate::error::ChatErrorKind;
use crate::generation::{End, Event, Failure, Figures};
use crate::guide::Format;
use crate::host::{Compilation, Grammar, GrammarError};
use crate::parser::Turn;
use crate::template::{Chat, Message};
use crate::test_data::{MadeUpHost, date};

const SECOND: Duration = Duration::from_secs(1);

/// It has room for one sequence at a time, and verifies up to three drafts.
fn session_with(host: Arc<dyn Host>, overrides: &Overrides) -> Session {
    let files = ModelFiles::locate(builtin::NAME).unwrap();
    let [target, drafter] = [&files, &ModelFiles::locate_drafter(builtin::NAME).unwrap()]
        .map(|files| Checkpoint::from_files(files).unwrap());
    let mut settings = Settings::default();
    (settings.max_num_seqs, settings.max_model_len) = (1, Some(1024));
    settings.num_speculative_tokens = Some(3);
    let device = block_on(DeviceSettings::new(Backend::Cpu).open()).unwrap();
    let engine = block_on(Engine::new(device, &target, Some(&drafter), &settings, |_| {}));
    Session::new(TextModel::load_with(&files, overrides).unwrap(), engine.unwrap(), host)
}

fn session() -> (Session, Arc<MadeUpHost>) {
    let host = MadeUpHost::new();
    (session_with(host.clone(), &Overrides::default()), host)
}

fn request(text: &str) -> ChatRequest {
    let mut chat = Chat::new(vec![Message::text("user", text)]);
    chat.set_thinking(true);
    ChatRequest::new(chat, ToolChoice::Auto)
}

fn greedy(session: &Session, request: &ChatRequest) -> Generation {
    let mut generation = request.generation(session.model()).unwrap();
    generation.sampling.temperature = Some(0.0);
    generation
}

fn fibonacci(session: &Session) -> Generation {
    greedy(session, &request(builtin::EXAMPLES[0]))
}

fn start(session: &mut Session, generation: &Generation) -> Choice {
    session.start(generation).unwrap().remove(0)
}

fn poll(session: &mut Session) -> usize {
    block_on(session.poll(|_| {})).unwrap()
}

fn ready(choice: &mut Choice) -> Vec<Result<Event, Failure>> {
    std::iter::from_fn(|| choice.ready()).collect()
}

/// Runs a generation to its end, reading after each step.
fn run(session: &mut Session, generation: &Generation) -> Vec<Event> {
    let (mut choice, mut events) = (start(session, generation), Vec::new());
    while !session.is_idle() {
        poll(session);
        events.extend(ready(&mut choice).into_iter().map(Result::unwrap));
    }
    assert!(choice.has_ended());
    events
}

fn turn(events: &[Event]) -> Turn {
    Turn::new(&events.iter().flat_map(|event| event.pieces.clone()).collect::<Vec<_>>())
}

fn tokens(events: &[Event]) -> Vec<u32> {
    events.iter().flat_map(|event| event.tokens.clone()).collect()
}

fn figures(events: &[Event]) -> Figures {
    let mut figures = Figures::default();
    events.iter().for_each(|event| figures.add(event));
    figures
}

#[test]
fn a_chat_gives_reasoning_and_content_and_its_raw_tokens_give_the_same_text() {
    let (mut session, _) = session();
    let chat = fibonacci(&session);
    let events = run(&mut session, &chat);
    let Turn { reasoning: Some(reasoning), content: Some(content), .. } = turn(&events) else {
        panic!("{events:?}");
    };
    assert!(content.contains("```python\ndef "), "{content}");
    assert_eq!(events.last().unwrap().end, Some(End::Answered));
    assert!(figures(&events).acceptance_length().unwrap() > 1.0);

    let raw = Generation {
        sampling: chat.sampling,
        draft_count: Some(0),
        ..Generation::new(chat.prompts)
    };
    let plain = run(&mut session, &raw);
    assert_eq!(tokens(&plain), tokens(&events));
    assert_eq!(turn(&plain).content.unwrap(), format!("{reasoning}</think>{content}"));
    assert_eq!(figures(&plain).acceptance_length(), None);
}

#[test]
fn nothing_happens_between_polls_and_all_times_are_the_hosts() {
    let (mut session, host) = session();
    let generation = Generation {
        choices_per_prompt: 2,
        max_tokens: Some(2),
        draft_count: Some(0),
        ..Generation::new(vec![vec![40, 41, 42]])
    };
    host.advance(100 * SECOND);
    let mut choices = session.start(&Generation { ignore_eos: true, ..generation }).unwrap();
    assert!(choices[0].ready().is_none() && !choices[0].has_ended());

    let (mut waits, mut prefills, mut prompts, mut times) = (vec![], vec![], vec![], vec![]);
    while !session.is_idle() {
        host.advance(SECOND);
        let polled = session.poll(|notice| match notice {
            Notice::Started(waited) => waits.push(waited.as_secs()),
            Notice::Prefilled(took) => prefills.push(took.as_secs()),
            Notice::Update { prompt_tokens, .. } => prompts.push(prompt_tokens),
            Notice::Load(_) => {}
        });
        assert_eq!(block_on(polled).unwrap(), 1);
        let events = choices.iter_mut().flat_map(ready).map(Result::unwrap);
        times.extend(events.map(|event| (event.choice, event.timings.total().as_secs())));
    }
    assert_eq!((waits, prefills, prompts), (vec![1, 3], vec![0, 0], vec![3, 0, 3, 0]));
    assert_eq!(times, [(0, 1), (0, 2), (1, 3), (1, 4)]);
}

#[test]
fn a_choice_holds_its_place_in_the_queue_until_the_engine_starts_on_it() {
    let (mut session, _) = session();
    let generation = fibonacci(&session);
    let _choices = [(); 2].map(|()| start(&mut session, &generation));
    assert!(session.model().queue.join_within(2).is_none());
    poll(&mut session);
    let queue = &session.model().queue;
    assert!(queue.join_within(2).is_some() && queue.join_within(1).is_none());
}

#[test]
fn a_dropped_choice_and_a_stop_string_free_the_engine() {
    let (mut session, _) = session();
    let generation = fibonacci(&session);
    let whole = run(&mut session, &generation);
    let choice = start(&mut session, &generation);
    poll(&mut session);
    drop(choice);
    assert_eq!(poll(&mut session), 0);
    assert!(session.is_idle());

    let stop_strings = ["def ".to_owned()].into();
    let stopped = run(&mut session, &Generation { stop_strings, ..generation });
    assert_eq!(stopped.last().unwrap().end, Some(End::StopString("def ".to_owned())));
    let content = turn(&whole).content.unwrap();
    assert_eq!(turn(&stopped).content.as_deref(), content.split("def ").next());
}

#[test]
fn a_choice_that_is_not_read_is_given_up() {
    let (mut session, _) = session();
    let generation = Generation { max_unread_steps: 2, ..fibonacci(&session) };
    let mut choice = start(&mut session, &generation);
    while !session.is_idle() {
        poll(&mut session);
    }
    let events = ready(&mut choice);
    assert!(
        matches!(&events[..], [Ok(_), Ok(_), Err(it)] if it.message.contains("stopped reading"))
    );
}

#[test]
fn a_dropped_session_fails_its_choices() {
    let (mut session, _) = session();
    let generation = fibonacci(&session);
    let mut choice = start(&mut session, &generation);
    drop(session);
    assert!(matches!(&ready(&mut choice)[..], [Err(it)] if it.message.contains("engine stopped")));
}

#[test]
fn one_bad_prompt_starts_none_of_the_choices() {
    let (mut session, _) = session();
    let refusal = session.start(&Generation::new(vec![vec![40], vec![40; 1024]])).err();
    assert_eq!(refusal, Some(RequestError::PromptTooLong { prompt: 1024, limit: 1024 }));
    assert!(session.is_idle());
}

#[test]
fn the_date_in_a_prompt_is_the_hosts() {
    let chat_template = Some("{{ strftime_now('%F') }}".to_owned());
    let session =
        session_with(MadeUpHost::new(), &Overrides { chat_template, ..Default::default() });
    assert_eq!(request("Hello!").prompt(session.model()).unwrap().0, "2001-02-03");
}

fn request_for_a_verdict() -> ChatRequest {
    let Value::Object(schema) = json!({"enum": ["yes", "no"]}) else { unreachable!() };
    let (format, param) = (Format { schema, is_strict: true }, "format".to_owned());
    ChatRequest { format: Some(ResponseFormat { format, param }), ..request(builtin::EXAMPLES[0]) }
}

#[test]
fn a_schema_and_the_default_budget_hold_without_a_thread() {
    let overrides = Overrides { thinking_budget: Some(3), ..Overrides::default() };
    let mut session = session_with(MadeUpHost::new(), &overrides);
    let generation = greedy(&session, &request_for_a_verdict());
    let events = run(&mut session, &generation);
    assert_eq!(events.iter().map(|event| event.reasoning_tokens).sum::<usize>(), 3);
    let verdict: Value = turn(&events).content.unwrap().parse().unwrap();
    assert!(verdict == "yes" || verdict == "no", "{verdict}");
}

#[test]
fn a_host_may_refuse_to_compile() {
    struct BusyHost;
    impl Host for BusyHost {
        fn now(&self) -> Duration {
            Duration::ZERO
        }
        fn date(&self) -> jiff::ZonedDateTime {
            date()
        }
        fn compile(&self, _: Compilation) -> Result<Grammar, GrammarError> {
            Err(GrammarError::Busy)
        }
    }
    let session = session_with(Arc::new(BusyHost), &Overrides::default());
    let refusal = request_for_a_verdict().generation(session.model()).err().unwrap();
    assert_eq!((refusal.kind, &*refusal.param), (ChatErrorKind::Busy, "format"));
}
