//! Describes a matrix to Hopper's tensor copy engine (TMA).

use std::ffi::{c_uint, c_void};

use anyhow::Result;

use super::driver::Driver;
use super::view::GpuView;

/// `TensorMap` of `kernels/hopper.cuh`, which is the driver's `CUtensorMap`.
#[repr(C, align(64))]
#[derive(Clone, Copy, Default)]
pub struct TensorMap([u64; 16]);

impl TensorMap {
    /// For the boxes of `request_box`. The view has a 16-bit type, and rows aligned to 16 bytes.
    pub fn new(driver: &Driver, view: GpuView) -> Result<Self> {
        const UINT16: c_uint = 1;
        const NOT_INTERLEAVED: c_uint = 0;
        const SWIZZLE_128B: c_uint = 3;
        const L2_PROMOTION_128B: c_uint = 2;
        const ZERO_FILL: c_uint = 0;
        const BOX_EXTENTS: [u32; 2] = [64, 64];
        const ELEMENT_STEPS: [u32; 2] = [1, 1];
        let mut map = Self::default();
        let extents = [view.cols as u64, view.rows as u64];
        let row_bytes = 2 * view.stride as u64;
        // SAFETY: the map is aligned, and each array is as long as two dimensions need.
        #[rustfmt::skip]
        let status = unsafe {
            (driver.cuTensorMapEncodeTiled)(
                &mut map.0, UINT16, 2, view.address as *mut c_void, extents.as_ptr(), &row_bytes,
                BOX_EXTENTS.as_ptr(), ELEMENT_STEPS.as_ptr(), NOT_INTERLEAVED, SWIZZLE_128B,
                L2_PROMOTION_128B, ZERO_FILL,
            )
        };
        driver.check("cuTensorMapEncodeTiled", status).map(|()| map)
    }
}
