//! Guides on the golden tokenizer, led by seeded random choices in place of a model.

use std::sync::LazyLock;

use laguna_runtime::{Backend, Checkpoint, DeviceSettings, Engine, Limits, ModelFiles, Settings};
use pollster::block_on;
use serde_json::{Value, json};

use super::*;
use crate::parser::{Close, Parser, Turn};
use crate::test_data::{MadeUpHost, golden};
use crate::text::{StopStrings, TextModel};
use crate::{Chat, ChatError, ChatRequest, Message, Model, Overrides};
use crate::{ResponseFormat, ToolChoice};

const VOCAB_SIZE: usize = 384;
const END_OF_TURN: u32 = 24;

static LIMITS: LazyLock<Limits> = LazyLock::new(|| {
    let target = Checkpoint::from_files(&ModelFiles::at(&golden()).unwrap()).unwrap();
    let mut settings = Settings::default();
    (settings.max_num_seqs, settings.max_model_len) = (1, Some(64));
    let device = block_on(DeviceSettings::new(Backend::Cpu).open()).unwrap();
    block_on(Engine::new(device, &target, None, &settings, |_| {})).unwrap().limits()
});

/// The golden tokenizer with a template that starts a turn with `gap` and a think block.
pub(super) fn model(host: Arc<dyn Host>, gap: &str) -> Model {
    let chat_template = Some(format!("<assistant>{gap}<think>"));
    let files = ModelFiles::at(&golden()).unwrap();
    let text = TextModel::load_with(&files, &Overrides { chat_template, ..Default::default() });
    Model::new(text.unwrap(), *LIMITS, host)
}

pub(super) fn request(tools: &Value, tool_choice: ToolChoice) -> ChatRequest {
    let mut chat = Chat::new(vec![Message::text("user", "Hi")]);
    chat.tools = serde_json::from_str(&tools.to_string()).unwrap();
    ChatRequest::new(chat, tool_choice)
}

pub(super) fn strict_format(schema: Value) -> ResponseFormat {
    let format = Format { schema: schema.as_object().unwrap().clone(), is_strict: true };
    ResponseFormat { format, param: "format".to_owned() }
}

pub(super) struct Case {
    tokenizer: crate::Tokenizer,
    guide: Guide,
    markup: Markup,
}

impl Case {
    pub(super) fn of(model: &Model, request: &ChatRequest) -> Result<Self, ChatError> {
        let generation = request.generation(model)?;
        let (tokenizer, guide) = (model.text.tokenizer.clone(), generation.guide.unwrap());
        Ok(Self { tokenizer, guide, markup: generation.markup })
    }

    /// It thinks for at most 12 tokens, and then calls unless it has a `schema` to answer in.
    fn new(schema: Option<Value>, tools: Value, gap: &'static str) -> Self {
        let choice = if schema.is_some() { ToolChoice::Auto } else { ToolChoice::Required };
        let (format, thinking_budget) = (schema.map(strict_format), Some(12));
        let request = ChatRequest { format, thinking_budget, ..request(&tools, choice) };
        Self::of(&model(MadeUpHost::new(), gap), &request).unwrap()
    }

    pub(super) fn parse(&self, text: &str) -> Turn {
        Turn::parse(&self.markup, text, Close::EndToken)
    }

    /// Whether the guide lets the model write `pieces` and end its turn.
    pub(super) fn allows(&self, pieces: &[&str]) -> bool {
        let mut guide = self.guide.clone();
        let tokens = pieces.iter().flat_map(|it| self.tokenizer.encode(it, false).unwrap());
        let mut write = |token| allowed(&mut guide).contains(&token) && guide.push(token).is_ok();
        tokens.into_iter().all(&mut write) && allowed(&mut guide).contains(&END_OF_TURN)
    }

