//! Features at random, a few at a time. Each combination is refused before training, with the reason,
//! or else it trains, resumes to the same bytes and merges. How a step is spread over ranks, passes
//! and memory changes its result only by rounding.
//!
//! `TRAINER_SEED=1000 TRAINER_COMBINATIONS=500 cargo test --test suite combinations` tries others.

use std::fs;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use rand::seq::IndexedRandom;
use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use serde_json::{Value, json};
use trainer::args::Plan;

use crate::model::support::{case, with_tokenizer};
use crate::runs::{ADAPTER, Scratch, edit_state, expect_status, json, logged};
use crate::support::{needs_simulator, simulated, trainer};

/// Between them they have every kind of body, norm, head and position.
const FAMILIES: [&str; 9] = [
    "llama3",
    "baichuan2-13b",
    "chatglm-6b",
    "gemma3",
    "gemma4-e",
    "gemma4-moe",
    "glm4-moe",
    "qwen3-next",
    "qwen3.5",
];

/// Without the guard, whose self-tests would take most of the time. Adam's usual epsilon would turn
/// the rounding of a tiny gradient into a whole step.
const SHORT: &str = "--train_file sft.jsonl --max_steps 2 --save_steps 1 --max_seq_length 64 \
                     --per_device_train_batch_size 2 --lora_rank 4 --lora_dropout 0 --bf16 false \
                     --learning_rate 1e-3 --adam_epsilon 1e-5 --divergence_guard false";

/// A combination has at most one of a row.
const FEATURES: &[&[&str]] = &[
    &[
        "--task_type pretrain --train_file pretrain.jsonl",
        "--task_type dpo --train_file dpo.jsonl",
        "--task_type dpo --train_file dpo.jsonl --pref_loss simpo",
        "--task_type dpo --train_file dpo.jsonl --pref_loss orpo_trl",
        "--task_type grpo --num_generations 2 --max_completion_length 4 \
         --reward_command [\"sh\",\"reward.sh\"]",
        "--task_type grpo --num_generations 2 --max_completion_length 4 --beta 0.1 \
         --num_iterations 2 --reward_command [\"sh\",\"reward.sh\"]",
    ],
    &["--train_mode lora", "--train_mode full"],
    // No gradient survives that loss scale, so the run leaves fp16.
    &["--bf16 true", "--fp16", "--fp16 --loss_scale 4000000000"],
    &["--matmul_precision int8"],
    &["--use_dora"],
    &["--use_rslora"],
    &["--lora_dropout 0.2"],
    &["--pissa_init --pissa_iter 2"],
    &["--loraplus_lr_ratio 4 --weight_decay 0.1"],
    &["--lora_target experts,router", "--modules_to_save lm_head"],
    &["--adapter_name_or_path adapter"],
    &["--add_special_tokens <new>"],
    &["--packing true"],
    &["--neftune_noise_alpha 5"],
    &["--label_smoothing_factor 0.1"],
    &[
        "--val_size 2 --eval_steps 1 --load_best_model_at_end",
        "--val_size 2 --do_predict --predict_with_generate --max_new_tokens 3",
    ],
];

/// These change no result beyond rounding.
const PLANS: [&str; 4] = [
    "--nproc 2 --per_device_train_batch_size 1",
    "--gradient_checkpointing always",
    "--micro_batch_tokens 8",
    "--max_memory 4GiB",
];
const PLANS_BESIDE_A_HOST: [&str; 3] =
    ["--frozen_weights streamed", "--activation_offload true", "--optimizer_state paged"];

#[derive(Debug)]
struct Combination {
    family: &'static str,
    /// That of the simulated card, if the run has one.
    capability: Option<&'static str>,
    features: String,
    plan: String,
    /// Parts of a memory plan that no argument asks for. A resumed run takes them from its checkpoint.
    later_plan: Value,
}

impl Combination {
    fn draw(seed: u64, on_gpu: bool) -> Self {
        let random = &mut ChaCha8Rng::seed_from_u64(seed);
        let count = random.random_range(2..=4);
        let rows = Vec::from_iter(FEATURES.choose_multiple(random, count));
        let features = Vec::from_iter(rows.iter().map(|row| *row.choose(random).unwrap()));
        let plans = [&PLANS[..], if on_gpu { &PLANS_BESIDE_A_HOST } else { &[] }].concat();
        let mut later_plan = json!({ "tile_tokens": 11 });
        if on_gpu && random.random() {
            later_plan = json!({ "paged": true, "trained_on_host": true, "tile_tokens": 11 });
        }
        Self {
            family: FAMILIES.choose(random).unwrap(),
            capability: ["7.5", "8.6"].choose(random).copied().filter(|_| on_gpu),
            features: features.join(" "),
            plan: Vec::from_iter(plans.choose_multiple(random, 2).copied()).join(" "),
            later_plan,
        }
    }

    fn command(&self, scratch: &Scratch, output: &str, more: &str) -> Command {
        let device = if self.capability.is_some() { "cuda" } else { "cpu" };
        let flags =
            format!("{SHORT} --model_name_or_path model --device {device} {}", self.features);
        let command = scratch.command(output, &format!("{flags} {more}"));
        let Some(capability) = self.capability else { return command };
        let mut command = simulated(&command);
        command.env("GPU_SIM_CAPABILITY", capability).env("GPU_SIM_DEVICES", "2");
        command
    }

    fn train(&self, scratch: &Scratch, output: &str, more: &str) -> PathBuf {
        expect_status(&mut self.command(scratch, output, more), 0);
        scratch.path(output)
    }

