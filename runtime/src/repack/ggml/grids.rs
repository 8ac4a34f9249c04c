//! Where the blocks of the types that have a code for each eight weights keep their parts.

use laguna_compiler::format::{Grid, read_bits};

/// The indices and then the signs of the run that starts at a weight.
#[inline(always)]
pub(super) fn code(grid: Grid, (block, weight): (&[u8], usize)) -> u32 {
    let (run, unit, within) = (weight / 8, weight / 32, weight / 8 % 4);
    let field = |at: usize, index: usize, bits: u32| read_bits(&block[at..], index, bits);
    match grid {
        Grid::Iq1S => {
            let shared = 34 + 2 * unit;
            field(2, run, 8) | field(shared, within, 3) << 8 | field(shared, 15, 1) << 11
        }
        Grid::Iq1M => field(0, run, 8) | field(32, run, 4) << 8,
        Grid::Iq2Xxs => field(2 + 8 * unit, within, 8) | field(6 + 8 * unit, within, 7) << 8,
        Grid::Iq2Xs => field(2, run, 16),
        Grid::Iq2S => field(2, run, 8) | field(66, run, 2) << 8 | field(34, run, 8) << 10,
        Grid::Iq3Xxs => field(2, run, 16) | field(66 + 4 * unit, within, 7) << 16,
        Grid::Iq3S => {
            let index =
                |half: usize| field(2, 2 * run + half, 8) | field(66, 2 * run + half, 1) << 8;
            index(0) | index(1) << 9 | field(74, run, 8) << 18
        }
    }
}

/// The scale of a weight's group.
#[inline(always)]
pub(super) fn scale(grid: Grid, (block, weight): (&[u8], usize)) -> u32 {
    let (sixteenth, unit) = (weight / 16, weight / 32);
    let field = |at: usize, index: usize, bits: u32| read_bits(&block[at..], index, bits);
    match grid {
        Grid::Iq1S => field(34 + 2 * unit, 4, 3),
        Grid::Iq1M => field(48 + sixteenth / 4 * 2, sixteenth % 4, 3),
        Grid::Iq2Xxs => field(6 + 8 * unit, 7, 4),
        Grid::Iq2Xs => field(66, sixteenth, 4),
        Grid::Iq2S => field(74, sixteenth, 4),
        Grid::Iq3Xxs => field(66 + 4 * unit, 7, 4),
        Grid::Iq3S => field(106, unit, 4),
    }
}

/// The f16 that a block's scales are multiplied by.
#[inline(always)]
pub(super) fn factor(grid: Grid, block: &[u8]) -> u32 {
    match grid {
        // It lies in the spare top nibble of each of four words of scales.
        Grid::Iq1M => (0..4).map(|word| u32::from(block[49 + 2 * word] >> 4) << (4 * word)).sum(),
        _ => read_bits(block, 0, 16),
    }
}
