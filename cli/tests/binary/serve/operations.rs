//! What an operator relies on: stopping, overload, web pages and the log.

use std::io::{Read, Write};

use laguna_tests::golden;
use serde_json::{Value, json};

use super::agents::MESSAGES;
use super::{CHAT, COMPLETIONS, chat, completion, read_all, refusal, serve_small};
#[cfg(unix)]
use crate::server_process::signal;
use crate::server_process::{ServerProcess, command};

fn endless() -> Value {
    completion(json!({"max_tokens": 30000, "ignore_eos": true, "stream": true}))
}

#[cfg(unix)]
#[test]
fn sigterm_lets_a_request_run_to_its_end() {
    let mut server = serve_small("--shutdown-timeout 600");
    let body = completion(json!({"ignore_eos": true})).to_string();
    let head = format!("POST {COMPLETIONS} HTTP/1.1\r\ncontent-length: {}", body.len());
    let mut connection = server.send(&format!("{head}\r\nexpect: 100-continue"), "");
    connection.read_exact(&mut [0; "HTTP/1.1 100 Continue\r\n\r\n".len()]).unwrap();
    signal(&server.child, "TERM");
    server.wait_for_log("draining");

    connection.write_all(body.as_bytes()).unwrap();
    let reply = read_all(connection);
    assert!(reply.contains(r#""completion_tokens":32"#), "{reply}");
    assert!(server.child.wait().unwrap().success());
}

#[cfg(unix)]
#[test]
fn ctrl_c_a_second_signal_and_the_timeout_cut_requests_short() {
    for (signals, timeout) in [(&["INT"][..], 600), (&["TERM", "TERM"], 600), (&["TERM"], 0)] {
        let mut server = serve_small(&format!("--shutdown-timeout {timeout}"));
        let connection = server.open(COMPLETIONS, &endless());
        server.wait_for_metric("generation_tokens_total", |tokens| tokens > 0.0);
        for name in signals {
            signal(&server.child, name);
            server.wait_for_log(if *name == "TERM" { "draining" } else { "shutting down" });
        }
        let reply = read_all(connection);
        assert!(reply.contains("The engine stopped") && reply.contains("[DONE]"), "{reply}");
        assert!(server.child.wait().unwrap().success());
    }
}

#[test]
fn a_step_past_its_deadline_fails_the_requests_and_the_process() {
    let flags = ["--step-timeout", "0.2", "--max-model-len", "8192", "--max-num-seqs", "1"];
    let mut serve = command("serve", &golden("s-bf16"));
    let mut server =
        ServerProcess::start(serve.args(flags).args(["--max-num-batched-tokens", "8000"]));
    let request = completion(json!({"prompt": vec![100; 8000], "n": 2}));
    refusal(server.post(COMPLETIONS, &request.to_string()), 500, "stopped responding");
    assert_eq!(server.child.wait().unwrap().code(), Some(1));
    server.wait_for_log("raise --step-timeout");
}

#[test]
fn a_full_queue_answers_503_until_it_has_room() {
    let server = serve_small("--max-num-seqs 1 --max-queued-requests 2");
    let running = server.open(COMPLETIONS, &endless());
    server.wait_for_metric("generation_tokens_total", |tokens| tokens > 0.0);
    let waiting = [1.0, 2.0].map(|count| {
        let connection = server.open(COMPLETIONS, &endless());
        server.wait_for_metric("num_requests_waiting", |waiting| waiting == count);
        connection
    });
    for (path, kind) in [(CHAT, "server_error"), (MESSAGES, "overloaded_error")] {
        let reply = read_all(server.open(path, &chat(json!({}))));
        for part in ["HTTP/1.1 503", "retry-after: ", "The queue is full", kind] {
            assert!(reply.contains(part), "{reply}");
        }
    }
    assert_eq!(server.get("/health").0, 200);

    drop((running, waiting));
    server.wait_for_metric("num_requests_waiting", |waiting| waiting == 0.0);
    server.ask(CHAT, &chat(json!({})));
}

#[test]
fn a_client_that_stops_reading_loses_its_request_and_holds_up_no_other() {
    // The name is in every chunk, so that the socket's buffers fill soon.
    let server = serve_small(&format!("--served-model-name {}", "x".repeat(20_000)));
    let connection = server.open(COMPLETIONS, &endless());
    server.wait_for_metric("generation_tokens_total", |tokens| tokens > 0.0);
    server.ask(CHAT, &chat(json!({})));
    server.wait_for_log("stopped reading");
    assert!(server.metric("generation_tokens_total") < 30000.0);
    let reply = read_all(connection);
    assert!(reply.contains("the client stopped reading") && reply.contains("[DONE]"));
    assert_eq!(server.metric("num_requests_running"), 0.0);
}

#[test]
fn only_the_allowed_web_pages_are_served() {
    let ask = |server: &ServerProcess, method: &str, origin: &str| {
        let body = if method == "POST" { chat(json!({})).to_string() } else { String::new() };
        let head = format!(
            "{method} {CHAT} HTTP/1.1\r\norigin: {origin}\r\ncontent-type: text/plain\r\n\
             access-control-request-method: POST\r\ncontent-length: {}",
            body.len()
        );
        let reply = read_all(server.send(&head, &body));
        let status: u16 = reply["HTTP/1.1 ".len()..][..3].parse().unwrap();
        (status, reply.contains(&format!("access-control-allow-origin: {origin}")))
    };
    let closed = serve_small("");
    let open = serve_small(r#"--allowed-origins ["http://a.test","http://b.test"]"#);
    for (server, origin) in
        [(&closed, "http://b.test"), (&closed, "null"), (&open, "http://c.test")]
    {
        assert_eq!(ask(server, "POST", origin), (403, false));
        assert!(!ask(server, "OPTIONS", origin).1);
        assert_eq!(server.metric("prompt_tokens_total"), 0.0);
    }
    for method in ["OPTIONS", "POST"] {
        assert_eq!(ask(&open, method, "http://b.test"), (200, true));
    }
}

#[test]
fn the_log_explains_a_cache_miss_and_holds_no_prompt_or_key() {
    let server = serve_small("--api-key hidden-key");
    assert!(server.address.starts_with("127.0.0.1:"));
    assert!(server.wait_for_log("without a drafter").contains("--draft"));
    let line = |second_reasoning: &str| {
        let question = json!({"role": "user", "content": "hidden question"});
        let answer =
            |reasoning| json!({"role": "assistant", "reasoning": reasoning, "content": "hidden"});
        let messages =
            json!([question, answer("Hm."), question, answer(second_reasoning), question]);
        let request = chat(json!({"messages": messages})).to_string();
        let reply: Value =
            server.post_with(CHAT, ("x-api-key", "hidden-key"), &request).1.parse().unwrap();
        server.wait_for_log(reply["id"].as_str().unwrap())
    };
    let (cold, stripped) = (line("Hm."), line(""));
    assert!(cold.contains("the first 0 cached") && !cold.contains("their reasoning"), "{cold}");
    for part in ["cache after 1 of 2 earlier answers", "turns without their reasoning: 1", "tok/s"]
    {
        assert!(stripped.contains(part), "{stripped}");
    }
    assert!(!server.log().contains("hidden"));
}
