//! Loading the fixture models, running a batch through them, and making altered copies.

use std::collections::BTreeMap;
use std::fs;
use std::path::{Path, PathBuf};

use anyhow::Result;
use serde::Deserialize;
use serde_json::Value;
use tempfile::TempDir;
use trainer::args::Targets;
use trainer::backend::cpu::{Cpu, Isa};
use trainer::backend::{DType, Device, Op, Purpose};
use trainer::model::checkpoint::TensorFiles;
use trainer::model::decoder::{Batch, Capacity, Decoder, LossWeights, Passes};
use trainer::model::{
    Architecture, BaseTensor, BaseWeights, Lora, Model, Sequence, Spec, Storage, Trained, read_json,
};
use trainer::store::adapter::{self, Origin, SavedAdapter};
use trainer::store::tensor_file::TensorWriter;

use crate::support::fixture;

pub const CASES: &[&str] = &[
    "baichuan-13b",
    "baichuan-7b",
    "baichuan2-13b",
    "baichuan2-7b",
    "chatglm-6b",
    "chatglm2-6b",
    "chatglm2-6b-32k",
    "chatglm3-6b-32k",
    "gemma2",
    "gemma3",
    "gemma3-text",
    "gemma4-e",
    "gemma4-moe",
    "gemma4-unified",
    "glm-edge",
    "glm4",
    "glm4-0414",
    "glm4-moe",
    "internlm3",
    "llama2",
    "llama3",
    "ministral",
    "ministral3",
    "mistral",
    "mixtral",
    "phi3",
    "qwen1",
    "qwen2",
    "qwen2-moe",
    "qwen3",
    "qwen3-moe",
    "qwen3-next",
    "qwen3-yarn",
    "qwen3.5",
    "qwen3.5-moe",
    "smollm3",
];

/// All cases, or those that `TRAINER_CASES` lists, for quicker tests while a family is added.
pub fn cases() -> impl Iterator<Item = &'static str> {
    let chosen = std::env::var("TRAINER_CASES").ok();
    let is_chosen =
        move |name: &&str| chosen.as_ref().is_none_or(|it| it.split(',').any(|it| it == *name));
    CASES.iter().copied().filter(is_chosen)
}

/// Those that `make_models.py` wrote, which transformers can load.
pub fn scripted_cases() -> impl Iterator<Item = &'static str> {
    cases().filter(|name| {
        let numbers = read_json::<Value>(&case(name).join("expected.json"));
        numbers.is_ok_and(|numbers| numbers.get("base_grad_norms").is_some())
    })
}

pub const NF4: Storage = Storage::Nf4 { double: true };

pub fn case(name: &str) -> PathBuf {
    fixture("models").join(name)
}

pub fn cpu() -> Device {
    Device::new(Box::new(Cpu::new(1, Isa::best().unwrap()).unwrap()))
}

pub fn lora(modules_to_save: &[&str]) -> Lora {
    Lora {
        rank: 4,
        alpha: 8.0,
        dropout: 0.0,
        targets: Targets::AllLinear,
        rslora: false,
        dora: false,
        modules_to_save: modules_to_save.iter().map(|&name| name.into()).collect(),
        tokens: Default::default(),
        pissa: None,
        stack_sizes: Default::default(),
    }
}

/// Float32 and dense.
pub fn spec(trained: Trained) -> Spec {
    Spec {
        compute: DType::F32,
        storage: Storage::Dense,
        trained,
        vocabulary: None,
        gradients: true,
        int8: false,
    }
}

pub fn load(device: &mut Device, folder: &Path, spec: &Spec) -> Result<Model> {
    let mut model = Model::allocate(device, Architecture::read(folder)?, spec)?;
    model.load(device, folder, &mut |_, _| {})?;
    Ok(model)
}

pub fn load_adapted(
    device: &mut Device,
    folder: &Path,
    adapter: &Path,
    compute: DType,
    storage: Storage,
) -> Result<Model> {
    let adapter = SavedAdapter::open(adapter)?;
    let spec = adapter.spec(&Architecture::read(folder)?, compute)?;
    let model = load(device, folder, &Spec { storage, gradients: true, ..spec })?;
    adapter.load(device, &model)?;
    Ok(model)
}

