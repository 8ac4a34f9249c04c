//! What the parser gives.

/// A stretch of a turn. No text in it is empty.
#[derive(Clone, Debug, PartialEq)]
pub enum Piece {
    Reasoning(String),
    Content(String),
    /// The tool's name. `Arguments` follow, and then `CallEnd` or `CallDropped`.
    CallStart(String),
    /// A call's fragments add up to a JSON object if, and only if, `CallEnd` follows.
    Arguments(String),
    CallEnd,
    /// The call was cut off or broke the grammar, and must not run.
    CallDropped,
}

/// Appends text of one kind, joining it to the last piece if that has the same kind.
pub(super) fn emit(out: &mut Vec<Piece>, kind: fn(String) -> Piece, text: &str) {
    use Piece::{Arguments, Content, Reasoning};
    match (out.last_mut(), kind(String::new())) {
        _ if text.is_empty() => {}
        (Some(Reasoning(last)), Reasoning(_))
        | (Some(Content(last)), Content(_))
        | (Some(Arguments(last)), Arguments(_)) => *last += text,
        _ => out.push(kind(text.to_owned())),
    }
}
