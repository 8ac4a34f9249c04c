//! What a request can do to the choice of tokens: penalties, biases, formats and forced calls;
//! and the logprobs of that choice.

use laguna_tests::golden;
use serde_json::{Value, json};

use super::agents::{MESSAGES, RESPONSES, function};
use super::{CHAT, COMPLETIONS, CONTEXT, chat, completion, expected, first_choice, ids};
use super::{refusal, serve, serve_small, with};
use crate::server_process::{ServerProcess, command};

const END_OF_TURN: u32 = 24;
const VOCAB_SIZE: usize = 384;

/// So narrow that a model with random weights gets to its end.
fn verdict() -> Value {
    let properties = json!({"ok": {"type": "boolean"}, "by": {"enum": ["me", "you"]}});
    json!({"type": "object", "properties": properties, "required": ["ok", "by"], "additionalProperties": false})
}

fn assert_is_a_verdict(text: &Value) {
    let verdict: Value = text.as_str().unwrap().parse().unwrap();
    assert!(verdict["ok"].is_boolean() && ["me", "you"].iter().any(|by| verdict["by"] == *by));
    assert_eq!(verdict.as_object().unwrap().len(), 2);
}

fn verdict_format() -> Value {
    json!({"type": "json_schema", "json_schema": {"name": "verdict", "schema": verdict()}})
}

#[test]
fn drafting_changes_no_token_and_no_logprob_of_a_shaped_request() {
    let mut plain = command("serve", &golden("s-bf16"));
    let plain = ServerProcess::start(plain.args(["--max-model-len", &CONTEXT.to_string()]));
    let (drafted, greedy) = (serve(), expected("s-bf16", "greedy_ids"));
    let completions = [
        json!({"presence_penalty": 1.5, "frequency_penalty": 1}),
        json!({"repetition_penalty": 1.5, "temperature": 0.7, "seed": 3, "n": 2}),
        json!({"logit_bias": {greedy[12].to_string(): -100}}),
        json!({"stop_token_ids": [greedy[5]], "min_tokens": 8}),
        json!({"response_format": {"type": "json_object"}}),
    ];
    let chats = [
        json!({"response_format": verdict_format()}),
        json!({"tools": [function("judge", verdict())], "tool_choice": "required"}),
    ];
    let thinking = json!({"thinking_token_budget": 3, "frequency_penalty": 1, "max_tokens": 24});
    let completions =
        completions.map(|it| (COMPLETIONS, completion(with(it, json!({"logprobs": 2})))));
    let chats = chats.map(|changes| (CHAT, chat(with(changes, thinking.clone()))));
    for (path, request) in completions.into_iter().chain(chats) {
        let [with, without] = [&drafted, &plain].map(|server| server.ask(path, &request));
        assert_eq!(with["choices"], without["choices"], "{request}");
        assert!(!greedy.starts_with(&ids(&with["choices"][0]["token_ids"])), "{request}");
    }
    assert!(drafted.metric("spec_decode_num_accepted_tokens_total") > 10.0);
}

#[test]
fn a_request_sets_its_own_draft_width() {
    let server = serve();
    let rounds = |drafts: usize| {
        let before = server.metric("spec_decode_num_drafts_total");
        let choice = first_choice(&server, json!({"num_speculative_tokens": drafts}));
        assert_eq!(ids(&choice["token_ids"]), expected("s-bf16", "greedy_ids"));
        (server.metric("spec_decode_num_drafts_total") - before) as usize
    };
    assert_eq!([rounds(0), rounds(3)], [0, expected("s-dflash", "spec.accepted_k3").len()]);
}

#[test]
fn a_bias_a_penalty_and_min_tokens_do_what_they_say() {
    let server = serve_small("");
    let tokens = |changes| {
        let eager = json!({"logit_bias": {END_OF_TURN.to_string(): 100, "100": 50}});
        ids(&first_choice(&server, with(eager, changes))["token_ids"])
    };
    assert_eq!(tokens(json!({})), [END_OF_TURN]);
    assert_eq!(tokens(json!({"min_tokens": 3})), [100, 100, 100, END_OF_TURN]);
    // The bias of 50 is used up after about 25 tokens.
    let worn = tokens(json!({"min_tokens": 40, "max_tokens": 40, "frequency_penalty": 2}));
    let repeats = worn.iter().filter(|&&token| token == 100).count();
    assert!((18..32).contains(&repeats), "{worn:?}");
}

