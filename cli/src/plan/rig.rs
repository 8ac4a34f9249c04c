//! The cards of `plan --rig`.

use anyhow::{Context, Result, bail, ensure};
use bytesize::{ByteSize, GIB};
use laguna_compiler::human_bytes;
use laguna_compiler::predict::{CARDS, CardModel};
use laguna_device::{Description, Memory, gpu};
use laguna_shaders::Tiling;

const MOST_CARDS: usize = 64;
/// Each with its GiB.
const RADEONS: [(&str, u64); 14] = [
    ("6600", 8),
    ("6700XT", 12),
    ("6800", 16),
    ("6800XT", 16),
    ("6900XT", 16),
    ("7600", 8),
    ("7600XT", 16),
    ("7700XT", 12),
    ("7800XT", 16),
    ("7900XT", 20),
    ("7900XTX", 24),
    ("9060XT", 16),
    ("9070", 16),
    ("9070XT", 16),
];

#[derive(Clone, Copy)]
enum Kind {
    Nvidia(CardModel),
    /// Of which only the size is known. It is taken to be NVIDIA's.
    Any,
    Radeon,
    /// Its memory is the host's.
    Apple,
}

#[derive(Clone)]
struct Card {
    name: String,
    kind: Kind,
    bytes: Option<u64>,
}

/// Cards that need not be there.
#[derive(Clone)]
pub(super) struct PlannedCards(Vec<Card>);

impl std::str::FromStr for PlannedCards {
    type Err = anyhow::Error;

    fn from_str(text: &str) -> Result<Self> {
        let mut cards = Vec::new();
        for item in text.split([',', '+']) {
            // The x of a Radeon's name follows a larger number.
            let counted = item.split_once(['x', '×']).and_then(|(count, card)| {
                Some((count.trim().parse().ok().filter(|&count| count < 1000)?, card))
            });
            let (count, card) = counted.unwrap_or((1, item));
            ensure!(
                count > 0 && cards.len() + count <= MOST_CARDS,
                "a rig has 1 to {MOST_CARDS} cards"
            );
            cards.extend(vec![Card::parse(card)?; count]);
        }
        Ok(Self(cards))
    }
}

/// Cards are sold by GiB under the name GB.
fn size(text: &str) -> Option<u64> {
    let text = text.trim().to_lowercase().replace("gb", "gib");
    text.parse::<ByteSize>().ok().filter(|_| text.ends_with("ib")).map(|size| size.as_u64())
}

impl Card {
    fn parse(text: &str) -> Result<Self> {
        if let Some(bytes) = size(text) {
            return Ok(Self {
                name: format!("a card of {}", human_bytes(bytes)),
                kind: Kind::Any,
                bytes: Some(bytes),
            });
        }
        let (name, bytes) = match text.split_once(':') {
            Some((name, bytes)) => (name, Some(size(bytes).context("a size is such as 16GiB")?)),
            None => (text, None),
        };
        let word = name.replace([' ', '-', '_'], "").to_uppercase();
        let makers = ["NVIDIA", "GEFORCE", "RTX", "AMD", "RADEON", "RX", "APPLE", "MAC"];
        let model = makers.iter().fold(&word[..], |word, maker| word.trim_start_matches(maker));
        let chip =
            ["PRO", "MAX", "ULTRA"].iter().fold(model, |model, tier| model.trim_end_matches(tier));
        let (name, kind, usual) = if let Some(card) =
            CARDS.into_iter().find(|it| it.name.eq_ignore_ascii_case(model))
        {
            (card.name.to_owned(), Kind::Nvidia(card), Some(card.memory_bytes))
        } else if let Some((name, gibibytes)) = RADEONS.into_iter().find(|&(name, _)| name == model)
        {
            (format!("Radeon {name}"), Kind::Radeon, Some(gibibytes * GIB))
        } else if word == "RADEON" {
            ("Radeon".to_owned(), Kind::Radeon, None)
        } else if matches!(chip.as_bytes(), [b'M', b'1'..=b'9']) || word == "APPLE" || word == "MAC"
        {
            (format!("Apple {model}").trim().to_owned(), Kind::Apple, None)
        } else {
            let (nvidia, radeons) =
                (CARDS.map(|it| it.name).join(", "), RADEONS.map(|it| it.0).join(", "));
            bail!(
                "expected COUNTxCARD, or several with commas between. A card is a size such as 12GiB, or one of these, \
                 perhaps with its size as in 4060Ti:16GiB: {nvidia}; {radeons}, radeon; M1 to M5Max, apple"
            );
        };
        Ok(Self { name, kind, bytes: bytes.or(usual) })
    }
}

impl PlannedCards {
    /// As their backend would describe them: CUDA if all are NVIDIA's, and else wgpu.
    pub(super) fn cards(&self, each: Option<u64>, host: Option<u64>) -> Result<Vec<Description>> {
        let is_cuda = self.0.iter().all(|card| matches!(card.kind, Kind::Nvidia(_) | Kind::Any));
        let describe = |Card { name, kind, bytes }: &Card| {
            let bytes = each.or(*bytes).or(host.filter(|_| matches!(kind, Kind::Apple)));
            let total = bytes.with_context(|| {
                format!("say how much memory the {name} has, with --device-memory")
            })?;
            let figures = if let Kind::Nvidia(card) = kind { *card } else { CARDS[0] };
            let CardModel { compute_capability, multiprocessors, shared_bytes, .. } = figures;
            let card = laguna_cuda::kernels::Card {
                compute_capability,
                multiprocessors,
                shared_bytes,
                has_watchdog: false,
            };
            let mut description = card.describe(name.clone(), total);
            if is_cuda {
                description.capabilities.fast =
                    laguna_cuda::wanted_paths(description.capabilities.fast)?;
            } else {
                (description.capabilities, description.tiling) =
                    (gpu::desktop(Tiling::NATIVE), Some(Tiling::NATIVE));
            }
            if matches!(kind, Kind::Apple) {
                // Metal's usual limit.
                description.memory =
                    Memory::Host(if total > 32 << 30 { total / 4 * 3 } else { total / 3 * 2 });
            }
            Ok(description)
        };
        self.0.iter().map(describe).collect()
    }
}
