//! Slips in a call's markup, and what only looks like one. Each text is tried at every split.

use std::sync::Arc;

use serde::Deserialize;
use serde_json::{Value, json};

use super::ahead::Pending;
use super::tests::{markup, parse, tagged};
use super::*;
use crate::template::Tool;
use crate::test_data::committed;
use crate::text::StopStrings;

const F: &str = r#"{"properties": {"s": {"type": "string"}, "n": {"type": "integer"}}}"#;

fn run(text: &str, close: Close) -> Turn {
    parse(&markup(false, F), &[], &tagged(text), close)
}

fn arguments(turn: &Turn) -> Vec<&str> {
    turn.calls.iter().map(|call| call.arguments.as_str()).collect()
}

#[test]
fn the_committed_slips_are_repaired() {
    #[derive(Deserialize)]
    struct Slip {
        id: String,
        tools: Vec<Tool>,
        output: String,
        tool_calls: Value,
    }
    let lines = std::fs::read_to_string(committed("requests/slips.jsonl")).unwrap();
    assert_eq!(lines.lines().count(), 8);
    for slip in lines.lines().map(|line| serde_json::from_str::<Slip>(line).unwrap()) {
        let tools = Some(Arc::new(Schemas::new(&slip.tools)));
        // In a think block that is never closed, too.
        for prompt_opens_think in [Some(false), Some(true)] {
            let markup = Markup { tools: tools.clone(), prompt_opens_think, ..Markup::default() };
            let turn = parse(&markup, &[], &slip.output, Close::EndToken);
            let calls = turn.calls.iter().map(|call| {
                json!({"name": call.name, "arguments": call.arguments.parse::<Value>().unwrap()})
            });
            assert_eq!(calls.collect::<Value>(), slip.tool_calls, "{}", slip.id);
            assert_eq!((turn.reasoning, turn.content), (None, None), "{}", slip.id);
        }
    }
}

