//! The CPU device's memory.

use std::collections::BTreeMap;

use bytemuck::{Pod, cast_slice, cast_slice_mut};
use laguna_compiler::human_bytes;
use laguna_compiler::plan::{BufferId, View};
use rustc_hash::FxHashMap;

use super::simd::Words;
use crate::DeviceError;

/// Zeroed bytes that start on a cache line.
enum Buffer {
    /// Some lines, and how many of their bytes count.
    Heap(Vec<Words>, usize),
    #[cfg(feature = "native")]
    Mapped(memmap2::MmapMut),
}

impl Buffer {
    fn new(bytes: usize) -> Option<Self> {
        // The system gives a mapping its pages as they are first written.
        #[cfg(feature = "native")]
        if bytes >= 256 << 10 {
            let mapping = memmap2::MmapMut::map_anon(bytes).ok()?;
            // A step streams through gigabytes, which in small pages misses the TLB every 4 KiB.
            #[cfg(target_os = "linux")]
            if let Err(error) = mapping.advise(memmap2::Advice::HugePage) {
                tracing::debug!("no huge pages: {error}");
            }
            return Some(Self::Mapped(mapping));
        }
        Some(Self::Heap(bytemuck::try_zeroed_vec(bytes.div_ceil(size_of::<Words>())).ok()?, bytes))
    }

    fn bytes(&self) -> &[u8] {
        match self {
            Self::Heap(lines, bytes) => &cast_slice(lines)[..*bytes],
            #[cfg(feature = "native")]
            Self::Mapped(mapping) => mapping,
        }
    }

    fn bytes_mut(&mut self) -> &mut [u8] {
        match self {
            Self::Heap(lines, bytes) => &mut cast_slice_mut(lines)[..*bytes],
            #[cfg(feature = "native")]
            Self::Mapped(mapping) => mapping,
        }
    }
}

#[derive(Default)]
pub(super) struct Buffers(FxHashMap<BufferId, Buffer>);

impl Buffers {
    pub(super) fn new(sizes: &BTreeMap<BufferId, u64>) -> Result<Self, DeviceError> {
        let allocate = |(&id, &bytes)| Some((id, Buffer::new(usize::try_from(bytes).ok()?)?));
        sizes.iter().map(allocate).collect::<Option<_>>().map(Self).ok_or_else(|| {
            let needed = human_bytes(sizes.values().sum());
            DeviceError::new(format!("out of memory: the model needs {needed}"))
        })
    }

    pub(super) fn inherit(&mut self, other: Self, wanted: impl Fn(BufferId) -> bool) {
        self.0.extend(other.0.into_iter().filter(|&(id, _)| wanted(id)));
    }

    /// Calls `act` with these buffers apart from the rest, so that it can write them.
    pub(super) fn writing(&mut self, ids: &[BufferId], act: impl FnOnce(&Self, &mut Self)) {
        let mut written = Self(ids.iter().filter_map(|id| self.0.remove_entry(id)).collect());
        act(self, &mut written);
        self.0.extend(written.0);
    }

    pub(super) fn get<T: Pod>(&self, id: BufferId) -> &[T] {
        cast_slice(self.0[&id].bytes())
    }

    pub(super) fn get_mut<T: Pod>(&mut self, id: BufferId) -> &mut [T] {
        cast_slice_mut(self.0.get_mut(&id).expect("the plan's buffers are allocated").bytes_mut())
    }

    pub(super) fn row<T: Pod>(&self, view: View, row: usize) -> &[T] {
        &self.get(view.buffer)[view.row(row)]
    }

    pub(super) fn row_mut<T: Pod>(&mut self, view: View, row: usize) -> &mut [T] {
        &mut self.get_mut(view.buffer)[view.row(row)]
    }
}
