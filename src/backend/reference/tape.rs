//! Backward passes by automatic differentiation.

use anyhow::{Context, Result};
use candle_core::{Tensor, Var};

use super::memory::ReferenceMemory;
use crate::backend::Matrix;
use crate::backend::op::Parameter;

/// The input of a formula, and the parameters in it that want a gradient.
pub struct Tape {
    pub x: Tensor,
    trained: Vec<(Tensor, Matrix)>,
}

impl Tape {
    pub fn new(memory: &ReferenceMemory, x: Matrix) -> Result<Self> {
        Ok(Self { x: variable(memory, x)?, trained: Vec::new() })
    }

    pub fn parameter(&mut self, memory: &ReferenceMemory, parameter: Parameter) -> Result<Tensor> {
        let Some(gradient) = parameter.gradient else { return memory.load(parameter.value) };
        let value = variable(memory, parameter.value)?;
        self.trained.push((value.clone(), gradient));
        Ok(value)
    }

    /// Differentiates `Σ y · dy`: adds to the parameters' gradients, and returns the input's.
    pub fn backward(self, memory: &mut ReferenceMemory, y: &Tensor, dy: &Tensor) -> Result<Tensor> {
        let gradients = (y * dy)?.sum_all()?.backward()?;
        let gradient = |of: &Tensor| gradients.get(of).context("autograd dropped a gradient");
        for (value, sum) in &self.trained {
            memory.store(*sum, &(memory.load(*sum)? + gradient(value)?)?)?;
        }
        gradient(&self.x).cloned()
    }
}

fn variable(memory: &ReferenceMemory, view: Matrix) -> Result<Tensor> {
    Ok(Var::from_tensor(&memory.load(view)?)?.into_inner())
}
