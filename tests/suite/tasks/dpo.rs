//! DPO against TRL, and which model is its reference.

use std::fs;

use super::On;
use crate::runs::*;
use crate::support::fixture;

/// One step on the three pairs of the golden case.
fn golden_step(scratch: &Scratch) -> String {
    let batch = json(&fixture("trajectories/dpo/batch.json"));
    let lines = batch["pairs"].as_array().unwrap().iter().map(|pair| format!("{pair}\n"));
    fs::write(scratch.path("pairs.jsonl"), lines.collect::<String>()).unwrap();
    "--task_type dpo --train_file pairs.jsonl --bf16 false --max_steps 1 \
     --per_device_train_batch_size 3"
        .into()
}

fn continued() -> String {
    format!("--adapter_name_or_path {}", fixture("models/llama3/adapter").display())
}

fn follows_trl(on: On) {
    let scratch = Scratch::new();
    let flags = format!(
        "{} {} --train_mode lora --dpo_reference base --beta 0.1 --max_grad_norm 0 \
         --adam_beta1 0 --lora_dropout 0.3",
        golden_step(&scratch),
        continued()
    );
    let output = on.train(&scratch, "out", &flags);
    let expected = json(&fixture("trajectories/dpo/expected.json"));
    // A log-probability sums a dozen losses, each known to 2e-5.
    for (key, tolerance) in [
        ("loss", 2e-5),
        ("grad_norm", 2e-5 * 6.64),
        ("rewards/chosen", 2e-5),
        ("rewards/rejected", 2e-5),
        ("rewards/margins", 2e-5),
        ("rewards/accuracies", 0.0),
        ("logps/chosen", 2e-4),
        ("logps/rejected", 2e-4),
    ] {
        let (found, expected) = (logged(&output, key)[0], expected[key].as_f64().unwrap());
        assert!((found - expected).abs() <= tolerance, "{key} is {found}, not {expected}");
    }
    let stored = tensors(&fixture("trajectories/dpo/expected.safetensors")).into_iter();
    let gradients = stored.map(|(name, values)| (name.replace("grad.", ""), values)).collect();
    let distance = worst_distance(&first_moments(&output), &gradients);
    assert!(distance < 1e-4, "the gradients are off by {distance}");
}

#[test]
fn a_step_follows_trl_on_the_cpu() {
    follows_trl(On::Cpu);
}

#[test]
fn a_step_follows_trl_on_the_simulator() {
    follows_trl(On::Simulator);
}

#[test]
fn a_run_starts_at_ln_2_and_then_prefers_the_chosen_answers() {
    let scratch = Scratch::new();
    let dora =
        format!("--adapter_name_or_path {}", fixture("trajectories/dora/final_adapter").display());
    let kinds = [
        "",
        "--bf16 --use_dora",
        "--train_mode full",
        "--dpo_reference base --micro_batch_tokens 1",
        &continued(),
        &dora,
    ];
    for (number, kind) in kinds.into_iter().enumerate() {
        let flags = format!("{} --max_steps 3 --learning_rate 1e-3 {kind}", golden_step(&scratch));
        let output = scratch.train(&format!("out{number}"), &flags);
        let losses = logged(&output, "loss");
        assert!((losses[0] - 2f64.ln()).abs() < 1e-6 && losses[2] < 0.6, "{kind}: {losses:?}");
        assert_eq!(logged(&output, "rewards/accuracies")[2], 1.0, "{kind}");
        let page = std::fs::read_to_string(output.join("report.html")).unwrap();
        assert!(page.contains("Preference accuracy") && page.contains("Reward margin"), "{kind}");
    }
}
