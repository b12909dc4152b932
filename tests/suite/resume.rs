//! A run that is stopped, killed or damaged ends as an unbroken one, and a folder keeps what it holds.

use std::fs;
use std::io::{BufRead, BufReader};
use std::path::Path;
use std::process::{Child, Command, Stdio};
use std::time::Instant;

use rand::{Rng, SeedableRng};
use rand_chacha::ChaCha8Rng;
use trainer::store::durable::file_names;
use trainer::store::run_folder::RunFolder;

use crate::runs::*;
use crate::support::{fixture, trainer};

/// Several epochs with dropout, a schedule and a smaller last step.
const RUN: &str = "--max_samples 7 --per_device_train_batch_size 2 --max_steps 12 --lora_rank 8 \
                   --learning_rate 2e-3 --lr_scheduler_type cosine --warmup_steps 2 --save_steps 3";

/// Starts a run and returns once it has printed a line that begins with `line`.
fn start_until(mut command: Command, line: &str) -> Child {
    let mut child = command.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let mut lines = BufReader::new(child.stdout.take().unwrap()).lines();
    assert!(lines.any(|printed| printed.unwrap().starts_with(line)), "no line begins {line}");
    child
}

/// Leaves `output` as a run that was killed after step 9's checkpoint.
fn unfinished(scratch: &Scratch, output: &str) -> [blake3::Hash; 2] {
    let folder = scratch.train(output, RUN);
    let expected = final_bytes(&folder);
    fs::remove_dir_all(folder.join("checkpoint-12")).unwrap();
    fs::remove_file(folder.join(ADAPTER)).unwrap();
    let record = fs::read_to_string(folder.join(".trainer-run.json")).unwrap();
    fs::write(
        folder.join(".trainer-run.json"),
        record.replace("\"finished\": true", "\"finished\": false"),
    )
    .unwrap();
    expected
}

fn survives_kills(kills: usize) {
    let scratch = Scratch::new();
    // A save after every step, so that many kills fall inside one.
    let flags = format!("{RUN} --save_steps 1 --save_total_limit 2");
    let mut unbroken = start_until(scratch.command("unbroken", &flags), "memory");
    let began = Instant::now();
    assert!(unbroken.wait().unwrap().success());
    let (duration, unbroken) = (began.elapsed(), scratch.path("unbroken"));
    let (mut random, mut cut_short) = (ChaCha8Rng::seed_from_u64(1), 0);
    for attempt in 0.. {
        let name = format!("killed{attempt}");
        let mut child = start_until(scratch.command(&name, &flags), "memory");
        std::thread::sleep(duration.mul_f64(random.random()));
        child.kill().unwrap();
        cut_short += usize::from(!child.wait().unwrap().success());
        let resumed = scratch.train(&name, &flags);
        assert_eq!(final_bytes(&resumed), final_bytes(&unbroken), "attempt {attempt}");
        assert_eq!(logged(&resumed, "loss"), logged(&unbroken, "loss"));
        assert!(!file_names(&resumed).unwrap().iter().any(|name| name.contains("partial")));
        fs::remove_dir_all(resumed).unwrap();
        if cut_short == kills {
            return;
        }
    }
}

#[test]
fn a_killed_run_resumes_to_the_same_bytes() {
    survives_kills(std::env::var("TRAINER_KILLS").map_or(5, |count| count.parse().unwrap()));
}

#[test]
fn a_signal_saves_and_stops() {
    let scratch = Scratch::new();
    let flags = format!("{RUN} --max_steps 150 --save_strategy no --logging_steps 7");
    let unbroken = scratch.train("unbroken", &flags);
    for (signal, status) in [("INT", 130), ("TERM", 143)] {
        let mut child = start_until(scratch.command(signal, &flags), "step 7/");
        let pid = child.id().to_string();
        Command::new("sh").args(["-c", &format!("kill -{signal} {pid}")]).status().unwrap();
        assert_eq!(child.wait().unwrap().code(), Some(status));
        assert!(expect_status(&mut scratch.command(signal, &flags), 0).contains("Resuming from"));
        let adapter = |output: &Path| fs::read(output.join(ADAPTER)).unwrap();
        assert!(adapter(&scratch.path(signal)) == adapter(&unbroken));
        assert_eq!(logged(&scratch.path(signal), "loss"), logged(&unbroken, "loss"));
    }
}

