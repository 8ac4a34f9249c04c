//! Kinds of card, by NVIDIA's figures.

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CardModel {
    pub name: &'static str,
    pub compute_capability: (u32, u32),
    pub multiprocessors: u32,
    /// The most shared memory that a block can opt in to.
    pub shared_bytes: u32,
    pub l2_bytes: u32,
    pub memory_bytes: u64,
    pub bytes_per_second: f64,
    /// Dense BF16 with f32 sums.
    pub flops_per_second: f64,
    /// Every two cards of a rig have it between them.
    pub has_nvlink: bool,
}

const RTX_3090: CardModel = CardModel {
    name: "3090",
    compute_capability: (8, 6),
    multiprocessors: 82,
    shared_bytes: 99 << 10,
    l2_bytes: 6 << 20,
    memory_bytes: 24 << 30,
    bytes_per_second: 936e9,
    flops_per_second: 71e12,
    has_nvlink: false,
};

const H100: CardModel = CardModel {
    name: "H100",
    compute_capability: (9, 0),
    multiprocessors: 132,
    shared_bytes: 227 << 10,
    l2_bytes: 50 << 20,
    memory_bytes: 80 << 30,
    bytes_per_second: 3350e9,
    flops_per_second: 989e12,
    has_nvlink: true,
};

/// The first stands in for any card that is not listed. The last three are the SXM modules.
pub const CARDS: [CardModel; 6] = [
    RTX_3090,
    CardModel {
        name: "4090",
        compute_capability: (8, 9),
        multiprocessors: 128,
        l2_bytes: 72 << 20,
        bytes_per_second: 1008e9,
        flops_per_second: 165e12,
        ..RTX_3090
    },
    CardModel {
        name: "5090",
        compute_capability: (12, 0),
        multiprocessors: 170,
        l2_bytes: 96 << 20,
        memory_bytes: 32 << 30,
        bytes_per_second: 1792e9,
        flops_per_second: 210e12,
        ..RTX_3090
    },
    CardModel {
        name: "A100",
        compute_capability: (8, 0),
        multiprocessors: 108,
        shared_bytes: 163 << 10,
        l2_bytes: 40 << 20,
        bytes_per_second: 2039e9,
        flops_per_second: 312e12,
        ..H100
    },
    H100,
    CardModel { name: "H200", memory_bytes: 140 << 30, bytes_per_second: 4800e9, ..H100 },
];

impl CardModel {
    /// The listed card whose name is a word of `name`.
    pub fn find(name: &str) -> Option<Self> {
        let words = name.split(|letter: char| !letter.is_ascii_alphanumeric());
        CARDS
            .into_iter()
            .find(|card| words.clone().any(|word| word.eq_ignore_ascii_case(card.name)))
    }
}