#[test]
fn any_one_tag_may_be_doubled_missing_or_the_wrong_one_of_its_pair() {
    let call = ["[", "f", "(", "s", ")", "=", "a b", ";", "(", "n", ")", "=", "5", ";", "]"];
    let partners = [("[", "]"), ("]", "["), ("(", ")"), (")", "("), ("=", ";"), (";", "=")];
    for gap in ["", "\n"] {
        for (at, tag) in call.into_iter().enumerate() {
            let Some((_, partner)) = partners.into_iter().find(|it| it.0 == tag) else { continue };
            for slip in [&tag.repeat(2), "", partner] {
                let element = |(index, part): (usize, &str)| {
                    let gap = if ["f", ")", ";", "]"].contains(&part) { gap } else { "" };
                    [if index == at { slip } else { part }, gap].concat()
                };
                let text: String = call.into_iter().enumerate().map(element).collect();
                for (next, count) in [("", 1), ("[f(s)=a b;(n)=5;]", 2)] {
                    let turn = run(&format!("{text}{next}"), Close::EndToken);
                    assert_eq!(
                        arguments(&turn),
                        [r#"{"s": "a b", "n": 5}"#].repeat(count),
                        "{text}{next}"
                    );
                    assert_eq!(turn.content, None, "{text}{next}");
                }
            }
        }
    }
}

#[test]
fn other_slips_are_repaired() {
    for text in [
        "[f(s)=x];",
        "[f(s)x]",
        "[f(s)(x;]",
        "[f(s)(x)]",
        "[f(s)=x)]",
        "[f(s;=x;]",
        "[f=s)=x;]",
        "[f;(s)=x;]",
        "[f s) x;]",
        "[f(s)=x</arg_value]",
        "[f< arg_key >s</ arg_key>=x</arg_value >]",
        r#"[f {"s": "x"}"#,
        r#"[f={"s": "x"};]"#,
        r#"[f{'s': 'x'}]"#,
        r#"[f{"arguments": {"s": "x"}}]"#,
        r#"[{"parameters": {"s": "x"}, "name": "f"}]"#,
        r#"[{"name": "f", "s": "x"}]"#,
        r#"[{"type": "function", "function": {"name": "f", "arguments": "{\"s\": \"x\"}"}}]"#,
        "[\n```json\n{\"name\": \"f\", \"input\": {\"s\": \"x\"}}\n```\n]",
    ] {
        let turn = run(text, Close::EndToken);
        assert_eq!((arguments(&turn), &turn.content), (vec![r#"{"s": "x"}"#], &None), "{text}");
    }
    let turn = run(r#"[f{"n": 12345678901234567890123, "s": "];"}]"#, Close::EndToken);
    assert_eq!(arguments(&turn), [tagged(r#"{"n": 12345678901234567890123, "s": "];"}"#)]);
}

#[test]
fn punctuation_after_a_pair_and_two_slips_in_a_row_stay_out_of_the_values() {
    for text in [
        "[f(s)=x;, (n)=5;]",
        "[f(s)=x;>(n)=5;.]",
        "[f(s)=x;,\n(n)5;,]",
        "[f(s)=x(n)5;]",
        "[f(s)=x(n) 5]",
        "[f(s)=x(n))=5;]",
        "[f(s)=x(n)(5;]",
        "[f(s)=x(n;5;]",
        "[f\n(s)\n=x\n(n)\n5;\n]",
        "[f(n)=5(s)x;]",
    ] {
        let turn = run(text, Close::EndToken);
        let found: Vec<Value> = arguments(&turn).iter().map(|it| it.parse().unwrap()).collect();
        assert_eq!((found, turn.content), (vec![json!({"s": "x", "n": 5})], None), "{text}");
    }
    // The value could end at more than one place.
    for text in ["[f(s)=x; and (n)=5;]", "[f(s)=x; done]", "[f(s)=x n)=5;]"] {
        let turn = run(text, Close::EndToken);
        assert_eq!((turn.content, turn.calls), (Some(tagged(text)), vec![]));
    }
}

#[test]
fn a_value_that_is_never_closed_ends_with_its_call_at_the_end_of_a_line() {
    let (x, y) = (r#"{"s": "x"}"#, r#"{"s": "y"}"#);
    for (text, calls, content) in [
        ("[f(s)=x]\nSo 1 < 2.", vec![x], "\nSo 1 < 2."),
        ("[f(s)=x]\nNow.\n[f(s)=y;]", vec![x, y], "\nNow.\n"),
        ("[f(s)=x]\nNow.\n[f(s)=y]\nSo.", vec![x, y], "\nNow.\n\nSo."),
    ] {
        let turn = run(text, Close::EndToken);
        assert_eq!((arguments(&turn), turn.content.as_deref()), (calls, Some(content)), "{text}");
        assert_eq!(run(text, Close::Cut).calls, [], "{text}");
    }
    for value in ["x]\nSo.", "x]\nNow.\n[f(s)=y;]", "x]\nNow.\n[f(s)=y;]\nSo."] {
        let expected = format!(r#"{{"s": {}}}"#, json!(tagged(value)));
        assert_eq!(arguments(&run(&format!("[f(s)={value};]"), Close::EndToken)), [expected]);
    }

    let (mut parser, mut out) = (Parser::new(&markup(false, F), StopStrings::default()), vec![]);
    parser.push(&tagged(&format!("[f(s)=x]\n{}end", "y".repeat(8192))), &mut out);
    assert!(matches!(out.last(), Some(Piece::Arguments(sent)) if sent.ends_with("end")));
}

#[test]
fn a_slip_round_a_name_that_is_not_offered_is_content() {
    for text in [
        "[g(s))=x;]",
        "[g(s)=x]",
        "[f(k))=x;]",
        "[f((k)=x;]",
        "[f(k)x;]",
        "[f(s)x=y;]",
        "g(s)=x;]",
        "fs is a word",
        r#"[g{"s": "x"}]"#,
        r#"[f{"k": "x"}]"#,
        r#"[{"name": "g", "arguments": {}}]"#,
        r#"[{"name": "f", "arguments": {"k": 1}}]"#,
        r#"[f{"name": "g", "arguments": {}}]"#,
    ] {
        let turn = run(text, Close::EndToken);
        assert_eq!((turn.content, turn.calls), (Some(tagged(text)), vec![]));
    }
}

#[test]
fn a_call_that_the_model_did_not_finish_is_not_completed() {
    for text in [
        "[f(s)=x",
        "[f(s)x",
        "[f(s)=x)",
        "[f(s)=x(n)=",
        "[f(s)=x] y",
        r#"[f{"s": "x""#,
        "[f(s)=a [f(s)=x]",
        "[f(s)=a [f(s)=x;]",
        "[f(s)=a][g(s)=x;]",
        "[f(s)=a] so [f(s)=x;]",
    ] {
        assert_eq!(run(text, Close::EndToken).calls, [], "{text}");
    }
    for text in ["[f(s)=x]", "[f(s)=x;;", r#"[f{"s": "x"}"#, "[f(s)=x;[f"] {
        assert_eq!(run(text, Close::Cut), Turn::default(), "{text}");
    }
}

#[test]
fn a_value_with_examples_of_calls_is_data_and_is_sent_as_it_comes() {
    for value in [
        "a [f(s)=x;] b",
        "[f(s)=x;(n)=1;][g(k)=y;]",
        "[f(s)=x][f(s)=y(n)=1;]\n[f(s)x;]",
        "[f(s)=[f(s)=x;];(n)=1;]",
        r#"[{"name": "f"}][f(s)=x;]"#,
        r"[f\n(s)\n=x;\n]",
        "the tags [ and ( and = open",
        "a] b; c(n) d(s)=e(k)=",
        "[f(s)",
        "ends with ]",
        "echo '(n)' ';', (n)x, (n)5 6",
        "the tags ;, ( and ;.",
    ] {
        for (rest, json) in [(";]", ""), (";(n)=2;]", r#", "n": 2"#)] {
            let turn = run(&format!("[f(s)={value}{rest}"), Close::EndToken);
            let expected = format!(r#"{{"s": {}{json}}}"#, json!(tagged(value)));
            assert_eq!((arguments(&turn), &turn.content), (vec![&*expected], &None), "{value}");
        }
        let (mut parser, mut out) =
            (Parser::new(&markup(false, F), StopStrings::default()), vec![]);
        parser.push(&tagged(&format!("[f(s)={value} and so on")), &mut out);
        let sent = format!(r#"{{"s": {}"#, json!(tagged(value) + " and so on"));
        assert_eq!(out[1..], [Piece::Arguments(sent.strip_suffix('"').unwrap().to_owned())]);
    }
}

#[test]
fn random_slips_parse_alike_however_they_are_split() {
    let parts = [
        "[f",
        "[f(s)=",
        "[f\n(s)\n=",
        "(n)=",
        "[",
        "]",
        "(",
        ")",
        "=",
        ";",
        "f",
        "s",
        "n",
        " ",
        "\n",
        "</arg_value",
        "x",
        r#"{"s": "x"}"#,
        r#"{"name": "f"}"#,
        "\"",
        "|",
        "5",
        "]\n",
        "é",
    ];
    let (mut random, mut calls) = (fastrand::Rng::with_seed(5), 0);
    for _ in 0..1500 {
        let text: String = (0..random.usize(..9)).filter_map(|_| random.choice(parts)).collect();
        let text = tagged(&format!("{}{text}", random.choice(&parts[..5]).unwrap()));
        let close = if random.bool() { Close::EndToken } else { Close::Cut };
        calls += parse(&markup(random.bool(), F), &[], &text, close).calls.len();
    }
    assert!(calls > 50, "{calls}");
}

#[test]
fn a_run_of_white_space_is_not_read_again_for_each_token() {
    let (mut pending, mut read) = (Pending(tagged("[")), 0);
    for token in [" ", "\n"].repeat(5000).into_iter().chain(["f"]) {
        if let Some(text) = pending.with(token, None) {
            read += text.len();
            pending.0 = text;
        }
    }
    assert!((10_000..10_100).contains(&read), "{read}");
}
