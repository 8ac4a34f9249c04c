//! The tags, and the names that may stand between them.

pub(crate) const THINK: &str = "<think>";
pub(crate) const THINK_END: &str = "</think>";
pub(crate) const CALL: &str = "<tool_call>";
pub(crate) const CALL_END: &str = "</tool_call>";
pub(crate) const KEY: &str = "<arg_key>";
pub(crate) const KEY_END: &str = "</arg_key>";
pub(crate) const VALUE: &str = "<arg_value>";
pub(crate) const VALUE_END: &str = "</arg_value>";

pub(crate) const SPACE: [char; 4] = [' ', '\t', '\r', '\n'];
pub(super) const MAX_NAME_BYTES: usize = 128;

pub(super) fn skip_space(text: &str) -> &str {
    text.trim_start_matches(SPACE)
}

pub(super) fn name_length(text: &str) -> usize {
    text.bytes().take_while(|&byte| is_name_byte(byte)).count()
}

pub(crate) fn is_name_byte(byte: u8) -> bool {
    byte.is_ascii_alphanumeric() || b"_.:/-".contains(&byte)
}

/// Whether a prompt ends inside a think block. Tags in earlier messages do not count.
pub(crate) fn leaves_think_open(prompt: &str, continues_a_message: bool) -> bool {
    if !continues_a_message {
        return prompt.trim_end().ends_with(THINK);
    }
    let turn = prompt.rsplit_once("<assistant>").map_or("", |(_, turn)| turn);
    skip_space(turn).starts_with(THINK) && !turn.contains(THINK_END)
}

/// What the template puts after each element of the turn that `prompt` ends in.
pub(crate) fn element_gap(prompt: &str) -> &'static str {
    let turn = prompt.rsplit_once("<assistant>").map_or("", |(_, turn)| turn);
    if turn.starts_with('\n') { "\n" } else { "" }
}

/// Whether the format can spell a call of the tool `name`.
pub(super) fn is_callable(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && name_length(name) == name.len()
}
