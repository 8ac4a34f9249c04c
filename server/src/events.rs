//! A generation's choices as one stream.

use std::collections::HashMap;

use futures_util::stream::{self, BoxStream, StreamExt};
use laguna_chat::{Choice, Event, Piece};
use tokio::sync::watch;

use crate::record::Record;

/// The events of all of a generation's choices, interleaved. An error is a message for the client,
/// after which the stream should be dropped. Dropping it cancels whatever still runs.
///
/// Whoever polls it detokenises and parses, while the engine runs its next step.
pub(crate) type Events = BoxStream<'static, Result<Event, String>>;

/// `stall` changes when the engine's thread is stuck, and so can send no error.
pub(crate) fn follow(choice: Choice, record: Record, stall: watch::Receiver<()>) -> Events {
    let events = stream::unfold(Some((choice, record, stall)), |state| async move {
        let (mut choice, mut record, mut stall) = state?;
        // A reader that has a backlog would otherwise never yield to other streams.
        tokio::task::coop::consume_budget().await;
        let event = tokio::select! {
            biased;
            Ok(()) = stall.changed() => Err("The device stopped responding.".to_owned()),
            event = choice.event() => event?,
        };
        record.add(event.as_ref().ok());
        let goes_on = event.is_ok() && !choice.has_ended();
        Some((event, goes_on.then_some((choice, record, stall))))
    });
    events.boxed()
}

/// Holds each call back until it is complete, and leaves out those that never are. No API can take
/// a call back once it has begun, and clients run what they have of it.
pub(crate) fn with_whole_calls(events: Events) -> Events {
    // By choice, the name and the arguments so far.
    let mut held: HashMap<usize, (String, String)> = HashMap::new();
    let events = events.map(move |event| {
        let mut event = event?;
        for piece in std::mem::take(&mut event.pieces) {
            match piece {
                Piece::CallStart(name) => _ = held.insert(event.choice, (name, String::new())),
                Piece::Arguments(text) => held.entry(event.choice).or_default().1 += &text,
                Piece::CallDropped => _ = held.remove(&event.choice),
                Piece::CallEnd => {
                    let (name, arguments) = held.remove(&event.choice).unwrap_or_default();
                    event.pieces.extend([
                        Piece::CallStart(name),
                        Piece::Arguments(arguments),
                        piece,
                    ]);
                }
                Piece::Reasoning(_) | Piece::Content(_) => event.pieces.push(piece),
            }
        }
        Ok(event)
    });
    events.boxed()
}
