//! What a tool's schema holds its calls to, and what becomes of one that cannot be enforced.

use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use serde_json::{Value, json};

use super::tests::{Case, model, request, strict_format};
use crate::test_data::{MadeUpHost, date};
use crate::{ChatError, ChatErrorKind, ChatRequest, Model, ToolChoice};
use crate::{Compilation, Grammar, GrammarError, Host};

fn plain_model() -> Model {
    model(MadeUpHost::new(), "")
}

fn tool(name: &str, strict: bool, parameters: Value) -> Value {
    json!({"function": {"name": name, "strict": strict, "parameters": parameters}})
}

/// Of one required argument, `k`.
fn holding(property: &Value) -> Value {
    json!({"type": "object", "properties": {"k": property}, "required": ["k"]})
}

fn call(name: &str, pairs: &[(&str, &str)]) -> String {
    let pair =
        |(key, value): &(_, _)| format!("<arg_key>{key}</arg_key><arg_value>{value}</arg_value>");
    format!("<tool_call>{name}{}</tool_call>", pairs.iter().map(pair).collect::<String>())
}

fn forced(model: &Model, strict: bool, parameters: Value) -> Result<Case, ChatError> {
    Case::of(model, &request(&json!([tool("f", strict, parameters)]), ToolChoice::Required))
}

impl Case {
    fn allows_call(&self, name: &str, pairs: &[(&str, &str)]) -> bool {
        self.allows(&["</think>", &call(name, pairs)])
    }
}

