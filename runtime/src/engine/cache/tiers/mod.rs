//! The tiers below the card: what they have, and the threads that copy to and from them.

mod carrier;
mod courier;
mod disk;
mod host;
mod identity;
mod sizes;

use std::sync::Arc;
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, SystemTime};

use carrier::Carrier;
use courier::Courier;
use disk::Disk;
pub(super) use disk::{Save, Source};
use host::Host;
pub(in crate::engine) use identity::Identity;
use laguna_compiler::plan::Pool;
use laguna_compiler::{PageMap, human_bytes};
use laguna_device::{Device, DeviceError};
pub use sizes::TierSizes;
use web_time::Instant;

use super::landmarks::Worth;
use super::prefix::Key;

/// A page in host memory. It is not dropped from its tier while a copy has it too.
type Bytes = Arc<Vec<u8>>;

#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
#[allow(missing_docs, reason = "internal to laguna-rt")]
pub enum Tier {
    Host,
    Disk,
}

/// What a thread answers to each order.
pub(super) enum Report {
    /// Each page, with where it was on the card.
    Evicted(Vec<(Key, u32, Vec<u8>)>),
    /// The card's pages that were lent for it.
    Saved(Vec<(Pool, u32)>),
    Restored(Delivery),
}

pub(super) struct Delivery {
    pub id: u64,
    pub tier: Tier,
    /// Since it was ordered.
    pub time: Duration,
    /// Each with its place on the card, and whether it is there.
    pub pages: Vec<(Key, u32, bool)>,
}

type Reports = Sender<Result<Report, DeviceError>>;

enum Order {
    Host(host::Order),
    Disk(disk::Order),
}

/// By default there are none.
#[derive(Default)]
pub(in crate::engine) struct Tiers {
    host: Option<(Host, Courier<host::Order>)>,
    disk: Option<(Disk, Courier<disk::Order>)>,
    unsent: Vec<Order>,
    /// Orders that have not been answered, the unsent ones too.
    unanswered: usize,
    reports: Option<Receiver<Result<Report, DeviceError>>>,
}

impl Tiers {
    /// A tier that cannot be had is left out, with a warning. The device must be idle.
    pub(in crate::engine) fn new(
        device: &mut dyn Device,
        map: &PageMap,
        pages: [u32; 2],
        sizes: &TierSizes,
    ) -> Self {
        let (sender, reports) = mpsc::channel();
        let mut carrier = || Carrier::new(device, map, pages).map_err(|error| error.to_string());
        let host = (sizes.host_bytes > 0).then(|| {
            let courier = Courier::spawn("host tier", carrier()?, sender.clone(), host::work)?;
            Ok((Host::new(sizes.host_bytes, map.page_bytes()), courier))
        });
        let disk = sizes.folder.as_ref().filter(|_| sizes.disk_bytes > 0).map(|folder| {
            let (disk, keeper) = Disk::open(folder, sizes.disk_bytes, map.page_bytes());
            let work =
                move |carrier: &mut _, orders, reports: &_| keeper.work(carrier, &orders, reports);
            Ok((disk, Courier::spawn("disk tier", carrier()?, sender.clone(), work)?))
        });
        let warn = |error: &String| tracing::warn!("a tier of the cache is turned off: {error}");
        let tiers = Self {
            host: host.and_then(|host| host.inspect_err(warn).ok()),
            disk: disk.and_then(|disk| disk.inspect_err(warn).ok()),
            reports: Some(reports),
            ..Self::default()
        };
        for ((used, limit), place) in tiers.usage().into_iter().zip(["in host memory", "on disk"]) {
            if limit > 0 {
                let tokens = TierSizes::tokens_in(limit, map.page_bytes());
                let [used, limit] = [used, limit].map(human_bytes);
                tracing::info!(
                    "cache {place}: room for {tokens} tokens in {limit}; {used} is in use"
                );
            }
        }
        tiers
    }

    fn host(&self) -> Option<&Host> {
        self.host.as_ref().map(|(host, _)| host)
    }

    fn host_mut(&mut self) -> Option<&mut Host> {
        self.host.as_mut().map(|(host, _)| host)
    }

    fn disk(&self) -> Option<&Disk> {
        self.disk.as_ref().map(|(disk, _)| disk)
    }

    pub(super) fn has_disk(&self) -> bool {
        self.disk.is_some()
    }

    /// `None` without a host tier.
    pub(super) fn host_page_bytes(&self, pool: Pool) -> Option<usize> {
        self.host().map(|host| host.page_bytes[pool as usize])
    }

    pub(super) fn has(&self, key: Key) -> bool {
        self.in_host(key).is_some() || self.disk().is_some_and(|disk| disk.has(key))
    }

    pub(super) fn in_host(&self, key: Key) -> Option<Bytes> {
        self.host()?.get(key)
    }

    /// Of a sliding page that they have. The disk mostly has the ends of conversations.
    pub(super) fn worth(&self, key: Key) -> Worth {
        self.host().and_then(|host| host.worth(key)).unwrap_or(Worth::Latest)
    }

    pub(super) fn revalue(&mut self, key: Key, renewed: impl FnOnce(Worth) -> Option<Worth>) {
        if let Some(host) = self.host_mut() {
            host.revalue(key, renewed);
        }
    }

