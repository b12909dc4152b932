//! Stop tokens that the base model never learned, and PEFT's trainable tokens.

use std::path::Path;

use anyhow::Result;
use serde_json::{Value, json};
use trainer::backend::{DType, Device};
use trainer::model::hub::{FolderKind, HubAccess, Pretrained};
use trainer::model::{
    Architecture, BaseWeights, Lora, Part, Spec, Storage, Trained, TrainedTokens,
};
use trainer::store::adapter::SavedAdapter;
use trainer::store::merge::Merge;

use super::{CHATS, STOP, base_model, inputs};
use crate::model::support::*;
use crate::runs::{Scratch, expect_status, logged};
use crate::support::{on_gpu, trainer};

fn with_tokens(embedding: &[u32], head: &[u32]) -> Lora {
    Lora { tokens: TrainedTokens { embedding: embedding.into(), head: head.into() }, ..lora(&[]) }
}

/// The trained tokens by table, in whichever form they were saved.
fn indices(adapter: &Path) -> Value {
    let adapter = SavedAdapter::open(adapter).unwrap();
    let base = Architecture::read(adapter.origin().unwrap().name_or_path.as_ref()).unwrap();
    let TrainedTokens { embedding, head } = adapter.lora(&base).unwrap().tokens;
    let tables = [("embed_tokens", embedding), ("lm_head", head)];
    Value::from_iter(tables.into_iter().filter(|(_, ids)| !ids.is_empty()))
}

/// Full training has the same gradient in those rows, and keeps a tie as the tokens do.
fn gradients_of_rows(mut device: Device) -> Result<()> {
    for (name, compute, limit) in [
        ("llama3", DType::F32, 1e-4),
        ("qwen3", DType::F32, 1e-4),
        ("chatglm-6b", DType::F32, 1e-4),
        ("llama3", DType::Bf16, 0.1),
    ] {
        let (host, records) = (&mut cpu(), &records(name)?[..1]);
        let whole = load(host, &case(name), &spec(Trained::Everything))?;
        let expected = step(host, &whole, records)?.gradients;
        let ids = &records[0].input_ids;
        let mut lora = lora(&[]);
        for token in [ids[ids.len() - 1], 7, ids[ids.len() - 2], ids[0]] {
            lora.train_token(&whole.architecture, token);
        }
        let spec = Spec { compute, ..spec(Trained::Adapter(lora.clone())) };
        let model = load(&mut device, &case(name), &spec)?;
        let found = step(&mut device, &model, records)?.gradients;
        let tables = whole.trainable.tensors.iter().filter(|tensor| tensor.base.is_table());
        let trained = model.trainable.tensors.iter().filter(|tensor| tensor.part == Part::Tokens);
        assert_eq!(tables.clone().count(), trained.clone().count());
        for (table, trained) in tables.zip(trained) {
            let rows: Vec<_> = expected[table.range()].chunks(table.base.cols).collect();
            let tokens = lora.tokens.of(&table.base).iter();
            let expected: Vec<_> =
                tokens.flat_map(|&token| rows[token as usize].to_vec()).collect();
            let error = relative_error(&found[trained.range()], &expected);
            assert!(error < limit, "{name}: {} is off by {error}", trained.name);
        }
        device.clear()?;
    }
    Ok(())
}

#[test]
fn rows_get_the_gradients_of_full_training_on_the_cpu() -> Result<()> {
    gradients_of_rows(cpu())
}

#[test]
fn rows_get_the_gradients_of_full_training_on_the_simulator() -> Result<()> {
    on_gpu(gradients_of_rows)
}

#[test]
fn loading_merging_and_saving_more_modules_keep_the_rows() -> Result<()> {
    let (device, ids) = (&mut cpu(), [9, 2, 300, 2]);
    for (name, lora) in [
        ("llama3", Lora { dora: true, ..with_tokens(&[300, 2], &[]) }),
        ("llama3", with_tokens(&[2], &[9])),
        ("qwen3", with_tokens(&[2, 9], &[2])),
        ("qwen3", Lora { rslora: true, ..with_tokens(&[], &[300, 2]) }),
        ("qwen3", with_tokens(&[1, 2, 3, 9, 300], &[2])),
    ] {
        let (model, folder) =
            saved_adapter(device, &case(name), &spec(Trained::Adapter(lora.clone())))?;
        let expected = logits(device, &model, &ids)?;
        let adapter = SavedAdapter::open(folder.path())?;
        assert_eq!(adapter.lora(&model.architecture)?.tokens, lora.tokens);
        let mut models = Vec::new();
        for saved in [None, Some("embed_tokens"), Some("lm_head")] {
            let modules_to_save = saved.into_iter().map(Into::into).collect();
            let lora = Lora { modules_to_save, ..lora.clone() };
            let continued = load(device, &case(name), &spec(Trained::Adapter(lora)))?;
            adapter.load(device, &continued)?;
            models.push(continued);
        }
        let (merge, merged) = (Merge::prepare(adapter, &case(name), None)?, tempfile::tempdir()?);
        merge.write(&mut cpu(), merged.path(), DType::F32, |_| {})?;
        assert!(merge.verify(&mut cpu(), merged.path())?.relative < 1e-5);
        models.push(load(device, merged.path(), &spec(Trained::Nothing))?);
        for (number, model) in models.iter().enumerate() {
            let error = relative_error(&logits(device, model, &ids)?, &expected);
            assert!(error < 1e-5, "{name}, model {number}: {error}");
        }
    }
    Ok(())
}

