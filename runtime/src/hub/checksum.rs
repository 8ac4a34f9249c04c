//! The hashes by which the hub lists files, and by which its cache names them.

use std::fmt;
use std::io::{self, Write};

use ring::digest::{Context, SHA1_FOR_LEGACY_USE_ONLY, SHA256};

/// In lower-case hexadecimal, so that it is safe as a file's name.
#[derive(Clone, PartialEq)]
pub(super) enum Checksum {
    /// Of a small file, which lies in git itself.
    GitBlob(String),
    /// Of a large file, which lies in Git LFS or Xet.
    Sha256(String),
}

/// Takes a file's bytes in order.
pub(super) struct Hasher<'a> {
    expected: &'a Checksum,
    context: Context,
}

impl Checksum {
    pub(super) fn parse(text: &str) -> Option<Self> {
        match text.len() {
            40 if is_hex(text) => Some(Self::GitBlob(text.to_owned())),
            64 if is_hex(text) => Some(Self::Sha256(text.to_owned())),
            _ => None,
        }
    }

    pub(super) fn as_str(&self) -> &str {
        let (Self::GitBlob(text) | Self::Sha256(text)) = self;
        text
    }

    pub(super) fn is_of_large_file(&self) -> bool {
        matches!(self, Self::Sha256(_))
    }

    /// Whether no file can have both. Checksums of two kinds say nothing of each other.
    pub(super) fn contradicts(&self, other: &Self) -> bool {
        self.is_of_large_file() == other.is_of_large_file() && self != other
    }

    /// For a file of `size` bytes.
    pub(super) fn hasher(&self, size: u64) -> Hasher<'_> {
        let context = match self {
            Self::Sha256(_) => Context::new(&SHA256),
            Self::GitBlob(_) => {
                let mut context = Context::new(&SHA1_FOR_LEGACY_USE_ONLY);
                context.update(format!("blob {size}\0").as_bytes());
                context
            }
        };
        Hasher { expected: self, context }
    }
}

impl fmt::Display for Checksum {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let kind = if self.is_of_large_file() { "SHA-256" } else { "git blob id" };
        write!(f, "{kind} {}", self.as_str())
    }
}

impl Hasher<'_> {
    pub(super) fn matches(self) -> bool {
        let digest = self.context.finish();
        let found: String = digest.as_ref().iter().map(|byte| format!("{byte:02x}")).collect();
        found == self.expected.as_str()
    }
}

impl Write for Hasher<'_> {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        self.context.update(bytes);
        Ok(bytes.len())
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

pub(super) fn is_hex(text: &str) -> bool {
    !text.is_empty() && text.bytes().all(|byte| matches!(byte, b'0'..=b'9' | b'a'..=b'f'))
}
