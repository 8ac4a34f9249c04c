//! The state that all handlers share.

use std::sync::{Arc, OnceLock};

use axum::http::StatusCode;
use laguna_chat::Model;
use tokio::sync::{OwnedSemaphorePermit, Semaphore, watch};

use super::body::Body;
use super::body_store::BodyStore;
use super::error::ApiError;
use super::fields::Fields;
use super::limits::{ALL_STOP_BYTES, FEW_STOP_BYTES};
use super::page::Page;
use super::readers::Readers;
use super::server_options::ServerOptions;
use crate::error::Error;
use crate::metrics::Metrics;
use crate::record::REQUEST_ID;
use crate::recorder::Recorder;
use crate::worker::Intake;

pub(super) struct App {
    /// The model as it was named for loading.
    pub(super) root: String,
    /// What clients may call the model. There is at least one.
    pub(super) names: Vec<String>,
    pub(super) options: ServerOptions,
    /// When the server started, in seconds since 1970.
    pub(super) started: i64,
    pub(super) metrics: Arc<Metrics>,
    /// Present with a trace of either kind.
    pub(super) recorder: Option<Arc<Recorder>>,
    /// Present if the trace is streamed and there is a page to show it.
    pub(super) page: Option<Page>,
    /// Turns true when the server takes no more connections.
    pub(super) is_closing: watch::Sender<bool>,
    bodies: BodyStore,
    readers: Readers,
    stop_bytes: Arc<Semaphore>,
    /// Set once the model is loaded.
    intake: OnceLock<Intake>,
}

impl App {
    pub(super) fn new(root: &str, options: ServerOptions) -> Result<Self, Error> {
        let names = match &options.model_names[..] {
            [] => vec![root.to_owned()],
            names => names.to_vec(),
        };
        let file = options.trace_file.as_deref();
        let recorder =
            (options.trace || file.is_some()).then(|| Recorder::new(file)).transpose()?;
        Ok(Self {
            root: root.to_owned(),
            recorder,
            page: Page::load(options.viewer_page.as_deref())?.filter(|_| options.trace),
            is_closing: watch::Sender::new(false),
            started: jiff::Timestamp::now().as_second(),
            metrics: Arc::new(Metrics::new(&names[0])),
            bodies: BodyStore::default(),
            readers: Readers::new(),
            stop_bytes: Arc::new(Semaphore::new(ALL_STOP_BYTES)),
            intake: OnceLock::new(),
            names,
            options,
        })
    }

    /// The name in replies and metrics.
    pub(super) fn name(&self) -> &str {
        &self.names[0]
    }

    pub(super) fn check_model_name(&self, fields: &Fields<'_>) -> Result<(), ApiError> {
        match fields.get::<String>("model")? {
            Some(asked) if !self.names.contains(&asked) => {
                Err(ApiError::unknown_model(&asked, &self.names))
            }
            _ => Ok(()),
        }
    }

    /// Reads a request on a thread that may block: a long prompt takes seconds to tokenise, which
    /// would stall other requests' streams.
    pub(super) async fn read<T: Send + 'static>(
        self: Arc<Self>,
        body: Body,
        read: impl FnOnce(&Fields<'_>, &Self) -> Result<T, ApiError> + Send + 'static,
    ) -> Result<T, ApiError> {
        let join_queue = || {
            let limit = self.options.max_queued_requests.get();
            self.model()?.queue.join_within(limit).ok_or_else(|| {
                let message = format!("The queue is full: {limit} requests are waiting already.");
                ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message)
            })
        };
        // A refusal need not wait for the body. Its place is taken only when it has come, or bodies
        // that stall would fill the queue.
        body.declared_length()?;
        drop(join_queue()?);
        let request_id = body.request_id.clone();
        let body = body.receive(&self.bodies).await?;
        let (length, place) = (body.finish()?, join_queue()?);
        let turn = self.readers.turn(length).await;
        let reading = tokio::task::spawn_blocking(move || {
            let _held = (place, turn);
            let read = |bytes: &[u8]| read(&Fields::parse(bytes)?, &self);
            REQUEST_ID.sync_scope(request_id, || body.read(read))
        });
        let failed = |error| ApiError::internal(format!("Reading the request failed: {error}"));
        reading.await.map_err(failed)?
    }

    /// Room for the search for a request's stop strings, until it is dropped.
    pub(super) fn room_for_stops(
        &self,
        stops: &[String],
    ) -> Result<OwnedSemaphorePermit, ApiError> {
        let bytes: usize = stops.iter().map(String::len).sum();
        let counted = if bytes > FEW_STOP_BYTES { bytes as u32 } else { 0 };
        self.stop_bytes.clone().try_acquire_many_owned(counted).map_err(|_| {
            let size = ALL_STOP_BYTES >> 20;
            let message = format!("The stop strings of all requests may have {size} MiB together.");
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message)
        })
    }

    pub(super) fn set_intake(&self, intake: Intake) {
        self.intake.get_or_init(|| intake);
    }

    pub(super) fn is_loaded(&self) -> bool {
        self.intake.get().is_some()
    }

    pub(super) fn model(&self) -> Result<&Model, ApiError> {
        Ok(&self.intake()?.model)
    }

    pub(super) fn intake(&self) -> Result<&Intake, ApiError> {
        self.intake.get().ok_or_else(|| {
            ApiError::new(StatusCode::SERVICE_UNAVAILABLE, "The model is still loading.")
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn long_lists_of_stop_strings_share_a_bound_that_short_ones_pass() {
        let app = App::new("model", ServerOptions::default()).unwrap();
        let long = vec!["a".repeat(1024); 1024];
        let rooms: Vec<_> = std::iter::from_fn(|| app.room_for_stops(&long).ok()).collect();
        assert_eq!(rooms.len(), 12);
        assert_eq!(app.room_for_stops(&long[..5]).unwrap_err().status, 503);
        assert!(app.room_for_stops(&long[..4]).is_ok());
        drop(rooms);
        assert!(app.room_for_stops(&long).is_ok());
    }
}