#[test]
fn damaged_checkpoints_are_passed_over() {
    let scratch = Scratch::new();
    let expected = unfinished(&scratch, "out");
    let state = scratch.path("out/checkpoint-9/optimizer.safetensors");
    let mut bytes = fs::read(&state).unwrap();
    *bytes.last_mut().unwrap() ^= 1;
    fs::write(state, bytes).unwrap();
    fs::write(scratch.path("out/checkpoint-6/checkpoint.json"), "{").unwrap();
    let said = expect_status(&mut scratch.command("out", RUN), 0);
    assert!(
        said.contains("optimizer.safetensors fails its checksum")
            && said.contains("from out/checkpoint-3"),
        "{said}"
    );
    assert_eq!(final_bytes(&scratch.path("out")), expected);
}

#[test]
fn a_checkpoint_of_a_later_release_is_refused_and_kept() {
    let scratch = Scratch::new();
    unfinished(&scratch, "out");
    let manifest = scratch.path("out/checkpoint-9/checkpoint.json");
    let later = fs::read_to_string(&manifest)
        .unwrap()
        .replace("\"format_version\": 1", "\"format_version\": 99");
    fs::write(&manifest, &later).unwrap();
    assert!(expect_status(&mut scratch.command("out", RUN), 2).contains("upgrade trainer"));
    assert_eq!(fs::read_to_string(manifest).unwrap(), later);
}

#[test]
fn settings_that_leave_the_result_alone_may_change() {
    let scratch = Scratch::new();
    let expected = unfinished(&scratch, "out");
    let flags = format!(
        "{RUN} --logging_steps 5 --per_device_train_batch_size 1 --gradient_accumulation_steps 2"
    );
    assert!(expect_status(&mut scratch.command("out", &flags), 0).contains("checkpoint-9"));
    assert_eq!(final_bytes(&scratch.path("out")), expected);
}

#[test]
fn a_named_checkpoint_resumes_here_or_in_another_folder() {
    let scratch = Scratch::new();
    let expected = final_bytes(&scratch.train("out", RUN));
    let flags = format!("{RUN} --resume_from_checkpoint out/checkpoint-6");
    for output in ["elsewhere", "out"] {
        let said = expect_status(&mut scratch.command(output, &flags), 0);
        assert!(said.contains("step 7/") && !said.contains("step 6/"), "{said}");
        assert_eq!(final_bytes(&scratch.path(output)), expected);
    }
    let said = expect_status(&mut scratch.command("other", &format!("{flags} --seed 1")), 2);
    assert!(said.contains("seed was 42 and is now 1"), "{said}");
    expect_status(
        &mut scratch.command("empty", &format!("{RUN} --resume_from_checkpoint true")),
        2,
    );
}

#[test]
fn a_finished_run_is_left_alone_and_another_needs_leave_to_replace_it() {
    let scratch = Scratch::new();
    let output = scratch.train("out", RUN);
    fs::write(output.join("notes.txt"), "mine").unwrap();
    fs::write(output.join("checkpoint-6/notes.txt"), "mine").unwrap();
    let snapshot = || {
        let stamp =
            |name: String| (fs::metadata(output.join(&name)).unwrap().modified().unwrap(), name);
        file_names(&output).unwrap().into_iter().map(stamp).collect::<Vec<_>>()
    };
    let before = snapshot();
    assert!(expect_status(&mut scratch.command("out", RUN), 0).contains("nothing was changed"));
    let others = [
        ("--learning_rate 1e-3", "learning_rate was"),
        ("--per_device_train_batch_size 3", "the global batch was 2 and is now 3"),
        ("--max_samples 6", "the training data was"),
    ];
    for (change, named) in others {
        let said = expect_status(&mut scratch.command("out", &format!("{RUN} {change}")), 2);
        assert!(said.contains(named) && said.contains("overwrite_output_dir"), "{said}");
    }
    let own_input = format!("{RUN} --overwrite_output_dir --adapter_name_or_path out/checkpoint-9");
    assert!(expect_status(&mut scratch.command("out", &own_input), 2).contains("would replace it"));
    assert_eq!(snapshot(), before);

    scratch.train("out", &format!("{RUN} --max_steps 2 --overwrite_output_dir"));
    assert_eq!(logged(&output, "step"), [1.0, 2.0]);
    assert!(output.join("notes.txt").exists() && !output.join("checkpoint-9").exists());
    assert_eq!(file_names(&output.join("checkpoint-6")).unwrap(), ["notes.txt"]);
}

#[test]
fn another_programs_results_are_not_overwritten_unasked() {
    let scratch = Scratch::new();
    fs::create_dir_all(scratch.path("out/checkpoint-3")).unwrap();
    fs::write(scratch.path("out/checkpoint-3/optimizer.pt"), "theirs").unwrap();
    assert!(expect_status(&mut scratch.command("out", RUN), 2).contains("checkpoint-3"));
    scratch.train("out", &format!("{RUN} --overwrite_output_dir"));
    assert!(scratch.path("out/checkpoint-3.old1/optimizer.pt").exists());
}

