//! How large the tiers below the card are.
#![allow(missing_docs, reason = "internal to laguna-rt")]

use std::path::PathBuf;

use laguna_compiler::human_bytes;
use laguna_compiler::step::PAGE;
use laguna_device::{Description, Memory};

use crate::Settings;

/// By default, the host tier takes half of the memory that is left, up to this. It holds 1.6 million
/// tokens of Laguna XS.
const MOST_HOST_BYTES: u64 = 64 << 30;

#[derive(Clone, Debug, Default)]
pub struct TierSizes {
    pub host_bytes: u64,
    pub disk_bytes: u64,
    pub folder: Option<PathBuf>,
}

impl TierSizes {
    /// In the user's folder. Only this is ours, so that may be any that has other uses.
    pub const FOLDER: &str = "laguna-rt-kv";

    /// For the `cards` of a layout, whose experts take `hosted_bytes` of the host's memory.
    pub fn new(settings: &Settings, cards: &[Description], hosted_bytes: u64) -> Self {
        if !settings.prefix_caching || cfg!(not(feature = "native")) {
            return Self::default();
        }
        let left = settings.usable_host_bytes().map(|bytes| bytes.saturating_sub(hosted_bytes));
        let sharers = if settings.cache_ram_is_per_card { cards.len() as u64 } else { 1 };
        let asked = settings.cache_ram.map(|bytes| bytes.saturating_mul(sharers));
        let is_in_host = cards.iter().all(|card| matches!(card.memory, Memory::Host(_)));
        let host_bytes = match (asked, left) {
            (Some(1..), _) if is_in_host => {
                tracing::info!(
                    "there is no host tier, as this device's cache is in host memory already; see --max-total-tokens"
                );
                0
            }
            (None, _) if is_in_host => 0,
            (None, left) => (left.unwrap_or(0) / 2).min(MOST_HOST_BYTES),
            (Some(asked), None) => asked,
            (Some(asked), Some(left)) => {
                if (left + 1..u64::MAX).contains(&asked) {
                    let [asked, left] = [asked, left].map(human_bytes);
                    tracing::warn!(
                        "the host tier is cut from {asked} to the {left} that the host has left"
                    );
                }
                asked.min(left)
            }
        };
        let folder = settings.cache_dir.clone();
        Self {
            host_bytes,
            disk_bytes: folder.as_ref().map_or(0, |_| settings.cache_dir_bytes),
            folder,
        }
    }

    /// The tokens that so many bytes hold, without their windows, given those of a page of each pool.
    pub fn tokens_in(bytes: u64, [full, sliding]: [usize; 2]) -> u64 {
        (bytes / if full > 0 { full } else { sliding.max(1) } as u64).saturating_mul(PAGE.into())
    }
}
