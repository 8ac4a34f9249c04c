//! What real clients send, and what they expect back.

use laguna_tests::as_really_sent;
use serde_json::{Value, json};

use super::agents::{MESSAGES, RESPONSES, function};
use super::settings::{ROUTES, greeting};
use super::{CHAT, COMPLETIONS, chat, refusal, serve, serve_small, with};
use crate::server_process::ServerProcess;

/// The events of a stream on any route.
fn events(server: &ServerProcess, route: &str, request: &Value) -> Vec<Value> {
    let (status, text) =
        server.post(route, &with(request.clone(), json!({"stream": true})).to_string());
    assert_eq!(status, 200, "{text}");
    text.lines().filter_map(|line| line.strip_prefix("data: ")?.parse().ok()).collect()
}

#[test]
fn real_requests_are_answered() {
    let server = serve_small("--max-model-len 768");
    let lines = as_really_sent("requests.jsonl");
    assert!(!lines.is_empty());
    for case in lines.lines().map(|line| line.parse::<Value>().unwrap()) {
        let route = case["route"].as_str().unwrap();
        let (status, text) = server.post(route, case["body"].as_str().unwrap());
        assert_eq!(status, 200, "{}: {text}", case["id"]);
    }
    for kind in ["image", "input_image", "image_url"] {
        server.wait_for_log(&format!("left out of a prompt: 1, of type `{kind}`"));
    }

    let said = json!([{"role": "user", "content": "Hi"}]);
    let claude_code = json!({
        "model": "claude-haiku", "max_tokens": 1, "messages": said, "metadata": {"user_id": "u"},
        "thinking": {"type": "adaptive", "display": "omitted"}, "output_config": {"effort": "high"},
        "context_management": {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]},
        "tools": [{"type": "web_search_20250305", "name": "web_search"}],
        "tool_choice": {"type": "tool", "name": "web_search"},
    });
    let codex = json!({
        "input": said, "max_output_tokens": 1, "store": false, "prompt_cache_key": "k",
        "tools": [{"type": "web_search"}], "tool_choice": "auto", "parallel_tool_calls": false,
        "reasoning": {"effort": "medium", "summary": "auto"}, "text": {"verbosity": "low"},
        "include": ["reasoning.encrypted_content"], "client_metadata": {}, "stream_options": {},
    });
    assert_eq!(server.ask(MESSAGES, &claude_code)["stop_reason"], "max_tokens");
    assert_eq!(server.ask(RESPONSES, &codex)["status"], "incomplete");
    server.wait_for_log("`text.verbosity` has no effect");
}

#[test]
fn minus_one_is_no_limit_and_messages_says_which_limit_it_met() {
    let server = serve_small("--max-model-len 96");
    let ask = |route, max_tokens: i64| {
        let settings = json!({"max_tokens": max_tokens, "ignore_eos": true});
        server.ask(route, &with(greeting(route), settings))
    };
    for route in [CHAT, COMPLETIONS, RESPONSES] {
        assert_eq!(ask(route, -1)["usage"]["total_tokens"], 96, "{route}");
    }
    assert_eq!(ask(MESSAGES, 1000)["stop_reason"], "model_context_window_exceeded");
    assert_eq!(ask(MESSAGES, 2)["stop_reason"], "max_tokens");

    let said = json!([{"role": "user", "content": "z".repeat(70)}]);
    let warm = json!({"messages": said, "max_tokens": 0, "thinking": {"type": "between_tools"}});
    let reply = server.ask(MESSAGES, &warm);
    assert_eq!((&reply["content"], &reply["stop_reason"]), (&json!([]), &json!("max_tokens")));
    assert_eq!(reply["usage"]["output_tokens"], 0);
    let opening = &events(&server, MESSAGES, &with(warm, json!({"max_tokens": 1})))[0];
    let cached = opening["message"]["usage"]["cache_read_input_tokens"].as_u64().unwrap();
    assert!(cached >= 64, "{opening}");
}

#[test]
fn every_reply_has_its_timings() {
    let server = serve();
    for route in ROUTES {
        let request = with(greeting(route), json!({"max_tokens": 12, "ignore_eos": true}));
        let before = server.metric("spec_decode_num_draft_tokens_total");
        let whole = server.ask(route, &request);
        let drafts = server.metric("spec_decode_num_draft_tokens_total") - before;
        assert!(drafts > 0.0 && whole["timings"]["draft_n"] == drafts as u64, "{whole}");

        let streamed = events(&server, route, &request);
        let last = match route {
            MESSAGES => &streamed[streamed.len() - 2],
            RESPONSES => &streamed[streamed.len() - 1]["response"],
            _ => &streamed[streamed.len() - 1],
        };
        let usage = &whole["usage"];
        let prompt = ["prompt_tokens", "input_tokens", "cache_read_input_tokens"];
        let prompt: f64 = prompt.iter().filter_map(|count| usage[count].as_f64()).sum();
        for timings in [&whole["timings"], &last["timings"]] {
            let figure = |name: &str| timings[name].as_f64().unwrap();
            assert_eq!(
                [figure("cache_n") + figure("prompt_n"), figure("predicted_n")],
                [prompt, 12.0]
            );
            assert!(figure("prompt_ms") > 0.0 && figure("predicted_ms") > 0.0, "{timings}");
            assert!(figure("queue_ms") >= 0.0 && figure("draft_n_accepted") <= figure("draft_n"));
        }
    }
}

#[test]
fn the_server_describes_its_models_and_its_tokenizer() {
    let server = serve_small("--served-model-name org/laguna");
    let get = |path: &str| server.get(path).1.parse::<Value>().unwrap();
    let listed = get("/v1/models")["data"][0].take();
    assert_eq!([&listed["type"], &listed["display_name"]], ["model", "org/laguna"]);
    assert!(listed["created_at"].as_str().unwrap().ends_with('Z'), "{listed}");
    assert_eq!(
        [get("/v1/models/org/laguna"), get("/v1/models/org%2Flaguna")],
        [listed.clone(), listed]
    );
    refusal(server.get("/v1/models/org"), 404, "The model `org` does not exist");

    let info = get("/tokenizer_info");
    assert!(info["chat_template"].as_str().unwrap().contains("<assistant>"), "{info}");
    for (name, id) in [("eos_token", 2), ("bos_token", 2), ("pad_token", 9)] {
        let request = json!({"prompt": info[name], "add_special_tokens": false});
        assert_eq!(server.ask("/tokenize", &request)["tokens"], json!([id]));
    }
}

#[test]
fn chat_takes_a_list_of_allowed_tools() {
    let server = serve_small("");
    let allowing = |name| {
        let allowed = json!({"mode": "required", "tools": [function(name, json!({}))]});
        let choice = json!({"type": "allowed_tools", "allowed_tools": allowed});
        let tools = json!({"tools": [function("ls", json!({}))], "tool_choice": choice});
        chat(with(tools, json!({"reasoning_effort": "none", "parallel_tool_calls": false})))
    };
    assert_eq!(server.ask(CHAT, &allowing("ls"))["choices"][0]["finish_reason"], "tool_calls");
    refusal(server.post(CHAT, &allowing("cat").to_string()), 400, "allows `cat`");
}
