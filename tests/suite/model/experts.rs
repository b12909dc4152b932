//! What only models with experts have. They are also among the cases of every other test.

use std::fs;
use std::path::Path;

use anyhow::{Context, Result, ensure};
use serde_json::{Value, json};
use tempfile::TempDir;
use trainer::args::Targets;
use trainer::backend::{DType, Device};
use trainer::model::checkpoint::TensorFiles;
use trainer::model::decoder::{FlopCounter, Passes};
use trainer::model::{Architecture, Lora, Model, Part, Spec, Storage, Trained, read_json};
use trainer::store::adapter::SavedAdapter;
use trainer::store::merge::Merge;

use super::support::*;
use crate::runs::{ADAPTER, Scratch, expect_status, logged};
use crate::support::{fixture, python, trainer};

fn on(targets: &str) -> Lora {
    Lora { targets: Targets::Named(targets.split(',').map(Into::into).collect()), ..lora(&[]) }
}

fn adapted(device: &mut Device, folder: &Path, lora: Lora, storage: Storage) -> Result<Model> {
    let model = load(device, folder, &Spec { storage, ..spec(Trained::Adapter(lora)) })?;
    disturb(device, &model).map(|_| model)
}

fn planned(name: &str, lora: Lora) -> Result<Model> {
    let architecture = Architecture::read(&case(name))?;
    Model::allocate(&mut Device::dry(), architecture, &spec(Trained::Adapter(lora)))
}

fn names(file: &Path) -> Result<Vec<String>> {
    Ok(TensorFiles::open_file(file)?.names().map(Into::into).collect())
}

/// A copy of `qwen3-moe` with its experts in stacks.
fn stacked() -> Result<TempDir> {
    let folder = copy(&case("qwen3-moe"))?;
    let mut stacks = Architecture::read(folder.path())?.tensors();
    stacks.retain(|tensor| tensor.stack().is_some());
    edit_tensors(&folder.path().join("model.safetensors"), |tensors| {
        for stack in stacks {
            let values = stack.matrices().flat_map(|it| tensors.remove(&it.name()).unwrap().1);
            let values = values.collect();
            tensors.insert(stack.name(), (stack.shape(), values));
        }
    })?;
    Ok(folder)
}

#[test]
fn both_layouts_give_the_same_bits_and_are_merged_as_they_came() -> Result<()> {
    let device = &mut cpu();
    let stacked = stacked()?;
    let adapter = case("qwen3-moe").join("adapter");
    for storage in [Storage::Dense, NF4, Storage::Nf4 { double: false }] {
        let mut gradients = Vec::new();
        for base in [&case("qwen3-moe"), stacked.path()] {
            let model = load_adapted(device, base, &adapter, DType::F32, storage)?;
            gradients.push(step(device, &model, &records("qwen3-moe")?)?.gradients);
        }
        assert_eq!(gradients[0], gradients[1], "{storage:?}");
    }
    for (base, name) in [(stacked.path(), "qwen3-moe"), (&case("mixtral"), "mixtral")] {
        let merge =
            Merge::prepare(SavedAdapter::open(&case(name).join("adapter"))?, base, Some(NF4))?;
        let merged = tempfile::tempdir()?;
        merge.write(device, merged.path(), DType::F32, |_| {})?;
        assert!(merge.verify(device, merged.path())?.relative < 1e-5, "{name}");
        let [before, after] = [base, merged.path()].map(|it| names(&it.join("model.safetensors")));
        assert_eq!(before?, after?);
    }
    Ok(())
}

