//! PEFT and transformers load what we write, and compute what we do.

use std::path::{Path, PathBuf};

use anyhow::Result;
use serde_json::{Value, json};
use trainer::backend::DType;
use trainer::model::{Architecture, Lora, Spec, Trained};
use trainer::store::adapter::SavedAdapter;
use trainer::store::merge::Merge;
use trainer::store::plain;

use super::support::*;
use crate::runs::Scratch;
use crate::support::{fixture, python};

#[test]
#[ignore = "needs PEFT and transformers in TRAINER_PYTHON"]
fn every_kind_of_output_gives_our_loss_in_python() -> Result<()> {
    let (device, scratch) = (&mut cpu(), tempfile::tempdir()?);
    let new_folder = || anyhow::Ok(tempfile::tempdir_in(scratch.path())?.keep());
    let merged = |adapter: &Path, base: &Path| -> Result<PathBuf> {
        let (folder, merge) =
            (new_folder()?, Merge::prepare(SavedAdapter::open(adapter)?, base, None)?);
        merge.write(&mut cpu(), &folder, DType::F32, |_| {})?;
        Ok(folder)
    };
    let (mut checks, mut adapters) = (Vec::new(), Vec::new());
    let mut check =
        |name: &str, model: &Path, adapter: Option<&Path>, rows: Option<usize>, loss: f64| {
            let batch = case(name).join("batch.json");
            checks.push(
            json!({"model": model, "adapter": adapter, "rows": rows, "batch": batch, "loss": loss}),
        );
        };

    let tokens = |name, saved: &[&str]| -> Result<Lora> {
        let (mut lora, architecture) = (lora(saved), Architecture::read(&case(name))?);
        let ids = records(name)?.swap_remove(0).input_ids;
        ids.iter().rev().take(3).for_each(|&id| lora.train_token(&architecture, id));
        Ok(lora)
    };
    for (name, lora, vocabulary) in [
        ("qwen2", Lora { dora: true, ..lora(&[]) }, None),
        ("llama3", tokens("llama3", &[])?, None),
        ("llama3", tokens("llama3", &["embed_tokens"])?, None),
        ("qwen3", tokens("qwen3", &[])?, None),
        ("mistral", Lora { rslora: true, ..lora(&[]) }, None),
        ("qwen3", lora(&["norm", "input_layernorm", "k_norm", "lm_head"]), None),
        ("llama3", lora(&["embed_tokens"]), None),
        ("llama3", lora(&["lm_head"]), None),
        ("llama3", lora(&[]), Some(390)),
        ("qwen2", lora(&[]), Some(360)),
        ("qwen2", Lora { rslora: true, ..tokens("qwen2", &[])? }, None),
    ] {
        let spec = Spec { vocabulary, ..spec(Trained::Adapter(lora)) };
        let (model, adapter) = saved_adapter(device, &case(name), &spec)?;
        let loss = step(device, &model, &records(name)?)?.loss;
        check(name, &case(name), Some(adapter.path()), vocabulary, loss);
        check(name, &merged(adapter.path(), &case(name))?, None, None, loss);
        adapters.push(adapter);
    }
    for name in ["llama3", "qwen2"] {
        let (model, folder) =
            (load(device, &case(name), &spec(Trained::Everything))?, new_folder()?);
        disturb(device, &model)?;
        plain::write_trained(&folder, &case(name), device, &model)?;
        check(name, &folder, None, None, step(device, &model, &records(name)?)?.loss);
    }
    // PEFT's own DoRA must give the loss of our merged model.
    let dora = fixture("trajectories/dora/final_adapter");
    let model = load(device, &merged(&dora, &case("llama3"))?, &spec(Trained::Everything))?;
    check(
        "llama3",
        &case("llama3"),
        Some(&dora),
        None,
        step(device, &model, &records("llama3")?)?.loss,
    );

    // transformers must reach each checkpoint of a full run by training the base itself.
    let (runs, data) = (Scratch::new(), fixture("trajectories/records.jsonl"));
    let output = runs.train(
        "full",
        "--train_mode full --bf16 false --shuffle false --max_steps 3 --save_steps 1 \
         --per_device_train_batch_size 4 --learning_rate 1e-4 --lr_scheduler_type constant \
         --weight_decay 0.5 --max_grad_norm 1",
    );
    for steps in 1..=3 {
        let checkpoint = output.join(format!("checkpoint-{steps}"));
        let model = load(device, &checkpoint, &spec(Trained::Nothing))?;
        checks.push(json!({
            "model": case("llama3"),
            "training": {"records": data, "steps": steps},
            "batch": case("llama3").join("batch.json"),
            "loss": step(device, &model, &records("llama3")?)?.loss,
        }));
    }

    assert_same_losses(&checks)
}

fn assert_same_losses(checks: &[Value]) -> Result<()> {
    let scratch = tempfile::tempdir()?;
    let list = scratch.path().join("checks.json");
    std::fs::write(&list, json!(checks).to_string())?;
    let losses = python("load_outputs.py", &[&list]);
    for (index, check) in checks.iter().enumerate() {
        let (ours, theirs) = (check["loss"].as_f64().unwrap(), losses[index].as_f64().unwrap());
        assert!((ours - theirs).abs() <= 2e-5, "Python computes {theirs} for {check}");
    }
    Ok(())
}

#[test]
#[ignore = "needs PEFT and transformers in TRAINER_PYTHON"]
fn every_familys_adapter_and_merged_model_load_on_the_class_that_it_names() -> Result<()> {
    let device = &mut cpu();
    let scratch = tempfile::tempdir()?;
    let mut bases = Vec::from_iter(scripted_cases().map(|name| (name, case(name))));
    // bitsandbytes quantises the vision tower too, which the merged model has in 16 bits again.
    let quantized = scratch.path().join("4-bit");
    python("save_in_4bit.py", &[&case("ministral3"), &quantized]);
    bases.push(("ministral3", quantized));

    let mut checks = Vec::new();
    for (index, (name, base)) in bases.into_iter().enumerate() {
        let architecture = Architecture::read(&base)?;
        let mut with_tokens = lora(&["norm"]);
        with_tokens.train_token(&architecture, records(name)?[0].input_ids[4]);
        let others = [Lora { dora: true, ..lora(&[]) }, lora(&["lm_head"])];
        for lora in [with_tokens, others[index % 2].clone()] {
            let (model, adapter) = saved_adapter(device, &base, &spec(Trained::Adapter(lora)))?;
            let loss = step(device, &model, &records(name)?)?.loss;
            let kept = scratch.path().join(format!("adapter{}", checks.len()));
            std::fs::rename(adapter.path(), &kept)?;
            let merged = tempfile::tempdir_in(scratch.path())?.keep();
            Merge::prepare(SavedAdapter::open(&kept)?, &base, None)?.write(
                device,
                &merged,
                DType::F32,
                |_| {},
            )?;
            let batch = case(name).join("batch.json");
            checks.push(json!({"model": merged, "batch": batch, "loss": loss}));
            if architecture.prequantized.is_none() {
                checks.push(json!({"model": base, "adapter": kept, "batch": batch, "loss": loss}));
            }
        }
    }
    assert_same_losses(&checks)
}
