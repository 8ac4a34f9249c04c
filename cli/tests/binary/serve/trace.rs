//! The trace from a real server: its route, its file, and `view` on each kind of source.

use std::io::{BufRead, BufReader, Write};
use std::net::TcpStream;
use std::process::Command;

use laguna_runtime::trace::{Event, Header, Reader, Step};
use serde_json::json;

use super::{COMPLETIONS, ServerProcess, command, drafting, serve_small};

const CONTEXT: usize = 256;

fn get_trace(server: &ServerProcess, header: (&str, &str)) -> (u16, Reader<impl BufRead + use<>>) {
    let config = ureq::Agent::config_builder().http_status_as_error(false).proxy(None);
    let request = ureq::Agent::from(config.build()).get(format!("http://{}/trace", server.address));
    let response = request.header(header.0, header.1).call().unwrap();
    (response.status().as_u16(), Reader::new(BufReader::new(response.into_body().into_reader())))
}

fn header_of(events: &mut Reader<impl BufRead>) -> Header {
    let Event::Header(header) = events.next().unwrap().unwrap() else { panic!("no header") };
    *header
}

/// The steps up to the end of a request.
fn one_request(events: &mut Reader<impl BufRead>) -> Vec<Step> {
    let mut steps: Vec<Step> = Vec::new();
    while steps.last().is_none_or(|step| step.sequences[0].finish.is_none()) {
        let Event::Step(step) = events.next().unwrap().unwrap() else { panic!("not a step") };
        steps.push(step);
    }
    steps
}

fn complete(server: &ServerProcess) -> String {
    let request = json!({"prompt": "def add(a, b):", "max_tokens": 24, "temperature": 0, "skip_special_tokens": false, "ignore_eos": true});
    server.ask(COMPLETIONS, &request)["choices"][0]["text"].as_str().unwrap().to_owned()
}

#[test]
fn the_route_and_the_file_hold_the_same_steps_which_spell_the_answer() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("steps.jsonl");
    let mut serve = drafting("serve", CONTEXT);
    let mut server = ServerProcess::start(serve.arg("--trace").arg("--trace-file").arg(&path));
    assert_eq!(get_trace(&server, ("x-forwarded-for", "192.0.2.1")).0, 403);
    let (_, mut live) = get_trace(&server, ("accept", "*/*"));
    let header = header_of(&mut live);
    assert!(header.target.name.ends_with("s-bf16") && !header.plans.is_empty());
    let drafter = header.drafter.as_ref().unwrap();
    assert!(drafter.name.ends_with("s-dflash") && drafter.max_drafts == 7);

    let answer = complete(&server);
    let steps = one_request(&mut live);
    let sequences = steps.iter().flat_map(|step| &step.sequences);
    let tokens = sequences.flat_map(|sequence| &sequence.choices[..sequence.emitted as usize]);
    let bytes = tokens.flat_map(|choice| header.vocabulary[choice.token as usize].as_bytes());
    assert_eq!(String::from_utf8_lossy(&bytes.copied().collect::<Vec<_>>()), answer);

    // A reader does not hold up the server's end, which would otherwise wait for it.
    if cfg!(unix) {
        Command::new("kill").arg(server.child.id().to_string()).status().unwrap();
        assert!(live.next().is_none() && server.child.wait().unwrap().success());
        let mut recorded = Reader::new(BufReader::new(std::fs::File::open(&path).unwrap()));
        assert_eq!((header_of(&mut recorded), one_request(&mut recorded)), (header, steps));
        #[cfg(feature = "viewer")]
        assert!(view(&mut command("view", &path)).contains("def add(a, b):"));
    }
}

#[test]
fn the_trace_needs_its_flag_and_the_key() {
    let server = serve_small("--max-model-len 64");
    let (status, text) = server.get("/trace");
    assert!(status == 404 && text.contains("--trace"), "{status} {text}");

    let server = serve_small("--max-model-len 64 --trace --api-key sesame");
    assert_eq!(server.get("/trace").0, 401);
    assert_eq!(get_trace(&server, ("authorization", "Bearer barley")).0, 401);
    let (status, mut live) = get_trace(&server, ("authorization", "Bearer sesame"));
    assert_eq!((status, header_of(&mut live).drafter), (200, None));
}

