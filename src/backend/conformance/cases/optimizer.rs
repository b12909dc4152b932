//! The gradient norm and AdamW.

use anyhow::ensure;

use super::*;
use crate::backend::op::{AdamCoefficients, AdamW, Op};

/// Far from the usual values, so that each term has a visible share of the result.
const COEFFICIENTS: AdamCoefficients = AdamCoefficients {
    gradient_scale: 0.6,
    one_minus_beta1: 0.2,
    beta2: 0.95,
    one_minus_beta2: 0.05,
    decay: 0.97,
    step_size: 0.03,
    root_correction: 0.4,
    epsilon: 1e-8,
};

pub fn cases() -> Vec<Case> {
    vec![
        sum_squares(1024).typical(),
        sum_squares(1),
        sum_squares(37).strided(Ragged),
        sum_squares(150_001).twice(),
        adamw(512, 1.0).typical(),
        adamw(1, 1.0),
        adamw(1003, 1e-8),
        adamw(100, 0.0),
        adamw(40_001, 1e-3).twice(),
        paged(1),
        paged(1003).strided(Ragged),
        paged(20_001),
    ]
}

fn sum_squares(count: usize) -> Case {
    Case::new("sum of squares", format!("{count} values"), move |rig| {
        let x = rig.view((1, count), F32, Input(1.0))?;
        let sum = rig.view((1, 1), F32, Unwritten)?;
        rig.expect("the sum", sum, Rounded);
        rig.run(Op::SumSquares { x, sum })
    })
}

fn adamw(count: usize, size: f32) -> Case {
    Case::new("AdamW", format!("{count} gradients of size {size:e}"), move |rig| {
        let state = AdamState::random(rig, count, size);
        let gradients = rig.view((1, count), F32, Input(size))?;
        let rounded = (rig.dtype != F32).then(|| rig.view((1, count), rig.dtype, Unwritten));
        let update =
            AdamW { rounded: rounded.transpose()?, ..state.update(rig, gradients, false)? };
        update.rounded.inspect(|&rounded| rig.expect("the rounded parameters", rounded, Rounded));
        rig.run(Op::AdamW(update))
    })
}

/// Two updates in a row, so that the second reads what the first sent back to the host.
fn paged(count: usize) -> Case {
    Case::new("AdamW", format!("{count} paged moments"), move |rig| {
        let state = AdamState::random(rig, count, 1.0);
        let gradients = rig.view((1, count), F32, Input(1.0))?;
        let mut bits = |paged| -> Result<Vec<Vec<u32>>> {
            let update = state.update(rig, gradients, paged)?;
            (0..2).try_for_each(|_| rig.run(Op::AdamW(update)))?;
            let outputs = [update.parameters, update.first_moments, update.second_moments];
            outputs.into_iter().map(|view| rig.device.download(view)).collect()
        };
        ensure!(bits(true)? == bits(false)?, "paged and resident moments give different bits");
        Ok(())
    })
}

struct AdamState {
    parameters: Vec<f32>,
    first_moments: Vec<f32>,
    second_moments: Vec<f32>,
}

impl AdamState {
    /// As after some gradients of about `size`.
    fn random(rig: &mut Rig<'_>, count: usize, size: f32) -> Self {
        Self {
            parameters: rig.random(count, 0.0, 0.05),
            first_moments: rig.random(count, 0.0, 0.3 * size),
            second_moments: rig.random(count, 0.1 * size * size, 0.03 * size * size),
        }
    }

    fn update(&self, rig: &mut Rig<'_>, gradients: Matrix, paged: bool) -> Result<AdamW> {
        let mut output = |name, values: &[f32], paged| -> Result<Matrix> {
            let view = match paged {
                true => rig.paged(values)?,
                false => rig.view(gradients.shape(), F32, Values(values))?,
            };
            rig.expect(name, view, Rounded);
            Ok(view)
        };
        Ok(AdamW {
            parameters: output("the parameters", &self.parameters, false)?,
            gradients,
            first_moments: output("the first moments", &self.first_moments, paged)?,
            second_moments: output("the second moments", &self.second_moments, paged)?,
            rounded: None,
            coefficients: COEFFICIENTS,
        })
    }
}
