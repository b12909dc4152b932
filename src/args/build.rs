//! Builds the typed plan from settings that have been checked.

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::kind::{self, KeyType, Range};
use super::pattern::ModulePattern;
use super::reconcile::{chosen_task, follows_adapter, is_tracker, reports_to, unused};
use super::settings::Settings;
use super::*;

pub(super) fn plan(mut settings: Settings) -> Result<Plan> {
    let unused = unused(&settings);
    unused.iter().for_each(|name| settings.discard(name));
    let s = &settings;
    let int8 = s.get::<Option<String>>("matmul_precision").is_some();
    ensure!(
        !(int8 && model(s).mode == Mode::Full),
        "matmul_precision int8 is for frozen weights, and train_mode full trains them all. Leave it \
         out, or use train_mode lora or qlora"
    );
    let mut notices = s.notices.clone();
    notices.extend(s.without_effect());
    Ok(Plan {
        model: model(s),
        adapter: adapter(s)?,
        data: data(s)?,
        task: chosen_task(s),
        neftune: Some(s.get("neftune_noise_alpha")).filter(|&alpha| alpha > 0.0).map(|alpha| {
            Neftune { alpha, length: (s.value("packing") == true).then(|| s.get("max_seq_length")) }
        }),
        run: run(s),
        optimizer: Optimizer {
            beta1: s.get("adam_beta1"),
            beta2: s.get("adam_beta2"),
            epsilon: s.get("adam_epsilon"),
            weight_decay: s.get("weight_decay"),
            loraplus_ratio: s.get("loraplus_lr_ratio"),
            max_grad_norm: Some(s.get("max_grad_norm")).filter(|&norm| norm > 0.0),
        },
        schedule: schedule(s)?,
        int8,
        precision: match (s.get("bf16"), s.get("fp16")) {
            (None, None) => None,
            (Some(true), _) => Some(Precision::Bf16),
            (_, Some(true)) => Some(Precision::Fp16),
            _ => Some(Precision::Float32),
        },
        loss_scale: loss_scale(s),
        device: s.get("device"),
        memory: memory(s),
        logging: logging(s),
        saving: saving(s),
        push: s.get::<bool>("push_to_hub").then(|| push(s)),
        evaluation: evaluation(s),
        predicts: s.get("do_predict"),
        generation: s.get::<bool>("predict_with_generate").then(|| generation(s, "max_new_tokens")),
        grpo: grpo::build(s),
        launch: Launch {
            nproc: s.value("nproc").as_u64().map_or(Nproc::Auto, |n| Nproc::Count(n as usize)),
            nnodes: s.get("nnodes"),
            node_rank: s.get("node_rank"),
            master_addr: text(s, "master_addr"),
            master_port: s.get("master_port"),
            timeout: s.get::<Option<u64>>("ddp_timeout").map(Duration::from_secs),
        },
        notices,
        resolved: s.resolved(&unused),
    })
}

/// A text value; the empty string counts as unset.
fn text(s: &Settings, name: &str) -> Option<String> {
    s.get::<Option<String>>(name).filter(|text| !text.is_empty())
}

fn setting<T: DeserializeOwned>(s: &Settings, name: &str) -> Setting<T> {
    Setting { value: s.get(name), stated: s.stated(name).is_some() }
}

fn model(s: &Settings) -> ModelArgs {
    ModelArgs {
        name_or_path: text(s, "model_name_or_path").unwrap_or_default(),
        revision: text(s, "model_revision"),
        tokenizer: s.get("tokenizer_name_or_path"),
        special_tokens: s.list("add_special_tokens"),
        bos_token: text(s, "bos_token"),
        eos_token: text(s, "eos_token"),
        balancing: (["output_router_logits", "router_aux_loss_coef"].into_iter())
            .map(|name| (name.to_owned(), s.value(name)))
            .filter(|(_, value)| !value.is_null())
            .collect(),
        cache_dir: s.get("cache_dir"),
        hub_token: s.value("hub_token").as_str().map(|token| Secret(token.trim().into())),
        mode: s.get("train_mode"),
        double_quant: s.get("double_quant"),
        follows_adapter: follows_adapter(s),
    }
}

