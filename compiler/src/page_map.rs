//! Where the bytes of a page of the cache lie.

use std::collections::BTreeMap;

use crate::plan::{BufferId, CacheView, Pool};

/// For each pool, the parts of a page: by layer, and within a layer by head. Joined, they are the same
/// bytes however the buffers are cut.
#[derive(Clone, Debug)]
pub struct PageMap([Vec<Part>; 2]);

#[derive(Clone, Debug)]
struct Part {
    card: usize,
    view: CacheView,
}

/// Where some bytes of a device start.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Place {
    pub card: usize,
    pub buffer: BufferId,
    pub offset: u64,
}

impl PageMap {
    /// `buffers` are each card's.
    pub(crate) fn new(mut views: Vec<CacheView>, buffers: &[BTreeMap<BufferId, u64>]) -> Self {
        views.sort_by_key(|view| (view.layer, view.heads.start));
        let mut parts = [Vec::new(), Vec::new()];
        for view in views {
            let cards =
                (0..buffers.len()).filter(|&card| buffers[card].contains_key(&view.shards[0]));
            parts[view.pool as usize].extend(cards.map(|card| Part { card, view: view.clone() }));
        }
        Self(parts)
    }

    /// Each part of a page, with its bytes.
    pub fn places(&self, pool: Pool, page: u32) -> impl Iterator<Item = (Place, usize)> {
        self.0[pool as usize].iter().map(move |Part { card, view }| {
            let (shard, head) = view.locate(page, 0);
            let place =
                Place { card: *card, buffer: view.shards[shard], offset: head.start as u64 };
            (place, view.heads.len() * head.len())
        })
    }

    /// Of a page of each pool, on all cards together.
    pub fn page_bytes(&self) -> [usize; 2] {
        [Pool::Full, Pool::Sliding].map(|pool| self.places(pool, 0).map(|(_, bytes)| bytes).sum())
    }
}
