//! The two orders in which devices keep a quantised matrix. Both take the same bytes for a row.

/// The order of a row's narrow codes within their words, and of rows' words within a bundle.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Order {
    /// For products in floats. A bundle is the codes of each of four rows, and then the side data
    /// of each, which keeps codes on 16-byte words without padding each row.
    ///
    /// The even columns of a word fill its low half and the odd ones its high half, so that a shift
    /// and a mask give a pair of 16-bit numbers.
    Bundled,
    /// For integer dot products. A bundle is the first 32-bit word of each of 16 rows, then the
    /// second, and so on: a vector load gives each lane a row of its own.
    ///
    /// Column `c` lies in byte `c % 4` of its word, so that a shift and a mask give four
    /// neighbouring columns as bytes.
    Interleaved,
}

impl Order {
    /// A quantised matrix is padded to a multiple of this many rows, and can be cut at those.
    pub const fn bundle_rows(self) -> u32 {
        match self {
            Self::Bundled => 4,
            Self::Interleaved => 16,
        }
    }

    /// Where one of 32 columns lies in a plane of fewer than 8 bits: its word, and its shift.
    #[inline(always)]
    pub(super) const fn place(self, column: usize, bits: usize) -> (usize, usize) {
        let shift = match self {
            Self::Bundled => column * bits % 32 / (2 * bits) * bits + column % 2 * 16,
            Self::Interleaved => column / 4 * bits % 8 + column % 4 * 8,
        };
        (column * bits / 32, shift)
    }

    /// The low `BITS` of each of eight bytes, placed as the first eight columns of a plane are.
    #[inline(always)]
    pub(super) fn pack_run<const BITS: usize>(self, bytes: u64) -> u32 {
        let fields = bytes & (0x0101_0101_0101_0101 * ((1 << BITS) - 1));
        let squeeze = |alternate: u64| {
            let alternate = alternate & 0x00ff_00ff_00ff_00ff;
            let pairs = (alternate | alternate >> (16 - BITS)) & 0x0000_00ff_0000_00ff;
            (pairs | pairs >> (32 - 2 * BITS)) as u32
        };
        match self {
            Self::Bundled => squeeze(fields) | squeeze(fields >> 8) << 16,
            Self::Interleaved => (fields | fields >> (32 - BITS)) as u32,
        }
    }

    /// A [bundled](Self::Bundled) word of a plane of 1, 2 or 4 bits, from an interleaved one.
    #[inline(always)]
    pub(super) fn bundled_word(word: u32, bits: u32) -> u32 {
        // The even bytes hold the even columns. What is left is to shuffle each two together.
        let word = swap(swap(word, 0xff00, 8), 0x00f0_00f0, 4);
        let word = if bits <= 2 { swap(word, 0x0c0c_0c0c, 2) } else { word };
        if bits == 1 { swap(word, 0x2222_2222, 1) } else { word }
    }

    /// A word of a four-bit plane, from one that has its columns in order.
    #[inline(always)]
    pub(super) fn arrange_nibbles(self, word: u32) -> u32 {
        let middle_nibbles = |word| swap(word, 0x00f0_00f0, 4);
        let middle_bytes = |word| swap(word, 0xff00, 8);
        match self {
            Self::Bundled => middle_bytes(middle_nibbles(word)),
            Self::Interleaved => middle_nibbles(middle_bytes(word)),
        }
    }
}

/// Exchanges the bits under `mask` with those `distance` above them.
#[inline(always)]
fn swap(word: u32, mask: u32, distance: u32) -> u32 {
    let differing = (word ^ word >> distance) & mask;
    word ^ differing ^ differing << distance
}
