//! Quantisation to NF4 and back.

use anyhow::Result;

use crate::backend::Matrix;
use crate::backend::cuda::Cuda;
use crate::backend::cuda::kernels::{Jobs, MOST_JOBS};
use crate::backend::cuda::view::{GpuView, RawView};
use crate::backend::nf4::{LEVELS, Nf4Weight, Scales, upper_bounds};

#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct RawQuantized {
    codes: u64,
    scales: u64,
    scale_codes: u64,
    scale_map: u64,
    scale_offset: f32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct Dequantization {
    weight: RawQuantized,
    y: RawView,
    runs: u32,
    runs_per_row: u32,
}

impl Cuda {
    pub(super) fn quantize(&mut self, x: Matrix, codes: Matrix, maxima: Matrix) -> Result<()> {
        let (x, codes, maxima) = (self.view(x)?, self.view(codes)?, self.view(maxima)?);
        self.launch(
            self.kernel("quantize")?.tiles(x.cols, 1),
            &[&x.raw(), &x.cols, &upper_bounds(), &codes.address, &maxima.address],
        )
    }

    /// Writes each weight to its view, as many as can be in one launch.
    pub(super) fn dequantize(&mut self, weights: &[(Nf4Weight, GpuView)]) -> Result<()> {
        let mut jobs = Vec::new();
        for &(weight, y) in weights {
            let weight = self.quantized(weight)?;
            let runs = y.rows * y.cols / 8;
            if y.cols.is_multiple_of(8) && weight.codes.is_multiple_of(4) && runs < 1 << 31 {
                let (runs, runs_per_row) = (runs as u32, y.cols as u32 / 8);
                jobs.push(Dequantization { weight, y: y.raw(), runs, runs_per_row });
            } else {
                let grid = self.kernel("dequantize_unaligned")?.cells(y.rows, y.cols);
                self.launch(grid, &[&weight, &LEVELS, &y.cols, &y.raw()])?;
            }
        }
        for jobs in jobs.chunks(MOST_JOBS) {
            let runs = jobs.iter().fold(0, |most, job| most.max(job.runs as usize));
            // A run is 8 weights, from 4 bytes of codes.
            let bytes =
                jobs.iter().map(|job| job.runs as usize * (4 + 8 * weights[0].1.dtype.bytes()));
            let grid = self.kernel("dequantize")?.tiles(runs, jobs.len()).moving(bytes.sum());
            self.launch(grid, &[&Jobs::<_>::new(jobs), &LEVELS])?;
        }
        Ok(())
    }

    pub(super) fn quantized(&self, weight: Nf4Weight) -> Result<RawQuantized> {
        let address = |matrix| self.view(matrix).map(|view| view.address);
        let codes = address(weight.codes)?;
        Ok(match weight.scales {
            Scales::Plain(scales) => {
                RawQuantized { codes, scales: address(scales)?, ..Default::default() }
            }
            Scales::Nested { codes: scale_codes, group_scales, map, offset } => RawQuantized {
                codes,
                scales: address(group_scales)?,
                scale_codes: address(scale_codes)?,
                scale_map: address(map)?,
                scale_offset: offset,
            },
        })
    }
}
