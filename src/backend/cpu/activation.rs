//! The MLP's non-linearities.

use anyhow::Result;

use super::Engine;
use super::memory::Memory;
use super::simd::math::sigmoid;
use super::simd::vectorized;
use super::view::runs;
use crate::backend::Matrix;
use crate::backend::op::Activation;

/// The columns that are widened at a time, so that they stay in L1.
const RUN: usize = 2048;

/// The tanh approximation of GELU is `x · sigmoid(LINEAR · x + CUBIC · x³)`.
const LINEAR: f32 = 1.595_769;
const CUBIC: f32 = LINEAR * 0.044715;

pub fn forward(
    engine: &mut Engine,
    memory: &Memory,
    kind: Activation,
    x: Matrix,
    y: Matrix,
) -> Result<()> {
    let (simd, x, y) = (engine.simd, memory.view(x), memory.view(y));
    engine.team.rows(y.shape(), 2 * RUN, &|mut arena, rows| {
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
    engine: &mut Engine,
    memory: &Memory,
    kind: Activation,
    views: [Matrix; 3],
    y: Option<Matrix>,
) -> Result<()> {
    let (simd, [x, dy, dx]) = (engine.simd, views.map(|matrix| memory.view(matrix)));
    let y = y.map(|y| memory.view(y));
    engine.team.rows(dy.shape(), 3 * RUN, &|mut arena, rows| {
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
}

vectorized! {
    /// Replaces both inputs by their gradients, and `dy` by the output.
    fn swiglu_gradients(gate: &mut [f32], up: &mut [f32], dy: &mut [f32]) {
        for ((gate, up), dy) in gate.iter_mut().zip(up).zip(dy) {
            let open = sigmoid::<FUSED>(*gate);
            let silu = *gate * open;
            (*gate, *up, *dy) = (*dy * *up * (open + silu * (1.0 - open)), *dy * silu, silu * *up);
        }
    }
}

vectorized! {
    fn gelu(x: &mut [f32]) {
        x.iter_mut().for_each(|x| *x *= sigmoid::<FUSED>(*x * (LINEAR + CUBIC * *x * *x)));
    }
}

vectorized! {
    /// Replaces the input by its gradient, and `dy` by the output.
    fn gelu_gradient(x: &mut [f32], dy: &mut [f32]) {
        for (x, dy) in x.iter_mut().zip(dy) {
            let square = *x * *x;
            let open = sigmoid::<FUSED>(*x * (LINEAR + CUBIC * square));
            let slope = open + *x * open * (1.0 - open) * (LINEAR + 3.0 * CUBIC * square);
            (*x, *dy) = (*dy * slope, *x * open);
        }
    }
}