#[test]
fn indices_that_fit_no_row_are_refused() -> Result<()> {
    let (device, base) = (&mut cpu(), case("llama3"));
    let (_, folder) =
        saved_adapter(device, &base, &spec(Trained::Adapter(with_tokens(&[2], &[]))))?;
    for (indices, words) in [
        (json!([384]), "beyond the model's 384 tokens"),
        (json!([2, 2]), "has 2 twice"),
        (json!([2, 3]), "trainable_tokens_delta"),
        (json!({"q_proj": [2]}), "no embedding or head"),
        (json!("all"), "a list of ids"),
    ] {
        let config = folder.path().join("adapter_config.json");
        patch(&config, json!({ "trainable_token_indices": indices }))?;
        assert_refused(
            load_adapted(device, &base, folder.path(), DType::F32, Storage::Dense),
            &[words],
        );
    }
    Ok(())
}

#[test]
fn an_untrained_stop_token_is_trained_so_that_the_model_stops() -> Result<()> {
    for (name, expected) in [
        ("llama3", json!({"embed_tokens": [STOP]})),
        ("qwen3", json!({"embed_tokens": [STOP], "lm_head": [STOP]})),
    ] {
        let (scratch, model) = (Scratch::new(), base_model(name)?);
        let flags = format!(
            "{} --lora_rank 8 --lora_dropout 0 --learning_rate 1e-2 --lr_scheduler_type constant",
            inputs(&scratch, model.path(), "data.jsonl", &CHATS)
        );
        let said =
            expect_status(&mut scratch.command("out", &format!("{flags} --max_steps 40")), 0);
        assert!(said.contains("not been trained on the stop token <|im_end|> (2)"), "{said}");
        assert_eq!(indices(&scratch.path("out")), expected);
        let more =
            scratch.train("more", &format!("{flags} --max_steps 1 --adapter_name_or_path out"));
        assert_eq!(indices(&more), expected);
        // Against its twin, a frozen row would cost ln 2 in each answer of a few tokens.
        assert!(logged(&more, "loss")[0] < 0.03, "{:?}", logged(&more, "loss"));
        let mut chat = trainer(&scratch.path(""));
        chat.args("chat --adapter out --prompt Hi --device cpu --temperature 0".split(' '));
        assert_eq!(String::from_utf8(chat.output()?.stdout)?.trim(), "Yes");
    }
    Ok(())
}

#[test]
fn no_row_is_trained_without_need() -> Result<()> {
    let (scratch, base, trained) = (Scratch::new(), base_model("qwen3")?, with_tokenizer("qwen3")?);
    for (output, model, flags, expected) in [
        ("known", &trained, "", json!({})),
        ("head", &base, "--modules_to_save lm_head", json!({})),
        ("embedding", &base, "--modules_to_save embed_tokens", json!({"lm_head": [STOP]})),
    ] {
        let inputs = inputs(&scratch, model.path(), "data.jsonl", &CHATS);
        let output = scratch.train(output, &format!("{inputs} --max_steps 1 {flags}"));
        assert_eq!(indices(&output), expected, "{flags}");
    }
    Ok(())
}

fn untrained(folder: &Path, tokens: &[u32]) -> Result<Vec<bool>> {
    let architecture = Architecture::read(folder)?;
    let base = BaseWeights::open(folder, &architecture)?;
    tokens.iter().map(|&token| base.is_untrained(&architecture, token)).collect()
}

#[test]
fn a_row_near_zero_is_untrained() -> Result<()> {
    let folder = copy(&case("qwen3"))?;
    edit_tensors(&folder.path().join("model.safetensors"), |tensors| {
        let (shape, values) = tensors.get_mut("model.embed_tokens.weight").unwrap();
        values[400 * shape[1]..401 * shape[1]].iter_mut().for_each(|value| *value *= 1e-3);
    })?;
    assert_eq!(untrained(folder.path(), &[399, 400, 415, 416])?, [false, true, false, false]);
    Ok(())
}

#[test]
#[ignore = "downloads a model from the Hub"]
fn smollm2_instruct_knows_its_stop_token_and_not_its_unused_ones() -> Result<()> {
    let (name, quiet) = ("HuggingFaceTB/SmolLM2-135M-Instruct", &mut |_: &str, _, _| {});
    let mut source = Pretrained::open(name, FolderKind::Model, &HubAccess::default(), quiet)?;
    source.fetch_weights(quiet)?;
    assert_eq!(untrained(source.folder(), &[0, 1, 2, 9])?, [false, false, false, true]);
    Ok(())
}
