//! `serve` with no arguments, and the built-in model in the other commands.

use std::process::Command;

use laguna_runtime::builtin;
use serde_json::{Value, json};

use super::CHAT;
use crate::server_process::{ServerProcess, command};

fn serve() -> ServerProcess {
    let mut command = Command::new(env!("CARGO_BIN_EXE_laguna-rt"));
    command.arg("serve").env_remove("RUST_LOG").env_remove("LAGUNA_API_KEY");
    ServerProcess::start(command.env("HF_HUB_OFFLINE", "1"))
}

fn reply(server: &ServerProcess, mut request: Value) -> Value {
    request["seed"] = 1.into();
    server.ask(CHAT, &request)["choices"][0]["message"].take()
}

#[test]
fn with_no_arguments_it_serves_the_toy_with_drafting_and_suggests_a_request_that_works() {
    let server = serve();
    let (status, page) = server.get("/");
    assert_eq!(status, 200);
    assert!(page.contains("a toy") && page.contains("serve poolside/"), "{page}");
    let curl = format!("curl http://{}{CHAT} -d '", server.address);
    let body = page.split_once(&curl).unwrap().1.trim_end().strip_suffix('\'').unwrap();
    let message = reply(&server, body.parse().unwrap());
    assert!(message["reasoning"].as_str().unwrap().contains("Fibonacci"), "{message}");
    assert!(message["content"].as_str().unwrap().contains("```python\ndef fib"), "{message}");
    assert!(server.metric("spec_decode_num_accepted_tokens_total") > 0.0);

    let expected =
        ["def fibonacci(", "fn quick_check(", "function sort_list(", "1..=30", "toy", "Random"];
    assert_eq!(builtin::EXAMPLES.len(), expected.len());
    for (example, expected) in builtin::EXAMPLES.iter().zip(expected) {
        let messages = json!([{"role": "user", "content": example}]);
        let request = json!({"messages": messages, "reasoning_effort": "none", "max_tokens": 48});
        let message = reply(&server, request);
        assert!(message["content"].as_str().unwrap().contains(expected), "{message}");
    }
}

#[test]
fn it_calls_a_tool_and_answers_from_the_result() {
    let server = serve();
    let parameters = json!({"type": "object", "properties": {"city": {"type": "string"}}});
    let function =
        json!({"name": "get_weather", "description": "Get the weather", "parameters": parameters});
    let tools = json!([{"type": "function", "function": function}]);
    let question = json!({"role": "user", "content": "What is the weather in Paris?"});

    let asking = reply(&server, json!({"messages": [question], "tools": tools}));
    let call = &asking["tool_calls"][0];
    assert_eq!(call["function"]["name"], "get_weather", "{asking}");
    let arguments: Value = call["function"]["arguments"].as_str().unwrap().parse().unwrap();
    assert_eq!(arguments, json!({"city": "Paris"}));

    let result = json!({"role": "tool", "tool_call_id": call["id"], "content": "21 C, windy"});
    let answer = reply(&server, json!({"messages": [question, asking, result], "tools": tools}));
    assert_eq!(answer["content"], "It is windy in Paris, at 21 degrees.");
}

#[test]
fn the_other_commands_know_its_name() {
    for (subcommand, flags, expected) in [
        ("run", &["--prompt", "Hello", "--temperature", "0"][..], "I am a toy model"),
        ("plan", &["--json"], "\"draft\""),
    ] {
        let output = command(subcommand, builtin::NAME.as_ref()).args(flags).output().unwrap();
        assert!(String::from_utf8_lossy(&output.stdout).contains(expected), "{output:?}");
    }
}
