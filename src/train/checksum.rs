//! Checksums of what a device holds.

use anyhow::{Context, Result};
use crc_fast::{CrcAlgorithm, Digest};

use crate::backend::{DType, Device, Matrix};

/// Reads contiguous views back a piece at a time. A CRC finds a fault as surely as a cryptographic
/// hash, and costs less than the copy.
pub fn hash_views(device: &mut Device, views: &[Matrix]) -> Result<u64> {
    const PIECE_BYTES: usize = 4 << 20;
    let mut hasher = Digest::new(CrcAlgorithm::Crc64Nvme);
    let mut piece = vec![0u8; PIECE_BYTES];
    for view in views {
        let range = view.byte_range();
        for offset in range.clone().step_by(PIECE_BYTES) {
            let cols = PIECE_BYTES.min(range.end - offset);
            let bytes = Matrix { offset, rows: 1, cols, stride: cols, dtype: DType::U8, ..*view };
            let read = device.download_into(bytes, &mut piece[..cols]);
            read.context("cannot read the device's memory")?;
            hasher.update(&piece[..cols]);
        }
    }
    Ok(hasher.finalize())
}