fn adapter(s: &Settings) -> Result<AdapterArgs> {
    let Setting::<Vec<String>> { value: names, stated } = setting(s, "lora_target");
    let is_all =
        names.iter().any(|name| ["all", "all-linear", "all_linear"].contains(&name.as_str()));
    let targets = if is_all { Targets::AllLinear } else { Targets::Named(names) };
    let pattern = text(s, "lora_target_regex").as_deref().map(ModulePattern::new).transpose()?;
    Ok(AdapterArgs {
        target_pattern: pattern,
        target_parameters: s.list("lora_target_parameters"),
        continue_from: s.get("adapter_name_or_path"),
        rank: setting(s, "lora_rank"),
        alpha: setting(s, "lora_alpha"),
        targets: Setting { value: targets, stated },
        dropout: setting(s, "lora_dropout"),
        dora: setting(s, "use_dora"),
        rslora: setting(s, "use_rslora"),
        pissa: s.get::<bool>("pissa_init").then(|| {
            usize::try_from(s.get::<i64>("pissa_iter")).map_or(Pissa::Converged, Pissa::Iterations)
        }),
        modules_to_save: s.list("modules_to_save"),
        train_stop_tokens: s.get("train_stop_tokens"),
    })
}

fn data(s: &Settings) -> Result<Data> {
    let sources = |files, datasets, listed| Sources {
        files: s.list(files),
        datasets: s.list(datasets),
        listed: s.list(listed),
    };
    let predicts = s.get::<bool>("do_predict");
    let mut eval = sources("eval_file", "eval_dataset", "eval_datasets");
    let tested: Vec<PathBuf> = s.list("test_file");
    let held_out = Sources { files: [&eval.files[..], &tested].concat(), ..eval.clone() };
    let test = Sources { files: if predicts { tested } else { Vec::new() }, ..Sources::default() };
    let answers_eval = predicts && test.is_empty();
    if !s.get::<bool>("do_eval") && !answers_eval {
        eval = Sources::default();
    }
    Ok(Data {
        train: sources("train_file", "dataset", "datasets"),
        eval,
        test,
        held_out,
        dataset_dir: s.get("dataset_dir"),
        earlier: Default::default(),
        mix_strategy: s.get("mix_strategy"),
        interleave_probs: s.list("interleave_probs"),
        val_size: match s.get::<f64>("val_size") {
            0.0 => None,
            share @ ..1.0 => Some(ValSize::Share(share)),
            count => Some(ValSize::Count(count as usize)),
        },
        columns: sources::columns(s)?,
        encoding: text(s, "encoding").as_deref().map(encoding).transpose()?,
        template: text(s, "template_name"),
        enable_thinking: s.get("enable_thinking"),
        default_system: s.get("default_system"),
        source_prefix: s.get("source_prefix"),
        split_special_tokens: s.get("split_special_tokens"),
        max_seq_length: s.get("max_seq_length"),
        packs_conversations: s.value("packing") == true,
        joins_documents: s.value("packing") != false,
        max_source_length: s.get("max_source_length"),
        max_target_length: s.get("max_target_length"),
        max_prompt_length: s.get("max_prompt_length"),
        max_samples: s.get("max_samples"),
        max_train_samples: s.get("max_train_samples"),
        max_eval_samples: s.get("max_eval_samples"),
        max_predict_samples: s.get("max_predict_samples"),
        train_on_prompt: s.get("train_on_prompt"),
        mask_history: s.get("mask_history"),
        trains_whole_records: s.value("assistant_only_loss") == false,
        text_field: text(s, "dataset_text_field"),
        skips_overlong: s.value("overlong_records") == "skip",
        deduplicates: s.get("deduplicate"),
        empty_reasoning_loss: s.get("empty_reasoning_loss"),
    })
}

/// Accepts WHATWG encoding labels, and Python's names where they differ.
pub fn encoding(name: &str) -> Result<&'static encoding_rs::Encoding> {
    let dashed = name.trim().to_lowercase().replace('_', "-");
    let label = match dashed.as_str() {
        "utf-8-sig" => "utf-8",
        "utf-16-le" => "utf-16le",
        "utf-16-be" => "utf-16be",
        "latin-1" => "latin1",
        "cp932" => "shift_jis",
        "cp936" => "gbk",
        "cp949" => "euc-kr",
        "cp950" => "big5",
        other => other,
    };
    encoding_rs::Encoding::for_label_no_replacement(label.as_bytes()).with_context(|| {
        format!("encoding \"{name}\" is not known; examples are utf-8, gbk, big5, utf-16le, windows-1252")
    })
}

fn run(s: &Settings) -> RunArgs {
    RunArgs {
        train: s.get("do_train"),
        batch_size: s.get("per_device_train_batch_size"),
        accumulation: s.get("gradient_accumulation_steps"),
        length: match s.get::<i64>("max_steps") {
            steps @ 1.. => Length::Steps(steps as u64),
            _ => Length::Epochs(s.get("num_train_epochs")),
        },
        seed: s.get("seed"),
        data_seed: s.get("data_seed"),
        shuffle: s.get("shuffle"),
        drop_last: s.get("dataloader_drop_last"),
        divergence_guard: s.get("divergence_guard"),
    }
}

