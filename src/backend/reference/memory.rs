//! Buffers of bytes, read and written as float32 tensors.

use anyhow::{Result, ensure};
use candle_core::{Device::Cpu, Tensor};

use crate::backend::op::{SplitHeads, SumRows};
use crate::backend::{BufferId, Matrix};

#[derive(Default)]
pub struct ReferenceMemory {
    buffers: Vec<Vec<u8>>,
}

impl ReferenceMemory {
    /// Fills the buffer with NaN, so that reading what was never written shows.
    pub fn allocate(&mut self, buffer: BufferId, bytes: usize) -> Result<()> {
        let mut contents = Vec::new();
        contents.try_reserve_exact(bytes)?;
        contents.resize(bytes, 0xff);
        self.buffers.resize(self.buffers.len().max(buffer.0 + 1), Vec::new());
        self.buffers[buffer.0] = contents;
        Ok(())
    }

    pub fn free(&mut self, buffer: BufferId) {
        self.buffers[buffer.0] = Vec::new();
    }

    pub fn buffer(&mut self, buffer: BufferId) -> &mut [u8] {
        &mut self.buffers[buffer.0]
    }

    /// The bytes from a view's first element to its last.
    pub fn bytes(&self, view: Matrix) -> &[u8] {
        &self.buffers[view.buffer.0][view.byte_range()]
    }

    pub fn bytes_mut(&mut self, view: Matrix) -> &mut [u8] {
        &mut self.buffers[view.buffer.0][view.byte_range()]
    }

    /// The values of a contiguous `U32` view.
    pub fn integers(&self, view: Matrix) -> Vec<u32> {
        bytemuck::pod_collect_to_vec(self.bytes(view))
    }

    pub fn floats(&self, view: Matrix) -> Vec<f32> {
        let row = |row| view.dtype.decode(self.bytes(view.slice_rows(row..row + 1)));
        (0..view.rows).map(row).collect::<Vec<_>>().concat()
    }

    pub fn load(&self, view: Matrix) -> Result<Tensor> {
        Ok(Tensor::from_vec(self.floats(view), view.shape(), &Cpu)?)
    }

    /// A `U32` view of any stride, flattened.
    pub fn load_indices(&self, view: Matrix) -> Result<Tensor> {
        let indices = (0..view.rows).flat_map(|row| self.integers(view.slice_rows(row..row + 1)));
        let indices: Vec<u32> = indices.collect();
        // candle would take this one for padding.
        ensure!(!indices.contains(&u32::MAX), "index {} is out of range", u32::MAX);
        Ok(Tensor::new(indices, &Cpu)?)
    }

    /// `table[rows[t]]` for each `t`.
    pub fn load_rows(&self, table: Matrix, rows: Matrix) -> Result<Tensor> {
        Ok(self.load(table)?.index_select(&self.load_indices(rows)?, 0)?)
    }

    pub fn sum_rows(&self, op: SumRows) -> Result<Tensor> {
        let x = self.load(op.x)?;
        let nexts = op.nexts.map_or(Vec::new(), |it| self.integers(it));
        let sum = |first| {
            let zeros = x.get(0)?.zeros_like()?;
            op.chain(first, &nexts).try_fold(zeros, |sum, row| sum + x.get(row)?)
        };
        let sums: Result<Vec<_>, _> = self.integers(op.firsts).into_iter().map(sum).collect();
        Ok(Tensor::stack(&sums?, 0)?)
    }

    pub fn split_heads(&mut self, op: SplitHeads) -> Result<()> {
        let SplitHeads { fused, halves, size, inverse } = op;
        if inverse {
            let [first, second] =
                halves.map(|half| anyhow::Ok(self.load(half)?.reshape(((), size))?));
            return self.store(fused, &Tensor::cat(&[first?, second?], 1)?);
        }
        let pairs = self.load(fused)?.reshape(((), 2 * size))?;
        halves
            .into_iter()
            .zip(pairs.chunk(2, 1)?)
            .try_for_each(|(half, heads)| self.store(half, &heads))
    }

    /// Rounds to the view's type.
    pub fn store(&mut self, view: Matrix, values: &Tensor) -> Result<()> {
        for (row, values) in values.reshape(view.shape())?.to_vec2()?.iter().enumerate() {
            let bytes = self.bytes_mut(view.slice_rows(row..row + 1));
            bytes.copy_from_slice(&view.dtype.encode(values));
        }
        Ok(())
    }

    pub fn zero(&mut self, view: Matrix) -> Result<()> {
        (0..view.rows).for_each(|row| self.bytes_mut(view.slice_rows(row..row + 1)).fill(0));
        Ok(())
    }
}
