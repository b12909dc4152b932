//! Sharing the rows of common prefixes changes no loss and no gradient.

use anyhow::{Context, Result, ensure};
use serde_json::json;
use trainer::backend::{DType, Device};
use trainer::model::decoder::Passes;
use trainer::model::{Lora, Model, Spec, Trained};

use super::support::*;

/// The case's records, and relatives of the first: two that part from it early and late, a copy, and
/// one that stops short.
fn related(name: &str) -> Result<Vec<Record>> {
    let (mut all, vocabulary) = (records(name)?, 50);
    let (ids, labels) = (all[0].input_ids.clone(), all[0].labels.clone());
    for common in [3, ids.len() - 2, ids.len()] {
        let changed = |at: usize| if at < common { ids[at] } else { (ids[at] + 7) % vocabulary };
        all.push(Record {
            input_ids: (0..ids.len()).map(changed).collect(),
            labels: labels.clone(),
        });
    }
    let short = ids.len() - 1;
    all.push(Record { input_ids: ids[..short].to_vec(), labels: labels[..short].to_vec() });
    Ok(all)
}

fn with_dropout() -> Lora {
    Lora { dropout: 0.2, ..lora(&[]) }
}

fn compare(device: &mut Device, model: &Model, name: &str, tolerance: f64) -> Result<()> {
    let rotary_length = |record: &Record| model.architecture.rotary_length(record.input_ids.len());
    let records = related(name)?;
    let mixed = batch(model, &records, None).sharing_prefixes();
    let (short, long): (Vec<_>, Vec<_>) =
        records.into_iter().partition(|it| rotary_length(it) == 0);
    ensure!(
        long.is_empty() || mixed.rows() == mixed.tokens(),
        "rows are shared across frequencies"
    );
    compare_on(device, model, name, &short, tolerance)?;
    // Under longrope, all long sequences rotate alike again.
    if long.len() > 1 && long.iter().all(|it| rotary_length(it) == rotary_length(&long[0])) {
        compare_on(device, model, name, &long, tolerance)?;
    }
    device.clear()
}

/// The shared pass also recomputes its layers, or with DoRA keeps all that it can.
fn compare_on(
    device: &mut Device,
    model: &Model,
    name: &str,
    records: &[Record],
    tolerance: f64,
) -> Result<()> {
    let apart = batch(model, records, Some(7));
    let shared = apart.clone().sharing_prefixes();
    // ChatGLM-6B's prompt sees its own end, so equal prefixes have different activations.
    ensure!((shared.rows() < shared.tokens()) == (name != "chatglm-6b"), "{} rows", shared.rows());
    let keeps_outputs = model.spec.lora().is_some_and(|lora| lora.dora);
    let recomputed = if keeps_outputs { 0 } else { model.architecture.layers.len() };
    let expected = step_on(device, model, records, &apart)?;
    let found =
        step_with(device, model, records, &shared, Passes::Training { recomputed, keeps_outputs })?;
    ensure!((found.loss / expected.loss - 1.0).abs() < 1e-6, "the loss is {}", found.loss);
    let error = relative_error(&found.gradients, &expected.gradients);
    ensure!(error < tolerance, "the gradients are off by {error}");
    Ok(())
}

#[test]
fn in_every_family() -> Result<()> {
    let device = &mut cpu();
    for name in cases() {
        let dora = Lora { dora: true, ..with_dropout() };
        for trained in
            [Trained::Adapter(with_dropout()), Trained::Adapter(dora), Trained::Everything]
        {
            let model = load(device, &case(name), &spec(trained))?;
            disturb(device, &model)?;
            compare(device, &model, name, 1e-5).context(name)?;
        }
    }
    Ok(())
}

#[test]
fn with_a_z_loss_that_scores_more_rows_than_the_layers_have() -> Result<()> {
    let (device, folder) = (&mut cpu(), copy(&case("baichuan2-7b"))?);
    patch(&folder.path().join("config.json"), json!({ "z_loss_weight": 0.01 }))?;
    let model = load(device, folder.path(), &spec(Trained::Everything))?;
    compare(device, &model, "baichuan2-7b", 1e-5)
}

#[test]
fn in_bf16_on_the_simulator() -> Result<()> {
    crate::support::on_gpu(|mut device| {
        let spec =
            Spec { compute: DType::Bf16, storage: NF4, ..spec(Trained::Adapter(with_dropout())) };
        let model = load(&mut device, &case("qwen3"), &spec)?;
        disturb(&mut device, &model)?;
        // Gradients are added before they are rounded to bf16 in one, and after in the other.
        compare(&mut device, &model, "qwen3", 2e-2)
    })
}
