//! Keeps the panics of a program's `tracing` subscriber out of the server's threads. The usual
//! subscriber panics when standard error is closed or its disk is full.

use std::panic::{AssertUnwindSafe, catch_unwind};

use tracing::level_filters::LevelFilter;
use tracing::span::{Attributes, Id, Record};
use tracing::subscriber::Interest;
use tracing::{Dispatch, Event, Metadata, Subscriber, dispatcher};

/// This thread's subscriber, without its panics.
pub(crate) fn shielded_subscriber() -> Dispatch {
    Dispatch::new(Shield(dispatcher::get_default(Dispatch::clone)))
}

/// For the rest of a thread that the server has started.
pub(crate) fn log_to(subscriber: &Dispatch) {
    std::mem::forget(dispatcher::set_default(subscriber));
}

struct Shield(Dispatch);

impl Shield {
    fn call<T>(&self, method: impl FnOnce(&Dispatch) -> T) -> Option<T> {
        catch_unwind(AssertUnwindSafe(|| method(&self.0))).ok()
    }
}

impl Subscriber for Shield {
    fn register_callsite(&self, metadata: &'static Metadata<'static>) -> Interest {
        self.call(|it| it.register_callsite(metadata)).unwrap_or(Interest::never())
    }

    /// The highest hint of all subscribers counts, and the one inside gives its own.
    fn max_level_hint(&self) -> Option<LevelFilter> {
        Some(LevelFilter::OFF)
    }

    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        self.call(|it| it.enabled(metadata)).unwrap_or(false)
    }

    fn event(&self, event: &Event<'_>) {
        self.call(|it| it.event(event));
    }

    fn new_span(&self, span: &Attributes<'_>) -> Id {
        self.call(|it| it.new_span(span)).unwrap_or(Id::from_u64(u64::MAX))
    }

    fn record(&self, span: &Id, values: &Record<'_>) {
        self.call(|it| it.record(span, values));
    }

    fn record_follows_from(&self, span: &Id, follows: &Id) {
        self.call(|it| it.record_follows_from(span, follows));
    }

    fn enter(&self, span: &Id) {
        self.call(|it| it.enter(span));
    }

    fn exit(&self, span: &Id) {
        self.call(|it| it.exit(span));
    }

    fn clone_span(&self, span: &Id) -> Id {
        self.call(|it| it.clone_span(span)).unwrap_or(span.clone())
    }

    fn try_close(&self, span: Id) -> bool {
        self.call(|it| it.try_close(span)).unwrap_or(false)
    }
}
