//! `serve` and `run` as their users meet them, on the golden Laguna with its drafter.

mod agents;
mod bodies;
mod builtin;
mod cache;
mod clients;
mod limits;
mod log;
mod operations;
mod settings;
mod shaping;
mod sockets;
#[cfg(all(unix, feature = "viewer"))]
mod stories;
#[cfg(target_os = "linux")]
mod tiers;
mod trace;
mod trace_file;

use std::io::{Read, Write};
use std::net::{TcpListener, TcpStream};
use std::process::{Command, Stdio};
use std::{fs, thread};

use crate::server_process::{ServerProcess, command};
use laguna_tests::golden;
use safetensors::SafeTensors;
use serde_json::{Value, json};

const CHAT: &str = "/v1/chat/completions";
const COMPLETIONS: &str = "/v1/completions";
const CONTEXT: usize = 512;

fn expected(case: &str, tensor: &str) -> Vec<u32> {
    let bytes = fs::read(golden(case).join("expected.safetensors")).unwrap();
    let view = SafeTensors::deserialize(&bytes).unwrap().tensor(tensor).unwrap();
    view.data().as_chunks().0.iter().map(|&word| u32::from_le_bytes(word)).collect()
}

/// With a fixed count of drafts, because the policy follows the clock.
fn drafting(subcommand: &str, context: usize) -> Command {
    let mut command = adaptive(subcommand, context);
    command.args(["--num-speculative-tokens", "7"]);
    command
}

fn adaptive(subcommand: &str, context: usize) -> Command {
    let mut command = command(subcommand, &golden("s-bf16"));
    command.arg("--draft").arg(golden("s-dflash")).args(["--max-model-len", &context.to_string()]);
    command
}

fn serve() -> ServerProcess {
    ServerProcess::start(&mut drafting("serve", CONTEXT))
}

/// The cheapest golden model, for tests that need many steps.
fn serve_small(flags: &str) -> ServerProcess {
    // It repeats itself, so look-up drafts would take those steps away.
    let flags = ["--num-speculative-tokens", "0"].into_iter().chain(flags.split_whitespace());
    ServerProcess::start(command("serve", &golden("w4a16-asym")).args(flags))
}

/// The whole of a reply, with its status line and headers.
fn read_all(mut connection: TcpStream) -> String {
    let mut reply = String::new();
    connection.read_to_string(&mut reply).unwrap();
    reply
}

fn with(mut request: Value, changes: Value) -> Value {
    request.as_object_mut().unwrap().extend(changes.as_object().unwrap().clone());
    request
}

/// A completion that gives the golden greedy tokens, unless `changes` say otherwise.
fn completion(changes: Value) -> Value {
    let prompt = expected("s-bf16", "prompt_ids");
    let request =
        json!({"prompt": prompt, "temperature": 0, "max_tokens": 32, "return_token_ids": true});
    with(request, changes)
}

fn chat(changes: Value) -> Value {
    let messages = json!([{"role": "user", "content": "Hi"}]);
    let request =
        json!({"messages": messages, "seed": 1, "max_tokens": 12, "return_token_ids": true});
    with(request, changes)
}

fn ids(list: &Value) -> Vec<u32> {
    serde_json::from_value(list.clone()).unwrap()
}

fn first_choice(server: &ServerProcess, changes: Value) -> Value {
    server.ask(COMPLETIONS, &completion(changes))["choices"][0].take()
}

fn assert_gives_the_golden_tokens(server: &ServerProcess) {
    let choice = first_choice(server, json!({}));
    assert_eq!(ids(&choice["token_ids"]), expected("s-bf16", "greedy_ids"));
}

