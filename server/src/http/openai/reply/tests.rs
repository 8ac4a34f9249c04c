//! Tests from a chat's events to the text of its reply.

use laguna_chat::Failure;

use super::super::chat::ChatCompletions;
use super::*;
use crate::http::server_options::ReasoningField;
use crate::test_data::{SILENCE, eventful_turn, played, slow_call};

/// The status and body of a chat reply whose choice fails after one token.
async fn failing_reply(stream: bool) -> (u16, String) {
    let pieces = vec![Piece::Content("Hi".to_owned())];
    let token = Event { pieces, tokens: vec![7], ..Event::default() };
    send(stream, played(vec![Ok(token), Err(Failure::recurring("NaN"))])).await
}

#[tokio::test]
async fn a_dropped_call_is_left_out_of_a_message_and_unfinished_in_a_stream() {
    let whole: Value = send(false, played(vec![Ok(eventful_turn())])).await.1.parse().unwrap();
    let (choice, message) = (&whole["choices"][0], &whole["choices"][0]["message"]);
    assert_eq!(choice["finish_reason"], "tool_calls");
    let texts = ["reasoning", "reasoning_content", "content"].map(|name| &message[name]);
    assert_eq!(texts, ["Hm.", "Hm.", "On it."]);
    assert_eq!(message["tool_calls"].as_array().unwrap().len(), 1);
    assert_eq!(message["tool_calls"][0]["function"]["arguments"], r#"{"input": "ls"}"#);

    let (_, body) = send(true, played(vec![Ok(eventful_turn())])).await;
    let chunks = body.lines().filter_map(|line| line.strip_prefix("data: ")?.parse().ok());
    let mut calls = [String::new(), String::new()];
    for chunk in chunks.collect::<Vec<Value>>() {
        if let Some(call) = chunk.pointer("/choices/0/delta/tool_calls/0") {
            let text = &mut calls[call["index"].as_u64().unwrap() as usize];
            assert_eq!(call["id"].is_string(), text.is_empty());
            text.extend(
                ["name", "arguments"].iter().filter_map(|it| call["function"][it].as_str()),
            );
        }
    }
    assert_eq!(calls, [r#"run{"input": "ls"}"#, r#"run{"input": "rm"#]);
}

async fn send(stream: bool, events: Events) -> (u16, String) {
    let reasoning_field = ReasoningField::Both;
    let delivery = Delivery {
        stream,
        include_usage: true,
        token_ids: false,
        silence: SILENCE,
        reasoning_field,
        names_tool: false,
    };
    let reply = Reply::new::<ChatCompletions>("model", Generation::new(vec![vec![2]]), delivery);
    let response = reply.send::<ChatCompletions>(events).await.into_response();
    let status = response.status().as_u16();
    let body = axum::body::to_bytes(response.into_body(), usize::MAX).await.unwrap();
    (status, String::from_utf8(body.to_vec()).unwrap())
}

const ERROR: &str = r#"{"error":{"message":"NaN","type":"server_error","param":null,"code":null}}"#;

#[tokio::test]
async fn a_failure_is_a_500() {
    assert_eq!(failing_reply(false).await, (500, ERROR.to_owned()));
}

#[tokio::test]
async fn a_failure_in_a_stream_is_its_last_chunk() {
    let (status, body) = failing_reply(true).await;
    assert_eq!(status, 200);
    assert!(body.contains(r#""delta":{"content":"Hi"}"#), "{body}");
    assert!(body.ends_with(&format!("data: {ERROR}\n\ndata: [DONE]\n\n")), "{body}");
}

#[tokio::test]
async fn comments_fill_the_wait_for_the_first_token() {
    let (_, body) = send(true, slow_call()).await;
    let mut frames: Vec<_> = body.split("\n\n").collect();
    frames.dedup();
    assert_eq!(frames[0], ": ping", "{body}");
    assert!(frames[1].contains(r#""role":"assistant""#) && frames[2].contains("tool_calls"));
}

#[test]
fn only_a_failure_that_would_recur_forbids_a_retry() {
    let header = |failure| {
        ApiError::failed(failure).into_response().headers().get("x-should-retry").cloned()
    };
    assert_eq!(header(Failure::recurring("NaN")).unwrap(), "false");
    assert_eq!(header(Failure::passing("The engine stopped.")), None);
}
