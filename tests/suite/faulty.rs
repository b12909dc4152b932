//! A device that a test can make go wrong.

use anyhow::{Result, ensure};
use trainer::backend::{Backend, BufferId, Checked, DType, Device, Extents, Matrix, Placement};

/// A backend, with `run` in the hands of a test, and the most bytes that one download may take.
struct Faulty<F>(Box<dyn Backend>, F, usize);

impl<F: FnMut(&mut dyn Backend, Checked<'_>) -> Result<()> + Send> Backend for Faulty<F> {
    fn name(&self) -> String {
        "the faulty device".into()
    }

    fn peak_flops(&mut self, _: DType) -> Option<f64> {
        None
    }

    fn allocate(&mut self, buffer: BufferId, bytes: usize, place: Placement) -> Result<()> {
        self.0.allocate(buffer, bytes, place)
    }

    fn free(&mut self, buffer: BufferId) -> Result<()> {
        self.0.free(buffer)
    }

    fn reserve(&mut self, extents: &Extents) -> Result<()> {
        self.0.reserve(extents)
    }

    fn upload(&mut self, buffer: BufferId, offset: usize, bytes: &[u8]) -> Result<()> {
        self.0.upload(buffer, offset, bytes)
    }

    fn download(&mut self, buffer: BufferId, offset: usize, bytes: &mut [u8]) -> Result<()> {
        ensure!(bytes.len() <= self.2, "{} bytes were downloaded at once", bytes.len());
        self.0.download(buffer, offset, bytes)
    }

    fn run(&mut self, op: Checked<'_>) -> Result<()> {
        self.1(&mut *self.0, op)
    }

    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }
}

pub fn device(
    inner: impl Backend + 'static,
    run: impl FnMut(&mut dyn Backend, Checked<'_>) -> Result<()> + Send + 'static,
) -> Device {
    Device::new(Box::new(Faulty(Box::new(inner), run, usize::MAX)))
}

pub fn with_download_limit(inner: impl Backend + 'static, bytes: usize) -> Device {
    let run = |backend: &mut dyn Backend, op: Checked<'_>| backend.run(op);
    Device::new(Box::new(Faulty(Box::new(inner), run, bytes)))
}

/// Replaces each value of `view` by `change` of it.
pub fn edit(backend: &mut dyn Backend, view: Matrix, change: impl Fn(f32) -> f32) -> Result<()> {
    for row in 0..view.rows {
        let range = view.slice_rows(row..row + 1).byte_range();
        let mut bytes = vec![0; range.len()];
        backend.download(view.buffer, range.start, &mut bytes)?;
        let values: Vec<f32> = view.dtype.decode(&bytes).into_iter().map(&change).collect();
        backend.upload(view.buffer, range.start, &view.dtype.encode(&values))?;
    }
    Ok(())
}