#[test]
fn a_text_prompt_gives_the_golden_tokens() {
    let server = serve();
    let report: Value =
        fs::read_to_string(golden("s-bf16").join("report.json")).unwrap().parse().unwrap();
    let text = report["prompt_text"].as_str().unwrap();
    for prompt in [text.to_owned(), format!("\u{3008}|EOS|\u{3009}{text}")] {
        let reply = server.ask(COMPLETIONS, &completion(json!({"prompt": prompt})));
        let choice = &reply["choices"][0];
        assert_eq!(ids(&choice["prompt_token_ids"]), expected("s-bf16", "prompt_ids"));
        assert_eq!(ids(&choice["token_ids"]), expected("s-bf16", "greedy_ids"));
        assert_eq!(choice["finish_reason"], "length");
        assert_eq!(reply["object"], "text_completion");
        let counts = ["prompt_tokens", "completion_tokens", "total_tokens"];
        assert_eq!(counts.map(|count| &reply["usage"][count]), [64, 32, 96]);
    }
}

#[test]
fn the_server_describes_itself() {
    let server = serve();
    assert_eq!(server.get("/health"), (200, String::new()));
    let models: Value = server.get("/v1/models").1.parse().unwrap();
    let name = &models["data"][0]["id"];
    assert_eq!(name, golden("s-bf16").to_str().unwrap());
    assert_eq!(models["data"][0]["max_model_len"], CONTEXT);
    assert_eq!(&server.ask(CHAT, &chat(json!({"model": name})))["model"], name);
}

#[test]
fn a_stream_adds_up_to_the_whole_reply() {
    // With the cache, the second of two equal requests would have another `usage`.
    let server = ServerProcess::start(drafting("serve", CONTEXT).arg("--no-enable-prefix-caching"));
    let changes =
        json!({"n": 2, "temperature": 1, "seed": 7, "stream_options": {"include_usage": true}});
    for (path, request, whole_text, delta_text) in [
        (COMPLETIONS, completion(changes.clone()), "/text", "/text"),
        (CHAT, chat(changes.clone()), "/message/reasoning", "/delta/reasoning"),
        (
            CHAT,
            chat(with(changes, json!({"reasoning_effort": "none"}))),
            "/message/content",
            "/delta/content",
        ),
    ] {
        let whole = server.ask(path, &request);
        let mut chunks = server.stream(path, &request);
        let last = chunks.pop().unwrap();
        assert_eq!((&last["choices"], &last["usage"]), (&json!([]), &whole["usage"]));
        assert!(chunks.iter().all(|chunk| chunk["id"] == last["id"]));
        assert_eq!(chunks[0]["prompt_token_ids"], whole["prompt_token_ids"]);

        for index in 0..2 {
            let choice = &whole["choices"][index];
            let parts = chunks.iter().map(|chunk| &chunk["choices"][0]);
            let parts: Vec<_> = parts.filter(|part| part["index"] == index).collect();
            let text: String =
                parts.iter().filter_map(|part| part.pointer(delta_text)?.as_str()).collect();
            let tokens: Vec<u32> = parts.iter().flat_map(|part| ids(&part["token_ids"])).collect();
            let ends: Vec<_> = parts.iter().map(|part| &part["finish_reason"]).collect();
            assert_eq!(choice.pointer(whole_text).unwrap(), &text);
            assert_eq!(tokens, ids(&choice["token_ids"]));
            assert_eq!(parts[0]["prompt_token_ids"], choice["prompt_token_ids"]);
            assert_eq!(ends.iter().position(|end| !end.is_null()), Some(ends.len() - 1));
            assert_eq!(ends[ends.len() - 1], &choice["finish_reason"]);
        }
    }
}

#[test]
fn a_chat_prompt_has_one_bos_and_follows_the_templates_variables() {
    let server = serve();
    for (thinking, tag) in [(true, 18), (false, 19)] {
        let request = chat(json!({"chat_template_kwargs": {"enable_thinking": thinking}}));
        let prompt = ids(&server.ask(CHAT, &request)["prompt_token_ids"]);
        assert_eq!(prompt.iter().rposition(|&token| token == 2), Some(0));
        assert!(prompt.ends_with(&[23, tag]), "{prompt:?}");
    }
    let opening = &server.stream(CHAT, &chat(json!({})))[0];
    assert_eq!(opening["object"], "chat.completion.chunk");
    assert_eq!(opening["choices"][0]["delta"], json!({"role": "assistant", "content": ""}));
}