#[test]
fn the_page_needs_no_key_and_lets_no_other_origin_in() {
    let folder = tempfile::tempdir().unwrap();
    for name in "index.html page.css page.js sources.js worker.js laguna-demo.js laguna-demo_bg.wasm secret.js".split(' ') {
        std::fs::write(folder.path().join(name), r#"data-source="builtin""#).unwrap();
    }
    let with_page = |flags: &[&str]| {
        let mut serve = drafting("serve", 64);
        ServerProcess::start(
            serve.args(flags).arg("--trace").arg("--viewer-page").arg(folder.path()),
        )
    };
    let status = |server: &ServerProcess, host: &str, origin: &str, key: &str| {
        let mut connection = TcpStream::connect(&server.address).unwrap();
        let head =
            format!("host: {host}\r\norigin: {origin}\r\nx-api-key: {key}\r\nconnection: close");
        write!(connection, "POST /reset_prefix_cache HTTP/1.1\r\n{head}\r\n\r\n").unwrap();
        let reply = std::io::read_to_string(connection).unwrap();
        assert!(!reply.contains("access-control-allow-origin"), "{reply}");
        reply[9..12].parse::<u16>().unwrap()
    };

    let server = with_page(&["--api-key", "sesame"]);
    assert_eq!(server.get("/viewer"), (200, r#"data-source="server""#.to_owned()));
    for (path, expected) in [
        ("/viewer/page.js", 200),
        ("/viewer/secret.js", 404),
        ("/viewer/../trace", 404),
        ("/trace", 401),
    ] {
        assert_eq!(server.get(path).0, expected, "{path}");
    }
    assert_eq!(status(&server, "rig.test", "http://rig.test", "sesame"), 200);
    assert_eq!(status(&server, "rig.test", "http://rig.test", "barley"), 401);
    assert_eq!(status(&server, "rig.test", "http://other.test", "sesame"), 403);

    let server = with_page(&[]);
    assert_eq!(status(&server, "localhost:1", "http://localhost:1", ""), 200);
    assert_eq!(status(&server, "localhost:1", "http://localhost:2", ""), 403);
    assert_eq!(status(&server, "rebound.test", "http://rebound.test", ""), 403);

    let server = serve_small("--max-model-len 64 --trace");
    let (code, text) = server.get("/viewer");
    assert!(code == 404 && text.contains("--viewer-page"), "{code} {text}");
    assert_eq!(status(&server, "localhost:1", "http://localhost:1", ""), 403);
}

#[cfg(target_os = "linux")]
#[test]
fn a_full_disk_stops_only_the_recording() {
    let mut serve = drafting("serve", CONTEXT);
    let server = ServerProcess::start(serve.args(["--trace", "--trace-file", "/dev/full"]));
    let unheard = complete(&server);
    let (_, mut live) = get_trace(&server, ("accept", "*/*"));
    header_of(&mut live);
    assert_eq!(complete(&server), unheard);
    assert!(one_request(&mut live)[0].index > 0);
}

/// What it prints without a display.
#[cfg(feature = "viewer")]
pub(super) fn view(command: &mut Command) -> String {
    let output = command.arg("--terminal").stdin(std::process::Stdio::null()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
    String::from_utf8(output.stdout).unwrap()
}

#[cfg(feature = "viewer")]
#[test]
fn view_runs_a_model_at_the_full_width_and_names_what_it_cannot_open() {
    let text = view(drafting("view", CONTEXT).args(["--prompt", "Hello"]));
    assert!(text.contains("Hello") && text.contains("drafts accepted"), "{text}");

    let sources = [
        ("absent.jsonl", "absent.jsonl: "),
        ("Cargo.toml", "not a laguna-rt trace"),
        ("https://localhost", "only http://"),
        ("./absent", "no such folder"),
    ];
    for (source, cause) in sources {
        let output = command("view", source.as_ref()).arg("--terminal").output().unwrap();
        let error = String::from_utf8_lossy(&output.stderr);
        assert!(!output.status.success() && error.contains(cause), "{source}: {error}");
    }
}
