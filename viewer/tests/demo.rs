//! `laguna-demo` as it runs where there is no display.

use std::process::{Command, Stdio};

#[test]
fn without_a_display_it_generates_in_the_terminal_with_coloured_tokens() {
    let mut command = Command::new(env!("CARGO_BIN_EXE_laguna-demo"));
    command.env_remove("DISPLAY").env_remove("WAYLAND_DISPLAY").env_remove("NO_COLOR");
    if cfg!(any(windows, target_os = "macos")) {
        command.arg("--terminal");
    }
    let output = command.env("CLICOLOR_FORCE", "1").stdin(Stdio::null()).output().unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));

    let coloured = String::from_utf8(output.stdout).unwrap();
    let (_, replies) = coloured.split_once('\n').expect("a legend comes first");
    assert!(replies.contains("\x1b[38;5;32m") && replies.contains("\x1b[4;38;5;208m"), "{replies}");
    let text = anstream::adapter::strip_str(replies).to_string();
    assert_eq!(text.matches("drafts accepted").count(), 7, "{text}");
    assert!(text.contains("```python\ndef "), "{text}");
}
