//! Memory stays within the plan, and the disk is used in proportion to the run.

use serde_json::json;
use trainer::backend::{DType, mix};
use trainer::model::Architecture;
use trainer::store::checkpoint::Checkpoint;
use trainer::store::plain;

use super::*;
use crate::model::support::patch;
use crate::runs::{ADAPTER, edit_state, events, logged};

/// Runs to a clean end, and returns the most memory that the process held, with what it printed.
fn peak(mut command: Command) -> (u64, String) {
    let mut child = command.stdout(Stdio::piped()).spawn().unwrap();
    let (status, mut said, mut peak) = (format!("/proc/{}/status", child.id()), String::new(), 0);
    let mut output = child.stdout.take().unwrap();
    std::thread::scope(|scope| {
        let reader = scope.spawn(|| output.read_to_string(&mut said));
        // The figure that `wait4` gives starts from that of the process that forked.
        while !reader.is_finished() {
            let status = fs::read_to_string(&status).unwrap();
            let kibibytes =
                status.split("VmHWM:").nth(1).and_then(|it| it.split_whitespace().next());
            peak = kibibytes.map_or(peak, |it| it.parse::<u64>().unwrap() << 10);
            std::thread::sleep(std::time::Duration::from_millis(2));
        }
    });
    assert!(child.wait().unwrap().success(), "{said}");
    (peak, said)
}

#[test]
fn saving_restoring_the_audit_and_the_move_to_bf16_stay_within_the_plan() {
    let scratch = scratch_with("qwen3");
    let model = scratch.path("model");
    patch(&model.join("config.json"), json!({"vocab_size": 200_000})).unwrap();
    plain::write(
        &model,
        &model,
        &Architecture::read(&model).unwrap(),
        DType::Bf16,
        |tensor, rows, values| {
            // The first MLP overflows in fp16.
            let size = if tensor.name().ends_with("0.mlp.up_proj.weight") { 1e6 } else { 0.1 };
            let value = |at: usize| size * (mix(at as u32) as f32 / u32::MAX as f32 - 0.5);
            (rows.start * tensor.cols..).zip(values).for_each(|(at, to)| *to = value(at));
            Ok(())
        },
    )
    .unwrap();
    let flags = format!("{QUICK} --divergence_guard --learning_rate 1e-5");
    let small = peak(scratch.command("small", &flags));

    let flags = format!("{flags} --modules_to_save embed_tokens,lm_head --fp16");
    let (large, output) = (peak(scratch.command("large", &flags)), scratch.path("large"));
    assert_eq!(events(&output)[0].1, "precision_change");

    // A run that has rolled back is audited at its end.
    let first = Checkpoint::path_in(&output, 1);
    edit_state(&first, |state| state["rollbacks"] = 1.into()).unwrap();
    let flags = format!("{flags} --resume_from_checkpoint {}", first.display());
    let audited = peak(scratch.command("audited", &flags));

    // What the program itself takes is the same in all, and a table is 49 MiB.
    let beyond_plan = |(peak, said): &(u64, String)| {
        let planned = said.lines().rfind(|line| line.starts_with("memory")).unwrap();
        let planned = planned["memory".len()..].split([':', 'o']).next().unwrap().trim();
        *peak as i64 - planned.parse::<bytesize::ByteSize>().unwrap().0 as i64
    };
    let [small, large @ ..] = [small, large, audited].map(|run| beyond_plan(&run) >> 20);
    assert!(large.iter().all(|&large| large < 0 && large < small + 40), "{small} {large:?}");
}

#[test]
fn memory_does_not_grow_with_each_save() {
    let scratch = scratch_with("qwen3");
    let [few, many] = [2, 60].map(|saves| {
        let flags = format!("{QUICK} --divergence_guard --learning_rate 1e-5 --max_steps {saves}");
        peak(scratch.command(&format!("out{saves}"), &flags)).0
    });
    assert!(many < few + (6 << 20), "{few} bytes after 2 saves, and {many} after 60");
}

#[test]
fn checkpoints_do_not_each_hold_the_whole_log() {
    let scratch = scratch_with("qwen3");
    let flags = "--max_steps 400 --save_steps 50 --lora_target v_proj";
    quick(&scratch, "out", flags, 0);
    let output = scratch.path("out");
    let size = |step| {
        let files = Checkpoint::path_in(&output, step).read_dir().unwrap();
        files.map(|file| file.unwrap().metadata().unwrap().len()).sum::<u64>()
    };
    assert!(size(350) < size(150) + 1000, "{} and {}", size(150), size(350));

    let (losses, adapter) = (logged(&output, "loss"), fs::read(output.join(ADAPTER)).unwrap());
    let resume = |name: &str, from: &str, first: usize| {
        let said = quick(&scratch, name, &format!("{flags} --resume_from_checkpoint {from}"), 0);
        assert_eq!(said.contains("the reports begin later"), first > 0);
        assert_eq!(logged(&scratch.path(name), "loss"), losses[first..]);
        assert!(fs::read(scratch.path(name).join(ADAPTER)).unwrap() == adapter);
    };
    resume("elsewhere", "out/checkpoint-350", 0);
    for (step, first) in [(400, 0), (350, 250)] {
        fs::rename(Checkpoint::path_in(&output, step), scratch.path(&format!("alone{step}")))
            .unwrap();
        resume(&format!("from{step}"), &format!("alone{step}"), first);
    }
    resume("out", "out/checkpoint-300", 0);
}
