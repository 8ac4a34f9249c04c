//! Guides on the golden tokenizer, led by seeded random choices in place of a model.

use serde_json::{Value, json};

use super::*;
use crate::parser::{Close, Markup, Parser, Schemas, Turn};
use crate::template::Tool;
use crate::test_data::{MadeUpHost, golden};
use crate::text::TextModel;

const VOCAB_SIZE: usize = 384;
const END_OF_TURN: u32 = 24;

struct Case {
    text: TextModel,
    host: Arc<MadeUpHost>,
    guide: Guide,
    markup: Markup,
}

impl Case {
    /// It thinks for at most 12 tokens.
    fn new(schema: Option<Value>, tools: Value, gap: &'static str) -> Self {
        let text = TextModel::load(&golden()).unwrap();
        let vocabulary = Vocabulary::new(&text.tokenizer, &text.end_tokens, VOCAB_SIZE);
        let vocabulary = Arc::new(vocabulary.unwrap());
        let tools: Vec<Tool> = serde_json::from_str(&tools.to_string()).unwrap();
        let schemas = Arc::new(Schemas::new(&tools));
        let calls = Calls { tools: tools.iter().collect(), schemas: &schemas, gap };
        let format = schema
            .map(|schema| Format { schema: schema.as_object().unwrap().clone(), is_strict: true });
        let compiler = Compiler::new(vocabulary.clone()).unwrap();
        let host = MadeUpHost::new();
        let grammar =
            compiler.compile(format.as_ref(), (!tools.is_empty()).then_some(&calls), &*host);
        let guide = Guide::new(vocabulary, host.clone(), true, Some(12), Some(grammar.unwrap()));
        let markup = Markup {
            prompt_opens_think: Some(true),
            tools: Some(schemas),
            calls_come_first: true,
            ..Markup::default()
        };
        Self { text, host, guide, markup }
    }

    /// Whether the guide lets the model write `pieces` and end its turn.
    fn allows(&self, pieces: &[&str]) -> bool {
        let mut guide = self.guide.clone();
        let tokens = pieces.iter().flat_map(|it| self.text.tokenizer.encode(it, false).unwrap());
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
                if self.text.end_tokens.contains(&draft) {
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
            let closers = closers.map(|text| self.text.tokenizer.id_of(text).unwrap());
            let closer = [END_OF_TURN].into_iter().chain(closers).find(|it| choices.contains(it));
            let token = closer.filter(|_| begun.is_some() || random.bool());
            let token = token.or(random.choice(choices)).unwrap();
            if self.text.end_tokens.contains(&token) {
                break;
            }
            plain.push(token).and(drafting.push(token)).unwrap();
            tokens.push(token);
            written = self.text.tokenizer.decode(&tokens).unwrap();
        }
        let (mut parser, mut pieces) = (Parser::new(&self.markup, [].into()), Vec::new());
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
fn a_tool_whose_schema_cannot_be_compiled_takes_any_arguments() {
    let properties = json!({"n": {"type": "integer", "minimum": 2, "maximum": 1}});
    let tools = json!([{"function": {"name": "f", "parameters": {"properties": properties}}}]);
    let call = "</think><tool_call>f<arg_key>m</arg_key><arg_value>x</arg_value></tool_call>";
    assert!(Case::new(None, tools, "").allows(&[call]));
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
    case.guide = Guide::new(case.guide.vocabulary, case.host.clone(), false, Some(3), None);
    assert!(case.allows(&["\n<think>12</think>1234"]) && case.allows(&["No <think>1234"]));
    assert!(!case.allows(&["\n<think>123</think>"]));
}

#[test]
fn a_mask_that_takes_too_long_by_the_hosts_clock_fails_the_next_token() {
    let Case { host, text, mut guide, .. } = Case::new(Some(person()), json!([]), "");
    let token = |piece| text.tokenizer.id_of(piece).unwrap();
    guide.push(token("</think>")).unwrap();
    host.advance_at_each_reading(2 * MASK_TIME_LIMIT);
    assert!(allowed(&mut guide).contains(&token("{")));
    let error = guide.push(token("{")).unwrap_err();
    assert!(error.contains("took more than 1s"), "{error}");
}
