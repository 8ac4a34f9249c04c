//! More connections than the server may have, and ones that say too little or too much.
#![cfg(unix)]

use std::io::{Read, Write};
use std::net::TcpStream;

use laguna_tests::golden;
use serde_json::json;

use super::agents::MESSAGES;
use super::{COMPLETIONS, chat, completion, read_all, serve_small};
use crate::server_process::{ServerProcess, command, under_ulimit};

fn serve_under(ulimit: &str) -> ServerProcess {
    let mut serve = command("serve", &golden("w4a16-asym"));
    ServerProcess::start(&mut under_ulimit(ulimit, serve.args(["--max-num-seqs", "1"])))
}

fn connect(server: &ServerProcess, count: usize, sent: &str) -> Vec<TcpStream> {
    rlimit::increase_nofile_limit(u64::MAX).unwrap();
    let connect = |_| {
        let mut socket = TcpStream::connect(&server.address).unwrap();
        socket.write_all(sent.as_bytes()).unwrap();
        socket
    };
    (0..count).map(connect).collect()
}

fn assert_is_served(mut socket: &TcpStream) {
    socket.write_all(b"GET /health HTTP/1.1\r\n\r\n").unwrap();
    let mut status = [0; 12];
    socket.read_exact(&mut status).unwrap();
    assert_eq!(&status, b"HTTP/1.1 200");
}

#[test]
fn silent_sockets_make_way_and_the_log_says_so_once() {
    let server = serve_under("-n 1024");
    let silent = connect(&server, 1030, "");
    let id = server.ask(COMPLETIONS, &completion(json!({})))["id"].take();
    assert_eq!((&silent[0]).read(&mut [0]).unwrap(), 0);
    assert_is_served(&silent[1029]);
    server.wait_for_log(id.as_str().unwrap());
    assert_eq!(server.log().matches("the limit of 768 connections").count(), 1);
}

#[test]
fn sockets_that_stop_anywhere_in_a_request_make_way_and_a_running_one_does_not() {
    let server = serve_under("-n 64");
    let request = completion(json!({"max_tokens": 30000, "ignore_eos": true}));
    let _running = server.open(COMPLETIONS, &request);
    server.wait_for_metric("num_requests_running", |running| running == 1.0);
    for sent in [
        "POST /tokenize HTTP/1.1\r\nhost",
        "GET /health HTTP/1.1\r\n\r\n",
        "POST /tokenize HTTP/1.1\r\ncontent-length: 99999999999\r\n\r\n",
        "POST /tokenize HTTP/1.1\r\ncontent-length: 2\r\n\r\n{",
    ] {
        let _stopped = connect(&server, 70, sent);
        let reply = read_all(server.open("/tokenize", &json!({"prompt": "a"})));
        assert!(reply.starts_with("HTTP/1.1 200"), "{reply}");
    }
    assert!(!server.log().contains("cancelled"));
}

#[test]
fn when_nearly_all_connections_run_requests_the_rest_refuse_and_monitor() {
    let server = serve_under("-n 64");
    let body = completion(json!({"n": 50, "max_tokens": 30000, "ignore_eos": true}));
    let first = server.open(COMPLETIONS, &body);
    server.wait_for_metric("num_requests_waiting", |waiting| waiting == 49.0);
    let rest: Vec<_> = (1..45).map(|_| server.open(COMPLETIONS, &completion(json!({})))).collect();
    server.wait_for_metric("num_requests_waiting", |waiting| waiting == 49.0 + 44.0);

    let reply = read_all(server.open(MESSAGES, &chat(json!({}))));
    for part in ["HTTP/1.1 503", "overloaded_error", "48 connections are busy"] {
        assert!(reply.contains(part), "{reply}");
    }
    assert_eq!(server.get("/health").0, 200);
    drop(first);
    assert!(rest.into_iter().all(|socket| read_all(socket).starts_with("HTTP/1.1 200")));
}

#[test]
fn the_soft_limit_on_descriptors_is_raised() {
    let server = serve_under("-S -n 64");
    connect(&server, 200, "").iter().rev().for_each(assert_is_served);
}

#[test]
fn headers_may_have_64_kib() {
    let server = serve_small("");
    for (bytes, status) in [(63 << 10, 200), (65 << 10, 431), (16 << 20, 431)] {
        let head = format!("GET /health HTTP/1.1\r\ncookie: {}", "a".repeat(bytes));
        let reply = read_all(server.send(&head, ""));
        assert!(reply.starts_with(&format!("HTTP/1.1 {status}")), "{reply}");
    }
}

#[test]
fn connections_without_a_request_do_not_hold_up_the_exit() {
    let mut server = serve_small("--shutdown-timeout 100000");
    let _open = ["", "GET /hea", "GET /health HTTP/1.1\r\n\r\n"].map(|it| connect(&server, 1, it));
    assert_eq!(server.get("/health").0, 200);
    assert_eq!(server.terminate(), Some(0));
}