    /// A whole turn. A second guide also follows drafts and takes them back, and must agree.
    fn random_turn(&self, seed: u64) -> Turn {
        let mut random = fastrand::Rng::with_seed(seed);
        let (mut plain, mut drafting) = (self.guide.clone(), self.guide.clone());
        let mut written = String::new();
        let mut tokens = Vec::new();
        loop {
            let mut drafts = 0;
            while drafts < 15 && random.u8(..4) > 0 {
                let draft = random.choice(allowed(&mut drafting)).unwrap();
                if [2, END_OF_TURN].contains(&draft) {
                    break;
                }
                drafting.push(draft).unwrap();
                drafts += 1;
            }
            drafting.pop(drafts);
            let choices = allowed(&mut plain);
            assert_eq!(allowed(&mut drafting), choices, "after {written:?}");

            // Chance alone would never close a string or a value.
            let begun = (1..12).rev().find(|&length| written.ends_with(&"</arg_value>"[..length]));
            let closers = [&"</arg_value>"[begun.unwrap_or(0)..][..1], "\"", "]", "}"];
            let closers = closers.map(|text| self.tokenizer.id_of(text).unwrap());
            let closer = [END_OF_TURN].into_iter().chain(closers).find(|it| choices.contains(it));
            let token = closer.filter(|_| begun.is_some() || random.bool());
            let token = token.or(random.choice(choices)).unwrap();
            if [2, END_OF_TURN].contains(&token) {
                break;
            }
            plain.push(token).and(drafting.push(token)).unwrap();
            tokens.push(token);
            written = self.tokenizer.decode(&tokens).unwrap();
        }
        let (mut parser, mut pieces) =
            (Parser::new(&self.markup, StopStrings::default()), Vec::new());
        parser.push(&written, &mut pieces);
        parser.finish(Close::EndToken, &mut pieces);
        assert_eq!(parser.malformed_calls(), 0, "{written:?}");
        let turn = Turn::new(&pieces);
        assert_eq!(turn.content.is_some(), turn.calls.is_empty(), "{written:?} is {turn:?}");
        turn
    }
}

fn allowed(guide: &mut Guide) -> Vec<u32> {
    let mask = guide.allowed().unwrap();
    let has = |&id: &u32| mask.is_none_or(|mask| mask[id as usize / 32] >> (id % 32) & 1 == 1);
    (0..VOCAB_SIZE as u32).filter(has).collect()
}

fn tools() -> Value {
    let edit = json!({
        "$defs": {"line": {"type": "integer", "minimum": 1, "maximum": 99}},
        "properties": {
            "path": {"type": "string"},
            "mode": {"enum": ["cut", "cut all"]},
            "lines": {"type": "array", "items": {"$ref": "#/$defs/line"}},
        },
        "required": ["path", "lines"],
    });
    json!([{"function": {"name": "edit", "parameters": edit}}, {"function": {"name": "edits"}}])
}

fn person() -> Value {
    let properties = json!({"name": {"type": "string"}, "age": {"enum": [7, 70]}});
    json!({"type": "object", "properties": properties, "required": ["name", "age"], "additionalProperties": false})
}

#[test]
fn a_random_turn_is_valid_json_or_valid_calls_whatever_was_drafted() {
    let (mut answers, mut edits) = (0, 0);
    for (schema, gap) in [(None, ""), (None, "\n"), (Some(person()), "")] {
        let case = Case::new(schema, tools(), gap);
        for seed in 0..16 {
            let Turn { content, calls, .. } = case.random_turn(seed);
            if let Some(content) = content {
                let person: Value = content.parse().unwrap();
                assert!(
                    person["name"].is_string() && [7, 70].iter().any(|&it| person["age"] == it)
                );
                answers += 1;
            }
            for call in calls.iter().filter(|call| call.name == "edit") {
                let arguments: Value = call.arguments.parse().unwrap();
                let mut lines = arguments["lines"].as_array().unwrap().iter();
                assert!(lines.all(|line| (1..100).contains(&line.as_u64().unwrap())));
                assert!(arguments["path"].is_string());
                edits += 1;
            }
        }
    }
    assert!(answers > 0 && edits > 0, "{answers} {edits}");
}

