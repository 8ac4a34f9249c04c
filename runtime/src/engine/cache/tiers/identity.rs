//! All that a cached bit depends on, beside its tokens. Pages on disk outlive the process, and are
//! found again only by an engine that is the same in all of it.

use std::fs::File;
use std::io::{self, Read};

use laguna_compiler::Options;
use laguna_compiler::format::Format;
use laguna_device::Description;
use sha2::{Digest, Sha256};
use twox_hash::XxHash3_128;

use crate::Blueprint;
use crate::engine::cache::Root;

/// All of it but the weights, which are known only once they have been read.
pub(in crate::engine) struct Identity(Sha256);

impl Identity {
    /// `cards` are those of the layout.
    pub(in crate::engine) fn new(
        blueprint: &Blueprint,
        formats: &[Format],
        options: &Options,
        cards: &[Description],
    ) -> io::Result<Self> {
        let Options {
            fuse,
            layout,
            cache_element,
            rounded,
            round_inputs,
            offload,
            // These follow the free memory. They change a row's rounding no more than a cache hit does.
            max_model_len: _,
            pages: _,
            max_sequences: _,
            decode_rows: _,
            prefill_rows: _,
            overlapped: _,
            usual_drafts: _,
            inspect: _,
        } = options;
        let cards: Vec<_> = cards.iter().map(|it| (&it.name, it.capabilities, it.tiling)).collect();
        let model = (&blueprint.config, &blueprint.drafter, formats);
        let way = (fuse, layout, cache_element, rounded, round_inputs, offload.cpu_computes, cards);
        let build = (env!("CARGO_PKG_VERSION"), program_digest()?);
        Ok(Self(Sha256::new_with_prefix(format!("{build:?} {model:?} {way:?}"))))
    }

    pub(in crate::engine) fn with_weights(self, digest: u128) -> Root {
        self.0.chain_update(digest.to_le_bytes()).finalize().into()
    }
}

/// Builds with one version number may have different kernels.
fn program_digest() -> io::Result<u128> {
    let (mut file, mut hasher) = (File::open(std::env::current_exe()?)?, XxHash3_128::new());
    let mut piece = vec![0; 1 << 20];
    while let length @ 1.. = file.read(&mut piece)? {
        hasher.write(&piece[..length]);
    }
    Ok(hasher.finish_128())
}
