//! Attention, alone or with the launches before and after it.

use std::ops::Range;

use super::{Kernel, Map, MapSource, Rows, Spans, Stretch};
use crate::format::CacheElement;
use crate::plan::{CacheView, Epilogue, Family, View};

/// An online softmax over paged keys, for each tile of the step and each KV head of `cache`.
#[derive(Clone, Debug, PartialEq)]
pub struct Attention {
    pub family: Family,
    /// Queries and the softmax's weights may be rounded to f16.
    pub rounded: bool,
    pub rows: Rows,
    /// All heads, whichever of them this launch covers.
    pub queries: View,
    pub cache: CacheView,
    /// Query heads for each KV head.
    pub group: u32,
    pub window: Option<u32>,
    /// The most tiles in a step, and the most rows in one.
    pub tiles: u32,
    pub tile_rows: u32,
    /// A tile is taken in parts of so many rows, each of which reads the keys and values.
    pub workgroup_rows: u32,
    /// Block `j` of this many positions belongs to split `j % splits`.
    pub key_block: u32,
    pub splits: u32,
    /// A block's keys, and then its values, pass through workgroup memory.
    pub staged: bool,
    /// The positions that this launch covers. One that starts after 0 goes on from `partials`.
    pub keys: Range<u32>,
    /// `[row][head][split][head_dim + 4]`: the weighted values, the largest score, and the sum of
    /// the weights. Where the sum is 0 the split saw no key, and the values are undefined.
    pub partials: View,
    /// The launch may first make its queries and write the cache: one job has `queries` for its sink,
    /// and the others `cache`. A sequence may have several tiles in a step, as a prompt that is scored
    /// does, and then a tile sees keys that this launch writes for the tiles before it.
    pub spans: Option<Box<Spans>>,
    /// And it may end with a [`MapSource::Merge`] that has this epilogue. A launch that does either
    /// covers all heads and all keys.
    pub merge: Option<Box<Epilogue>>,
    pub prefetch: Vec<Stretch>,
}

impl Attention {
    /// A workgroup's weights take room for a multiple of so many queries.
    pub const QUERY_UNIT: u32 = 16;

    /// The workgroup memory that a block of so many keys takes if it is staged, and that which each
    /// query takes.
    pub fn block_bytes(keys: u32, head_dim: u32, element: CacheElement) -> [u32; 2] {
        let channel_bytes = if element == CacheElement::F16 { 2 } else { 4 };
        [keys * head_dim * channel_bytes + 16, 4 * (keys + 1)]
    }

    /// The workgroup memory of a launch for one row that also makes its queries.
    pub(crate) fn joined_bytes(&self) -> u32 {
        let CacheView { head_dim, element, .. } = self.cache;
        let [block, each] = Self::block_bytes(self.key_block, head_dim, element);
        let weights = self.group.next_multiple_of(Self::QUERY_UNIT) * each;
        // A norm's sums take 16 bytes for each of the two threads that a key has.
        block + weights + 4 * self.group * head_dim + 32 * self.key_block
    }

    pub fn parts_of_a_tile(&self) -> u32 {
        self.tile_rows.div_ceil(self.workgroup_rows)
    }

    /// What merges its splits.
    pub fn merge_source(&self) -> MapSource {
        let Self { partials, splits, cache: CacheView { head_dim, .. }, .. } = *self;
        MapSource::Merge { partials, splits, head_dim }
    }

    pub(super) fn stages(&self) -> Option<Vec<Kernel>> {
        if self.spans.is_none() && self.merge.is_none() {
            return None;
        }
        let spans = self.spans.as_deref().cloned().map(Kernel::Spans);
        let plain = Kernel::Attention(Self { spans: None, merge: None, ..self.clone() });
        let merge = self.merge.as_deref().cloned().map(|epilogue| {
            Kernel::Map(Map { rows: self.rows, source: Some(self.merge_source()), epilogue })
        });
        Some(spans.into_iter().chain([plain]).chain(merge).collect())
    }
}
