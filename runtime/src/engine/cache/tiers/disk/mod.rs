//! The disk tier: a file for each page. This is the engine's side, which touches no file.

mod folder;
mod index;
mod keeper;

use std::path::Path;
use std::time::SystemTime;

use index::SharedIndex;
use keeper::Keeper;
use web_time::Instant;

use super::{Bytes, Key};

pub(super) enum Order {
    Save(Save),
    /// Each page with its place on the card.
    Restore {
        id: u64,
        ordered: Instant,
        pages: Vec<(Key, u32)>,
    },
    /// They are no longer in the index.
    Remove(Vec<Key>),
}

/// What the end of a turn changes on the disk. Each page has the time of its last use.
#[derive(Default)]
pub(in crate::engine::cache) struct Save {
    /// From the start of the sequence, so that a crash leaves a prefix.
    pub fresh: Vec<(Key, SystemTime, Source)>,
    touched: Vec<(Key, SystemTime)>,
}

pub(in crate::engine::cache) enum Source {
    Card(u32),
    Host(Bytes),
}

pub(super) struct Disk {
    index: SharedIndex,
    limit: u64,
    page_bytes: [usize; 2],
}

impl Disk {
    /// Lists what the folder has, if it can be used yet.
    pub(super) fn open(folder: &Path, limit: u64, page_bytes: [usize; 2]) -> (Self, Keeper) {
        let index = SharedIndex::default();
        (Self { index: index.clone(), limit, page_bytes }, Keeper::new(folder, limit, index))
    }

    pub(super) fn has(&self, key: Key) -> bool {
        self.index.lock().length(key) == Some(folder::file_bytes(self.page_bytes[key.0 as usize]))
    }

    pub(super) fn touch(&self, key: Key, used: SystemTime, save: &mut Save) -> bool {
        let is_there = self.has(key) || self.index.lock().expected.contains(&key);
        save.touched.extend(is_there.then_some((key, used)));
        is_there
    }

    /// Keeps pages that are about to be read from making way for those that are being written.
    pub(super) fn reserve(&self, keys: impl Iterator<Item = Key>) {
        let (mut index, now) = (self.index.lock(), SystemTime::now());
        keys.for_each(|key| _ = index.touch(key, now));
    }

    pub(super) fn expect(&self, save: &Save) {
        self.index.lock().expected.extend(save.fresh.iter().map(|&(key, ..)| key));
    }

    pub(super) fn forget(&self, keys: &[Key]) {
        let mut index = self.index.lock();
        for key in keys {
            index.remove(*key);
            index.expected.remove(key);
        }
    }

    pub(super) fn keys(&self) -> Vec<Key> {
        let index = self.index.lock();
        index.keys().chain(index.expected.iter().copied()).collect()
    }

    pub(super) fn usage(&self) -> (u64, u64) {
        (self.index.lock().bytes, self.limit)
    }

    pub(super) fn audit(&self) {
        assert!(self.index.lock().expected.is_empty(), "a page has not reached the disk");
    }
}
