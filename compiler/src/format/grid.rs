//! Codes that stand for a run of eight weights at once, as in ggml's IQ1, IQ2 and IQ3 types.
//!
//! A run's code is one index of eight weights or two of four, and then signs. It expands to eight
//! codes of four bits in a [`Codebook`]: a grid's entry gives the low three bits of each, and the
//! signs give the top one. From there on, a device treats them as it does any table's codes.
//!
//! The low bits of a run's code lie in the planes, run after run. The rest [spill](Grid::spill_bits)
//! into the field of its group's scale, above the scale, which is how a row takes no more than in
//! its file.

use std::sync::LazyLock;

use super::{Codebook, Order};

/// The columns that one code stands for.
pub const RUN: u32 = 8;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Grid {
    Iq1S,
    Iq1M,
    Iq2Xxs,
    Iq2Xs,
    Iq2S,
    Iq3Xxs,
    Iq3S,
}

/// Where the top bits of a run's eight table codes come from.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Signs {
    /// A bit for each column.
    Each,
    /// A bit for each column but the last, which makes their count even.
    Even,
    /// One bit for the run.
    Run,
    /// One bit for the group: the top one of its scale's field.
    Group,
}

/// The length and the text of each grid, in the order in which [`Grid::entries`] has them.
const TEXTS: [(usize, &str); 6] = [
    (2048, include_str!("grids/iq1.txt")),
    (256, include_str!("grids/iq2_xxs.txt")),
    (512, include_str!("grids/iq2_xs.txt")),
    (1024, include_str!("grids/iq2_s.txt")),
    (256, include_str!("grids/iq3_xxs.txt")),
    (512, include_str!("grids/iq3_s.txt")),
];

impl Grid {
    /// The entries of all grids, each as a word of a four-bit plane in that order.
    pub fn entries(order: Order) -> &'static [u32] {
        static ENTRIES: LazyLock<[Vec<u32>; 2]> = LazyLock::new(|| {
            let nibbles = |entry: &str| {
                entry.bytes().rev().fold(0, |word, digit| word << 4 | u32::from(digit - b'0'))
            };
            [Order::Bundled, Order::Interleaved].map(|order| {
                let entries = TEXTS.iter().flat_map(|(_, text)| text.split_ascii_whitespace());
                entries.map(|entry| order.arrange_nibbles(nibbles(entry))).collect()
            })
        });
        &ENTRIES[order as usize]
    }

    /// Where this grid starts among the [`entries`](Self::entries).
    pub fn first_entry(self) -> usize {
        TEXTS[..self.text()].iter().map(|(entries, _)| entries).sum()
    }

    #[inline]
    const fn text(self) -> usize {
        (self as usize).saturating_sub(1)
    }

    pub const fn name(self) -> &'static str {
        ["iq1_s", "iq1_m", "iq2_xxs", "iq2_xs", "iq2_s", "iq3_xxs", "iq3_s"][self as usize]
    }

    pub const fn codebook(self) -> Codebook {
        match self {
            Self::Iq1S | Self::Iq1M => Codebook::Iq1,
            Self::Iq2Xxs | Self::Iq2Xs | Self::Iq2S => Codebook::Iq2,
            Self::Iq3Xxs => Codebook::Iq3Xxs,
            Self::Iq3S => Codebook::Iq3S,
        }
    }

    /// In a run's code.
    #[inline]
    pub const fn indices(self) -> u32 {
        if matches!(self, Self::Iq3Xxs | Self::Iq3S) { 2 } else { 1 }
    }

    #[inline]
    pub const fn index_bits(self) -> u32 {
        TEXTS[self.text()].0.ilog2()
    }

    #[inline]
    pub const fn signs(self) -> Signs {
        match self {
            Self::Iq1S => Signs::Group,
            Self::Iq1M => Signs::Run,
            Self::Iq2Xxs | Self::Iq2Xs | Self::Iq3Xxs => Signs::Even,
            Self::Iq2S | Self::Iq3S => Signs::Each,
        }
    }

    /// The bits that the planes have for each column.
    #[inline]
    pub const fn plane_bits(self) -> u32 {
        match self {
            Self::Iq1S | Self::Iq1M | Self::Iq2Xxs => 1,
            Self::Iq2Xs | Self::Iq2S | Self::Iq3Xxs => 2,
            Self::Iq3S => 3,
        }
    }

    /// The bits of a run's code that the planes have no room for.
    #[inline]
    pub const fn spill_bits(self) -> u32 {
        let signs = match self.signs() {
            Signs::Each => RUN,
            Signs::Even => RUN - 1,
            Signs::Run => 1,
            Signs::Group => 0,
        };
        self.indices() * self.index_bits() + signs - RUN * self.plane_bits()
    }

    /// The columns that share a scale.
    #[inline]
    pub const fn group(self) -> u32 {
        if matches!(self, Self::Iq1M | Self::Iq2Xs | Self::Iq2S) { 16 } else { 32 }
    }

    #[inline]
    pub const fn scale_bits(self) -> u32 {
        if matches!(self, Self::Iq1S | Self::Iq1M) { 3 } else { 4 }
    }

    /// Of a group's field: its scale, each run's spill, and any sign of its own.
    #[inline]
    pub const fn field_bits(self) -> u32 {
        let sign = matches!(self.signs(), Signs::Group) as u32;
        self.scale_bits() + self.group() / RUN * self.spill_bits() + sign
    }

    /// Where the spill of a unit's `run`th run starts in its group's field.
    #[inline]
    pub const fn spill_at(self, run: u32) -> u32 {
        self.scale_bits() + run % (self.group() / RUN) * self.spill_bits()
    }

    /// The table codes of a unit's `run`th run, as a word of a [bundled](Order::Bundled) four-bit
    /// plane: from its bits in the planes and its group's field.
    #[inline(always)]
    pub fn expand(self, entries: &[u32], run: u32, in_planes: u32, field: u32) -> u32 {
        let low_bits = |value: u32, bits: u32| value & ((1 << bits) - 1);
        let spill = low_bits(field >> self.spill_at(run), self.spill_bits());
        let code = in_planes | spill << (RUN * self.plane_bits());
        let entry = |index: u32| {
            let index = low_bits(code >> (index * self.index_bits()), self.index_bits());
            entries[self.first_entry() + index as usize]
        };
        let levels = if self.indices() == 2 { entry(0) | entry(1) << 8 } else { entry(0) };
        let stored = code >> (self.indices() * self.index_bits());
        let signs = match self.signs() {
            Signs::Each => stored,
            Signs::Even => stored | (stored.count_ones() % 2) << 7,
            Signs::Run => stored * 0xff,
            Signs::Group => (field >> (self.field_bits() - 1) & 1) * 0xff,
        };
        // The even columns' go to the low half, and then each to its nibble.
        let pairs = signs & 0x55 | (signs & 0xaa) << 15;
        let pairs = (pairs | pairs << 4) & 0x0505_0505;
        levels | ((pairs | pairs << 2) & 0x1111_1111) << 3
    }
}