#[test]
fn echoed_and_generated_logprobs_are_those_of_transformers() {
    let server = serve();
    let all = expected("s-bf16", "input_ids");
    let logits: Vec<f32> = expected("s-bf16", "logits").into_iter().map(f32::from_bits).collect();
    let request = completion(json!({"echo": true, "logprobs": 3}));
    let choice = server.ask(COMPLETIONS, &request)["choices"][0].take();
    let scores = &choice["logprobs"];
    assert_eq!(scores["tokens"].as_array().unwrap().len(), all.len());
    assert!(scores["token_logprobs"][0].is_null() && scores["top_logprobs"][0].is_null());
    for (at, row) in (1..all.len()).zip(logits.chunks(VOCAB_SIZE)) {
        let total = row.iter().map(|&logit| f64::from(logit).exp()).sum::<f64>().ln();
        let is_near = |logprob: f64, logit: f32| (logprob + total - f64::from(logit)).abs() < 2e-3;
        let own = &scores["token_logprobs"][at];
        assert!(is_near(own.as_f64().unwrap(), row[all[at] as usize]), "at {at}");
        let top = scores["top_logprobs"][at].as_object().unwrap();
        let best = top.values().filter_map(Value::as_f64).fold(f64::MIN, f64::max);
        assert!(is_near(best, row.iter().copied().fold(f32::MIN, f32::max)), "at {at}");
        assert!(
            (3..=4).contains(&top.len()) && &top[scores["tokens"][at].as_str().unwrap()] == own
        );
    }

    let chunks = server.stream(COMPLETIONS, &request);
    let parts = chunks.iter().map(|chunk| &chunk["choices"][0]);
    assert_eq!(
        choice["text"],
        parts.clone().filter_map(|it| it["text"].as_str()).collect::<String>()
    );
    for member in ["tokens", "token_logprobs", "top_logprobs", "text_offset"] {
        let lists = parts.clone().filter_map(|part| part["logprobs"][member].as_array());
        assert_eq!(scores[member], lists.flatten().cloned().collect::<Value>());
    }
}

#[test]
fn a_prompt_can_be_scored_alone_with_the_places_of_its_tokens() {
    let server = serve_small("");
    let request = json!({"prompt": "é a", "echo": true, "logprobs": 0, "max_tokens": 0});
    let reply = server.ask(COMPLETIONS, &request);
    let choice = &reply["choices"][0];
    assert_eq!((&choice["text"], &reply["usage"]["completion_tokens"]), (&json!("é a"), &json!(0)));
    let tokens = json!(["\u{3008}|EOS|\u{3009}", r"bytes:\xc3", r"bytes:\xa9", " a"]);
    assert_eq!(choice["logprobs"]["tokens"], tokens);
    assert_eq!(choice["logprobs"]["text_offset"], json!([0, 0, 1, 1]));
}

#[test]
fn chat_logprobs_spell_the_turn_and_its_reasoning_can_be_left_out() {
    let server = serve_small("--thinking-token-budget 4");
    let changes = json!({"logprobs": true, "top_logprobs": 2, "skip_special_tokens": false});
    let request = chat(with(changes, json!({"temperature": 0, "ignore_eos": true})));
    let choice = server.ask(CHAT, &request)["choices"][0].take();
    let entries = choice["logprobs"]["content"].as_array().unwrap();
    let bytes = entries.iter().flat_map(|entry| ids(&entry["bytes"])).map(|byte| byte as u8);
    let [reasoning, content] =
        ["reasoning", "content"].map(|it| choice["message"][it].as_str().unwrap());
    let spelled = String::from_utf8_lossy(&bytes.collect::<Vec<_>>()).into_owned();
    assert_eq!(spelled, format!("{reasoning}</think>{content}"));
    for (index, entry) in entries.iter().enumerate() {
        let top = entry["top_logprobs"].as_array().unwrap();
        // Only the tag that the budget forced was not the model's first choice.
        assert_eq!((top.len(), top[0]["logprob"] == entry["logprob"]), (2, index != 4));
    }

    let brief = server.ask(CHAT, &with(request, json!({"include_reasoning": false})));
    let message = &brief["choices"][0]["message"];
    assert!(message["reasoning"].is_null() && message["content"] == content, "{message}");
}

#[test]
fn each_api_keeps_the_content_to_a_schema_after_free_reasoning() {
    let server = serve_small("--thinking-token-budget 6");
    for seed in 0..3 {
        let request =
            chat(json!({"seed": seed, "max_tokens": 500, "response_format": verdict_format()}));
        let choice = server.ask(CHAT, &request)["choices"][0].take();
        assert!(choice["finish_reason"] == "stop" && choice["message"]["reasoning"].is_string());
        assert_is_a_verdict(&choice["message"]["content"]);
    }
    let format = json!({"type": "json_schema", "schema": verdict()});
    let request = chat(json!({"max_tokens": 500, "output_config": {"format": format}}));
    assert_is_a_verdict(&server.ask(MESSAGES, &request)["content"][1]["text"]);
    let request = json!({"input": "Hi", "seed": 1, "text": {"format": format}});
    assert_is_a_verdict(&server.ask(RESPONSES, &request)["output"][1]["content"][0]["text"]);
    // Neither of these can keep a finished document from ending.
    let changes = json!({"max_tokens": 500, "min_tokens": 500, "ignore_eos": true});
    let choice = first_choice(&server, with(changes, json!({"response_format": verdict_format()})));
    assert_is_a_verdict(&choice["text"]);
}

