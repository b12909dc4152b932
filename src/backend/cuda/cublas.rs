//! Matrix products through cuBLASLt, with one cached plan for each shape.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ffi::{c_int, c_void};

use anyhow::{Result, ensure};

use super::driver::{Handle, Memory, Owned, Status, Stream, call};
use super::library::entry_points;
use super::view::{Product, View};
use crate::backend::DType;

const NOT_SUPPORTED: Status = 15;
const COMPUTE_32F: c_int = 68;
const DESC_TRANSA: c_int = 3;
const PREF_MAX_WORKSPACE_BYTES: c_int = 1;
const PREF_REDUCTION_SCHEME_MASK: c_int = 3;
const PREF_MIN_ALIGNMENT_A_BYTES: c_int = 5;
/// A split sum is added up afterwards, in float32. The other schemes round or accumulate in place.
const REDUCTION_SCHEME_COMPUTE_TYPE: u32 = 2;

/// In elements. Several releases have algorithms that fail on an operand that spans more, which a
/// 70B model's MLP does from 37,000 tokens on.
pub const LONGEST_OPERAND: usize = i32::MAX as usize;

/// The number of tokens changes with each micro-batch, and a step makes some twenty plans for it.
const MOST_PLANS: usize = 8192;

#[repr(C)]
#[derive(Default)]
pub struct Heuristic {
    algorithm: [u64; 8],
    workspace_bytes: usize,
    state: Status,
    waves: f32,
    reserved: [c_int; 4],
}

entry_points!(Lt {
    fn cublasLtGetVersion() -> usize;
    fn cublasLtCreate(*mut Handle) -> Status;
    fn cublasLtDestroy(Handle) -> Status;
    fn cublasLtMatmulDescCreate(*mut Handle, c_int, c_int) -> Status;
    fn cublasLtMatmulDescSetAttribute(Handle, c_int, *const c_void, usize) -> Status;
    fn cublasLtMatmulDescDestroy(Handle) -> Status;
    fn cublasLtMatrixLayoutCreate(*mut Handle, c_int, u64, u64, i64) -> Status;
    fn cublasLtMatrixLayoutDestroy(Handle) -> Status;
    fn cublasLtMatmulPreferenceCreate(*mut Handle) -> Status;
    fn cublasLtMatmulPreferenceSetAttribute(Handle, c_int, *const c_void, usize) -> Status;
    fn cublasLtMatmulPreferenceDestroy(Handle) -> Status;
    fn cublasLtMatmulAlgoGetHeuristic(
        Handle, Handle, Handle, Handle, Handle, Handle, Handle, c_int, *mut Heuristic, *mut c_int,
    ) -> Status;
    fn cublasLtMatmul(
        Handle, Handle, *const f32, u64, Handle, u64, Handle, *const f32, u64, Handle, u64, Handle,
        *const [u64; 8], u64, usize, Handle,
    ) -> Status;
});

impl Lt {
    pub fn version(&self) -> [usize; 3] {
        // SAFETY: takes no argument.
        let number = unsafe { (self.cublasLtGetVersion)() };
        [number / 10000, number / 100 % 100, number % 100]
    }

    fn check(&self, call: &str, status: Status) -> Result<()> {
        ensure!(status == 0, "{call} failed with cuBLAS status {status}");
        Ok(())
    }
}

/// A row-major matrix, which column-major cuBLASLt sees as its transpose.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Layout {
    rows: usize,
    cols: usize,
    stride: usize,
    dtype: DType,
    alignment: u32,
}

impl From<View> for Layout {
    fn from(view: View) -> Self {
        let View { rows, cols, stride, dtype, .. } = view;
        Self { rows, cols, stride, dtype, alignment: view.alignment() }
    }
}

fn data_type(dtype: DType) -> c_int {
    match dtype {
        DType::F16 => 2,
        DType::Bf16 => 14,
        _ => 0,
    }
}

/// All that the choice of an algorithm depends on, in cuBLASLt's order A, B, C, D.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Shape {
    layouts: [Layout; 4],
    transposed: [bool; 2],
    workspace_bytes: usize,
}

