//! ggml's tensor types.

mod blocks;
mod grids;

use laguna_compiler::format::{Float, Format, Grid, RowWriter};

/// Each row is a type's id in a GGUF file, its name, its format on a device, and the weights and
/// bytes of its blocks.
macro_rules! types {
    ($($variant:ident = $id:literal: $name:literal, $format:expr, $weights:literal, $bytes:literal;)*) => {
        /// The types that can be loaded.
        #[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
        pub(crate) enum Ggml {
            $($variant = $id),*
        }

        impl Ggml {
            pub(crate) const ALL: &[Self] = &[$(Self::$variant),*];

            #[inline(always)]
            fn facts(self) -> (&'static str, Format, u32, u32) {
                match self {
                    $(Self::$variant => ($name, $format, $weights, $bytes)),*
                }
            }

            /// Writes the columns from `start` on of a quantised row of blocks.
            pub(super) fn repack(self, row: &[u8], start: u32, writer: &mut RowWriter) {
                // Each arm is compiled for its type, which makes loading several times faster.
                match self {
                    $(Self::$variant => Self::$variant.repack_inline(row, start, writer)),*
                }
            }
        }
    };
}

types! {
    F32 = 0: "F32", Format::Float(Float::F32), 1, 4;
    F16 = 1: "F16", Format::Float(Float::F16), 1, 2;
    Bf16 = 30: "BF16", Format::Float(Float::Bf16), 1, 2;
    Q8_0 = 8: "Q8_0", Format::Q8_0, 32, 34;
    Q4_0 = 2: "Q4_0", Format::Q4_0, 32, 18;
    Q4_1 = 3: "Q4_1", Format::Q4_1, 32, 20;
    Q5_0 = 6: "Q5_0", Format::Q5_0, 32, 22;
    Q5_1 = 7: "Q5_1", Format::Q5_1, 32, 24;
    Q2K = 10: "Q2_K", Format::Q2_K, 256, 84;
    Q3K = 11: "Q3_K", Format::Q3_K, 256, 110;
    Q4K = 12: "Q4_K", Format::Q4_K, 256, 144;
    Q5K = 13: "Q5_K", Format::Q5_K, 256, 176;
    Q6K = 14: "Q6_K", Format::Q6_K, 256, 210;
    Iq1S = 19: "IQ1_S", Format::of_grid(Grid::Iq1S), 256, 50;
    Iq1M = 29: "IQ1_M", Format::of_grid(Grid::Iq1M), 256, 56;
    Iq2Xxs = 16: "IQ2_XXS", Format::of_grid(Grid::Iq2Xxs), 256, 66;
    Iq2Xs = 17: "IQ2_XS", Format::of_grid(Grid::Iq2Xs), 256, 74;
    Iq2S = 22: "IQ2_S", Format::of_grid(Grid::Iq2S), 256, 82;
    Iq3Xxs = 18: "IQ3_XXS", Format::of_grid(Grid::Iq3Xxs), 256, 98;
    Iq3S = 21: "IQ3_S", Format::of_grid(Grid::Iq3S), 256, 110;
    Iq4Nl = 20: "IQ4_NL", Format::IQ4_NL, 32, 18;
    Iq4Xs = 23: "IQ4_XS", Format::IQ4_XS, 256, 136;
    Mxfp4 = 39: "MXFP4", Format::MXFP4, 32, 17;
    Nvfp4 = 40: "NVFP4", Format::NVFP4, 64, 36;
}

impl Ggml {
    pub(crate) fn from_id(id: u32) -> Option<Self> {
        Self::ALL.iter().copied().find(|&ggml| ggml as u32 == id)
    }

    pub(crate) fn name(self) -> &'static str {
        self.facts().0
    }

    #[inline(always)]
    pub(crate) fn format(self) -> Format {
        self.facts().1
    }

    #[inline(always)]
    pub(crate) fn block_weights(self) -> u32 {
        self.facts().2
    }

    #[inline(always)]
    pub(crate) fn block_bytes(self) -> u32 {
        self.facts().3
    }

    #[inline(always)]
    fn repack_inline(self, row: &[u8], start: u32, writer: &mut RowWriter) {
        let Format::Quantised(format) = self.format() else {
            unreachable!("floats have no blocks")
        };
        if let Some(grid) = format.grid() {
            writer.runs(
                #[inline(always)]
                |column| grids::code(grid, self.find(row, start + column)),
                #[inline(always)]
                |column| grids::scale(grid, self.find(row, start + column)),
            );
            return writer.extras(|column| grids::factor(grid, self.find(row, start + column).0));
        }
        writer.codes(
            #[inline(always)]
            |column| blocks::codes(self, self.find(row, start + column)),
        );
        writer.scales(
            #[inline(always)]
            |column| blocks::scale(self, self.find(row, start + column)),
        );
        writer.extras(
            #[inline(always)]
            |column| blocks::factors(self, self.find(row, start + column).0),
        );
    }

    /// A column's block, and its index there.
    #[inline(always)]
    fn find(self, row: &[u8], column: u32) -> (&[u8], usize) {
        let (weights, bytes) = (self.block_weights(), self.block_bytes() as usize);
        (&row[(column / weights) as usize * bytes..][..bytes], (column % weights) as usize)
    }
}
