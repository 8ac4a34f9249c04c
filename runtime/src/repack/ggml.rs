//! ggml's tensor types, and where their blocks keep codes and scales.

use std::array::from_fn;

use laguna_compiler::format::{Float, Format, RowWriter, read_bits};

/// The types that can be loaded, with their ids in a GGUF file.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Ggml {
    F32 = 0,
    F16 = 1,
    Bf16 = 30,
    Q8_0 = 8,
    Q4_0 = 2,
    Q2K = 10,
    Q3K = 11,
    Q4K = 12,
    Q5K = 13,
    Q6K = 14,
    Iq4Nl = 20,
    Iq4Xs = 23,
}

impl Ggml {
    pub(crate) const ALL: [Self; 12] = [
        Self::F32,
        Self::F16,
        Self::Bf16,
        Self::Q8_0,
        Self::Q4_0,
        Self::Q2K,
        Self::Q3K,
        Self::Q4K,
        Self::Q5K,
        Self::Q6K,
        Self::Iq4Nl,
        Self::Iq4Xs,
    ];

    pub(crate) fn from_id(id: u32) -> Option<Self> {
        Self::ALL.into_iter().find(|ggml| ggml.id() == id)
    }

    pub(crate) fn id(self) -> u32 {
        self as u32
    }

    /// The name, the format on a device, and the weights and bytes of a block.
    fn facts(self) -> (&'static str, Format, u32, u32) {
        match self {
            Self::F32 => ("F32", Format::Float(Float::F32), 1, 4),
            Self::F16 => ("F16", Format::Float(Float::F16), 1, 2),
            Self::Bf16 => ("BF16", Format::Float(Float::Bf16), 1, 2),
            Self::Q8_0 => ("Q8_0", Format::Q8_0, 32, 34),
            Self::Q4_0 => ("Q4_0", Format::Q4_0, 32, 18),
            Self::Q2K => ("Q2_K", Format::Q2_K, 256, 84),
            Self::Q3K => ("Q3_K", Format::Q3_K, 256, 110),
            Self::Q4K => ("Q4_K", Format::Q4_K, 256, 144),
            Self::Q5K => ("Q5_K", Format::Q5_K, 256, 176),
            Self::Q6K => ("Q6_K", Format::Q6_K, 256, 210),
            Self::Iq4Nl => ("IQ4_NL", Format::IQ4_NL, 32, 18),
            Self::Iq4Xs => ("IQ4_XS", Format::IQ4_XS, 256, 136),
        }
    }

    pub(crate) fn name(self) -> &'static str {
        self.facts().0
    }

    pub(crate) fn format(self) -> Format {
        self.facts().1
    }

    pub(crate) fn block_weights(self) -> u32 {
        self.facts().2
    }

    pub(crate) fn block_bytes(self) -> u32 {
        self.facts().3
    }

    /// Writes the columns from `start` on of a quantised row of blocks.
    pub(super) fn repack(self, row: &[u8], start: u32, writer: &mut RowWriter) {
        let (weights, bytes) = (self.block_weights(), self.block_bytes() as usize);
        // A column's block, and its index there.
        let find = |column: u32| {
            let (block, index) = ((start + column) / weights, (start + column) % weights);
            (&row[block as usize * bytes..][..bytes], index as usize)
        };
        writer.codes(|column| self.codes(find(column)));
        writer.scales(|column| self.scale(find(column)));
        writer.extras(|column| self.factors(find(column).0));
    }

    /// The unsigned codes of 32 weights.
    fn codes(self, (block, first): (&[u8], usize)) -> [u8; 32] {
        let run = first / 32;
        // Field `index` of each of 32 bytes.
        let across = |at: usize, bits: usize, index: usize| -> [u8; 32] {
            let bytes = &block[at..at + 32];
            from_fn(|i| bytes[i] >> (bits * index) & ((1 << bits) - 1))
        };
        // The low nibbles of 16 bytes, and then the high ones.
        let halves = |at: usize| {
            let bytes = &block[at..at + 16];
            from_fn(|i| bytes[i % 16] >> (i / 16 * 4) & 15)
        };
        let join = |low: [u8; 32], bits: u32, high: [u8; 32]| from_fn(|i| low[i] | high[i] << bits);
        match self {
            Self::Q8_0 => from_fn(|i| block[2 + i] ^ 0x80),
            Self::Q4_0 | Self::Iq4Nl => halves(2),
            Self::Iq4Xs => halves(8 + 16 * run),
            Self::Q2K => across(16 + run / 4 * 32, 2, run % 4),
            Self::Q3K => join(across(32 + run / 4 * 32, 2, run % 4), 2, across(0, 1, run)),
            Self::Q4K => across(16 + run / 2 * 32, 4, run % 2),
            Self::Q5K => join(across(48 + run / 2 * 32, 4, run % 2), 4, across(16, 1, run)),
            Self::Q6K => {
                let low = across(run / 4 * 64 + run % 2 * 32, 4, run % 4 / 2);
                join(low, 4, across(128 + run / 4 * 32, 2, run % 4))
            }
            Self::F32 | Self::F16 | Self::Bf16 => unreachable!("floats have no codes"),
        }
    }

    /// The scale of a weight's group, with any minimum above it.
    fn scale(self, (block, weight): (&[u8], usize)) -> u32 {
        let byte = |at: usize| u32::from(block[at]);
        let field = |at: usize, index: usize, bits: u32| read_bits(&block[at..], index, bits);
        let (sixteenth, run) = (weight / 16, weight / 32);
        match self {
            Self::Q2K => byte(sixteenth),
            Self::Q3K => {
                let low = field(96 + sixteenth % 8, sixteenth / 8, 4);
                low | field(104 + sixteenth % 4, sixteenth / 4, 2) << 4
            }
            Self::Q4K | Self::Q5K if run < 4 => byte(4 + run) & 63 | (byte(8 + run) & 63) << 6,
            Self::Q4K | Self::Q5K => {
                // The last four borrow the top bits of the first four's bytes.
                let part =
                    |index: usize| field(8 + run, index, 4) | byte(4 * index + run) >> 6 << 4;
                part(0) | part(1) << 6
            }
            Self::Q6K => byte(192 + sixteenth) ^ 0x80,
            Self::Iq4Xs => field(4, run, 4) | field(2, run, 2) << 4,
            _ => field(0, 0, 16),
        }
    }

    /// The f16 that a block's scales are multiplied by, with that of any minimums above it.
    fn factors(self, block: &[u8]) -> u32 {
        let (at, bits) = match self {
            Self::Q2K => (80, 32),
            Self::Q3K => (108, 16),
            Self::Q6K => (208, 16),
            Self::Iq4Xs => (0, 16),
            _ => (0, 32),
        };
        read_bits(&block[at..], 0, bits)
    }
}
