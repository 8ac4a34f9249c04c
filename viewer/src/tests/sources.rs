use std::io::{BufRead, BufReader, Read, Write};
use std::net::{TcpListener, TcpStream};

use eframe::egui::Key;
use egui_kittest::kittest::Queryable;
use laguna_runtime::trace::Event;
use serde_json::Value;

use super::{Window, small_run, viewer_of};
use crate::Viewer;
use crate::native::terminal::Printer;
use crate::synthetic::{PROMPT, REPLY};

fn lines(events: impl Iterator<Item = Event>) -> Vec<u8> {
    events.flat_map(|event| event.to_line()).collect()
}

/// Waits for a request and starts the reply. Gives the connection, the head and the body.
fn answer(listener: &TcpListener, status: u16, reply: &[u8]) -> (TcpStream, String, Vec<u8>) {
    let mut request = BufReader::new(listener.accept().unwrap().0);
    let mut head = String::new();
    while request.read_line(&mut head).unwrap() > 2 {}
    let length = head.lines().find_map(|line| line.strip_prefix("content-length: "));
    let mut body = vec![0; length.map_or(0, |length| length.parse().unwrap())];
    request.read_exact(&mut body).unwrap();
    let mut connection = request.into_inner();
    write!(connection, "HTTP/1.1 {status} -\r\nconnection: close\r\n\r\n").unwrap();
    connection.write_all(reply).unwrap();
    (connection, head, body)
}

fn attached(api_key: Option<&str>) -> (TcpListener, Window) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("http://{}", listener.local_addr().unwrap());
    (listener, Window::open(&Viewer::attach(&url, api_key.map(str::to_owned)).unwrap()))
}

#[test]
fn a_truncated_recording_opens_as_far_as_it_goes() {
    let file = tempfile::NamedTempFile::new().unwrap();
    let whole = lines(small_run(5));
    std::fs::write(&file, &whole[..whole.len() - 100]).unwrap();
    let mut window = Window::open(&Viewer::replay(file.path()).unwrap());
    window.wait_for("Recording, incomplete");
    window.expect("the trace is cut short in line 6");
    window.click("Newest step");
    window.expect("step 4 of 4");

    std::fs::write(&file, "{}\n").unwrap();
    let error = Viewer::replay(file.path()).err().unwrap().to_string();
    assert!(error.ends_with("it does not start with a header"), "{error}");
}

#[test]
fn a_server_that_goes_away_shows_as_disconnected_and_is_retried() {
    let (listener, mut window) = attached(Some("sesame"));
    let (_, head, _) = answer(&listener, 503, b"");
    assert!(head.starts_with("GET /trace ") && head.contains("Bearer sesame"), "{head}");
    window.wait_for("The model is loading");

    let connection = answer(&listener, 200, &lines(small_run(3))).0;
    window.wait_for("step 3 of 3");
    window.expect("Live");
    drop(connection);
    window.wait_for("Disconnected, retrying");
    window.expect("step 3 of 3");

    // The same run goes on, after two steps that nobody heard.
    let later = small_run(6).enumerate().filter(|(line, _)| !(1..6).contains(line));
    let connection = answer(&listener, 200, &lines(later.map(|(_, event)| event))).0;
    window.wait_for("step 4 of 4");
    window.expect("2 steps missed");
    drop(connection);

    let mut restarted: Vec<_> = small_run(2).collect();
    let Event::Header(header) = &mut restarted[0] else { unreachable!() };
    header.run = "another".to_owned();
    let _connection = answer(&listener, 200, &lines(restarted.into_iter())).0;
    window.wait_for("step 2 of 2");
    assert!(window.has("Live") && !window.has("missed"));
}

#[test]
fn the_prompt_box_sends_its_settings_and_shows_a_refusal() {
    let (listener, mut window) = attached(None);
    let _trace = answer(&listener, 200, &lines(small_run(0))).0;
    window.wait_for("Waiting for a request");
    window.0.get_by_label("Prompt").focus();
    window.0.get_by_label("Prompt").type_text("Hello there");
    window.settle();
    window.0.key_press(Key::Enter);
    window.settle();
    let (_, _, body) = answer(&listener, 400, br#"{"error": {"message": "Too long."}}"#);
    let request: Value = serde_json::from_slice(&body).unwrap();
    assert_eq!(request["messages"][0]["content"], "Hello there");
    assert_eq!((&request["num_speculative_tokens"], request.get("tools")), (&15.into(), None));
    window.wait_for("Too long.");

    window.0.get_by_value("full (15 drafts)").click();
    window.settle();
    window.click("server's default");
    window.click("Offer tools");
    window.click("Send");
    let (mut reply, _, body) = answer(&listener, 200, b"");
    let request: Value = serde_json::from_slice(&body).unwrap();
    assert!(request.get("num_speculative_tokens").is_none() && request["tools"].is_array());
    window.click("Stop");
    reply.write_all(b": ping\n\n").unwrap();
    assert!(!matches!(reply.read(&mut [0]), Ok(1)), "the viewer hangs up");
    window.wait_for("Send");
}

#[test]
fn the_terminal_prints_each_token_once_in_its_colour() {
    let (viewer, mut printer, mut text) = (viewer_of([]), Printer::default(), String::new());
    for event in small_run(40) {
        viewer.feed.push(event);
        text += &printer.news(viewer.feed.lock().recording.as_ref().unwrap(), false);
    }
    assert!(text.contains("\x1b[38;5;32m") && text.contains("\x1b[4;38;5;208m"));
    let plain = anstream::adapter::strip_str(&text).to_string();
    let requests: Vec<_> = plain.split("\n-- ").collect();
    assert_eq!(requests[0], format!("{PROMPT}{REPLY}"));
    assert!(requests[1].ends_with(requests[0]) && requests[1].contains("acceptance length"));
}
