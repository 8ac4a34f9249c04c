//! Tests from a request on any API to the text of its prompt.

use std::fs;

use laguna_chat::ChatTemplate;
use serde_json::{Value, json};

use crate::http::fields::Fields;
use crate::http::options::{read_prompt_options, unwrapped};
use crate::http::{anthropic, openai, responses};
use crate::test_data::published_chat_data;

const CHAT: &str = "/v1/chat/completions";
const MESSAGES: &str = "/v1/messages";
const RESPONSES: &str = "/v1/responses";

const IMAGE: &str = "[An image was left out: this model reads only text.]";
const AUDIO: &str = "[Audio was left out: this model reads only text.]";
const FILE: &str = "[A file was left out: this model reads only text.]";
const OTHER: &str = "[Content that cannot be shown was left out.]";

fn render(template: &str, route: &str, body: &str) -> String {
    let sent = Fields::parse(body.as_bytes()).unwrap();
    let fields = &unwrapped(&sent).unwrap();
    let request = match route {
        CHAT => read_prompt_options(fields, openai::read_chat(fields).unwrap()).unwrap(),
        MESSAGES => anthropic::read_request(fields).unwrap(),
        _ => responses::read_request(fields).unwrap().0,
    };
    let template = ChatTemplate::new(template, Vec::new()).unwrap();
    template.render(&request.chat, jiff::ZonedDateTime::now()).unwrap()
}

fn prompt(route: &str, body: &Value) -> String {
    render(ChatTemplate::LAGUNA, route, &body.to_string())
}

/// What the prompt has between its system block and its last tag, without the line ends.
fn turns(route: &str, history: &Value) -> String {
    let key = if route == RESPONSES { "input" } else { "messages" };
    let prompt = prompt(route, &json!({key: history, "add_generation_prompt": false}));
    prompt.split_once("</system>\n").unwrap().1.replace(">\n", ">")
}

fn call(name: &str, key: &str, value: &str) -> String {
    format!("<tool_call>{name}<arg_key>{key}</arg_key><arg_value>{value}</arg_value></tool_call>")
}

fn answer(text: &str) -> String {
    format!("<assistant><think></think>{text}</assistant>")
}

fn result(text: &str) -> String {
    format!("<tool_response>{text}</tool_response>")
}

fn check_real_requests(template: &str) {
    let lines = include_str!("../../../../tests/data/requests/requests.jsonl").lines();
    for case in lines.map(|line| line.parse::<Value>().unwrap()) {
        let prompt = |key: &str| {
            render(template, case["route"].as_str().unwrap(), case[key].as_str().unwrap())
        };
        let (id, sent) = (case["id"].as_str().unwrap(), prompt("body"));
        let expected = match id {
            _ if case["same_prompt_as"].is_string() => {
                assert_eq!(sent, prompt("same_prompt_as"), "{id}");
                continue;
            }
            "image-in-tool-result" | "image-in-call-output" => result(IMAGE),
            "image-pasted" => format!("<user>{IMAGE}\nNever mind.</user>"),
            "image-earlier-in-chat" => format!("<user>{IMAGE}</user>"),
            "tool-reference" => result("[The tool Read is available.]"),
            "hosted-tool-in-history" => answer("b<tool_call>web_search</tool_call>"),
            "agent-message" => "<user>Count the files.</user>".to_owned(),
            "tool-search-items" => answer(&call("tool_search", "query", "x")) + "\n" + &result(""),
            "custom-tool-grammar" => r#"lark grammar:\nstart: \"BEGIN\" /.+/ \"END\"""#.to_owned(),
            "no-limit-as-minus-one" => "<user>Hi</user>".to_owned(),
            _ => panic!("nothing is expected of {id}"),
        };
        assert!(sent.contains(&expected), "{id}: {sent}");
    }
}

#[test]
fn real_requests_give_their_prompts() {
    check_real_requests(ChatTemplate::LAGUNA);
}

#[test]
#[ignore = "needs LAGUNA_TEST_DATA"]
fn real_requests_give_their_prompts_with_the_published_template() {
    check_real_requests(
        &fs::read_to_string(published_chat_data().join("laguna-s-2.1.jinja")).unwrap(),
    );
}

