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
    /// Its link to the host is half as fast as 16 lanes of PCIe 4.
    pub has_narrow_slot: bool,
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
    has_narrow_slot: false,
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
    has_narrow_slot: false,
};

/// A GeForce card. Its figures are multiprocessors, MiB of L2, GiB of memory, GB/s and TFLOP/s.
const fn geforce(
    name: &'static str,
    [multiprocessors, l2, memory, rate, flops]: [u32; 5],
) -> CardModel {
    let [series, _, class, ..] = *name.as_bytes() else { panic!("a name starts with four digits") };
    CardModel {
        name,
        compute_capability: match series {
            b'3' => (8, 6),
            b'4' => (8, 9),
            _ => (12, 0),
        },
        multiprocessors,
        l2_bytes: l2 << 20,
        memory_bytes: (memory as u64) << 30,
        bytes_per_second: rate as f64 * 1e9,
        flops_per_second: flops as f64 * 1e12,
        has_narrow_slot: series == b'4' && class == b'6',
        ..RTX_3090
    }
}

/// The first stands in for any card that is not listed. The last three are the SXM modules.
pub const CARDS: [CardModel; 26] = [
    RTX_3090,
    geforce("4090", [128, 72, 24, 1008, 165]),
    geforce("5090", [170, 96, 32, 1792, 210]),
    geforce("3060", [28, 3, 12, 360, 25]),
    geforce("3060Ti", [38, 4, 8, 448, 32]),
    geforce("3070", [46, 4, 8, 448, 41]),
    geforce("3070Ti", [48, 4, 8, 608, 43]),
    geforce("3080", [68, 5, 10, 760, 60]),
    geforce("3080Ti", [80, 6, 12, 912, 68]),
    geforce("3090Ti", [84, 6, 24, 1008, 80]),
    geforce("4060", [24, 24, 8, 272, 30]),
    geforce("4060Ti", [34, 32, 8, 288, 44]),
    geforce("4070", [46, 36, 12, 504, 58]),
    geforce("4070Super", [56, 48, 12, 504, 71]),
    geforce("4070Ti", [60, 48, 12, 504, 80]),
    geforce("4070TiSuper", [66, 48, 16, 672, 88]),
    geforce("4080", [76, 64, 16, 717, 97]),
    geforce("4080Super", [80, 64, 16, 736, 104]),
    geforce("5060", [30, 32, 8, 448, 38]),
    geforce("5060Ti", [36, 32, 16, 448, 47]),
    geforce("5070", [48, 48, 12, 672, 62]),
    geforce("5070Ti", [70, 48, 16, 896, 88]),
    geforce("5080", [84, 64, 16, 960, 113]),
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
    /// The listed card with the longest name that some words of `name` spell.
    pub fn find(name: &str) -> Option<Self> {
        let words: Vec<&str> = name.split(|letter: char| !letter.is_ascii_alphanumeric()).collect();
        let runs = (1..=3).rev().flat_map(|count| words.windows(count));
        runs.map(<[&str]>::concat)
            .find_map(|run| CARDS.into_iter().find(|card| run.eq_ignore_ascii_case(card.name)))
    }
}
