//! Writing and reading one head's key or value in its page.

use std::ops::Range;

use bytemuck::{cast_slice, cast_slice_mut};
use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};
use laguna_compiler::format::CacheElement;
use laguna_compiler::plan::{CacheHalf, CacheView};
use laguna_compiler::step::PAGE;

const F16_LARGEST: f32 = f16::MAX.to_f32_const();

/// The place of a key or a value in a head's page.
#[derive(Clone, Copy)]
pub(crate) struct Entry<'a> {
    pub cache: &'a CacheView,
    pub half: CacheHalf,
    pub position: u32,
}

impl Entry<'_> {
    /// The bytes of each eight channels.
    fn words(self) -> impl Iterator<Item = Range<usize>> {
        let (slot, words) = (self.position % PAGE, self.cache.head_dim / 8);
        let size = 8 * self.cache.element.bytes() as usize;
        (0..words).map(move |word| {
            let index = match self.half {
                CacheHalf::Keys => word * PAGE + slot,
                CacheHalf::Values => (PAGE + slot) * words + word,
            };
            index as usize * size..(index as usize + 1) * size
        })
    }

    /// Among the f32 of an int8 page.
    fn scale_index(self) -> usize {
        let scales_at = 2 * PAGE * self.cache.head_dim / 4;
        (scales_at + self.half as u32 * PAGE + self.position % PAGE) as usize
    }

    /// Only of an int8 page.
    pub(crate) fn scale(self, page: &[u8]) -> f32 {
        cast_slice(page)[self.scale_index()]
    }

    pub(crate) fn store(self, page: &mut [u8], channels: &[f32]) {
        let words = self.words().zip(channels.chunks(8));
        match self.cache.element {
            CacheElement::F32 => {
                words.for_each(|(at, word)| page[at].copy_from_slice(cast_slice(word)));
            }
            CacheElement::F16 => words.for_each(|(at, word)| {
                let within: [f32; 8] = std::array::from_fn(|at| {
                    if word[at].abs() <= F16_LARGEST { word[at] } else { f32::NAN }
                });
                let stored = cast_slice_mut::<u8, u16>(&mut page[at]);
                stored.reinterpret_cast_mut::<f16>().convert_from_f32_slice(&within);
            }),
            CacheElement::Int8 => {
                let scale = int8_scale(channels);
                cast_slice_mut(page)[self.scale_index()] = scale;
                for (at, word) in words {
                    for (code, value) in page[at].iter_mut().zip(word) {
                        *code =
                            ((value / scale).round_ties_even().clamp(-127.0, 127.0) + 128.0) as u8;
                    }
                }
            }
        }
    }

    pub(crate) fn load(self, page: &[u8], channels: &mut [f32]) {
        for (at, word) in self.words().zip(channels.chunks_mut(8)) {
            match self.cache.element {
                CacheElement::F32 => word.copy_from_slice(cast_slice(&page[at])),
                CacheElement::F16 => {
                    cast_slice::<u8, u16>(&page[at])
                        .reinterpret_cast::<f16>()
                        .convert_to_f32_slice(word);
                }
                CacheElement::Int8 => {
                    let scale = self.scale(page);
                    for (value, &code) in word.iter_mut().zip(&page[at]) {
                        *value = (f32::from(code) - 128.0) * scale;
                    }
                }
            }
        }
    }
}

/// The least scale whose codes reach every channel. If there is none, NaN fails the request.
fn int8_scale(channels: &[f32]) -> f32 {
    /// The bits of an f32 below the four significant ones.
    const DROPPED: u32 = (1 << 20) - 1;
    // As integers, NaN sorts above everything.
    let peak = f32::from_bits(channels.iter().map(|x| x.abs().to_bits()).max().unwrap_or(0));
    let [least, largest] = CacheElement::INT8_SCALES;
    let scale = (peak * (1.0 / 127.0)).clamp(least, largest);
    if peak <= 127.0 * largest {
        f32::from_bits((scale.to_bits() + DROPPED) & !DROPPED)
    } else {
        f32::NAN
    }
}

#[cfg(test)]
mod tests {
    use laguna_compiler::plan::Pool;

    use super::*;

    fn through_int8(channels: [f32; 16]) -> [f32; 16] {
        let (element, shards) = (CacheElement::Int8, Vec::new());
        let cache = CacheView {
            layer: 0,
            pool: Pool::Full,
            heads: 0..1,
            head_dim: 16,
            element,
            shards,
            pages_per_shard: 1,
        };
        let entry = Entry { cache: &cache, half: CacheHalf::Values, position: 31 };
        let (mut page, mut found) =
            (vec![0_u32; element.head_page_bytes(16) as usize / 4], [0.0; 16]);
        entry.store(cast_slice_mut(&mut page), &channels);
        entry.load(cast_slice(&page), &mut found);
        found
    }

    #[test]
    fn int8_is_within_half_a_step_and_exact_in_f16_at_any_magnitude() {
        let mut rng = fastrand::Rng::with_seed(4);
        for size in (-90..=110).map(|power| 1.1_f32.powi(power)) {
            let channels = [0; 16].map(|_| size * (2.0 * rng.f32() - 1.0));
            for (found, wanted) in through_int8(channels).into_iter().zip(channels) {
                assert!((found - wanted).abs() <= size * 1.125 / 254.0, "{wanted} became {found}");
                assert_eq!(f16::from_f32(found).to_f32(), found);
            }
        }
    }

    #[test]
    fn int8_keeps_zeros_and_nan_and_gives_nan_beyond_its_range() {
        assert_eq!(through_int8([0.0; 16]), [0.0; 16]);
        assert_eq!(through_int8([-65_024.0; 16]), [-65_024.0; 16]);
        assert!(through_int8([-65_025.0; 16]).iter().all(|value| value.is_nan()));
        let mut channels = [1.0; 16];
        channels[3] = f32::NAN;
        assert!(through_int8(channels)[3].is_nan());
    }
}