    pub(super) fn note_on_card(&mut self, key: Key) {
        self.host_mut().into_iter().for_each(|host| host.note_on_card(key));
    }

    /// Those of the pages that are in host memory stay there while the result is kept.
    pub(super) fn pin(&mut self, keys: impl Iterator<Item = Key>) -> Vec<Bytes> {
        self.host_mut()
            .map(|host| keys.filter_map(|key| host.pin(key)).collect())
            .unwrap_or_default()
    }

    /// Takes pages in the order of their eviction, each with its place on the card. Gives the places
    /// that are to be copied.
    pub(super) fn evict(&mut self, pages: Vec<(Key, u32, Worth)>) -> Vec<u32> {
        let wanted = self.host_mut().map(|host| host.expect(pages)).unwrap_or_default();
        let places = wanted.iter().map(|&(_, page)| page).collect();
        if !wanted.is_empty() {
            self.order(Order::Host(host::Order::Evict(wanted)));
        }
        places
    }

    pub(super) fn keep_in_host(&mut self, key: Key, bytes: Vec<u8>) {
        if let Some(host) = self.host_mut() {
            host.fill(key, bytes);
        }
    }

    /// Orders pages back to these places on the card. Gives how many deliveries that takes.
    pub(super) fn fetch(&mut self, id: u64, pages: impl Iterator<Item = (Key, u32)>) -> usize {
        let (mut near, mut far, ordered) = (Vec::new(), Vec::new(), Instant::now());
        for (key, page) in pages {
            match self.in_host(key) {
                Some(bytes) => near.push((key, page, bytes)),
                None => far.push((key, page)),
            }
        }
        let before = self.unanswered;
        if !near.is_empty() {
            self.order(Order::Host(host::Order::Restore { id, ordered, pages: near }));
        }
        if !far.is_empty() {
            self.disk().inspect(|disk| disk.reserve(far.iter().map(|&(key, _)| key)));
            self.order(Order::Disk(disk::Order::Restore { id, ordered, pages: far }));
        }
        self.unanswered - before
    }

    /// If the disk has the page or is about to, notes when it was last `used`, and gives true.
    pub(super) fn touch(&self, key: Key, used: SystemTime, save: &mut Save) -> bool {
        self.disk().is_some_and(|disk| disk.touch(key, used, save))
    }

    pub(super) fn save(&mut self, save: Save) {
        self.disk().inspect(|disk| disk.expect(&save));
        self.order(Order::Disk(disk::Order::Save(save)));
    }

    pub(super) fn forget(&mut self, keys: Vec<Key>) {
        self.host_mut().into_iter().for_each(|host| keys.iter().for_each(|&key| host.remove(key)));
        if let Some(disk) = self.disk() {
            disk.forget(&keys);
            self.order(Order::Disk(disk::Order::Remove(keys)));
        }
    }

    pub(super) fn forget_all(&mut self) {
        self.empty_host();
        self.forget(self.disk().map(Disk::keys).unwrap_or_default());
    }

    pub(super) fn empty_host(&mut self) {
        if let Some(host) = self.host_mut() {
            *host = Host::new(host.usage().1, host.page_bytes);
        }
    }

    fn order(&mut self, order: Order) {
        self.unsent.push(order);
        self.unanswered += 1;
    }

    pub(super) fn has_orders(&self) -> bool {
        !self.unsent.is_empty()
    }

    pub(super) fn is_busy(&self) -> bool {
        self.unanswered > 0
    }

    pub(super) fn send_orders(&mut self) {
        for order in self.unsent.drain(..) {
            match (order, &self.host, &self.disk) {
                (Order::Host(order), Some((_, courier)), _) => courier.send(order),
                (Order::Disk(order), _, Some((_, courier))) => courier.send(order),
                _ => unreachable!("only a tier that is there is given orders"),
            }
        }
    }

    /// The next report, if one is due and comes in time.
    pub(super) fn report(&mut self, patience: Duration) -> Result<Option<Report>, DeviceError> {
        let Some(reports) = self.reports.as_ref().filter(|_| self.unanswered > 0) else {
            return Ok(None);
        };
        let has_ended = self.host.iter().any(|(_, courier)| courier.has_ended())
            || self.disk.iter().any(|(_, courier)| courier.has_ended());
        let report = reports.recv_timeout(patience).ok().transpose()?;
        assert!(report.is_some() || !has_ended, "a tier's thread has panicked");
        self.unanswered -= usize::from(report.is_some());
        Ok(report)
    }

    /// Leaves the threads to themselves, and with them all that they would wait to free.
    pub(super) fn abandon(&mut self) {
        let Self { host, disk, .. } = std::mem::take(self);
        std::mem::forget((host.map(|(_, courier)| courier), disk.map(|(_, courier)| courier)));
    }

    /// For each [`Tier`], its bytes and their limit.
    pub(super) fn usage(&self) -> [(u64, u64); 2] {
        [self.host().map(Host::usage), self.disk().map(Disk::usage)].map(Option::unwrap_or_default)
    }

    pub(super) fn audit(&self) {
        self.host().inspect(|host| host.audit());
        self.disk().inspect(|disk| disk.audit());
    }
}
