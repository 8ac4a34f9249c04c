//! Device buffers, and how kernels address them.

use std::ops::Range;

use crate::format::CacheElement;
use crate::tensors::VectorId;

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum BufferId {
    /// See [`crate::step`].
    Step,
    /// For each sequence, the page that holds each run of [`PAGE`](crate::step::PAGE) positions.
    PageTable(Pool),
    Vector(VectorId),
    /// Rows of matrices; see [`crate::format`].
    Weights(u32),
    /// The bundled [entries of all grids](crate::format::Grid::entries).
    Grids,
    /// A shard of one layer's cache; see [`CacheView`].
    Cache(u32),
    /// One layer's routed experts, in host memory; see [`Hosted`](super::Hosted).
    Host(u32),
    /// A [`Bank`](super::Bank) of slots for those.
    Slots(u32),
    /// See [`Ledger`](super::Ledger).
    Ledger,
    /// The [`Places::table`](super::Places::table) of the card with this index.
    Places(u32),
    /// Values of one step. Until the memory pass, each value has its own.
    Scratch(u32),
    /// No plan names it; see [`Self::twin`].
    Twin(u32),
}

impl BufferId {
    /// What stands in for it in the second of two prefill steps that overlap, unless they share it.
    pub fn twin(self) -> Option<Self> {
        match self {
            Self::Step => Some(Self::Twin(0)),
            Self::PageTable(pool) => Some(Self::Twin(1 + pool as u32)),
            Self::Scratch(index) => Some(Self::Twin(3 + index)),
            _ => None,
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Access {
    Read,
    /// Written, and perhaps read too.
    Write,
}

/// Some columns of a row-major matrix of 32-bit elements.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct View {
    pub buffer: BufferId,
    /// The index of the first row's first element.
    pub offset: u32,
    pub width: u32,
    /// Elements from row to row: a multiple of 4, so that rows can be read as `vec4`.
    pub stride: u32,
}

impl View {
    /// All the columns of a buffer.
    pub fn whole(buffer: BufferId, width: u32) -> Self {
        Self { buffer, offset: 0, width, stride: width.next_multiple_of(4) }
    }

    pub fn slice(self, start: u32, width: u32) -> Self {
        Self { offset: self.offset + start, width, ..self }
    }

    /// The indices of a row's elements in the buffer.
    pub fn row(self, row: usize) -> Range<usize> {
        let start = row * self.stride as usize + self.offset as usize;
        start..start + self.width as usize
    }
}

/// The cache has two pools of pages. A page id means the same place in every layer of its pool.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub enum Pool {
    Full,
    Sliding,
}

/// The keys and values of one attention layer.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheLayer {
    pub name: String,
    pub window: Option<u32>,
    pub kv_heads: u32,
    pub head_dim: u32,
}

impl CacheLayer {
    pub fn pool(&self) -> Pool {
        if self.window.is_some() { Pool::Sliding } else { Pool::Full }
    }

    /// Bytes of one page, for all heads.
    pub fn page_bytes(&self, element: CacheElement) -> u64 {
        u64::from(self.kv_heads * element.head_page_bytes(self.head_dim))
    }
}

/// Some KV heads of one layer's cache.
///
/// Page `p` lies in shard `p / pages_per_shard`. A page holds each head in turn: first its keys as
/// `[head_dim / 8][PAGE][8]`, then its values as `[PAGE][head_dim]`. Attention gives neighbouring
/// threads neighbouring positions for keys and neighbouring channels for values, so both coalesce.
/// Any scales follow, as `[keys, values][PAGE]`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct CacheView {
    /// An index into [`Model::caches`](crate::Model::caches).
    pub layer: usize,
    pub pool: Pool,
    pub heads: Range<u32>,
    pub head_dim: u32,
    pub element: CacheElement,
    pub shards: Vec<BufferId>,
    pub pages_per_shard: u32,
}

impl CacheView {
    /// The shard, and the bytes in it, of one head's page. `head` counts from the view's first.
    pub fn locate(&self, page: u32, head: u32) -> (usize, Range<usize>) {
        let bytes = self.element.head_page_bytes(self.head_dim) as usize;
        let index = (page % self.pages_per_shard) as usize * self.heads.len() + head as usize;
        ((page / self.pages_per_shard) as usize, index * bytes..(index + 1) * bytes)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum CacheHalf {
    Keys,
    Values,
}
