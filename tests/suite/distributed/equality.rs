//! The number of ranks changes speed and memory, and never the result.

use super::*;
use crate::model::support::with_tokenizer;
use crate::support::{fixture, trainer};

const STATE: &str = "checkpoint-4/optimizer.safetensors";

#[test]
fn one_two_and_three_cpu_ranks_train_alike_and_report_once() {
    let scratch = Scratch::new();
    let held_out = fixture("trajectories/records.jsonl");
    let flags = format!("--max_steps 4 --eval_file {} --max_eval_samples 2", held_out.display());
    let alone = scratch.train("1", &on_ranks(1, &flags));
    for ranks in [2, 3] {
        let name = ranks.to_string();
        let text = expect_status(&mut scratch.command(&name, &on_ranks(ranks, &flags)), 0);
        assert_eq!(text.matches("step 3/4").count(), 1, "{text}");
        let output = scratch.path(&name);
        assert_same_training(&output, &alone, ADAPTER);
        assert_eq!(logged(&output, "eval_loss").len(), 2);
        let tokens =
            |it: &Path| json(&it.join("train_results.json"))["num_input_tokens_seen"].take();
        assert_eq!(tokens(&output), tokens(&alone));
    }
}

#[test]
fn one_two_and_three_simulated_gpus_train_alike() {
    crate::support::needs_simulator!();
    let scratch = Scratch::new();
    for ranks in 1..=3 {
        let flags = on_ranks(ranks, "--max_steps 2 --max_seq_length 24 --divergence_guard false");
        let flags = format!("{flags} --nproc auto");
        expect_status(&mut on_gpus(&scratch, &ranks.to_string(), ranks, &flags), 0);
    }
    for ranks in ["2", "3"] {
        assert_same_training(&scratch.path(ranks), &scratch.path("1"), ADAPTER);
    }
}

#[test]
fn two_ranks_share_the_pairs_and_the_reference_of_dpo() {
    let scratch = Scratch::new();
    let pair = |n: usize| {
        let (chosen, rejected) = (vec![10 + n; 2 + n], vec![30 + n; 9 - n]);
        serde_json::json!({"prompt_ids": [1, n], "chosen_ids": chosen, "rejected_ids": rejected})
    };
    let pairs: String = (0..7).map(|n| format!("{}\n", pair(n))).collect();
    fs::write(scratch.path("pairs.jsonl"), pairs).unwrap();
    let flags = "--task_type dpo --train_file pairs.jsonl --max_steps 3";
    let [alone, two] = [1, 2].map(|n| scratch.train(&n.to_string(), &on_ranks(n, flags)));
    assert!((logged(&two, "loss")[0] - 2f64.ln()).abs() < 1e-5);
    assert_same_training(&two, &alone, ADAPTER);
}

#[test]
fn a_checkpoint_resumes_on_other_ranks_with_its_global_batch() {
    let scratch = Scratch::new();
    for (mode, resumed_on) in [("qlora", &[3][..]), ("full", &[1, 2, 3])] {
        let flags = format!("--train_mode {mode} --max_steps 4 --save_steps 2 --weight_decay 0.1");
        let alone = scratch.train(&format!("{mode}-alone"), &on_ranks(1, &flags));
        let whole = scratch.train(mode, &on_ranks(2, &flags));
        assert_same_training(&whole, &alone, STATE);
        for &ranks in resumed_on {
            let name = format!("{mode}-{ranks}");
            let more =
                format!("{flags} --nproc {ranks} --resume_from_checkpoint {mode}/checkpoint-2");
            let text = expect_status(&mut scratch.command(&name, &on_ranks(2, &more)), 0);
            assert_eq!(text.contains("keeps its global batch of 6"), ranks != 2, "{text}");
            assert_same_training(&scratch.path(&name), &alone, STATE);
        }
    }
    let [resumed, unbroken] = ["full-2", "full"].map(|it| fs::read(scratch.path(it).join(STATE)));
    assert!(resumed.unwrap() == unbroken.unwrap());
}

