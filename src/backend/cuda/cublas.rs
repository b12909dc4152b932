//! cuBLASLt: its descriptors, its heuristic and its product.

use std::ffi::{c_int, c_void};

use anyhow::{Result, ensure};

use super::driver::{CudaStatus, Handle, Owned, Stream, call};
use super::library::entry_points;
use super::view::{Gemm, GpuView};
use crate::backend::DType;

const NOT_SUPPORTED: CudaStatus = 15;
const COMPUTE_32F: c_int = 68;
const DESC_TRANSA: c_int = 3;
const ALGO_CONFIG_ID: c_int = 0;
const ALGO_CONFIG_SPLITK_NUM: c_int = 2;
const ALGO_CONFIG_REDUCTION_SCHEME: c_int = 3;
const PREF_MAX_WORKSPACE_BYTES: c_int = 1;
const PREF_REDUCTION_SCHEME_MASK: c_int = 3;
const PREF_MIN_ALIGNMENT_A_BYTES: c_int = 5;
/// A split sum is added up afterwards, in float32. The other schemes round or accumulate in place.
const REDUCTION_SCHEME_COMPUTE_TYPE: u32 = 2;

/// In elements. Several releases have algorithms that fail on an operand that spans more, which a
/// 70B model's MLP does from 37,000 tokens on.
pub const LONGEST_OPERAND: usize = i32::MAX as usize;

/// Less than one tile of float32 sums, which blocks that share a sum would have to pass on.
pub const UNSPLIT_WORKSPACE_BYTES: usize = 8 << 10;

/// `cublasLtMatmulHeuristicResult_t`.
#[repr(C)]
#[derive(Clone, Copy, Default)]
pub struct Algorithm {
    opaque: [u64; 8],
    workspace_bytes: usize,
    state: CudaStatus,
    waves: f32,
    reserved: [c_int; 4],
}

entry_points!(Lt {
    fn cublasLtGetVersion() -> usize;
    fn cublasLtCreate(*mut Handle) -> CudaStatus;
    fn cublasLtDestroy(Handle) -> CudaStatus;
    fn cublasLtMatmulDescCreate(*mut Handle, c_int, c_int) -> CudaStatus;
    fn cublasLtMatmulDescSetAttribute(Handle, c_int, *const c_void, usize) -> CudaStatus;
    fn cublasLtMatmulDescDestroy(Handle) -> CudaStatus;
    fn cublasLtMatrixLayoutCreate(*mut Handle, c_int, u64, u64, i64) -> CudaStatus;
    fn cublasLtMatrixLayoutDestroy(Handle) -> CudaStatus;
    fn cublasLtMatmulPreferenceCreate(*mut Handle) -> CudaStatus;
    fn cublasLtMatmulPreferenceSetAttribute(Handle, c_int, *const c_void, usize) -> CudaStatus;
    fn cublasLtMatmulPreferenceDestroy(Handle) -> CudaStatus;
    fn cublasLtMatmulAlgoGetHeuristic(
        Handle, Handle, Handle, Handle, Handle, Handle, Handle, c_int, *mut Algorithm, *mut c_int,
    ) -> CudaStatus;
    fn cublasLtMatmulAlgoCheck(
        Handle, Handle, Handle, Handle, Handle, Handle, *const [u64; 8], *mut Algorithm,
    ) -> CudaStatus;
    fn cublasLtMatmulAlgoConfigGetAttribute(
        *const [u64; 8], c_int, *mut c_int, usize, *mut usize,
    ) -> CudaStatus;
    fn cublasLtMatmul(
        Handle, Handle, *const f32, u64, Handle, u64, Handle, *const f32, u64, Handle, u64, Handle,
        *const [u64; 8], u64, usize, Handle,
    ) -> CudaStatus;
});

impl Lt {
    pub fn version(&self) -> [usize; 3] {
        // SAFETY: takes no argument.
        let number = unsafe { (self.cublasLtGetVersion)() };
        [number / 10000, number / 100 % 100, number % 100]
    }

    fn check(&self, call: &str, status: CudaStatus) -> Result<()> {
        ensure!(status == 0, "{call} failed with cuBLAS status {status}");
        Ok(())
    }
}

/// A row-major matrix, which column-major cuBLASLt sees as its transpose.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct MatrixLayout {
    rows: usize,
    cols: usize,
    stride: usize,
    dtype: DType,
    alignment: u32,
}

impl From<GpuView> for MatrixLayout {
    fn from(view: GpuView) -> Self {
        let GpuView { rows, cols, stride, dtype, .. } = view;
        Self { rows, cols, stride, dtype, alignment: view.alignment() }
    }
}

