//! The gated norm of one value head's output.

use std::ops::Range;

use super::rows::row_dots;
use super::{PerToken, Rule};
use crate::backend::cpu::simd::math::silu;
use crate::backend::cpu::simd::vectorized;
use crate::backend::cpu::view::View;

/// A chunk of one value head, before its norm.
pub struct GatedNorm<'a> {
    rule: &'a Rule<'a>,
    values: View<'a>,
    inverse_deviations: PerToken,
    /// `z`, which either pass replaces by a result.
    z: View<'a>,
}

impl<'a> GatedNorm<'a> {
    /// `spare` is shaped like `values`.
    pub fn new(
        rule: &'a Rule<'a>,
        head: usize,
        rows: &Range<usize>,
        values: View<'a>,
        spare: View<'a>,
    ) -> Self {
        let z = spare.slice_cols(0..rule.layout.value_size);
        rule.simd.convert(rule.head(rule.projected, rows, rule.layout.z_col(head)), z);
        let epsilon = rule.op.unscaled_epsilon();
        let inverse_deviations = row_dots(rule.simd, values, values)
            .map(|squares| (squares / z.cols() as f32 + epsilon).sqrt().recip());
        Self { rule, values, inverse_deviations, z }
    }

    pub fn forward(self, out: View<'_>) {
        gate(self.rule.simd, &self);
        self.rule.simd.convert(self.z, out);
    }

    /// Turns the output's `gradients`, padded with zeros, into the values'. Adds to `d_norm`.
    pub fn backward(self, gradients: View<'_>, d_norm: View<'_>, d_z: View<'_>) {
        let simd = self.rule.simd;
        gate_backward(simd, &self, gradients, d_norm);
        simd.convert(self.z, d_z);
        norm_backward(simd, &self, &row_dots(simd, gradients, self.values), gradients);
    }
}

vectorized! {
    fn gate(norm: &GatedNorm<'_>) {
        for (row, factor) in (0..norm.z.rows()).zip(norm.inverse_deviations) {
            let inputs = norm.values.values::<f32>(row).iter().zip(norm.rule.norm);
            norm.z.update(row, #[inline(always)] |z: &mut [f32]| {
                for (z, (value, weight)) in z.iter_mut().zip(inputs) {
                    *z = value * factor * weight * silu::<FUSED>(*z).0;
                }
            });
        }
    }

    fn gate_backward(norm: &GatedNorm<'_>, gradients: View<'_>, d_norm: View<'_>) {
        for (row, factor) in (0..norm.z.rows()).zip(norm.inverse_deviations) {
            let inputs = norm.values.values::<f32>(row).iter().zip(norm.rule.norm);
            gradients.update(row, #[inline(always)] |gradients: &mut [f32]| {
                norm.z.update(row, #[inline(always)] |z: &mut [f32]| {
                    let outputs = z.iter_mut().zip(&mut *gradients);
                    for ((z, d), (value, weight)) in outputs.zip(inputs.clone()) {
                        let (open, slope) = silu::<FUSED>(*z);
                        *z = *d * value * factor * weight * slope;
                        *d *= open;
                    }
                });
                d_norm.update(0, #[inline(always)] |sums: &mut [f32]| {
                    for ((sum, d), (value, weight)) in sums.iter_mut().zip(gradients).zip(inputs) {
                        *sum += *d * value * factor;
                        *d *= weight;
                    }
                });
            });
        }
    }

    /// `along` is each row's dot product of the values and `gradients`.
    fn norm_backward(norm: &GatedNorm<'_>, along: &PerToken, gradients: View<'_>) {
        for (row, factor) in (0..norm.z.rows()).zip(norm.inverse_deviations) {
            let values: &[f32] = norm.values.values(row);
            let along = along[row] * factor * factor / norm.z.cols() as f32;
            gradients.update(row, |row: &mut [f32]| {
                row.iter_mut().zip(values).for_each(|(d, value)| *d = factor * (*d - value * along));
            });
        }
    }
}
