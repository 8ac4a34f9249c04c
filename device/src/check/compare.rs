//! Whether two devices wrote the same. Each gives the worst difference as a share of its tolerance.

use bytemuck::cast_slice;
use half::f16;
use laguna_compiler::format::CacheElement;
use laguna_compiler::plan::{CacheHalf, CacheView, Groups, Kernel};
use laguna_compiler::step::PAGE;

use crate::cpu::cache::Entry;

/// Sums in another order differ by about 1e-6 of the terms' size, and a GPU's exp and log by 1e-5.
const F32_TOLERANCE: f32 = 2e-4;
/// Rounding leaves each term an error of about 2^-12 in f16 and 2^-9 in bf16, and so their sum. These
/// are a dozen times that, for the worst of a million elements.
const ROUNDED_F16_TOLERANCE: f32 = 3e-3;
const ROUNDED_BF16_TOLERANCE: f32 = 2.4e-2;
/// One unit in the last place: WGSL lets a conversion round either way.
const F16_TOLERANCE: f32 = 1.0 / 1000.0;
/// A penalty is one `fma`, which WGSL lets a driver round once or twice.
const EDIT_TOLERANCE: f32 = 2.0 * f32::EPSILON;
/// An element is measured against so many neighbours, since a sum near 0 has their rounding error.
const NEIGHBOURS: usize = 32;
/// The rounding of `a * b` goes with `a` times the usual size of `b`, however small this `b` is.
/// Such products are mostly near 0 and now and then huge, so it takes more of them to tell that size.
const NEIGHBOURS_OF_A_PRODUCT: usize = 512;

/// At Laguna's widths, the worst of a sound kernel's thousands of heads comes to 0.4 to 1.0 of the
/// tolerance.
const ATTENTION_MARGIN: f32 = 2.0;

pub(super) fn tolerance(kernel: &Kernel, is_spared: bool) -> f32 {
    match kernel {
        _ if !kernel.is_rounded() => F32_TOLERANCE,
        Kernel::Attention(_) if is_spared => ATTENTION_MARGIN * ROUNDED_F16_TOLERANCE,
        Kernel::Attention(_) => ROUNDED_F16_TOLERANCE,
        // The CPU rounds alike, but now and then a value near the middle of two codes gets the other.
        Kernel::Matmul(matmul) if matmul.integers && !is_spared => ROUNDED_F16_TOLERANCE,
        _ => ROUNDED_BF16_TOLERANCE,
    }
}

pub(super) fn integers(expected: &[u32], found: &[u32]) -> Result<f32, String> {
    match expected.iter().zip(found).position(|(expected, found)| expected != found) {
        Some(at) => Err(format!("word {at} is {:#x}, not {:#x}", found[at], expected[at])),
        None => Ok(0.0),
    }
}

pub(super) fn floats(expected: &[u32], found: &[u32], tolerance: f32) -> Result<f32, String> {
    within(cast_slice(expected), cast_slice(found), tolerance, NEIGHBOURS, mean_size)
}

/// f32 values, among which may be the ids of experts or of tokens.
pub(super) fn floats_and_ids(
    expected: &[u32],
    found: &[u32],
    tolerance: f32,
) -> Result<f32, String> {
    const SMALLEST_FLOAT: u32 = f32::MIN_POSITIVE.to_bits();
    let is_other_id = |(&a, &b): (&u32, &u32)| {
        a != b && a < SMALLEST_FLOAT && b < SMALLEST_FLOAT && a.max(b) <= 1 << 16
    };
    if let Some(at) = expected.iter().zip(found).position(is_other_id) {
        return Err(format!("the id at word {at} is {}, not {}", found[at], expected[at]));
    }
    floats(expected, found, tolerance)
}

