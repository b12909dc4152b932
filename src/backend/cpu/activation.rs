//! The MLP's non-linearities.

use anyhow::Result;

use super::simd::math::sigmoid;
use super::simd::vectorized;
use super::view::runs;
use super::{CpuEngine, Memory};
use crate::backend::Matrix;
use crate::backend::op::Activation;

/// The columns converted to float32 at a time, so that they stay in L1.
const RUN: usize = 2048;

/// The tanh approximation of GELU is `x · sigmoid(LINEAR · x + CUBIC · x³)`.
const LINEAR: f32 = 1.595_769;
const CUBIC: f32 = LINEAR * 0.044715;

pub fn forward(
    engine: &mut CpuEngine,
    memory: &Memory,
    kind: Activation,
    x: Matrix,
    y: Matrix,
) -> Result<()> {
    let simd = engine.simd;
    let (x, y) = (memory.view(x), memory.view(y));
    engine.workers.rows(y.shape(), 2 * RUN, &|mut arena, rows| {
        let [gate, up] = [RUN; 2].map(|words| arena.take(words));
        for row in rows {
            for cols in runs(y.cols(), RUN) {
                let (gate, up) = (&mut gate[..cols.len()], &mut up[..cols.len()]);
                simd.read(x.block(row..row + 1, cols.clone()), gate);
                match kind {
                    Activation::SwiGlu => {
                        let up_cols = y.cols() + cols.start..y.cols() + cols.end;
                        simd.read(x.block(row..row + 1, up_cols), up);
                        swiglu(simd, gate, up);
                    }
                    Activation::Gelu => gelu(simd, gate),
                }
                simd.write(gate, y.block(row..row + 1, cols));
            }
        }
    })
}

pub fn backward(
    engine: &mut CpuEngine,
    memory: &Memory,
    kind: Activation,
    views: [Matrix; 3],
    y: Option<Matrix>,
) -> Result<()> {
    let simd = engine.simd;
    let [x, dy, dx] = views.map(|matrix| memory.view(matrix));
    let y = y.map(|y| memory.view(y));
    engine.workers.rows(dy.shape(), 3 * RUN, &|mut arena, rows| {
        let mut buffers = [RUN; 3].map(|words| arena.take(words));
        for row in rows {
            for cols in runs(dy.cols(), RUN) {
                let [gate, up, gradient] = buffers.each_mut().map(|all| &mut all[..cols.len()]);
                simd.read(x.block(row..row + 1, cols.clone()), gate);
                simd.read(dy.block(row..row + 1, cols.clone()), gradient);
                match kind {
                    Activation::SwiGlu => {
                        let up_cols = dy.cols() + cols.start..dy.cols() + cols.end;
                        simd.read(x.block(row..row + 1, up_cols.clone()), up);
                        swiglu_gradients(simd, gate, up, gradient);
                        simd.write(up, dx.block(row..row + 1, up_cols));
                    }
                    Activation::Gelu => gelu_gradient(simd, gate, gradient),
                }
                if let Some(y) = y {
                    simd.write(gradient, y.block(row..row + 1, cols.clone()));
                }
                simd.write(gate, dx.block(row..row + 1, cols));
            }
        }
    })
}

vectorized! {
    fn swiglu(gate: &mut [f32], up: &[f32]) {
        gate.iter_mut().zip(up).for_each(|(gate, up)| *gate = *gate * sigmoid::<FUSED>(*gate) * up);
    }

    /// Replaces both inputs by their gradients, and `dy` by the output.
    fn swiglu_gradients(gate: &mut [f32], up: &mut [f32], dy: &mut [f32]) {
        for ((gate, up), dy) in gate.iter_mut().zip(up).zip(dy) {
            let logistic = sigmoid::<FUSED>(*gate);
            let silu = *gate * logistic;
            (*gate, *up, *dy) = (*dy * *up * (logistic + silu * (1.0 - logistic)), *dy * silu, silu * *up);
        }
    }

    fn gelu(x: &mut [f32]) {
        x.iter_mut().for_each(|x| *x *= sigmoid::<FUSED>(*x * (LINEAR + CUBIC * *x * *x)));
    }

    /// Replaces the input by its gradient, and `dy` by the output.
    fn gelu_gradient(x: &mut [f32], dy: &mut [f32]) {
        for (x, dy) in x.iter_mut().zip(dy) {
            let square = *x * *x;
            let logistic = sigmoid::<FUSED>(*x * (LINEAR + CUBIC * square));
            let slope = logistic + *x * logistic * (1.0 - logistic) * (LINEAR + 3.0 * CUBIC * square);
            (*x, *dy) = (*dy * slope, *x * logistic);
        }
    }
}
