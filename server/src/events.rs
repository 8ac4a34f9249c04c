//! A generation's choices as one stream.

use futures_util::stream::{self, BoxStream, StreamExt};
use laguna_chat::{Choice, Event, Failure};
use tokio::sync::watch;

use crate::record::Record;

/// The events of all of a generation's choices, interleaved. After a failure the stream should be
/// dropped. Dropping it cancels whatever still runs.
///
/// Whoever polls it detokenises and parses, while the engine runs its next step.
pub(crate) type Events = BoxStream<'static, Result<Event, Failure>>;

/// `stall` changes when the engine's thread is stuck, and so can send no error.
pub(crate) fn follow(choice: Choice, record: Record, stall: watch::Receiver<()>) -> Events {
    let events = stream::unfold(Some((choice, record, stall)), |state| async move {
        let (mut choice, mut record, mut stall) = state?;
        // A reader that has a backlog would otherwise never yield to other streams.
        tokio::task::coop::consume_budget().await;
        let event = tokio::select! {
            biased;
            Ok(()) = stall.changed() => Err(Failure::passing("The device stopped responding.")),
            event = choice.event() => event?,
        };
        record.add(event.as_ref().ok());
        let goes_on = event.is_ok() && !choice.has_ended();
        Some((event, goes_on.then_some((choice, record, stall))))
    });
    events.boxed()
}