/// Logits after their penalties, or the integers that sort like their maxima.
pub(super) fn edited_logits(
    expected: &[u32],
    found: &[u32],
    are_keys: bool,
) -> Result<f32, String> {
    let bits = |&word: &u32| match (are_keys, word >> 31) {
        (false, _) => word,
        (true, 0) => !word,
        (true, _) => word ^ 1 << 31,
    };
    let [expected, found] =
        [expected, found].map(|words| words.iter().map(bits).collect::<Vec<_>>());
    floats(&expected, &found, EDIT_TOLERANCE)
}

/// The results of a paired matmul.
pub(super) fn products(
    expected: &[u32],
    found: &[u32],
    tolerance: f32,
    is_spared: bool,
) -> Result<f32, String> {
    let size = if is_spared { size_by_peak } else { mean_size };
    within(cast_slice(expected), cast_slice(found), tolerance, NEIGHBOURS_OF_A_PRODUCT, size)
}

fn mean_size(near: &[f32]) -> f32 {
    let values = near.iter().copied().filter(is_value);
    let (count, sum) = values.fold((0.0, 0.0), |(count, sum), x| (count + 1.0, sum + x.abs()));
    sum / count
}

/// For factors of size s in bf16, the worst of a million products is off by about 0.02 s². Their mean
/// size is 0.3 s², which would allow only 0.008 s². The peak of the neighbours is about 5 s².
fn size_by_peak(near: &[f32]) -> f32 {
    peak(cast_slice(near)) / 3.0
}

pub(super) fn cached(expected: &[u32], found: &[u32], cache: &CacheView) -> Result<f32, String> {
    let widen = |words| -> Vec<f32> {
        cast_slice::<u32, u16>(words).iter().map(|&bits| f16::from_bits(bits).to_f32()).collect()
    };
    match cache.element {
        CacheElement::F32 => floats(expected, found, F32_TOLERANCE),
        CacheElement::F16 => {
            within(&widen(expected), &widen(found), F16_TOLERANCE, NEIGHBOURS, mean_size)
        }
        CacheElement::Int8 => int8_pages(cast_slice(expected), cast_slice(found), cache),
    }
}

/// A value near the middle of two codes may get either, and so may a scale; but that is rare.
fn int8_pages(expected: &[u8], found: &[u8], cache: &CacheView) -> Result<f32, String> {
    let size = cache.element.head_page_bytes(cache.head_dim) as usize;
    let (mut written, mut others) = (0, 0);
    for (index, pages) in expected.chunks(size).zip(found.chunks(size)).enumerate() {
        let halves = |position| {
            [CacheHalf::Keys, CacheHalf::Values].map(|half| Entry { cache, half, position })
        };
        for entry in (0..PAGE).flat_map(halves) {
            let [(wanted_step, wanted), (step, got)] = [pages.0, pages.1].map(|page| {
                let mut channels = vec![0.0; cache.head_dim as usize];
                entry.load(page, &mut channels);
                (entry.scale(page), channels)
            });
            written += usize::from(!wanted_step.is_nan());
            if cast_slice::<f32, u32>(&wanted) == cast_slice::<f32, u32>(&got) {
                continue;
            }
            let is_near =
                |(wanted, got): (&f32, &f32)| (wanted - got).abs() <= (wanted_step + step) / 2.0;
            if !wanted.iter().zip(&got).all(is_near) || step > 1.125 * wanted_step {
                let slot = entry.position;
                return Err(format!("slot {slot} of head page {index} is {got:?}, not {wanted:?}"));
            }
            others += 1;
        }
    }
    let share = others as f32 / (2 + written / 8) as f32;
    if share > 1.0 {
        return Err(format!("{others} of {written} cached keys and values are rounded otherwise"));
    }
    Ok(share)
}

/// Neither poison nor attention's mark for no score.
fn is_value(value: &f32) -> bool {
    value.abs() < 1e29
}

pub(super) fn peak(words: &[u32]) -> f32 {
    cast_slice::<u32, f32>(words).iter().copied().filter(is_value).map(f32::abs).fold(0.0, f32::max)
}

