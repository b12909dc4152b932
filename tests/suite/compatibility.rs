//! Other tools' own argument and data files, through the real binary.

use std::fs;
use std::path::{Path, PathBuf};

use serde_json::{Value, json};
use trainer::backend::{DType, mix};
use trainer::model::{Architecture, Role};
use trainer::store::plain;

use crate::model::support::{copy, patch};
use crate::runs::{ADAPTER, Scratch, expect_status, json, logged, tensors};
use crate::support::{fixture, shared, trainer};
use crate::text::tiny;

/// A part of the model's name in an arguments file, its real config, and its real tokenizer.
const MODELS: [(&str, &str, &str); 9] = [
    ("baichuan-7b", "Baichuan-7B.reconstructed", "baichuan"),
    ("baichuan2-13b", "Baichuan2-13B", "baichuan2"),
    ("chatglm-6b", "ChatGLM-6B", "chatglm-6b"),
    ("chatglm2", "ChatGLM2-6B", "chatglm2-6b"),
    ("chatglm3", "ChatGLM3-6B", "chatglm3-6b"),
    ("qwen-7b", "Qwen-7B", "qwen1"),
    ("qwen1.5", "Qwen2.5-7B-Instruct", "qwen1"),
    ("llama-2", "Llama-2-7B", ""),
    ("llama-3", "Llama-3-8B", ""),
];

/// The folder of a model, without weights. LLaMA gets a tiny stand-in for its tokenizer.
fn model(scratch: &Scratch, name: &str) -> PathBuf {
    let (part, config, tokenizer) = MODELS.into_iter().find(|it| name.contains(it.0)).expect(name);
    let folder = scratch.path(part);
    if !folder.exists() {
        let special =
            ["<|begin_of_text|>", "<|start_header_id|>", "<|end_header_id|>", "<|eot_id|>"];
        let files = match tokenizer {
            "" => tiny::byte_level(&special, &json!({"eos_token": "<|eot_id|>"})),
            real => copy(&shared("golden/tokenizers").join(real)).unwrap(),
        };
        fs::rename(files.keep(), &folder).unwrap();
        let config = fs::read(shared(&format!("golden/real-configs/{config}.json"))).unwrap();
        fs::write(folder.join("config.json"), config).unwrap();
    }
    folder
}

/// The same with a few narrow layers of random weights.
fn small_model(scratch: &Scratch, name: &str, sizes: Value) -> PathBuf {
    let folder = model(scratch, name);
    patch(&folder.join("config.json"), sizes).unwrap();
    let (architecture, mut count) = (Architecture::read(&folder).unwrap(), 0);
    plain::write(&folder, &folder, &architecture, DType::F16, |tensor, _, values| {
        let mean = if tensor.role == Role::NormWeight { 1.0 } else { 0.0 };
        values.fill_with(|| {
            count += 1;
            mean + 0.1 * (mix(count) as f32 / u32::MAX as f32 - 0.5)
        });
        Ok(())
    })
    .unwrap();
    folder
}

fn files(pattern: &str) -> Vec<PathBuf> {
    let all = glob::glob(shared(pattern).to_str().unwrap()).unwrap().map(Result::unwrap);
    all.filter(|path| path.is_file()).collect()
}

#[track_caller]
fn run(folder: &Path, words: &str) -> String {
    expect_status(trainer(folder).args(words.split_whitespace()), 0)
}

#[test]
#[ignore = "reads other tools' files and real tokenizers from TRAINER_SHARED"]
fn every_arguments_file_passes_check() {
    let (scratch, data) = (Scratch::new(), shared("compat/data"));
    fs::create_dir(scratch.path("train_args")).unwrap();
    let deepspeed = fs::read(shared("compat/args/firefly/ds_z3_config.json")).unwrap();
    fs::write(scratch.path("train_args/ds_z3_config.json"), deepspeed).unwrap();
    assert!(files("compat/args/*/*").len() >= 18);
    for file in files("compat/args/*/*") {
        let text = fs::read_to_string(&file).unwrap();
        let arguments: Value = serde_saphyr::from_str(&text).unwrap();
        let name = arguments["model_name_or_path"].as_str().unwrap_or("baichuan-7b");
        let flag = if text.contains("zero_optimization") { "deepspeed" } else { "train_args_file" };
        let own = arguments["train_file"].as_str().and_then(|path| path.strip_prefix("./data/"));
        let own = own.map(|name| data.join("firefly").join(name)).filter(|path| path.exists());
        let (key, source) = match arguments.get("dataset") {
            Some(_) => ("dataset_dir", data.join("llama-factory")),
            None => ("train_file", own.unwrap_or(data.join("firefly/dummy_data.jsonl"))),
        };
        let printed = run(
            &scratch.path(""),
            &format!(
                "check --{flag} {} --model_name_or_path {} --{key} {}",
                file.display(),
                model(&scratch, &name.to_lowercase()).display(),
                source.display()
            ),
        );
        assert!(printed.contains('⟦') && printed.contains("GiB"), "{printed}");
    }
}

