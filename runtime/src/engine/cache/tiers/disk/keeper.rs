//! The disk tier's thread. A request waits for what it reads, so that comes before any writing.
//!
//! No fault of the disk is an error: it costs the pages that it concerns.

use std::collections::VecDeque;
use std::path::{Path, PathBuf};
use std::sync::mpsc::Receiver;
use std::time::SystemTime;
use std::{fmt, io};

use laguna_device::DeviceError;

use super::super::{Carrier, Delivery, Report, Reports, Tier};
use super::folder::{Folder, file_bytes};
use super::index::{SharedIndex, occupied};
use super::{Key, Order, Save, Source};

/// Files that are read at once. One at a time would leave most of an SSD's speed unused.
const READERS: usize = 4;

pub(in crate::engine::cache::tiers) struct Keeper {
    parent: PathBuf,
    /// Until it can be used, that is tried again as each turn ends.
    folder: Option<Folder>,
    limit: u64,
    index: SharedIndex,
    /// Orders that wait behind the present one.
    backlog: VecDeque<Order>,
    last_warning: String,
}

impl Keeper {
    pub(super) fn new(parent: &Path, limit: u64, index: SharedIndex) -> Self {
        let (parent, backlog, last_warning) = (parent.to_owned(), VecDeque::new(), String::new());
        let mut keeper = Self { parent, folder: None, limit, index, backlog, last_warning };
        keeper.open();
        keeper
    }

    pub(in crate::engine::cache::tiers) fn work(
        mut self,
        carrier: &mut Carrier,
        orders: &Receiver<Order>,
        reports: &Reports,
    ) -> Result<(), DeviceError> {
        while let Some(order) = self.backlog.pop_front().or_else(|| orders.recv().ok()) {
            self.obey(order, carrier, orders, reports)?;
        }
        Ok(())
    }

    fn obey(
        &mut self,
        order: Order,
        carrier: &mut Carrier,
        orders: &Receiver<Order>,
        reports: &Reports,
    ) -> Result<(), DeviceError> {
        let report = match order {
            Order::Restore { id, ordered, pages } => {
                let pages = self.restore(carrier, &pages)?;
                Report::Restored(Delivery { id, tier: Tier::Disk, time: ordered.elapsed(), pages })
            }
            Order::Remove(keys) => {
                self.folder
                    .iter()
                    .for_each(|folder| keys.iter().for_each(|&key| folder.remove(key)));
                Report::Saved(Vec::new())
            }
            Order::Save(Save { fresh, mut touched }) => {
                self.open();
                // In the index first, so that its new pages push out none of its old ones.
                touched.retain(|&(key, used)| self.index.lock().touch(key, used));
                let mut rest = &fresh[..];
                while let Some(batch) = carrier.batch(&mut rest, |&((pool, _), ..)| pool) {
                    for order in orders.try_iter() {
                        match order {
                            Order::Restore { .. } => self.obey(order, carrier, orders, reports)?,
                            _ => self.backlog.push_back(order),
                        }
                    }
                    if !self.save(carrier, batch)? {
                        break;
                    }
                }
                touched.into_iter().for_each(|(key, used)| self.touch(key, used));
                let lent = fresh.into_iter().filter_map(|(key, _, source)| {
                    self.index.lock().expected.remove(&key);
                    if let Source::Card(page) = source { Some((key.0, page)) } else { None }
                });
                Report::Saved(lent.collect())
            }
        };
        reports.send(Ok(report)).ok();
        Ok(())
    }

    fn open(&mut self) {
        if self.folder.as_ref().is_some_and(Folder::is_there) {
            return;
        }
        self.folder = None;
        let (folder, files) = match Folder::open(&self.parent).and_then(|it| Ok((it.list()?, it))) {
            Ok((files, folder)) => (folder, files),
            Err(error) => return self.warn(format_args!("is not used for now: {error}")),
        };
        // A time in the future would keep its file for ever.
        let now = SystemTime::now();
        for (key, used, length) in files {
            self.index.lock().insert(key, used.min(now), length);
        }
        self.shrink(&folder, self.limit, SystemTime::now());
        self.folder = Some(folder);
    }