fn data_type(dtype: DType) -> c_int {
    match dtype {
        DType::F16 => 2,
        DType::Bf16 => 14,
        DType::F32 => 0,
        DType::U32 | DType::U8 => unreachable!("operands of products are checked to be floats"),
    }
}

/// The device memory that cuBLASLt may use during a product.
#[derive(Clone, Copy)]
pub struct Workspace {
    pub address: u64,
    pub bytes: usize,
}

/// All that the choice of an algorithm depends on, in cuBLASLt's order A, B, C, D.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct GemmShape {
    layouts: [MatrixLayout; 4],
    transposed: [bool; 2],
    scaled: bool,
    adds: bool,
    workspace_bytes: usize,
}

/// Dᵀ = Bᵀ Aᵀ, so the factors change places.
fn operands(Gemm { a, b, c, d, .. }: Gemm) -> [GpuView; 4] {
    [b.view, a.view, c.unwrap_or(d), d]
}

impl GemmShape {
    pub fn new(product: Gemm, workspace: Workspace) -> Self {
        Self {
            layouts: operands(product).map(MatrixLayout::from),
            transposed: [product.b.transposed, product.a.transposed],
            scaled: product.scale != 1.0,
            adds: product.c.is_some(),
            workspace_bytes: workspace.bytes,
        }
    }
}

/// A shape in cuBLASLt's descriptors.
pub struct Problem {
    shape: GemmShape,
    description: Owned,
    layouts: Vec<Owned>,
}

impl Problem {
    /// The description, then A, B, C and D.
    fn handles(&self) -> [Handle; 5] {
        let [a, b, c, d] = [0, 1, 2, self.layouts.len() - 1].map(|at| self.layouts[at].handle);
        [self.description.handle, a, b, c, d]
    }
}

pub struct Cublas {
    lt: &'static Lt,
    library: Owned,
}

impl Cublas {
    /// For the current context.
    pub fn new(lt: &'static Lt) -> Result<Self> {
        // SAFETY: the two functions are a pair.
        let library =
            unsafe { Owned::new(|new| call!(lt, cublasLtCreate(new)), lt.cublasLtDestroy)? };
        Ok(Self { lt, library })
    }

    pub fn problem(&self, shape: GemmShape) -> Result<Problem> {
        let lt = self.lt;
        // A product in place must name C and D by one descriptor.
        let distinct = if shape.layouts[2] == shape.layouts[3] { 3 } else { 4 };
        let layout = |&MatrixLayout { rows, cols, stride, dtype, .. }| {
            let dtype = data_type(dtype);
            let rows = rows as u64;
            let cols = cols as u64;
            // SAFETY: the two functions are a pair.
            unsafe {
                Owned::new(
                    |new| {
                        call!(lt, cublasLtMatrixLayoutCreate(new, dtype, cols, rows, stride as i64))
                    },
                    lt.cublasLtMatrixLayoutDestroy,
                )
            }
        };
        let layouts = shape.layouts[..distinct].iter().map(layout).collect::<Result<_>>()?;
        Ok(Problem { shape, description: describe(lt, shape)?, layouts })
    }

    /// Up to `most` algorithms, with the one that the heuristic expects to be fastest first.
    pub fn suggest(&self, problem: &Problem, most: usize) -> Result<Vec<Algorithm>> {
        let [description, a, b, c, d] = problem.handles();
        let library = self.library.handle;
        let preference = prefer(self.lt, problem.shape)?;
        let mut found = vec![Algorithm::default(); most];
        let mut count = 0;
        // SAFETY: the descriptors are alive, and `found` can hold the results asked for.
        let status = unsafe {
            let preference = preference.handle;
            let capacity = most as c_int;
            let to = found.as_mut_ptr();
            let find = self.lt.cublasLtMatmulAlgoGetHeuristic;
            find(library, description, a, b, c, d, preference, capacity, to, &mut count)
        };
        if status == NOT_SUPPORTED {
            return Ok(Vec::new());
        }
        self.lt.check("cublasLtMatmulAlgoGetHeuristic", status)?;
        found.truncate(count as usize);
        found.retain(|algorithm| algorithm.state == 0);
        Ok(found)
    }

    /// Whether an algorithm that was suggested for other sizes takes these, within the workspace.
    pub fn accepts(&self, problem: &Problem, algorithm: &Algorithm) -> bool {
        self.workspace_for(problem, algorithm).is_some_and(|it| it <= problem.shape.workspace_bytes)
    }

    /// Whether it also needs none for partial sums. Stream-K may need that at some sizes only.
    pub fn accepts_unsplit(&self, problem: &Problem, algorithm: &Algorithm) -> bool {
        self.workspace_for(problem, algorithm).is_some_and(|it| it <= UNSPLIT_WORKSPACE_BYTES)
    }

