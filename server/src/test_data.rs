//! What the unit tests share.

use std::path::{Path, PathBuf};
use std::time::Duration;

use futures_util::stream::{self, StreamExt};
use laguna_chat::{End, Event, Failure, Piece};

use crate::events::Events;

/// A silence after which the tests' streams send a ping.
pub(crate) const SILENCE: Duration = Duration::from_millis(5);

/// The events as the APIs get them.
pub(crate) fn played(events: Vec<Result<Event, Failure>>) -> Events {
    stream::iter(events).boxed()
}

/// A turn whose prompt and whose one call each take several times [`SILENCE`].
pub(crate) fn slow_call() -> Events {
    let start = vec![Piece::CallStart("run".into()), Piece::Arguments("{".into())];
    let rest = vec![Piece::Arguments("}".into()), Piece::CallEnd];
    let events = [
        Event { pieces: start, tokens: vec![7], ..Event::default() },
        Event { pieces: rest, has_calls: true, end: Some(End::Answered), ..Event::default() },
    ];
    let events = stream::iter(events).then(|event| async {
        // In steps, so that a stalled test cannot skip the whole wait.
        for _ in 0..4 {
            tokio::time::sleep(SILENCE).await;
        }
        Ok(event)
    });
    events.boxed()
}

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
