//! What the unit tests share.

use std::path::{Path, PathBuf};

use laguna_chat::{End, Event, Piece};

/// A whole turn with reasoning, text, a call of `run`, and another one that is dropped.
pub(crate) fn eventful_turn() -> Event {
    let pieces = vec![
        Piece::Reasoning("Hm.".into()),
        Piece::Content("On it.".into()),
        Piece::CallStart("run".into()),
        Piece::Arguments(r#"{"input": "l"#.into()),
        Piece::Arguments(r#"s"}"#.into()),
        Piece::CallEnd,
        Piece::CallStart("run".into()),
        Piece::Arguments(r#"{"input": "rm"#.into()),
        Piece::CallDropped,
    ];
    Event {
        pieces,
        tokens: vec![7; 9],
        has_calls: true,
        end: Some(End::Answered),
        ..Event::default()
    }
}

/// The published chat templates and their cases, which are not ours to commit.
pub(crate) fn published_chat_data() -> PathBuf {
    let root = std::env::var_os("LAGUNA_TEST_DATA").filter(|root| !root.is_empty());
    Path::new(&root.expect("this test needs LAGUNA_TEST_DATA")).join("chat")
}
