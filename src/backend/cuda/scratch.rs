//! Lays an operation's temporaries out in the one buffer that all operations share.

use super::view::GpuView;
use crate::backend::DType;

/// A bump allocator. A layout is a function of a `Bump`, so that the code that
/// uses the pieces also gives their size to the memory forecast.
pub struct Bump {
    next: u64,
}

impl Bump {
    pub fn at(address: u64) -> Self {
        Self { next: address }
    }

    pub fn measure<T>(layout: impl Fn(&mut Self) -> T) -> usize {
        let mut bump = Self::at(0);
        layout(&mut bump);
        bump.next as usize
    }

    /// Rows start on whole cache lines, which is what the fastest matrix products need.
    pub fn matrix(&mut self, rows: usize, cols: usize, dtype: DType) -> GpuView {
        let stride = cols.next_multiple_of(128 / dtype.bytes());
        let view = GpuView { address: self.next, rows, cols, stride, dtype };
        self.next += (rows * stride * dtype.bytes()).next_multiple_of(256) as u64;
        view
    }

    pub fn floats(&mut self, length: usize) -> GpuView {
        self.matrix(1, length, DType::F32)
    }
}