#[test]
fn two_runs_cannot_share_a_folder() {
    let scratch = Scratch::new();
    let _held = RunFolder::lock(&scratch.path("out")).unwrap();
    assert!(expect_status(&mut scratch.command("out", RUN), 2).contains("another run is using"));
}

#[test]
fn a_folder_that_cannot_hold_the_run_is_refused_at_the_start() {
    let scratch = Scratch::new();
    let said =
        expect_status(&mut scratch.command("out", "--max_steps 2000000000 --save_steps 1"), 2);
    assert!(said.contains("has room for") && said.contains("save_total_limit"), "{said}");
    let said = expect_status(&mut scratch.command("arguments.json/out", RUN), 2);
    assert!(said.contains("cannot write in output_dir"), "{said}");
}

#[test]
fn saves_that_fail_lose_neither_the_earlier_checkpoint_nor_the_run() {
    let scratch = Scratch::new();
    let expected = unfinished(&scratch, "out");
    let output = scratch.path("out");
    // Room for an adapter but not for the optimizer's state, in blocks of 512 bytes.
    let blocks = fs::metadata(output.join("checkpoint-9").join(ADAPTER)).unwrap().len() / 512 * 2;
    let command = scratch.command("out", &format!("{RUN} --save_total_limit 1"));
    let mut limited = Command::new("sh");
    limited.args(["-c", &format!("trap '' XFSZ; ulimit -f {blocks}; exec \"$@\""), "sh"]);
    limited.arg(command.get_program()).args(command.get_args()).current_dir(scratch.path(""));
    limited.envs(command.get_envs().filter_map(|(name, value)| Some((name, value?))));
    expect_status(&mut limited, 0);
    assert_eq!(events(&output), [(12, "failed_save".into())]);
    assert!(output.join("checkpoint-9").exists() && !output.join("checkpoint-12").exists());
    assert_eq!(blake3::hash(&fs::read(output.join(ADAPTER)).unwrap()), expected[0]);
}

#[test]
fn naming_the_same_checkpoint_again_goes_on_from_where_the_run_got_to() {
    let scratch = Scratch::new();
    let expected = final_bytes(&scratch.train("out", RUN));
    let flags = format!("{RUN} --resume_from_checkpoint out/checkpoint-3 --save_total_limit 2");
    scratch.train("out", &flags);
    assert!(
        !scratch.path("out/checkpoint-3").exists()
            && scratch.path("out/checkpoint-6.old1").exists()
    );
    assert!(expect_status(&mut scratch.command("out", &flags), 0).contains("nothing was changed"));

    fs::remove_file(scratch.path("out").join(ADAPTER)).unwrap();
    let said = expect_status(&mut scratch.command("out", &flags), 0);
    assert!(said.contains("Resuming from out/checkpoint-12"), "{said}");
    assert_eq!(final_bytes(&scratch.path("out")), expected);
}

#[test]
fn the_best_model_is_found_after_a_move_and_its_loss_does_not_lose_the_run() {
    let scratch = Scratch::new();
    // The highest loss counts as the best, so the first evaluation wins.
    let flags = format!(
        "{RUN} --validation_file held.jsonl --eval_steps 3 --load_best_model_at_end \
         --metric_for_best_model eval_loss --greater_is_better"
    );
    let records = fs::read_to_string(fixture("trajectories/records.jsonl")).unwrap();
    let hold_out = |count| {
        let lines: Vec<&str> = records.lines().take(count).collect();
        fs::write(scratch.path("held.jsonl"), lines.join("\n")).unwrap();
    };
    hold_out(4);
    let adapter = |folder: &str| fs::read(scratch.path(folder).join(ADAPTER)).unwrap();
    scratch.train("out", &flags);
    let resuming = format!("{flags} --resume_from_checkpoint out/checkpoint-9");
    scratch.train("moved", &resuming);
    assert!(adapter("moved") == adapter("out/checkpoint-3"));

    fs::remove_dir_all(scratch.path("out/checkpoint-3")).unwrap();
    assert_eq!(events(&scratch.train("lost", &resuming)), [(12, "failed_save".into())]);
    assert!(adapter("lost") == adapter("out/checkpoint-12"));

    hold_out(5);
    let said = expect_status(&mut scratch.command("other", &resuming), 2);
    assert!(said.contains("the evaluation data was"), "{said}");
}

