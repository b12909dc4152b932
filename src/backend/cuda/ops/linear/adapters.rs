//! The adapters' share of a projection. With `s` the scale times the dropout's gain:
//!
//! ```text
//! hidden = s · mask(x) Aᵀ      d_hidden = s · dy B      dx = mask(d_hidden A)
//! dB += dyᵀ hidden             dA += d_hiddenᵀ mask(x)
//! ```
//!
//! Aligned 16-bit operands take the kernels of [`lora`](super::lora). All others take cuBLASLt, with
//! the mask as a pass of its own.

use anyhow::Result;

use super::extra_cols::ExtraColsPlan;
use super::operands::{GpuAdapter, LoraBackward, Temporaries};
use super::producer::Producer;
use crate::backend::DType;
use crate::backend::cuda::Cuda;
use crate::backend::cuda::kernels::MOST_JOBS;
use crate::backend::cuda::ops::scale::RawMask;
use crate::backend::cuda::view::{Gemm, GpuView};

pub fn suits_tensor_cores(x: GpuView, adapters: &[GpuAdapter]) -> bool {
    let aligned =
        |adapter: &GpuAdapter| adapter.a.is_vectorizable() && adapter.hidden.alignment() >= 4;
    x.dtype != DType::F32
        && x.is_vectorizable()
        && (1..=MOST_JOBS).contains(&adapters.len())
        && adapters.iter().all(aligned)
}

pub fn suits_tensor_cores_backward(
    [x, dy]: [GpuView; 2],
    dx: Option<GpuView>,
    adapters: &[GpuAdapter],
) -> bool {
    suits_tensor_cores(x, adapters)
        && dx.is_none_or(GpuView::is_vectorizable)
        && adapters.iter().all(|adapter| adapter.outputs(dy).is_vectorizable())
}

impl Cuda {
    /// Writes `hidden`, padded with zeros, and the extra columns. A `producer` needs tensor cores.
    pub(super) fn adapters_forward(
        &mut self,
        producer: Option<Producer>,
        x: GpuView,
        adapters: &[GpuAdapter],
        temporaries: &Temporaries,
        extras: Option<&ExtraColsPlan>,
    ) -> Result<()> {
        if suits_tensor_cores(x, adapters) {
            return self.lora_forward(producer, x, adapters, extras);
        }
        for adapter in adapters {
            let padding = adapter.padded_rank() - adapter.rank();
            if padding > 0 {
                self.convert(None, adapter.hidden.slice_cols(adapter.rank(), padding))?;
            }
            let masked = self.masked(x, adapter.mask, temporaries)?;
            self.multiply(Gemm::new(masked, adapter.a.t(), adapter.hidden).times(adapter.scale))?;
        }
        extras.map_or(Ok(()), |extras| self.fill_extra_cols(&extras.all()))
    }

    /// Adds to the adapters' gradients and, if there is an adapter, overwrites `dx` with their share.
    pub(super) fn adapters_backward(
        &mut self,
        producer: Option<Producer>,
        operands: LoraBackward<'_>,
    ) -> Result<()> {
        let LoraBackward { x, dy, dx, adapters, temporaries } = operands;
        if suits_tensor_cores_backward([x, dy], dx, adapters) {
            return self.lora_backward(producer, operands);
        }
        for (index, adapter) in adapters.iter().enumerate() {
            let (dy, d_hidden) = (adapter.outputs(dy), adapter.d_hidden(temporaries));
            self.multiply(Gemm::new(dy, adapter.b, d_hidden).times(adapter.scale))?;
            if let Some(d_b) = adapter.d_b {
                self.multiply(Gemm::new(dy.t(), adapter.hidden, d_b).accumulated())?;
            }
            if let Some(d_a) = adapter.d_a {
                let masked = self.masked(x, adapter.mask, temporaries)?;
                self.multiply(Gemm::new(d_hidden.t(), masked, d_a).accumulated())?;
            }
            let Some(dx) = dx else { continue };
            let addend = (index > 0).then_some(dx);
            if adapter.mask.drops() {
                let unmasked = temporaries.inputs.slice_cols(0, x.cols);
                self.multiply(Gemm::new(d_hidden, adapter.a, unmasked))?;
                self.apply_mask(unmasked, adapter.mask, addend, dx)?;
            } else {
                self.multiply(Gemm::new(d_hidden, adapter.a, dx).plus(addend))?;
            }
        }
        Ok(())
    }

    fn masked(&mut self, x: GpuView, mask: RawMask, temporaries: &Temporaries) -> Result<GpuView> {
        if !mask.drops() {
            return Ok(x);
        }
        let masked = temporaries.inputs.slice_cols(0, x.cols);
        self.apply_mask(x, mask, None, masked).map(|()| masked)
    }
}
