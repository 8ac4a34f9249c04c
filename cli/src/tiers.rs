//! The flags that keep the cache in host memory and on disk.

use std::path::PathBuf;

use anyhow::{Result, anyhow};
use bytesize::ByteSize;
use laguna_runtime::Settings;

use crate::offload::gibibytes;

#[derive(Clone, clap::Args)]
pub(crate) struct TierArgs {
    /// Host memory for cached prefixes that a card evicts, such as 16GiB. A plain number is MiB, 0 is none, and -1 is all that is left [default: half of what is left, up to 64GiB]
    #[arg(long, value_name = "SIZE", value_parser = cache_ram, allow_negative_numbers = true)]
    cache_ram: Option<u64>,
    /// The same in GiB for each card, unless --cache-ram is given
    #[arg(long, value_name = "GIB", value_parser = gibibytes, hide_short_help = true)]
    swap_space: Option<u64>,
    /// Keep cached prefixes in this folder too, so that they outlive a restart. Users' text can be recovered from it
    #[arg(long, value_name = "DIR")]
    cache_dir: Option<PathBuf>,
    /// The most that they take there
    #[arg(long, value_name = "SIZE", default_value = "64GiB", requires = "cache_dir", value_parser = size)]
    cache_dir_size: u64,
}

/// A plain number is MiB, as in llama-server.
fn size(text: &str) -> Result<u64> {
    let unit = if text.ends_with(|last: char| last.is_ascii_digit()) { "MiB" } else { "" };
    Ok(format!("{text}{unit}").parse::<ByteSize>().map_err(|error| anyhow!(error))?.as_u64())
}

fn cache_ram(text: &str) -> Result<u64> {
    if text == "-1" { Ok(u64::MAX) } else { size(text) }
}

impl TierArgs {
    pub(crate) fn apply(&self, settings: &mut Settings) {
        settings.cache_ram = self.cache_ram.or(self.swap_space);
        settings.cache_ram_is_per_card = self.cache_ram.is_none();
        settings.cache_dir.clone_from(&self.cache_dir);
        settings.cache_dir_bytes = self.cache_dir_size;
    }
}
