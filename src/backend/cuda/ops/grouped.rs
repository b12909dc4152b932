//! The experts' projections. Each product is one launch for all experts, whatever the routing.
//!
//! With `saved` holding `h = scale · x Aᵀ`:
//!
//! ```text
//! y = x Wᵀ + h Bᵀ      dh = scale · dy B      dB = dyᵀ h      dA = dhᵀ x      dx = dy W + dh A
//! ```

use anyhow::{Result, ensure};

use super::nf4::RawQuantized;
use crate::backend::cuda::Cuda;
use crate::backend::cuda::manifest::{Kernel, type_name};
use crate::backend::cuda::scratch::Bump;
use crate::backend::cuda::view::{GpuView, RawView};
use crate::backend::nf4::LEVELS;
use crate::backend::op::ExpertWeights::{self, Dense, Nf4};
use crate::backend::op::GroupedLinear;
use crate::backend::{DType, Extents, Matrix};

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct RawStack {
    dense: RawView,
    quantized: RawQuantized,
    scale_offsets: u64,
    matrix_rows: u32,
    cols: u32,
}

#[repr(C)]
struct RawExperts {
    offsets: u64,
    count: u32,
    rows: u32,
}

#[repr(C)]
#[derive(Clone, Copy, Default)]
struct RawTerm {
    x: RawView,
    weights: RawStack,
    depth: u32,
}

#[repr(C)]
struct GroupedProduct {
    experts: RawExperts,
    terms: [RawTerm; 2],
    y: RawView,
    term_count: u32,
    cols: u32,
    scale: f32,
    levels: [f32; 16],
}

#[repr(C)]
struct GroupedGradient {
    experts: RawExperts,
    outputs: RawView,
    inputs: RawView,
    gradient: RawView,
    rows: u32,
    cols: u32,
}

/// The kernel that multiplies by transposed weights, and the one that takes them as they lie.
const FORWARD: &str = "grouped_forward";
const BACKWARD: &str = "grouped_backward";

/// Of `dh`.
pub fn scratch_bytes(extents: &Extents) -> usize {
    extents.experts.map_or(0, |shape| {
        let rows = extents.tokens * shape.per_token;
        Bump::measure(|bump| bump.matrix(rows, shape.rank, extents.dtype))
    })
}

impl Cuda {
    pub(super) fn grouped(&mut self, op: GroupedLinear, y: Option<Matrix>) -> Result<()> {
        let x = self.view(op.x)?;
        let mut terms = vec![(x, op.weights)];
        if let Some((adapter, saved)) = op.adapter {
            let saved = self.view(saved)?;
            self.grouped_product(FORWARD, op, &[(x, Dense(adapter.a))], adapter.scale, saved)?;
            terms.push((saved, Dense(adapter.b)));
        }
        let Some(y) = self.optional(y)? else { return Ok(()) };
        self.grouped_product(FORWARD, op, &terms, 1.0, y)
    }

    pub(super) fn grouped_backward(
        &mut self,
        op: GroupedLinear,
        dy: Matrix,
        dx: Matrix,
    ) -> Result<()> {
        let [x, dy] = [self.view(op.x)?, self.view(dy)?];
        let mut terms = vec![(dy, op.weights)];
        self.grouped_gradient(op, [dy, x], op.weights.gradient())?;
        if let Some((adapter, saved)) = op.adapter {
            let dh = self.in_scratch(|bump| bump.matrix(x.rows, adapter.rank(), x.dtype))?;
            self.grouped_product(BACKWARD, op, &[(dy, Dense(adapter.b))], adapter.scale, dh)?;
            self.grouped_gradient(op, [dy, self.view(saved)?], adapter.b.gradient)?;
            self.grouped_gradient(op, [dh, x], adapter.a.gradient)?;
            terms.push((dh, Dense(adapter.a)));
        }
        self.grouped_product(BACKWARD, op, &terms, 1.0, self.view(dx)?)
    }

    fn grouped_product(
        &mut self,
        kernel: &str,
        op: GroupedLinear,
        factors: &[(GpuView, ExpertWeights)],
        scale: f32,
        y: GpuView,
    ) -> Result<()> {
        let mut terms = [RawTerm::default(); 2];
        for (term, &(x, weights)) in terms.iter_mut().zip(factors) {
            *term = RawTerm { x: x.raw(), weights: self.stack(weights)?, depth: x.cols as u32 };
        }
        let operands = GroupedProduct {
            experts: self.experts(op)?,
            terms,
            y: y.raw(),
            term_count: factors.len() as u32,
            cols: y.cols as u32,
            scale,
            levels: LEVELS,
        };
        let kernel = self.grouped_kernel(kernel, y.dtype)?;
        let slots = y.rows / kernel.tile + op.experts();
        let depth: usize = factors.iter().map(|(x, _)| x.cols).sum();
        let flops = 2.0 * (y.rows * y.cols * depth) as f64;
        self.launch(kernel.tiles(y.cols, slots).computing(flops), &[&operands])
    }

    fn grouped_gradient(
        &mut self,
        op: GroupedLinear,
        [outputs, inputs]: [GpuView; 2],
        gradient: Option<Matrix>,
    ) -> Result<()> {
        let Some(gradient) = self.optional(gradient)? else { return Ok(()) };
        let operands = GroupedGradient {
            experts: self.experts(op)?,
            outputs: outputs.raw(),
            inputs: inputs.raw(),
            gradient: gradient.raw(),
            rows: outputs.cols as u32,
            cols: inputs.cols as u32,
        };
        let kernel = self.grouped_kernel("grouped_gradient", op.x.dtype)?;
        let tiles = outputs.cols.div_ceil(kernel.tile) * inputs.cols.div_ceil(kernel.tile);
        let flops = 2.0 * (inputs.rows * outputs.cols * inputs.cols) as f64;
        self.launch(kernel.blocks(tiles, op.experts()).computing(flops), &[&operands])
    }

    fn grouped_kernel(&self, name: &str, dtype: DType) -> Result<&'static Kernel> {
        match dtype == DType::F32 {
            true => self.kernel(&format!("{name}_f32")),
            false => self.kernel(&format!("{name}.{}", type_name(dtype))),
        }
    }

    fn experts(&self, op: GroupedLinear) -> Result<RawExperts> {
        let offsets = self.view(op.offsets)?.address;
        Ok(RawExperts { offsets, count: op.experts() as u32, rows: op.x.rows as u32 })
    }

    fn stack(&self, weights: ExpertWeights) -> Result<RawStack> {
        match weights {
            Dense(all) => {
                Ok(RawStack { dense: self.view(all.value)?.raw(), ..RawStack::default() })
            }
            Nf4(stack) => {
                let (rows, cols) = (stack.matrices.rows, stack.matrices.cols);
                ensure!(rows * cols < 1 << 31, "an expert of {rows} x {cols} is too large");
                Ok(RawStack {
                    dense: RawView::default(),
                    // Only the addresses count, and a first matrix's are those of all.
                    quantized: self.quantized(stack.matrix(0, 0.0))?,
                    scale_offsets: self.view(stack.offsets)?.address,
                    matrix_rows: rows as u32,
                    cols: cols as u32,
                })
            }
        }
    }
}
