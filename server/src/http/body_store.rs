//! The memory of all request bodies, from their first byte until they have been read.
//!
//! A body is charged for what has arrived, so a declared length holds nothing. It lies in mappings of
//! its own, because the allocator would not give freed memory back to the system.

use std::collections::HashMap;
use std::io;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Duration;

use axum::http::StatusCode;
use memmap2::MmapMut;
use tokio::sync::oneshot;
use tokio::time::Instant;

use super::error::ApiError;
use super::pace::Pace;
use super::throttle::Throttle;

/// What is left of 512 MiB is for the buffers of the connections that bring them.
const ALL_BYTES: usize = 448 << 20;
/// The rest is kept for small bodies.
const LARGE_BYTES: usize = 384 << 20;
/// Holds an agent's whole context of 262,144 tokens.
pub(super) const SMALL_BODY_BYTES: usize = 2 << 20;
/// Blocks grow with their body, from a page of any system up to this.
const BLOCK_BYTES: (usize, usize) = (16 << 10, 1 << 20);
/// A body that comes more slowly keeps its memory only while no other needs it.
const BRISK: Pace = Pace { bytes_per_second: 1 << 20, slack: Duration::from_secs(2) };

#[derive(Clone, Default)]
pub(super) struct BodyStore(Arc<Mutex<Ledger>>);

#[derive(Default)]
struct Ledger {
    bodies: HashMap<u64, Entry>,
    last_id: u64,
    /// The sum of the bodies' `bytes`.
    bytes: usize,
    warning: Throttle,
}

struct Entry {
    blocks: Vec<MmapMut>,
    /// The size of the blocks, and how much of that is filled.
    bytes: usize,
    length: usize,
    /// When it has fallen behind [`BRISK`]. `None` once it is whole.
    slow_at: Option<Instant>,
    _is_stored: oneshot::Sender<()>,
}

/// One body. Dropping it frees its memory.
pub(super) struct StoredBody {
    store: BodyStore,
    id: u64,
    /// 0 if the length is not known.
    declared: usize,
    is_stored: oneshot::Receiver<()>,
}

impl BodyStore {
    /// Refuses at once a body that there is no room for now.
    pub(super) fn begin(&self, declared: usize) -> Result<StoredBody, ApiError> {
        let mut ledger = self.lock();
        ledger.last_id += 1;
        let id = ledger.last_id;
        ledger.find_room(id, declared, declared)?;
        let (sender, is_stored) = oneshot::channel();
        let slow_at = Some(BRISK.first_deadline());
        let entry = Entry { blocks: Vec::new(), bytes: 0, length: 0, slow_at, _is_stored: sender };
        ledger.bodies.insert(id, entry);
        Ok(StoredBody { store: self.clone(), id, declared, is_stored })
    }

    fn lock(&self) -> MutexGuard<'_, Ledger> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Ledger {
    fn entry(&mut self, id: u64) -> Result<&mut Entry, ApiError> {
        self.bodies.get_mut(&id).ok_or_else(no_room)
    }

    fn remove(&mut self, id: u64) {
        self.bytes -= self.bodies.remove(&id).map_or(0, |entry| entry.bytes);
    }

    /// Which bodies must go, so that body `id`, of `length` in all, can have `more` bytes. Of those
    /// that are still arriving, a slow one gives way to any other, and a larger one to a small one.
    fn find_room(&mut self, id: u64, length: usize, more: usize) -> Result<Vec<u64>, ApiError> {
        let is_small = length <= SMALL_BODY_BYTES;
        let limit = if is_small { ALL_BYTES } else { LARGE_BYTES };
        let mut lacking = (self.bytes + more).saturating_sub(limit);
        if lacking == 0 {
            return Ok(Vec::new());
        }
        if self.warning.is_due() {
            let (count, size) = (self.bodies.len(), self.bytes >> 20);
            tracing::warn!(
                "{count} request bodies take {size} MiB, so large or slow ones get a 503"
            );
        }
        let now = Instant::now();
        let gives_way = |(&other, entry): (&u64, &Entry)| {
            let is_slow = entry.slow_at? < now;
            let gives_way = other != id && (is_slow || is_small && entry.length > length);
            gives_way.then_some((is_slow, entry.bytes, other))
        };
        let mut candidates: Vec<_> = self.bodies.iter().filter_map(gives_way).collect();
        candidates.sort_unstable();
        let mut leaving = Vec::new();
        while lacking > 0 {
            let (_, bytes, other) = candidates.pop().ok_or_else(no_room)?;
            lacking = lacking.saturating_sub(bytes);
            leaving.push(other);
        }
        Ok(leaving)
    }

    fn add_block(&mut self, id: u64, length: usize) -> Result<(), ApiError> {
        let size = self.entry(id)?.bytes.clamp(BLOCK_BYTES.0, BLOCK_BYTES.1);
        for other in self.find_room(id, length, size)? {
            self.remove(other);
        }
        let entry = self.entry(id)?;
        entry.blocks.push(MmapMut::map_anon(size).map_err(no_memory)?);
        entry.bytes += size;
        self.bytes += size;
        Ok(())
    }
}