#[test]
fn sampled_predictions_do_not_depend_on_the_ranks() {
    let (scratch, model) = (Scratch::new(), with_tokenizer("llama3").unwrap());
    let record = |n| format!("{{\"instruction\": \"Q{n}\", \"output\": \"A{n}\"}}\n");
    fs::write(scratch.path("test.jsonl"), (0..3).map(record).collect::<String>()).unwrap();
    let flags = format!(
        "--do_train false --do_predict --predict_with_generate --test_file test.jsonl \
         --max_new_tokens 4 --temperature 1 --template_name alpaca --model_name_or_path {}",
        model.path().display()
    );
    let [alone, two] = [1, 2].map(|ranks| {
        let output = scratch.train(&ranks.to_string(), &format!("{flags} --nproc {ranks}"));
        fs::read_to_string(output.join("generated_predictions.jsonl")).unwrap()
    });
    assert!(alone.lines().count() == 3 && two == alone, "{alone}{two}");
}

#[test]
fn simulated_gpus_shard_page_and_restore_the_optimizer_of_a_full_run() {
    crate::support::needs_simulator!();
    let scratch = Scratch::new();
    let flags = "--train_mode full --max_steps 2 --save_steps 1 --max_seq_length 24 --divergence_guard false";
    let alone = scratch.train("alone", &on_ranks(1, flags));
    let flags =
        format!("{flags} --optimizer_state paged --resume_from_checkpoint alone/checkpoint-1");
    expect_status(&mut on_gpus(&scratch, "three", 3, &on_ranks(3, &flags)), 0);
    assert_same_training(&scratch.path("three"), &alone, "checkpoint-2/optimizer.safetensors");
}

#[test]
fn all_ranks_roll_back_together() {
    let scratch = Scratch::new();
    let flags = "--max_samples 8 --per_device_train_batch_size 2 --lora_rank 8 --max_steps 60 \
                 --warmup_steps 60 --learning_rate 0.1 --save_steps 10 --bf16 --nproc 2";
    let output = scratch.train("out", flags);
    assert!(events(&output).iter().any(|(_, kind)| kind == "rollback"));
    let losses = logged(&output, "loss");
    assert!(losses.len() == 60 && losses[59] < losses[0] / 2.0, "{losses:?}");
}

#[test]
fn check_plans_for_ranks_that_it_does_not_start() {
    let scratch = Scratch::new();
    let check = |ranks: &str| {
        let mut command = trainer(&scratch.path(""));
        command.arg("check").args(scratch.command("out", "--train_mode full").get_args());
        expect_status(command.args(["--nproc", ranks]), 0)
    };
    let optimizer = |text: &str| {
        let part =
            text.lines().find_map(|line| line.strip_prefix(' ')?.trim().strip_prefix("optimizer "));
        part.unwrap().trim().parse::<bytesize::ByteSize>().unwrap().0 as f64
    };
    let (one, eight) = (check("1"), check("8"));
    assert_says(&eight, "steps of 64 examples");
    assert!((7.5..=8.5).contains(&(optimizer(&one) / optimizer(&eight))), "{one}\n{eight}");
    assert!(!scratch.path("out").exists());
}

#[test]
fn a_stage_3_file_runs_if_it_fits_and_is_otherwise_refused_with_figures() {
    let scratch = Scratch::new();
    fs::write(scratch.path("zero.json"), r#"{"zero_optimization": {"stage": 3}}"#).unwrap();
    let flags = on_ranks(2, "--train_mode full --deepspeed zero.json --max_steps 1");
    scratch.train("fits", &flags);
    let text = expect_status(&mut scratch.command("out", &format!("{flags} --max_memory 9MiB")), 2);
    assert_says(&text, "ZeRO stage 3 would divide the weights");
    assert_says(&text, "of 9.0 MiB:");
}

#[test]
fn log_level_shows_each_rank_s_phases_and_then_its_collectives() {
    let scratch = Scratch::new();
    let said = |level: &str| {
        let flags = format!("--max_steps 1 --nproc 2 --divergence_guard false --log_level {level}");
        expect_status(scratch.command(level, &flags).env_remove("RUST_LOG"), 0)
    };
    let info = said("info");
    for phase in ["rank=0 name=loading the weights", "rank=1 name=training step 1", "name=saving"] {
        assert!(info.lines().any(|it| it.contains(phase) && it.contains("time.busy")), "{info}");
    }
    assert!(!info.contains("collective{"), "{info}");
    assert_says(&said("debug"), "collective{kind=AllReduce");
}
