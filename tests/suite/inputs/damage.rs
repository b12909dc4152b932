//! Weights that are edited between two starts of a run.

use std::fs;
use std::path::Path;

use trainer::backend::DType;
use trainer::model::checkpoint::TensorFiles;
use trainer::model::{Architecture, Model, Spec, Trained};

use super::{TWO_STEPS, expect_refusal};
use crate::model::support::{NF4, case, copy, cpu, lora, spec};
use crate::runs::*;
use crate::support::fixture;

/// Flips the lowest bit of the first value of a tensor.
fn edit(file: &Path, name: &str) {
    let tensor = TensorFiles::open_file(file).unwrap().get(name).unwrap().bytes().unwrap();
    let mut bytes = fs::read(file).unwrap();
    let start = bytes.windows(tensor.len()).position(|window| window == tensor).unwrap();
    bytes[start] ^= 1;
    fs::write(file, bytes).unwrap();
}

fn hash(folder: &Path, spec: &Spec) -> blake3::Hash {
    let device = &mut cpu();
    let mut model = Model::allocate(device, Architecture::read(folder).unwrap(), spec).unwrap();
    model.load(device, folder, &mut |_, _| {}).unwrap()
}

#[test]
fn the_hash_follows_each_bit_of_the_files_and_nothing_else() {
    let (frozen, adapted) = (spec(Trained::Nothing), spec(Trained::Adapter(lora(&["lm_head"]))));
    let adapted = Spec { storage: NF4, compute: DType::Bf16, ..adapted };
    let up = "model.layers.1.mlp.up_proj.weight";
    for (source, names) in [
        (case("llama3"), ["model.embed_tokens.weight".into(), up.into()]),
        (fixture("nf4/llama3-bnb-4bit"), [up.into(), format!("{up}.absmax")]),
    ] {
        let folder = copy(&source).unwrap();
        let mut before = hash(&source, &adapted);
        assert_eq!(hash(folder.path(), &frozen), before);
        for name in names {
            edit(&folder.path().join("model.safetensors"), &name);
            assert_ne!(std::mem::replace(&mut before, hash(folder.path(), &frozen)), before);
        }
    }
}

#[test]
fn a_run_does_not_resume_on_edited_weights() {
    let (scratch, model) = (Scratch::new(), copy(&case("llama3")).unwrap());
    let flags = format!("--model_name_or_path {} {TWO_STEPS}", model.path().display());
    scratch.train("out", &flags);
    edit(&model.path().join("model.safetensors"), "model.layers.1.mlp.up_proj.weight");
    let resume = format!("{flags} --resume_from_checkpoint out/checkpoint-1");
    expect_refusal(&mut scratch.command("again", &resume), "weights");
}
