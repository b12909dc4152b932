//! Loads the kernels' PTX, a file at a time as it is first needed, and launches them.

use std::any::Any;
use std::collections::HashMap;
use std::ffi::{CString, c_int, c_void};
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};

use super::driver::{Driver, Handle, Owned, Stream, call};
use super::manifest::{Grid, KernelManifest};

/// `Jobs` of `kernels/common.cuh`.
#[repr(C)]
pub struct Jobs<T, const MOST: usize = MOST_JOBS> {
    list: [T; MOST],
    count: i32,
}

pub const MOST_JOBS: usize = 8;

impl<T: Copy + Default, const MOST: usize> Jobs<T, MOST> {
    /// Takes up to `MOST`.
    pub fn new(jobs: &[T]) -> Self {
        let mut list = [T::default(); MOST];
        list[..jobs.len()].copy_from_slice(jobs);
        Self { list, count: jobs.len() as i32 }
    }
}

struct Function {
    handle: Handle,
    parameter_bytes: Vec<usize>,
    allowed_shared_bytes: usize,
}

struct Module {
    functions: HashMap<String, Function>,
    _loaded: Owned,
}

pub struct Kernels {
    driver: &'static Driver,
    pub manifest: KernelManifest,
    modules: HashMap<&'static str, Module>,
}

impl Kernels {
    pub fn new(driver: &'static Driver, capability: (u32, u32)) -> Result<Self> {
        Ok(Self { driver, manifest: KernelManifest::new(capability)?, modules: HashMap::new() })
    }

    /// Checks the arguments' sizes against the kernel's. Their addresses come from checked views.
    pub fn launch(&mut self, stream: &Stream, grid: Grid, arguments: &[&dyn Any]) -> Result<()> {
        const MAX_SHARED_BYTES: c_int = 8;
        let kernel = grid.kernel;
        let file = &*grid.kernel.file;
        let name = grid.kernel.function();
        if !self.modules.contains_key(file) {
            let module = self.load(file).with_context(|| format!("cannot load {file}"))?;
            self.modules.insert(file, module);
        }
        let function = self.modules.get_mut(file).and_then(|module| module.functions.get_mut(name));
        let function = function.with_context(|| format!("{file} has no kernel {name}"))?;
        let driver = self.driver;
        let handle = function.handle;
        let expected = &function.parameter_bytes;
        ensure!(
            arguments.iter().map(|&argument| size_of_val(argument)).eq(expected.iter().copied()),
            "{name} in {file} takes arguments of {expected:?} bytes, unlike this binary's kernel"
        );
        let mut pointers: Vec<*const c_void> =
            arguments.iter().map(|&argument| std::ptr::from_ref(argument).cast()).collect();
        let (x, y) = (u32::try_from(grid.blocks.0)?, u32::try_from(grid.blocks.1)?);
        let shared = kernel.shared_bytes as u32;
        if kernel.shared_bytes > function.allowed_shared_bytes {
            // SAFETY: takes no pointer.
            unsafe {
                call!(driver, cuFuncSetAttribute(handle, MAX_SHARED_BYTES, shared as c_int))?
            };
            function.allowed_shared_bytes = kernel.shared_bytes;
        }
        let threads = grid.threads as u32;
        let list = pointers.as_mut_ptr();
        // SAFETY: there is one pointer for each parameter, to as many bytes as the driver reads.
        let status = unsafe {
            let launch = driver.cuLaunchKernel;
            launch(handle, x, y, 1, threads, 1, 1, shared, stream.handle(), list, null_mut())
        };
        driver.check("cuLaunchKernel", status).with_context(|| format!("cannot launch {name}"))
    }

    #[tracing::instrument(name = "load_kernels", level = "debug", skip(self))]
    fn load(&self, file: &str) -> Result<Module> {
        let ptx = self.manifest.read(file)?;
        let driver = self.driver;
        let image = CString::new(ptx.as_str())?;
        // SAFETY: the two functions are a pair, and the image is a C string.
        let loaded = unsafe {
            Owned::new(
                |new| call!(driver, cuModuleLoadData(new, image.as_ptr())),
                driver.cuModuleUnload,
            )?
        };
        let mut functions = HashMap::new();
        for (name, parameter_bytes) in signatures(&ptx) {
            let mut handle = Handle::NULL;
            let symbol = CString::new(name)?;
            // SAFETY: the module is alive, and the name is a C string.
            unsafe {
                call!(driver, cuModuleGetFunction(&mut handle, loaded.handle, symbol.as_ptr()))?
            };
            functions
                .insert(name.into(), Function { handle, parameter_bytes, allowed_shared_bytes: 0 });
        }
        Ok(Module { functions, _loaded: loaded })
    }
}

/// Each kernel's name and the sizes of its parameters, which are `.u32 name` or `.b8 name[24]`.
fn signatures(ptx: &str) -> impl Iterator<Item = (&str, Vec<usize>)> {
    let bytes = |parameter: &str| match parameter.split_once('[') {
        Some((_, length)) => length.trim().trim_end_matches(']').parse().unwrap_or(0),
        None if parameter.contains("64 ") => 8,
        None => 4,
    };
    ptx.split(".entry").skip(1).filter_map(move |entry| {
        let (name, parameters) = entry.split_once(')')?.0.split_once('(')?;
        Some((name.trim(), parameters.split(',').map(bytes).collect()))
    })
}
