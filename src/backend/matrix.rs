//! Handles to two-dimensional views of a backend's buffers.

use std::ops::Range;

use bytemuck::{cast_slice, pod_collect_to_vec};
use half::slice::HalfFloatSliceExt;
use half::vec::HalfFloatVecExt;
use half::{bf16, f16};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum DType {
    F32,
    Bf16,
    F16,
    U32,
    U8,
}

impl DType {
    pub fn bytes(self) -> usize {
        match self {
            Self::F32 | Self::U32 => 4,
            Self::Bf16 | Self::F16 => 2,
            Self::U8 => 1,
        }
    }

    pub fn is_float(self) -> bool {
        matches!(self, Self::F32 | Self::Bf16 | Self::F16)
    }

    /// The widest relative gap between neighbouring values. Whole numbers count as float32.
    pub fn epsilon(self) -> f32 {
        match self {
            Self::Bf16 => bf16::EPSILON.to_f32(),
            Self::F16 => f16::EPSILON.to_f32(),
            Self::F32 | Self::U32 | Self::U8 => f32::EPSILON,
        }
    }

    pub fn name(self) -> &'static str {
        match self {
            Self::F32 => "float32",
            Self::Bf16 => "bf16",
            Self::F16 => "fp16",
            Self::U32 => "uint32",
            Self::U8 => "uint8",
        }
    }

    /// The bytes of `values` in this type, rounded to nearest.
    pub fn encode(self, values: &[f32]) -> Vec<u8> {
        let each = values.iter().copied();
        match self {
            Self::F32 => cast_slice(values).to_vec(),
            Self::Bf16 => cast_slice(&Vec::<bf16>::from_f32_slice(values)).to_vec(),
            Self::F16 => cast_slice(&Vec::<f16>::from_f32_slice(values)).to_vec(),
            Self::U32 => each.flat_map(|value| (value as u32).to_le_bytes()).collect(),
            Self::U8 => each.map(|value| value as u8).collect(),
        }
    }

    /// The values that `bytes` hold in this type.
    pub fn decode(self, bytes: &[u8]) -> Vec<f32> {
        let mut values = vec![0.0; bytes.len() / self.bytes()];
        self.decode_into(&bytes[..values.len() * self.bytes()], &mut values);
        values
    }

    pub fn decode_into(self, bytes: &[u8], values: &mut [f32]) {
        fn each<const N: usize>(bytes: &[u8], values: &mut [f32], read: impl Fn([u8; N]) -> f32) {
            values.iter_mut().zip(bytes.as_chunks().0).for_each(|(to, &from)| *to = read(from));
        }
        assert_eq!(bytes.len(), values.len() * self.bytes());
        match self {
            Self::F32 => each(bytes, values, f32::from_le_bytes),
            Self::Bf16 => each(bytes, values, |[low, high]| f32::from_le_bytes([0, 0, low, high])),
            Self::F16 => pod_collect_to_vec::<u8, f16>(bytes).convert_to_f32_slice(values),
            Self::U32 => each(bytes, values, |word| u32::from_le_bytes(word) as f32),
            Self::U8 => each(bytes, values, |[byte]| f32::from(byte)),
        }
    }
}

/// Cuts `0..len` into runs of `size`. Only the last may be shorter.
pub fn runs(len: usize, size: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    (0..len).step_by(size).map(move |start| start..len.min(start + size))
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct BufferId(pub usize);

/// A row-major view. `offset` and `stride` count elements. A vector is one row.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Matrix {
    pub buffer: BufferId,
    pub offset: usize,
    pub rows: usize,
    pub cols: usize,
    pub stride: usize,
    pub dtype: DType,
}

impl Matrix {
    pub fn shape(self) -> (usize, usize) {
        (self.rows, self.cols)
    }

    pub fn elements(self) -> usize {
        self.rows * self.cols
    }

    pub fn is_contiguous(self) -> bool {
        self.rows <= 1 || self.stride == self.cols
    }

    /// From the first element's byte to one past the last element's.
    pub fn byte_range(self) -> Range<usize> {
        let span = self.rows.checked_sub(1).map_or(0, |rows| rows * self.stride + self.cols);
        self.offset * self.dtype.bytes()..(self.offset + span) * self.dtype.bytes()
    }

    #[track_caller]
    pub fn slice_rows(self, range: Range<usize>) -> Self {
        assert!(range.start <= range.end && range.end <= self.rows, "rows {range:?} of {self:?}");
        Self { offset: self.offset + range.start * self.stride, rows: range.len(), ..self }
    }

    #[track_caller]
    pub fn slice_cols(self, range: Range<usize>) -> Self {
        assert!(
            range.start <= range.end && range.end <= self.cols,
            "columns {range:?} of {self:?}"
        );
        Self { offset: self.offset + range.start, cols: range.len(), ..self }
    }

    /// The first `rows` rows.
    #[track_caller]
    pub fn top(self, rows: usize) -> Self {
        self.slice_rows(0..rows)
    }

    /// The first `rows * cols` elements of a contiguous view, in another shape.
    #[track_caller]
    pub fn reshape(self, rows: usize, cols: usize) -> Self {
        assert!(
            self.is_contiguous() && rows * cols <= self.elements(),
            "{rows}x{cols} of {self:?}"
        );
        Self { rows, cols, stride: cols, ..self }
    }

    /// Whether the views may share an element. Exact for column ranges of one matrix.
    pub fn overlaps(self, other: Self) -> bool {
        let (ours, theirs) = (self.byte_range(), other.byte_range());
        if self.buffer != other.buffer || ours.end <= theirs.start || theirs.end <= ours.start {
            return false;
        }
        if self.dtype != other.dtype || self.stride != other.stride {
            return true;
        }
        let (left, right) = if self.offset <= other.offset { (self, other) } else { (other, self) };
        let gap = (right.offset - left.offset) % self.stride;
        gap < left.cols || gap + right.cols > self.stride
    }
}

#[cfg(test)]
mod tests {
    use std::collections::HashSet;

    use super::*;

    #[test]
    fn views_that_share_an_element_overlap_and_column_ranges_do_not() {
        let whole = Matrix {
            buffer: BufferId(0),
            offset: 3,
            rows: 3,
            cols: 4,
            stride: 5,
            dtype: DType::F32,
        };
        let ranges = |end: usize| (0..end).flat_map(move |a| (a + 1..=end).map(move |b| a..b));
        let views: Vec<Matrix> = ranges(3)
            .flat_map(|rows| {
                ranges(4).map(move |cols| whole.slice_rows(rows.clone()).slice_cols(cols))
            })
            .collect();
        let cells = |view: Matrix| -> HashSet<usize> {
            (0..view.elements()).map(|i| view.offset + i / view.cols * 5 + i % view.cols).collect()
        };
        for &a in &views {
            for &b in &views {
                assert_eq!(a.overlaps(b), !cells(a).is_disjoint(&cells(b)), "{a:?} {b:?}");
            }
        }
    }
}