    fn workspace_for(&self, problem: &Problem, algorithm: &Algorithm) -> Option<usize> {
        let [description, a, b, c, d] = problem.handles();
        let mut found = Algorithm::default();
        // SAFETY: the descriptors are alive, and the result is a local.
        let status = unsafe {
            let check = self.lt.cublasLtMatmulAlgoCheck;
            check(self.library.handle, description, a, b, c, d, &algorithm.opaque, &mut found)
        };
        (status == 0).then_some(found.workspace_bytes)
    }

    /// Whether several blocks may share a sum. Split-K is in an algorithm's attributes. Stream-K
    /// has no documented one, but needs workspace for its partial sums.
    pub fn may_split_sums(&self, algorithm: &Algorithm) -> bool {
        !matches!(self.attribute(algorithm, ALGO_CONFIG_SPLITK_NUM), Some(0 | 1))
            || self.attribute(algorithm, ALGO_CONFIG_REDUCTION_SCHEME) != Some(0)
            || algorithm.workspace_bytes > UNSPLIT_WORKSPACE_BYTES
    }

    pub fn id(&self, algorithm: &Algorithm) -> Option<c_int> {
        self.attribute(algorithm, ALGO_CONFIG_ID)
    }

    fn attribute(&self, algorithm: &Algorithm, which: c_int) -> Option<c_int> {
        let mut value = 0;
        let mut written = 0;
        // SAFETY: each attribute in use has four bytes, and the pointers are to locals.
        let status = unsafe {
            let get = self.lt.cublasLtMatmulAlgoConfigGetAttribute;
            get(&algorithm.opaque, which, &mut value, 4, &mut written)
        };
        (status == 0).then_some(value)
    }

    /// Takes a `product` and a `workspace` of the problem's shape. Returns false, having done
    /// nothing, if the algorithm refuses them.
    pub fn run(
        &self,
        problem: &Problem,
        algorithm: &Algorithm,
        product: Gemm,
        workspace: Workspace,
        stream: &Stream,
    ) -> Result<bool> {
        let [description, a, b, c, d] = problem.handles();
        let [at_a, at_b, at_c, at_d] = operands(product).map(|view| view.address);
        let (alpha, beta) = (&product.scale, &f32::from(product.c.is_some()));
        // SAFETY: the descriptors are alive and describe these views; the scalars are read at once.
        #[rustfmt::skip]
        let status = unsafe {
            (self.lt.cublasLtMatmul)(
                self.library.handle, description, alpha, at_a, a, at_b, b, beta, at_c, c, at_d, d,
                &algorithm.opaque, workspace.address, workspace.bytes, stream.handle(),
            )
        };
        if status == NOT_SUPPORTED {
            return Ok(false);
        }
        self.lt.check("cublasLtMatmul", status).map(|()| true)
    }
}

fn describe(lt: &Lt, shape: GemmShape) -> Result<Owned> {
    // SAFETY: the two functions are a pair, and each attribute is a local of the stated size.
    unsafe {
        let description = Owned::new(
            |new| call!(lt, cublasLtMatmulDescCreate(new, COMPUTE_32F, data_type(DType::F32))),
            lt.cublasLtMatmulDescDestroy,
        )?;
        for (attribute, transposed) in (DESC_TRANSA..).zip(shape.transposed.map(i32::from)) {
            let value = (&raw const transposed).cast();
            call!(lt, cublasLtMatmulDescSetAttribute(description.handle, attribute, value, 4))?;
        }
        Ok(description)
    }
}

fn prefer(lt: &Lt, shape: GemmShape) -> Result<Owned> {
    // SAFETY: the two functions are a pair.
    let preference = unsafe {
        let create = |new: &mut _| call!(lt, cublasLtMatmulPreferenceCreate(new));
        Owned::new(create, lt.cublasLtMatmulPreferenceDestroy)?
    };
    let set = |attribute, value: &[u8]| {
        let handle = preference.handle;
        let start = value.as_ptr().cast();
        // SAFETY: the pointer and the size are those of a slice.
        unsafe {
            call!(lt, cublasLtMatmulPreferenceSetAttribute(handle, attribute, start, value.len()))
        }
    };
    set(PREF_MAX_WORKSPACE_BYTES, &(shape.workspace_bytes as u64).to_ne_bytes())?;
    set(PREF_REDUCTION_SCHEME_MASK, &REDUCTION_SCHEME_COMPUTE_TYPE.to_ne_bytes())?;
    for (attribute, layout) in (PREF_MIN_ALIGNMENT_A_BYTES..).zip(shape.layouts) {
        set(attribute, &layout.alignment.to_ne_bytes())?;
    }
    Ok(preference)
}
