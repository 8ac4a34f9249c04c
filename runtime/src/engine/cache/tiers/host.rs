//! The host tier: pages that the card has evicted, in memory that is taken as they come.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::mpsc::Receiver;

use laguna_device::DeviceError;
use web_time::Instant;

use super::{Bytes, Carrier, Delivery, Key, Report, Reports, Tier, Worth};

/// A page makes way only for one of at least its own standing.
#[derive(Clone, Copy, PartialEq)]
enum Standing {
    /// The card has it too. It saves a copy when the card evicts it again.
    Twin,
    /// A window that only an edit or a fork would need.
    Earlier,
    Needed,
}

impl From<Worth> for Standing {
    fn from(worth: Worth) -> Self {
        if worth > Worth::Earlier { Self::Needed } else { Self::Earlier }
    }
}

struct Entry {
    /// `None` while it is on its way.
    bytes: Option<Bytes>,
    worth: Worth,
    standing: Standing,
    /// The tier's clock when it was last wanted.
    wanted: u64,
}

impl Entry {
    fn is_in_use(&self) -> bool {
        self.bytes.as_ref().is_none_or(|bytes| Arc::strong_count(bytes) > 1)
    }
}

pub(super) struct Host {
    entries: HashMap<Key, Entry>,
    /// For each [`Standing`], oldest first.
    queues: [BTreeMap<u64, Key>; 3],
    clock: u64,
    /// With those that are on their way.
    bytes: u64,
    limit: u64,
    pub page_bytes: [usize; 2],
}

impl Host {
    pub(super) fn new(limit: u64, page_bytes: [usize; 2]) -> Self {
        let (entries, queues) = Default::default();
        Self { entries, queues, clock: 0, bytes: 0, limit, page_bytes }
    }

    pub(super) fn get(&self, key: Key) -> Option<Bytes> {
        self.entries.get(&key)?.bytes.clone()
    }

    pub(super) fn worth(&self, key: Key) -> Option<Worth> {
        self.entries.get(&key).map(|entry| entry.worth)
    }

    pub(super) fn usage(&self) -> (u64, u64) {
        (self.bytes, self.limit)
    }

    pub(super) fn revalue(&mut self, key: Key, renewed: impl FnOnce(Worth) -> Option<Worth>) {
        let Some(entry) = self.entries.get_mut(&key) else { return };
        let Some(worth) = renewed(entry.worth) else { return };
        entry.worth = worth;
        if entry.standing != Standing::Twin {
            self.renew(key, worth.into());
        }
    }

    pub(super) fn note_on_card(&mut self, key: Key) {
        self.renew(key, Standing::Twin);
    }

    pub(super) fn pin(&mut self, key: Key) -> Option<Bytes> {
        self.renew(key, Standing::Needed);
        self.get(key)
    }

    /// Takes pages in the order of their eviction, each with its place on the card. Gives those that
    /// it lacks and has made room for.
    pub(super) fn expect(&mut self, pages: Vec<(Key, u32, Worth)>) -> Vec<(Key, u32)> {
        let mut lacking = Vec::new();
        for (key, page, worth) in pages {
            self.renew(key, worth.into());
            match self.entries.get_mut(&key) {
                Some(entry) => entry.worth = worth,
                None => lacking.push((key, page, worth, self.clock)),
            }
        }
        // Where there is not room for all, the start of a prefix is of more use than its end.
        let admit = |(key, page, worth, wanted): (Key, u32, Worth, u64)| {
            let entry = Entry { bytes: None, worth, standing: worth.into(), wanted };
            self.admit(key, entry).then_some((key, page))
        };
        lacking.into_iter().rev().filter_map(admit).collect()
    }

    /// Unless it has been removed since it was expected.
    pub(super) fn fill(&mut self, key: Key, bytes: Vec<u8>) {
        self.entries.entry(key).and_modify(|entry| entry.bytes = Some(Arc::new(bytes)));
    }

    pub(super) fn remove(&mut self, key: Key) {
        if let Some(entry) = self.entries.remove(&key) {
            self.queues[entry.standing as usize].remove(&entry.wanted);
            self.bytes -= self.size(key);
        }
    }

    fn admit(&mut self, key: Key, entry: Entry) -> bool {
        let rank = (entry.standing as usize, entry.wanted);
        while self.bytes + self.size(key) > self.limit {
            let queues = self.queues.iter().enumerate();
            let mut oldest =
                queues.filter_map(|(standing, queue)| Some((standing, queue.iter().next()?)));
            let Some((_, (_, &other))) = oldest.find(|&(standing, (&wanted, other))| {
                (standing, wanted) < rank && !self.entries[other].is_in_use()
            }) else {
                return false;
            };
            self.remove(other);
        }
        self.bytes += self.size(key);
        self.queues[rank.0].insert(entry.wanted, key);
        self.entries.insert(key, entry);
        true
    }

    /// Makes a page, if it is there, the last of `standing` to go.
    fn renew(&mut self, key: Key, standing: Standing) {
        self.clock += 1;
        if let Some(entry) = self.entries.get_mut(&key) {
            self.queues[entry.standing as usize].remove(&entry.wanted);
            (entry.standing, entry.wanted) = (standing, self.clock);
            self.queues[standing as usize].insert(self.clock, key);
        }
    }

    fn size(&self, (pool, _): Key) -> u64 {
        self.page_bytes[pool as usize] as u64
    }

    pub(super) fn audit(&self) {
        assert!(!self.entries.values().any(Entry::is_in_use), "a page of the host is in use");
        assert_eq!(self.queues.iter().map(BTreeMap::len).sum::<usize>(), self.entries.len());
        assert_eq!(self.entries.keys().map(|&key| self.size(key)).sum::<u64>(), self.bytes);
    }
}

/// Pages are given with their places on the card.
pub(super) enum Order {
    Evict(Vec<(Key, u32)>),
    Restore { id: u64, ordered: Instant, pages: Vec<(Key, u32, Bytes)> },
}

/// The tier's thread.
pub(super) fn work(
    carrier: &mut Carrier,
    orders: Receiver<Order>,
    reports: &Reports,
) -> Result<(), DeviceError> {
    for order in orders {
        let report = match order {
            Order::Evict(pages) => {
                let (mut rest, mut copied) = (&pages[..], Vec::with_capacity(pages.len()));
                while let Some(batch) = carrier.batch(&mut rest, |&((pool, _), _)| pool) {
                    let places: Vec<_> =
                        batch.iter().map(|&((pool, _), page)| (pool, page)).collect();
                    let both = batch.iter().zip(carrier.download(&places)?);
                    copied.extend(both.map(|(&(key, page), bytes)| (key, page, bytes)));
                }
                Report::Evicted(copied)
            }
            Order::Restore { id, ordered, pages } => {
                let mut rest = &pages[..];
                while let Some(batch) = carrier.batch(&mut rest, |&((pool, _), ..)| pool) {
                    carrier.upload(
                        batch.iter().map(|((pool, _), page, bytes)| (*pool, *page, &bytes[..])),
                    )?;
                }
                let pages = pages.into_iter().map(|(key, page, _)| (key, page, true)).collect();
                Report::Restored(Delivery { id, tier: Tier::Host, time: ordered.elapsed(), pages })
            }
        };
        reports.send(Ok(report)).ok();
    }
    Ok(())
}