#[test]
fn a_strict_value_follows_each_keyword_and_is_read_back_as_it_was_meant() {
    let example = format!("a\n{}\nb", call("g", &[("x", "1"), ("y", "2")]));
    let point =
        json!({"type": "object", "properties": {"x": {"type": "integer"}}, "required": ["x"]});
    let tags = r#"["</arg_value></tool_call>"]"#;
    let model = plain_model();
    for (property, good, bad) in [
        (
            json!({"type": "string"}),
            vec![json!(example), json!("a</tool_call><tool_call>f</tool_call>")],
            vec![],
        ),
        (
            json!({"type": "string", "pattern": r"^\d+/[a-c]$"}),
            vec![json!("12/a")],
            vec!["12/d", "x1/a", "1/ab"],
        ),
        (json!({"type": "string", "pattern": "b+"}), vec![json!("a\nbc")], vec!["ac"]),
        (
            json!({"type": "string", "minLength": 2, "maxLength": 3}),
            vec![json!("éé")],
            vec!["a", "abcd"],
        ),
        (
            json!({"type": "string", "enum": ["a", "bb"], "minLength": 2}),
            vec![json!("bb")],
            vec!["a"],
        ),
        (
            json!({"type": "string", "format": "date"}),
            vec![json!("2024-02-29")],
            vec!["2023-02-29", "today"],
        ),
        (
            json!({"type": "string", "format": "date-time"}),
            vec![json!("2023-12-31T23:59:00+01:00")],
            vec!["2023-12-31"],
        ),
        (json!({"type": "string", "format": "duration"}), vec![json!("P1DT2H")], vec!["P"]),
        (json!({"type": "string", "format": "email"}), vec![json!("a.b@c.org")], vec!["a@"]),
        (json!({"type": "string", "format": "hostname"}), vec![json!("a-b.example")], vec!["-a"]),
        (
            json!({"type": "string", "format": "ipv4"}),
            vec![json!("10.0.0.255")],
            vec!["10.0.0.256"],
        ),
        (
            json!({"type": "string", "format": "ipv6"}),
            vec![json!("fe80::1"), json!("::")],
            vec!["1::2::3"],
        ),
        (json!({"type": "string", "format": "uri"}), vec![json!("file:///a%20b#c")], vec!["a b"]),
        (
            json!({"type": "string", "format": "uuid"}),
            vec![json!("01234567-89ab-cdef-0123-456789abcdef")],
            vec!["1"],
        ),
        (json!({"type": "string", "minLength": 1000}), vec![json!("é".repeat(1000))], vec!["a"]),
        (json!({"$ref": "#/$defs/a%20mode"}), vec![json!("on")], vec!["up"]),
        (
            json!({"anyOf": [{"$ref": "#/$defs/a%20mode"}, {"type": "null"}]}),
            vec![json!("on"), json!(null)],
            vec!["up"],
        ),
        (
            json!({"oneOf": [{"const": "auto"}, {"type": "integer", "minimum": 1}]}),
            vec![json!("auto"), json!(2)],
            vec!["0", "x"],
        ),
        (json!({"type": ["string", "integer"]}), vec![json!("3rd"), json!(3)], vec![]),
        (
            json!({"anyOf": [{"type": "string"}, {"const": true}]}),
            vec![json!(true), json!("falser")],
            vec![" false"],
        ),
        (
            json!({"anyOf": [{"type": "string"}, point]}),
            vec![json!("x"), json!({"x": 1})],
            vec![r#"{"y": 1}"#],
        ),
        (
            json!({"type": "array", "items": {"$ref": "#/properties/k"}}),
            vec![json!([[], [[]]])],
            vec!["[1]"],
        ),
        (
            json!({"type": "array", "items": {"type": "string"}}),
            vec![tags.parse().unwrap()],
            vec!["[1]"],
        ),
        (
            json!({"type": "array", "prefixItems": [{"const": 1}], "additionalItems": false}),
            vec![json!([1])],
            vec!["[2]"],
        ),
        (
            json!({"$schema": "http://json-schema.org/draft-04/schema#", "const": 1}),
            vec![json!(1)],
            vec!["2"],
        ),
    ] {
        let mut parameters = holding(&property);
        parameters["$defs"] = json!({"a mode": {"enum": ["on", "off"]}});
        let case = forced(&model, true, parameters).unwrap_or_else(|it| panic!("{property}: {it}"));
        for value in good {
            let text = value.as_str().map_or(value.to_string(), str::to_owned);
            assert!(case.allows_call("f", &[("k", &text)]), "{property} {text}");
            let turn = case.parse(&format!("</think>{}", call("f", &[("k", &text)])));
            let arguments = turn.calls.iter().map(|it| it.arguments.parse::<Value>().unwrap());
            assert_eq!(arguments.collect::<Vec<_>>(), [json!({"k": value})]);
        }
        for text in bad {
            assert!(!case.allows_call("f", &[("k", text)]), "{property} {text}");
        }
    }
}

fn shapes() -> Value {
    let shape = |kind: &str, size: &str| {
        let properties = json!({"kind": {"const": kind}, size: {"type": "integer"}});
        json!({"type": "object", "properties": properties, "required": ["kind", size]})
    };
    json!({
        "oneOf": [{"$ref": "#/$defs/disc"}, {"$ref": "#/$defs/square"}],
        "$defs": {"disc": shape("disc", "radius"), "square": shape("square", "side")},
    })
}

#[test]
fn the_top_of_a_schema_may_be_composed_or_open() {
    let model = plain_model();
    let case = forced(&model, true, shapes()).unwrap();
    assert!(case.allows_call("f", &[("kind", "disc"), ("radius", "1")]));
    assert!(case.allows_call("f", &[("kind", "square"), ("side", "1")]));
    assert!(!case.allows_call("f", &[("kind", "disc"), ("side", "1")]));

    let open =
        json!({"properties": {"k": {"const": "a"}}, "additionalProperties": {"type": "integer"}});
    let case = forced(&model, true, open).unwrap();
    assert!(case.allows_call("f", &[("k", "a"), ("kk", "1")]));
    assert!(!case.allows_call("f", &[("m", "x")]) && !case.allows_call("f", &[("k", "1")]));

    let many: Value = (0..999).map(|key| (format!("k{key}"), json!({"enum": ["a"]}))).collect();
    let case =
        forced(&model, true, json!({"properties": many, "additionalProperties": true})).unwrap();
    assert!(case.allows_call("f", &[("k299", "a")]) && !case.allows_call("f", &[("k299", "b")]));
}

#[test]
fn only_what_cannot_be_enforced_is_relaxed_and_a_strict_tool_is_refused_for_it() {
    let model = plain_model();
    for (property, good, bad, cause) in [
        (json!({"type": "string", "pattern": "^(?!a)", "maxLength": 2}), "ab", "abc", "look"),
        (json!({"type": "string", "format": "colour", "maxLength": 2}), "ab", "abc", "colour"),
        (json!({"type": "array", "uniqueItems": true}), "[1, 1]", "1", "uniqueItems"),
        (json!({"type": "integer", "not": {"const": 1}}), "1", "x", "not"),
        (json!({"oneOf": [{"type": "integer"}, {"type": "number"}]}), "1", "x", "`oneOf`"),
        (json!({"type": "integer", "$ref": "#/absent"}), "1", "x", "absent"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "7", "x", "'k' is unsatisfiable"),
    ] {
        let mut parameters = holding(&property);
        parameters["properties"]["mode"] = json!({"enum": ["on"]});
        let case = forced(&model, false, parameters.clone()).unwrap();
        assert!(case.allows_call("f", &[("k", good), ("mode", "on")]), "{property}");
        assert!(!case.allows_call("f", &[("k", good), ("mode", "up")]), "{property}");
        assert!(!case.allows_call("f", &[("k", bad)]) && !case.allows_call("f", &[]), "{property}");

        let tools = json!([tool("other", false, json!({})), tool("f", true, parameters)]);
        let error = Case::of(&model, &request(&tools, ToolChoice::Auto)).err().unwrap();
        assert_eq!((&*error.param, error.kind), ("tools", ChatErrorKind::Invalid));
        assert!(
            error.message.contains("`f`") && error.message.contains(cause),
            "{}",
            error.message
        );
    }
    let patterns = json!({"patternProperties": {"^a": true}, "additionalProperties": false});
    for parameters in [json!({"type": "string"}), json!({"$ref": "#/absent"}), patterns] {
        assert!(forced(&model, false, parameters).unwrap().allows_call("f", &[("any", "x")]));
    }
}

#[test]
fn a_strict_format_takes_a_one_of_only_if_its_branches_are_disjoint() {
    let model = plain_model();
    let case = |schema| {
        let format = Some(strict_format(schema));
        Case::of(&model, &ChatRequest { format, ..request(&json!([]), ToolChoice::Auto) })
    };
    let range = |least, most| json!({"type": "integer", "minimum": least, "maximum": most});
    for (schema, good, bad) in [
        (shapes(), r#"{"kind": "disc", "radius": 1}"#, r#"{"kind": "disc"}"#),
        (json!({"oneOf": [range(1, 2), range(4, 5)]}), "4", "3"),
        (json!({"oneOf": [{"const": 1}, {"const": 2}]}), "2", "3"),
    ] {
        let case = case(schema).unwrap();
        assert!(case.allows(&["</think>", good]) && !case.allows(&["</think>", bad]), "{good}");
    }
    for branches in
        [json!([range(1, 2), range(2, 3)]), json!([{"required": ["a"]}, {"required": ["b"]}])]
    {
        let error = case(json!({"oneOf": branches})).err().unwrap();
        assert!(error.message.contains("several branches of a `oneOf`"), "{error}");
    }
}

fn switches() -> Value {
    let mode = holding(&json!({"enum": ["on", "off"]}));
    let text = holding(&json!({"type": "string"}));
    json!([tool("set", true, mode.clone()), tool("setup", false, mode), tool("write", false, text)])
}

#[test]
fn under_auto_only_a_call_of_a_strict_tool_is_held() {
    let case = Case::of(&plain_model(), &request(&switches(), ToolChoice::Auto)).unwrap();
    let (good, bad) = (call("set", &[("k", "on")]), call("set", &[("k", "up")]));
    let unclosed = "<tool_call>write<arg_key>k</arg_key><arg_value>a</tool_call>";
    for (answer, is_allowed) in [
        ("Just text, with <tool_call> in it.".to_owned(), true),
        (format!("So.{good} And {good}"), true),
        (call("setup", &[("k", "up")]) + &call("unknown", &[]), true),
        (call("write", &[("k", &format!("{bad} and {bad}"))]) + &good, true),
        (format!("So.{bad}"), false),
        (format!("{good}{bad}"), false),
        (format!("{unclosed}{bad}"), false),
        (format!("<tool_call>{bad}"), false),
        (call("\n set", &[("k", "up")]), false),
        (call("set", &[]), false),
        (r#"<tool_call>{"name": "set", "arguments": {"k": "up"}}</tool_call>"#.to_owned(), false),
    ] {
        assert_eq!(case.allows(&["</think>", &answer]), is_allowed, "{answer}");
    }
    assert!(!case.allows(&["</think><tool", "_call>", &bad["<tool_call>".len()..]]));
    assert!(case.allows(&["Hm."]) && !case.allows(&[&bad]) && case.allows(&[&bad, "</think>"]));
    // What the guide does not see as a call is none.
    for text in [bad.clone(), format!("</think>{}", &bad["<tool_call>".len()..])] {
        assert_eq!(case.parse(&text).calls, []);
    }
}

#[test]
fn only_the_allowed_tools_can_be_called() {
    let model = plain_model();
    let allowing = |names: &[&str], choice| {
        let allowed_tools = Some(names.iter().map(|&name| name.to_owned()).collect());
        ChatRequest { allowed_tools, ..request(&switches(), choice) }
    };
    for (choice, is_free) in [(ToolChoice::Auto, true), (ToolChoice::Required, false)] {
        let case = Case::of(&model, &allowing(&["setup"], choice)).unwrap();
        assert!(case.allows_call("setup", &[("k", "on")]));
        for name in ["set", "write", "setups", "unknown"] {
            assert!(!case.allows_call(name, &[("k", "on")]), "{name}");
        }
        assert_eq!(case.allows(&["</think>Text."]), is_free);
    }
    let free = json!([tool("f", false, json!({}))]);
    let all = ChatRequest {
        allowed_tools: Some(vec!["f".to_owned()]),
        ..request(&free, ToolChoice::Auto)
    };
    let case = Case::of(&model, &all).unwrap();
    assert!(case.allows_call("f", &[("any", "x")]) && !case.allows_call("g", &[]));
    let error = allowing(&["setup", "absent"], ToolChoice::Auto).generation(&model).err().unwrap();
    assert!(error.param == "tool_choice" && error.message.contains("`absent`"), "{error}");
    assert!(allowing(&[], ToolChoice::Auto).generation(&model).unwrap().markup.tools.is_none());
    assert!(allowing(&[], ToolChoice::Required).generation(&model).is_err());
}

/// Gives up its first compilation, and counts them all.
#[derive(Default)]
struct LoadedHost(AtomicUsize);

impl Host for LoadedHost {
    fn now(&self) -> Duration {
        Duration::ZERO
    }

    fn date(&self) -> jiff::ZonedDateTime {
        date()
    }

    fn compile(&self, compilation: Compilation) -> Result<Grammar, GrammarError> {
        match self.0.fetch_add(1, Ordering::Relaxed) {
            0 => Err(GrammarError::TooSlow(Duration::from_secs(5))),
            _ => compilation(),
        }
    }
}

#[test]
fn many_tools_keep_their_schemas_which_are_compiled_once_and_never_relaxed_for_time() {
    let host = Arc::new(LoadedHost::default());
    let model = model(host.clone(), "");
    let small = |index| {
        let mut parameters = holding(&json!({"enum": [format!("v{index}")]}));
        parameters["properties"]["path"] = json!({"type": "string"});
        parameters["properties"]["n"] = json!({"type": "integer"});
        tool(&format!("t{index}"), false, parameters)
    };
    let request = request(&(0..400).map(small).collect(), ToolChoice::Required);
    let error = Case::of(&model, &request).err().unwrap();
    assert!(error.message.contains("did not compile within 5s"), "{error}");
    for _ in 0..2 {
        let case = Case::of(&model, &request).unwrap();
        assert!(
            case.allows_call("t29", &[("k", "v29")]) && !case.allows_call("t299", &[("k", "v29")])
        );
        assert_eq!(host.0.load(Ordering::Relaxed), 401);
    }
}