#[test]
fn a_seed_fixes_the_tokens_with_or_without_a_drafter() {
    let drafted = ServerProcess::start(&mut adaptive("serve", CONTEXT));
    let plain =
        ServerProcess::start(command("serve", &golden("s-bf16")).args(["--max-model-len", "256"]));
    let sample = |server, seed: Value| {
        let changes = json!({"temperature": 1, "seed": seed, "ignore_eos": true});
        ids(&first_choice(server, changes)["token_ids"])
    };
    assert_eq!(sample(&drafted, json!(-5)), sample(&plain, json!(-5)));
    assert_ne!(sample(&drafted, json!(5)), sample(&drafted, json!(6)));
    assert_ne!(sample(&drafted, Value::Null), sample(&drafted, Value::Null));

    let pair = drafted.ask(COMPLETIONS, &completion(json!({"temperature": 1, "seed": 5, "n": 2})));
    assert_ne!(pair["choices"][0]["token_ids"], pair["choices"][1]["token_ids"]);
}

#[test]
fn each_filter_at_its_narrowest_is_greedy() {
    let server = serve();
    for filter in [json!({"top_k": 1}), json!({"top_p": 1e-6}), json!({"min_p": 1})] {
        let choice = first_choice(&server, with(json!({"temperature": 1}), filter));
        assert_eq!(ids(&choice["token_ids"]), expected("s-bf16", "greedy_ids"));
    }
}

