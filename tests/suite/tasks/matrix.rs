//! Every task in every mode: a resumed run ends with the same bytes, and its result is complete.

use std::fs;
use std::sync::Arc;

use anyhow::Result;
use trainer::text::{Template, Tokenizer};

use super::{CHATS, On, base_model, inputs};
use crate::runs::{ADAPTER, Scratch, json, logged};

const PAIRS: [&str; 2] = [
    r#"{"prompt": "Hi", "chosen": "Yes", "rejected": "No"}"#,
    r#"{"prompt": "Go", "chosen": "No", "rejected": "Up"}"#,
];
const DOCUMENTS: [&str; 2] = [r#"{"text": "The lamp was lit."}"#, r#"{"text": "It burned on."}"#];

const TASKS: [(&str, &[&str]); 3] = [("sft", &CHATS), ("pretrain", &DOCUMENTS), ("dpo", &PAIRS)];
const MODES: [&str; 5] = ["qlora", "lora", "full", "qlora --use_dora", "lora --use_dora"];

fn resumes_exactly(on: On, (task, records): (&str, &[&str]), modes: &[&str]) -> Result<()> {
    let (scratch, model) = (Scratch::new(), base_model("llama3")?);
    let inputs = inputs(&scratch, model.path(), "data.jsonl", records);
    for (number, &mode) in modes.iter().enumerate() {
        let flags = format!(
            "{inputs} --task_type {task} --train_mode {mode} --bf16 --lora_rank 8 --max_steps 2 \
             --save_steps 1 --per_device_train_batch_size 1 --learning_rate 1e-3"
        );
        let name = format!("whole{number}");
        let whole = on.train(&scratch, &name, &flags);
        let resume = format!("{flags} --resume_from_checkpoint {name}/checkpoint-1");
        let resumed = on.train(&scratch, &format!("resumed{number}"), &resume);
        let result = if mode == "full" { "model.safetensors" } else { ADAPTER };
        for file in [result, "checkpoint-2/optimizer.safetensors"] {
            assert!(fs::read(whole.join(file))? == fs::read(resumed.join(file))?, "{mode}: {file}");
        }
        let earlier = fs::read(whole.join("checkpoint-1").join(result))?;
        assert!(earlier != fs::read(whole.join(result))?, "{mode}: step 2 changed nothing");
        let tokenizer = Arc::new(Tokenizer::load(&whole)?.expect("the tokenizer is saved"));
        assert!(Template::is_saved_in(&whole), "{mode}: no template is saved");
        Template::of_adapter(&whole, None, tokenizer)?;
    }
    Ok(())
}

fn every_combination(on: On) -> Result<()> {
    TASKS.into_iter().try_for_each(|task| resumes_exactly(on, task, &MODES))
}

#[test]
fn every_combination_resumes_exactly_on_the_cpu() -> Result<()> {
    every_combination(On::Cpu)
}

#[test]
fn each_task_resumes_exactly_on_the_simulator() -> Result<()> {
    let mut diagonal = TASKS.into_iter().zip(["qlora --use_dora", "full", "lora"]);
    diagonal.try_for_each(|(task, mode)| resumes_exactly(On::Simulator, task, &[mode]))
}

#[test]
#[ignore = "thirty runs on the simulator are slow"]
fn every_combination_resumes_exactly_on_the_simulator() -> Result<()> {
    every_combination(On::Simulator)
}

#[test]
fn pretraining_reports_a_falling_perplexity() -> Result<()> {
    let (scratch, model) = (Scratch::new(), base_model("llama3")?);
    let flags = format!(
        "{} --task_type pretrain --eval_file data.jsonl --do_eval --max_steps 3 --learning_rate 1e-2",
        inputs(&scratch, model.path(), "data.jsonl", &DOCUMENTS)
    );
    let output = scratch.train("out", &flags);
    let (losses, perplexities) = (logged(&output, "eval_loss"), logged(&output, "eval_perplexity"));
    let last = *perplexities.last().unwrap();
    assert!(last < perplexities[0] && (last.ln() - losses.last().unwrap()).abs() < 1e-9);
    assert_eq!(json(&output.join("all_results.json"))["eval_perplexity"], last);
    Ok(())
}
