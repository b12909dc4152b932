//! The families through the real binary, each with its own draw of mode and task.

use std::fs;

use anyhow::Result;
use rand::SeedableRng;
use rand::seq::SliceRandom;
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};

use super::support::*;
use crate::runs::{Scratch, expect_status, logged};
use crate::support::trainer;

const MODES: [&str; 4] = ["lora", "qlora", "full", "qlora --use_dora"];
const TASKS: [&str; 3] = ["sft", "pretrain", "dpo"];

/// Four records that start alike, so that they share a prefix.
fn write_data(scratch: &Scratch, task: &str) -> Result<()> {
    let record = |answer: &str| {
        let prompt = format!("Say a word about the lamp: {answer}");
        match task {
            "sft" => json!({"instruction": prompt, "output": answer}),
            "dpo" => json!({"prompt": prompt, "chosen": answer, "rejected": "No"}),
            _ => json!({"text": prompt}),
        }
    };
    let lines = ["lit", "out", "it burns", "red"].map(|answer| format!("{}\n", record(answer)));
    Ok(fs::write(scratch.path("data.jsonl"), lines.concat())?)
}

fn goes_through_every_command(name: &str, mode: &str, task: &str) -> Result<()> {
    let scratch = Scratch::new();
    let base = with_tokenizer(name)?;
    write_data(&scratch, task)?;
    let flags = format!(
        "--model_name_or_path {} --train_file data.jsonl --train_mode {mode} --task_type {task} \
         --bf16 false --lora_rank 4 --max_seq_length 64 --max_steps 2 --learning_rate 1e-3 --device cpu",
        base.path().display()
    );
    // Prefixes are shared in the first run. The second has none to share, and recomputes.
    let together = scratch.train("together", &format!("{flags} --per_device_train_batch_size 4"));
    let apart = scratch.train(
        "apart",
        &format!(
            "{flags} --nproc 2 --per_device_train_batch_size 2 --micro_batch_tokens 1 \
             --gradient_checkpointing always --divergence_guard false"
        ),
    );
    for key in ["loss", "grad_norm"] {
        let [found, expected] = [&apart, &together].map(|output| logged(output, key));
        let is_close = |(a, b): (&f64, &f64)| (a / b - 1.0).abs() < 1e-4;
        assert!(
            found.len() == 2 && found.iter().zip(&expected).all(is_close),
            "{found:?} {expected:?}"
        );
    }

    let run =
        |words: &str| expect_status(trainer(&scratch.path("")).args(words.split_whitespace()), 0);
    assert!(run(&format!("check {flags}")).contains("activations"));
    let chat = "chat --device cpu --prompt Hi --temperature 0 --max_new_tokens 3";
    if mode == "full" {
        run(&format!("{chat} --model together"));
    } else {
        run(&format!("{chat} --adapter together"));
        assert!(run("merge --adapter together --output merged").contains("Wrote"));
    }
    let config = base.path().join("config.json");
    let bench = format!(
        "bench --json --model-config {} --train_mode {mode} --device cpu --lora_rank 4 \
         --max_seq_length 32 --per_device_train_batch_size 1 --max_steps 1",
        config.display()
    );
    let printed = trainer(&scratch.path("")).args(bench.split_whitespace()).output()?;
    assert!(printed.status.success(), "{printed:?}");
    let figures: Value = serde_json::from_slice(&printed.stdout)?;
    assert!(figures["train_flops_per_second"].as_f64().is_some_and(|rate| rate > 0.0), "{figures}");
    Ok(())
}

/// Each family gets `count` of the pairs, which are dealt out in a seeded order.
fn every_family(count: usize) -> Result<()> {
    let mut pairs = Vec::from_iter(MODES.iter().flat_map(|mode| TASKS.map(|task| (mode, task))));
    pairs.shuffle(&mut ChaCha8Rng::seed_from_u64(17));
    let mut pairs = pairs.into_iter().cycle();
    for name in scripted_cases() {
        for (mode, task) in pairs.by_ref().take(count) {
            println!("{name}: {mode}, {task}");
            goes_through_every_command(name, mode, task)?;
        }
    }
    Ok(())
}

#[test]
fn every_family_trains_alike_on_two_ranks_and_then_chats_merges_and_benches() -> Result<()> {
    every_family(1)
}

#[test]
#[ignore = "starts the trainer some 1,500 times"]
fn so_it_does_in_every_mode_and_task() -> Result<()> {
    every_family(MODES.len() * TASKS.len())
}
