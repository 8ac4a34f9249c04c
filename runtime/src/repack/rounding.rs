//! Rounding a row of floats to 8-bit integers.

use laguna_compiler::format::{Float, RowWriter};

const GROUP: usize = 32;
const LARGEST_CODE: f32 = 127.0;
/// The code of 0.
const ZERO: u8 = 128;

/// Writes floats as symmetric integers with a bf16 scale for each 32.
pub(super) fn to_int8(float: Float, stored: &[u8], writer: &mut RowWriter) {
    let bytes = float.bytes() as usize;
    let mut scales = Vec::with_capacity(stored.len().div_ceil(GROUP * bytes));
    writer.codes(|column| {
        let mut weights = [0.0; GROUP];
        float.decode(&stored[column as usize * bytes..], &mut weights);
        // By their bits, so that a NaN is the largest, and is still one once decoded.
        let largest = weights.iter().map(|weight| weight.abs().to_bits()).max().unwrap_or(0);
        // Rounded up, so that no code is clipped, and at least the smallest normal number.
        let exact = (f32::from_bits(largest) / LARGEST_CODE).to_bits();
        let scale = exact.div_ceil(1 << 16).clamp(0x80, 0x7fff);
        scales.push(scale);
        let scale = Float::Bf16.widen(scale);
        weights.map(|weight| nearest(weight / scale).wrapping_add(ZERO))
    });
    writer.scales(|column| scales[column as usize / GROUP]);
}

/// The low byte of the nearest integer. Unlike `round`, this needs no call on plain x86-64.
fn nearest(value: f32) -> u8 {
    const UNITS_IN_THE_LAST_BIT: f32 = (3 << 22) as f32;
    (value + UNITS_IN_THE_LAST_BIT).to_bits() as u8
}
