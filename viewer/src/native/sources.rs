//! Reads a file or a server into the feed, on a thread of its own.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;
use std::thread;
use std::time::Duration;

use laguna_runtime::trace::{ReadError, Reader};

use super::remote::Remote;
use crate::feed::{Feed, Status};

const RETRY_INTERVAL: Duration = Duration::from_millis(500);

impl Feed {
    /// Fails if the header cannot be read. A later fault only ends the recording.
    pub(super) fn read_file(&self, path: &Path) -> Result<(), ReadError> {
        let mut events = Reader::new(BufReader::new(File::open(path)?));
        self.push(events.next().ok_or(ReadError::NotATrace)??);
        self.set_status(Status::Reading);
        let feed = self.clone();
        thread::spawn(move || {
            let fault = events.try_for_each(|event| event.map(|event| feed.push(event))).err();
            feed.set_status(Status::Read(fault.map(|fault| fault.to_string())));
        });
        Ok(())
    }

    /// Follows a server's trace, across its absences, for as long as the feed is in use.
    pub(super) fn follow(&self, remote: Remote) {
        let feed = self.weakly();
        thread::spawn(move || {
            while follow_once(&feed, &remote).is_some() {
                thread::sleep(RETRY_INTERVAL);
            }
        });
    }
}

/// Reads one connection to its end. `None` once the feed has been dropped.
fn follow_once(feed: &impl Fn() -> Option<Feed>, remote: &Remote) -> Option<()> {
    let status = match remote.trace() {
        Ok(stream) => {
            let mut reason = "the server closed the connection".to_owned();
            for event in Reader::new(stream) {
                match event {
                    Ok(event) => {
                        feed()?.push(event);
                        feed()?.set_status(Status::Live);
                    }
                    Err(error) => reason = error.to_string(),
                }
            }
            Status::Disconnected(reason)
        }
        Err(refusal) if refusal.is_temporary => Status::Loading,
        Err(refusal) => Status::Disconnected(refusal.reason),
    };
    feed().map(|feed| feed.set_status(status))
}
