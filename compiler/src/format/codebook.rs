//! The tables that codes of four bits point into.

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Codebook {
    /// ggml's non-linear levels.
    Iq4,
    /// FP4.
    E2m1,
    /// The rest are those of [grids](super::Grid). This one is -1, 0 and 1, an eighth up or down.
    Iq1,
    Iq2,
    Iq3Xxs,
    Iq3S,
}

impl Codebook {
    /// The entries, as multiples of a step. They are all exact in bf16.
    pub fn levels(self) -> ([i8; 16], f32) {
        let signed = |sizes: [i8; 8]| {
            std::array::from_fn(|code| if code < 8 { sizes[code] } else { -sizes[code - 8] })
        };
        match self {
            Self::Iq4 => {
                ([-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113], 1.0)
            }
            Self::E2m1 => (signed([0, 1, 2, 3, 4, 6, 8, 12]), 0.5),
            Self::Iq1 => ([-7, 1, 9, 0, 0, 0, 0, 0, -9, -1, 7, 0, 0, 0, 0, 0], 0.125),
            Self::Iq2 => (signed([8, 25, 43, 0, 0, 0, 0, 0]), 0.125),
            Self::Iq3Xxs => (signed([4, 12, 20, 28, 36, 44, 52, 62]), 0.25),
            Self::Iq3S => (signed([1, 3, 5, 7, 9, 11, 13, 15]), 1.0),
        }
    }
}
