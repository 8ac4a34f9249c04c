//! Which pages the folder has, and which was used longest ago.

use std::collections::{BTreeSet, HashMap, HashSet};
use std::sync::{Arc, Mutex, MutexGuard};
use std::time::SystemTime;

use super::Key;

/// A file is taken to occupy whole blocks of this size, and so much of its folder's own.
const BLOCK_BYTES: u64 = 4096;
const NAME_BYTES: u64 = 256;

/// It is never locked while a file is used, so a slow disk holds up no step.
#[derive(Clone, Default)]
pub(super) struct SharedIndex(Arc<Mutex<Index>>);

impl SharedIndex {
    pub(super) fn lock(&self) -> MutexGuard<'_, Index> {
        self.0.lock().expect("the disk tier has not panicked")
    }
}

#[derive(Default)]
pub(super) struct Index {
    /// Each file's last use and its length. Those of other models are here too.
    files: HashMap<Key, (SystemTime, u64)>,
    by_use: BTreeSet<(SystemTime, Key)>,
    /// What the files occupy.
    pub bytes: u64,
    /// Pages that are to be written.
    pub expected: HashSet<Key>,
}

pub(super) fn occupied(length: u64) -> u64 {
    length.next_multiple_of(BLOCK_BYTES) + NAME_BYTES
}

impl Index {
    pub(super) fn length(&self, key: Key) -> Option<u64> {
        self.files.get(&key).map(|&(_, length)| length)
    }

    pub(super) fn keys(&self) -> impl Iterator<Item = Key> {
        self.files.keys().copied()
    }

    pub(super) fn insert(&mut self, key: Key, used: SystemTime, length: u64) {
        self.remove(key);
        self.files.insert(key, (used, length));
        self.by_use.insert((used, key));
        self.bytes += occupied(length);
    }

    pub(super) fn remove(&mut self, key: Key) {
        if let Some((used, length)) = self.files.remove(&key) {
            self.by_use.remove(&(used, key));
            self.bytes -= occupied(length);
        }
    }

    /// Gives whether that changed anything.
    pub(super) fn touch(&mut self, key: Key, used: SystemTime) -> bool {
        let other = self.files.get(&key).copied().filter(|&(before, _)| before != used);
        other.inspect(|&(_, length)| self.insert(key, used, length)).is_some()
    }

    /// Takes out the page that was used longest ago, if that was `before` then.
    pub(super) fn pop_oldest(&mut self, before: SystemTime) -> Option<Key> {
        let &(_, key) = self.by_use.first().filter(|(used, _)| *used < before)?;
        self.remove(key);
        Some(key)
    }
}
