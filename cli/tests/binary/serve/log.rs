//! A log that cannot be written holds up nothing, and one that can is complete.
#![cfg(unix)]

use std::fs::{self, File};
use std::io::{self, Write};
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Command, Stdio};

use laguna_tests::golden;
use serde_json::json;

use super::{COMPLETIONS, adaptive, completion, drafting, read_all, serve_small};
use crate::server_process::{ServerProcess, command, exit_code, under_ulimit};

/// With flags that each print a note before the log has begun.
fn serve_with_notes() -> Command {
    let mut serve = command("serve", &golden("w4a16-asym"));
    serve.args(["--enforce-eager", "--kv-cache-dtype", "bf16", "--max-model-len", "256"]);
    serve
}

/// A stream whose next write blocks for as long as its other end is kept.
fn full_stream() -> (Stdio, UnixStream) {
    let (mut writer, reader) = UnixStream::pair().unwrap();
    writer.set_nonblocking(true).unwrap();
    while writer.write_all(&[b'\n'; 1024]).is_ok() {}
    writer.set_nonblocking(false).unwrap();
    (OwnedFd::from(writer).into(), reader)
}

fn assert_serves_and_ends(mut server: ServerProcess) {
    let reply = server.ask(COMPLETIONS, &completion(json!({"n": 8, "max_tokens": 2})));
    assert_eq!(reply["choices"].as_array().unwrap().len(), 8);
    assert_eq!(server.terminate(), Some(0));
}

#[test]
fn a_log_whose_reader_has_closed_stops_nothing() {
    let (_, writer) = io::pipe().unwrap();
    assert_serves_and_ends(ServerProcess::start_logging_to(&mut serve_with_notes(), writer));
}

#[test]
fn a_log_that_nobody_reads_stops_nothing() {
    let (log, _reader) = full_stream();
    assert_serves_and_ends(ServerProcess::start_logging_to(&mut serve_with_notes(), log));
}

#[cfg(target_os = "linux")]
#[test]
fn a_log_on_a_full_disk_or_at_its_size_limit_stops_nothing() {
    let full = File::options().write(true).open("/dev/full").unwrap();
    assert_serves_and_ends(ServerProcess::start_logging_to(&mut serve_with_notes(), full));
    let (mut limited, file) = (under_ulimit("-f 1", &serve_with_notes()), tempfile::tempfile());
    assert_serves_and_ends(ServerProcess::start_logging_to(&mut limited, file.unwrap()));
}

#[test]
fn a_start_that_fails_exits_with_1_whatever_the_log_does() {
    let ((blocked, _reader), (_, closed)) = (full_stream(), io::pipe().unwrap());
    for log in [blocked, closed.into()] {
        let mut serve = command("serve", "./absent".as_ref());
        let mut child = serve.args(["--port", "0"]).stderr(log).spawn().unwrap();
        assert_eq!(exit_code(&mut child), Some(1));
    }
}

#[test]
fn a_log_that_works_has_every_line_in_order() {
    let path = tempfile::NamedTempFile::new().unwrap();
    let log = File::create(&path).unwrap();
    let mut server = ServerProcess::start_logging_to(&mut serve_with_notes(), log);
    let request = completion(json!({"prompt": [7], "n": 300, "max_tokens": 1}));
    let id = server.ask(COMPLETIONS, &request)["id"].take();
    assert_eq!(server.terminate(), Some(0));

    let (log, id) = (fs::read_to_string(&path).unwrap(), id.as_str().unwrap());
    let parts = ["--enforce-eager", "--kv-cache-dtype", "listening on", id, "shutting down"];
    assert!(parts.map(|part| log.find(part).expect(part)).is_sorted(), "{log}");
    assert_eq!(log.matches(id).count(), 300);
}

#[test]
fn a_requests_id_is_echoed_on_every_reply_and_logged_safely() {
    let server = serve_small("--api-key sesame");
    let id = format!("a\t\"é{}", "x".repeat(1000));
    let body = completion(json!({"stream": true})).to_string();
    for (request, key, body, status) in [
        ("POST /v1/completions", "sesame", &*body, 200),
        ("POST /v1/messages", "sesame", "{", 400),
        ("GET /v1/models", "barley", "", 401),
        ("GET /absent", "sesame", "", 404),
        ("GET /health", "", "", 200),
    ] {
        let headers = format!("x-api-key: {key}\r\nX-Request-ID: {id}");
        let head = format!("{request} HTTP/1.1\r\n{headers}\r\ncontent-length: {}", body.len());
        let reply = read_all(server.send(&head, body));
        assert!(reply.starts_with(&format!("HTTP/1.1 {status}")), "{reply}");
        assert!(reply.contains(&format!("\r\nx-request-id: {id}\r\n")), "{reply}");
    }
    let line = server.wait_for_log("x-request-id");
    let logged = format!(r#"; x-request-id "a\t\"\xc3\xa9{}""#, "x".repeat(123));
    assert!(line.contains("cmpl-") && line.ends_with(&logged), "{line}");
}

/// The golden drafter's weights are random. The adaptive policy soon verifies none of its drafts.
#[test]
fn a_drafter_that_is_never_right_is_reported_once() {
    for mut serve in [drafting("serve", 256), adaptive("serve", 256)] {
        let server = ServerProcess::start(&mut serve);
        let warnings = || server.log().matches("it may be mismatched").count();
        let ask = |first: u32| {
            let changes = json!({"prompt": [first, 90], "max_tokens": 100, "ignore_eos": true});
            let id = server.ask(COMPLETIONS, &completion(changes))["id"].take();
            server.wait_for_log(id.as_str().unwrap());
        };
        (70..370).take_while(|_| warnings() == 0).for_each(ask);
        ask(69);
        assert_eq!(warnings(), 1);
    }
}
