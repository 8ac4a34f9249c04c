//! A setting in a request is honoured, refused or logged, whichever server's name it has.

use serde_json::{Value, json};

use super::agents::{MESSAGES, RESPONSES};
use super::{CHAT, COMPLETIONS, refusal, serve_small, with};
use crate::server_process::ServerProcess;

pub(super) const ROUTES: [&str; 4] = [CHAT, COMPLETIONS, MESSAGES, RESPONSES];

/// A greeting with no length, and no thinking.
pub(super) fn greeting(route: &str) -> Value {
    let said = json!([{"role": "user", "content": "Hi"}]);
    match route {
        COMPLETIONS => json!({"prompt": "Hi"}),
        RESPONSES => json!({"input": said, "reasoning_effort": "none"}),
        _ => json!({"messages": said, "reasoning_effort": "none"}),
    }
}

fn text(server: &ServerProcess, route: &str, settings: Value) -> String {
    let reply = server.ask(route, &with(greeting(route), settings));
    let text = reply.pointer(match route {
        CHAT => "/choices/0/message/content",
        COMPLETIONS => "/choices/0/text",
        MESSAGES => "/content/0/text",
        _ => "/output/0/content/0/text",
    });
    text.and_then(Value::as_str).unwrap_or_default().to_owned()
}

#[test]
fn other_servers_names_work_on_every_route() {
    let server = serve_small("");
    let tokens = server.ask("/tokenize", &json!({"content": "z"}))["tokens"].take();
    let only_z = json!({"logit_bias": {tokens[0].to_string(): 100}, "temperature": 0});
    let schema = json!({"const": 7});
    for route in ROUTES {
        let ask = |settings| text(&server, route, with(only_z.clone(), settings));
        for length in ["max_tokens", "max_output_tokens", "n_predict", "max_new_tokens"] {
            assert_eq!(ask(json!({length: 3})), "zzz", "{length} on {route}");
        }
        assert_eq!(ask(json!({"options": {"num_predict": 2}})), "zz");

        let ask = |settings| ask(with(json!({"max_tokens": 6}), settings));
        assert_eq!(ask(json!({"stop": "zz", "min_new_tokens": 3})), "zzz", "{route}");
        assert_eq!(ask(json!({"stop": "never", "stop_sequences": ["z"]})), "", "{route}");
        let drawn = |settings| ask(with(json!({"logit_bias": {}, "max_tokens": 16}), settings));
        let penalised = drawn(json!({"repetition_penalty": 0.01}));
        assert_eq!(drawn(json!({"repeat_penalty": 0.01})), penalised);
        assert_ne!(drawn(json!({})), penalised);
        assert_eq!(drawn(json!({"temperature": 2, "do_sample": false})), drawn(json!({})));
        for format in [
            json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema}}}),
            json!({"response_format": {"type": "json_object", "schema": schema}}),
            json!({"json_schema": schema.to_string()}),
            json!({"structured_outputs": {"json": schema}}),
            json!({"format": schema}),
        ] {
            assert_eq!(ask(format).trim(), "7", "{route}");
        }
    }
}

#[test]
fn what_is_not_honoured_is_refused_or_logged_once() {
    let server = serve_small("");
    for route in ROUTES {
        let request = |settings| with(with(greeting(route), json!({"max_tokens": 1})), settings);
        let mut changing = vec![
            ("grammar", json!("root ::= \"a\"")),
            ("regex", json!("a+")),
            ("ebnf", json!("root ::= \"a\"")),
            ("typical_p", json!(0.9)),
            ("mirostat", json!(2)),
            ("top_a", json!(0.1)),
            ("web_search_options", json!({})),
            ("structured_outputs", json!({"regex": "a"})),
        ];
        match route {
            CHAT => changing.push(("echo", json!(true))),
            COMPLETIONS => changing.push(("tools", json!([{"function": {"name": "ls"}}]))),
            _ => changing.extend([("n", json!(2)), ("top_logprobs", json!(2))]),
        }
        for (name, value) in changing {
            let body = request(json!({name: value})).to_string();
            let error = refusal(server.post(route, &body), 400, "is not implemented");
            assert!(error["message"].as_str().unwrap().contains(name), "{error}");
        }
        let salted = request(json!({"cache_salt": "s".repeat(1025)})).to_string();
        refusal(server.post(route, &salted), 400, "1024 bytes in a cache salt");
        let cached = request(json!({"cache_prompt": "no"})).to_string();
        refusal(server.post(route, &cached), 400, "`cache_prompt`");

        let neutral =
            json!({"grammar": "", "typical_p": 1.0, "n": 1, "repeat_last_n": 64, "seed": -1});
        let unknown = json!({"novel": "private", "line\nbreak": 1, "x".repeat(5000): 1});
        server.ask(route, &request(with(neutral, unknown)));
    }
    server.ask(CHAT, &with(greeting(CHAT), json!({"max_tokens": 1, "last": 1})));
    server.wait_for_log("`last`");
    let log = server.log();
    assert_eq!(log.matches("has no effect").count(), 4, "{log}");
    assert!(log.contains("`novel`") && log.contains(r"`line\nbreak`"), "{log}");
    assert!(!log.contains("private") && !log.contains(&"x".repeat(65)), "{log}");

    let flood: Value = (0..1100).map(|index| (format!("field{index}"), 1)).collect();
    server.ask(CHAT, &with(greeting(CHAT), with(flood, json!({"max_tokens": 1}))));
    server.wait_for_log("no more are logged");
    assert!(server.log().matches("has no effect").count() <= 1024);
}

