//! Bodies that are too large, too many or never finished.

use std::io::Write;
use std::net::TcpStream;

use serde_json::json;

use super::agents::MESSAGES;
use super::{CHAT, COMPLETIONS, completion, read_all, serve_small};
use crate::server_process::ServerProcess;

const MIB: usize = 1 << 20;

fn declare(server: &ServerProcess, path: &str, length: usize) -> TcpStream {
    server.send(&format!("POST {path} HTTP/1.1\r\ncontent-length: {length}"), "")
}

/// Sends so many MiB of a body, and never its end. No write fails, even if it is refused meanwhile.
fn stall(server: &ServerProcess, path: &str, is_chunked: bool, mebibytes: usize) -> TcpStream {
    let spaces = " ".repeat(MIB);
    let (mut connection, piece) = match is_chunked {
        true => {
            let head = format!("POST {path} HTTP/1.1\r\ntransfer-encoding: chunked");
            (server.send(&head, ""), format!("{MIB:x}\r\n{spaces}\r\n"))
        }
        false => (declare(server, path, (mebibytes + 1) * MIB), spaces),
    };
    (0..mebibytes).for_each(|_| connection.write_all(piece.as_bytes()).unwrap());
    connection
}

fn padded(length: usize) -> String {
    completion(json!({"max_tokens": 1})).to_string() + &" ".repeat(length)
}

#[test]
fn a_body_over_the_limit_is_refused_at_once_and_the_refusal_reaches_a_client_that_sends_on() {
    let server = serve_small("");
    for (connection, kind) in [
        (declare(&server, CHAT, 64 * MIB + 1), "invalid_request_error"),
        (declare(&server, MESSAGES, 1 << 50), "request_too_large"),
        (stall(&server, "/tokenize", false, 80), "invalid_request_error"),
        (stall(&server, MESSAGES, true, 80), "request_too_large"),
    ] {
        let reply = read_all(connection);
        assert!(reply.starts_with("HTTP/1.1 413") && reply.contains("64 MiB"), "{reply}");
        assert!(reply.contains(kind), "{reply}");
    }
}

#[cfg(target_os = "linux")]
#[test]
fn stalled_bodies_share_512_mib_and_give_it_back() {
    let server = serve_small("--max-queued-requests 4 --max-model-len 256");
    server.ask(COMPLETIONS, &completion(json!({})));
    let idle = server.memory("VmRSS");
    let stalled: Vec<_> =
        (0..12).map(|index| stall(&server, MESSAGES, index % 2 == 0, 60)).collect();
    server.ask(COMPLETIONS, &completion(json!({})));
    server.wait_for_log("request bodies take");

    // Once they have stalled for a moment, they give way.
    let large = padded(30 * MIB);
    let mut statuses = (0..1000).map(|_| server.post(COMPLETIONS, &large).0);
    assert_eq!(statuses.find(|&status| status != 503), Some(200));

    let replies = stalled.into_iter().map(|connection| {
        connection.shutdown(std::net::Shutdown::Write).unwrap();
        read_all(connection)
    });
    let parts = ["HTTP/1.1 503", "retry-after: ", "overloaded_error", "512 MiB"];
    let refused = replies.filter(|reply| parts.iter().all(|part| reply.contains(part))).count();
    assert!(refused >= 6, "{refused}");
    assert!(server.memory("VmHWM") < idle + 512 * MIB);
    assert!(server.memory("VmRSS") < idle + 64 * MIB);
}

#[test]
fn lengths_that_are_only_declared_keep_nobody_out() {
    let server = serve_small("--max-queued-requests 4");
    let _declared: Vec<_> = (0..40).map(|_| declare(&server, COMPLETIONS, 64 * MIB)).collect();
    assert_eq!(server.post(COMPLETIONS, &padded(8 * MIB)).0, 200);
}

#[test]
fn the_key_guards_all_but_four_paths_and_is_checked_before_the_body() {
    let server = serve_small("--api-key sesame");
    for path in ["/", "/health", "/metrics", "/version", "/health?probe"] {
        assert_eq!(server.get(path).0, 200, "{path}");
    }
    for path in ["/tokenize", "/detokenize", "/parse", "/absent", "/health/", "//v1/models", CHAT] {
        let reply = read_all(declare(&server, path, 60 * MIB));
        assert!(reply.starts_with("HTTP/1.1 401") && reply.contains("invalid_api_key"), "{reply}");
    }
    assert!(read_all(stall(&server, "/tokenize", false, 60)).starts_with("HTTP/1.1 401"));
    assert_eq!(server.post_with("/tokenize", ("x-api-key", "sesame"), r#"{"prompt": "a"}"#).0, 200);
}
