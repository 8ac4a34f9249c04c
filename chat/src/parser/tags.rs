//! The tags, and matching them in text that may not be complete.

pub(crate) const THINK: &str = "<think>";
pub(crate) const THINK_END: &str = "</think>";
pub(crate) const CALL: &str = "<tool_call>";
pub(crate) const CALL_END: &str = "</tool_call>";
pub(crate) const KEY: &str = "<arg_key>";
pub(crate) const KEY_END: &str = "</arg_key>";
pub(crate) const VALUE: &str = "<arg_value>";
pub(crate) const VALUE_END: &str = "</arg_value>";

pub(super) const SPACE: [char; 4] = [' ', '\t', '\r', '\n'];
const MAX_NAME_BYTES: usize = 128;

/// Why a pattern does not match at the start of a text.
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Miss {
    Never,
    /// More text could make it match.
    NotYet,
}

pub(super) fn skip_space(text: &str) -> &str {
    text.trim_start_matches(SPACE)
}

/// Which of `tags` starts `text`, and what follows it.
pub(super) fn one_of<'a>(
    text: &'a str,
    tags: &[&'static str],
) -> Result<(&'static str, &'a str), Miss> {
    match tags.iter().find_map(|&tag| Some((tag, text.strip_prefix(tag)?))) {
        Some(found) => Ok(found),
        None if tags.iter().any(|tag| tag.starts_with(text)) => Err(Miss::NotYet),
        None => Err(Miss::Never),
    }
}

/// The name in the head that starts `text`, and the text from the tag after that name.
pub(super) fn head(text: &str) -> Result<(&str, &str), Miss> {
    let text = skip_space(one_of(text, &[CALL])?.1);
    let (name, rest) = text.split_at(name_length(text));
    if name.len() > MAX_NAME_BYTES || (name.is_empty() && !rest.is_empty()) {
        return Err(Miss::Never);
    }
    let rest = skip_space(rest);
    one_of(rest, &[KEY, CALL_END]).map(|_| (name, rest))
}

fn name_length(text: &str) -> usize {
    text.bytes().take_while(|byte| byte.is_ascii_alphanumeric() || b"_.:/-".contains(byte)).count()
}

/// The text before the first match of a pattern that starts with `<`, and that match. Without
/// one, the text that cannot be part of one; `is_last` says that no more text will come.
pub(super) fn find<'a, T>(
    text: &'a str,
    is_last: bool,
    pattern: impl Fn(&'a str) -> Result<T, Miss>,
) -> (&'a str, Option<T>) {
    for (start, _) in text.match_indices('<') {
        match pattern(&text[start..]) {
            Ok(found) => return (&text[..start], Some(found)),
            Err(Miss::NotYet) if !is_last => return (&text[..start], None),
            Err(_) => {}
        }
    }
    (text, None)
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
pub(crate) fn is_callable(name: &str) -> bool {
    (1..=MAX_NAME_BYTES).contains(&name.len()) && name_length(name) == name.len()
}