#[test]
fn stops_end_a_choice_inside_a_block_of_drafts() {
    let server = serve();
    let greedy = expected("s-bf16", "greedy_ids");
    let whole = first_choice(&server, json!({}))["text"].take();
    let before = |stop| whole.as_str().unwrap().split_once(stop).unwrap().0;
    // Token 9 is " G", and token 10 a form feed.
    for (changes, text, tokens, reason) in [
        (json!({"stop": ["never", "G\u{c}"]}), before("G\u{c}"), 11, json!("G\u{c}")),
        (json!({"stop_token_ids": [greedy[9]]}), before(" G"), 10, json!(greedy[9])),
    ] {
        let choice = first_choice(&server, changes);
        assert_eq!(choice["text"], text);
        assert_eq!(ids(&choice["token_ids"]), greedy[..tokens]);
        assert_eq!((&choice["finish_reason"], &choice["stop_reason"]), (&json!("stop"), &reason));
    }
    assert_eq!(server.series("request_success_total", r#""stop""#), [2.0]);
}

#[test]
fn a_completion_has_16_tokens_unless_asked() {
    let choice = first_choice(&serve(), json!({"max_tokens": null}));
    assert_eq!(ids(&choice["token_ids"]).len(), 16);
}

#[test]
fn the_drafting_counters_match_the_golden_acceptances() {
    for drafts in [3, 7, 15] {
        let mut serve = adaptive("serve", CONTEXT);
        let server =
            ServerProcess::start(serve.args(["--num-speculative-tokens", &drafts.to_string()]));
        assert_gives_the_golden_tokens(&server);

        let rounds = expected("s-dflash", &format!("spec.accepted_k{drafts}"));
        let accepted = f64::from(rounds.iter().sum::<u32>());
        assert_eq!(server.metric("spec_decode_num_drafts_total"), rounds.len() as f64);
        assert_eq!(server.metric("spec_decode_num_accepted_tokens_total"), accepted);
        // Rounds near `max_tokens` may verify fewer drafts than asked for.
        let drafted = server.metric("spec_decode_num_draft_tokens_total");
        assert!(
            accepted < drafted && drafted <= f64::from(drafts) * rounds.len() as f64,
            "{drafted}"
        );
        for position in 0..drafts {
            let label = format!(r#"position="{position}""#);
            let reached = rounds.iter().filter(|&&accepted| accepted > position).count() as f64;
            assert_eq!(
                server.series("spec_decode_num_accepted_tokens_per_pos_total", &label),
                [reached]
            );
        }
        assert_eq!(server.metric("prompt_tokens_total"), 64.0);
        assert_eq!(server.metric("generation_tokens_total"), 32.0);
    }
}

#[test]
fn concurrent_requests_and_lists_of_prompts_do_not_disturb_each_other() {
    let server = serve();
    thread::scope(|scope| {
        for _ in 0..4 {
            scope.spawn(|| assert_gives_the_golden_tokens(&server));
        }
    });

    let (tokens, starts) = (expected("s-bf16", "input_ids"), [64, 80, 71]);
    let changes = json!({"prompt": starts.map(|start| &tokens[..start]), "max_tokens": 8, "n": 2});
    let reply = server.ask(COMPLETIONS, &completion(changes));
    assert_eq!(reply["usage"]["prompt_tokens"], 64 + 80 + 71);
    for index in 0..6 {
        let (choice, start) = (&reply["choices"][index], starts[index / 2]);
        assert_eq!(choice["index"], index);
        assert_eq!(ids(&choice["token_ids"]), tokens[start..start + 8]);
    }
}

#[test]
fn hanging_up_cancels_a_request() {
    let server = ServerProcess::start(&mut drafting("serve", 16384));
    for stream in [true, false] {
        let before = server.metric("generation_tokens_total");
        let endless =
            completion(json!({"max_tokens": 16000, "ignore_eos": true, "stream": stream}));
        let connection = server.open(COMPLETIONS, &endless);
        server.wait_for_metric("generation_tokens_total", |tokens| tokens > before);
        assert_eq!(server.metric("num_requests_running"), 1.0);
        drop(connection);
        server.wait_for_metric("num_requests_running", |running| running == 0.0);
        assert!(server.metric("generation_tokens_total") - before < 16000.0);
    }
    assert_gives_the_golden_tokens(&server);
}

#[test]
fn a_bad_field_is_named_and_the_server_goes_on() {
    let server = serve();
    let tools = json!([{"type": "function", "function": {"name": "ls"}}]);
    let overflow = "maximum context length is 512 tokens. However, your prompt contains 512 input";
    let completions = [
        (json!({"prompt": null}), "prompt", "required"),
        (json!({"prompt": []}), "prompt", "empty"),
        (json!({"prompt": [1, -1]}), "prompt", "a list of token ids"),
        (json!({"prompt": [[1], [384]]}), "prompt", "384 is out of range"),
        (json!({"prompt": vec![1; CONTEXT], "stream": true}), "prompt", overflow),
        (json!({"max_tokens": 0}), "max_tokens", "at least 1"),
        (json!({"max_tokens": 1.5}), "max_tokens", "expected an integer"),
        (json!({"temperature": "hot"}), "temperature", "expected a number"),
        (json!({"temperature": -1}), "temperature", "0 or more"),
        (json!({"top_p": 0}), "top_p", "above 0"),
        (json!({"top_k": -2}), "top_k", "-1 or more"),
        (json!({"seed": 0.5}), "seed", "an integer"),
        (json!({"n": 5000}), "n", "1024 choices"),
        (json!({"stop": [""]}), "stop", "empty"),
        (json!({"stop_token_ids": [1, "a"]}), "stop_token_ids[1]", "a token id"),
        (
            json!({"stream_options": {"include_usage": 1}}),
            "stream_options.include_usage",
            "boolean",
        ),
        (json!({"logprobs": 21}), "logprobs", "from 0 to 20"),
        (json!({"logit_bias": {"384": 1}}), "logit_bias", "384 is out of range"),
        (json!({"logit_bias": {"7": 101}}), "logit_bias", "from -100 to 100"),
        (json!({"stop_token_ids": [384]}), "stop_token_ids", "384 is out of range"),
        (json!({"min_tokens": 33}), "min_tokens", "more than max_tokens"),
        (json!({"num_speculative_tokens": -1}), "num_speculative_tokens", "not negative"),
        (json!({"suffix": "}"}), "suffix", "not implemented"),
    ];
    let chats = [
        (json!({"messages": "Hi"}), "messages", "expected a list"),
        (json!({"messages": [{"content": "Hi"}]}), "messages[0].role", "required"),
        (json!({"messages": [{"role": "sytem", "content": "Hi"}]}), "messages[0].role", "`sytem`"),
        (json!({"messages": [{"role": "user", "content": 5}]}), "messages[0].content", "a string"),
        (json!({"messages": [7]}), "messages[0]", "expected an object"),
        (json!({"chat_template_kwargs": [1]}), "chat_template_kwargs", "an object"),
        (json!({"tool_choice": "required"}), "tool_choice", "no tools"),
        (json!({"tool_choice": "any"}), "tool_choice", "`required`"),
        (
            json!({"tools": tools, "tool_choice": {"function": {"name": "cat"}}}),
            "tool_choice",
            "`cat`",
        ),
        (json!({"frequency_penalty": 2.5}), "frequency_penalty", "from -2 to 2"),
        (json!({"repetition_penalty": 0}), "repetition_penalty", "from 0.001"),
        (json!({"top_logprobs": 2}), "top_logprobs", "needs `logprobs: true`"),
        (json!({"response_format": {"type": "xml"}}), "response_format.type", "`json_object`"),
        (
            json!({"response_format": {"type": "json_schema", "json_schema": {"name": "n"}}}),
            "response_format.json_schema.schema",
            "required",
        ),
    ];
    let completions =
        completions.map(|(changes, param, cause)| (COMPLETIONS, completion(changes), param, cause));
    let chats = chats.map(|(changes, param, cause)| (CHAT, chat(changes), param, cause));
    for (path, request, param, cause) in completions.into_iter().chain(chats) {
        let error = refusal(server.post(path, &request.to_string()), 400, cause);
        assert_eq!(error["param"], param);
    }

    let harmless = json!({"best_of": 1.0, "logprobs": false, "stop": null, "novel": 1});
    server.ask(CHAT, &chat(with(harmless, json!({"tools": tools, "tool_choice": "none"}))));
    assert_gives_the_golden_tokens(&server);
}

#[test]
fn a_bad_body_route_or_model_is_explained_and_the_server_goes_on() {
    let server = serve();
    refusal(server.post(CHAT, r#"{"messages": ["#), 400, "not valid JSON");
    refusal(server.post(CHAT, ""), 400, "not valid JSON");
    refusal(server.post(CHAT, "[]"), 400, "must be a JSON object");
    refusal(server.post(CHAT, &" ".repeat((64 << 20) + 1)), 413, "64 MiB");
    refusal(server.get(CHAT), 405, "does not take the method GET");
    refusal(server.get("/v2/models"), 404, "no endpoint GET /v2/models");
    let other = chat(json!({"model": "other"})).to_string();
    let error = refusal(server.post(CHAT, &other), 404, "The model `other` does not exist.");
    assert_eq!(error["code"], "model_not_found");
    assert_gives_the_golden_tokens(&server);
}

fn refusal((status, text): (u16, String), expected_status: u16, cause: &str) -> Value {
    let error = text.parse::<Value>().unwrap()["error"].take();
    assert_eq!(status, expected_status, "{text}");
    assert!(error["message"].as_str().unwrap().contains(cause), "{text}");
    assert_eq!(error["type"], if status < 500 { "invalid_request_error" } else { "server_error" });
    error
}

/// A copy of the golden target, with each file changed by `edit`.
fn edited_checkpoint(edit: impl Fn(&str, &mut Vec<u8>)) -> tempfile::TempDir {
    let folder = tempfile::tempdir().unwrap();
    for file in ["config.json", "generation_config.json", "tokenizer.json", "model.safetensors"] {
        let mut bytes = fs::read(golden("s-bf16").join(file)).unwrap();
        edit(file, &mut bytes);
        fs::write(folder.path().join(file), bytes).unwrap();
    }
    folder
}

fn serve_folder(folder: &tempfile::TempDir) -> ServerProcess {
    ServerProcess::start(command("serve", folder.path()).args(["--max-model-len", "256"]))
}

#[test]
fn the_checkpoint_sets_the_end_tokens_and_the_default_sampling() {
    let greedy = expected("s-bf16", "greedy_ids");
    let folder = edited_checkpoint(|file, bytes| {
        if file == "generation_config.json" {
            *bytes = json!({"eos_token_id": greedy[4], "temperature": 0}).to_string().into();
        }
    });
    let server = serve_folder(&folder);
    let choice = first_choice(&server, json!({"temperature": null}));
    assert_eq!(ids(&choice["token_ids"]), greedy[..5]);
    assert_eq!((&choice["finish_reason"], &choice["stop_reason"]), (&json!("stop"), &Value::Null));
    assert_eq!(ids(&first_choice(&server, json!({"ignore_eos": true}))["token_ids"]), greedy);
}

#[test]
fn a_nan_fails_only_its_own_request() {
    const POISONED_TOKEN: usize = 60;
    let folder = edited_checkpoint(|file, bytes| {
        if file == "model.safetensors" {
            let (header_bytes, header) = SafeTensors::read_metadata(bytes).unwrap();
            let table = header.info("model.embed_tokens.weight").unwrap();
            let row = 8 + header_bytes + table.data_offsets.0 + POISONED_TOKEN * table.shape[1] * 2;
            bytes[row..row + 2].copy_from_slice(&0x7fc0_u16.to_le_bytes());
        }
    });
    let server = serve_folder(&folder);
    let prompt = [vec![2, POISONED_TOKEN], vec![100; 64]].concat();
    let poisoned = completion(json!({"prompt": prompt}));
    refusal(server.post(COMPLETIONS, &poisoned.to_string()), 500, "NaN");
    let reply = read_all(server.open(COMPLETIONS, &poisoned));
    assert!(reply.contains("x-should-retry: false"), "{reply}");
    let chunks = server.stream(COMPLETIONS, &poisoned);
    assert!(chunks[0]["error"]["message"].as_str().unwrap().contains("NaN"), "{chunks:?}");
    assert_eq!(server.metric("prefix_cache_queries_total"), 3.0 * prompt.len() as f64);
    assert_eq!(server.metric("prefix_cache_hits_total"), 0.0);
    assert_gives_the_golden_tokens(&server);
}

#[test]
fn a_port_in_use_is_reported_before_the_model_is_looked_at() {
    let taken = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = taken.local_addr().unwrap().port().to_string();
    let output =
        command("serve", "no/such/model".as_ref()).args(["--port", &port]).output().unwrap();
    let message = String::from_utf8(output.stderr).unwrap();
    assert!(!output.status.success());
    assert!(message.contains(&format!("port {port} on 127.0.0.1 is already in use")), "{message}");
    assert_eq!(message.lines().count(), 1, "{message}");
}

#[test]
fn run_answers_as_the_server_does() {
    let server = serve();
    // The golden model's text holds no think tags, so its turns go back as they are.
    let answer = |messages: &[Value]| {
        let changes = json!({"messages": messages, "reasoning_effort": "none"});
        server.ask(CHAT, &chat(changes))["choices"][0]["message"].take()
    };
    let turn = |role, content| json!({"role": role, "content": content});
    let mut messages = vec![turn("system", "Be brief."), turn("user", "Hi")];
    let first = answer(&messages);
    messages.extend([first.clone(), turn("user", "More")]);
    let [first, second] =
        [first, answer(&messages)].map(|turn| format!("{}\n", turn["content"].as_str().unwrap()));

    let run = |arguments: &[&str], input: &str| {
        let mut run = drafting("run", CONTEXT);
        run.args(["--system", "Be brief.", "--thinking", "false", "--seed", "1"]);
        run.args(["--max-tokens", "12"]).args(arguments);
        let mut child = run
            .stdin(Stdio::piped())
            .stdout(Stdio::piped())
            .stderr(Stdio::piped())
            .spawn()
            .unwrap();
        child.stdin.take().unwrap().write_all(input.as_bytes()).unwrap();
        let output = child.wait_with_output().unwrap();
        let log = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.success(), "{log}");
        assert!(log.contains(" tok/s") && log.contains("acceptance length "), "{log}");
        String::from_utf8(output.stdout).unwrap()
    };
    assert_eq!(run(&["--prompt", "Hi"], ""), first);
    assert_eq!(run(&[], "Hi\r\n\nMore\n"), first + &second);
}
