//! The names under which pages are found again.

use std::hash::{BuildHasher, RandomState};

use super::PAGE;

/// Stands for a salt and all the tokens up to the end of a page.
pub(super) type PrefixHash = u128;

/// The keys are random, so that no prompt can be made to collide.
pub(super) type Hashers = [RandomState; 2];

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
    pub(super) fn extend(&mut self, hashers: &Hashers, tokens: &[u32]) {
        for page in tokens.chunks_exact(PAGE).skip(self.hashes.len()) {
            let before = self.hashes.last().ok_or(&self.salt);
            let [high, low] = hashers.each_ref().map(|hasher| hasher.hash_one((before, page)));
            self.hashes.push(PrefixHash::from(high) << 64 | PrefixHash::from(low));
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
