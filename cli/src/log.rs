//! Standard error, which takes the log, notes, panics and the last error, in the order that they came.
//!
//! A thread of its own writes them, so that a closed reader, a full disk or a pipe that nobody reads
//! holds up no other thread.

use std::backtrace::{Backtrace, BacktraceStatus};
use std::collections::VecDeque;
use std::io::{self, ErrorKind, IsTerminal, Write, stderr};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, Condvar, LazyLock, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};
use std::{mem, panic, thread};

use tracing_subscriber::EnvFilter;

/// Stands in for the standard macro in this whole crate. That one panics if the write fails.
macro_rules! eprintln {
    ($($text:tt)*) => {
        $crate::log::write((format!($($text)*) + "\n").into_bytes())
    };
}

/// Some 20,000 requests' lines. Past it the oldest are dropped, so that the last error never is.
const BACKLOG_BYTES: usize = 4 << 20;
/// A write that takes so long has no reader.
const STUCK_AFTER: Duration = Duration::from_secs(2);
/// How long a slow reader may delay the exit.
const FLUSH_PATIENCE: Duration = Duration::from_secs(5);
const RETRY_INTERVAL: Duration = Duration::from_millis(10);

static LOG: LazyLock<Arc<Log>> = LazyLock::new(|| Log::spawn(stderr()));
static IS_DIRECT: AtomicBool = AtomicBool::new(false);

/// Takes over the events of `tracing`, and the messages of panics.
pub(crate) fn start() {
    // A target matches by its start, so this covers all of our crates.
    let filter =
        EnvFilter::try_from_default_env().unwrap_or_else(|_| EnvFilter::new("laguna=info"));
    let logs = tracing_subscriber::fmt().with_env_filter(filter).with_target(false);
    logs.with_writer(|| Line).with_ansi(stderr().is_terminal()).init();

    panic::set_hook(Box::new(|panic| {
        eprintln!("thread '{}' {panic}", thread::current().name().unwrap_or("<unnamed>"));
        let backtrace = Backtrace::capture();
        if backtrace.status() == BacktraceStatus::Captured {
            eprintln!("{backtrace}");
        }
        // The process may be about to abort.
        flush();
    }));
}

/// From now on each writer waits for its line, which keeps it in order with standard output.
pub(crate) fn write_directly() {
    flush();
    IS_DIRECT.store(true, Ordering::Relaxed);
}

pub(crate) fn write(line: Vec<u8>) {
    match IS_DIRECT.load(Ordering::Relaxed) {
        true => _ = write_all(&mut stderr().lock(), &line),
        false => LOG.push(line),
    }
}

/// Waits until all is written, unless the reader is stuck or slow.
pub(crate) fn flush() {
    LOG.flush();
}

/// The subscriber gives it one whole event at a time.
struct Line;