fn schedule(s: &Settings) -> Result<Schedule> {
    let learning_rate = s.get("learning_rate");
    let name = s.get::<String>("lr_scheduler_type");
    let mut options = s.get::<Option<_>>("lr_scheduler_kwargs").unwrap_or_default();
    let curve = curve(&name, learning_rate, &mut options).context("lr_scheduler_kwargs")?;
    if let Some(extra) = options.keys().next() {
        bail!("lr_scheduler_kwargs: lr_scheduler_type {name} has no option \"{extra}\"");
    }
    let warmup = match s.get::<f64>("warmup_steps") {
        0.0 => match s.get("max_warmup_steps") {
            Some(most) => Warmup::ShareUpTo(s.get("warmup_ratio"), most),
            None => Warmup::Share(s.get("warmup_ratio")),
        },
        share @ ..1.0 => Warmup::Share(share),
        steps => Warmup::Steps(steps as u64),
    };
    Ok(Schedule { learning_rate, warmup, curve })
}

/// Builds the curve, and removes the options that it uses from `options`.
fn curve(name: &str, peak: f64, options: &mut Map<String, Value>) -> Result<Curve> {
    let mut take = |option: &str, kind: KeyType| {
        let typed = options.remove(option).unwrap_or_default();
        kind.read(&typed).map_err(|problem| anyhow!("{option} {problem:#}"))
    };
    let [positive, rate, share] =
        [Range::Positive, Range::NonNegative, Range::UpToOne].map(KeyType::Number);
    let mut number = |option, kind| take(option, kind).map(|value| value.as_f64());
    Ok(match name {
        "linear" => Curve::Linear,
        "constant" => Curve::Constant,
        "constant_with_warmup" => Curve::ConstantWithWarmup,
        "inverse_sqrt" => Curve::InverseSqrt { timescale: number("timescale", positive)? },
        "cosine" => {
            Curve::Cosine { cycles: number("num_cycles", positive)?.unwrap_or(0.5), floor: 0.0 }
        }
        "cosine_with_restarts" => {
            Curve::CosineWithRestarts { cycles: number("num_cycles", positive)?.unwrap_or(1.0) }
        }
        "cosine_with_min_lr" => {
            let floor = match (number("min_lr", rate)?, number("min_lr_rate", share)?) {
                (Some(lowest), None) if lowest < peak => lowest / peak,
                (Some(lowest), None) => bail!("min_lr {lowest} must be below learning_rate"),
                (None, Some(share)) => share,
                _ => bail!("cosine_with_min_lr needs one of min_lr and min_lr_rate"),
            };
            Curve::Cosine { cycles: number("num_cycles", positive)?.unwrap_or(0.5), floor }
        }
        "polynomial" => {
            let end_rate = number("lr_end", rate)?.unwrap_or(1e-7);
            ensure!(end_rate < peak, "lr_end {end_rate} must be below learning_rate");
            Curve::Polynomial { power: number("power", positive)?.unwrap_or(1.0), end_rate }
        }
        "warmup_stable_decay" => {
            let stable_steps = number("num_stable_steps", KeyType::Number(Range::CountOrShare))?;
            let decay_steps = number("num_decay_steps", KeyType::Whole(0, i32::MAX.into()))?;
            let cycles = number("num_cycles", positive)?.unwrap_or(0.5);
            let floor = number("min_lr_ratio", share)?.unwrap_or(0.0);
            let mut ramp = |option, default| {
                let name = take(option, KeyType::Choice(&["linear", "cosine", "1-sqrt"], &[]))?;
                anyhow::Ok(serde_json::from_value::<Option<Ramp>>(name)?.unwrap_or(default))
            };
            Curve::WarmupStableDecay(StableDecay {
                stable_steps,
                decay_steps: decay_steps.map(|steps| steps as u64),
                warmup: ramp("warmup_type", Ramp::Linear)?,
                decay: ramp("decay_type", Ramp::Cosine)?,
                cycles,
                floor,
            })
        }
        _ => Curve::DeepSpeed {
            start_rate: number("min_lr", rate)?.unwrap_or(0.0),
            logarithmic: take("warmup_type", KeyType::Choice(&["log", "linear"], &[]))? != "linear",
            decay: name == "deepspeed_warmup_decay",
        },
    })
}

