//! What each kind of stored code stands for, 16 at a time.

use fearless_simd::prelude::*;
use fearless_simd::{f32x16, i32x16, u8x16, u8x64, u32x16};

use crate::cpu::simd::{
    LANES, from_bf16, from_e4m3_bits, from_f16, from_f32, from_u8, to_float, widen_bytes,
};

/// What one kind of codes stands for.
pub(super) trait Values {
    /// A unit's bytes in each plane. With no high plane, that is a stand-in.
    type Low: bytemuck::Pod;
    type High: bytemuck::Pod;
    const HAS_HIGH: bool = false;

    fn half<S: Simd>(&self, simd: S, low: &Self::Low, high: &Self::High, half: usize) -> f32x16<S>;
}

/// Codes of whole bytes, each vector of which `$widen` takes from `$bytes` bytes.
macro_rules! whole_bytes {
    ($($name:ident: $bytes:literal by $widen:ident),*) => {$(
        pub(super) struct $name;

        impl Values for $name {
            type Low = [[u8; $bytes]; 2];
            type High = u8;

            #[inline(always)]
            fn half<S: Simd>(&self, simd: S, low: &Self::Low, _: &u8, half: usize) -> f32x16<S> {
                $widen(simd, &low[half])
            }
        }
    )*};
}

whole_bytes!(F32: 64 by from_f32, F16: 32 by from_f16, Bf16: 32 by from_bf16, U8: 16 by from_u8, E4m3: 16 by from_e4m3);

#[inline(always)]
pub(super) fn from_e4m3<S: Simd>(simd: S, bytes: &[u8; LANES]) -> f32x16<S> {
    from_e4m3_bits(widen_bytes(simd, bytes))
}

/// Half a unit of a plane of `BITS` bits, whose even columns fill the low half of each word.
#[inline(always)]
fn plane<S: Simd, const BITS: usize>(simd: S, words: &[[u8; 4]; BITS], half: usize) -> u32x16<S> {
    let (mut holding, mut shifts) = ([0; LANES], [0; LANES]);
    for lane in 0..LANES {
        let bit = (LANES * half + lane) * BITS;
        holding[lane] = u32::from_le_bytes(words[bit / 32]);
        shifts[lane] = (bit % 32 / (2 * BITS) * BITS + lane % 2 * 16) as u32;
    }
    (u32x16::load_array(simd, holding) >> u32x16::load_array(simd, shifts)) & ((1 << BITS) - 1)
}

pub(super) struct Planes<const LOW: usize, const HIGH: usize>;

impl<const LOW: usize> Values for Planes<LOW, 0> {
    type Low = [[u8; 4]; LOW];
    type High = u8;

    #[inline(always)]
    fn half<S: Simd>(&self, simd: S, low: &Self::Low, _: &u8, half: usize) -> f32x16<S> {
        to_float(plane(simd, low, half))
    }
}

macro_rules! with_high_plane {
    ($($high:literal),*) => {$(
        impl<const LOW: usize> Values for Planes<LOW, $high> {
            type Low = [[u8; 4]; LOW];
            type High = [[u8; 4]; $high];
            const HAS_HIGH: bool = true;

            #[inline(always)]
            fn half<S: Simd>(&self, simd: S, low: &Self::Low, high: &Self::High, half: usize) -> f32x16<S> {
                to_float(plane(simd, low, half) | plane(simd, high, half) << LOW as u32)
            }
        }
    )*};
}

with_high_plane!(1, 2);

/// A codebook's levels and their step.
pub(super) struct Table(pub ([i8; 16], f32));

impl Values for Table {
    type Low = [[u8; 4]; 4];
    type High = u8;

    #[inline(always)]
    fn half<S: Simd>(&self, simd: S, low: &Self::Low, _: &u8, half: usize) -> f32x16<S> {
        let Self((levels, step)) = *self;
        let table = u8x64::block_splat(u8x16::load_array(simd, bytemuck::cast(levels)));
        // Each level lands in the top byte of its lane, from where a shift extends its sign.
        let found = table.swizzle_dyn_within_blocks((plane(simd, low, half) << 24).to_bytes());
        (found.bitcast::<i32x16<S>>() >> 24).to_float::<f32x16<S>>() * step
    }
}