#[test]
#[ignore = "reads other tools' files and real tokenizers from TRAINER_SHARED"]
fn every_data_file_passes_check_and_its_dump_gives_the_same_examples() {
    let scratch = Scratch::new();
    let base = model(&scratch, "baichuan2-13b");
    let mut all = files("compat/data/**/*");
    all.retain(|file| !file.ends_with("dataset_info.json"));
    assert!(all.len() >= 20);
    for file in all {
        let is = |parts: &[&str]| parts.iter().any(|part| file.to_str().unwrap().contains(part));
        let task = match () {
            _ if is(&["dpo", "rlhf"]) => "dpo",
            _ if is(&["pretrain", "c4_demo", "wiki_demo"]) => "pretrain",
            _ => "sft",
        };
        // These two are flags of ChatGLM's scripts, not part of its files.
        let columns =
            if is(&["adgen"]) { "--prompt_column content --response_column summary" } else { "" };
        let check = format!("check --model_name_or_path {} --task_type {task}", base.display());
        let home = scratch.path("");
        run(
            &home,
            &format!("{check} --train_file {} {columns} --dump first.jsonl", file.display()),
        );
        run(&home, &format!("{check} --train_file first.jsonl --dump second.jsonl"));
        let [first, second] =
            ["first.jsonl", "second.jsonl"].map(|it| fs::read(scratch.path(it)).unwrap());
        assert!(!first.is_empty() && first == second, "{}", file.display());
    }
}

#[test]
#[ignore = "reads a user's arguments and the real tokenizer from TRAINER_SHARED"]
fn a_users_baichuan_arguments_train_unchanged() {
    let scratch = Scratch::new();
    let sizes = json!({"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 2});
    fs::rename(small_model(&scratch, "baichuan-7b", sizes), scratch.path("Baichuan-7B")).unwrap();
    let home = scratch.path("Firefly");
    fs::create_dir_all(home.join("data")).unwrap();
    // Two steps, since the first of a warm-up has a rate of zero.
    let records = fs::read_to_string(shared("compat/data/firefly/dummy_data.jsonl")).unwrap();
    let records: Vec<&str> = records.lines().cycle().take(17).collect();
    fs::write(home.join("data/moss-003-sft-data.jsonl"), records.join("\n")).unwrap();
    let arguments = shared("compat/args/issues/baichuan-7b-qlora-bf16.json");
    run(&home, &format!("--train_args_file {}", arguments.display()));

    let output = home.join("output/pdmi-baichuan-7b");
    assert_eq!(json(&output.join("trainer_state.json"))["global_step"], 2);
    assert!((logged(&output, "loss")[0] - 64_000_f64.ln()).abs() < 0.2);
    let adapter = tensors(&output.join(ADAPTER));
    assert!(adapter.keys().any(|name| name.contains("W_pack")));
    assert!(adapter.values().all(|values| values.iter().any(|&value| value != 0.0)));
    let chat = "chat --adapter Firefly/output/pdmi-baichuan-7b --prompt 你好 --max-new-tokens 2";
    assert!(run(&scratch.path(""), chat).contains("Baichuan-7B in NF4"));
}

#[test]
#[ignore = "reads ChatGLM's files and its tokenizer from TRAINER_SHARED"]
fn the_flags_of_chatglms_deepspeed_script_train_in_full_and_predict() {
    let scratch = Scratch::new();
    let sizes = json!({"hidden_size": 32, "inner_hidden_size": 64, "num_layers": 2, "num_attention_heads": 2});
    let (base, data) =
        (small_model(&scratch, "chatglm-6b", sizes), shared("compat/data/chatglm/adgen.json"));
    let common = format!(
        "--test_file {} --prompt_column content --response_column summary --overwrite_cache \
         --overwrite_output_dir --max_source_length 64 --max_target_length 64 --predict_with_generate",
        data.display()
    );
    let training = format!(
        "--deepspeed {} --do_train --train_file {} --preprocessing_num_workers 4 --cache_dir cache \
         --model_name_or_path {} --output_dir out --max_steps 4 --learning_rate 1e-2 --logging_steps 1 \
         --fp16 {common}",
        shared("compat/args/chatglm/deepspeed.json").display(),
        data.display(),
        base.display()
    );
    run(&scratch.path(""), &training);
    let losses = logged(&scratch.path("out"), "loss");
    assert!(losses.len() == 4 && losses[3] < losses[0] - 0.1, "{losses:?}");
    assert!(scratch.path("out/model.safetensors").exists());

    run(
        &scratch.path(""),
        &format!("--do_predict --model_name_or_path out --output_dir out {common}"),
    );
    let line = json(&scratch.path("out/generated_predictions.jsonl"));
    let start: String = json(&data)["summary"].as_str().unwrap().chars().take(4).collect();
    assert!(line["label"].as_str().unwrap().starts_with(&start), "{line}");
    assert!(
        run(&scratch.path(""), "chat --adapter out --prompt 你好").contains("template chatglm")
    );
}

#[test]
fn a_dump_and_the_saved_arguments_both_train_the_same_adapter() {
    let (scratch, base) =
        (Scratch::new(), crate::model::support::with_tokenizer("llama3").unwrap());
    let flags = format!(
        "--model_name_or_path {} --train_file {} --max_seq_length 48 --max_steps 2 --lora_rank 4",
        base.path().display(),
        fixture("../../configs/data/smoke.jsonl").display()
    );
    let (home, first) = (scratch.path(""), tensors(&scratch.train("first", &flags).join(ADAPTER)));
    run(&home, "check first/train_args.json --dump dump.jsonl");
    run(&home, "first/train_args.json --output_dir again");
    run(&home, "first/train_args.json --output_dir dumped --train_file dump.jsonl");
    for output in ["again", "dumped"] {
        assert!(tensors(&scratch.path(output).join(ADAPTER)) == first, "{output}");
    }
}
