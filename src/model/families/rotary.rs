//! Rotary frequencies, and the ways in which a config stretches them.

use std::f64::consts::TAU;

use anyhow::{Context, Result, bail, ensure};

use crate::backend::op::Pairing;
use crate::model::config::Config;
use crate::model::decoder::Positions;

/// `θ^(−2i / width)` for each pair of `width` channels.
pub fn frequencies(theta: f64, width: usize) -> impl Iterator<Item = f64> {
    (0..width / 2).map(move |pair| theta.powf(-2.0 * pair as f64 / width as f64))
}

pub fn positions(pairing: Pairing, frequencies: impl IntoIterator<Item = f64>) -> Positions {
    let frequencies = frequencies.into_iter().map(|frequency| frequency as f32).collect();
    Positions::Rotary { pairing, frequencies, factor: 1.0 }
}

/// Rotation of whole heads, in halves.
pub fn read(config: &Config, head_size: usize) -> Result<Positions> {
    let (share, frequencies) = share_and_frequencies(config, head_size)?;
    ensure!(share == 1.0, "\"partial_rotary_factor\": {share} is not implemented; only 1 is");
    Ok(positions(Pairing::Halves, frequencies))
}

/// Rotation of the share of each head that `partial_rotary_factor` gives.
pub fn partial(config: &Config, head_size: usize, pairing: Pairing) -> Result<Positions> {
    Ok(positions(pairing, share_and_frequencies(config, head_size)?.1))
}

/// Reads `rope_theta` with `rope_scaling`, or `rope_parameters`, which holds both.
fn share_and_frequencies(config: &Config, head_size: usize) -> Result<(f64, Vec<f64>)> {
    let mut theta = config.positive("rope_theta", Some(10_000.0))?;
    let mut share = config.positive("partial_rotary_factor", Some(1.0))?;
    let mut stretched = None;
    for key in ["rope_parameters", "rope_scaling"] {
        let Some(section) = config.section(key)? else { continue };
        theta = section.positive("rope_theta", Some(theta))?;
        share = section.positive("partial_rotary_factor", Some(share))?;
        stretched = Some(scaled(&section, theta, width(head_size, share)?).context(key)?);
    }
    let plain = frequencies(theta, width(head_size, share)?);
    Ok((share, stretched.unwrap_or_else(|| plain.collect())))
}

fn width(head_size: usize, share: f64) -> Result<usize> {
    let width = (head_size as f64 * share) as usize;
    ensure!(
        share == 1.0 || width.is_multiple_of(2) && (2..=head_size).contains(&width),
        "a \"partial_rotary_factor\" of {share} picks no whole pairs of {head_size} channels"
    );
    Ok(width)
}

fn scaled(section: &Config, theta: f64, width: usize) -> Result<Vec<f64>> {
    let plain = frequencies(theta, width);
    let kind = section.get::<String>("rope_type")?.or(section.get("type")?);
    let scaled = match kind.as_deref().unwrap_or("default") {
        "default" => plain.collect(),
        "linear" => {
            let factor = section.positive("factor", None)?;
            plain.map(|frequency| frequency / factor).collect()
        }
        "llama3" => {
            let factor = section.positive("factor", None)?;
            let low = section.positive("low_freq_factor", None)?;
            let high = section.positive("high_freq_factor", None)?;
            let original = section.positive("original_max_position_embeddings", None)?;
            ensure!(high > low, "high_freq_factor must be above low_freq_factor");
            let stretch = |frequency: f64| {
                let kept = ((original * frequency / TAU - low) / (high - low)).clamp(0.0, 1.0);
                frequency * (kept + (1.0 - kept) / factor)
            };
            plain.map(stretch).collect()
        }
        other => bail!(
            "the type \"{other}\" is not implemented; \"linear\" and \"llama3\" are. If it only \
             extends the model's native context, remove it to train within that context"
        ),
    };
    section.ignore(&["original_max_position_embeddings"]);
    section.refuse_unread(|_| true)?;
    Ok(scaled)
}