fn within(
    expected: &[f32],
    found: &[f32],
    tolerance: f32,
    neighbours: usize,
    size: fn(&[f32]) -> f32,
) -> Result<f32, String> {
    let mut worst: f32 = 0.0;
    for (at, (&wanted, &got)) in expected.iter().zip(found).enumerate() {
        if wanted.to_bits() == got.to_bits() {
            continue;
        }
        let near =
            &expected[at.saturating_sub(neighbours / 2)..expected.len().min(at + neighbours / 2)];
        let share = (wanted - got).abs() / (tolerance * (wanted.abs() + size(near)) + 1e-30);
        if share.is_nan() || share > 1.0 {
            return Err(format!("element {at} is {got}, not {wanted}"));
        }
        worst = worst.max(share);
    }
    Ok(worst)
}

/// Puts each expert's pairs in the CPU's order, which is ascending.
pub(super) fn sort_within_experts(words: &mut [u32], groups: Groups) {
    let tiles = words[..4 * groups.tiles as usize].to_vec();
    for tiles in tiles.as_chunks::<4>().0.chunk_by(|a, b| a[0] == b[0]) {
        let count: usize = tiles.iter().map(|tile| tile[2] as usize).sum();
        if let Some(run) =
            words.get_mut(tiles[0][1] as usize..).and_then(|rest| rest.get_mut(..count))
        {
            run.sort_unstable();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::check::POISON;

    #[test]
    fn rounding_passes_and_every_kind_of_fault_fails() {
        let expected = [1.0_f32.to_bits(), 0.5_f32.to_bits(), POISON, 7];
        let with = |at: usize, word: u32| {
            let mut found = expected;
            found[at] = word;
            floats_and_ids(&expected, &found, F32_TOLERANCE)
        };
        assert!(with(1, 0.50001_f32.to_bits()).is_ok_and(|share| share > 0.0));
        assert!(with(1, 0.501_f32.to_bits()).is_err(), "a wrong value");
        assert!(with(0, POISON).is_err(), "a value not written");
        assert!(with(2, 0).is_err(), "a write out of place");
        assert!(with(3, 8).is_err(), "another expert");
        assert!(floats(&[19_841], &[0], F32_TOLERANCE).is_ok(), "a subnormal that was flushed");
    }

    #[test]
    fn a_penalty_may_be_rounded_twice_and_no_worse() {
        let key = 0xc094_f147;
        for are_keys in [false, true] {
            assert!(edited_logits(&[key], &[key - 1], are_keys).is_ok());
            for wrong in [key - 16, key ^ 1 << 31, u32::MAX, POISON] {
                assert!(edited_logits(&[key], &[wrong], are_keys).is_err(), "{wrong:#x}");
            }
        }
    }

    #[test]
    fn products_of_rounded_inputs_pass_and_a_missing_term_does_not() {
        const TERMS: usize = 256;
        let mut rng = fastrand::Rng::with_seed(0);
        let mut row = || -> [f32; TERMS] { std::array::from_fn(|_| 20.0 * rng.f32() - 10.0) };
        let inputs: Vec<_> = (0..100).map(|_| row()).collect();
        let pairs: Vec<_> = (0..1000).map(|_| [row(), row()]).collect();
        let results = |read: fn(f32) -> f32, terms: usize| -> Vec<u32> {
            let of_input = |input: &[f32; TERMS]| {
                let input = input.map(read);
                let dot =
                    move |row: &[f32; TERMS]| (0..terms).map(|at| row[at] * input[at]).sum::<f32>();
                pairs.iter().map(move |[gate, up]| (dot(gate).max(0.0) * dot(up)).to_bits())
            };
            inputs.iter().flat_map(of_input).collect()
        };
        let rounded = |x| half::bf16::from_f32(x).to_f32();
        let expected = results(|x| x, TERMS);
        let compare =
            |terms| products(&expected, &results(rounded, terms), ROUNDED_BF16_TOLERANCE, true);
        assert!(compare(TERMS).is_ok(), "{:?}", compare(TERMS));
        assert!(compare(TERMS - 1).is_err());
    }
}
