//! Tests from the JSON of a conversation to the text of its prompt.

use super::*;
use crate::error::ChatError;
use crate::test_data::date;

const BOS: &str = "\u{3008}|EOS|\u{3009}";

#[derive(serde::Deserialize)]
struct Said {
    role: String,
    #[serde(default)]
    content: String,
}

#[derive(serde::Deserialize)]
struct Sent {
    messages: Vec<Said>,
    variables: Option<Json>,
    #[serde(default)]
    continues: bool,
}

fn render(source: &str, json: &str) -> Result<String, ChatError> {
    let Sent { messages, variables, continues } = serde_json::from_str(json).unwrap();
    let messages = messages.iter().map(|it| Message::text(&it.role, &it.content)).collect();
    let variables = variables.map_or(Vec::new(), |json| json.entries().unwrap());
    let ending = if continues { Ending::InsideLastMessage } else { Ending::NewTurn };
    let chat = Chat { variables, ending, ..Chat::new(messages) };
    ChatTemplate::new(source, Vec::new()).unwrap().render(&chat, date())
}

/// Renders `source` with the variable `x` set to the JSON `x`.
fn evaluate(source: &str, x: &str) -> String {
    let messages = r#""messages": [{"role": "user"}]"#;
    render(source, &format!(r#"{{{messages}, "variables": {{"x": {x}}}}}"#)).unwrap()
}

#[test]
fn the_built_in_template_writes_a_tool_round_trip() {
    let mut answer = Message::text("assistant", "");
    answer.append_reasoning("Hm.");
    for arguments in [r#"{"items": [1,2.50], "to": "x"}"#, r#"{"cut"#] {
        answer.append_call(None, "add".into(), Some(Json::string(arguments.into())));
    }
    let said = [("system", "One."), ("developer", "Two. "), ("user", "a\nb")];
    let mut chat = Chat::new(said.map(|(role, text)| Message::text(role, text)).into());
    chat.messages.extend([answer, Message::tool_result(None, "3.5")]);
    let tool = r#"{"function": {"parameters": {"b": 1, "a": "<é>"}, "name": "add"}}"#;
    chat.tools.push(serde_json::from_str(tool).unwrap());
    let template = ChatTemplate::new(ChatTemplate::LAGUNA, Vec::new()).unwrap();
    let prompt = template.render(&chat, date()).unwrap();
    assert!(prompt.starts_with(&format!("{BOS}<system>One.\n\nTwo.\n\n### Tools\n\n")), "{prompt}");
    assert_eq!(
        prompt.split_once("<available_tools>\n").unwrap().1,
        concat!(
            r#"{"type": "function", "function": {"name": "add", "description": null, "#,
            r#""parameters": {"b": 1, "a": "<é>"}}}"#,
            "\n</available_tools></system>\n<user>a\nb</user>\n<assistant><think>Hm.</think>",
            "<tool_call>add<arg_key>items</arg_key><arg_value>[1, 2.5]</arg_value>",
            "<arg_key>to</arg_key><arg_value>x</arg_value></tool_call>",
            "<tool_call>add<arg_key>arguments</arg_key><arg_value>{\"cut</arg_value></tool_call>",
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
}

#[test]
fn only_half_a_surrogate_pair_is_mended() {
    for (sent, mended) in [
        (r"a\ud83d", r"a\ufffd"),
        (r"\uDE00\ud83d\ud83d\ude00\ud83d\n", r"\ufffd\ufffd\ud83d\ude00\ufffd\n"),
        (r"\\ud83d\\\ud83d", r"\\ud83d\\\ufffd"),
        (r"\é\u00e9\ud8é\", r"\é\u00e9\ud8é\"),
    ] {
        assert_eq!(mend_surrogates(sent), mended);
    }
}

#[test]
fn endless_nesting_is_an_error_and_not_a_stack_overflow() {
    let nested = "[".repeat(5000) + &"]".repeat(5000);
    let error = serde_json::from_str::<Json>(&nested).unwrap_err().to_string();
    assert!(error.contains("levels deep"), "{error}");
}
