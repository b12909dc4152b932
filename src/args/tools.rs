//! Other tools' arguments: their ways to say what our keys say, and their defaults.

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};

use super::kind::plain;
use super::settings::{Level, Settings, Stated};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Tool {
    LlamaFactory,
    LlmDojo,
    ChineseLlama,
    ChatGlm,
}

impl Tool {
    /// Recognises a tool by a key that only it has.
    pub fn recognise(s: &Settings) -> Option<Self> {
        let names_adapter = ["lora_rank", "lora_alpha", "lora_dropout", "lora_target"]
            .iter()
            .chain(&["train_mode", "adapter_name_or_path", "use_dora", "use_rslora"])
            .any(|name| s.stated(name).is_some());
        if s.spelled("stage") || s.spelled("finetuning_type") {
            Some(Self::LlamaFactory)
        } else if s.spelled("train_data_path") {
            Some(Self::LlmDojo)
        } else if s.spelled("trainable") || s.spelled("load_in_kbits") {
            Some(Self::ChineseLlama)
        } else if !names_adapter
            && s.stated("max_source_length").and(s.stated("deepspeed")).is_some()
        {
            Some(Self::ChatGlm)
        } else {
            None
        }
    }

    fn name(self) -> &'static str {
        match self {
            Self::LlamaFactory => "LLaMA-Factory",
            Self::LlmDojo => "LLM-Dojo",
            Self::ChineseLlama => "Chinese-LLaMA",
            Self::ChatGlm => "ChatGLM",
        }
    }

    fn defaults(self, s: &Settings) -> Value {
        match self {
            Self::LlamaFactory => {
                let rank = s.stated("lora_rank").map_or(8, |_| s.get("lora_rank"));
                json!({"lora_rank": rank, "lora_alpha": 2 * rank, "lora_dropout": 0,
                       "max_seq_length": 2048})
            }
            Self::LlmDojo => json!({"learning_rate": 2e-4, "num_train_epochs": 1,
                "per_device_train_batch_size": 2, "gradient_accumulation_steps": 16}),
            Self::ChineseLlama => {
                let mut defaults = json!({"lora_rank": 8, "lora_alpha": 32, "lora_dropout": 0.1,
                                          "lora_target": ["q_proj", "v_proj"]});
                // Its two scripts have no key for the task; only the pre-training one has blocks.
                if s.spelled("block_size") {
                    defaults["task_type"] = "pretrain".into();
                } else {
                    defaults["template_name"] = "llama2-zh".into();
                }
                defaults
            }
            Self::ChatGlm => json!({}),
        }
    }

    /// Fills in what the user left out, and says so.
    pub fn apply_defaults(self, s: &mut Settings) {
        let mut applied = Vec::new();
        if s.stated("train_mode").is_none() {
            applied.push(format!("train_mode {}", s.get::<String>("train_mode")));
        }
        let new_adapter =
            s.value("train_mode") != "full" && s.stated("adapter_name_or_path").is_none();
        for (name, value) in self.defaults(s).as_object().into_iter().flatten() {
            if (new_adapter || !name.starts_with("lora_")) && s.default_to(name, value.clone()) {
                applied.push(format!("{name} {}", plain(value)));
            }
        }
        let list =
            if applied.is_empty() { String::new() } else { format!(": {}", applied.join(", ")) };
        s.notices
            .push(format!("These are {}'s arguments, so its defaults apply{list}.", self.name()));
    }
}

pub(super) fn translate(s: &mut Settings, tool: Option<Tool>) -> Result<()> {
    resolve_mode(s, tool)?;
    for (theirs, ours, value) in [
        ("pure_bf16", "bf16", json!(true)),
        ("use_cpu", "device", json!("cpu")),
        ("disable_shuffling", "shuffle", json!(false)),
    ] {
        if let Some(entry) = s.take(theirs).filter(|entry| entry.value == true) {
            s.imply(ours, entry.meaning(value))?;
        }
    }
    if let Some(entry) = s.take("train_sampling_strategy").filter(|it| it.value == "sequential") {
        s.imply("shuffle", entry.meaning(false))?;
    }
    // In their own tools these two override the key that they contradict.
    if let Some(entry) = s.take("disable_gradient_checkpointing").filter(|it| it.value == true) {
        overrule(s, "gradient_checkpointing", entry.meaning(false));
    }
    match s.take("do_sample") {
        Some(entry) if entry.value == false => overrule(s, "temperature", entry.meaning(0)),
        Some(_) => drop(s.default_to("temperature", 1)),
        None => {}
    }
    if let Some(entry) = s.take("validation_split_percentage") {
        let given = entry.value.as_f64().unwrap_or_default();
        ensure!(given < 100.0, "validation_split_percentage must be below 100, not {given}");
        if s.stated("eval_file").is_some() {
            s.ineffective.insert(entry.spelling);
        } else if given > 0.0 {
            s.imply("val_size", entry.meaning(if given < 1.0 { given } else { given / 100.0 }))?;
        }
    }
    Ok(())
}

fn overrule(s: &mut Settings, name: &str, entry: Stated) {
    if s.stated(name).is_none_or(|stated| stated.level <= entry.level) {
        s.put(name, entry);
    }
}

/// Several keys each say whether every weight is trained, or whether the base is quantised.
fn resolve_mode(s: &mut Settings, tool: Option<Tool>) -> Result<()> {
    let default = |value: bool| Stated {
        value: value.into(),
        spelling: "train_mode".into(),
        level: Level::Default,
    };
    let mode = s.take("train_mode");
    let mut decide = |default: Stated, ours: &str, others: &[(&str, Value)]| {
        let others = others
            .iter()
            .filter_map(|(name, yes)| s.take(name).map(|it| it.meaning(it.value == *yes)));
        let ours = mode.iter().map(|entry| entry.meaning(entry.value == ours));
        ours.chain(others).try_fold(default, |a, b| a.overriding(b, "the training mode"))
    };
    let full = decide(
        default(tool == Some(Tool::ChatGlm)),
        "full",
        &[
            ("finetuning_type", json!("full")),
            ("full_finetuning", json!(true)),
            ("use_peft", json!(false)),
        ],
    )?;
    let quantised = decide(
        default(tool.is_none()),
        "qlora",
        &[("quantization_bit", json!(4)), ("load_in_4bit", json!(true))],
    )?;
    let entry = match (full.value == true, quantised.value == true) {
        (true, true) if full.level == quantised.level => bail!(
            "{} asks to train every weight, but {} quantises them; keep one",
            full.spelling,
            quantised.spelling
        ),
        (true, true) if full.level < quantised.level => quantised.meaning("qlora"),
        (true, _) => full.meaning("full"),
        (false, true) => quantised.meaning("qlora"),
        (false, false) => quantised.meaning("lora"),
    };
    s.put("train_mode", entry);
    Ok(())
}
