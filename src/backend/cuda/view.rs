//! Matrices by address, as kernels and cuBLASLt take them.

use crate::backend::DType;

/// `stride` counts elements.
#[derive(Clone, Copy, Debug)]
pub struct GpuView {
    pub address: u64,
    pub rows: usize,
    pub cols: usize,
    pub stride: usize,
    pub dtype: DType,
}

/// `View` of `kernels/common.cuh`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct RawView {
    address: u64,
    stride: i64,
    dtype: i32,
}

impl GpuView {
    pub fn raw(self) -> RawView {
        let dtype = match self.dtype {
            DType::Bf16 => 1,
            DType::F16 => 2,
            DType::F32 | DType::U32 | DType::U8 => 0,
        };
        RawView { address: self.address, stride: self.stride as i64, dtype }
    }

    pub fn slice_rows(self, first: usize, rows: usize) -> Self {
        Self { address: self.offset(first * self.stride), rows, ..self }
    }

    pub fn slice_cols(self, first: usize, cols: usize) -> Self {
        Self { address: self.offset(first), cols, ..self }
    }

    /// The address `elements` past the first.
    pub fn offset(self, elements: usize) -> u64 {
        self.address + (elements * self.dtype.bytes()) as u64
    }

    /// Without the gaps between rows.
    pub fn bytes(self) -> usize {
        self.rows * self.cols * self.dtype.bytes()
    }

    /// The largest power of two, up to 256, that divides the address of every row.
    pub fn alignment(self) -> u32 {
        1 << (self.address | (self.stride * self.dtype.bytes()) as u64 | 256).trailing_zeros()
    }

    /// Whether every row is made of aligned 16-byte pieces.
    pub fn is_vectorizable(self) -> bool {
        self.alignment() >= 16 && (self.cols * self.dtype.bytes()).is_multiple_of(16)
    }

    pub fn t(self) -> Operand {
        Operand { view: self, transposed: true }
    }
}

/// The kernels' form of an optional operand.
pub fn raw_or_absent(view: Option<GpuView>) -> RawView {
    view.map(GpuView::raw).unwrap_or_default()
}

pub fn bytes_of(views: impl IntoIterator<Item = Option<GpuView>>) -> usize {
    views.into_iter().flatten().map(GpuView::bytes).sum()
}

pub fn address_or_null(view: Option<GpuView>) -> u64 {
    view.map_or(0, |view| view.address)
}

/// A factor of a matrix product.
#[derive(Clone, Copy, Debug)]
pub struct Operand {
    pub view: GpuView,
    pub transposed: bool,
}

impl Operand {
    fn shape(self) -> (usize, usize) {
        let GpuView { rows, cols, .. } = self.view;
        if self.transposed { (cols, rows) } else { (rows, cols) }
    }

    fn part(self, rows: (usize, usize), cols: (usize, usize)) -> Self {
        let (rows, cols) = if self.transposed { (cols, rows) } else { (rows, cols) };
        Self { view: self.view.slice_rows(rows.0, rows.1).slice_cols(cols.0, cols.1), ..self }
    }
}

impl From<GpuView> for Operand {
    fn from(view: GpuView) -> Self {
        Self { view, transposed: false }
    }
}

/// `d = scale · a b + c`, where `c` may be `d`.
#[derive(Clone, Copy, Debug)]
pub struct Gemm {
    pub a: Operand,
    pub b: Operand,
    pub scale: f32,
    pub c: Option<GpuView>,
    pub d: GpuView,
}

impl Gemm {
    pub fn new(a: impl Into<Operand>, b: impl Into<Operand>, d: GpuView) -> Self {
        Self { a: a.into(), b: b.into(), scale: 1.0, c: None, d }
    }

    pub fn times(self, scale: f32) -> Self {
        Self { scale, ..self }
    }

    pub fn plus(self, c: Option<GpuView>) -> Self {
        Self { c, ..self }
    }

    /// Adds to `d` instead of overwriting it.
    pub fn accumulated(self) -> Self {
        self.plus(Some(self.d))
    }

    pub fn depth(self) -> usize {
        self.a.shape().1
    }

