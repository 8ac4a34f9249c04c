//! `--trace-file` loses nothing that was there.
#![cfg(unix)]

use std::fs::{self, File, Permissions};
use std::io::BufReader;
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::Path;
use std::process::{Command, Stdio};

use laguna_runtime::trace::{Event, Reader};
use laguna_tests::golden;
use serde_json::json;

use super::{COMPLETIONS, completion};
use crate::server_process::{ServerProcess, command, exit_code};

fn recording(model: &str, path: &Path) -> Command {
    let mut serve = command("serve", &golden(model));
    serve.args(["--max-model-len", "256", "--trace-file"]).arg(path);
    serve
}

fn start(path: &Path) -> ServerProcess {
    ServerProcess::start(&mut recording("w4a16-asym", path))
}

/// Runs a request of so many steps, and ends the server.
fn finish(mut server: ServerProcess, steps: usize) {
    let changes = json!({"prompt": [7], "max_tokens": steps, "ignore_eos": true});
    server.ask(COMPLETIONS, &completion(changes));
    assert_eq!(server.terminate(), Some(0));
}

fn steps_in(path: &Path) -> usize {
    let events = Reader::new(BufReader::new(File::open(path).unwrap())).map(Result::unwrap);
    events.filter(|event| matches!(event, Event::Step(_))).count()
}

fn mode(path: &Path) -> u32 {
    fs::metadata(path).unwrap().permissions().mode() & 0o777
}

#[test]
fn a_file_that_is_no_recording_is_left_alone_by_any_name() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name| folder.path().join(name);
    let files = [("model.gguf", "GGUF\x03"), ("own.jsonl", "{\"header\":{\"version\":1}}\n")];
    files.iter().for_each(|(name, content)| fs::write(at(*name), content).unwrap());
    symlink("model.gguf", at("soft")).unwrap();
    fs::hard_link(at("model.gguf"), at("hard")).unwrap();
    for name in ["model.gguf", "own.jsonl", "soft", "hard", "."] {
        let mut serve = recording("w4a16-asym", &at(name));
        let mut child = serve.args(["--port", "0"]).stderr(Stdio::piped()).spawn().unwrap();
        assert_eq!(exit_code(&mut child), Some(1));
        let log = std::io::read_to_string(child.stderr.unwrap()).unwrap();
        assert!(log.contains(&format!("{name}: this is not a recording")), "{log}");
    }
    for (name, content) in files {
        assert_eq!(fs::read_to_string(at(name)).unwrap(), content);
    }
    assert_eq!(fs::read_dir(&folder).unwrap().count(), 4);
}

#[test]
fn an_earlier_recording_survives_a_failed_start_and_restarts() {
    let folder = tempfile::tempdir().unwrap();
    let at = |name| folder.path().join(name);
    let path = at("run.jsonl");
    fs::write(at("run.1.jsonl"), "notes").unwrap();
    fs::write(&path, "").unwrap();
    let share = || fs::set_permissions(&path, Permissions::from_mode(0o644)).unwrap();
    share();
    finish(start(&path), 1);
    assert_eq!((steps_in(&path), mode(&path)), (1, 0o600));

    share();
    let failed = recording("vectors", &path).args(["--port", "0"]).output().unwrap();
    assert_eq!((failed.status.code(), steps_in(&path)), (Some(1), 1));

    finish(start(&path), 2);
    symlink("run.jsonl", at("latest")).unwrap();
    finish(start(&at("latest")), 3);
    let names = ["run.2.jsonl", "run.3.jsonl", "run.jsonl", "latest"];
    assert_eq!(names.map(|name| steps_in(&at(name))), [1, 2, 3, 3]);
    assert_eq!(mode(&path), 0o600);
    assert_eq!(fs::read_to_string(at("run.1.jsonl")).unwrap(), "notes");
}

#[test]
fn two_servers_that_name_one_file_each_get_their_own() {
    let folder = tempfile::tempdir().unwrap();
    let [path, other] = ["run", "run.1"].map(|name| folder.path().join(name));
    let (first, second) = (start(&path), start(&path));
    assert!(second.wait_for_log("another server").ends_with("run.1"));
    finish(first, 2);
    finish(second, 3);
    assert_eq!([&path, &other].map(|it| (steps_in(it), mode(it))), [(2, 0o600), (3, 0o600)]);
}

#[test]
fn standard_output_takes_a_recording_as_a_pipe_and_as_a_file() {
    let serve = || recording("w4a16-asym", "/dev/stdout".as_ref());
    let mut server = ServerProcess::start(serve().stdout(Stdio::piped()));
    let events = Reader::new(BufReader::new(server.child.stdout.take().unwrap()));
    let reader = std::thread::spawn(|| events.map(Result::unwrap).count());
    finish(server, 2);
    assert_eq!(reader.join().unwrap(), 1 + 2);

    let file = tempfile::NamedTempFile::new().unwrap();
    finish(ServerProcess::start(serve().stdout(File::create(&file).unwrap())), 2);
    assert_eq!(steps_in(file.path()), 2);
}

#[test]
fn a_pipe_that_has_no_reader_or_a_stuck_one_stops_nothing() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("pipe");
    assert!(Command::new("mkfifo").arg(&path).status().unwrap().success());
    let server = start(&path);
    server.ask(COMPLETIONS, &completion(json!({})));
    let _stuck = File::open(&path).unwrap();
    finish(server, 250);
}
