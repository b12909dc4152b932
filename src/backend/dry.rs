//! A backend with no memory, on which the real allocation code gives the memory forecast.

use anyhow::{Result, bail};

use super::{Backend, BufferId, Checked, ExpandedLength, Extents, Placement};

pub(super) struct Dry(pub ExpandedLength);

impl Backend for Dry {
    fn name(&self) -> String {
        "forecast".into()
    }

    fn allocate(&mut self, _: BufferId, _: usize, _: Placement) -> Result<()> {
        Ok(())
    }

    fn free(&mut self, _: BufferId) -> Result<()> {
        Ok(())
    }

    fn reserve(&mut self, _: &Extents) -> Result<()> {
        Ok(())
    }

    fn upload(&mut self, _: BufferId, _: usize, _: &[u8]) -> Result<()> {
        Ok(())
    }

    fn download(&mut self, _: BufferId, _: usize, _: &mut [u8]) -> Result<()> {
        bail!("a forecast holds no data")
    }

    fn run(&mut self, _: Checked<'_>) -> Result<()> {
        Ok(())
    }

    fn expanded_length(&self) -> ExpandedLength {
        self.0
    }

    fn synchronize(&mut self) -> Result<()> {
        Ok(())
    }
}
