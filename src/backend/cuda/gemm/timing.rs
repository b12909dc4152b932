//! Times algorithms on a product's own operands, and leaves its inputs as they were.

use anyhow::Result;

use crate::backend::Backend;
use crate::backend::cuda::Cuda;
use crate::backend::cuda::cublas::{Algorithm, GemmShape, Workspace};
use crate::backend::cuda::driver::CudaEvent;
use crate::backend::cuda::view::{Gemm, GpuView};

/// After one that loads the kernels. The algorithms take turns, because the clock drifts with the
/// card's temperature and power.
const ROUNDS: usize = 3;
/// A product in place is timed on as many rows as make this much, which the host keeps meanwhile.
const MOST_KEPT_BYTES: usize = 256 << 20;

impl Cuda {
    pub(super) fn faster_than_the_first(
        &mut self,
        algorithms: &[Algorithm],
        product: Gemm,
        workspace: Workspace,
    ) -> Result<Option<Algorithm>> {
        let Gemm { c, d, .. } = product;
        let row_bytes = d.cols * d.dtype.bytes();
        if algorithms.len() < 2 || row_bytes > workspace.bytes {
            return Ok(None);
        }
        if c.is_none_or(|c| c.address != d.address) {
            return self.time_algorithms(algorithms, product, workspace);
        }
        let rows = d.rows.min(MOST_KEPT_BYTES / row_bytes);
        let product = product.part([(0, rows), (0, product.depth()), (0, d.cols)]);
        // Rows pass through the workspace, where they lie without gaps.
        let at_a_time = workspace.bytes / row_bytes;
        let mut kept = Vec::new();
        for first in (0..rows).step_by(at_a_time) {
            let piece = d.slice_rows(first, at_a_time.min(rows - first));
            let packed = GpuView { address: workspace.address, stride: d.cols, ..piece };
            let mut bytes = vec![0; piece.rows * row_bytes];
            self.convert(Some(piece), packed)?;
            self.fetch(packed.address, &mut bytes)?;
            kept.push((piece, packed, bytes));
        }
        let faster = self.time_algorithms(algorithms, product, workspace)?;
        for (piece, packed, bytes) in kept {
            self.uploads.send(&self.stream, packed.address, &bytes)?;
            self.convert(Some(packed), piece)?;
        }
        Ok(faster)
    }

    fn time_algorithms(
        &mut self,
        algorithms: &[Algorithm],
        product: Gemm,
        workspace: Workspace,
    ) -> Result<Option<Algorithm>> {
        let problem = self.cublas.problem(GemmShape::new(product, workspace))?;
        let mut candidates = Vec::from_iter(algorithms.iter().enumerate());
        candidates.retain(|(_, algorithm)| self.cublas.accepts(&problem, algorithm));
        let mut timings = Vec::new();
        for round in 0..=ROUNDS {
            for &(index, algorithm) in &candidates {
                let start = CudaEvent::stamp(&self.stream)?;
                let ran = self.cublas.run(&problem, algorithm, product, workspace, &self.stream)?;
                if ran && round > 0 {
                    timings.push((index, start, CudaEvent::stamp(&self.stream)?));
                }
            }
        }
        self.synchronize()?;
        let mut best = (f64::INFINITY, 0);
        for (index, start, end) in timings {
            let seconds = end.seconds_since(&start)?;
            if seconds < best.0 {
                best = (seconds, index);
            }
        }
        Ok((best.1 > 0).then(|| algorithms[best.1]))
    }
}
