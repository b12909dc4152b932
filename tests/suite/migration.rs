//! Other tools' arguments mean here what they mean there.

use std::fs;

use trainer::args::*;

use crate::arguments::{assert_refused, assert_reruns, plan, resolve, with_file};
use crate::support;

fn lora(plan: &Plan) -> (Mode, usize, f64, f64) {
    (plan.model.mode, plan.adapter.rank.value, plan.adapter.alpha.value, plan.adapter.dropout.value)
}

#[test]
fn a_tool_brings_its_defaults_and_says_so() {
    let factory = plan("--stage sft");
    assert_eq!((lora(&factory), factory.data.max_seq_length), ((Mode::Lora, 8, 16.0, 0.0), 2048));
    assert!(factory.notices[0].starts_with("These are LLaMA-Factory's arguments"));
    assert_eq!(
        lora(&plan("--finetuning_type lora --quantization_bit 4 --lora_rank 32")),
        (Mode::Qlora, 32, 64.0, 0.0)
    );

    let dojo = plan("--train_data_path d --train_args_path sft_args --learning_rate 1e-3");
    assert_eq!(lora(&dojo), (Mode::Lora, 64, 16.0, 0.05));
    assert_eq!((dojo.run.global_batch(1), dojo.run.length), (32, Length::Epochs(1.0)));
    assert_eq!(dojo.schedule.learning_rate, 1e-3);

    let chinese = plan(
        "--load_in_kbits 16 --dataset_dir d --block_size 512 --validation_split_percentage 0.001",
    );
    assert_eq!((lora(&chinese), chinese.task.name()), ((Mode::Lora, 8, 32.0, 0.1), "pretrain"));
    assert_eq!(
        chinese.adapter.targets.value,
        Targets::Named(vec!["q_proj".into(), "v_proj".into()])
    );
    assert_eq!(
        (chinese.data.train.to_string(), chinese.data.val_size),
        ("d".into(), Some(ValSize::Share(0.001)))
    );

    let script = "--deepspeed {} --do_train --train_file t --test_file d --prompt_column content --response_column summary \
        --preprocessing_num_workers 8 --cache_dir c --overwrite_cache --overwrite_output_dir --max_source_length 64 \
        --max_target_length 32 --predict_with_generate --max_steps 5 --fp16";
    let chatglm = plan(script);
    assert_eq!((chatglm.model.mode, chatglm.data.max_seq_length), (Mode::Full, 96));
    assert_eq!(plan(&format!("{script} --lora_rank 8")).model.mode, Mode::Qlora);

    [factory, dojo, chinese, chatglm].iter().for_each(assert_reruns);
}

#[test]
fn the_key_says_whose_default_template_is_meant() {
    let (factory, firefly) = (plan("--template default"), plan("--template_name default"));
    assert_eq!(factory.data.template.as_deref(), Some("lf-default"));
    assert_eq!(firefly.data.template.as_deref(), Some("default"));
    [factory, firefly].iter().for_each(assert_reruns);
}

#[test]
fn a_deepspeed_file_is_honoured() {
    let config = r#"{"gradient_clipping":0.5,"gradient_accumulation_steps":4,"train_batch_size":"auto",
        "fp16":{"enabled":true,"initial_scale_power":10,"hysteresis":2},"bf16":{"enabled":"auto"},
        "optimizer":{"type":"AdamW","params":{"lr":"auto","betas":[0.8,0.95]}},"zero_optimization":{"stage":2}}"#;
    let plan = Plan::from_flags(["--lr", "0.01", "--deepspeed", config]).unwrap();
    assert_eq!(
        (plan.optimizer.max_grad_norm, plan.optimizer.beta1, plan.optimizer.beta2),
        (Some(0.5), 0.8, 0.95)
    );
    assert_eq!(
        (plan.run.accumulation, plan.schedule.learning_rate, plan.memory.zero_stage),
        (4, 0.01, 2)
    );
    assert_eq!(plan.precision, Some(Precision::Fp16));
    assert_eq!(
        plan.loss_scale,
        LossScale { initial: 1024.0, dynamic: true, window: 1000, minimum: 1.0 }
    );
    assert_reruns(&plan);
}

#[test]
fn a_clash_with_a_deepspeed_file_is_reported() {
    for (flags, expected) in [
        (
            r#"{"gradient_clipping":1} --max_grad_norm 0.3"#,
            "gradient_clipping is 1, but max_grad_norm is 0.3",
        ),
        (r#"{"fp16":{"enabled":true}} --fp16 false"#, "fp16.enabled is true, but fp16 is false"),
        (r#"{"train_batch_size":12}"#, "train_batch_size is 12"),
        (r#"{"optimizer":{"type":"Lamb"}}"#, "optimizer.type \"Lamb\" is not supported"),
        (r#"{"curriculum_learning":{"enabled":true}}"#, "\"curriculum_learning\" is not supported"),
        ("absent.json", "cannot read absent.json"),
    ] {
        assert_refused(resolve(&format!("--deepspeed {flags}")), expected);
    }
    let plan = plan(r#"--lr_scheduler_type cosine --deepspeed {"scheduler":{"type":"WarmupLR"}}"#);
    assert_eq!(plan.schedule.curve, Curve::Cosine { cycles: 0.5, floor: 0.0 });
    assert!(plan.notices[0].contains("clashes with lr_scheduler_type"));
}

#[test]
#[ignore = "reads other tools' argument files from TRAINER_SHARED"]
fn every_real_argument_file_resolves() {
    let tools = fs::read_dir(support::shared("compat/args")).unwrap();
    let files = tools.flat_map(|tool| fs::read_dir(tool.unwrap().path()).unwrap());
    let files: Vec<_> = files.map(|file| file.unwrap().path()).collect();
    assert!(files.len() >= 18);
    for file in files {
        let is_deepspeed = fs::read_to_string(&file).unwrap().contains("zero_optimization");
        let flag = if is_deepspeed { "--deepspeed" } else { "--train_args_file" };
        let plan = Plan::from_flags([flag, file.to_str().unwrap()]);
        let plan = plan.unwrap_or_else(|error| panic!("{error:#}"));
        assert_eq!(plan.require_inputs().is_err(), is_deepspeed);
        assert_reruns(&plan);
    }
}

#[test]
#[ignore = "needs Python with transformers, from TRAINER_PYTHON"]
fn every_key_of_transformers_passes_at_its_default() {
    let defaults = support::python("default_arguments.py", &[]);
    let theirs = with_file("a.json", defaults.to_string(), "--do_train").unwrap();
    assert_eq!(theirs.identity(), plan("--bf16 false").identity());
}
