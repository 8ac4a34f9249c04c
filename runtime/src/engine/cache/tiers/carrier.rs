//! Copies whole pages between a device and host memory.

use laguna_compiler::PageMap;
use laguna_compiler::plan::Pool;
use laguna_device::porter::Porter;
use laguna_device::{Device, DeviceError};

/// What is copied at a time. It takes milliseconds, which is the most that a step waits behind it
/// where the two share a queue.
const BATCH_BYTES: usize = 32 << 20;

pub(super) struct Carrier {
    porter: Box<dyn Porter>,
    map: PageMap,
    pub page_bytes: [usize; 2],
    batch_bytes: usize,
}

impl Carrier {
    /// For pools of so many `pages`.
    pub(super) fn new(
        device: &mut dyn Device,
        map: &PageMap,
        pages: [u32; 2],
    ) -> Result<Self, DeviceError> {
        let page_bytes @ [full, sliding] = map.page_bytes();
        let all = full * pages[0] as usize + sliding * pages[1] as usize;
        let batch_bytes = BATCH_BYTES.min(all).max(full).max(sliding);
        Ok(Self { porter: device.porter(batch_bytes)?, map: map.clone(), page_bytes, batch_bytes })
    }

    /// Takes the next batch off the front of `pages`.
    pub(super) fn batch<'a, T>(
        &self,
        pages: &mut &'a [T],
        pool: fn(&T) -> Pool,
    ) -> Option<&'a [T]> {
        let mut bytes = 0;
        let fits = |page: &&T| {
            bytes += self.page_bytes[pool(page) as usize];
            bytes <= self.batch_bytes
        };
        let count = pages.iter().take_while(fits).count();
        pages.split_off(..count).filter(|batch| !batch.is_empty())
    }

    /// Of one batch.
    pub(super) fn download(&mut self, pages: &[(Pool, u32)]) -> Result<Vec<Vec<u8>>, DeviceError> {
        let room = |&(pool, _): &(Pool, u32)| vec![0; self.page_bytes[pool as usize]];
        let (mut all, mut pieces): (Vec<_>, _) = (pages.iter().map(room).collect(), Vec::new());
        for (&(pool, page), bytes) in pages.iter().zip(&mut all) {
            let mut rest = &mut bytes[..];
            let cut = |(place, length)| Some((place, rest.split_off_mut(..length)?));
            pieces.extend(self.map.places(pool, page).filter_map(cut));
        }
        // A layer's neighbouring pages then take one copy.
        pieces.sort_unstable_by_key(|&(place, _)| place);
        if !pieces.is_empty() {
            self.porter.download(&mut pieces)?;
        }
        Ok(all)
    }

    /// Of one batch.
    pub(super) fn upload<'a>(
        &mut self,
        pages: impl Iterator<Item = (Pool, u32, &'a [u8])>,
    ) -> Result<(), DeviceError> {
        let mut pieces = Vec::new();
        for (pool, page, mut rest) in pages {
            let cut = |(place, length)| Some((place, rest.split_off(..length)?));
            pieces.extend(self.map.places(pool, page).filter_map(cut));
        }
        pieces.sort_unstable_by_key(|&(place, _)| place);
        self.porter.upload(&pieces)
    }
}
