//! What coding agents need: reasoning, tools, the other two APIs, and the operator's endpoints.

use serde_json::{Value, json};

use super::{CHAT, CONTEXT, chat, command, drafting, golden, ids, refusal, serve, with};
use crate::server_process::ServerProcess;

pub(crate) const MESSAGES: &str = "/v1/messages";
pub(crate) const RESPONSES: &str = "/v1/responses";
const THINK_END: u32 = 19;
const CALL: u32 = 25;

pub(crate) fn function(name: &str, parameters: Value) -> Value {
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
}

#[test]
fn a_thinking_budget_gives_the_tokens_of_a_prompt_that_holds_the_tag() {
    let plain =
        ServerProcess::start(command("serve", &golden("s-bf16")).args(["--max-model-len", "256"]));
    let request = chat(json!({"thinking_token_budget": 5, "temperature": 0}));
    let reply = serve().ask(CHAT, &request);
    let tokens = ids(&reply["choices"][0]["token_ids"]);
    assert_eq!((tokens.len(), tokens[5]), (12, THINK_END));
    assert_eq!(reply["usage"]["completion_tokens_details"]["reasoning_tokens"], 5);
    assert_eq!(ids(&plain.ask(CHAT, &request)["choices"][0]["token_ids"]), tokens);
    assert_eq!(plain.metric("prompt_tokens_total"), reply["usage"]["prompt_tokens"]);

    let prompt = [&ids(&reply["prompt_token_ids"]), &tokens[..6]].concat();
    let rest = super::first_choice(&plain, json!({"prompt": prompt, "max_tokens": 6}));
    assert_eq!(ids(&rest["token_ids"]), tokens[6..]);
    assert_eq!(rest["text"], reply["choices"][0]["message"]["content"]);
}

#[test]
fn a_required_call_is_forced_and_never_completed_when_cut() {
    let server = serve();
    let ask = |tools: Value, changes| {
        let request =
            json!({"tools": tools, "tool_choice": "required", "reasoning_effort": "none"});
        server.ask(CHAT, &chat(with(request, changes)))["choices"][0].take()
    };
    let ls = || function("ls", json!({}));
    let choice = ask(json!([ls()]), json!({"parallel_tool_calls": false}));
    assert_eq!(choice["finish_reason"], "tool_calls");
    assert_eq!(
        choice["message"]["tool_calls"][0]["function"],
        json!({"name": "ls", "arguments": "{}"})
    );

    let choice = ask(json!([ls()]), json!({"max_tokens": 2}));
    assert_eq!(
        (&choice["finish_reason"], choice["message"].get("tool_calls")),
        (&json!("length"), None)
    );
    let choice = ask(json!([ls(), function("cat", json!({}))]), json!({}));
    assert_eq!(choice["token_ids"][0], CALL);
}

#[test]
fn the_three_apis_and_the_tokenizer_build_the_same_prompt() {
    let server = ServerProcess::start(&mut drafting("serve", 1024));
    let schema = json!({"properties": {"n": {"type": "integer"}}});
    let call = json!({"id": "c", "function": {"name": "ls", "arguments": r#"{"n": 1}"#}});
    let request =
        chat(json!({"max_tokens": 1, "tools": [function("ls", schema.clone())], "messages": [
            {"role": "system", "content": "Be brief."},
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "reasoning": "Hm.", "content": "On it.", "tool_calls": [call]},
            {"role": "tool", "content": "a.rs"},
            {"role": "user", "content": "More"},
        ]}));
    let prompt = server.ask(CHAT, &request)["prompt_token_ids"].take();
    assert_eq!(server.ask("/tokenize", &request)["tokens"], prompt);
    let length = ids(&prompt).len() as u64;
    let cached = server.ask(CHAT, &request)["usage"]["prompt_tokens_details"]["cached_tokens"]
        .as_u64()
        .unwrap();
    assert!(cached > length * 3 / 4, "{cached} of {length}");

    // As much is found in the cache only if the tokens are the same.
    let text = |text| json!({"type": "text", "text": text});
    let request = json!({
        "model": "any",
        "max_tokens": 1,
        "system": [text("x-anthropic-billing-header: 7"), text("Be brief.\n<total_tokens>9</total_tokens>")],
        "tools": [{"name": "ls", "input_schema": schema}],
        "messages": [
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "Hm."},
                text("On it."),
                {"type": "tool_use", "id": "c", "name": "ls", "input": {"n": 1}},
            ]},
            {"role": "user", "content": [text("More"), {"type": "tool_result", "content": [text("a.rs")]}]},
        ],
    });
    assert_eq!(server.ask("/v1/messages/count_tokens", &request)["input_tokens"], length);
    let usage = server.ask("/v1/messages?beta=true", &request)["usage"].take();
    assert_eq!(
        [&usage["input_tokens"], &usage["cache_read_input_tokens"]],
        [length - cached, cached]
    );

    let request = json!({
        "max_output_tokens": 1,
        "instructions": "Be brief.",
        "tools": [{"type": "web_search"}, {"type": "function", "name": "ls", "parameters": schema}],
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi"}]},
            {"type": "reasoning", "encrypted_content": "laguna-rt:Hm."},
            {"type": "message", "role": "assistant", "content": "On it."},
            {"type": "function_call", "name": "ls", "arguments": r#"{"n": 1}"#},
            {"type": "function_call_output", "output": "a.rs"},
            {"role": "user", "content": "More"},
        ],
    });
    let reply = server.ask(RESPONSES, &request);
    assert_eq!(reply["incomplete_details"]["reason"], "max_output_tokens");
    let usage = &reply["usage"];
    assert_eq!(
        [&usage["input_tokens"], &usage["input_tokens_details"]["cached_tokens"]],
        [length, cached]
    );

    assert_eq!(server.metric("prefix_cache_queries_total"), 4.0 * length as f64);
    assert_eq!(server.metric("prefix_cache_hits_total"), 3.0 * cached as f64);
    let times = ["request_queue_time", "request_prefill_time", "time_to_first_token"];
    assert_eq!(times.map(|name| server.metric(&format!("{name}_seconds_count"))), [4.0; 3]);
    let [queue, prefill, both] = times.map(|name| server.metric(&format!("{name}_seconds_sum")));
    assert!(prefill > 0.0 && queue.max(prefill) <= both, "{queue} {prefill} {both}");
    assert_eq!(server.metric("request_prompt_tokens_sum"), 4.0 * length as f64);
}