#[test]
fn a_foreign_field_of_another_shape_is_logged_unless_it_asks_for_something() {
    let server = serve_small("");
    let plain = json!({"max_tokens": 4, "temperature": 0});
    let idle = json!({
        "format": "text", "usage": true, "options": [], "extra_body": "", "text": "private",
        "output_format": {"type": "text"}, "think": [], "n_predict": "auto", "json_schema": false,
        "reasoning": {"max_tokens": "auto", "exclude": "no"}, "structured_outputs": true,
    });
    for route in ROUTES {
        let expected = text(&server, route, plain.clone());
        assert_eq!(text(&server, route, with(plain.clone(), idle.clone())), expected, "{route}");
        for (name, value) in [
            ("repeat_penalty", json!("1.5")),
            ("format", json!("{broken")),
            ("options", json!(r#"{"top_k": 1}"#)),
            ("do_sample", json!("false")),
        ] {
            let body = with(with(greeting(route), plain.clone()), json!({name: value}));
            refusal(server.post(route, &body.to_string()), 400, name);
        }
    }
    let auto = with(plain.clone(), json!({"thinking": {"type": "auto"}}));
    assert_eq!(text(&server, CHAT, auto.clone()), text(&server, CHAT, plain));
    let body = with(greeting(MESSAGES), auto).to_string();
    refusal(server.post(MESSAGES, &body), 400, "`thinking.type`");
    for name in ["format", "usage", "options", "reasoning.max_tokens", "thinking.type"] {
        server.wait_for_log(&format!("`{name}` has no effect"));
    }
    assert!(!server.log().contains("private"));
}

#[test]
fn a_tool_that_a_search_found_is_enforced_as_far_as_it_can_be_and_never_refused() {
    let server = serve_small("");
    let list = json!({"type": "array", "uniqueItems": true, "maxItems": 0});
    let schema = json!({"properties": {"a": list, "b": {"const": 7}}, "required": ["a", "b"]});
    let tool = json!({"name": "f", "strict": true, "parameters": schema});
    let found = json!({"type": "tool_search_output", "tools": [7, {"type": "function"}, tool]});
    let request = json!({
        "input": [found], "reasoning_effort": "none", "max_tokens": 1, "temperature": 0,
    });
    server.ask(RESPONSES, &request);
    server.wait_for_log("a tool in a history cannot be read");

    let forced = json!({"tool_choice": {"name": "f"}, "max_tokens": 200});
    let reply = server.ask(RESPONSES, &with(request.clone(), forced));
    let arguments: Value = reply["output"][0]["arguments"].as_str().unwrap().parse().unwrap();
    assert_eq!(arguments, json!({"a": [], "b": 7}));

    let own = json!({"input": "Hi", "tools": [with(tool, json!({"type": "function"}))]});
    refusal(server.post(RESPONSES, &with(request, own).to_string()), 400, "uniqueItems");
}

#[test]
fn too_many_logprobs_are_refused_before_anything_is_generated() {
    let server = serve_small("");
    for (route, settings) in [
        (CHAT, json!({"max_tokens": 100, "logprobs": true, "top_logprobs": 20})),
        (CHAT, json!({"logprobs": true, "top_logprobs": 20, "stream": true})),
        (COMPLETIONS, json!({"max_tokens": -1, "logprobs": 20})),
    ] {
        let request = with(greeting(route), with(settings, json!({"n": 1024})));
        refusal(server.post(route, &request.to_string()), 400, "`max_tokens` to at most 97");
    }
    assert_eq!(server.metric("generation_tokens_total"), 0.0);
}
