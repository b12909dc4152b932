//! Matrices that bitsandbytes has already quantised. Their codes and scales are copied as they are.

use anyhow::{Context, Result, bail, ensure};
use crc_fast::Digest;
use serde::Deserialize;

use crate::backend::nf4::{BLOCK, GROUP, LEVELS, Nf4Weight, Scales};
use crate::backend::{Device, Matrix};
use crate::model::checkpoint::{StoredTensor, TensorFiles, all_finite};
use crate::model::{BaseTensor, Role, parent_name};

/// The name of the tensor that describes a quantised one.
pub fn state_name(weight: &str) -> String {
    format!("{weight}.quant_state.bitsandbytes__nf4")
}

#[derive(Deserialize)]
struct State {
    blocksize: usize,
    shape: Vec<usize>,
    nested_blocksize: Option<usize>,
    nested_offset: Option<f32>,
}

impl State {
    fn parse(bytes: &[u8], of: &StoredTensor<'_>) -> Result<Self> {
        serde_json::from_slice(bytes)
            .with_context(|| format!("the quantisation state of {of} is damaged"))
    }
}

/// The matrix that the tensor `name` stands for, if it is quantised.
pub fn matrix(checkpoint: &TensorFiles, name: &str) -> Result<Option<BaseTensor>> {
    let Some(state) = checkpoint.find(&state_name(name)) else { return Ok(None) };
    let stored = checkpoint.get(name)?;
    let codes = 2 * stored.elements() * stored.raw_type().1;
    match State::parse(&state.bytes()?, &stored)?.shape[..] {
        [rows, cols] if (1..=codes).contains(&rows.saturating_mul(cols)) => {
            let module = parent_name(name).to_owned();
            Ok(Some(BaseTensor { module, role: Role::Linear, layer: None, rows, cols }))
        }
        _ => bail!("the quantisation state of {stored} gives a shape that its codes do not have"),
    }
}

/// Fills `weight`, and returns it with its offset. All that is read goes into `checksum`.
pub fn load(
    device: &mut Device,
    checkpoint: &TensorFiles,
    name: &str,
    mut weight: Nf4Weight,
    checksum: &mut Digest,
) -> Result<Nf4Weight> {
    let stored = checkpoint.get(name)?;
    let state = checkpoint.get(&state_name(name))?.bytes()?;
    checksum.update(&state);
    let state = State::parse(&state, &stored)?;
    let found = &state.shape;
    let shape = [weight.rows, weight.cols];
    ensure!(*found == shape, "{stored} has the shape {found:?}, but the config implies {shape:?}");
    ensure!(
        state.blocksize == BLOCK && state.nested_blocksize.is_none_or(|size| size == GROUP),
        "{stored} has blocks of {}; only {BLOCK}, in groups of {GROUP}, are implemented",
        state.blocksize
    );
    let part = |suffix: &str| checkpoint.get(&format!("{name}.{suffix}"));
    ensure!(part("quant_map")?.all_floats()? == LEVELS, "{stored} does not use NF4's levels");
    let mut copy = |stored: &StoredTensor<'_>, view| copy(device, stored, view, checksum);
    copy(&stored, weight.codes)?;
    match (&mut weight.scales, state.nested_offset) {
        (Scales::Plain(scales), None) => copy(&part("absmax")?, *scales)?,
        (Scales::Nested { codes, group_scales, map, offset }, Some(nested_offset)) => {
            ensure!(nested_offset.is_finite(), "{stored} has an infinite offset");
            copy(&part("absmax")?, *codes)?;
            copy(&part("nested_absmax")?, *group_scales)?;
            copy(&part("nested_quant_map")?, *map)?;
            *offset = nested_offset;
        }
        _ => bail!("{stored} disagrees with \"bnb_4bit_use_double_quant\" in the config"),
    }
    Ok(weight)
}

/// Goes by bytes, since `bnb_4bit_quant_storage` may dress the codes up as another type.
fn copy(
    device: &mut Device,
    stored: &StoredTensor<'_>,
    view: Matrix,
    checksum: &mut Digest,
) -> Result<()> {
    let bytes = stored.bytes()?;
    let needed = view.byte_range().len();
    ensure!(bytes.len() == needed, "{stored} has {} bytes instead of {needed}", bytes.len());
    ensure!(all_finite(view.dtype, &bytes), "{stored} holds NaN or infinity");
    checksum.update(&bytes);
    device.upload(view, &bytes)
}
