//! Memory on a card, and host memory that cards can reach.

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::AtomicU32;

use cudarc::driver::sys;

use super::{Address, Context, Handle, Stream};
use crate::Result;

/// Memory on a card.
pub(crate) struct Buffer {
    context: Arc<Context>,
    /// Zero if it is empty.
    address: Address,
    pub bytes: u64,
}

impl Buffer {
    pub(crate) fn zeroed(stream: &Stream, bytes: u64) -> Result<Self> {
        let context = &stream.context;
        let mut buffer = Self { context: Arc::clone(context), address: 0, bytes };
        if bytes > 0 {
            // SAFETY: the pointer is to a live integer.
            context.call("allocating", || unsafe {
                sys::cuMemAlloc_v2(&mut buffer.address, bytes as usize)
            })?;
            // SAFETY: the range has just been allocated.
            context.call("clearing memory", || unsafe {
                sys::cuMemsetD8Async(buffer.address, 0, bytes as usize, stream.raw.0)
            })?;
        }
        Ok(buffer)
    }

    /// Where `bytes` bytes at `offset` are.
    pub(crate) fn at(&self, offset: u64, bytes: usize) -> Address {
        assert!(offset + bytes as u64 <= self.bytes, "the range lies outside its buffer");
        self.address + offset
    }
}

impl Drop for Buffer {
    fn drop(&mut self) {
        if self.address != 0 {
            // SAFETY: the address is ours.
            self.context.release(|| unsafe { sys::cuMemFree_v2(self.address) });
        }
    }
}

/// Words of host memory that every card can copy to and from while the host goes on, and that its
/// kernels can address.
pub(crate) struct Pinned {
    context: Arc<Context>,
    start: Handle<*mut u32>,
    words: usize,
}

impl Pinned {
    pub(crate) fn new(stream: &Stream, words: usize) -> Result<Self> {
        let (mut start, flags) =
            (null_mut(), sys::CU_MEMHOSTALLOC_PORTABLE | sys::CU_MEMHOSTALLOC_DEVICEMAP);
        // SAFETY: the pointer is to a live one.
        stream.context.call("pinning host memory", || unsafe {
            sys::cuMemHostAlloc(&mut start, 4 * words.max(1), flags)
        })?;
        Ok(Self { context: Arc::clone(&stream.context), start: Handle(start.cast()), words })
    }

    pub(crate) fn zeroed(stream: &Stream, words: usize) -> Result<Self> {
        let pinned = Self::new(stream, words)?;
        // SAFETY: the range has just been allocated.
        unsafe { pinned.start.0.write_bytes(0, words) };
        Ok(pinned)
    }

    /// For kernels. Cards and a 64-bit host have one address space.
    pub(crate) fn address(&self, offset: usize, words: usize) -> Address {
        self.at(offset, words) as Address
    }

    /// Its first word, which kernels may read and write at the same time.
    pub(crate) fn first_word(&self) -> &AtomicU32 {
        // SAFETY: the word is aligned and lives as long as this, and its owner uses it in no other way.
        unsafe { AtomicU32::from_ptr(self.at(0, 1)) }
    }

    pub(crate) fn words(&self) -> usize {
        self.words
    }

    pub(super) fn at(&self, offset: usize, words: usize) -> *mut u32 {
        assert!(offset + words <= self.words, "the range lies outside the staging memory");
        self.start.0.wrapping_add(offset)
    }

    pub(crate) fn write(&mut self, offset: usize, words: &[u32]) {
        self.write_bytes(offset, bytemuck::cast_slice(words));
    }

    /// `offset` counts words.
    pub(crate) fn write_bytes(&mut self, offset: usize, bytes: &[u8]) {
        let to = self.at(offset, bytes.len().div_ceil(4)).cast::<u8>();
        // SAFETY: the range is checked, and no slice of this memory is lent out meanwhile.
        unsafe { to.copy_from_nonoverlapping(bytes.as_ptr(), bytes.len()) }
    }

    /// For memory that was made [zeroed](Self::zeroed), while no card is using it.
    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        // SAFETY: the range is its own, and the borrow keeps new work from being given it.
        unsafe { std::slice::from_raw_parts_mut(self.start.0.cast(), 4 * self.words) }
    }

    /// Words that a card has written.
    pub(crate) fn read(&self, offset: usize, words: usize) -> Vec<u32> {
        // SAFETY: the range is checked, and the copy into it is done.
        unsafe { std::slice::from_raw_parts(self.at(offset, words), words) }.to_vec()
    }
}

impl Drop for Pinned {
    fn drop(&mut self) {
        // SAFETY: the memory is ours.
        self.context.release(|| unsafe { sys::cuMemFreeHost(self.start.0.cast()) });
    }
}
