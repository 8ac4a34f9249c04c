//! Control characters from a model or a file are shown on a terminal, and not obeyed.

use std::fs::{self, File};
use std::io::{Read, Write};
use std::os::fd::FromRawFd;
use std::process::{Command, Stdio};
use std::ptr::null_mut;

use serde_json::json;

use crate::defaults::with_generation_config;
use crate::server_process::command;

/// The golden tokenizer's token for the byte that starts an escape sequence.
const ESCAPE: u32 = 285;

/// What the command writes to a terminal, which must be less than the terminal buffers.
#[expect(unsafe_code)]
fn on_a_terminal(mut command: Command, with_errors: bool) -> String {
    let (mut ours, mut theirs) = (0, 0);
    // SAFETY: the two pointers are valid and the others may be null. Nothing else owns the
    // descriptors that it gives.
    let [mut screen, terminal] = unsafe {
        assert_eq!(libc::openpty(&mut ours, &mut theirs, null_mut(), null_mut(), null_mut()), 0);
        [File::from_raw_fd(ours), File::from_raw_fd(theirs)]
    };
    let errors = if with_errors { terminal.try_clone().unwrap().into() } else { Stdio::null() };
    command.stdin(Stdio::null()).stdout(terminal.try_clone().unwrap()).stderr(errors);
    command.status().unwrap();
    // Other tests' children may have inherited the terminal, so its end is marked, not awaited.
    (&terminal).write_all(b"\xff").unwrap();
    let (mut shown, mut buffer) = (Vec::new(), [0; 4096]);
    while shown.pop_if(|last| *last == 0xff).is_none() {
        let count = screen.read(&mut buffer).unwrap();
        shown.extend(&buffer[..count]);
    }
    String::from_utf8(shown).unwrap()
}

fn assert_shown_as_text(shown: &str, expected: &str) {
    assert!(shown.contains(expected) && !shown.contains('\x1b'), "{shown:?}");
}

#[test]
fn a_models_escapes_are_text_on_a_terminal_and_bytes_in_a_pipe() {
    let keys = json!({"sequence_bias": [[[ESCAPE], 100]], "max_new_tokens": 2});
    let model = with_generation_config(&keys);
    let run = || {
        let mut run = command("run", model.path());
        run.args(["--prompt", "Hi", "--max-model-len", "256"]);
        run
    };
    assert_shown_as_text(&on_a_terminal(run(), false), r"\u001b\u001b");
    assert_eq!(run().output().unwrap().stdout, b"\x1b\x1b\n");
}

#[test]
fn so_are_a_files_in_a_report_and_in_an_error() {
    let model = with_generation_config(&json!({"eos_token_id": ESCAPE}));
    let inspect = || {
        let mut command = Command::new(env!("CARGO_BIN_EXE_laguna-rt"));
        command.arg("inspect").arg(model.path());
        on_a_terminal(command, true)
    };
    assert_shown_as_text(&inspect(), r"285 \u001b");
    let config = json!({"model_type": "\x1b[2J"}).to_string();
    fs::write(model.path().join("config.json"), config).unwrap();
    assert_shown_as_text(&inspect(), r"\u001b[2J");
}