    /// Returns whether it trained.
    fn check(&self) -> Result<bool> {
        let scratch = &Scratch::new();
        let model = with_tokenizer(self.family)?;
        std::os::unix::fs::symlink(model.path(), scratch.path("model"))?;
        std::os::unix::fs::symlink(case(self.family).join("adapter"), scratch.path("adapter"))?;
        write_data(scratch)?;

        let ended = self.command(scratch, "whole", &self.plan).output()?;
        let whole = scratch.path("whole");
        let said = String::from_utf8(ended.stderr)?;
        if ended.status.code() == Some(2) {
            let mut words = self.features.split([' ', ',']).map(|it| it.trim_start_matches('-'));
            assert!(words.any(|word| word.len() > 4 && said.contains(word)), "no cause: {said}");
            assert!(!whole.join("checkpoint-1").exists(), "a late refusal: {said}");
            return Ok(false);
        }
        assert!(ended.status.success(), "{said}");

        let is_adapter = whole.join(ADAPTER).exists();
        let resume = format!("{} --resume_from_checkpoint whole/checkpoint-1", self.plan);
        let resumed = self.train(scratch, "resumed", &resume);
        let result = if is_adapter { ADAPTER } else { "model.safetensors" };
        for file in [result, "checkpoint-2/optimizer.safetensors"] {
            assert!(fs::read(whole.join(file))? == fs::read(resumed.join(file))?, "{file} differs");
        }
        for key in ["eval_loss", "eval_reward"] {
            assert_eq!(logged(&resumed, key), logged(&whole, key));
        }

        edit_state(&whole.join("checkpoint-1"), |state| {
            let changes = self.later_plan.as_object().unwrap().clone();
            state["memory"].as_object_mut().unwrap().extend(changes);
        })?;
        self.assert_close(&self.train(scratch, "tiled", &resume), &whole, usize::MAX);
        let state = json(&scratch.path("tiled/checkpoint-2/progress.json"));
        assert_eq!(state["memory"]["tile_tokens"], self.later_plan["tile_tokens"]);
        // After a coarsely rounded update, two runs may sample other tokens.
        let steps = if self.samples() && self.is_coarse() { 1 } else { usize::MAX };
        self.assert_close(&self.train(scratch, "plain", ""), &whole, steps);

        if is_adapter {
            let mut merge = trainer(&scratch.path(""));
            merge.args("merge --adapter whole --output merged --dtype fp16".split(' '));
            expect_status(&mut merge, 0);
        }
        Ok(true)
    }

    fn samples(&self) -> bool {
        self.features.contains("grpo")
    }

    /// Sums in another order can round to a neighbour in 16 or 8 bits.
    fn is_coarse(&self) -> bool {
        ["bf16", "fp16", "int8"].iter().any(|it| self.features.contains(it))
    }

    #[track_caller]
    fn assert_close(&self, found: &Path, expected: &Path, steps: usize) {
        let tolerance = if self.is_coarse() { 2e-2 } else { 1e-4 };
        // GRPO's loss is zero by construction, so rounding is all that it shows.
        for key in [if self.samples() { "reward" } else { "loss" }, "grad_norm", "eval_loss"] {
            let [found, expected] = [found, expected].map(|output| logged(output, key));
            let is_close = |(a, b): (&f64, &f64)| (a - b).abs() <= tolerance * b.abs();
            let mut pairs = found.iter().zip(&expected).take(steps);
            let agree = found.len() == expected.len() && pairs.all(is_close);
            assert!(agree, "{key} is {found:?}, not {expected:?}");
        }
    }
}

/// The same six texts in the shape of each task, and a reward for GRPO.
fn write_data(scratch: &Scratch) -> Result<()> {
    let texts = ["Hi", "Go <new>", "Say it", "Up", "Why", "No way"];
    for task in ["sft", "pretrain", "dpo"] {
        let record = |at: usize| {
            let [first, second, third] = [0, 1, 2].map(|next| texts[(at + next) % texts.len()]);
            match task {
                "sft" => json!({ "instruction": first, "output": second }),
                "pretrain" => json!({ "text": format!("{first} {second} {third}") }),
                _ => json!({ "prompt": first, "chosen": second, "rejected": third }),
            }
        };
        let lines = Vec::from_iter((0..texts.len()).map(|at| record(at).to_string()));
        fs::write(scratch.path(&format!("{task}.jsonl")), lines.join("\n"))?;
    }
    // Any two texts get different rewards, however random the model is.
    let reward = r#"while read -r line; do echo "0.$(echo "$line" | cksum | tr -d ' ')"; done"#;
    fs::write(scratch.path("reward.sh"), reward)?;
    Ok(())
}

fn check_some(on_gpu: bool, usual_count: u64) -> Result<()> {
    let number = |name, usual| std::env::var(name).map_or(Ok(usual), |text| text.parse());
    let first = number("TRAINER_SEED", 1)?;
    let count = number("TRAINER_COMBINATIONS", usual_count)?;
    let mut trained = 0;
    for seed in first..first + count {
        let combination = Combination::draw(seed, on_gpu);
        println!("TRAINER_SEED={seed}: {combination:?}");
        trained += u64::from(combination.check()?);
    }
    assert!(trained >= count / 2, "only {trained} of {count} combinations were accepted");
    Ok(())
}

/// A mistyped feature would otherwise pass as a refusal.
#[test]
fn each_feature_alone_is_accepted() {
    for feature in FEATURES.concat() {
        let flags = format!("{SHORT} --model_name_or_path model {feature}");
        Plan::from_flags(flags.split(' ')).expect(feature);
    }
}

#[test]
fn features_compose_on_the_cpu() -> Result<()> {
    check_some(false, 24)
}

#[test]
fn features_compose_on_the_simulator() -> Result<()> {
    needs_simulator!(Ok(()));
    check_some(true, 6)
}