#[test]
fn a_part_gives_its_text_or_a_note_on_every_api_and_in_every_place() {
    let text = json!({"type": "text", "text": "words"});
    let deep = (0..50).fold(text.clone(), |inner, _| json!({"type": "box", "content": inner}));
    let pdf = json!({"type": "base64", "media_type": "application/pdf", "data": "JVBERg=="});
    let plain = json!({"type": "base64", "media_type": "text/plain", "data": "aGk="});
    for (part, expected) in [
        (json!("words"), "words"),
        (json!({"type": "text", "text": null}), ""),
        (json!({"type": "input_image", "file_id": "f"}), IMAGE),
        (json!({"image_url": {"url": "data:image/png;base64,AA=="}}), IMAGE),
        (json!({"type": "input_audio", "input_audio": {"data": "AA=="}}), AUDIO),
        (json!({"type": "file", "file": {"file_data": "data:application/pdf;base64,AA=="}}), FILE),
        (json!({"type": "input_file", "file_data": "data:text/plain;base64,aGk="}), "hi"),
        (json!({"type": "document", "source": pdf}), FILE),
        (json!({"type": "document", "source": plain}), "hi"),
        (json!({"type": "document", "source": {"type": "url", "url": "a.pdf"}}), FILE),
        (json!({"type": "document", "source": {"type": "content", "content": [text]}}), "words"),
        (
            json!({"type": "search_result", "title": "T", "source": "S", "content": [text]}),
            "T\nS\nwords",
        ),
        (json!({"type": "resource", "resource": {"uri": "a", "text": "words"}}), "words"),
        (json!({"type": "refusal", "refusal": "No."}), "No."),
        (json!({"type": "compaction", "content": "So far.", "encrypted_content": "x"}), "So far."),
        (json!({"type": "hologram", "url": "data:model/x;base64,AA=="}), OTHER),
        (json!({"type": "novel", "text": "words"}), "words"),
        (json!({"degrees": 21}), r#"{"degrees":21}"#),
        (deep, OTHER),
    ] {
        let said = json!([{"role": "user", "content": [part]}]);
        for route in [CHAT, MESSAGES, RESPONSES] {
            assert_eq!(turns(route, &said), format!("<user>{expected}</user>"), "{part}");
        }
        for (route, given) in [
            (CHAT, json!({"role": "function", "content": [part]})),
            (
                MESSAGES,
                json!({"role": "user", "content": [{"type": "tool_result", "content": [part]}]}),
            ),
            (RESPONSES, json!({"type": "custom_tool_call_output", "output": [part]})),
        ] {
            assert_eq!(turns(route, &json!([given])), result(expected), "{part}");
        }
    }
}

#[test]
fn every_form_of_reasoning_is_read_once() {
    let block = json!({"type": "thinking", "thinking": "Hm."});
    let nested = json!({"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]});
    let sealed = json!({"type": "reasoning.encrypted", "data": "x"});
    let summary = |text| json!({"type": "reasoning.summary", "summary": text});
    for mut message in [
        json!({"thinking": "Hm."}),
        json!({"reasoning_text": "Hm.", "reasoning": null}),
        json!({"reasoning": {"text": "Hm."}}),
        json!({"reasoning_details": [sealed, {"type": "reasoning.text", "text": "Hm."}]}),
        json!({"reasoning_details": [summary("S"), {"type": "reasoning.text", "text": "Hm."}]}),
        json!({"reasoning_details": [sealed, summary("Hm.")]}),
        json!({"reasoning_content": "Hm.", "thinking_blocks": [block], "content": [block]}),
        json!({"content": [{"type": "redacted_thinking", "data": "x"}, nested]}),
        json!({"content": [{"type": "reasoning", "text": "Hm."}]}),
    ] {
        message["role"] = "assistant".into();
        for route in [CHAT, MESSAGES, RESPONSES] {
            let expected = "<assistant><think>Hm.</think></assistant>";
            assert_eq!(turns(route, &json!([message])), expected, "{message}");
        }
    }
}

#[test]
fn hosted_tools_and_other_items_keep_their_text() {
    let found =
        json!({"type": "web_search_result", "title": "T", "url": "U", "encrypted_content": "x"});
    let blocks = json!([
        {"type": "server_tool_use", "id": "s", "name": "web_search", "input": {"query": "q"}},
        {"type": "web_search_tool_result", "tool_use_id": "s", "content": [found]},
        {"type": "text", "text": "So."},
    ]);
    let expected = [answer(&call("web_search", "query", "q")), result("T\nU"), answer("So.")];
    let history = json!([{"role": "assistant", "content": blocks}]);
    assert_eq!(turns(MESSAGES, &history), expected.concat());

    let ran = json!({"stdout": "a.rs", "stderr": "", "outcome": {"type": "exit", "exit_code": 0}});
    for (items, expected) in [
        (
            json!([
                {"type": "shell_call", "call_id": "c", "action": {"commands": ["ls"]}},
                {"type": "shell_call_output", "call_id": "c", "output": [ran]},
            ]),
            answer(&call("shell", "commands", r#"["ls"]"#)) + &result("a.rs\nExit code: 0"),
        ),
        (
            json!([{"type": "apply_patch_call", "call_id": "c", "operation": {"diff": "+a"}}]),
            answer(&call("apply_patch", "diff", "+a")),
        ),
        (
            json!([{"type": "mcp_call", "id": "m", "name": "f", "arguments": r#"{"a": 1}"#, "output": "ok"}]),
            answer(&call("f", "a", "1")) + &result("ok"),
        ),
        (
            json!([{"type": "image_generation_call", "id": "i", "result": "AA=="}]),
            answer("<tool_call>image_generation</tool_call>") + &result(IMAGE),
        ),
        (
            json!([{"type": "compaction", "encrypted_content": "x"}]),
            format!("<user>{OTHER}</user>"),
        ),
        (json!([{"id": "msg_1"}]), format!("<user>{OTHER}</user>")),
        (json!([{"role": "human", "content": "No."}]), "<user>No.</user>".to_owned()),
        (json!([{"role": "assistant", "content": null, "refusal": "No."}]), answer("No.")),
    ] {
        assert_eq!(turns(RESPONSES, &items), expected);
    }
}

#[test]
fn results_are_put_in_order_on_messages_and_responses() {
    let expected =
        answer("<tool_call>a</tool_call><tool_call>b</tool_call>") + &result("a") + &result("b");
    let uses = ["a", "b"].map(|id| json!({"type": "tool_use", "id": id, "name": id}));
    let results =
        ["b", "a"].map(|id| json!({"type": "tool_result", "tool_use_id": id, "content": id}));
    let history =
        json!([{"role": "assistant", "content": uses}, {"role": "user", "content": results}]);
    assert_eq!(turns(MESSAGES, &history), expected);

    let calls = ["a", "b"].map(|id| json!({"type": "function_call", "call_id": id, "name": id}));
    let outputs =
        ["b", "a"].map(|id| json!({"type": "function_call_output", "call_id": id, "output": id}));
    assert_eq!(turns(RESPONSES, &[calls, outputs].concat().into()), expected);
}

#[test]
fn a_result_finds_its_call_when_it_is_late_or_has_only_a_name() {
    let both =
        answer("<tool_call>a</tool_call><tool_call>b</tool_call>") + &result("a") + &result("b");
    let call = |id| json!({"type": "function_call", "call_id": id, "name": id, "namespace": ""});
    let output = |id| json!({"type": "function_call_output", "call_id": id, "output": id});
    let items = json!([call("a"), call("b"), output("b"), call("c"), output("a"), output("c")]);
    let expected = [both.clone(), answer("<tool_call>c</tool_call>"), result("c")];
    assert_eq!(turns(RESPONSES, &items), expected.concat());

    let calls = ["a", "b"].map(|id| json!({"id": id, "function": {"name": id}}));
    let calls = json!({"role": "assistant", "tool_calls": calls});
    let named = |name| json!({"role": "function", "name": name, "content": name});
    assert_eq!(turns(CHAT, &json!([calls, named("b"), named("a")])), both);

    let block = |id| json!({"type": "tool_result", "tool_use_id": id, "content": id});
    let blocks = json!({"role": "tool", "content": [block("b"), block("a")]});
    assert_eq!(turns(CHAT, &json!([calls, blocks])), both);

    let said = json!({"role": "assistant", "content": "Wait."});
    for (route, role) in [(CHAT, "tool"), (MESSAGES, "user")] {
        let given = |id| json!({"role": role, "content": [block(id)]});
        let history = json!([calls, given("b"), said, given("a")]);
        assert_eq!(turns(route, &history), both.clone() + &answer("Wait."));
    }
}

#[test]
fn a_tools_own_json_is_shown_whole_unless_it_holds_bytes() {
    let whole = |data: Value| (data.to_string(), data);
    for (expected, data) in [
        whole(json!({"text": "hi", "rows": [1, 2]})),
        whole(json!({"stdout": "", "code": 1})),
        whole(json!({"file": "a.rs", "line": 3})),
        whole(json!({"type": "directory", "name": "src"})),
        whole(json!({"type": "file", "name": "x", "url": "u"})),
        whole(json!({"type": "image", "name": "a.png"})),
        whole(json!({"type": "match", "path": "a.rs", "text": "fn"})),
        whole(json!({"type": "success"})),
        ("hi".into(), json!({"type": "text", "text": "hi", "id": "part_1"})),
        (IMAGE.into(), json!({"type": "image", "data": "AA==", "name": "a.png"})),
        (OTHER.into(), json!({"type": "blob", "bytes": "A".repeat(256)})),
    ] {
        let block = json!({"type": "tool_result", "content": [data]});
        for (route, given) in [
            (CHAT, json!({"role": "tool", "content": data})),
            (MESSAGES, json!({"role": "user", "content": [block]})),
            (RESPONSES, json!({"type": "function_call_output", "output": [data]})),
        ] {
            assert_eq!(turns(route, &json!([given])), result(&expected));
        }
    }
}

#[test]
fn arguments_keep_their_text_whatever_they_are() {
    for (arguments, key, value) in [
        (json!("ls -l"), "arguments", "ls -l"),
        (json!(r#"{"path": "a"#), "arguments", r#"{"path": "a"#),
        (json!([1, 2]), "arguments", "[1, 2]"),
        (json!(r#"{"text": "cut \ud83d"}"#), "text", "cut \u{fffd}"),
    ] {
        let function = json!({"name": "f", "arguments": arguments});
        let block = json!({"type": "tool_use", "name": "f", "input": arguments});
        for (route, message) in [
            (CHAT, json!({"role": "assistant", "tool_calls": [{"id": 7, "function": function}]})),
            (CHAT, json!({"role": "assistant", "function_call": function})),
            (MESSAGES, json!({"role": "assistant", "content": [block]})),
            (RESPONSES, json!({"type": "function_call", "name": "f", "arguments": arguments})),
        ] {
            assert_eq!(turns(route, &json!([message])), answer(&call("f", key, value)));
        }
    }
    let blank = json!({"name": "", "arguments": ""});
    let message = json!({"role": "assistant", "tool_calls": [null], "function_call": blank});
    assert_eq!(turns(CHAT, &json!([message])), answer(""));
    let body = r#"{"\udc00": 1, "input": [{"role": "user", "\ud83d": 1, "content": "\udc00"}]}"#;
    assert!(render(ChatTemplate::LAGUNA, RESPONSES, body).contains("<user>\u{fffd}</user>"));
}

#[test]
fn every_switch_for_thinking_works_on_every_api() {
    for (mut request, thinks) in [
        (json!({"reasoning": {"effort": "none"}}), false),
        (json!({"reasoning": {"enabled": false}}), false),
        (json!({"thinking": {"type": "between_tools"}, "output_config": {"effort": "low"}}), false),
        (json!({"think": false}), false),
        (json!({"extra_body": {"enable_thinking": "False"}}), false),
        (json!({"chat_template_kwargs": {"thinking": false}}), false),
        (json!({"chat_template_kwargs": {"enable_thinking": null}}), true),
        (json!({"reasoning_effort": "none", "enable_thinking": true}), true),
    ] {
        request["messages"] = json!([{"role": "user", "content": "Hi"}]);
        request["input"] = "Hi".into();
        for route in [CHAT, MESSAGES, RESPONSES] {
            assert_eq!(prompt(route, &request).ends_with("<think>"), thinks, "{request}");
        }
    }
}

#[test]
fn tools_are_strict_or_allowed_as_the_request_says() {
    let function = |name, strict| json!({"type": "function", "name": name, "strict": strict});
    let loaded = json!({"type": "namespace", "name": "os", "tools": [function("ls", false)]});
    let allowed =
        json!([function("b", false), {"type": "namespace", "name": "os"}, {"type": "mcp"}]);
    let body = json!({
        "tools": [function("a", true), function("b", false)],
        "input": [{"type": "tool_search_output", "tools": [loaded]}],
        "tool_choice": {"type": "allowed_tools", "mode": "required", "tools": allowed},
    });
    let body = body.to_string();
    let (request, _) = responses::read_request(&Fields::parse(body.as_bytes()).unwrap()).unwrap();
    let tools: Vec<_> = request.chat.tools.iter().map(|it| (it.name(), it.is_strict())).collect();
    assert_eq!(tools, [("a", true), ("b", false), ("os.ls", false)]);
    assert_eq!(request.allowed_tools.unwrap(), ["b", "os.ls"]);
    assert!(request.tool_choice == laguna_chat::ToolChoice::Required);

    let body = br#"{"messages": [{"role": "user"}], "tools": [{"name": "a", "strict": true}]}"#;
    assert!(
        anthropic::read_request(&Fields::parse(body).unwrap()).unwrap().chat.tools[0].is_strict()
    );
}
