//! The HTTP server: its socket, its life cycle and its routes.

mod access;
mod activity;
mod anthropic;
mod app;
mod blocks;
mod body;
mod body_store;
mod connection;
mod connections;
mod error;
mod fields;
mod history;
mod ids;
mod limits;
mod models;
mod openai;
mod options;
mod pace;
mod page;
mod readers;
mod remarks;
mod request_id;
mod responses;
mod routes;
mod server_options;
mod signals;
mod tally;
mod throttle;
mod trace;
mod utilities;
mod welcome;

use std::io;
use std::net::{SocketAddr, TcpListener};
use std::sync::Arc;
use std::time::{Duration, Instant};

use axum::middleware;
use laguna_chat::{ModelSource, Overrides};

use crate::error::Error;
use crate::shield;
use crate::worker::Worker;
use app::App;
use connections::Connections;
pub(crate) use readers::Readers;
pub use server_options::{ReasoningField, ServerOptions};
use signals::{Signal, Signals};

/// How long the engine's last step and the last replies may delay the exit.
const SHUTDOWN_PATIENCE: Duration = Duration::from_secs(5);

/// Templates and nested JSON are handled by recursion, and an overflow would end the process.
const STACK_BYTES: usize = 16 << 20;

/// Connections that wait to be accepted. Past the standard library's 128, each client of a burst
/// would lose a second.
const BACKLOG: i32 = 4096;

/// A bound socket. It comes before the model, so that a port in use is reported at once.
#[derive(Debug)]
pub struct Server {
    listener: TcpListener,
}

impl Server {
    /// Port 0 takes any free port.
    pub fn bind(host: &str, port: u16) -> Result<Self, Error> {
        match TcpListener::bind((host, port)) {
            Ok(listener) => Ok(Self { listener }),
            Err(error) if error.kind() == io::ErrorKind::AddrInUse => {
                Err(Error::PortInUse { host: host.to_owned(), port })
            }
            Err(source) => Err(Error::Bind { host: host.to_owned(), port, source }),
        }
    }

    /// Where it listens.
    pub fn address(&self) -> io::Result<SocketAddr> {
        self.listener.local_addr()
    }

    /// Loads the model, answering 503 meanwhile, and serves it. Blocks until Ctrl-C, or until the
    /// running requests have ended after SIGTERM. A model that does not load, and a device that fails
    /// or hangs, are errors.
    ///
    /// It logs to this thread's `tracing` subscriber, which should not block, and it raises the
    /// process's limit on open files.
    pub fn run(self, source: impl ModelSource, options: ServerOptions) -> Result<(), Error> {
        let subscriber = shield::shielded_subscriber();
        let _until_the_end = tracing::dispatcher::set_default(&subscriber);
        let runtime = tokio::runtime::Builder::new_multi_thread()
            .on_thread_start(move || shield::log_to(&subscriber))
            .max_blocking_threads(Readers::threads())
            .thread_stack_size(STACK_BYTES)
            .enable_all()
            .build()?;
        let result = runtime.block_on(self.serve(source, options));
        runtime.shutdown_background();
        result
    }

    async fn serve(self, source: impl ModelSource, options: ServerOptions) -> Result<(), Error> {
        let overrides = options.overrides()?;
        let mut signals = Signals::take_over()?;
        let address = self.address()?;
        self.listener.set_nonblocking(true)?;
        socket2::SockRef::from(&self.listener).listen(BACKLOG)?;
        let listener = tokio::net::TcpListener::from_std(self.listener)?;
        let connections = Connections::new(options.max_queued_requests.get());
        tracing::info!("listening on http://{address}");

        let app = Arc::new(App::new(source.name(), options)?);
        let mut worker = load_into(app.clone(), source, overrides, address)?;
        let router = routes::router(app.clone())
            .layer(middleware::from_fn_with_state(connections.clone(), connections::keep_spare))
            .layer(middleware::from_fn(request_id::echo));
        let mut connections =
            tokio::spawn(connections.serve(listener, router, app.is_closing.subscribe()));

        let ServerOptions { shutdown_timeout, step_timeout, .. } = app.options;
        let mut drained_by = None;
        let serve_until_told = async {
            if signals.next().await == Signal::Terminate {
                tracing::info!("draining: running requests have {shutdown_timeout:?} to end");
                app.is_closing.send_replace(true);
                let started = Instant::now();
                tokio::select! {
                    _ = tokio::time::timeout(shutdown_timeout, &mut connections) => {
                        drained_by = Some(started.elapsed());
                    }
                    _ = signals.next() => {}
                }
            }
            tracing::info!("shutting down");
        };
        let result = tokio::select! {
            result = worker.supervise(step_timeout) => result,
            () = serve_until_told => Ok(()),
        };
        app.is_closing.send_replace(true);
        worker.stop();
        let wind_down = async {
            // Loading cannot be interrupted, and nothing depends on it yet.
            if app.is_loaded() && result.is_ok() {
                worker.ended().await.ok();
            }
            if !connections.is_finished() {
                connections.await.ok();
            }
        };
        // The cache may still have turns to write to the disk.
        let left =
            drained_by.map(|taken| shutdown_timeout.saturating_sub(taken)).unwrap_or_default();
        tokio::select! {
            _ = tokio::time::timeout(left.max(SHUTDOWN_PATIENCE), wind_down) => {}
            _ = signals.next(), if drained_by.is_some() => {}
        }
        result
    }
}

fn load_into(
    app: Arc<App>,
    source: impl ModelSource,
    overrides: Overrides,
    address: SocketAddr,
) -> Result<Worker, Error> {
    Worker::spawn(source, overrides, app.metrics.clone(), app.recorder.clone(), move |intake| {
        let context = intake.model.limits.max_model_len;
        app.set_intake(intake);
        tracing::info!("ready: {} at http://{address}/v1, with a context of {context}", app.name());
        welcome::log(&app, address);
    })
}

#[cfg(test)]
mod tests {
    use std::io::{Read, Write};
    use std::net::TcpStream;
    use std::sync::mpsc;

    use laguna_chat::BoxError;

    use super::*;

    /// Loads until its channel is closed, and then fails.
    struct SlowFailure(mpsc::Receiver<()>);

    impl ModelSource for SlowFailure {
        fn name(&self) -> &str {
            "slow"
        }

        fn files(&self) -> Result<laguna_runtime::ModelFiles, BoxError> {
            Ok(laguna_runtime::ModelFiles::locate(laguna_runtime::builtin::NAME)?)
        }

        fn load(&self) -> Result<laguna_runtime::Engine, BoxError> {
            self.0.recv().ok();
            Err("no weights".into())
        }
    }

    #[test]
    fn a_loading_server_answers_503_and_ends_with_the_loaders_error() {
        let server = Server::bind("127.0.0.1", 0).unwrap();
        let address = server.address().unwrap();
        let (keep_loading, loading) = mpsc::channel();
        let serving =
            std::thread::spawn(move || server.run(SlowFailure(loading), ServerOptions::default()));

        for request in ["GET /health", "GET /v1/models", "POST /v1/completions"] {
            let mut connection = TcpStream::connect(address).unwrap();
            write!(connection, "{request} HTTP/1.0\r\ncontent-length: 0\r\n\r\n").unwrap();
            let mut reply = String::new();
            connection.read_to_string(&mut reply).unwrap();
            assert!(reply.starts_with("HTTP/1.0 503"), "{reply}");
            assert!(reply.contains("retry-after:") && reply.contains("still loading"), "{reply}");
        }
        drop(keep_loading);
        assert_eq!(serving.join().unwrap().unwrap_err().to_string(), "no weights");
    }
}
