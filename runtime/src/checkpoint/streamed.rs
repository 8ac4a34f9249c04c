//! Files that cannot be mapped and may not fit in memory, as in a browser.

use std::io;
use std::ops::Range;

/// Above any real header, which is mostly a vocabulary.
const LONGEST_HEADER: u64 = 256 << 20;

/// A file that is read a piece at a time.
pub trait StreamedFile: Send + Sync {
    /// Without a folder.
    fn name(&self) -> &str;

    /// In bytes.
    fn size(&self) -> u64;

    /// All of `range`, which lies within the file.
    fn read(&self, range: Range<u64>) -> io::Result<Vec<u8>>;
}

/// Ever more of the start, until that is enough or there is no more.
pub(super) fn read_start(
    file: &dyn StreamedFile,
    is_enough: impl Fn(&[u8]) -> bool,
) -> io::Result<Vec<u8>> {
    let (most, mut length) = (file.size().min(LONGEST_HEADER), 1 << 20);
    loop {
        let start = file.read(0..most.min(length))?;
        if length >= most || is_enough(&start) {
            return Ok(start);
        }
        length *= 4;
    }
}