/// Moves every trained value a little, as training would.
pub fn disturb(device: &mut Device, model: &Model) -> Result<Vec<f32>> {
    model.trainable.initialize(device, 1)?;
    let mut values = device.download::<f32>(model.trainable.values)?;
    for index in model.trainable.tensors.iter().flat_map(|tensor| tensor.range()) {
        values[index] += 0.1 * (trainer::backend::mix(index as u32) as f32 / u32::MAX as f32 - 0.5);
    }
    device.upload(model.trainable.values, &values)?;
    model.trainable.refresh(device)?;
    Ok(values)
}

/// A disturbed adapter on the model in `base`, saved in a new folder.
pub fn saved_adapter(device: &mut Device, base: &Path, spec: &Spec) -> Result<(Model, TempDir)> {
    let (model, folder) = (load(device, base, spec)?, tempfile::tempdir()?);
    let origin = Origin { name_or_path: base.display().to_string(), revision: None };
    disturb(device, &model)?;
    adapter::write(folder.path(), device, &model, &origin)?;
    Ok((model, folder))
}

#[derive(Deserialize)]
pub struct Record {
    pub input_ids: Vec<u32>,
    pub labels: Vec<i32>,
}

pub fn records(name: &str) -> Result<Vec<Record>> {
    records_in(&case(name))
}

pub fn records_in(folder: &Path) -> Result<Vec<Record>> {
    let batch: Value = read_json(&folder.join("batch.json"))?;
    Ok(Vec::deserialize(&batch["sequences"])?)
}

pub struct Step {
    /// The mean over the target tokens, plus the z-loss.
    pub loss: f64,
    /// Each scored row's cross-entropy and largest logit.
    pub rows: Vec<f32>,
    pub gradients: Vec<f32>,
}

/// With tokens to spare, so that a GPU adds filler to each pass.
pub fn capacity(tokens: usize, passes: Passes) -> Capacity {
    Capacity { tokens: tokens + 20, longest_sequence: tokens, tile_tokens: None, passes }
}

pub const PLAIN: Passes = Passes::Training { recomputed: 0, keeps_outputs: false };

pub fn batch(model: &Model, records: &[Record], dropout_key: Option<u64>) -> Batch {
    let mut batch = Batch::default();
    for Record { input_ids: ids, labels } in records {
        batch.push(&model.architecture, Sequence { ids, labels }, dropout_key);
    }
    batch
}

/// One forward and backward pass over all the records.
pub fn step(device: &mut Device, model: &Model, records: &[Record]) -> Result<Step> {
    step_on(device, model, records, &batch(model, records, None))
}

pub fn step_on(
    device: &mut Device,
    model: &Model,
    records: &[Record],
    batch: &Batch,
) -> Result<Step> {
    step_with(device, model, records, batch, PLAIN)
}

pub fn step_with(
    device: &mut Device,
    model: &Model,
    records: &[Record],
    batch: &Batch,
    passes: Passes,
) -> Result<Step> {
    step_within(device, model, records, batch, capacity(batch.tokens(), passes))
}

pub fn step_within(
    device: &mut Device,
    model: &Model,
    records: &[Record],
    batch: &Batch,
    capacity: Capacity,
) -> Result<Step> {
    let targets =
        |Record { input_ids: ids, labels }: &Record| Sequence { ids, labels }.targets().count();
    let labelled: usize = records.iter().map(targets).sum();
    let mut decoder = Decoder::allocate(device, model, capacity)?;
    let losses = device.allocate(Purpose::Activations, batch.scored(), 2, DType::F32)?;
    let gradients = model.trainable.gradients.expect("the spec has gradients");
    let rows = vec![1.0 / labelled as f32; batch.scored()];
    let z = model.architecture.z_loss_weight / batch.scored() as f32;
    device.run(Op::Zero(gradients))?;
    let rate = model.spec.lora().map_or(0.0, |lora| lora.dropout as f32);
    decoder.forward(device, model, batch, rate)?;
    decoder.backward(device, model, LossWeights { rows: &rows, z }, losses)?;
    model.trainable.finish_gradients(device)?;
    let term = |row: &[f32]| f64::from(row[0]) / labelled as f64 + f64::from(z * row[1] * row[1]);
    let rows: Vec<f32> = device.download(losses)?;
    let loss = rows.chunks(2).map(term).sum();
    Ok(Step { loss, rows, gradients: device.download(gradients)? })
}

