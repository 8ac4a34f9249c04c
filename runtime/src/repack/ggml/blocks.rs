//! Where the blocks of the types that have a code for each weight keep their codes and scales.

use std::array::from_fn;

use laguna_compiler::format::read_bits;

use super::Ggml;

/// Field `index` of each of 32 bytes.
#[inline(always)]
fn across(block: &[u8], at: usize, bits: usize, index: usize) -> [u8; 32] {
    let mut fields: [u8; 32] = *block[at..].first_chunk().expect("a block has whole runs");
    fields.iter_mut().for_each(|field| *field = *field >> (bits * index) & ((1 << bits) - 1));
    fields
}

/// For each `N` bytes of 16, their low nibbles and then their high ones.
#[inline(always)]
fn halves<const N: usize>(block: &[u8], at: usize) -> [u8; 32] {
    let mut codes = [0; 32];
    for (index, byte) in block[at..at + 16].iter().enumerate() {
        let low = index / N * 2 * N + index % N;
        (codes[low], codes[low + N]) = (byte & 15, byte >> 4);
    }
    codes
}

#[inline(always)]
fn join(mut low: [u8; 32], bits: u32, high: [u8; 32]) -> [u8; 32] {
    low.iter_mut().zip(high).for_each(|(low, high)| *low |= high << bits);
    low
}

/// The unsigned codes of 32 weights.
#[inline(always)]
pub(super) fn codes(ggml: Ggml, (block, first): (&[u8], usize)) -> [u8; 32] {
    let run = first / 32;
    let fifth_bits = |at: usize| from_fn(|i| block[at + i / 8] >> (i % 8) & 1);
    match ggml {
        Ggml::Q8_0 => from_fn(|i| block[2 + i] ^ 0x80),
        Ggml::Q4_0 | Ggml::Iq4Nl => halves::<16>(block, 2),
        Ggml::Q4_1 => halves::<16>(block, 4),
        Ggml::Q5_0 => join(halves::<16>(block, 6), 4, fifth_bits(2)),
        Ggml::Q5_1 => join(halves::<16>(block, 8), 4, fifth_bits(4)),
        Ggml::Mxfp4 => halves::<16>(block, 1),
        Ggml::Nvfp4 => halves::<8>(block, 4 + 16 * run),
        Ggml::Iq4Xs => halves::<16>(block, 8 + 16 * run),
        Ggml::Q2K => across(block, 16 + run / 4 * 32, 2, run % 4),
        Ggml::Q3K => {
            join(across(block, 32 + run / 4 * 32, 2, run % 4), 2, across(block, 0, 1, run))
        }
        Ggml::Q4K => across(block, 16 + run / 2 * 32, 4, run % 2),
        Ggml::Q5K => {
            join(across(block, 48 + run / 2 * 32, 4, run % 2), 4, across(block, 16, 1, run))
        }
        Ggml::Q6K => {
            let low = across(block, run / 4 * 64 + run % 2 * 32, 4, run % 4 / 2);
            join(low, 4, across(block, 128 + run / 4 * 32, 2, run % 4))
        }
        _ => unreachable!("{ggml:?} has no code for each weight"),
    }
}

/// The scale of a weight's group, with any minimum above it.
#[inline(always)]
pub(super) fn scale(ggml: Ggml, (block, weight): (&[u8], usize)) -> u32 {
    let (sixteenth, run) = (weight / 16, weight / 32);
    let byte = |at: usize| u32::from(block[at]);
    let field = |at: usize, index: usize, bits: usize| {
        byte(at + index * bits / 8) >> (index * bits % 8) & ((1 << bits) - 1)
    };
    match ggml {
        Ggml::Q2K => byte(sixteenth),
        Ggml::Q3K => {
            let low = field(96 + sixteenth % 8, sixteenth / 8, 4);
            low | field(104 + sixteenth % 4, sixteenth / 4, 2) << 4
        }
        Ggml::Q4K | Ggml::Q5K if run < 4 => byte(4 + run) & 63 | (byte(8 + run) & 63) << 6,
        Ggml::Q4K | Ggml::Q5K => {
            // The last four borrow the top bits of the first four's bytes.
            let part = |index: usize| field(8 + run, index, 4) | byte(4 * index + run) >> 6 << 4;
            part(0) | part(1) << 6
        }
        Ggml::Q6K => byte(192 + sixteenth) ^ 0x80,
        Ggml::Iq4Xs => field(4, run, 4) | field(2, run, 2) << 4,
        Ggml::Mxfp4 => byte(0),
        // ggml ignores the sign, and reads the NaN as 0.
        Ggml::Nvfp4 if byte(sixteenth) == 0x7f => 0,
        Ggml::Nvfp4 => byte(sixteenth) & 0x7f,
        Ggml::Q4_1 | Ggml::Q5_1 => read_bits(block, 0, 32),
        _ => read_bits(block, 0, 16),
    }
}

/// The second level of a block's scales, with that of any minimums above it.
#[inline(always)]
pub(super) fn factors(ggml: Ggml, block: &[u8]) -> u32 {
    match ggml {
        Ggml::Q2K => read_bits(&block[80..], 0, 32),
        Ggml::Q3K => read_bits(&block[108..], 0, 16),
        Ggml::Q6K => read_bits(&block[208..], 0, 16),
        Ggml::Iq4Xs => read_bits(block, 0, 16),
        Ggml::Nvfp4 => 1.0_f32.to_bits(),
        _ => read_bits(block, 0, 32),
    }
}
