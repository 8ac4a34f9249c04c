//! Tests from generated text to a turn. Every one also tries all ways to split its text in two.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::Value;

use super::*;
use crate::template::{Chat, ChatTemplate, Message, Tool};
use crate::test_data::{committed, date};
use crate::text::StopStrings;

pub(super) fn markup(prompt_opens_think: bool, parameters: &str) -> Markup {
    let tools = format!(r#"[{{"function": {{"name": "f", "parameters": {parameters}}}}}]"#);
    let tools = Some(Arc::new(Schemas::new(&serde_json::from_str::<Vec<Tool>>(&tools).unwrap())));
    Markup { prompt_opens_think: Some(prompt_opens_think), tools, ..Markup::default() }
}

const STRING_S: &str = r#"{"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}}"#;

fn pieces(markup: &Markup, stops: &[&str], chunks: &[&str], close: Close) -> Vec<Piece> {
    let mut parser = Parser::new(markup, StopStrings::new(stops));
    let mut pieces = Vec::new();
    chunks.iter().for_each(|chunk| parser.push(chunk, &mut pieces));
    parser.finish(close, &mut pieces);
    pieces
}

pub(super) fn parse(markup: &Markup, stops: &[&str], text: &str, close: Close) -> Turn {
    let whole = pieces(markup, stops, &[text], close);
    let characters: Vec<_> = text.split_inclusive(|_| true).collect();
    assert_eq!(pieces(markup, stops, &characters, close), whole, "{text:?} by character");
    for (split, _) in text.char_indices() {
        let halves = [&text[..split], &text[split..]];
        assert_eq!(pieces(markup, stops, &halves, close), whole, "{halves:?}");
    }
    let mut arguments = String::new();
    for piece in &whole {
        match piece {
            Piece::Arguments(text) => arguments += text,
            Piece::CallEnd | Piece::CallDropped => {
                let is_json =
                    serde_json::from_str::<Value>(&std::mem::take(&mut arguments)).is_ok();
                assert_eq!(is_json, *piece == Piece::CallEnd, "{text:?}");
            }
            _ => assert!(arguments.is_empty(), "{text:?}"),
        }
    }
    assert!(arguments.is_empty(), "{text:?}");
    Turn::new(&whole)
}

/// Spells out the tags: `[f(key)=value;]` is a call.
pub(super) fn tagged(text: &str) -> String {
    let tag = |character| match character {
        '[' => tags::CALL.to_owned(),
        ']' => tags::CALL_END.to_owned(),
        '(' => tags::KEY.to_owned(),
        ')' => tags::KEY_END.to_owned(),
        '=' => tags::VALUE.to_owned(),
        ';' => tags::VALUE_END.to_owned(),
        '^' => tags::THINK.to_owned(),
        '|' => THINK_END.to_owned(),
        other => other.to_string(),
    };
    text.chars().map(tag).collect()
}

#[track_caller]
fn check(turn: Turn, reasoning: &str, content: &str, arguments: &[&str]) {
    assert_eq!(turn.reasoning.unwrap_or_default(), tagged(reasoning));
    assert_eq!(turn.content.unwrap_or_default(), tagged(content));
    assert_eq!(turn.calls.iter().map(|call| &call.arguments).collect::<Vec<_>>(), arguments);
}

#[test]
fn the_committed_cases_hold() {
    #[derive(Deserialize)]
    struct Case {
        id: String,
        tools: Vec<Tool>,
        tool_choice: String,
        prompt_opens_think: bool,
        output: String,
        engine_finish: String,
        expected: Value,
    }
    let lines = std::fs::read_to_string(committed("chat/parse_cases.jsonl")).unwrap();
    assert_eq!(lines.lines().count(), 35);
    for case in lines.lines().map(|line| serde_json::from_str::<Case>(line).unwrap()) {
        let has_tools = !case.tools.is_empty() && case.tool_choice != "none";
        let markup = Markup {
            calls_come_first: false,
            prompt_opens_think: Some(case.prompt_opens_think),
            tools: has_tools.then(|| Arc::new(Schemas::new(&case.tools))),
            single_call: false,
        };
        let close = if case.engine_finish == "stop" { Close::EndToken } else { Close::Cut };
        let turn = parse(&markup, &[], &case.output, close);
        let calls = turn.calls.iter().map(|call| {
            let arguments: Value = call.arguments.parse().unwrap();
            serde_json::json!({"name": call.name, "arguments": arguments})
        });
        let calls: Value = calls.collect();
        // As text, so that the order of keys counts.
        assert_eq!(calls.to_string(), case.expected["tool_calls"].to_string(), "{}", case.id);
        assert_eq!(turn.reasoning.as_deref(), case.expected["reasoning"].as_str(), "{}", case.id);
        assert_eq!(turn.content.as_deref(), case.expected["content"].as_str(), "{}", case.id);
    }
}

#[test]
fn reasoning_ends_at_its_tag_or_at_a_call_that_ends_the_turn() {
    let run = |opens, text, close| parse(&markup(opens, STRING_S), &[], &tagged(text), close);
    check(run(false, " \n^a|b|", Close::EndToken), "a", "b|", &[]);
    check(run(false, "\n|\n", Close::EndToken), "", "\n", &[]);
    check(run(true, "\n|^", Close::EndToken), "\n", "^", &[]);
    check(run(true, "a[ b [f] c", Close::EndToken), "a[ b ", " c", &["{}"]);
    check(run(true, "a[f]", Close::Cut), "a[f]", "", &[]);
    check(run(true, "a[f(s)=|;]", Close::EndToken), "a[f(s)=", ";]", &[]);
}

#[test]
fn a_malformed_call_is_content_and_a_cut_one_is_dropped() {
    let run = |text: &str, close| parse(&markup(false, STRING_S), &[], &tagged(text), close);
    let long_name = format!("[{}]", "f".repeat(129));
    for text in [" [g(s)x;] ", "[f(k=x;]", "[f(k)=x]", "[f(s)", "[f", "[]", "[f g]", &long_name] {
        check(run(text, Close::EndToken), "", text, &[]);
    }
    check(run("[f(k=x;][f(n)=1;]\n", Close::EndToken), "", "[f(k=x;]", &[r#"{"n": 1}"#]);
    check(run("\n[ f ( s ) =x; (n)] [f(s)=y; ", Close::Cut), "", "", &[r#"{"s": "x"}"#]);
    check(run("[f(s)=y; ", Close::EndToken), "", "", &[r#"{"s": "y"}"#]);
}

#[test]
fn stop_strings_count_only_after_the_reasoning_and_cut_a_call() {
    let run = |text| parse(&markup(true, STRING_S), &["END"], &tagged(text), Close::EndToken);
    check(run("END|aENDb"), "END", "a", &[]);
    check(run("|[f][f(s)=x;END]"), "", "", &["{}"]);
}

#[test]
fn a_single_call_ends_the_turn() {
    let markup = Markup { single_call: true, ..markup(false, STRING_S) };
    check(parse(&markup, &[], &tagged("a[f]b[f(n)=1;]"), Close::EndToken), "", "a", &["{}"]);
}

#[test]
fn a_string_is_sent_as_it_comes() {
    let (mut parser, mut out) =
        (Parser::new(&markup(false, STRING_S), StopStrings::default()), Vec::new());
    parser.push(&tagged("[f(s)=a\n</arg"), &mut out);
    assert_eq!(out, [Piece::CallStart("f".into()), Piece::Arguments(r#"{"s": "a\n"#.into())]);
}

#[test]
fn a_value_takes_its_type_from_the_schema() {
    let deep = "(".repeat(200);
    for (schema, text, json) in [
        ("{}", r#" {"a":["\u00e9", 1.50]}"#, r#"{"a": ["é", 1.50]}"#),
        ("{}", r#""a""#, r#""a""#),
        ("{}", "True", r#""True""#),
        (r#"{"type": ["string", "integer"]}"#, "1.5", r#""1.5""#),
        (r#"{"type": ["string", "number"]}"#, " 1 ", "1"),
        (r#"{"type": ["string", "null"]}"#, r#""a""#, r#""\"a\"""#),
        (r#"{"enum": ["a", null]}"#, "null", "null"),
        (r#"{"const": "1"}"#, "1", r#""1""#),
        (r#"{"allOf": [{"type": ["string", "null"]}, {"type": "string"}]}"#, "null", r#""null""#),
        (r##"{"$ref": "#/$defs/cycle"}"##, "1", r#""1""#),
        (r##"{"$ref": "#/$defs/absent"}"##, "1", "1"),
        (r##"{"$ref": "#"}"##, "{1: (2,), 'b': (-.5),}", r#"{"1": [2], "b": -0.5}"#),
        (r#"{"type": "array"}"#, r"['\x41\'\d', 0x1_0, None]", r#"["A'\\d", 16, null]"#),
        (r#"{"type": "number"}"#, "-Infinity", r#""-Infinity""#),
        (r#"{"type": "integer"}"#, "007", r#""007""#),
        (r#"{"type": "array"}"#, &deep, &format!("\"{deep}\"")),
    ] {
        let cycle = r##"{"anyOf": [{"type": "string"}, {"$ref": "#/$defs/cycle"}]}"##;
        for holder in [
            format!(r#""properties": {{"k": {schema}}}"#),
            format!(r#""additionalProperties": {schema}"#),
        ] {
            let parameters =
                format!(r#"{{"type": "object", {holder}, "$defs": {{"cycle": {cycle}}}}}"#);
            let call = tagged("[f(k)=") + text + &tagged(";]");
            let turn = parse(&markup(false, &parameters), &[], &call, Close::EndToken);
            check(turn, "", "", &[&format!(r#"{{"k": {json}}}"#)]);
        }
    }
}

#[test]
fn only_the_prompts_last_turn_can_leave_a_block_open() {
    assert!(leaves_think_open("<assistant>\n<think>\n", false));
    assert!(!leaves_think_open("<user><assistant><think></user>\n<assistant></think>", false));
    assert!(leaves_think_open("<assistant><think>So", true));
    assert!(!leaves_think_open("<assistant><think></think>Write <think>", true));
}

#[test]
fn random_text_parses_alike_however_it_is_split() {
    let parts = [
        "[f", "[f(s)=", "[f(n)=", ";]", ";(s)=", "[", "]", "(", ")", "=", ";", "^", "|", "<", "</",
        "</arg_", " ", "\n", "s", "1", "é", "\"", "'", "\\", "{", "}", ":", "E", "ND", "🌊",
    ];
    let (mut random, mut calls) = (fastrand::Rng::with_seed(4), 0);
    for _ in 0..1500 {
        let text: String = (0..random.usize(..12)).filter_map(|_| random.choice(parts)).collect();
        let markup = Markup { single_call: random.bool(), ..markup(random.bool(), STRING_S) };
        let close = if random.bool() { Close::EndToken } else { Close::Cut };
        calls += parse(&markup, &["END"], &tagged(&text), close).calls.len();
    }
    assert!(calls > 20, "{calls}");
}

#[test]
fn json_that_quotes_a_call_is_content() {
    let markup = Markup { calls_come_first: true, ..markup(true, STRING_S) };
    let quoted = r#"["<tool_call>f</tool_call>"]"#;
    let turn = parse(&markup, &[], &format!("</think>{quoted}"), Close::EndToken);
    assert_eq!((turn.content.as_deref(), turn.calls.len()), (Some(quoted), 0));
    let turn = parse(&markup, &[], "</think><tool_call>f</tool_call>", Close::EndToken);
    assert_eq!((turn.content, turn.calls.len()), (None, 1));
}

#[test]
fn the_next_prompt_starts_with_the_last_one_and_its_answer() {
    let template = ChatTemplate::new(ChatTemplate::LAGUNA, Vec::new()).unwrap();
    for (thinking, answer) in [(true, "Hm.</think>Four."), (false, "Four.")] {
        let mut chat = Chat::new(vec![Message::text("user", "2 + 2?")]);
        chat.set_thinking(thinking);
        let first = template.render(&chat, date()).unwrap();
        chat.messages.push(Turn::message(&first, answer));
        let second = template.render(&chat, date()).unwrap();
        assert!(second.starts_with(&format!("{first}{answer}</assistant>")), "{second}");
    }
}

#[test]
fn a_section_follows_from_the_end_of_the_prompt_and_the_tags_since() {
    use Section::{Content, Reasoning, ToolCall};
    for (prompt, answer, section) in [
        ("<assistant>^", "", Reasoning),
        ("<assistant>^So", " far", Reasoning),
        ("<user>^</user><assistant>|", "", Content),
        ("<assistant>", "^a", Reasoning),
        ("<assistant>^", "a|Write ^", Content),
        ("<assistant>^", "a|[f", ToolCall),
        ("<assistant>|", "[f(s)=];", ToolCall),
        ("<assistant>|", "[f(s)=x;]", Content),
        ("<assistant>|", "[ is a tag", Content),
    ] {
        let mut reader = SectionReader::after(&tagged(prompt));
        tagged(answer).split_inclusive(|_| true).for_each(|character| reader.push(character));
        assert_eq!(reader.section(), section, "{prompt}{answer}");
    }
}
