//! Runs that go wrong, by a planted fault or by their own settings, are cured or reported.

use std::fs;
use std::path::Path;
use std::time::Instant;

use anyhow::Result;
use trainer::args::Plan;
use trainer::backend::cpu::Cpu;
use trainer::backend::op::Weight;
use trainer::backend::{Backend, Checked, DType, Op, mix};
use trainer::dist::ProcessGroup;
use trainer::report::Reporter;
use trainer::store::tensor_file::TensorWriter;
use trainer::train::hardware::Hardware;
use trainer::train::run::Run;
use trainer::train::setup::Setup;

use crate::faulty::{self, edit};
use crate::runs::*;
use crate::support::{fixture, simulated};

const SHORT: &str = "--max_steps 6 --per_device_train_batch_size 2 --lora_rank 8 --learning_rate 1e-3 \
                     --save_steps 2 --bf16";

/// Trains in this process, on the CPU with `run` in the hands of the test.
fn train_on(
    scratch: &Scratch,
    flags: &str,
    run: impl FnMut(&mut dyn Backend, Checked<'_>) -> Result<()> + Send + 'static,
) -> Result<(), String> {
    let [output, cache] = ["out", "cache"].map(|name| scratch.path(name).display().to_string());
    let command = scratch.command(&output, &format!("{flags} --cache_dir {cache}"));
    let plan = Plan::from_flags(command.get_args().map(|word| word.to_str().unwrap())).unwrap();
    let hardware = Hardware::find(plan.device).unwrap();
    let Hardware::Cpu { isa, threads, .. } = hardware else { panic!("not the CPU") };
    let device = faulty::device(Cpu::new(threads, isa).unwrap(), run);
    let (group, mut reporter) = (ProcessGroup::single(), Reporter::new(&plan));
    let setup = Setup::new(None, plan, hardware, group.world, &group, &mut reporter).unwrap();
    let memory = setup.planner().plan().unwrap().plan;
    let run =
        Run::start(&setup, memory, device, &group, &mut reporter, Instant::now()).unwrap().unwrap();
    run.complete().map(drop).map_err(|error| format!("{error:#}"))
}

/// Multiplies the gradients of the n-th backward computation by `factor(n)`. Step 1 is computations
/// 1 and 2, being replayed. The self-test's buffers are left alone, so this device passes it.
fn scaling_gradients(
    factor: impl Fn(u32) -> f32 + Send + 'static,
) -> impl FnMut(&mut dyn Backend, Checked<'_>) -> Result<()> + Send + 'static {
    let (mut adapted, mut number) = (None, 0);
    move |backend, checked| {
        match *checked.op() {
            Op::LinearBackward { linear, .. } => {
                adapted = linear.parts[0].adapter.and_then(|adapter| adapter.a.gradient);
            }
            Op::SumSquares { x, .. } if adapted.is_some_and(|part| part.buffer == x.buffer) => {
                number += 1;
                edit(backend, x, |value| value * factor(number))?;
            }
            _ => {}
        }
        backend.run(checked)
    }
}

fn kinds(output: &Path) -> Vec<String> {
    events(output).into_iter().map(|(_, kind)| kind).collect()
}

#[test]
fn a_quiet_guard_leaves_the_result_alone() {
    let scratch = Scratch::new();
    let flags = format!("{SHORT} --max_steps 20");
    let guarded = scratch.train("on", &flags);
    assert_eq!(events(&guarded), []);
    let unguarded = scratch.train("off", &format!("{flags} --divergence_guard false"));
    assert_eq!(final_bytes(&guarded), final_bytes(&unguarded));
}

#[test]
fn one_wrong_answer_is_thrown_away_and_the_run_ends_as_a_clean_one() {
    // Barely wrong at step 1, where only the replay can tell, and wildly wrong at step 4.
    for (wrong, factor, step) in [(1, 1.0001, 1), (5, 1e5, 4), (5, f32::NAN, 4)] {
        let scratch = Scratch::new();
        let fault = scaling_gradients(move |number| if number == wrong { factor } else { 1.0 });
        train_on(&scratch, SHORT, fault).unwrap();
        assert_eq!(events(&scratch.path("out")), [(step, "device_fault".into())]);
        assert_eq!(final_bytes(&scratch.path("out")), final_bytes(&scratch.train("clean", SHORT)));
    }
}

#[test]
fn a_failing_device_is_named_and_its_run_continues_exactly_on_a_sound_one() {
    for (first_wrong, saved) in [(1, "checkpoint-0"), (5, "checkpoint-3")] {
        let scratch = Scratch::new();
        let fault =
            scaling_gradients(
                move |number| if number < first_wrong { 1.0 } else { 2e5 + 1e3 * number as f32 },
            );
        let error = train_on(&scratch, SHORT, fault).unwrap_err();
        assert!(error.contains("the faulty device gives wrong answers"), "{error}");
        let said = expect_status(&mut scratch.command("out", SHORT), 0);
        assert!(said.contains(&format!("Resuming from out/{saved}")), "{said}");
        assert_eq!(final_bytes(&scratch.path("out")), final_bytes(&scratch.train("clean", SHORT)));
    }
}

#[test]
fn a_device_that_fails_its_known_answers_trains_nothing() {
    let scratch = Scratch::new();
    let error = train_on(&scratch, SHORT, |backend, checked| {
        backend.run(checked)?;
        match *checked.op() {
            Op::Activation { y, .. } => edit(backend, y, |value| value * 1.1),
            _ => Ok(()),
        }
    });
    assert!(error.unwrap_err().contains("gives wrong answers"));
    assert_eq!(events(&scratch.path("out")), [(0, "device_fault".into())]);
    assert_eq!(logged(&scratch.path("out"), "loss"), [0.0; 0]);
    assert!(!scratch.path("out/checkpoint-0").exists());
}

#[test]
fn a_flipped_frozen_weight_keeps_the_next_checkpoint_from_being_written() {
    let scratch = Scratch::new();
    let (output, mut flipped) = (scratch.path("out"), false);
    let saved = output.join("checkpoint-2");
    let error = train_on(&scratch, SHORT, move |backend, checked| {
        if let Op::Linear { linear, .. } = checked.op()
            && let Weight::Nf4(weight) = linear.parts[0].weight
            && !flipped
            && saved.exists()
        {
            flipped = true;
            edit(backend, weight.codes.slice_cols(0..1), |byte| f32::from(byte as u8 ^ 1))?;
        }
        backend.run(checked)
    });
    assert!(error.unwrap_err().ends_with("checkpoint-2"));
    assert_eq!(events(&output), [(4, "device_fault".into())]);
    assert!(!output.join("checkpoint-4").exists());
}

#[test]
fn a_step_that_is_not_finite_is_shown_and_named_and_changes_nothing() {
    let scratch = Scratch::new();
    let fault = scaling_gradients(|number| if [4, 5].contains(&number) { f32::NAN } else { 1.0 });
    train_on(
        &scratch,
        &format!("{SHORT} --save_steps 1 --logging_steps 100 --shuffle false"),
        fault,
    )
    .unwrap();
    let output = scratch.path("out");
    let state = json(&output.join("trainer_state.json"));
    assert_eq!(
        (&state["log_history"][0]["step"], &state["log_history"][0]["grad_norm"]),
        (&3.into(), &"NaN".into())
    );
    assert_eq!(events(&output), [(3, "skip".into())]);
    assert!(state["events"][0]["message"].as_str().unwrap().contains("records.jsonl: line 5"));
    let saved = |step: u32| {
        fs::read(output.join(format!("checkpoint-{step}/optimizer.safetensors"))).unwrap()
    };
    assert!(saved(2) == saved(3) && saved(3) != saved(4));
}

#[test]
fn a_run_of_nothing_but_skips_fails() {
    for (steps, cause) in [(3, "every step was skipped"), (50, "10 steps in a row")] {
        let scratch = Scratch::new();
        let flags = format!("{SHORT} --max_steps {steps} --save_strategy no");
        let error = train_on(&scratch, &flags, scaling_gradients(|_| f32::INFINITY)).unwrap_err();
        assert!(error.contains(cause) && error.ends_with("checkpoint-0"), "{error}");
        assert!(!scratch.path("out").join(ADAPTER).exists());
    }
}

#[test]
fn a_spike_that_replays_is_clipped_and_both_norms_are_logged() {
    let scratch = Scratch::new();
    let fault = scaling_gradients(|number| if [4, 5].contains(&number) { 1e4 } else { 1.0 });
    train_on(&scratch, &format!("{SHORT} --max_grad_norm 0"), fault).unwrap();
    let output = scratch.path("out");
    assert_eq!(events(&output), [(3, "replay".into())]);
    let (before, after) = (logged(&output, "grad_norm"), logged(&output, "clipped_grad_norm"));
    assert!(before[2] > 1000.0 && (after[2] - 1.0).abs() < 1e-6 && before[3] == after[3]);
}

#[test]
fn divergence_is_rolled_back_and_never_ends_in_a_ruined_adapter() {
    let scratch = Scratch::new();
    let ramp = |rate: f64| {
        format!(
            "--max_samples 8 --per_device_train_batch_size 4 --lora_rank 8 --max_steps 60 --warmup_steps 60 \
             --learning_rate {rate} --save_steps 10 --save_total_limit 1 --bf16"
        )
    };
    let cured = scratch.train("cured", &ramp(0.1));
    assert!(kinds(&cured).contains(&"rollback".into()), "{:?}", events(&cured));
    let losses = logged(&cured, "loss");
    assert!(losses.len() == 60 && losses[59] < losses[0] / 2.0, "{losses:?}");

    // A random model gains even from a wild rate, so this run starts from one that has learned.
    let wild = format!("{} --adapter_name_or_path cured", ramp(30.0));
    let said = expect_status(&mut scratch.command("lost", &wild), 1);
    assert!(
        said.contains("after 3 rollbacks") && said.contains("Set learning_rate well below"),
        "{said}"
    );
    let good = scratch.path(said.trim_end().rsplit(' ').next().unwrap());
    assert_eq!(json(&good.join("checkpoint.json"))["healthy"], true);
    assert!(good.join(ADAPTER).exists() && !scratch.path("lost").join(ADAPTER).exists());
    assert!(fs::read_to_string(scratch.path("lost/report.html")).unwrap().contains("diverged"));
}

#[test]
fn fp16_redoes_overflowed_steps_and_drops_no_data() {
    let scratch = Scratch::new();
    let flags = format!("{SHORT} --max_steps 3 --bf16 false");
    let exact = logged(&scratch.train("exact", &flags), "grad_norm");
    let flags = format!("{flags} --fp16 --initial_scale_power 21");
    expect_status(&mut scratch.command("cpu", &flags), 0);
    expect_status(&mut simulated(&scratch.command("cuda", &format!("{flags} --device cuda"))), 0);
    for output in ["cpu", "cuda"].map(|name| scratch.path(name)) {
        let (kinds, norms) = (kinds(&output), logged(&output, "grad_norm"));
        assert!(!kinds.is_empty() && kinds.iter().all(|kind| kind == "redo"), "{kinds:?}");
        // fp16 rounds eight times finer than bf16, whose norms are held to 2e-2.
        assert!(
            norms.len() == 3 && norms.iter().zip(&exact).all(|(a, b)| (a / b - 1.0).abs() < 2.5e-3),
            "{norms:?} {exact:?}"
        );
    }
}

#[test]
fn a_forward_overflow_moves_the_run_to_bf16() {
    let scratch = Scratch::new();
    // The same function, with an activation far above 65,504.
    let model = scratch.path("model");
    fs::create_dir(&model).unwrap();
    fs::copy(fixture("models/llama3/config.json"), model.join("config.json")).unwrap();
    let stored = trainer::model::checkpoint::TensorFiles::open(&fixture("models/llama3")).unwrap();
    let contents: Vec<_> = stored
        .names()
        .map(|name| (name.to_owned(), stored.get(name).unwrap().shape().to_vec()))
        .collect();
    let mut writer =
        TensorWriter::create(&model.join("model.safetensors"), DType::F32, &contents, &[]).unwrap();
    for (name, _) in &contents {
        let power = 16
            * (i32::from(name.contains("0.mlp.up_proj"))
                - i32::from(name.contains("0.mlp.down_proj")));
        let values = stored.get(name).unwrap().all_floats().unwrap();
        writer
            .write(name, &values.iter().map(|value| value * 2f32.powi(power)).collect::<Vec<_>>())
            .unwrap();
    }
    writer.finish().unwrap();

    let flags = format!("{SHORT} --model_name_or_path model --lora_target q_proj,v_proj");
    let switched = scratch.train("fp16", &format!("{flags} --bf16 false --fp16"));
    assert_eq!(kinds(&switched), ["precision_change"]);
    assert_eq!(final_bytes(&switched), final_bytes(&scratch.train("bf16", &flags)));
}

#[test]
fn gradients_that_overflow_at_the_lowest_scale_move_the_run_to_bf16_with_its_state() {
    let scratch = Scratch::new();
    let flags = format!("{SHORT} --bf16 false --fp16 --initial_scale_power 1");
    let fault =
        scaling_gradients(|number| if [5, 6].contains(&number) { f32::INFINITY } else { 1.0 });
    train_on(&scratch, &flags, fault).unwrap();
    assert_eq!(events(&scratch.path("out")), [(4, "precision_change".into())]);
    let adapter = |output: &Path| tensors(&output.join(ADAPTER));
    // Starting afresh at step 4 would leave a distance near 1.
    let distance =
        worst_distance(&adapter(&scratch.path("out")), &adapter(&scratch.train("bf16", SHORT)));
    assert!(distance < 0.2, "{distance}");
}

#[test]
fn a_simulated_gpu_that_corrupts_results_is_named() {
    crate::support::needs_simulator!();
    let scratch = Scratch::new();
    let mut command = simulated(&scratch.command("out", &format!("{SHORT} --device cuda")));
    let said = expect_status(command.env("GPU_SIM_CORRUPT_ABOVE", "100000"), 1);
    assert!(said.contains("(GPU 0)") && said.contains("gives wrong answers"), "{said}");
    assert!(!scratch.path("out").join(ADAPTER).exists());
}

#[test]
fn a_run_that_rolled_back_ends_no_worse_on_examples_that_it_never_saw() {
    let scratch = Scratch::new();
    // It starts knowing all 48 records. The probe sees only the few that it trains on again.
    scratch.train(
        "learned",
        "--lora_rank 16 --lora_dropout 0 --learning_rate 1e-2 --max_steps 20 --bf16",
    );
    let flags = "--adapter_name_or_path learned --per_device_train_batch_size 1 --max_steps 12 \
                 --learning_rate 0.02 --bf16";
    let said = expect_status(&mut scratch.command("out", flags), 1);
    assert!(
        said.contains("32 whole examples") && said.trim_end().ends_with("checkpoint-0"),
        "{said}"
    );
}

/// The run either fails, or rolls back; and if it ends well, so does `is_sound` of its losses.
#[track_caller]
fn assert_caught(scratch: &Scratch, flags: &str, evidence: &str, is_sound: impl Fn(f64) -> bool) {
    let ended = scratch.command("out", flags).output().unwrap();
    let said = String::from_utf8_lossy(&[ended.stdout, ended.stderr].concat()).into_owned();
    assert!(said.contains(evidence), "{said}");
    match ended.status.code() {
        Some(0) => {
            assert!(is_sound(*logged(&scratch.path("out"), "loss").last().unwrap()), "{said}")
        }
        status => {
            assert!(status == Some(1) && !scratch.path("out").join(ADAPTER).exists(), "{said}")
        }
    }
}

/// The model starts at a loss of 8.2, where uniform guessing gives 5.95 and token frequencies 3.2.
#[test]
fn a_collapse_is_caught_though_it_ends_far_below_the_starting_loss() {
    let flags = "--train_mode lora --lora_rank 8 --learning_rate 1 --max_steps 24 --bf16";
    assert_caught(&Scratch::new(), flags, "the model has collapsed", |loss| loss < 2.5);
}

#[test]
fn data_with_nothing_to_learn_is_no_collapse() {
    let scratch = Scratch::new();
    let record = |number: u32| {
        let ids = Vec::from_iter((0..12).map(|at| mix(12 * number + at) % 384));
        format!("{}\n", serde_json::json!({ "input_ids": ids, "labels": ids }))
    };
    fs::write(scratch.path("noise.jsonl"), String::from_iter((0..800).map(record))).unwrap();
    let flags = "--train_file noise.jsonl --lora_rank 8 --learning_rate 1e-2 --max_steps 80 --bf16";
    assert!(!kinds(&scratch.train("out", flags)).contains(&"rollback".into()));
}

/// Writes records whose third token tells their class, and returns the file.
fn two_classes(scratch: &Scratch, count: u32, is_mislabelled: impl Fn(u32) -> bool) -> String {
    let record = |number: u32| {
        let class = mix(number) % 2;
        let answer = 20 + (class ^ u32::from(is_mislabelled(number)));
        let ids = [368, 100 + number % 7, 10 + class, 200, answer, 369];
        let labels = [-100, -100, -100, -100, answer as i32, 369];
        format!("{}\n", serde_json::json!({ "input_ids": ids, "labels": labels }))
    };
    fs::write(scratch.path("classes.jsonl"), String::from_iter((0..count).map(record))).unwrap();
    scratch.path("classes.jsonl").display().to_string()
}

#[test]
fn two_classes_that_were_learned_may_not_fall_back_to_chance() {
    let scratch = Scratch::new();
    let file = two_classes(&scratch, 64, |_| false);
    // The class is hidden from the model from step 61 on, until the first rollback.
    let (mut updates, log) = (0, scratch.path("out/train.log"));
    let blind = move |backend: &mut dyn Backend, checked: Checked<'_>| {
        match *checked.op() {
            Op::AdamW(update) if update.parameters.cols > 10_000 => updates += 1,
            Op::Gather { table, rows, .. }
                if table.rows == 384
                    && updates >= 60
                    && !fs::read_to_string(&log)?.contains("Rolled back") =>
            {
                let mut ids = vec![0u32; rows.rows];
                let offset = rows.byte_range().start;
                backend.download(rows.buffer, offset, bytemuck::cast_slice_mut(&mut ids))?;
                ids.iter_mut().filter(|id| **id == 11).for_each(|id| *id = 10);
                backend.upload(rows.buffer, offset, bytemuck::cast_slice(&ids))?;
            }
            _ => {}
        }
        backend.run(checked)
    };
    let flags = format!(
        "--train_file {file} --lora_rank 8 --learning_rate 1e-2 --lr_scheduler_type constant \
         --max_steps 110 --save_steps 1000 --bf16"
    );
    train_on(&scratch, &flags, blind).unwrap();
    assert!(kinds(&scratch.path("out")).contains(&"rollback".into()));
    assert!(*logged(&scratch.path("out"), "loss").last().unwrap() < 0.05);
}

#[test]
#[ignore = "downloads SmolLM2 from the Hub"]
fn preferences_at_a_wild_rate_never_end_in_a_model_without_language() {
    let scratch = Scratch::new();
    let run = |output: &str, rate: &str| {
        let mut command = crate::support::trainer(&scratch.path(""));
        command.env_remove("HF_HUB_OFFLINE");
        command.arg("--train-args-file").arg(crate::support::repository("configs/dpo.json"));
        command
            .arg("--train_file")
            .arg(crate::support::repository("configs/data/preferences.jsonl"));
        let flags = "--device cpu --max_steps 10 --val_size 0 --eval_strategy no";
        command.args(flags.split(' ')).args(["--output_dir", output, "--learning_rate", rate]);
        String::from_utf8(command.output().map(|it| [it.stdout, it.stderr].concat()).unwrap())
            .unwrap()
    };
    let said = run("wild", "5e-3");
    assert!(said.contains("losing its language") && said.contains("Rolled back"), "{said}");
    run("sound", "2e-4");
    assert_eq!(events(&scratch.path("sound")), []);
}

#[test]
fn a_tenth_of_wrong_labels_is_no_relapse() {
    let scratch = Scratch::new();
    let file = two_classes(&scratch, 400, |number| mix(number + 1000).is_multiple_of(10));
    for seed in 1..5 {
        let flags = format!(
            "--train_file {file} --lora_rank 8 --learning_rate 5e-3 --lr_scheduler_type constant \
             --max_steps 100 --seed {seed} --bf16"
        );
        assert!(!kinds(&scratch.train(&seed.to_string(), &flags)).contains(&"rollback".into()));
    }
}