#[test]
fn experts_and_routers_are_adapted_only_by_name() -> Result<()> {
    let modules = |name, lora| -> Result<Vec<String>> {
        let Model { architecture, trainable, .. } = planned(name, lora)?;
        let factors = trainable.tensors.iter().filter(|it| it.part == Part::LoraB);
        let last = factors.filter(|it| it.base.layer == Some(1) && !it.name.contains("attn"));
        Ok(last
            .map(|it| format!("{} {}", architecture.inside_layer(&it.base), it.shape[1]))
            .collect())
    };
    assert_eq!(modules("qwen3-moe", lora(&[]))?, [""; 0]);
    assert_eq!(modules("qwen2-moe", lora(&[]))?.len(), 4);
    let both = ["mlp.experts.gate_up_proj 4", "mlp.experts.down_proj 4"];
    assert_eq!(modules("qwen3-moe", on("experts"))?, both);
    assert_eq!(modules("qwen3-moe", on("gate_up_proj,down_proj"))?, both);
    assert_eq!(
        modules("mixtral", on("w1,w3,router"))?,
        ["mlp.gate 4", "mlp.experts.gate_up_proj 8"]
    );
    assert_eq!(modules("qwen2-moe", on("shared_expert.up_proj"))?, ["mlp.shared_expert.up_proj 4"]);

    assert_eq!(
        modules("gemma4-moe", on("up_proj,down_proj"))?,
        ["mlp.up_proj 4", "mlp.down_proj 4"]
    );

    assert_refused(planned("qwen3-moe", on("up_proj")), &["up_proj alone", "name both"]);
    assert_refused(planned("qwen3-moe", on("expert")), &["matches nothing", "experts, router"]);
    for targets in ["experts", "gate"] {
        let dora = Lora { dora: true, ..on(targets) };
        assert_refused(planned("mixtral", dora), &["DoRA cannot adapt mlp.", "use_dora"]);
    }
    Ok(())
}

#[test]
fn a_config_that_cannot_route_is_refused() -> Result<()> {
    for (name, change, words) in [
        ("qwen3-moe", json!({"num_experts_per_tok": 5}), "cannot choose 5 of 4 experts"),
        ("qwen3-moe", json!({"num_experts": 2000}), "at most 1024"),
        ("qwen3-moe", json!({"router_aux_loss_coef": -1}), "router_aux_loss_coef"),
        ("mixtral", json!({"router_jitter_noise": 0.1}), "router_jitter_noise"),
    ] {
        let folder = copy(&case(name))?;
        patch(&folder.path().join("config.json"), change)?;
        assert_refused(Architecture::read(folder.path()), &[words]);
    }
    Ok(())
}

