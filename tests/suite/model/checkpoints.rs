//! Weight files as they ship, and as they get damaged.

use std::fs;
use std::path::Path;

use anyhow::Result;
use serde_json::json;
use trainer::backend::nf4::Scales;
use trainer::backend::op::Weight;
use trainer::backend::{DType, Op, Purpose};
use trainer::model::checkpoint::TensorFiles;
use trainer::model::{Architecture, BaseWeights, Model, Role, Spec, Storage, Trained};
use trainer::store::plain;

use super::support::*;
use crate::support::fixture;

const UP: &str = "model.layers.1.mlp.up_proj.weight";

fn load_frozen(folder: &Path) -> Result<Model> {
    load(&mut cpu(), folder, &Spec { storage: NF4, ..spec(Trained::Nothing) })
}

fn with_tensors(edit: impl FnOnce(&mut Tensors)) -> Result<Model> {
    let folder = copy(&case("llama3"))?;
    edit_tensors(&folder.path().join("model.safetensors"), edit)?;
    load_frozen(folder.path())
}

#[test]
fn a_wrong_tensor_is_named() {
    assert_refused(with_tensors(|all| drop(all.remove(UP))), &[UP, "missing"]);
    let transpose = |all: &mut Tensors| all.get_mut(UP).unwrap().0.reverse();
    assert_refused(with_tensors(transpose), &[UP, "[128, 192]", "[192, 128]"]);
    for stray in ["model.layers.2.mlp.up_proj.weight", "model.layers.0.mlp.up_proj.bias"] {
        let add = |all: &mut Tensors| drop(all.insert(stray.into(), (vec![1], vec![0.0])));
        assert_refused(with_tensors(add), &[stray, "no place"]);
    }
}

#[test]
fn a_tied_matrix_may_be_stored_under_either_name_but_not_as_two() -> Result<()> {
    const EMBEDDING: &str = "model.embed_tokens.weight";
    with_tensors(|all| {
        let table = all.remove(EMBEDDING).unwrap();
        all.insert("lm_head.weight".into(), table);
    })?;
    let untie = |all: &mut Tensors| {
        let mut head = all[EMBEDDING].clone();
        head.1[5] += 1.0;
        all.insert("lm_head.weight".into(), head);
    };
    assert_refused(with_tensors(untie), &["lm_head.weight", "tie_word_embeddings"]);
    Ok(())
}

#[test]
fn a_damaged_file_is_named() -> Result<()> {
    let shards = [
        ("llama2", "pytorch_model-00002-of-00002.bin"),
        ("mistral", "model-00002-of-00002.safetensors"),
    ];
    for (name, shard) in shards {
        let folder = copy(&case(name))?;
        let file = folder.path().join(shard);
        let bytes = fs::read(&file)?;
        for length in [0, 5, 100, bytes.len() / 2, bytes.len() - 1] {
            fs::write(&file, &bytes[..length])?;
            assert_refused(load_frozen(folder.path()), &[shard, "cut off"]);
        }
        fs::write(&file, "version https://git-lfs.github.com/spec/v1\noid sha256:00\nsize 9\n")?;
        assert_refused(load_frozen(folder.path()), &[shard, "git lfs pull"]);
        fs::write(&file, "<!DOCTYPE html><title>Sign in</title>")?;
        assert_refused(load_frozen(folder.path()), &[shard, "download it again"]);
        fs::remove_file(&file)?;
        assert_refused(load_frozen(folder.path()), &[shard, "is missing"]);
    }
    Ok(())
}

#[test]
fn a_weight_that_is_not_finite_is_named() -> Result<()> {
    let folder = copy(&case("llama3"))?;
    let file = folder.path().join("model.safetensors");
    let (mut bytes, tensor) = (fs::read(&file)?, TensorFiles::open_file(&file)?.get(UP)?.bytes()?);
    let start = bytes.windows(64).position(|window| window == &tensor[..64]).unwrap();
    bytes[start + 200..][..2].copy_from_slice(&DType::Bf16.encode(&[f32::NAN]));
    fs::write(&file, bytes)?;
    assert_refused(load_frozen(folder.path()), &[UP, "NaN"]);
    Ok(())
}

/// `tests/python/make_views.py` wrote the file: views of one storage that holds 0 to 23.
#[test]
fn views_of_a_shared_storage_are_read_in_row_order() -> Result<()> {
    let file = TensorFiles::open_file(&fixture("torch/views.bin"))?;
    let read = |name| file.get(name)?.all_floats();
    assert_eq!(read("whole")?, (0..24).map(|value| value as f32).collect::<Vec<_>>());
    assert_eq!(read("last_row")?, [18.0, 19.0, 20.0, 21.0, 22.0, 23.0]);
    assert_eq!(read("transposed")?, [7.0, 13.0, 8.0, 14.0, 9.0, 15.0]);
    assert_eq!(file.get("transposed")?.rows(1..2)?, [8.0, 14.0]);
    assert_eq!(read("every_other")?, [1.0, 3.0, 5.0]);
    assert_eq!(read("parameter")?, [0.5, 1.5]);
    assert_refused(read("counts"), &["counts", "i64"]);
    assert!(file.find("not_a_tensor").is_none());
    Ok(())
}