    pub fn flops(self) -> f64 {
        2.0 * self.d.rows as f64 * self.d.cols as f64 * self.depth() as f64
    }

    /// The extent that changes from pass to pass. `a` always has a stored row for each token, so
    /// this is the product's rows or, with `a` transposed, its depth.
    pub fn tokens(self) -> usize {
        self.a.view.rows
    }

    /// With more tokens than there are, the result only describes a shape.
    pub fn with_tokens(self, tokens: usize) -> Self {
        let (rows, depth) =
            if self.a.transposed { (self.d.rows, tokens) } else { (tokens, self.depth()) };
        self.part([(0, rows), (0, depth), (0, self.d.cols)])
    }

    /// Takes the start and the length of the rows, the depth and the columns.
    pub fn part(self, [rows, depth, cols]: [(usize, usize); 3]) -> Self {
        let output = |view: GpuView| Operand::from(view).part(rows, cols).view;
        let (a, b) = (self.a.part(rows, depth), self.b.part(depth, cols));
        Self { a, b, c: self.c.map(output), d: output(self.d), ..self }
    }

    /// Two products that in turn make this one, if an operand spans more than `most` elements.
    pub fn halves(self, most: usize) -> Option<[Self; 2]> {
        const ROWS: usize = 0;
        const DEPTH: usize = 1;
        const COLS: usize = 2;
        let Self { a, b, c, d, .. } = self;
        // With each operand, the extent of the product that runs along its stored rows.
        let operands = [
            (d, ROWS),
            (c.unwrap_or(d), ROWS),
            (a.view, if a.transposed { DEPTH } else { ROWS }),
            (b.view, if b.transposed { COLS } else { DEPTH }),
        ];
        let (long, cut) = operands
            .into_iter()
            .find(|(view, _)| view.rows > 1 && view.rows * view.stride > most)?;
        // A power of two keeps the second half aligned.
        let middle = long.rows.next_power_of_two() / 2;
        let [first, second] = [(0, middle), (middle, long.rows - middle)].map(|half| {
            let mut extents = [(0, d.rows), (0, self.depth()), (0, d.cols)];
            extents[cut] = half;
            self.part(extents)
        });
        Some([first, if cut == DEPTH { second.accumulated() } else { second }])
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Computes in `memory`, where an address is an index, and no piece may span more than `most`.
    fn multiply(memory: &mut [i64], product: Gemm, most: usize) {
        if let Some(halves) = product.halves(most) {
            return halves.into_iter().for_each(|half| multiply(memory, half, most));
        }
        let Gemm { a, b, c, d, .. } = product;
        let mut views = [a.view, b.view, d].into_iter().chain(c);
        assert!(views.all(|view| view.rows * view.stride <= most));
        let at = |of: Operand, row, col| of.part((row, 1), (col, 1)).view.address as usize;
        for (row, col) in (0..d.rows * d.cols).map(|cell| (cell / d.cols, cell % d.cols)) {
            let terms = (0..product.depth()).map(|k| memory[at(a, row, k)] * memory[at(b, k, col)]);
            memory[at(d.into(), row, col)] =
                terms.sum::<i64>() + c.map_or(0, |c| memory[at(c.into(), row, col)]);
        }
    }

    #[test]
    fn a_product_that_is_cut_down_gives_the_same_result() {
        let view =
            |address, rows, cols| GpuView { address, rows, cols, stride: 12, dtype: DType::U8 };
        for case in 0..8 {
            let a = if case & 1 == 0 { view(0, 7, 11).into() } else { view(0, 11, 7).t() };
            let b = if case & 2 == 0 { view(200, 11, 5).into() } else { view(200, 5, 11).t() };
            let product =
                Gemm::new(a, b, view(400, 7, 5)).plus((case & 4 == 0).then(|| view(600, 7, 5)));
            let [whole, cut] = [usize::MAX, 30].map(|most| {
                let mut memory: Vec<i64> = (0..800).map(|index| index * index % 97).collect();
                multiply(&mut memory, product, most);
                memory
            });
            assert_eq!(whole, cut, "{product:?}");
        }
    }
}
