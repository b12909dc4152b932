//! Uploads through a ring of pinned memory, so that the host need not wait for the GPU.

use anyhow::Result;

use super::driver::{Allocation, CudaEvent, Driver, Stream};

const SEGMENTS: usize = 4;
const SEGMENT_BYTES: usize = 4 << 20;

pub struct Uploads {
    ring: Allocation,
    /// For each segment, the end of the copies that read it.
    emptied: Vec<CudaEvent>,
    /// Bytes of the ring taken since the stream was last idle.
    taken: usize,
}

impl Uploads {
    pub fn new(driver: &'static Driver) -> Result<Self> {
        let emptied = (0..SEGMENTS).map(|_| CudaEvent::new(driver)).collect::<Result<_>>()?;
        Ok(Self { ring: Allocation::pinned(driver, SEGMENTS * SEGMENT_BYTES)?, emptied, taken: 0 })
    }

    /// Waits only when the whole ring is still on its way.
    pub fn send(&mut self, stream: &Stream, mut to: u64, mut bytes: &[u8]) -> Result<()> {
        while !bytes.is_empty() {
            let emptied = &self.emptied[self.taken / SEGMENT_BYTES % SEGMENTS];
            let free = SEGMENT_BYTES - self.taken % SEGMENT_BYTES;
            if free == SEGMENT_BYTES && self.taken >= self.ring.bytes {
                emptied.synchronize()?;
            }
            let piece;
            (piece, bytes) = bytes.split_at(free.min(bytes.len()));
            let staged = self.ring.range(self.taken % self.ring.bytes, piece.len())? as *mut u8;
            // SAFETY: the range is in the ring, and no copy that is under way reads it.
            unsafe {
                staged.copy_from_nonoverlapping(piece.as_ptr(), piece.len());
                stream.copy_in(to, staged, piece.len())?;
            }
            to += piece.len() as u64;
            self.taken += piece.len().next_multiple_of(256);
            if self.taken.is_multiple_of(SEGMENT_BYTES) {
                stream.record(emptied)?;
            }
        }
        Ok(())
    }

    /// Waits for the stream, after which the whole ring is free.
    pub fn drain(&mut self, stream: &Stream) -> Result<()> {
        stream.synchronize()?;
        self.taken = 0;
        Ok(())
    }
}
