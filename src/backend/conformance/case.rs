//! One case, and the conditions under which it runs.

use std::sync::Arc;

use anyhow::Result;

use super::rig::{Rig, Strides};
use super::tolerance::CaseOutput;
use crate::backend::{DType, Device};

type CaseBody = dyn Fn(&mut Rig<'_>) -> Result<()> + Send + Sync;

#[derive(Clone)]
pub struct Case {
    pub operation: &'static str,
    label: String,
    body: Arc<CaseBody>,
    strides: Strides,
    pub poison: Option<f32>,
    pub typical: bool,
    pub twice: bool,
}

impl Case {
    pub fn new(
        operation: &'static str,
        label: impl Into<String>,
        body: impl Fn(&mut Rig<'_>) -> Result<()> + Send + Sync + 'static,
    ) -> Self {
        let label = label.into();
        let body = Arc::new(body);
        let strides = Strides::Contiguous;
        Self { operation, label, body, strides, poison: None, typical: false, twice: false }
    }

    /// Marks a small case that takes the paths that real training takes.
    pub fn typical(self) -> Self {
        Self { typical: true, ..self }
    }

    /// Demands the same bits from a second run. For cases large enough to be split among threads.
    pub fn twice(self) -> Self {
        Self { twice: true, ..self }
    }

    pub fn strided(self, strides: Strides) -> Self {
        Self { strides, ..self }
    }

    /// Puts `value` in the middle of each [input](super::rig::Fill::Input).
    pub fn poisoned(self, value: f32) -> Self {
        Self { poison: Some(value), ..self }
    }

    pub fn title(&self) -> String {
        let strides = match self.strides {
            Strides::Contiguous => "",
            Strides::Padded => ", strided",
            Strides::Ragged => ", strided and unaligned",
        };
        let poison = self.poison.map(|value| format!(", with {value}")).unwrap_or_default();
        format!("{}{strides}{poison}", self.label)
    }

    pub fn outputs(&self, device: &mut Device, dtype: DType) -> Result<Vec<CaseOutput>> {
        let mut rig = Rig::new(device, dtype, self.strides, self.poison);
        let outputs = (self.body)(&mut rig).and_then(|()| rig.outputs());
        let released = rig.release();
        outputs.and_then(|outputs| released.map(|()| outputs))
    }
}
