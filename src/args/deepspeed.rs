//! Turns a DeepSpeed file into our own settings. "auto" leaves a setting to the arguments.

use std::path::{Path, PathBuf};

use anyhow::{Context, Result, anyhow, bail, ensure};
use serde_json::{Value, json};

use super::kind::{boolean, number, shorten};
use super::settings::{Level, Settings, Stated};
use super::{file, keys, nearest};

/// Settings that are one of our keys under another name.
const SAME: &[(&str, &str)] = &[
    ("train_micro_batch_size_per_gpu", "per_device_train_batch_size"),
    ("gradient_accumulation_steps", "gradient_accumulation_steps"),
    ("gradient_clipping", "max_grad_norm"),
    ("bf16.enabled", "bf16"),
    ("bfloat16.enabled", "bf16"),
    ("fp16.enabled", "fp16"),
    ("optimizer.params.lr", "learning_rate"),
    ("optimizer.params.betas.0", "adam_beta1"),
    ("optimizer.params.betas.1", "adam_beta2"),
    ("optimizer.params.eps", "adam_epsilon"),
    ("optimizer.params.weight_decay", "weight_decay"),
    ("scheduler.params.warmup_max_lr", "learning_rate"),
    ("scheduler.params.warmup_num_steps", "warmup_steps"),
    ("zero_optimization.stage", "zero_stage"),
];
/// Keys of the `fp16` block that have the same name here.
const LOSS_SCALE: [&str; 4] =
    ["loss_scale", "initial_scale_power", "loss_scale_window", "min_loss_scale"];
/// The blocks that are read here, then those that tune only DeepSpeed's own speed and logs.
const KNOWN: &str = "train_batch_size train_micro_batch_size_per_gpu gradient_accumulation_steps \
    gradient_clipping fp16 bf16 bfloat16 optimizer scheduler zero_optimization \
    steps_per_print wall_clock_breakdown zero_allow_untested_optimizer zero_force_ds_cpu_optimizer \
    activation_checkpointing flops_profiler tensorboard wandb csv_monitor comms_logger aio \
    memory_breakdown dump_state prescale_gradients gradient_predivide_factor sparse_gradients \
    communication_data_type data_types checkpoint compile";

pub(super) fn apply(s: &mut Settings) -> Result<()> {
    let Some(entry) = s.take("deepspeed") else { return Ok(()) };
    let (name, config) = match &entry.value {
        Value::String(path) => {
            let path = locate(Path::new(path), s);
            let entries = file::read(&path).context("deepspeed")?;
            (path.display().to_string(), Value::Object(entries.into_iter().collect()))
        }
        inline => ("deepspeed".into(), inline.clone()),
    };
    DeepSpeed { name: &name, config, s }.apply().context(name.clone())
}

/// Also looks beside the arguments file, since the two are often copied together.
fn locate(path: &Path, s: &mut Settings) -> PathBuf {
    let beside =
        s.file.as_ref().zip(path.file_name()).map(|(file, name)| file.with_file_name(name));
    match beside.filter(|beside| !path.exists() && beside.exists()) {
        Some(beside) => {
            s.notices.push(format!(
                "There is no {}, so {} is used.",
                path.display(),
                beside.display()
            ));
            beside
        }
        None => path.into(),
    }
}

struct DeepSpeed<'a> {
    name: &'a str,
    config: Value,
    s: &'a mut Settings,
}