    /// Reads on past a damaged page, so that all such are written anew.
    fn restore(
        &mut self,
        carrier: &mut Carrier,
        mut pages: &[(Key, u32)],
    ) -> Result<Vec<(Key, u32, bool)>, DeviceError> {
        let (mut outcomes, mut damage) = (Vec::with_capacity(pages.len()), Vec::new());
        while let Some(batch) = carrier.batch(&mut pages, |&((pool, _), _)| pool) {
            let read = self.read(batch, carrier.page_bytes);
            let sound = batch.iter().zip(&read).filter_map(|(&((pool, _), page), bytes)| {
                Some((pool, page, bytes.as_deref().ok()?))
            });
            carrier.upload(sound)?;
            for (&(key, page), bytes) in batch.iter().zip(read) {
                outcomes.push((key, page, bytes.is_ok()));
                // One that is not listed was evicted just as it was found.
                if let Err(error) = bytes
                    && self.index.lock().length(key).is_some()
                {
                    self.index.lock().remove(key);
                    self.folder.iter().for_each(|folder| folder.remove(key));
                    damage.push(error);
                }
            }
        }
        if let Some(first) = damage.first() {
            let count = damage.len();
            self.warn(format_args!("could not give {count} of its pages, which are computed again; of the first: {first}"));
        }
        Ok(outcomes)
    }

    fn read(&self, batch: &[(Key, u32)], page_bytes: [usize; 2]) -> Vec<io::Result<Vec<u8>>> {
        let read = |&(key, _): &(Key, u32)| {
            let folder = self.folder.as_ref().ok_or(io::ErrorKind::NotFound)?;
            folder.read(key, page_bytes[key.0 as usize])
        };
        // Not on rayon's threads, which on the CPU are running steps.
        std::thread::scope(|scope| {
            let shares = batch.chunks(batch.len().div_ceil(READERS));
            let readers: Vec<_> = shares
                .map(|share| scope.spawn(|| share.iter().map(read).collect::<Vec<_>>()))
                .collect();
            readers
                .into_iter()
                .flat_map(|reader| reader.join().expect("reading does not panic"))
                .collect()
        })
    }

    /// Gives whether the disk took all of the batch. The pages after one that it lacks are of no use.
    fn save(
        &mut self,
        carrier: &mut Carrier,
        batch: &[(Key, SystemTime, Source)],
    ) -> Result<bool, DeviceError> {
        let Some(folder) = &self.folder else { return Ok(false) };
        let on_card = batch.iter().filter_map(|&((pool, _), _, ref source)| match *source {
            Source::Card(page) => Some((pool, page)),
            Source::Host(_) => None,
        });
        let downloaded = carrier.download(&on_card.collect::<Vec<_>>())?;
        let occupied_now = self.index.lock().bytes;
        let (mut downloaded, room) = (downloaded.iter(), folder.room(occupied_now));
        for &(key, used, ref source) in batch {
            let page = match source {
                Source::Card(_) => downloaded.next().expect("there is one for each"),
                Source::Host(bytes) => bytes,
            };
            let length = file_bytes(page.len());
            let most = self.limit.min(room).checked_sub(occupied(length));
            if !most.is_some_and(|most| self.shrink(folder, most, used)) {
                if room < self.limit {
                    self.warn("takes no more for now, so as to leave its disk some room");
                }
                return Ok(false);
            }
            if let Err(error) = folder.write(key, page, used) {
                self.warn(format_args!("could not be written: {error}"));
                return Ok(false);
            }
            // If it has been forgotten meanwhile, an order to remove it follows.
            let mut index = self.index.lock();
            if index.expected.contains(&key) {
                index.insert(key, used, length);
            }
        }
        Ok(true)
    }

    /// Removes pages that were last used `before` then, until they occupy at `most` so much.
    fn shrink(&self, folder: &Folder, most: u64, before: SystemTime) -> bool {
        while self.index.lock().bytes > most {
            let Some(key) = self.index.lock().pop_oldest(before) else { return false };
            folder.remove(key);
        }
        true
    }

    fn touch(&self, key: Key, used: SystemTime) {
        let touched = self.folder.as_ref().map(|folder| folder.touch(key, used));
        if matches!(touched, Some(Err(error)) if error.kind() == io::ErrorKind::NotFound) {
            self.index.lock().remove(key);
        }
    }

    /// Unless it was the last thing said.
    fn warn(&mut self, problem: impl fmt::Display) {
        let warning = format!("the cache in {} {problem}", self.parent.display());
        if warning != self.last_warning {
            tracing::warn!("{warning}");
            self.last_warning = warning;
        }
    }
}
