//! Requests that ask for too much. Each is refused with its cause, and the server goes on.

use std::fs;

use serde_json::{Value, json};

use crate::agents::{MESSAGES, RESPONSES};
use crate::server_process::{ServerProcess, command, golden};
use crate::{CHAT, COMPLETIONS, CONTEXT, assert_gives_the_golden_tokens, chat, completion};
use crate::{drafting, first_choice, ids, refusal, serve, serve_small};

#[test]
fn long_lists_and_deep_nesting_are_refused() {
    let server = serve_small("");
    let nested = |depth| format!("{}{}", r#"{"items":"#.repeat(depth) + "{}", "}".repeat(depth));
    let with_schema = |schema: String| {
        let tools = json!([{"function": {"name": "f", "parameters": "SCHEMA"}}]);
        chat(json!({"tools": tools})).to_string().replace(r#""SCHEMA""#, &schema)
    };
    let complete = |changes| (COMPLETIONS, completion(changes).to_string());
    for ((path, body), cause) in [
        (complete(json!({"n": i64::MAX})), "1024 choices"),
        (complete(json!({"n": 1000, "prompt": vec![7; 20_000]})), "16777216 prompt tokens"),
        (complete(json!({"prompt": vec!["a"; 1025]})), "1024 choices"),
        (complete(json!({"stop": vec!["a"; 1025]})), "1024 stop strings"),
        (complete(json!({"stop": "a".repeat(1025)})), "1024 bytes in a stop string"),
        (complete(json!({"stop_token_ids": vec![7; 1025]})), "1024 stop tokens"),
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
fn drafts_stop_at_the_end_of_the_context() {
    let widest = ["--num-speculative-tokens", "15"];
    let drafted = ServerProcess::start(drafting("serve", CONTEXT).args(widest));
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
