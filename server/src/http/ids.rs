//! The ids of replies.

/// A name for a reply or a part of one, which no other has.
pub(super) fn new_id(prefix: &str) -> String {
    format!("{prefix}{:032x}", fastrand::u128(..))
}