pub fn logits(device: &mut Device, model: &Model, ids: &[u32]) -> Result<Vec<f32>> {
    let y =
        device.allocate(Purpose::Staging, ids.len(), model.architecture.vocabulary, DType::F32)?;
    Decoder::allocate(device, model, capacity(ids.len(), PLAIN))?.logits(device, model, ids, y)?;
    device.download(y)
}

pub fn length(values: &[f32]) -> f64 {
    values.iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

/// The L2 norm of the difference over that of `expected`.
pub fn relative_error(found: &[f32], expected: &[f32]) -> f64 {
    assert_eq!(found.len(), expected.len());
    length(&found.iter().zip(expected).map(|(a, b)| a - b).collect::<Vec<_>>()) / length(expected)
}

/// A copy of the files directly in `folder`.
pub fn copy(folder: &Path) -> Result<TempDir> {
    let copy = tempfile::tempdir()?;
    for entry in folder.read_dir()? {
        let entry = entry?;
        if entry.path().is_file() {
            fs::write(copy.path().join(entry.file_name()), fs::read(entry.path())?)?;
        }
    }
    Ok(copy)
}

/// A copy of a case that has a tokenizer too.
pub fn with_tokenizer(name: &str) -> Result<TempDir> {
    let folder = copy(&case(name))?;
    for file in ["tokenizer.json", "tokenizer_config.json"] {
        fs::copy(fixture("tokenizer").join(file), folder.path().join(file))?;
    }
    Ok(folder)
}

/// Sets the keys of `changes` in a JSON file.
pub fn patch(file: &Path, changes: Value) -> Result<()> {
    let mut object: serde_json::Map<String, Value> = read_json(file)?;
    object.extend(changes.as_object().expect("changes are an object").clone());
    Ok(fs::write(file, serde_json::to_vec(&object)?)?)
}

pub type Tensors = BTreeMap<String, (Vec<usize>, Vec<f32>)>;

/// Rewrites a safetensors file, in float32.
pub fn edit_tensors(file: &Path, edit: impl FnOnce(&mut Tensors)) -> Result<()> {
    let (checkpoint, mut tensors) = (TensorFiles::open_file(file)?, Tensors::new());
    for name in checkpoint.names() {
        let stored = checkpoint.get(name)?;
        tensors.insert(name.into(), (stored.shape().to_vec(), stored.all_floats()?));
    }
    edit(&mut tensors);
    let contents: Vec<_> =
        tensors.iter().map(|(name, one)| (name.clone(), one.0.clone())).collect();
    let mut writer = TensorWriter::create(file, DType::F32, &contents, &[])?;
    tensors.iter().try_for_each(|(name, (_, values))| writer.write(name, values))?;
    writer.finish()
}

/// Asserts a failure whose message holds all the words.
#[track_caller]
pub fn assert_refused<T>(outcome: Result<T>, words: &[&str]) {
    let Err(error) = outcome else { panic!("accepted what should be refused with {words:?}") };
    let message = format!("{error:#}");
    assert!(words.iter().all(|word| message.contains(word)), "{words:?} not in: {message}");
}

pub fn dequantized(base: &BaseWeights, tensor: &BaseTensor, double: bool) -> Result<Vec<f32>> {
    let mut values = vec![0.0; tensor.rows * tensor.cols];
    let device = &mut cpu();
    base.read_dequantized(device, tensor, double, &mut values)?;
    assert!(device.memory().is_empty());
    Ok(values)
}
