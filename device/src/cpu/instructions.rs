//! Which of a processor's vector instructions the CPU device uses.

use fearless_simd::Level;

/// A set of vector instructions. All but the baseline have integer dot products.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Instructions {
    /// SSE, or plain NEON. It multiplies in f32 at any precision.
    Baseline,
    /// With FMA and F16C.
    Avx2,
    /// With VNNI, as on Ice Lake, Zen 4 and later.
    Avx512,
    /// NEON with its dot-product extension.
    Dotprod,
}

impl Instructions {
    pub(super) fn best() -> Self {
        Self::available().last().expect("every processor has the baseline")
    }

    /// The slowest first.
    pub const ALL: [Self; 4] = [Self::Baseline, Self::Dotprod, Self::Avx2, Self::Avx512];

    /// As `--cpu-instructions` takes it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Baseline => "baseline",
            Self::Avx2 => "avx2",
            Self::Avx512 => "avx512",
            Self::Dotprod => "dotprod",
        }
    }

    /// Those that this processor has, the slowest first.
    pub fn available() -> impl Iterator<Item = Self> {
        Self::ALL.into_iter().filter(|set| set.level().is_some())
    }

    pub(super) fn level(self) -> Option<Level> {
        match self {
            #[cfg(target_arch = "x86_64")]
            Self::Baseline if let Some(sse) = Level::new().as_sse4_2() => Some(Level::Sse4_2(sse)),
            Self::Baseline => Some(Level::baseline()),
            #[cfg(target_arch = "x86_64")]
            Self::Avx2 => Level::new().as_avx2().map(Level::Avx2),
            #[cfg(target_arch = "x86_64")]
            Self::Avx512 => Level::new().as_avx512().map(Level::Avx512),
            #[cfg(target_arch = "aarch64")]
            Self::Dotprod => std::arch::is_aarch64_feature_detected!("dotprod").then(Level::new),
            _ => None,
        }
    }
}
