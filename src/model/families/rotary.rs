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
    Positions::Rotary { pairing, frequencies }
}

/// Reads `rope_theta` with `rope_scaling`, or `rope_parameters`, which holds both.
pub fn read(config: &Config, head_size: usize) -> Result<Positions> {
    config.only("partial_rotary_factor", 1)?;
    let theta = config.positive("rope_theta", Some(10_000.0))?;
    let mut section = None;
    for key in ["rope_parameters", "rope_scaling"] {
        let Some(found) = config.section(key)? else { continue };
        let inherited = section.as_ref().map_or(theta, |&(theta, _)| theta);
        let theta = found.positive("rope_theta", Some(inherited))?;
        section = Some((theta, scaled(&found, theta, head_size).context(key)?));
    }
    Ok(match section {
        Some((_, scaled)) => positions(Pairing::Halves, scaled),
        None => positions(Pairing::Halves, frequencies(theta, head_size)),
    })
}

fn scaled(section: &Config, theta: f64, head_size: usize) -> Result<Vec<f64>> {
    let plain = frequencies(theta, head_size);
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
    section.only("partial_rotary_factor", 1)?;
    section.ignore(&["original_max_position_embeddings"]);
    section.refuse_unread(|_| true)?;
    Ok(scaled)
}