#[test]
fn a_forced_call_has_a_known_name_and_valid_arguments() {
    let server = serve_small("--thinking-token-budget 3");
    let ask = |changes| {
        let tools = json!([function("judge", verdict()), function("jump", verdict())]);
        let request = json!({"tools": tools, "max_tokens": 500, "parallel_tool_calls": false});
        server.ask(CHAT, &chat(with(request, changes)))["choices"][0].take()
    };
    let favour = |text: &str| {
        let token = &server.ask("/tokenize", &json!({"content": text}))["tokens"][0];
        json!({token.to_string(): 50})
    };
    let named = json!({"type": "function", "function": {"name": "jump"}});
    for (changes, name, reason) in [
        (json!({"tool_choice": "required", "logit_bias": favour("d")}), "judge", "tool_calls"),
        (json!({"tool_choice": "required", "logit_bias": favour("m")}), "jump", "tool_calls"),
        (json!({"tool_choice": named, "logit_bias": favour("d")}), "jump", "stop"),
    ] {
        let choice = ask(changes);
        let call = &choice["message"]["tool_calls"][0]["function"];
        assert!(call["name"] == name && choice["finish_reason"] == reason, "{choice}");
        assert_is_a_verdict(&call["arguments"]);
    }

    // With a format, the model still chooses whether to call.
    let either =
        |start| ask(json!({"response_format": verdict_format(), "logit_bias": favour(start)}));
    assert_is_a_verdict(
        &either("<tool_call>")["message"]["tool_calls"][0]["function"]["arguments"],
    );
    assert_is_a_verdict(&either("{")["message"]["content"]);
}

#[test]
fn a_tool_that_cannot_be_enforced_costs_no_other_its_schema() {
    let server = serve_small("--thinking-token-budget 0");
    let strict = |mut tool: Value| {
        tool["function"]["strict"] = true.into();
        tool
    };
    let token =
        |text: &str| server.ask("/tokenize", &json!({"content": text}))["tokens"][0].to_string();
    let request = |tools: Value, tool_choice: &str, favoured: &[&str]| {
        let bias: Value = favoured.iter().zip([100, 50]).map(|(it, by)| (token(it), by)).collect();
        let once = json!({"max_tokens": 500, "parallel_tool_calls": false, "logit_bias": bias});
        chat(with(once, json!({"tools": tools, "tool_choice": tool_choice})))
    };
    let ahead = json!({"properties": {"k": {"type": "string", "pattern": "^(?!secret)"}}});
    let (judge, ahead) = (strict(function("judge", verdict())), function("ahead", ahead));
    for _ in 0..2 {
        let reply = server.ask(CHAT, &request(json!([ahead, judge]), "required", &["j"]));
        assert_is_a_verdict(
            &reply["choices"][0]["message"]["tool_calls"][0]["function"]["arguments"],
        );
    }
    assert!(server.wait_for_log("not enforced").ends_with("1: `ahead` (pattern)"));
    assert_eq!(server.log().matches("not enforced").count(), 1);

    let refused = request(json!([judge, strict(ahead)]), "auto", &[]).to_string();
    let error = refusal(server.post(CHAT, &refused), 400, "the schema of `ahead`");
    assert_eq!(error["param"], "tools");
}

#[test]
fn parse_repairs_a_slip_and_reads_much_markup_at_once() {
    let server = serve_small("");
    let tools = json!([function("f", json!({"properties": {"s": {"type": "string"}}}))]);
    let parse = |output: String| server.ask("/parse", &json!({"tools": tools, "output": output}));
    let start = "<tool_call>f<arg_key>s</arg_key><arg_value>";
    let calls = parse(format!("{start}x</tool_call>").repeat(5000))["tool_calls"].take();
    assert_eq!(calls, json!(vec![json!({"name": "f", "arguments": {"s": "x"}}); 5000]));
    for tag in ["</tool_call> ", "</arg_value> ", "<tool_call>", "<arg_key>", "<tool_call>{'"] {
        let output = format!("{start}x{}y", tag.repeat(10_000));
        assert_eq!(parse(output.clone())["content"], output);
    }
}