#[test]
fn each_api_refuses_in_its_own_words() {
    let server = serve();
    let long = "x".repeat(CONTEXT);
    let message =
        |content| json!({"max_tokens": 1, "messages": [{"role": "user", "content": content}]});
    for (path, request, cause) in [
        (MESSAGES, message(json!(long)), "tokens > 512 maximum"),
        (
            MESSAGES,
            json!({"max_tokens": 1, "messages": [{"role": "assistant", "content": [{"type": "tool_use"}]}]}),
            "`messages[0].content[0].name` is required",
        ),
        (MESSAGES, json!({"messages": []}), "`max_tokens` is required"),
        (RESPONSES, json!({"input": long}), "maximum context length is 512"),
        (RESPONSES, json!({"input": "Hi", "previous_response_id": "r"}), "stores nothing"),
        (
            RESPONSES,
            json!({"input": "Hi", "text": {"format": {"type": "json_schema"}}}),
            "`text.format.schema` is required",
        ),
        (RESPONSES, json!({"input": [7]}), "`input[0]`"),
        ("/detokenize", json!({"tokens": [384]}), "out of range"),
        ("/tokenize", json!({}), "`prompt` or `messages`"),
        ("/parse", json!({"output": "", "engine_finish": "eos"}), "`stop` or `length`"),
    ] {
        refusal(server.post(path, &request.to_string()), 400, cause);
    }
    let (status, text) =
        server.post(RESPONSES, &json!({"input": long, "stream": true}).to_string());
    assert_eq!(status, 200);
    let last = text.rsplit_once("event: ").unwrap().1;
    assert!(
        last.starts_with("response.failed") && last.contains("context_length_exceeded"),
        "{text}"
    );
}

#[test]
fn the_operator_sets_the_key_the_names_and_the_defaults() {
    let mut serve = drafting("serve", CONTEXT);
    serve.args(["--api-key", "secret", "--served-model-name", "a", "b", "--trust-remote-code"]);
    let server = ServerProcess::start(&mut serve);
    assert_eq!(refusal(server.get("/v1/models"), 401, "API key")["code"], "invalid_api_key");
    assert!(server.post(MESSAGES, "{}").1.contains("authentication_error"));
    for (header, expected) in [
        (("authorization", "Bearer secret"), 200),
        (("x-api-key", "secret"), 200),
        (("x-api-key", "secreT"), 401),
        (("authorization", "Bearer secre"), 401),
    ] {
        let (status, text) =
            server.post_with(CHAT, header, &chat(json!({"model": "b"})).to_string());
        assert_eq!(
            (status, text.contains(r#""model":"a""#)),
            (expected, expected == 200),
            "{text}"
        );
    }

    assert!(server.get("/version").1.contains(env!("CARGO_PKG_VERSION")));
}

#[test]
fn text_is_tokenised_detokenised_and_parsed_without_generating() {
    let mut serve = drafting("serve", CONTEXT);
    let server = ServerProcess::start(
        serve.args(["--chat-template-kwargs", r#"{"enable_thinking": false}"#]),
    );
    assert!(ids(&server.ask("/tokenize", &chat(json!({})))["tokens"]).ends_with(&[THINK_END]));
    let tokens = server.ask("/tokenize", &json!({"prompt": "é<think>"}))["tokens"].take();
    assert_eq!(
        server.ask("/tokenize", &json!({"content": "é<think>"}))["tokens"],
        json!(ids(&tokens)[1..])
    );
    let text = server.ask("/detokenize", &json!({"tokens": tokens}))["prompt"].take();
    assert_eq!(text, "\u{3008}|EOS|\u{3009}é<think>");

    let output =
        "Hm.</think><tool_call>ls<arg_key>n</arg_key><arg_value>123456789012345678901</arg_value>";
    let request =
        json!({"output": output, "prompt_opens_think": true, "tools": [function("ls", json!({}))]});
    assert_eq!(
        server.post("/parse", &request.to_string()).1,
        concat!(
            r#"{"reasoning":"Hm.","content":null,"tool_calls":[{"name":"ls","arguments":"#,
            r#"{"n": 123456789012345678901}}],"finish_reason":"tool_calls"}"#
        )
    );
}

#[test]
fn a_bad_option_is_reported_before_the_model_loads() {
    for (flags, cause) in [
        (["--quantization", "compressed-tensors"], "the checkpoint's is none"),
        (["--default-chat-template-kwargs", "[]"], "must be a JSON object"),
        (["--chat-template", "absent.jinja"], "absent.jinja"),
        (["--top-p", "2"], "top_p must be"),
        (["--api-key", ""], "API key"),
        (["--allowed-origins", "localhost:3000"], "has the form http://localhost:3000"),
        (["--kv-cache-memory-bytes", "1KiB"], "--kv-cache-memory-bytes is 1.0 KiB, but"),
    ] {
        let output =
            command("serve", &golden("s-bf16")).args(["--port", "0"]).args(flags).output().unwrap();
        let message = String::from_utf8(output.stderr).unwrap();
        assert!(!output.status.success() && message.contains(cause), "{message}");
    }
}
