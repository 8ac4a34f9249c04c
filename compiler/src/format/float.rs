//! Floating-point storage types.

use std::fmt;

use half::{bf16, f16};

/// A floating-point storage type.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Float {
    F32,
    F16,
    Bf16,
}

impl Float {
    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "f32",
            Self::F16 => "f16",
            Self::Bf16 => "bf16",
        }
    }

    pub fn bytes(self) -> u32 {
        match self {
            Self::F32 => 4,
            Self::F16 | Self::Bf16 => 2,
        }
    }

    /// Widens little-endian `bytes` into `out`, as far as the shorter of the two goes.
    pub fn decode(self, bytes: &[u8], out: &mut [f32]) {
        fn each<const N: usize>(bytes: &[u8], out: &mut [f32], widen: impl Fn([u8; N]) -> f32) {
            for (value, &stored) in out.iter_mut().zip(bytes.as_chunks().0) {
                *value = widen(stored);
            }
        }
        match self {
            Self::F32 => each(bytes, out, f32::from_le_bytes),
            Self::F16 => each(bytes, out, |stored| f16::from_le_bytes(stored).to_f32()),
            Self::Bf16 => each(bytes, out, |[low, high]| f32::from_le_bytes([0, 0, low, high])),
        }
    }

    /// The number in the low bits of `bits`.
    pub fn widen(self, bits: u32) -> f32 {
        match self {
            Self::F32 => f32::from_bits(bits),
            Self::F16 => f16::from_bits(bits as u16).to_f32(),
            Self::Bf16 => f32::from_bits(bits << 16),
        }
    }

    /// The bits of `value`, rounded to this type.
    pub fn narrow(self, value: f32) -> u32 {
        match self {
            Self::F32 => value.to_bits(),
            Self::F16 => f16::from_f32(value).to_bits().into(),
            Self::Bf16 => bf16::from_f32(value).to_bits().into(),
        }
    }

    /// Rounds `value` to this type, into the start of `out`.
    pub fn encode(self, value: f32, out: &mut [u8]) {
        let size = self.bytes() as usize;
        out[..size].copy_from_slice(&self.narrow(value).to_le_bytes()[..size]);
    }
}

impl fmt::Display for Float {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// FP8 with four bits of exponent. Its NaN would read as ±480, and is refused at load.
pub(super) fn widen_e4m3(byte: u8) -> f32 {
    let bits = u32::from(byte);
    let magnitude = match bits & 0x7f {
        subnormal @ ..8 => subnormal as f32 / 512.0,
        normal => f32::from_bits((normal + (120 << 3)) << 20),
    };
    f32::from_bits(magnitude.to_bits() | bits >> 7 << 31)
}

/// 2^(byte - 127). No quantiser writes its NaN, 255, which reads as infinity on every device.
pub(super) fn widen_e8m0(byte: u8) -> f32 {
    f32::from_bits((u32::from(byte) << 23).max(1 << 22))
}