impl Write for Line {
    fn write(&mut self, line: &[u8]) -> io::Result<usize> {
        write(line.to_vec());
        Ok(line.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[derive(Default)]
struct Log {
    backlog: Mutex<Backlog>,
    changed: Condvar,
}

#[derive(Default)]
struct Backlog {
    lines: VecDeque<Vec<u8>>,
    bytes: usize,
    /// Those that came before `lines`, and that the reader has not been told of.
    dropped: u64,
    writing_since: Option<Instant>,
}

impl Backlog {
    fn pop(&mut self) -> Vec<u8> {
        let line = self.lines.pop_front().unwrap_or_default();
        self.bytes -= line.len();
        line
    }
}

impl Log {
    fn spawn(sink: impl Write + Send + 'static) -> Arc<Self> {
        let log = Arc::new(Self::default());
        let writer = log.clone();
        let thread = thread::Builder::new().name("log".to_owned());
        thread.spawn(move || writer.copy_to(sink)).expect("a process can start its second thread");
        log
    }

    fn lock(&self) -> MutexGuard<'_, Backlog> {
        self.backlog.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn push(&self, line: Vec<u8>) {
        let mut backlog = self.lock();
        while !backlog.lines.is_empty() && backlog.bytes + line.len() > BACKLOG_BYTES {
            backlog.pop();
            backlog.dropped += 1;
        }
        backlog.bytes += line.len();
        backlog.lines.push_back(line);
        self.changed.notify_all();
    }

    fn copy_to(&self, mut sink: impl Write) {
        loop {
            let waited = self.changed.wait_while(self.lock(), |it| it.lines.is_empty());
            let mut backlog = waited.unwrap_or_else(PoisonError::into_inner);
            let (line, mut dropped) = (backlog.pop(), mem::take(&mut backlog.dropped));
            backlog.writing_since = Some(Instant::now());
            drop(backlog);

            if dropped > 0 {
                let note = format!("note: {dropped} lines of the log could not be written\n");
                if write_all(&mut sink, note.as_bytes()).is_ok() {
                    dropped = 0;
                }
            }
            dropped += u64::from(write_all(&mut sink, &line).is_err());

            let mut backlog = self.lock();
            backlog.dropped += dropped;
            backlog.writing_since = None;
            self.changed.notify_all();
        }
    }

    fn flush(&self) {
        let last_moment = Instant::now() + FLUSH_PATIENCE;
        let mut backlog = self.lock();
        while backlog.writing_since.is_some() || !backlog.lines.is_empty() {
            let stuck = backlog.writing_since.unwrap_or_else(Instant::now) + STUCK_AFTER;
            let Some(patience) = last_moment.min(stuck).checked_duration_since(Instant::now())
            else {
                return;
            };
            let waited = self.changed.wait_timeout(backlog, patience);
            backlog = waited.unwrap_or_else(PoisonError::into_inner).0;
        }
    }
}

/// Also waits for a pipe that does not block, such as Node.js gives to its children.
fn write_all(sink: &mut impl Write, mut bytes: &[u8]) -> io::Result<()> {
    while !bytes.is_empty() {
        match sink.write(bytes) {
            Ok(0) => return Err(ErrorKind::WriteZero.into()),
            Ok(written) => bytes = &bytes[written..],
            Err(error) => match error.kind() {
                ErrorKind::WouldBlock | ErrorKind::Interrupted => thread::sleep(RETRY_INTERVAL),
                _ => return Err(error),
            },
        }
    }
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Fails while it has a fault.
    #[derive(Clone, Default)]
    struct Sink(Arc<Mutex<(Option<ErrorKind>, Vec<u8>)>>);

    impl Sink {
        fn set_fault(&self, fault: Option<ErrorKind>) {
            self.0.lock().unwrap().0 = fault;
        }

        fn text(&self) -> String {
            String::from_utf8(self.0.lock().unwrap().1.clone()).unwrap()
        }
    }

    impl Write for Sink {
        fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
            let (fault, written) = &mut *self.0.lock().unwrap();
            fault.map_or_else(|| written.write(bytes), |fault| Err(fault.into()))
        }

        fn flush(&mut self) -> io::Result<()> {
            Ok(())
        }
    }

    #[test]
    fn lines_that_a_full_disk_refused_are_counted() {
        let sink = Sink::default();
        let log = Log::spawn(sink.clone());
        for (fault, line) in [(None, "a\n"), (Some(ErrorKind::StorageFull), "b\n"), (None, "c\n")] {
            sink.set_fault(fault);
            (0..2).for_each(|_| log.push(line.into()));
            log.flush();
        }
        assert_eq!(sink.text(), "a\na\nnote: 2 lines of the log could not be written\nc\nc\n");
    }

    #[test]
    fn a_reader_that_comes_back_gets_the_newest_lines_in_order_and_the_count_of_the_rest() {
        let sink = Sink::default();
        sink.set_fault(Some(ErrorKind::WouldBlock));
        let log = Log::spawn(sink.clone());
        let line = |index: usize| format!("{index:65535}\n");
        log.push(line(0).into());
        // This ends only because it gives the reader up.
        log.flush();
        (1..=100).for_each(|index| log.push(line(index).into()));
        sink.set_fault(None);
        while !sink.text().ends_with(" 100\n") {
            thread::sleep(RETRY_INTERVAL);
        }
        let note = "note: 36 lines of the log could not be written\n";
        assert!(sink.text() == line(0) + note + &(37..=100).map(line).collect::<String>());
    }
}