#[test]
fn a_matrix_of_several_chunks_is_quantised_as_a_whole_one() -> Result<()> {
    let (source, folder) = (copy(&case("llama3"))?, tempfile::tempdir()?);
    let sizes = json!({"hidden_size": 131, "intermediate_size": 4101, "num_hidden_layers": 1});
    patch(&source.path().join("config.json"), sizes)?;
    let architecture = Architecture::read(source.path())?;
    plain::write(
        folder.path(),
        source.path(),
        &architecture,
        DType::F16,
        |tensor, rows, values| {
            (rows.start * tensor.cols..).zip(values).for_each(|(at, to)| *to = (at as f32).sin());
            Ok(())
        },
    )?;
    let (device, storage) = (&mut cpu(), Storage::Nf4 { double: false });
    let model = load(device, folder.path(), &Spec { storage, ..spec(Trained::Nothing) })?;
    let Weight::Nf4(weight) = model.weights.layers[0][1].linears[0].parts[0].weight else {
        panic!("dense")
    };
    let Scales::Plain(scales) = weight.scales else { panic!("nested") };

    let values = TensorFiles::open(folder.path())?
        .get("model.layers.0.mlp.gate_proj.weight")?
        .all_floats()?;
    let x = device.allocate(Purpose::Staging, 1, values.len(), DType::F32)?;
    let codes = device.allocate(Purpose::Staging, 1, weight.codes.cols, DType::U8)?;
    let maxima = device.allocate(Purpose::Staging, 1, scales.cols, DType::F32)?;
    device.upload(x, &values)?;
    device.run(Op::Quantize { x, codes, maxima })?;
    assert!(device.download::<u8>(weight.codes)? == device.download::<u8>(codes)?);
    assert!(device.download::<f32>(scales)? == device.download::<f32>(maxima)?);
    Ok(())
}

#[test]
fn our_quantisation_gives_the_weights_that_bitsandbytes_saved() -> Result<()> {
    let open = |folder: &Path| BaseWeights::open(folder, &Architecture::read(folder)?);
    let (ours, theirs) = (open(&case("llama3"))?, open(&fixture("nf4/llama3-bnb-4bit"))?);
    let tensors = Architecture::read(&case("llama3"))?.tensors();
    for tensor in tensors.iter().filter(|tensor| tensor.role == Role::Linear) {
        let found = dequantized(&ours, tensor, true)?;
        let error = relative_error(&found, &dequantized(&theirs, tensor, true)?);
        // The offset is a mean, whose last bit depends on the order of summation.
        assert!(error < 2e-7, "{}: {error}", tensor.module);
    }
    Ok(())
}

#[test]
fn a_matrix_of_several_pieces_is_read_as_training_holds_it() -> Result<()> {
    let (source, folder) = (tempfile::tempdir()?, tempfile::tempdir()?);
    fs::copy(case("llama3").join("config.json"), source.path().join("config.json"))?;
    let sizes = json!({"hidden_size": 96, "intermediate_size": 12_001, "num_hidden_layers": 1});
    patch(&source.path().join("config.json"), sizes)?;
    let architecture = Architecture::read(source.path())?;
    let value = |at: usize| (at as f32).sin() * (1 + at / 999 % 7) as f32;
    plain::write(
        folder.path(),
        source.path(),
        &architecture,
        DType::F32,
        |tensor, rows, values| {
            (rows.start * tensor.cols..).zip(values).for_each(|(at, to)| *to = value(at));
            Ok(())
        },
    )?;
    let base = BaseWeights::open(folder.path(), &architecture)?;
    let tensors = architecture.tensors();
    let gate = tensors.iter().find(|it| it.module.ends_with("gate_proj")).unwrap();
    let mut found = vec![0.0; (gate.rows - 5) * gate.cols];
    base.read_rows(gate, 5..gate.rows, &mut found)?;
    assert!((5 * gate.cols..).zip(found).all(|(at, found)| found == value(at)));

    let device = &mut cpu();
    let model = load(device, folder.path(), &Spec { storage: NF4, ..spec(Trained::Nothing) })?;
    let Weight::Nf4(weight) = model.weights.layers[0][1].linears[0].parts[0].weight else {
        panic!("dense")
    };
    assert_eq!(weight.pieces().count(), 3);
    let y = device.allocate(Purpose::Staging, weight.rows, weight.cols, DType::F32)?;
    device.run(Op::Dequantize { weight, y })?;
    assert!(device.download::<f32>(y)? == dequantized(&base, gate, true)?);
    Ok(())
}

#[test]
fn a_quantised_checkpoint_is_not_trained_in_full() {
    let outcome = load(&mut cpu(), &fixture("nf4/llama3-bnb-4bit"), &spec(Trained::Everything));
    assert_refused(outcome, &["4-bit", "in full"]);
}

#[test]
fn random_weights_give_an_ordinary_loss_and_gradients() -> Result<()> {
    let adapter = Spec { storage: NF4, ..spec(Trained::Adapter(lora(&[]))) };
    for (name, spec) in [("qwen3", adapter), ("chatglm-6b", spec(Trained::Everything))] {
        let (device, spec) = (&mut cpu(), Spec { compute: DType::Bf16, ..spec });
        let mut model = Model::allocate(device, Architecture::read(&case(name))?, &spec)?;
        model.randomize(device, 3)?;
        let step = step(device, &model, &records(name)?)?;
        let uniform = (model.architecture.vocabulary as f64).ln();
        assert!((step.loss - uniform).abs() < 0.3, "{name}: {}", step.loss);
        assert!((1e-3..100.0).contains(&length(&step.gradients)));
    }
    Ok(())
}