struct Plan {
    description: Owned,
    layouts: Vec<Owned>,
    algorithm: Option<[u64; 8]>,
}

pub struct Cublas {
    lt: &'static Lt,
    plans: HashMap<Shape, Plan>,
    library: Owned,
}

impl Cublas {
    /// For the current context.
    pub fn new(lt: &'static Lt) -> Result<Self> {
        // SAFETY: the two functions are a pair.
        let library =
            unsafe { Owned::new(|new| call!(lt, cublasLtCreate(new)), lt.cublasLtDestroy)? };
        Ok(Self { lt, plans: HashMap::new(), library })
    }

    /// Returns false, having done nothing, if cuBLASLt has no algorithm for these operands.
    pub fn run(&mut self, product: Product, workspace: &Memory, stream: &Stream) -> Result<bool> {
        // Dᵀ = Bᵀ Aᵀ, so the factors change places.
        let Product { a: second, b: first, scale, c, d } = product;
        let views = [first.view, second.view, c.unwrap_or(d), d];
        let shape = Shape {
            layouts: views.map(Layout::from),
            transposed: [first.transposed, second.transposed],
            workspace_bytes: workspace.bytes,
        };
        if self.plans.len() >= MOST_PLANS {
            self.plans.clear();
        }
        let plan = match self.plans.entry(shape) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(slot) => slot.insert(Plan::new(self.lt, self.library.handle, shape)?),
        };
        let Some(algorithm) = &plan.algorithm else { return Ok(false) };
        let layouts = plan.layout_handles();
        // SAFETY: the descriptors are alive and describe these views; the scalars are read at once.
        let status = unsafe {
            (self.lt.cublasLtMatmul)(
                self.library.handle,
                plan.description.handle,
                &scale,
                views[0].address,
                layouts[0],
                views[1].address,
                layouts[1],
                &f32::from(c.is_some()),
                views[2].address,
                layouts[2],
                views[3].address,
                layouts[3],
                algorithm,
                workspace.address,
                workspace.bytes,
                stream.handle(),
            )
        };
        if status == NOT_SUPPORTED {
            return Ok(false);
        }
        self.lt.check("cublasLtMatmul", status).map(|()| true)
    }
}

impl Plan {
    fn new(lt: &Lt, library: Handle, shape: Shape) -> Result<Self> {
        // A product in place must name C and D by one descriptor.
        let distinct = if shape.layouts[2] == shape.layouts[3] { 3 } else { 4 };
        let layout = |&Layout { rows, cols, stride, dtype, .. }| {
            let (dtype, rows, cols) = (data_type(dtype), rows as u64, cols as u64);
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
        let mut plan = Self { description: describe(lt, shape)?, layouts, algorithm: None };
        let ([a, b, c, d], preference) = (plan.layout_handles(), prefer(lt, shape)?);
        let (mut best, mut count) = (Heuristic::default(), 0);
        // SAFETY: the descriptors are alive, and there is room for the one result asked for.
        let status = unsafe {
            let (description, preference) = (plan.description.handle, preference.handle);
            let find = lt.cublasLtMatmulAlgoGetHeuristic;
            find(library, description, a, b, c, d, preference, 1, &mut best, &mut count)
        };
        if status != NOT_SUPPORTED {
            lt.check("cublasLtMatmulAlgoGetHeuristic", status)?;
            plan.algorithm = (count > 0 && best.state == 0).then_some(best.algorithm);
        }
        Ok(plan)
    }

    fn layout_handles(&self) -> [Handle; 4] {
        [0, 1, 2, self.layouts.len() - 1].map(|index| self.layouts[index].handle)
    }
}

fn describe(lt: &Lt, shape: Shape) -> Result<Owned> {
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

fn prefer(lt: &Lt, shape: Shape) -> Result<Owned> {
    // SAFETY: the two functions are a pair.
    let preference = unsafe {
        let create = |new: &mut _| call!(lt, cublasLtMatmulPreferenceCreate(new));
        Owned::new(create, lt.cublasLtMatmulPreferenceDestroy)?
    };
    let set = |attribute, value: &[u8]| {
        let (handle, start) = (preference.handle, value.as_ptr().cast());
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