#[test]
fn no_input_is_written_over() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("out")).unwrap();
    for name in file_names(&fixture("tokenizer")).unwrap() {
        fs::copy(fixture("tokenizer").join(&name), scratch.path("out").join(name)).unwrap();
    }
    let flags = format!("{RUN} --tokenizer_name_or_path out --overwrite_output_dir");
    assert!(expect_status(&mut scratch.command("out", &flags), 2).contains("would replace it"));

    fs::copy(fixture("trajectories/records.jsonl"), scratch.path("held.jsonl")).unwrap();
    let run = scratch.command("out", "--validation_file held.jsonl --dump held.jsonl");
    let mut check = trainer(&scratch.path(""));
    assert!(
        expect_status(check.arg("check").args(run.get_args()), 2).contains("one of the data files")
    );
}

/// The first release divided a file that was listed twice as it divides a file and its copy.
#[test]
fn a_run_that_began_with_a_row_on_both_sides_keeps_its_split() {
    let scratch = Scratch::new();
    for name in ["a.jsonl", "copy.jsonl"] {
        fs::copy(fixture("trajectories/records.jsonl"), scratch.path(name)).unwrap();
    }
    let flags = |second: &str, more: &str| {
        format!(
            "--train_file a.jsonl {second} --val_size 4 --max_steps 2 --save_steps 1 {more} \
             --lora_rank 1 --per_device_train_batch_size 2 --divergence_guard false"
        )
    };
    let old = scratch.train("old", &flags("copy.jsonl", ""));
    let new = scratch.train("new", &flags("a.jsonl", ""));
    assert_ne!(final_bytes(&old), final_bytes(&new));
    for (name, whole) in [("old", old), ("new", new)] {
        let resume = flags("a.jsonl", &format!("--resume_from_checkpoint {name}/checkpoint-1"));
        let output = format!("{name}-resumed");
        let said = expect_status(&mut scratch.command(&output, &resume), 0);
        assert_eq!(said.contains("keeps its checkpoint's split"), name == "old", "{said}");
        assert_eq!(final_bytes(&scratch.path(&output)), final_bytes(&whole));
    }
}

/// `fixtures/released` holds one checkpoint of each format version, which is never written again.
#[test]
fn a_checkpoint_of_the_first_release_still_resumes() {
    let scratch = Scratch::new();
    std::os::unix::fs::symlink(fixture("models/llama3"), scratch.path("model")).unwrap();
    let flags = "--model_name_or_path model --max_steps 4 --lora_rank 1 --lora_target v_proj \
                 --per_device_train_batch_size 2 --learning_rate 1e-2 --bf16 false --save_steps 3";
    let mut resume = scratch.command("resumed", flags);
    resume.arg("--resume_from_checkpoint").arg(fixture("released/checkpoint-v1"));
    assert!(!expect_status(&mut resume, 0).contains("step 2/"));
    let [resumed, unbroken] = [scratch.path("resumed"), scratch.train("unbroken", flags)];
    assert_eq!(logged(&resumed, "step"), logged(&unbroken, "step"));
    // That release drew other dropout masks, so the two runs share their examples but not their weights.
    let tokens =
        |run: &Path| json(&run.join("train_results.json"))["num_input_tokens_seen"].clone();
    assert_eq!(tokens(&resumed), tokens(&unbroken));
    assert_eq!(logged(&resumed, "loss")[..2], logged(&fixture("released/checkpoint-v1"), "loss"));

    // Whatever its gradient, step 3 is AdamW's third step from the stored state.
    let [before, after] = [fixture("released/checkpoint-v1"), resumed.join("checkpoint-3")]
        .map(|checkpoint| tensors(&checkpoint.join("optimizer.safetensors")));
    let mut expected = after.clone();
    for name in before.keys().filter_map(|name| name.strip_prefix("value.")) {
        let [value, first, second] =
            ["value", "exp_avg", "exp_avg_sq"].map(|it| format!("{it}.{name}"));
        for (at, &moment) in after[&first].iter().enumerate() {
            let gradient = (moment - 0.9 * before[&first][at]) / 0.1;
            let square = 0.999 * before[&second][at] + 0.001 * gradient * gradient;
            let root = (square / (1.0 - 0.999f32.powi(3))).sqrt();
            let change = 5e-3 * moment / (1.0 - 0.9f32.powi(3)) / (root + 1e-8);
            expected.get_mut(&second).unwrap()[at] = square;
            expected.get_mut(&value).unwrap()[at] = before[&value][at] - change;
        }
    }
    assert!(before.keys().eq(after.keys()));
    let distance = worst_distance(&after, &expected);
    assert!(distance < 1e-4, "{distance}");
}
