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

#[cfg(test)]
mod tests {
    use std::io::{self, Write};
    use std::net::TcpStream;
    use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering};
    use std::thread;
    use std::time::Duration;

    use laguna_runtime::{
        Backend, Checkpoint, DeviceSettings, Engine, ModelFiles, Settings, builtin,
    };
    use pollster::block_on;

    use crate::{BoxError, ModelSource, Server, ServerOptions};

    static IS_LOADED: AtomicBool = AtomicBool::new(false);
    static PANICS: AtomicUsize = AtomicUsize::new(0);

    struct Builtin;

    impl ModelSource for Builtin {
        fn name(&self) -> &str {
            builtin::NAME
        }

        fn files(&self) -> Result<ModelFiles, BoxError> {
            Ok(ModelFiles::locate(builtin::NAME)?)
        }

        fn load(&self) -> Result<Engine, BoxError> {
            let mut settings = Settings::default();
            settings.max_model_len = Some(64);
            let device = block_on(DeviceSettings::new(Backend::Cpu).open())?;
            let target = Checkpoint::from_files(&self.files()?)?;
            let engine = block_on(Engine::new(device, &target, None, &settings, |_| {}))?;
            IS_LOADED.store(true, Ordering::SeqCst);
            Ok(engine)
        }
    }

    fn log_that_breaks() -> io::Sink {
        if IS_LOADED.load(Ordering::SeqCst) {
            PANICS.fetch_add(1, Ordering::SeqCst);
            panic!("the log is closed");
        }
        io::sink()
    }

    #[test]
    fn a_subscriber_that_panics_drops_no_generation() {
        let server = Server::bind("127.0.0.1", 0).unwrap();
        let address = server.address().unwrap();
        let subscriber = tracing_subscriber::fmt().with_writer(log_that_breaks).finish();
        let run = || server.run(Builtin, ServerOptions::default());
        thread::spawn(|| tracing::subscriber::with_default(subscriber, run));

        let body = r#"{"prompt": "def", "max_tokens": 2, "ignore_eos": true}"#;
        let ask = || {
            thread::sleep(Duration::from_millis(10));
            let mut connection = TcpStream::connect(address).unwrap();
            let head = format!("POST /v1/completions HTTP/1.0\r\ncontent-length: {}", body.len());
            write!(connection, "{head}\r\n\r\n{body}").unwrap();
            io::read_to_string(connection).unwrap()
        };
        while ask().contains("still loading") {}
        let panics = PANICS.load(Ordering::SeqCst);
        let reply = ask();
        assert!(reply.contains(r#""completion_tokens":2"#), "{reply}");
        assert!(PANICS.load(Ordering::SeqCst) > panics);
    }
}
