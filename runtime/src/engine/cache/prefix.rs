//! The names under which pages are found again.

use laguna_compiler::plan::Pool;
use sha2::{Digest, Sha256};

use super::PAGE;

/// Stands for a [`Root`], a salt and all the tokens up to the end of a page. It is SHA-256, so that
/// no prompt can be made to collide, and it is the same after a restart.
pub(super) type PrefixHash = [u8; 32];

/// Names a page in every tier.
pub(super) type Key = (Pool, PrefixHash);

/// Stands for all else that a page's bits depend on.
pub(in crate::engine) type Root = [u8; 32];

/// The hashes of a sequence's first pages. They outlive its pages, so none is computed twice.
#[derive(Default)]
pub(in crate::engine) struct Prefix {
    salt: Option<String>,
    pub(super) hashes: Vec<PrefixHash>,
}

impl Prefix {
    pub(in crate::engine) fn salted(salt: Option<String>) -> Self {
        Self { salt, hashes: Vec::new() }
    }

    /// Hashes the whole pages of `tokens` that it has not seen.
    pub(super) fn extend(&mut self, root: &Root, tokens: &[u32]) {
        for page in tokens.chunks_exact(PAGE).skip(self.hashes.len()) {
            let before = self.hashes.last().copied().unwrap_or_else(|| {
                // At a fixed length that no page has, a salt cannot be chosen to pass for one.
                let salt = self.salt.as_deref().map(Sha256::digest).unwrap_or_default();
                Sha256::new_with_prefix(root).chain_update(salt).finalize().into()
            });
            let hasher = Sha256::new_with_prefix(before).chain_update(bytemuck::cast_slice(page));
            self.hashes.push(hasher.finalize().into());
        }
    }

    /// The positions, in whole pages, that two sequences are known to start with alike.
    pub(in crate::engine) fn shared_with(&self, other: &Self) -> usize {
        // A hash covers all the pages before it, so those that agree come first.
        let (mut shared, mut differs) = (0, self.hashes.len().min(other.hashes.len()));
        while shared < differs {
            let middle = shared.midpoint(differs);
            if self.hashes[middle] == other.hashes[middle] {
                shared = middle + 1;
            } else {
                differs = middle;
            }
        }
        shared * PAGE
    }
}
