//! The gradient's norm, and AdamW with its moments on the device or streamed from the host.

use anyhow::Result;

use crate::backend::Matrix;
use crate::backend::cuda::Cuda;
use crate::backend::cuda::driver::{CudaEvent, Driver, Stream};
use crate::backend::cuda::view::{GpuView, bytes_of, raw_or_absent};
use crate::backend::op::AdamW;

const MOST_PARTIAL_SUMS: usize = 1024;

/// In elements. Pages borrow the scratch buffer, which is idle during an update.
const LARGEST_PAGE: usize = 2 << 20;
pub const LEAST_SCRATCH_BYTES: usize = 64 << 10;

/// The streams that fill one slot of pages while the other is updated and written back.
pub struct Pager {
    inbound: Stream,
    outbound: Stream,
    /// Passes a page from one stream to the next.
    handover: CudaEvent,
    /// For each slot, the end of its write-back.
    vacated: [CudaEvent; 2],
}

impl Pager {
    pub fn new(driver: &'static Driver) -> Result<Self> {
        Ok(Self {
            inbound: Stream::new(driver)?,
            outbound: Stream::new(driver)?,
            handover: CudaEvent::new(driver)?,
            vacated: [CudaEvent::new(driver)?, CudaEvent::new(driver)?],
        })
    }

    fn order(&self, earlier: &Stream, later: &Stream) -> Result<()> {
        earlier.record(&self.handover)?;
        later.wait(&self.handover)
    }
}

impl Cuda {
    pub(super) fn sum_squares(&mut self, x: Matrix, sum: Matrix) -> Result<()> {
        let (x, sum) = (self.view(x)?, self.view(sum)?);
        let kernel = self.kernel("sum_squares")?;
        let blocks = x.cols.div_ceil(4096).min(MOST_PARTIAL_SUMS);
        let partial = self.in_scratch(|bump| bump.floats(blocks))?.address;
        self.launch(
            kernel.blocks(blocks, 1).moving(x.bytes()),
            &[&x.address, &x.cols, &1i32, &partial],
        )?;
        self.launch(
            kernel.blocks(1, 1).moving(4 * blocks),
            &[&partial, &blocks, &0i32, &sum.address],
        )
    }

    pub(super) fn adamw(&mut self, op: AdamW) -> Result<()> {
        let matrices = [op.first_moments, op.second_moments];
        let moments = [self.view(matrices[0])?, self.view(matrices[1])?];
        let paged: Vec<usize> = (0..2)
            .filter(|&index| self.memory(matrices[index].buffer).is_ok_and(|memory| memory.on_host))
            .collect();
        if paged.is_empty() {
            return self.update(op, 0, moments);
        }

        // At least four pages, so that copies in both directions overlap.
        let length = op.parameters.cols;
        let fitting = self.scratch_capacity().max(LEAST_SCRATCH_BYTES) / 16 / 64 * 64;
        let page = length.div_ceil(4).next_multiple_of(64).min(fitting).min(LARGEST_PAGE);
        let slots =
            self.in_scratch(|bump| [(); 2].map(|()| [(); 2].map(|()| bump.floats(page))))?;
        self.pager.order(&self.stream, &self.pager.inbound)?;
        for (number, first) in (0..length).step_by(page).enumerate() {
            let slot = number % 2;
            let count = page.min(length - first);
            let homes = moments.map(|moment| moment.slice_cols(first, count));
            let mut resident = homes;
            if number >= 2 {
                self.pager.inbound.wait(&self.pager.vacated[slot])?;
            }
            for &index in &paged {
                resident[index] = slots[slot][index].slice_cols(0, count);
                let (to, from) = (resident[index].address, homes[index].address as *const u8);
                // SAFETY: the host touches pinned buffers only once the main stream is idle.
                unsafe { self.pager.inbound.copy_in(to, from, 4 * count)? };
            }
            self.pager.order(&self.pager.inbound, &self.stream)?;
            self.update(op, first, resident)?;
            self.pager.order(&self.stream, &self.pager.outbound)?;
            for &index in &paged {
                let (to, from) = (homes[index].address as *mut u8, resident[index].address);
                // SAFETY: as above, and the main stream waits for these copies below.
                unsafe { self.pager.outbound.copy_out(to, from, 4 * count)? };
            }
            self.pager.outbound.record(&self.pager.vacated[slot])?;
        }
        self.pager.order(&self.pager.outbound, &self.stream)
    }

    /// Updates the parameters from `first` on that `moments` belong to.
    fn update(&mut self, op: AdamW, first: usize, moments: [GpuView; 2]) -> Result<()> {
        let count = moments[0].cols;
        let rounded = self.optional(op.rounded)?.map(|rounded| rounded.slice_cols(first, count));
        // The gradients are read, and the parameters and both moments also written.
        let bytes = 7 * moments[0].bytes() + bytes_of([rounded]);
        self.launch(
            self.kernel("adamw")?.cells(1, count).moving(bytes),
            &[
                &self.view(op.parameters)?.offset(first),
                &self.view(op.gradients)?.offset(first),
                &moments[0].address,
                &moments[1].address,
                &raw_or_absent(rounded),
                &count,
                &op.coefficients,
            ],
        )
    }
}
