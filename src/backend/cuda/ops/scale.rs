//! Element-wise factors, and DoRA's row lengths.

use anyhow::Result;

use crate::backend::cuda::Cuda;
use crate::backend::cuda::view::{GpuView, RawView, address_or_null, bytes_of, raw_or_absent};
use crate::backend::op::{Factor, Gains, RowLengths, Scale};
use crate::backend::{Dropout, Matrix};

/// The default is no dropout.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct RawMask {
    row_keys: u64,
    module_key: u32,
    threshold: u32,
}

impl RawMask {
    pub fn drops(self) -> bool {
        self.row_keys != 0
    }
}

/// Whichever is present, or else `constant`.
#[repr(C)]
#[derive(Default)]
struct RawFactors {
    magnitudes: u64,
    lengths: u64,
    mask: RawMask,
    dropped: f32,
    kept: f32,
    positions: u64,
    interval: u32,
    beta: f32,
    soft_cap: f32,
    constant: f32,
}

impl Cuda {
    pub(super) fn mask(&self, dropout: Option<Dropout>) -> Result<RawMask> {
        let Some(dropout) = dropout else { return Ok(RawMask::default()) };
        Ok(RawMask {
            row_keys: self.view(dropout.row_keys)?.address,
            module_key: dropout.module_key,
            threshold: dropout.threshold().into(),
        })
    }

    pub(super) fn scale(&mut self, op: Scale) -> Result<()> {
        let mut factors = RawFactors { constant: 1.0, ..RawFactors::default() };
        match op.factor {
            Factor::Constant(constant) => factors.constant = constant,
            Factor::Position { positions, beta, interval } => {
                factors = RawFactors {
                    positions: self.view(positions)?.address,
                    beta,
                    interval,
                    ..factors
                };
            }
            Factor::SoftCap(cap) => factors.soft_cap = cap,
            Factor::Gains(gains) => {
                factors.magnitudes = self.view(gains.magnitudes.value)?.address;
                factors.lengths = self.view(gains.lengths)?.address;
            }
            Factor::One | Factor::Dropout(_) | Factor::Remainder(_) => {}
        }
        if let Some((dropout, [dropped, kept])) = op.factor.mask() {
            factors = RawFactors { mask: self.mask(Some(dropout))?, dropped, kept, ..factors };
        }
        let bias = raw_or_absent(self.optional(op.bias)?);
        let addend = self.optional(op.addend)?;
        self.scale_by(self.view(op.x)?, factors, bias, addend, self.view(op.y)?)
    }

    /// `y = mask(x) + addend`, without the dropout's gain.
    pub(super) fn apply_mask(
        &mut self,
        x: GpuView,
        mask: RawMask,
        addend: Option<GpuView>,
        y: GpuView,
    ) -> Result<()> {
        let factors = RawFactors { mask, kept: 1.0, constant: 1.0, ..RawFactors::default() };
        self.scale_by(x, factors, RawView::default(), addend, y)
    }

    fn scale_by(
        &mut self,
        x: GpuView,
        factors: RawFactors,
        bias: RawView,
        addend: Option<GpuView>,
        y: GpuView,
    ) -> Result<()> {
        let bytes = bytes_of([Some(x), addend, Some(y)]);
        self.launch(
            self.kernel("scale")?.cells(y.rows, y.cols).moving(bytes),
            &[&x.raw(), &factors, &bias, &raw_or_absent(addend), &y.raw(), &y.cols],
        )
    }

    pub(super) fn scale_backward(&mut self, gains: Gains, x: Matrix, dy: Matrix) -> Result<()> {
        self.launch(
            self.kernel("scale_backward")?.tiles(x.cols, 1).moving(3 * self.view(x)?.bytes()),
            &[
                &self.view(x)?.raw(),
                &self.view(dy)?.raw(),
                &self.view(gains.magnitudes.value)?.address,
                &self.view(gains.lengths)?.address,
                &address_or_null(self.optional(gains.magnitudes.gradient)?),
                &x.rows,
                &x.cols,
            ],
        )
    }

    pub(super) fn row_lengths(&mut self, op: RowLengths) -> Result<()> {
        let RowLengths { x, growth, lengths } = op;
        self.launch(
            self.kernel("row_lengths")?.tiles(x.rows, 1),
            &[
                &self.view(x)?.raw(),
                &address_or_null(self.optional(growth.map(|growth| growth.start))?),
                &raw_or_absent(self.optional(growth.map(|growth| growth.across))?),
                &growth.map_or(0.0, |growth| growth.scale),
                &self.view(lengths)?.address,
                &x.rows,
                &x.cols,
            ],
        )
    }
}
