//! Element-wise factors, and what else DoRA needs besides [`Op::Linear`](super::Op::Linear).

use super::Parameter;
use crate::backend::{Dropout, Matrix};

/// A factor for each column: its magnitude over its length, or 0 where the length is 0.
#[derive(Clone, Copy, Debug)]
pub struct Gains {
    /// Both are `F32` vectors.
    pub magnitudes: Parameter,
    pub lengths: Matrix,
}

impl Gains {
    #[inline(always)]
    pub fn quotient(value: f32, length: f32) -> f32 {
        if length == 0.0 { 0.0 } else { value / length }
    }
}

#[derive(Clone, Copy, Debug)]
pub enum Factor {
    One,
    Constant(f32),
    /// `1 + beta · ln(1 + ⌊position / interval⌋)` for each row.
    Position {
        /// Contiguous `U32 [T, 1]`.
        positions: Matrix,
        beta: f32,
        interval: u32,
    },
    /// `cap · tanh(x / cap)`
    SoftCap(f32),
    Gains(Gains),
    /// `dropout(x)`
    Dropout(Dropout),
    /// `x − dropout(x)`
    Remainder(Dropout),
}

impl Factor {
    /// The mask, and the factors of a channel that it drops and of one that it keeps.
    pub fn mask(self) -> Option<(Dropout, [f32; 2])> {
        match self {
            Self::Dropout(dropout) => Some((dropout, [0.0, dropout.gain()])),
            Self::Remainder(dropout) => Some((dropout, [1.0, 1.0 - dropout.gain()])),
            _ => None,
        }
    }
}

/// `y = factor · x + bias + addend`, between any float types.
#[derive(Clone, Copy, Debug)]
pub struct Scale {
    /// May be `y`.
    pub x: Matrix,
    pub factor: Factor,
    /// An `F32` vector.
    pub bias: Option<Matrix>,
    /// May be `y`.
    pub addend: Option<Matrix>,
    pub y: Matrix,
}

impl Scale {
    /// `y += x`
    pub fn add(x: Matrix, y: Matrix) -> Self {
        Self { x, factor: Factor::One, bias: None, addend: Some(y), y }
    }

    pub fn in_place(x: Matrix, factor: Factor) -> Self {
        Self { x, factor, bias: None, addend: None, y: x }
    }
}

/// The L2 length of each row of `x`, which is of any float type.
///
/// With `growth`, it is instead `√max(0, start[i]² + scale · Σₖ x[i, k] · across[k, i])`.
#[derive(Clone, Copy, Debug)]
pub struct RowLengths {
    pub x: Matrix,
    pub growth: Option<Growth>,
    /// An `F32` vector.
    pub lengths: Matrix,
}

#[derive(Clone, Copy, Debug)]
pub struct Growth {
    /// An `F32` vector.
    pub start: Matrix,
    /// `F32`, shaped like `xᵀ`.
    pub across: Matrix,
    pub scale: f32,
}
