//! How attention learns where tokens are, and the tables that this takes on the device.

use anyhow::Result;

use crate::backend::op::Pairing;
use crate::backend::{DType, Device, Matrix, Purpose};
use crate::model::Architecture;

#[derive(Clone, Debug, PartialEq)]
pub enum Positions {
    /// The causal mask alone tells the order.
    None,
    /// Pair `i` of a head's first `2 · frequencies.len()` channels turns by position · frequency,
    /// and is multiplied by `factor`.
    Rotary { pairing: Pairing, frequencies: Vec<f32>, factor: f32 },
    /// One slope for each head.
    Alibi { slopes: Vec<f32> },
}

/// Layers with the same positions have one table.
pub(super) struct PositionTables(Vec<(Positions, Matrix)>);

impl PositionTables {
    pub fn allocate(
        device: &mut Device,
        architecture: &Architecture,
        longest: usize,
    ) -> Result<Self> {
        let mut tables: Vec<(Positions, Matrix)> = Vec::new();
        for positions in architecture.attentions().map(|attention| &attention.positions) {
            if tables.iter().all(|(known, _)| known != positions) {
                tables.extend(positions.table(device, longest)?.map(|it| (positions.clone(), it)));
            }
        }
        Ok(Self(tables))
    }

    pub fn of(&self, positions: &Positions) -> Matrix {
        self.0.iter().find(|(known, _)| known == positions).expect("every layer has a table").1
    }
}

impl Positions {
    /// The cosines and sines at each position, or the slopes.
    fn table(&self, device: &mut Device, longest: usize) -> Result<Option<Matrix>> {
        let (frequencies, factor) = match self {
            Self::None => return Ok(None),
            Self::Rotary { frequencies, factor, .. } => (frequencies, factor),
            Self::Alibi { slopes } => {
                let table = device.allocate(Purpose::Activations, 1, slopes.len(), DType::F32)?;
                return device.upload(table, slopes).map(|()| Some(table));
            }
        };
        // ChatGLM-6B's second axis counts from 1.
        let rows = longest + 1;
        let table =
            device.allocate(Purpose::Activations, rows, 2 * frequencies.len(), DType::F32)?;
        if !device.is_dry() {
            // The angles are float32 whatever the compute type: in 16 bits, positions above 256 collide.
            let row = |position: usize| {
                let angles = frequencies.iter().map(move |frequency| position as f32 * frequency);
                angles.clone().map(f32::cos).chain(angles.map(f32::sin)).map(move |it| it * factor)
            };
            device.upload(table, &(0..rows).flat_map(row).collect::<Vec<f32>>())?;
        }
        Ok(Some(table))
    }
}