impl DeepSpeed<'_> {
    fn apply(mut self) -> Result<()> {
        for (block, value) in self.config.as_object().into_iter().flatten() {
            let is_off = boolean(value.get("enabled").unwrap_or(value)) == Some(false);
            if !is_off && !KNOWN.split_whitespace().any(|known| known == block) {
                match nearest(block, KNOWN.split_whitespace()) {
                    Some(guess) => bail!("unknown key \"{block}\"; did you mean \"{guess}\"?"),
                    None => bail!("\"{block}\" is not supported; remove it"),
                }
            }
        }
        for (setting, key) in SAME {
            self.adopt(setting, key)?;
        }
        // Stock files carry an fp16 block whether or not it is switched on.
        if self.s.value("fp16") == true {
            for key in LOSS_SCALE {
                self.adopt(&format!("fp16.{key}"), key)?;
            }
            if self.config.get("fp16").is_some() {
                self.s.default_to("loss_scale_window", 1000);
            }
        }
        self.check_optimizer()?;
        self.adopt_scheduler()?;
        self.check_global_batch()?;
        if self.s.value("zero_stage") != 0 {
            self.s.notices.push(format!(
                "{} asks for ZeRO stage {}. Every process holds the whole model here. The optimizer's \
                 state is sharded over the processes in full mode, and offloaded to the host when \
                 the memory plan needs it.",
                self.name,
                self.s.value("zero_stage")
            ));
        }
        Ok(())
    }

    /// A setting that is present and not "auto".
    fn fixed(&self, setting: &str) -> Option<Value> {
        let pointer = format!("/{}", setting.replace('.', "/"));
        self.config.pointer(&pointer).filter(|value| *value != "auto" && !value.is_null()).cloned()
    }

    fn adopt(&mut self, setting: &str, key: &str) -> Result<()> {
        let Some(typed) = self.fixed(setting) else { return Ok(()) };
        let kind = keys::find(key).expect("the name is in the table of keys").kind;
        let value = kind.read(&typed).map_err(|problem| anyhow!("{setting} {problem:#}"))?;
        match self.s.stated(key) {
            Some(stated) if stated.value != value => bail!(
                "{setting} is {value}, but {} is {}; make them equal, or set {setting} to \"auto\"",
                stated.spelling,
                stated.value
            ),
            Some(_) => {}
            None => self.s.put(key, Stated { value, spelling: setting.into(), level: Level::File }),
        }
        Ok(())
    }

    fn check_optimizer(&self) -> Result<()> {
        let Some(kind) = self.fixed("optimizer.type") else { return Ok(()) };
        let word = kind.as_str().unwrap_or_default().to_lowercase();
        ensure!(
            ["adam", "adamw", "fusedadam", "cpuadam"].contains(&word.as_str()),
            "optimizer.type {} is not supported: the optimizer is AdamW",
            shorten(&kind)
        );
        let is = |setting, flag| self.fixed(setting).as_ref().and_then(boolean) == Some(flag);
        ensure!(
            word == "adamw"
                || !is("optimizer.params.adam_w_mode", false)
                || self.s.value("weight_decay") == 0,
            "adam_w_mode false is not supported: weight decay is decoupled, as in AdamW"
        );
        ensure!(
            !is("optimizer.params.bias_correction", false) && !is("optimizer.params.amsgrad", true),
            "amsgrad and bias_correction false are not supported: the optimizer is plain AdamW"
        );
        Ok(())
    }

    /// Under DeepSpeed the block silently replaces `lr_scheduler_type`. Here a stated type wins.
    fn adopt_scheduler(&mut self) -> Result<()> {
        let Some(kind) = self.fixed("scheduler.type") else { return Ok(()) };
        if let Some(stated) = self.s.stated("lr_scheduler_type") {
            let notice = format!(
                "{} has the scheduler {kind}, which clashes with lr_scheduler_type {}. The \
                 argument is followed, where DeepSpeed would ignore it.",
                self.name, stated.value
            );
            self.s.notices.push(notice);
            return Ok(());
        }
        let param =
            |name, default| self.fixed(&format!("scheduler.params.{name}")).unwrap_or(default);
        let warmup = json!({
            "min_lr": param("warmup_min_lr", json!(0)),
            "warmup_type": param("warmup_type", json!("log")),
        });
        let (curve, options) = match kind.as_str() {
            Some("WarmupLR") => ("deepspeed_warmup", warmup),
            Some("WarmupDecayLR") => ("deepspeed_warmup_decay", warmup),
            Some("WarmupCosineLR") => {
                ("cosine_with_min_lr", json!({"min_lr_rate": param("cos_min_ratio", json!(1e-4))}))
            }
            _ => bail!(
                "scheduler.type {} is not supported; remove the block and set lr_scheduler_type",
                shorten(&kind)
            ),
        };
        if let Some(total) = self.fixed("scheduler.params.total_num_steps") {
            ensure!(
                number(&total) == number(&self.s.value("max_steps")),
                "total_num_steps is {total}, which is not max_steps; set it to \"auto\""
            );
        }
        self.s.default_to("lr_scheduler_type", curve);
        self.s.default_to("lr_scheduler_kwargs", options);
        self.s
            .notices
            .push(format!("{}'s scheduler {kind} runs as lr_scheduler_type {curve}.", self.name));
        Ok(())
    }

    fn check_global_batch(&mut self) -> Result<()> {
        let Some(typed) = self.fixed("train_batch_size") else { return Ok(()) };
        let [batch, accumulation, machines] =
            ["per_device_train_batch_size", "gradient_accumulation_steps", "nnodes"]
                .map(|key| self.s.get::<f64>(key));
        let processes = number(&typed).unwrap_or(f64::NAN) / (batch * accumulation);
        // Without nproc, an outside launcher may still supply the processes.
        let launched = self.s.stated("nproc").and_then(|entry| entry.value.as_f64());
        ensure!(
            processes >= 1.0
                && processes.fract() == 0.0
                && launched.is_none_or(|n| n * machines == processes),
            "train_batch_size is {}, but each process takes {batch} x {accumulation} examples a \
             step; make them agree, or set train_batch_size to \"auto\"",
            shorten(&typed)
        );
        if launched.is_none() && processes > 1.0 {
            self.s.notices.push(format!(
                "{}'s train_batch_size of {typed} is reached only with {processes} processes.",
                self.name
            ));
        }
        Ok(())
    }
}
