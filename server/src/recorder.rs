//! Carries the engine's trace to its readers: the clients of `/trace`, and a file.
//!
//! The engine's thread only hands a step over. Another thread makes it a line, once for all readers.
//! Both queues are bounded and drop steps when they are full, which a reader is told.

use std::fs::File;
use std::io::{self, Write};
use std::path::{Path, PathBuf};
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, OnceLock, mpsc};
use std::thread;
use std::time::Duration;

use axum::body::Bytes;
use laguna_chat::Session;
use laguna_runtime::trace::{Event, Header, Lost, Step};
use tokio::sync::broadcast::{self, error::RecvError};

use crate::error::Error;
use crate::trace_file;

/// How many steps may wait in each queue. With all drafts, one of Laguna S is about 80 kB a
/// request.
const BACKLOG: usize = 256;
/// How long the end of the file may delay the exit.
const FILE_PATIENCE: Duration = Duration::from_secs(3);

#[derive(Clone)]
struct Line {
    index: u64,
    bytes: Bytes,
}

pub(crate) struct Recorder {
    header: OnceLock<Bytes>,
    /// `None` ends the trace.
    lines: broadcast::Sender<Option<Line>>,
    /// Grows whenever a reader needs the sequences' histories: it is new, or has lost steps.
    audience: AtomicU64,
    path: Option<PathBuf>,
}

impl Recorder {
    pub(crate) fn new(path: Option<&Path>) -> Result<Arc<Self>, Error> {
        path.map(trace_file::check).transpose()?;
        Ok(Arc::new(Self {
            header: OnceLock::new(),
            lines: broadcast::channel(BACKLOG).0,
            audience: AtomicU64::new(0),
            path: path.map(Path::to_owned),
        }))
    }

    /// Begins the trace. It ends when the tap is dropped.
    pub(crate) fn start(self: Arc<Self>, header: Header) -> io::Result<Tap> {
        self.header.get_or_init(|| Event::Header(Box::new(header)).to_line().into());

        let (file_is_open, file_closed) = mpsc::channel();
        if let Some(path) = self.path.clone() {
            let (open, listener) = (trace_file::claim(&path), self.listen());
            thread::Builder::new().name("trace file".to_owned()).spawn(move || {
                if let Err(error) = open().and_then(|file| listener.copy_to(file)) {
                    tracing::warn!("{}: {error}; recording stops, serving goes on", path.display());
                }
                drop(file_is_open);
            })?;
        }
        let (steps, queued) = mpsc::sync_channel::<Step>(BACKLOG);
        let lines = self.lines.clone();
        thread::Builder::new().name("trace".to_owned()).spawn(move || {
            let line =
                |step: Step| Line { index: step.index, bytes: Event::Step(step).to_line().into() };
            // Sending fails only while there is no reader.
            queued.into_iter().map(line).map(Some).chain([None]).for_each(|it| _ = lines.send(it));
        })?;
        Ok(Tap { recorder: self, steps: Some(steps), audience: None, file_closed })
    }

    /// The engine traces for as long as there is a listener. The trace must have been started.
    pub(crate) fn listen(self: &Arc<Self>) -> Listener {
        let lines = self.lines.subscribe();
        self.audience.fetch_add(1, Ordering::SeqCst);
        let header = self.header.get().cloned();
        Listener { recorder: self.clone(), header, lines, next_index: None, overwritten: 0 }
    }
}

/// The engine's end of the trace. Nothing here waits for a reader, until it is dropped.
pub(crate) struct Tap {
    recorder: Arc<Recorder>,
    /// Until it is dropped.
    steps: Option<mpsc::SyncSender<Step>>,
    /// What the engine was last told. Absent while it does not trace.
    audience: Option<u64>,
    file_closed: mpsc::Receiver<()>,
}

impl Tap {
    pub(crate) fn before_step(&mut self, session: &mut Session) {
        if let Some(is_on) = self.news() {
            session.set_tracing(is_on);
        }
    }

    pub(crate) fn after_step(&self, session: &mut Session) {
        if let Some(step) = session.take_trace() {
            self.hand_over(step);
        }
    }

    /// Whether anybody listens, if the audience has changed.
    fn news(&mut self) -> Option<bool> {
        let is_heard = self.recorder.lines.receiver_count() > 0;
        let audience = is_heard.then(|| self.recorder.audience.load(Ordering::SeqCst));
        (std::mem::replace(&mut self.audience, audience) != audience).then_some(is_heard)
    }

