//! Tests from the JSON of a conversation to the text of its prompt.

use super::*;
use crate::error::ChatError;
use crate::test_data::date;

const BOS: &str = "\u{3008}|EOS|\u{3009}";

#[derive(serde::Deserialize)]
struct Sent {
    messages: Vec<Message>,
    #[serde(default)]
    tools: Vec<Tool>,
    variables: Option<Json>,
    #[serde(default)]
    continues: bool,
}

fn render(source: &str, json: &str) -> Result<String, ChatError> {
    let Sent { messages, tools, variables, continues } = serde_json::from_str(json).unwrap();
    let variables = variables.map_or(Vec::new(), |json| json.entries().unwrap());
    let ending = if continues { Ending::InsideLastMessage } else { Ending::NewTurn };
    let chat = Chat { messages, tools, variables, ending };
    ChatTemplate::new(source, Vec::new()).unwrap().render(&chat, date())
}

/// Renders `source` with the variable `x` set to the JSON `x`.
fn evaluate(source: &str, x: &str) -> String {
    let messages = r#""messages": [{"role": "user"}]"#;
    render(source, &format!(r#"{{{messages}, "variables": {{"x": {x}}}}}"#)).unwrap()
}

#[test]
fn the_built_in_template_writes_a_tool_round_trip() {
    let request = r#"{
        "tools": [{"function": {"parameters": {"b": 1, "a": "<é>"}, "name": "add"}}],
        "messages": [
            {"role": "system", "content": "One."},
            {"role": "developer", "content": [{"type": "text", "text": "Two. "}]},
            {"role": "user", "content": [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]},
            {"role": "assistant", "content": null, "reasoning_content": "Hm.", "tool_calls": [
                {"function": {"name": "add", "arguments": "{\"items\": [1,2.50], \"to\": \"x\"}"}},
                {"function": {"name": "add", "arguments": "{\"cut"}}]},
            {"role": "tool", "content": "3.5"}]}"#;
    let prompt = render(ChatTemplate::LAGUNA, request).unwrap();
    assert!(prompt.starts_with(&format!("{BOS}<system>One.\n\nTwo.\n\n### Tools\n\n")), "{prompt}");
    assert_eq!(
        prompt.split_once("<available_tools>\n").unwrap().1,
        concat!(
            r#"{"type": "function", "function": {"name": "add", "description": null, "#,
            r#""parameters": {"b": 1, "a": "<é>"}}}"#,
            "\n</available_tools></system>\n<user>a\nb</user>\n<assistant><think>Hm.</think>",
            "<tool_call>add<arg_key>items</arg_key><arg_value>[1, 2.5]</arg_value>",
            "<arg_key>to</arg_key><arg_value>x</arg_value></tool_call><tool_call>add</tool_call>",
            "</assistant>\n<tool_response>3.5</tool_response>\n<assistant><think>"
        )
    );
}

#[test]
fn a_continued_message_is_cut_as_the_template_leaves_it() {
    let request = r#"{"messages": [{"role": "assistant", "content": "So, "}], "continues": true}"#;
    assert_eq!(render("[{{ messages[0].content }}]", request).unwrap(), "[So, ");
    assert_eq!(render("[{{ messages[0].content | trim }}]", request).unwrap(), "[So,");
    assert_eq!(render("[]", request).unwrap_err().param, "continue_final_message");
}

#[test]
fn tojson_writes_what_python_does() {
    let numbers =
        "[1.0,1E5,1e-7,1e16,1e15,0.0001,1.5e-5,-0.0,1e999,123456789012345678901234567890]";
    assert_eq!(
        evaluate("{{ x | tojson }}", numbers),
        "[1.0, 100000.0, 1e-07, 1e+16, 1000000000000000.0, 0.0001, 1.5e-05, -0.0, Infinity, \
         123456789012345678901234567890]"
    );
    let object = r#"{"z":["<'&/\n\u0001"],"a":{},"🌊":null}"#;
    assert_eq!(
        evaluate("{{ x | tojson(ensure_ascii=False) }}", object),
        r#"{"z": ["<'&/\n\u0001"], "a": {}, "🌊": null}"#
    );
    assert_eq!(
        evaluate(
            "{{ x | tojson(ensure_ascii=True, sort_keys=True, separators=(',', ':')) }}",
            object
        ),
        r#"{"a":{},"z":["<'&/\n\u0001"],"\ud83c\udf0a":null}"#
    );
    assert_eq!(
        evaluate("{{ x | tojson(indent=2) }}", r#"{"a":[true],"b":[]}"#),
        "{\n  \"a\": [\n    true\n  ],\n  \"b\": []\n}"
    );
}

#[test]
fn strings_are_stripped_by_pythons_rules() {
    let source = "{{ x.strip() }}|{{ x | trim }}|{{ x.split() | length }}|{{ 'xax'.rstrip('x') }}";
    assert_eq!(evaluate(source, r#""\u001f a\u001cb\u3000""#), "a\u{1c}b|a\u{1c}b|2|xa");
}

#[test]
fn the_extensions_of_transformers_are_there() {
    assert_eq!(evaluate("a\r\n  {% generation %}\r\nb {%- endgeneration -%} c", "0"), "a\nbc");
    assert_eq!(evaluate("{{ strftime_now('%d %b %Y') }}", "0"), "03 Feb 2001");
    let in_a_macro = "{% macro year() %}{{ strftime_now('%Y') }}{% endmacro %}{{ year() }}";
    assert_eq!(evaluate(in_a_macro, "0"), "2001");
    let request = r#"{"messages": [{"role": "user"}]}"#;
    let error = render("{{ raise_exception('No system role.') }}", request).unwrap_err();
    assert!(error.message.contains("No system role."), "{error:?}");
}

#[test]
fn what_a_template_would_silently_drop_is_refused() {
    let refused = |message: &str| {
        render(ChatTemplate::LAGUNA, &format!(r#"{{"messages": [{message}]}}"#)).unwrap_err()
    };
    assert_eq!(refused("").param, "messages");
    assert_eq!(refused(r#"{"role": "robot"}"#).param, "messages[0].role");
    assert_eq!(refused(r#"{"role": "user", "content": 5}"#).param, "messages[0].content");
    let image = refused(r#"{"role": "user", "content": [{"type": "image_url"}]}"#);
    assert_eq!(image.param, "messages[0].content[0]");
    assert!(image.message.contains("text-only"));
}

#[test]
fn endless_nesting_is_an_error_and_not_a_stack_overflow() {
    let nested = "[".repeat(5000) + &"]".repeat(5000);
    let error = serde_json::from_str::<Json>(&nested).unwrap_err().to_string();
    assert!(error.contains("levels deep"), "{error}");
}
