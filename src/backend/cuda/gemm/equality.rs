//! Which algorithms give the same bits at every token count.
//!
//! Where blocks share a sum (split-K, stream-K), the cuts move with the size of the product, so no
//! trial at one size settles anything: such algorithms equal no other. The rest sum every element
//! of the result in one order, whatever the number of rows and columns, so a small trial shows it.
//! The trial has operands of its own, because on real ones, such as zeros, any two may agree.

use anyhow::Result;
use rand::seq::SliceRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;

use crate::backend::cuda::cublas::{Algorithm, GemmShape, UNSPLIT_WORKSPACE_BYTES, Workspace};
use crate::backend::cuda::view::{Gemm, GpuView, Operand};
use crate::backend::cuda::{Bump, Cuda};

/// With depths below `3 * TILE_DEPTH`, a float32 trial fits in the least workspace.
const SIDE: usize = 128;
/// A multiple of the depth that any kernel takes at a time.
const TILE_DEPTH: usize = 256;

impl Cuda {
    /// The first algorithm and its equals, or none at all.
    pub(super) fn equals_of_the_first(
        &mut self,
        suggested: &[Algorithm],
        product: Gemm,
        workspace: Workspace,
    ) -> Result<Vec<Algorithm>> {
        let unsplit = |algorithm: &Algorithm| !self.cublas.may_split_sums(algorithm);
        if !suggested.first().is_some_and(unsplit) {
            return Ok(Vec::new());
        }
        let mut equals: Vec<Algorithm> = suggested.iter().copied().filter(unsplit).collect();
        for depth in depths(product) {
            if equals.len() < 2 {
                break;
            }
            let results = self.trial(&equals, product, depth, workspace)?;
            let mut agreements = results.iter().map(|bits| bits.is_some() && *bits == results[0]);
            equals.retain(|_| agreements.next() == Some(true));
        }
        Ok(equals)
    }

    /// Each algorithm's result for a small product of the same kind, which lies in the workspace.
    fn trial(
        &mut self,
        algorithms: &[Algorithm],
        like: Gemm,
        depth: usize,
        workspace: Workspace,
    ) -> Result<Vec<Option<Vec<u8>>>> {
        let workspace = Workspace { bytes: UNSPLIT_WORKSPACE_BYTES, ..workspace };
        let mut bump = Bump::at(workspace.address + workspace.bytes as u64);
        let mut place = |like: Operand, rows, cols| {
            let (rows, cols) = if like.transposed { (cols, rows) } else { (rows, cols) };
            Operand { view: bump.matrix(rows, cols, like.view.dtype), ..like }
        };
        let (a, b) = (place(like.a, SIDE, depth), place(like.b, depth, SIDE));
        let [c, d] = [(); 2].map(|()| place(like.d.into(), SIDE, SIDE).view);
        let [left, right, addend] = operands(depth);
        self.fill(a, |row, k| left[k * SIDE + row])?;
        self.fill(b, |k, col| right[k * SIDE + col])?;
        self.fill(c.into(), |row, col| addend[row * SIDE + col])?;
        // A power of two would hide where the scale is rounded.
        let scale = if like.scale == 1.0 { 1.0 } else { 0.7 };
        let product = Gemm::new(a, b, d).times(scale).plus(like.c.and(Some(c)));
        let problem = self.cublas.problem(GemmShape::new(product, workspace))?;
        let result = |algorithm| {
            let ran = self.cublas.accepts(&problem, algorithm)
                && self.cublas.run(&problem, algorithm, product, workspace, &self.stream)?;
            let mut bits = vec![0; SIDE * SIDE * d.dtype.bytes()];
            ran.then(|| self.fetch(d.address, &mut bits).map(|()| bits)).transpose()
        };
        algorithms.iter().map(result).collect()
    }

    fn fill(&mut self, operand: Operand, value: impl Fn(usize, usize) -> f32) -> Result<()> {
        let GpuView { address, rows, cols, stride, dtype } = operand.view;
        let stored = (0..rows * stride).map(|at| match (at / stride, at % stride) {
            (_, col) if col >= cols => 0.0,
            (row, col) if operand.transposed => value(col, row),
            (row, col) => value(row, col),
        });
        self.uploads.send(&self.stream, address, &dtype.encode(&Vec::from_iter(stored)))
    }
}

/// Kernels differ in where they put the part of the depth that fills no whole tile. A fixed depth
/// keeps that part. Where the depth is the token count, it is absent, whole instructions, or odd.
fn depths(product: Gemm) -> Vec<usize> {
    let depth = product.depth();
    if product.a.transposed {
        [0, 80, 211].map(|rest| 2 * TILE_DEPTH + rest).into()
    } else {
        vec![depth.min(2 * TILE_DEPTH + depth % TILE_DEPTH)]
    }
}

/// Two factors of `depth` rows, and an addend. The terms of each sum cancel in pairs, in a random
/// order, so its result is nothing but rounding error: another order changes even a 16-bit result.
/// The addend is as small, to show whether the sum is rounded before it is added.
fn operands(depth: usize) -> [Vec<f32>; 3] {
    let mut random = ChaCha8Rng::seed_from_u64(0);
    let mut order: Vec<usize> = (0..depth).collect();
    order.shuffle(&mut random);
    let mut draw = || random.random_range(-1.0..1.0) * (1 << random.random_range(0..6)) as f32;
    let [mut left, mut right] = [(); 2].map(|()| vec![0.0; depth * SIDE]);
    for pair in order.as_chunks::<2>().0 {
        for lane in 0..SIDE {
            let [first, second] = pair.map(|k| k * SIDE + lane);
            (left[first], right[first]) = (draw(), draw());
            (left[second], right[second]) = (left[first], -right[first]);
        }
    }
    [left, right, (0..SIDE * SIDE).map(|_| draw() / 65536.0).collect()]
}