impl StoredBody {
    pub(super) fn append(&self, mut chunk: &[u8]) -> Result<(), ApiError> {
        let mut ledger = self.store.lock();
        let entry = ledger.entry(self.id)?;
        entry.slow_at = entry.slow_at.map(|at| BRISK.extend(at.max(Instant::now()), chunk.len()));
        let length = self.declared.max(entry.length + chunk.len());
        while !chunk.is_empty() {
            let entry = ledger.entry(self.id)?;
            let free = entry.bytes - entry.length;
            let Some(block) = entry.blocks.last_mut().filter(|_| free > 0) else {
                ledger.add_block(self.id, length)?;
                continue;
            };
            let (start, (piece, rest)) =
                (block.len() - free, chunk.split_at(free.min(chunk.len())));
            block[start..][..piece.len()].copy_from_slice(piece);
            entry.length += piece.len();
            chunk = rest;
        }
        Ok(())
    }

    /// Resolves when the body has had to give way.
    pub(super) async fn eviction(&mut self) -> ApiError {
        (&mut self.is_stored).await.ok();
        no_room()
    }

    /// All of it has come, so it no longer gives way. Gives its length.
    pub(super) fn finish(&self) -> Result<usize, ApiError> {
        let mut ledger = self.store.lock();
        let entry = ledger.entry(self.id)?;
        entry.slow_at = None;
        Ok(entry.length)
    }

    /// Lends it in one piece. Each block is freed as soon as it has been copied.
    pub(super) fn read<T>(
        self,
        read: impl FnOnce(&[u8]) -> Result<T, ApiError>,
    ) -> Result<T, ApiError> {
        let mut ledger = self.store.lock();
        let entry = ledger.entry(self.id)?;
        let (blocks, length) = (std::mem::take(&mut entry.blocks), entry.length);
        drop(ledger);
        let mut whole = MmapMut::map_anon(length).map_err(no_memory)?;
        let mut start = 0;
        for block in blocks {
            let end = length.min(start + block.len());
            whole[start..end].copy_from_slice(&block[..end - start]);
            start = end;
        }
        read(&whole)
    }
}

impl Drop for StoredBody {
    fn drop(&mut self) {
        self.store.lock().remove(self.id);
    }
}

fn no_room() -> ApiError {
    let message = "The server has no room for this body now: all bodies that it is reading may \
                   take 512 MiB together.";
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message)
}

fn no_memory(error: io::Error) -> ApiError {
    let message = format!("The server has no memory for this body: {error}.");
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, message)
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: usize = 1 << 20;

    /// A body that is charged for so many bytes, and takes none.
    fn pretend(store: &BodyStore, bytes: usize, slow_at: Option<Instant>) -> StoredBody {
        let body = store.begin(0).unwrap();
        let mut ledger = store.lock();
        ledger.bytes += bytes;
        let entry = ledger.entry(body.id).unwrap();
        (entry.bytes, entry.length, entry.slow_at) = (bytes, bytes, slow_at);
        body
    }

    fn is_stored(body: &StoredBody) -> bool {
        body.store.lock().bodies.contains_key(&body.id)
    }

    fn brisk() -> Option<Instant> {
        Some(Instant::now() + Duration::from_secs(3600))
    }

    #[test]
    fn a_body_comes_back_as_it_was_sent_and_frees_its_memory() {
        let store = BodyStore::default();
        for (length, chunk) in [(0, 1), (5, 1), (16 << 10, 4096), (3 * MIB + 7, 100_003)] {
            let sent: Vec<u8> = (0..length).map(|index| (index % 251) as u8).collect();
            let body = store.begin(0).unwrap();
            sent.chunks(chunk).for_each(|chunk| body.append(chunk).unwrap());
            assert_eq!(body.finish().unwrap(), length);
            assert!(body.read(|bytes| Ok(bytes == sent && store.lock().bytes >= length)).unwrap());
            assert_eq!(store.lock().bytes, 0);
        }
    }

    #[test]
    fn whole_bodies_that_wait_keep_large_ones_out_and_let_small_ones_in() {
        let store = BodyStore::default();
        let waiting = pretend(&store, LARGE_BYTES, None);
        assert_eq!(store.begin(3 * MIB).err().unwrap().status, 503);
        let chunked = store.begin(0).unwrap();
        chunked.append(&vec![0; SMALL_BODY_BYTES]).unwrap();
        assert_eq!(chunked.append(b"one more").unwrap_err().status, 503);
        drop(waiting);
        assert!(store.begin(64 * MIB).is_ok());
    }

    #[test]
    fn a_slow_body_gives_way_to_bytes_that_come_and_not_to_a_declared_length() {
        let store = BodyStore::default();
        let slow = pretend(&store, 60 * MIB, Some(Instant::now() - BRISK.slack));
        let quick = pretend(&store, LARGE_BYTES - 60 * MIB, brisk());
        assert!(store.begin(61 * MIB).is_err());
        let body = store.begin(60 * MIB).unwrap();
        assert!(is_stored(&slow));
        body.append(b"{").unwrap();
        assert_eq!([&slow, &quick].map(is_stored), [false, true]);
        assert_eq!(slow.append(b"}").unwrap_err().status, 503);
    }

    #[test]
    fn small_bodies_that_never_end_do_not_keep_a_smaller_one_out() {
        let store = BodyStore::default();
        let others: Vec<_> = (0..ALL_BYTES / MIB).map(|_| pretend(&store, MIB, brisk())).collect();
        store.begin(2).unwrap().append(b"{}").unwrap();
        assert_eq!(others.iter().filter(|body| !is_stored(body)).count(), 1);
    }
}