#[test]
fn drafts_that_run_into_a_strict_call_in_free_text_are_taken_back() {
    let tools = json!([{"function": {"name": "f", "strict": true, "parameters": person()}}]);
    let case = Case::of(&model(MadeUpHost::new(), ""), &request(&tools, ToolChoice::Auto)).unwrap();
    let call = "<tool_call>f<arg_key>name</arg_key><arg_value>é</arg_value>\
                <arg_key>age</arg_key><arg_value>7</arg_value></tool_call>";
    let turn = format!(
        "</think>é <tool_call>g<arg_key>k</arg_key><arg_value>{call}</arg_value></tool_call>{call}{call}"
    );
    let tokens = case.tokenizer.encode(&turn, false).unwrap();
    let (mut plain, mut drafting, mut held) = (case.guide.clone(), case.guide, 0);
    for (at, &token) in tokens.iter().enumerate() {
        let drafts = &tokens[at..tokens.len().min(at + 15)];
        drafts.iter().for_each(|&draft| drafting.push(draft).unwrap());
        drafting.pop(drafts.len());
        let choices = allowed(&mut plain);
        assert!(choices.contains(&token) && allowed(&mut drafting) == choices, "at {at}");
        held += usize::from(choices.len() == 1);
        plain.push(token).and(drafting.push(token)).unwrap();
    }
    assert!(held > 10, "{held}");
}

#[test]
fn a_call_needs_a_known_name_and_the_arguments_of_its_schema() {
    let case = Case::new(None, tools(), "");
    let pair = |key, value| format!("<arg_key>{key}</arg_key><arg_value>{value}</arg_value>");
    let (path, lines) = (pair("path", "a<b>\n"), pair("lines", "[1, 2]"));
    for (call, is_allowed) in [
        (format!("edit{path}{lines}"), true),
        (format!("edit{path}{}{lines}", pair("mode", "cut all")), true),
        ("edits</tool_call><tool_call>edits".to_owned(), true),
        (format!("edit{path}"), false),
        (format!("edit{path}{}{lines}", pair("mode", "paste")), false),
        (format!("edit{path}{}", pair("lines", "[0]")), false),
        (format!("edits{path}"), false),
        ("other".to_owned(), false),
    ] {
        let turn = format!("Hm.</think><tool_call>{call}</tool_call>");
        assert_eq!(case.allows(&[&turn]), is_allowed, "{turn}");
    }
    assert!(!case.allows(&["Hm."]) && !case.allows(&["Hm.</think>"]));
}

#[test]
fn the_grammar_starts_after_a_closing_tag_in_pieces_or_after_the_budget() {
    let case = Case::new(Some(person()), json!([]), "");
    let answer = r#"{"name": "A", "age": 7}"#;
    assert!(case.allows(&["<</th", "ink>", answer]));
    assert!(case.allows(&["123456789012</think>", answer]));
    assert!(!case.allows(&["1234567890123</think>", answer]));
    assert!(!case.allows(&["</th", "ink>", "Sure! ", answer]));
}

#[test]
fn a_budget_also_holds_for_a_block_that_the_model_opens() {
    let mut case = Case::new(Some(person()), json!([]), "");
    let rules = Rules { thinking_budget: Some(3), ..Rules::default() };
    case.guide = Guide::new(case.guide.vocabulary, case.guide.host, false, rules);
    assert!(case.allows(&["\n<think>12</think>1234"]) && case.allows(&["No <think>1234"]));
    assert!(!case.allows(&["\n<think>123</think>"]));
}

#[test]
fn a_mask_that_takes_too_long_by_the_hosts_clock_fails_the_next_token() {
    let Case { tokenizer, mut guide, .. } = Case::new(Some(person()), json!([]), "");
    let host = MadeUpHost::new();
    guide.host = host.clone();
    let token = |piece| tokenizer.id_of(piece).unwrap();
    guide.push(token("</think>")).unwrap();
    host.advance_at_each_reading(2 * MASK_TIME_LIMIT);
    assert!(allowed(&mut guide).contains(&token("{")));
    let error = guide.push(token("{")).unwrap_err();
    assert!(error.contains("took more than 1s"), "{error}");
}