/// Targets whose adapters PEFT stores in different ways.
fn varied_targets() -> [(&'static str, Lora); 11] {
    [
        ("qwen3-moe", Lora { dropout: 0.1, ..on("experts,router,q_proj") }),
        ("qwen3-moe", on("gate_up_proj")),
        ("qwen3-moe", Lora { modules_to_save: vec!["gate".into()], ..on("down_proj") }),
        ("mixtral", Lora { rslora: true, ..on("w1,w2,w3,gate") }),
        ("qwen2-moe", lora(&[])),
        ("qwen2-moe", Lora { dora: true, ..lora(&[]) }),
        ("qwen2-moe", on("gate_proj,up_proj,down_proj,shared_expert_gate")),
        ("glm4-moe", on("router,down_proj")),
        ("glm4-moe", Lora { modules_to_save: vec!["gate".into()], ..lora(&[]) }),
        ("gemma4-moe", on("router,experts.down_proj,gate_proj")),
        ("qwen3.5-moe", on("experts,gate,down_proj")),
    ]
}

#[test]
fn a_saved_adapter_comes_back_with_the_same_bits() -> Result<()> {
    let device = &mut cpu();
    for (name, lora) in varied_targets() {
        let (model, folder) = saved_adapter(device, &case(name), &spec(Trained::Adapter(lora)))?;
        let again = load_adapted(device, &case(name), folder.path(), DType::F32, Storage::Dense)?;
        assert_eq!(model.trainable.tensors, again.trainable.tensors);
        let ids = &records(name)?[0].input_ids;
        assert_eq!(logits(device, &model, ids)?, logits(device, &again, ids)?, "{name}");
    }
    Ok(())
}

/// Before transformers 5, each expert's gate, up and down was a module with an adapter of its own.
#[test]
fn an_adapter_with_factors_for_each_matrix_adds_each_product() -> Result<()> {
    let device = &mut cpu();
    let base = case("mixtral");
    let adapter = copy(&base.join("adapter"))?;
    let summed = copy(&base)?;
    let mut factors = Tensors::new();
    edit_tensors(&summed.path().join("model.safetensors"), |tensors| {
        let matrices = tensors.iter_mut().filter(|(name, _)| name.contains(".experts."));
        for (seed, (name, (shape, values))) in (0..).zip(matrices) {
            let noise = |key: u32, count| {
                (0..count as u32).map(move |at| 0.2 * trainer::backend::noise(key << 16 | at))
            };
            let a: Vec<f32> = noise(2 * seed, 2 * shape[1]).collect();
            let b: Vec<f32> = noise(2 * seed + 1, 2 * shape[0]).collect();
            for (at, value) in values.iter_mut().enumerate() {
                let (row, col) = (at / shape[1], at % shape[1]);
                // The fixture's alpha is twice its rank of 2.
                *value += 2.0 * (b[2 * row] * a[col] + b[2 * row + 1] * a[shape[1] + col]);
            }
            let name = |factor| format!("base_model.model.{}", name.replace("weight", factor));
            factors.insert(name("lora_A.weight"), (vec![2, shape[1]], a));
            factors.insert(name("lora_B.weight"), (vec![shape[0], 2], b));
        }
    })?;
    edit_tensors(&adapter.path().join(ADAPTER), |tensors| *tensors = factors)?;
    let targets = json!({"target_modules": ["w1", "w2", "w3"], "target_parameters": null});
    patch(&adapter.path().join("adapter_config.json"), targets)?;

    let ids = &records("mixtral")?[1].input_ids;
    let model = load_adapted(device, &base, adapter.path(), DType::F32, Storage::Dense)?;
    let expected = load(device, summed.path(), &spec(Trained::Nothing))?;
    let error = relative_error(&logits(device, &model, ids)?, &logits(device, &expected, ids)?);
    ensure!(error < 1e-5, "the logits are off by {error}");
    Ok(())
}

/// With the router at zero every token takes the first two experts.
fn any_routing_gives_one_result_however_it_is_cut(mut device: Device) -> Result<()> {
    let device = &mut device;
    let skewed = copy(&case("qwen2-moe"))?;
    edit_tensors(&skewed.path().join("model.safetensors"), |tensors| {
        tensors.get_mut("model.layers.1.mlp.gate.weight").unwrap().1.fill(0.0);
    })?;
    let records = records("qwen2-moe")?;
    let targets = |record: &Record| record.labels[1..].iter().filter(|&&it| it >= 0).count() as f32;
    for base in [&case("qwen2-moe"), skewed.path()] {
        let lora = Lora { dropout: 0.2, ..on("experts,shared_expert_gate,v_proj") };
        let model = adapted(device, base, lora, NF4)?;
        let together = batch(&model, &records, Some(3));
        let whole = step_on(device, &model, &records, &together)?.gradients;
        let passes = Passes::Training { recomputed: 1, keeps_outputs: true };
        ensure!(step_with(device, &model, &records, &together, passes)?.gradients == whole);

        let mut sum = vec![0.0; whole.len()];
        for one in records.chunks(1) {
            let share = targets(&one[0]) / records.iter().map(targets).sum::<f32>();
            let gradients = step_on(device, &model, one, &batch(&model, one, Some(3)))?.gradients;
            sum.iter_mut().zip(gradients).for_each(|(sum, gradient)| *sum += share * gradient);
        }
        let error = relative_error(&sum, &whole);
        ensure!(error < 1e-5, "the gradients are off by {error}");
    }
    Ok(())
}

#[test]
fn any_routing_gives_one_result_on_the_cpu() -> Result<()> {
    any_routing_gives_one_result_however_it_is_cut(cpu())
}

#[test]
fn any_routing_gives_one_result_on_the_simulator() -> Result<()> {
    crate::support::on_gpu(any_routing_gives_one_result_however_it_is_cut)
}

/// Rounding can change a token's experts, which hides smaller errors. Not so when all are chosen.
fn sixteen_bits_are_close_to_float32(mut device: Device) -> Result<()> {
    let base = copy(&case("qwen2-moe"))?;
    patch(&base.path().join("config.json"), json!({"num_experts_per_tok": 4}))?;
    let mut gradients = |compute| {
        let trained =
            Trained::Adapter(on("experts,router,shared_expert_gate,shared_expert.up_proj"));
        let model =
            load(&mut device, base.path(), &Spec { compute, storage: NF4, ..spec(trained) })?;
        disturb(&mut device, &model)?;
        anyhow::Ok(step(&mut device, &model, &records("qwen2-moe")?)?.gradients)
    };
    let exact = gradients(DType::F32)?;
    // That of dense models in bf16, and an eighth of it for three more bits.
    for (compute, tolerance) in [(DType::Bf16, 0.1), (DType::F16, 0.0125)] {
        let error = relative_error(&gradients(compute)?, &exact);
        ensure!(error < tolerance, "the gradients in {compute:?} are off by {error}");
    }
    Ok(())
}

#[test]
fn sixteen_bits_are_close_on_the_cpu() -> Result<()> {
    sixteen_bits_are_close_to_float32(cpu())
}

#[test]
fn sixteen_bits_are_close_on_the_simulator() -> Result<()> {
    crate::support::on_gpu(sixteen_bits_are_close_to_float32)
}

#[test]
fn only_the_chosen_experts_count_as_useful_work() -> Result<()> {
    let flops = |change: Value| {
        let folder = copy(&case("qwen3-moe"))?;
        patch(&folder.path().join("config.json"), change)?;
        let architecture = Architecture::read(folder.path())?;
        let model = Model::allocate(&mut Device::dry(), architecture, &spec(Trained::Nothing))?;
        anyhow::Ok(FlopCounter::new(&model).count(&batch(
            &model,
            &records("qwen3-moe")?[..1],
            None,
        )))
    };
    // 4 FLOPs a weight, for 6 tokens in 2 layers of width 32. An expert has 3 x 24 rows.
    let per_row = f64::from(4 * 6 * 2 * 32);
    assert_eq!(flops(json!({"num_experts_per_tok": 3}))? - flops(json!({}))?, 72.0 * per_row);
    assert_eq!(flops(json!({"num_experts": 5}))? - flops(json!({}))?, per_row);
    Ok(())
}

/// A copy of a case with a strong auxiliary loss, and with its batch as a data file.
fn balanced(name: &str) -> Result<TempDir> {
    let folder = copy(&case(name))?;
    let mut config: Value = read_json(&folder.path().join("config.json"))?;
    let place = if config["text_config"].is_object() { "/text_config" } else { "" };
    let text = config.pointer_mut(place).context("no config")?;
    text["output_router_logits"] = true.into();
    text["router_aux_loss_coef"] = 2.0.into();
    fs::write(folder.path().join("config.json"), config.to_string())?;
    let batch: Value = read_json(&case(name).join("batch.json"))?;
    let lines = batch["sequences"].as_array().context("no sequences")?.iter();
    fs::write(
        folder.path().join("data.jsonl"),
        String::from_iter(lines.map(|it| format!("{it}\n"))),
    )?;
    Ok(folder)
}

/// The loss and the gradient's norm in one step over the whole batch.
fn first_step(base: &Path, adapter: &Path, flags: &str) -> [f64; 2] {
    let flags = format!(
        "--model_name_or_path {0} --train_file {0}/data.jsonl --adapter_name_or_path {1} \
         --train_mode lora --bf16 false --max_steps 1 --per_device_train_batch_size 4 {flags}",
        base.display(),
        adapter.display()
    );
    let runs = Scratch::new();
    let mut command = runs.command("run", &flags);
    if flags.contains("cuda") {
        command = crate::support::simulated(&command);
    }
    expect_status(&mut command, 0);
    ["loss", "grad_norm"].map(|key| logged(&runs.path("run"), key)[0])
}

#[track_caller]
fn assert_close(found: [f64; 2], expected: [f64; 2], what: &str) {
    let close = |index: usize| (found[index] / expected[index] - 1.0).abs() < 2e-5;
    assert!(close(0) && close(1), "{what}: {found:?} is not {expected:?}");
}

/// What `tests/python/experts.py` prints for [`balanced`] `qwen3-moe` with its adapter.
const BALANCED_STEP: [f64; 2] = [11.141_525, 2.110_012_6];

#[test]
fn the_auxiliary_loss_is_that_of_the_step_as_one_batch() -> Result<()> {
    let base = balanced("qwen3-moe")?;
    for flags in [
        "",
        "--micro_batch_tokens 1 --gradient_checkpointing always",
        "--per_device_train_batch_size 2 --nproc 2",
        "--device cuda",
    ] {
        let found = first_step(base.path(), &case("qwen3-moe").join("adapter"), flags);
        assert_close(found, BALANCED_STEP, flags);
    }
    Ok(())
}

/// The saved config has no dropout, which must not reach the resumed run.
#[test]
fn a_run_on_experts_resumes_exactly_and_says_what_it_adapts() -> Result<()> {
    let runs = Scratch::new();
    let base = balanced("qwen2-moe")?;
    let flags = format!(
        "--model_name_or_path {0} --train_file {0}/data.jsonl --lora_target experts,q_proj \
         --lora_rank 2 --max_steps 3 --save_steps 2 --per_device_train_batch_size 2",
        base.path().display()
    );
    let printed = expect_status(&mut runs.command("whole", &flags), 0);
    for words in ["mlp.experts.down_proj (rank 2 for each expert)", "The router is frozen"] {
        assert!(printed.contains(words), "{printed}");
    }
    runs.train("resumed", &format!("{flags} --resume_from_checkpoint whole/checkpoint-2"));
    let [whole, resumed] = ["whole", "resumed"].map(|run| fs::read(runs.path(run).join(ADAPTER)));
    assert!(whole? == resumed?);
    Ok(())
}

#[test]
fn a_step_on_a_gpu_waits_once_and_replays_its_layers() -> Result<()> {
    crate::support::needs_simulator!(Ok(()));
    let scratch = Scratch::new();
    let statistics = |steps: &str| {
        let mut command = trainer(&scratch.path(""));
        command.args(["bench", "--json", "--model-config"]).arg(case("qwen2-moe"));
        let flags = "--device cuda --lora_target experts,router --lora_rank 8 --max_seq_length 16 \
                     --per_device_train_batch_size 1 --max_steps";
        let mut command =
            crate::support::simulated(command.args(flags.split_whitespace()).arg(steps));
        expect_status(command.env("GPU_SIM_STATS", scratch.path("counts.json")), 0);
        crate::runs::json(&scratch.path("counts.json"))
    };
    let [before, after] = ["3", "4"].map(statistics);
    let of_step = |key: &str| after[key].as_u64().zip(before[key].as_u64()).map(|(a, b)| a - b);
    assert_eq!([of_step("synchronisations"), of_step("graph_launches")], [Some(1), Some(2)]);
    Ok(())
}

#[test]
fn qwen3_30b_plans_for_2048_tokens_on_a_card_of_24_gib() -> Result<()> {
    crate::support::needs_simulator!(Ok(()));
    let folder = tempfile::tempdir()?;
    fs::copy(fixture("models/qwen3-moe/config.json"), folder.path().join("config.json"))?;
    let sizes = json!({
        "hidden_size": 2048, "num_hidden_layers": 48, "num_attention_heads": 32, "head_dim": 128,
        "num_key_value_heads": 4, "num_experts": 128, "num_experts_per_tok": 8, "vocab_size": 151_936,
        "moe_intermediate_size": 768, "max_position_embeddings": 40_960,
    });
    patch(&folder.path().join("config.json"), sizes)?;
    let ids = vec![5; 2048];
    fs::write(
        folder.path().join("data.jsonl"),
        json!({"input_ids": ids, "labels": ids}).to_string(),
    )?;
    let flags = "check --model_name_or_path . --train_file data.jsonl --max_seq_length 2048 \
                 --output_dir run";
    // What is left of 24 GiB beside a driver's context and a desktop.
    let mut command =
        crate::support::simulated(trainer(folder.path()).args(flags.split_whitespace()));
    let printed = expect_status(command.env("GPU_SIM_MEMORY", (22_u64 << 30).to_string()), 0);
    for words in
        ["Simulated GPU", "30532122624 parameters", "The experts and the router are frozen"]
    {
        assert!(printed.contains(words), "{printed}");
    }
    Ok(())
}

#[test]
#[ignore = "needs PEFT and transformers in TRAINER_PYTHON"]
fn peft_and_we_agree_on_adapters_that_either_wrote() -> Result<()> {
    let mut cases = vec![("qwen3-moe", copy(&case("qwen3-moe").join("adapter"))?, None)];
    for (name, lora) in varied_targets() {
        let (_, adapter) = saved_adapter(&mut cpu(), &case(name), &spec(Trained::Adapter(lora)))?;
        cases.push((name, adapter, None));
    }
    let narrow = json!({
        "target_modules": ["o_proj"], "target_parameters": ["mlp.experts.down_proj"],
        "rank_pattern": {"experts.down_proj": 1},
    });
    for (name, lora) in [
        ("mixtral", json!({"target_modules": "all-linear"})),
        ("qwen2-moe", json!({"target_modules": ["gate_proj", "up_proj", "down_proj"]})),
        ("qwen3-moe", narrow),
    ] {
        cases.push((name, tempfile::tempdir()?, Some(lora)));
    }
    let bases = cases.iter().map(|(name, ..)| balanced(name)).collect::<Result<Vec<_>>>()?;
    let entries = cases.iter().zip(&bases).map(|((name, adapter, lora), base)| {
        let batch = case(name).join("batch.json");
        json!({"model": base.path(), "adapter": adapter.path(), "batch": batch, "lora": lora})
    });
    let list = bases[0].path().join("entries.json");
    fs::write(&list, Value::from_iter(entries).to_string())?;
    let theirs: Vec<[f64; 2]> = serde_json::from_value(python("experts.py", &[&list]))?;
    assert_close(theirs[0], BALANCED_STEP, "the recorded step");
    for (index, ((_, adapter, _), base)) in cases.iter().zip(&bases).enumerate() {
        let ours = first_step(base.path(), adapter.path(), "");
        assert_close(ours, theirs[index], &format!("adapter {index}"));
    }
    Ok(())
}

#[test]
#[ignore = "needs PEFT, transformers and bitsandbytes in TRAINER_PYTHON"]
fn a_4_bit_checkpoint_with_a_quantised_router_trains_and_merges() -> Result<()> {
    let [base, quantized] = [balanced("mixtral")?, balanced("mixtral")?];
    let how = json!({"load_in_4bit": true, "bnb_4bit_quant_type": "nf4", "bnb_4bit_use_double_quant": true});
    patch(&quantized.path().join("config.json"), json!({ "quantization_config": how }))?;
    let adapter = case("mixtral").join("adapter");
    let entries = json!([{
        "model": base.path(), "quantized": quantized.path(), "adapter": adapter,
        "batch": case("mixtral").join("batch.json"),
    }]);
    let list = base.path().join("entries.json");
    fs::write(&list, entries.to_string())?;
    let [theirs] = serde_json::from_value(python("experts.py", &[&list]))?;
    assert_close(first_step(quantized.path(), &adapter, ""), theirs, "in 4 bits");

    let merged = tempfile::tempdir()?;
    let prepare = |base: &TempDir| Merge::prepare(SavedAdapter::open(&adapter)?, base.path(), None);
    prepare(&quantized)?.write(&mut cpu(), merged.path(), DType::F32, |_| {})?;
    assert!(prepare(&base)?.verify(&mut cpu(), merged.path())?.relative < 1e-5);
    Ok(())
}