    fn hand_over(&self, step: Step) {
        if let Some(steps) = &self.steps {
            // Readers find a dropped step by the gap in the indices.
            steps.try_send(step).ok();
        }
    }
}

impl Drop for Tap {
    fn drop(&mut self) {
        self.steps = None;
        self.file_closed.recv_timeout(FILE_PATIENCE).ok();
    }
}

pub(crate) struct Listener {
    recorder: Arc<Recorder>,
    /// Until it has been read.
    header: Option<Bytes>,
    lines: broadcast::Receiver<Option<Line>>,
    next_index: Option<u64>,
    /// The steps that it was too slow for, which before its first step no gap in the indices shows.
    overwritten: u64,
}

impl Listener {
    /// One or more whole lines, or `None` at the end. It may be cancelled without loss.
    pub(crate) async fn next(&mut self) -> Option<Bytes> {
        if let Some(header) = self.header.take() {
            return Some(header);
        }
        let Line { index, bytes } = loop {
            match self.lines.recv().await {
                Ok(line) => break line?,
                Err(RecvError::Lagged(steps)) => self.overwritten += steps,
                Err(RecvError::Closed) => return None,
            }
        };
        let steps =
            self.next_index.replace(index + 1).map_or(self.overwritten, |next| index - next);
        if steps == 0 {
            return Some(bytes);
        }
        self.recorder.audience.fetch_add(1, Ordering::SeqCst);
        Some([&Event::Lost(Lost { steps }).to_line()[..], &bytes].concat().into())
    }

    /// Without a buffer, so that a crash loses at most the line that was being written.
    fn copy_to(mut self, mut file: File) -> io::Result<()> {
        while let Some(lines) = pollster::block_on(self.next()) {
            file.write_all(&lines)?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use laguna_runtime::trace::Reader;
    use pollster::block_on;

    use super::*;

    fn started(path: Option<&Path>) -> (Arc<Recorder>, Tap) {
        let recorder = Recorder::new(path).unwrap();
        (recorder.clone(), recorder.start(Header::default()).unwrap())
    }

    #[test]
    fn the_engine_traces_only_while_somebody_listens() {
        let (recorder, mut tap) = started(None);
        assert_eq!(tap.news(), None);
        let first = recorder.listen();
        assert_eq!([tap.news(), tap.news()], [Some(true), None]);
        let second = recorder.listen();
        assert_eq!(tap.news(), Some(true), "a new reader needs the histories");
        drop(first);
        assert_eq!(tap.news(), None);
        drop(second);
        assert_eq!([tap.news(), tap.news()], [Some(false), None]);
    }

    #[test]
    fn a_slow_reader_loses_steps_and_is_told_while_a_quick_one_gets_all() {
        let (recorder, mut tap) = started(None);
        let (mut slow, mut quick) = (recorder.listen(), recorder.listen());
        let mut heard = block_on(slow.next()).unwrap().to_vec();
        block_on(quick.next()).unwrap();
        tap.news();
        let backlog = BACKLOG as u64;
        for round in 0..2 {
            for index in round * 2 * backlog..(round + 1) * 2 * backlog {
                let step = Step { index, ..Step::default() };
                tap.hand_over(step.clone());
                assert_eq!(block_on(quick.next()).unwrap(), Event::Step(step).to_line());
            }
            (0..BACKLOG).for_each(|_| heard.extend(block_on(slow.next()).unwrap()));
            assert_eq!(tap.news(), Some(true), "after a loss it needs the histories");
        }
        drop(tap);
        assert_eq!(block_on(slow.next()), None);

        let events: Vec<_> = Reader::new(&heard[..]).map(Result::unwrap).collect();
        assert_eq!(events.len(), 1 + 2 * (1 + BACKLOG));
        for (round, events) in (0..).zip(events[1..].chunks(1 + BACKLOG)) {
            let first = Step { index: (2 * round + 1) * backlog, ..Step::default() };
            assert_eq!(events[..2], [Event::Lost(Lost { steps: backlog }), Event::Step(first)]);
        }
    }

    #[cfg(target_os = "linux")]
    #[test]
    fn a_full_disk_ends_the_recording_and_so_the_tracing() {
        let (_, mut tap) = started(Some("/dev/full".as_ref()));
        tap.file_closed.recv().unwrap_err();
        assert_eq!(tap.news(), None);
    }
}
