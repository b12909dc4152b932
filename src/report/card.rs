//! The model card that is saved with the result.

use std::path::Path;

use super::format::figure;
use super::{TrainerState, results};
use crate::args::{Mode, Plan};

pub(super) const FILE: &str = "README.md";
const SIGNATURE: &str = "<!-- Written by trainer. -->";

pub(super) fn render(plan: &Plan, state: &TrainerState, note: Option<&str>) -> String {
    let base = &plan.model.name_or_path;
    // The Hub rejects a card whose base model is not one of its names.
    let base_line = match Path::new(base).exists() {
        true => String::new(),
        false => format!("base_model: {}\n", serde_json::Value::from(base.as_str())),
    };
    let (library, title, usage) = match plan.model.mode {
        Mode::Full => {
            ("transformers", "A fine-tuned model", "This folder is a plain transformers model.")
        }
        _ => ("peft", "A LoRA adapter", ADAPTER_USAGE),
    };
    let mut rows = plan.summary();
    rows.retain(|(label, _)| *label != "output");
    rows.push((
        "trained",
        format!("{} steps, {} tokens", state.global_step(), state.mark.num_input_tokens_seen),
    ));
    rows.push(("mean loss", figure(state.train_loss())));
    let held_out = results::final_evaluation(plan, state).and_then(|entry| entry.get("eval_loss"));
    rows.extend(held_out.map(|loss| ("eval loss", figure(loss))));
    // Indented lines are a code block that nothing in a path can close.
    let info: String = rows
        .iter()
        .map(|(label, text)| format!("    {label:<11}{}\n", text.replace(char::is_control, " ")))
        .collect();
    let note = note.map(|note| format!("{note}\n\n")).unwrap_or_default();
    format!(
        "---\n{base_line}library_name: {library}\npipeline_tag: text-generation\n---\n{SIGNATURE}\n\n\
         # {title}\n\n{info}\n{usage}\n\n{note}\
         `train_args.json` repeats the run, and `report.html` shows its course.\n"
    )
}

const ADAPTER_USAGE: &str = "From this folder, talk to it or merge it into its base:

    trainer chat --adapter .
    trainer merge --adapter . --output ../merged

In Python, `peft.AutoPeftModelForCausalLM.from_pretrained(\".\")` loads it.";
