//! Loads the kernels' PTX, a file at a time as it is first needed, and launches them.

use std::any::Any;
use std::collections::HashMap;
use std::ffi::{CString, c_int, c_void};
use std::path::PathBuf;
use std::ptr::null_mut;

use anyhow::{Context, Result, ensure};

use super::driver::{Driver, Handle, Owned, Stream, call};
use crate::backend::DType;

macro_rules! embed {
    ($($name:literal)*) => {
        &[$(($name, include_str!(concat!("../../../kernels/ptx/", $name, ".ptx")))),*]
    };
}

const EMBEDDED: &[(&str, &str)] = embed! {
    "activation" "convert" "cross_entropy" "embedding" "lengths" "matmul" "nf4" "norm" "optimizer"
    "rotary" "scale" "tails" "tokens" "transpose"
    "attention_f32.64" "attention_f32.128" "attention_f32.256"
    "attention_forward.bf16.64" "attention_forward.bf16.128" "attention_forward.bf16.256"
    "attention_forward.f16.64" "attention_forward.f16.128" "attention_forward.f16.256"
    "attention_keys.bf16.64" "attention_keys.bf16.128" "attention_keys.bf16.256"
    "attention_keys.f16.64" "attention_keys.f16.128" "attention_keys.f16.256"
    "attention_queries.bf16.64" "attention_queries.bf16.128" "attention_queries.bf16.256"
    "attention_queries.f16.64" "attention_queries.f16.128" "attention_queries.f16.256"
    "lora_expand.bf16" "lora_expand.f16"
    "lora_gradient.bf16.16" "lora_gradient.bf16.64" "lora_gradient.f16.16" "lora_gradient.f16.64"
    "lora_project.bf16.16" "lora_project.bf16.64" "lora_project.f16.16" "lora_project.f16.64"
};

/// How PTX files name a 16-bit type.
pub fn type_name(dtype: DType) -> &'static str {
    if dtype == DType::Bf16 { "bf16" } else { "f16" }
}

#[derive(Clone, Copy)]
pub struct Grid {
    pub blocks: (usize, usize),
    pub threads: usize,
    pub shared_bytes: usize,
}

impl Grid {
    pub fn new(blocks: usize, threads: usize) -> Self {
        Self { blocks: (blocks, 1), threads, shared_bytes: 0 }
    }

    /// For a kernel that uses `Cell<per_thread>`.
    pub fn cells(rows: usize, cols: usize, per_thread: usize) -> Self {
        let cells = cols.div_ceil(per_thread);
        let threads = cells.next_multiple_of(32).min(256);
        Self::new(rows * cells.div_ceil(threads), threads)
    }
}

/// `Jobs` of `kernels/common.cuh`.
#[repr(C)]
pub struct Jobs<T> {
    list: [T; MOST_JOBS],
    count: i32,
}

pub const MOST_JOBS: usize = 8;

impl<T: Copy> Jobs<T> {
    /// Takes from one to [`MOST_JOBS`].
    pub fn new(jobs: &[T]) -> Self {
        let mut list = [jobs[0]; MOST_JOBS];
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
    /// Replaces the embedded PTX.
    folder: Option<PathBuf>,
    modules: HashMap<String, Module>,
}

impl Kernels {
    pub fn new(driver: &'static Driver) -> Self {
        let folder = std::env::var_os("TRAINER_KERNELS").filter(|folder| !folder.is_empty());
        Self { driver, folder: folder.map(PathBuf::from), modules: HashMap::new() }
    }

    /// Checks the arguments' sizes against the kernel's. Their addresses come from checked views.
    pub fn launch(
        &mut self,
        stream: &Stream,
        (file, name): (&str, &str),
        grid: Grid,
        arguments: &[&dyn Any],
    ) -> Result<()> {
        const MAX_DYNAMIC_SHARED_SIZE_BYTES: c_int = 8;
        if !self.modules.contains_key(file) {
            let module = self.load(file).with_context(|| format!("cannot load {file}.ptx"))?;
            self.modules.insert(file.to_owned(), module);
        }
        let function = self.modules.get_mut(file).and_then(|module| module.functions.get_mut(name));
        let function = function.with_context(|| format!("{file}.ptx has no kernel {name}"))?;
        let (driver, handle, expected) = (self.driver, function.handle, &function.parameter_bytes);
        ensure!(
            arguments.iter().map(|&argument| size_of_val(argument)).eq(expected.iter().copied()),
            "{name} in {file}.ptx takes arguments of {expected:?} bytes, unlike this binary's kernel"
        );
        let mut pointers: Vec<*const c_void> =
            arguments.iter().map(|&argument| std::ptr::from_ref(argument).cast()).collect();
        let (x, y) = (u32::try_from(grid.blocks.0)?, u32::try_from(grid.blocks.1)?);
        let (threads, shared) = (grid.threads as u32, grid.shared_bytes as u32);
        // SAFETY: there is one pointer for each parameter, to as many bytes as the driver reads.
        unsafe {
            if grid.shared_bytes > function.allowed_shared_bytes {
                call!(
                    driver,
                    cuFuncSetAttribute(handle, MAX_DYNAMIC_SHARED_SIZE_BYTES, shared as c_int)
                )?;
                function.allowed_shared_bytes = grid.shared_bytes;
            }
            let (stream, pointers) = (stream.handle(), pointers.as_mut_ptr());
            call!(
                driver,
                cuLaunchKernel(
                    handle,
                    x,
                    y,
                    1,
                    threads,
                    1,
                    1,
                    shared,
                    stream,
                    pointers,
                    null_mut()
                )
            )
        }
        .with_context(|| format!("cannot launch {name}"))
    }

    fn load(&self, file: &str) -> Result<Module> {
        let ptx = match &self.folder {
            Some(folder) => std::fs::read_to_string(folder.join(format!("{file}.ptx")))
                .with_context(|| format!("TRAINER_KERNELS is {}", folder.display()))?,
            None => {
                EMBEDDED.iter().find(|(name, _)| *name == file).context("not built in")?.1.into()
            }
        };
        let (driver, image) = (self.driver, CString::new(ptx.as_str())?);
        // SAFETY: the two functions are a pair, and the image is a C string.
        let loaded = unsafe {
            Owned::new(
                |new| call!(driver, cuModuleLoadData(new, image.as_ptr())),
                driver.cuModuleUnload,
            )?
        };
        let mut functions = HashMap::new();
        for (name, parameter_bytes) in signatures(&ptx) {
            let (mut handle, symbol) = (Handle::NULL, CString::new(name)?);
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

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_generated_file_is_embedded() {
        let files = glob::glob(concat!(env!("CARGO_MANIFEST_DIR"), "/kernels/ptx/*.ptx")).unwrap();
        assert_eq!(files.count(), EMBEDDED.len());
    }
}