fn loss_scale(s: &Settings) -> LossScale {
    let fixed = Some(s.get::<f64>("loss_scale")).filter(|&scale| scale > 0.0);
    LossScale {
        initial: fixed.unwrap_or(2f64.powi(s.get("initial_scale_power"))),
        dynamic: fixed.is_none(),
        window: s.get("loss_scale_window"),
        minimum: s.get("min_loss_scale"),
    }
}

fn memory(s: &Settings) -> MemoryArgs {
    MemoryArgs {
        max_bytes: kind::bytes(&s.value("max_memory")),
        max_host_bytes: kind::bytes(&s.value("max_host_memory")),
        micro_batch_tokens: s.get("micro_batch_tokens"),
        recompute: match s.value("gradient_checkpointing").as_bool() {
            Some(true) => Recompute::AsNeeded,
            Some(false) => Recompute::Never,
            None => Recompute::Always,
        },
        optimizer_state: s.get("optimizer_state"),
        frozen_weights: s.get("frozen_weights"),
        activation_offload: match s.value("activation_offload").as_bool() {
            Some(true) => ActivationOffload::Always,
            Some(false) => ActivationOffload::Never,
            None => ActivationOffload::Auto,
        },
        zero_stage: s.get("zero_stage"),
    }
}

fn interval(s: &Settings, strategy: &str, steps: &str) -> Interval {
    match (s.get::<String>(strategy).as_str(), s.get::<Option<f64>>(steps).unwrap_or(0.0)) {
        ("epoch", _) => Interval::Epoch,
        ("no", _) | (_, 0.0) => Interval::Never,
        (_, share @ ..1.0) => Interval::Share(share),
        (_, steps) => Interval::Steps(steps as u64),
    }
}

fn logging(s: &Settings) -> Logging {
    let folder = s.get::<Option<PathBuf>>("logging_dir");
    let is_wanted = s.list::<String>("report_to").iter().any(|name| is_tracker(name));
    let folder_name = || {
        let path = s.get::<PathBuf>("output_dir");
        path.file_name().unwrap_or(path.as_os_str()).to_string_lossy().into_owned()
    };
    Logging {
        mlflow_run: reports_to(s, "mlflow")
            .then(|| s.get::<Option<String>>("run_name").unwrap_or_else(folder_name)),
        every: interval(s, "logging_strategy", "logging_steps"),
        first_step: s.get("logging_first_step"),
        tensorboard: is_wanted
            .then(|| folder.unwrap_or(s.get::<PathBuf>("output_dir").join("runs"))),
        progress_bar: !s.get::<bool>("disable_tqdm"),
        level: match s.get::<String>("log_level").as_str() {
            "warning" => Some(tracing::Level::WARN),
            name => name.parse().ok(),
        },
    }
}

fn saving(s: &Settings) -> Saving {
    Saving {
        output_dir: s.get("output_dir"),
        overwrite: s.get("overwrite_output_dir"),
        every: interval(s, "save_strategy", "save_steps"),
        total_limit: s.get::<Option<usize>>("save_total_limit").filter(|&limit| limit > 0),
        resume: match s.value("resume_from_checkpoint") {
            Value::String(path) => Resume::From(path.into()),
            Value::Bool(true) => Resume::Newest,
            _ => Resume::Auto,
        },
    }
}

fn push(s: &Settings) -> PushArgs {
    let folder = std::path::absolute(s.get::<PathBuf>("output_dir")).unwrap_or_default();
    let folder_name = folder.file_name().unwrap_or_default().to_string_lossy();
    PushArgs {
        repository: text(s, "hub_model_id").unwrap_or(folder_name.into()),
        branch: text(s, "hub_revision"),
        public: s.value("hub_private_repo") == false,
        every_save: s.value("hub_strategy") != "end",
    }
}

/// `length` is the key of the most tokens.
pub(super) fn generation(s: &Settings, length: &str) -> Generation {
    Generation {
        max_new_tokens: s.get(length),
        temperature: s.get("temperature"),
        top_k: s.get("top_k"),
        top_p: s.get("top_p"),
        repetition_penalty: s.get("repetition_penalty"),
        stop_strings: s.list("stop_strings"),
    }
}

fn evaluation(s: &Settings) -> Evaluation {
    Evaluation {
        enabled: s.get("do_eval"),
        every: interval(s, "eval_strategy", "eval_steps"),
        delay: s.get("eval_delay"),
        load_best_at_end: s.get("load_best_model_at_end"),
        best_metric: s.get("metric_for_best_model"),
        greater_is_better: s.get("greater_is_better"),
        early_stopping: s.get::<Option<u32>>("early_stopping_patience").map(|patience| {
            EarlyStopping { patience, threshold: s.get("early_stopping_threshold") }
        }),
    }
}
