//! Requests that ask for too much. Each is refused with its cause, and the server goes on.

use std::fs;

use laguna_tests::golden;
use serde_json::{Value, json};

use super::agents::{MESSAGES, RESPONSES};
use super::{CHAT, COMPLETIONS, CONTEXT, assert_gives_the_golden_tokens, chat, completion};
use super::{adaptive, first_choice, ids, refusal, serve, serve_small};
use crate::server_process::{ServerProcess, command};

#[test]
fn long_lists_and_deep_nesting_are_refused() {
    let server = serve_small("");
    let nested = |depth| format!("{}{}", r#"{"items":"#.repeat(depth) + "{}", "}".repeat(depth));
    let with_schema = |schema: String| {
        let tools = json!([{"function": {"name": "f", "parameters": "SCHEMA"}}]);
        chat(json!({"tools": tools})).to_string().replace(r#""SCHEMA""#, &schema)
    };
    let complete = |changes| (COMPLETIONS, completion(changes).to_string());
    let biases: Value = (0..1025).map(|token| (token.to_string(), 1)).collect();
    let long_echo = json!({"prompt": vec![7; 30_000], "n": 4, "echo": true, "logprobs": 20});
    for ((path, body), cause) in [
        (complete(json!({"n": i64::MAX})), "1024 choices"),
        (complete(json!({"n": 1000, "prompt": vec![7; 20_000]})), "16777216 prompt tokens"),
        (complete(json!({"prompt": vec!["a"; 1025]})), "1024 choices"),
        (complete(json!({"stop": vec!["a"; 1025]})), "1024 stop strings"),
        (complete(json!({"stop": "a".repeat(1025)})), "1024 bytes in a stop string"),
        (complete(json!({"stop_token_ids": vec![7; 1025]})), "1024 stop tokens"),
        (complete(json!({"logit_bias": biases})), "1024 biases"),
        (complete(long_echo), "2097152 logprobs"),
        (complete(json!({"prompt": [7, u32::MAX]})), "out of range"),
        (complete(json!({"prompt": [7, 1_u64 << 32]})), "a list of token ids"),
        ((COMPLETIONS, format!(r#"{{"prompt": [{}7]}}"#, "7,".repeat(1 << 21))), "2097152 values"),
        ((CHAT, with_schema(nested(100_000))), "more than 128 levels deep"),
        ((CHAT, "[".repeat(1 << 20)), "more than 128 levels deep"),
    ] {
        refusal(server.post(path, &body), 400, cause);
    }
    assert_eq!(server.post(CHAT, &with_schema(nested(120))).0, 200);
}

#[test]
fn a_huge_word_is_an_overflow_in_each_apis_words() {
    let server = serve();
    let said = |bytes: usize| json!([{"role": "user", "content": "x".repeat(bytes)}]);
    for bytes in [1_000_000, 8 << 20] {
        let request = json!({"messages": said(bytes), "max_tokens": 1}).to_string();
        let error = refusal(server.post(CHAT, &request), 400, "maximum context length is 512");
        let message = error["message"].as_str().unwrap();
        let counted = message.split(' ').filter_map(|word| word.parse::<usize>().ok()).nth(1);
        assert!(counted.unwrap().abs_diff(bytes) < bytes / 100, "{message}");
    }
    let request = json!({"messages": said(2 << 20), "max_tokens": 1});
    refusal(server.post(MESSAGES, &request.to_string()), 400, "tokens > 512 maximum");
    let request = json!({"input": said(2 << 20), "stream": true});
    let (status, text) = server.post(RESPONSES, &request.to_string());
    assert!(status == 200 && text.contains("context_length_exceeded"), "{text}");
    assert_gives_the_golden_tokens(&server);
}

#[test]
fn a_template_that_runs_away_fails_only_its_request() {
    let template = tempfile::NamedTempFile::new().unwrap();
    let source = "{% set all = namespace(text='x') %}{% for _ in range(doublings) %}\
                  {% set all.text = all.text ~ all.text %}{% endfor %}\
                  {% for _ in range(rounds) %}{% for _ in range(rounds) %}{% endfor %}{% endfor %}Hi";
    fs::write(&template, source).unwrap();
    let server = serve_small(&format!("--chat-template {}", template.path().display()));
    let request = |doublings: u32, rounds: u32| {
        chat(json!({"chat_template_kwargs": {"doublings": doublings, "rounds": rounds}}))
    };
    refusal(server.post(CHAT, &request(0, 50_000).to_string()), 400, "its limit of");
    refusal(server.post(CHAT, &request(60, 0).to_string()), 400, "The chat template");
    server.ask(CHAT, &request(3, 3));
}

#[test]
fn a_long_prompt_is_echoed_with_all_its_logprobs() {
    let server = serve_small("");
    let length = if laguna_tests::exhaustive() { 16_000 } else { 1000 };
    let changes =
        json!({"prompt": vec![100; length], "echo": true, "logprobs": 20, "max_tokens": 1});
    let choice = first_choice(&server, changes);
    let tops = choice["logprobs"]["top_logprobs"].as_array().unwrap();
    assert_eq!(tops.len(), length + 1);
    assert!(tops[1..].iter().all(|top| top.as_object().unwrap().len() >= 20));
}

#[test]
fn a_schema_that_is_wrong_or_slow_to_compile_is_refused() {
    let server = serve_small("");
    let pair =
        |name: String| json!({"anyOf": [{"required": [name.clone()]}, {"required": [name + "'"]}]});
    let members =
        |count: usize| (0..count).map(|key| (format!("^{key}$"), true)).collect::<Value>();
    let exponential: Value = (0..40).map(|index| pair(index.to_string())).collect();
    for (schema, cause) in [
        (json!({"type": "wrong"}), "wrong"),
        (json!({"type": "array", "uniqueItems": true}), "uniqueItems"),
        (json!({"type": "integer", "minimum": 2, "maximum": 1}), "Unsatisfiable"),
        (json!({"$ref": "#/$defs/absent"}), "absent"),
        (json!({"type": "object", "allOf": exponential}), "too large"),
        (json!({"$ref": "#"}), "no text satisfies it"),
        (json!({"items": {"pattern": "a?".repeat(50_000)}}), "`pattern` may have 2048 bytes"),
        (json!({"anyOf": [{"patternProperties": members(33)}]}), "may have 32 members"),
        (json!({"properties": members(1001)}), "may have 1000 members"),
        (json!({"enum": vec!["x".repeat(3000); 100]}), "256 KiB"),
    ] {
        let format =
            json!({"type": "json_schema", "json_schema": {"strict": true, "schema": schema}});
        let request = chat(json!({"response_format": format}));
        let error = refusal(server.post(CHAT, &request.to_string()), 400, cause);
        assert_eq!(error["param"], "response_format");
    }
    // This one compiles, and runs out of llguidance's fuel once the string is open.
    let schema = json!({"type": "string", "pattern": "^a{1000000}$"});
    let request = completion(json!({"response_format": {"type": "json_schema", "schema": schema}}));
    refusal(server.post(COMPLETIONS, &request.to_string()), 500, "cannot be kept to its format");
    let properties: Value = (0..1000).map(|key| (key.to_string(), true)).collect();
    let schema = json!({"type": "object", "properties": properties});
    first_choice(&server, json!({"response_format": {"type": "json_schema", "schema": schema}}));
}

#[test]
fn drafts_stop_at_the_end_of_the_context() {
    let widest = ["--num-speculative-tokens", "15"];
    let drafted = ServerProcess::start(adaptive("serve", CONTEXT).args(widest));
    let mut plain = command("serve", &golden("s-bf16"));
    let plain = ServerProcess::start(plain.args(["--max-model-len", &CONTEXT.to_string()]));
    for room in [1, 2, 9, 17] {
        let prompt = vec![100; CONTEXT - room];
        let changes = json!({"prompt": prompt, "max_tokens": 32000, "ignore_eos": true});
        let [with, without]: [Value; 2] =
            [&drafted, &plain].map(|server| first_choice(server, changes.clone()));
        assert_eq!(with, without);
        assert_eq!(
            (ids(&with["token_ids"]).len(), &with["finish_reason"]),
            (room, &json!("length"))
        );
    }
    assert!(drafted.metric("spec_decode_num_draft_tokens_total") > 0.0);
}
