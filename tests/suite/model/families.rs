//! What `config.json` may say.

use anyhow::Result;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use serde_json::{Value, json};
use trainer::backend::{Device, Purpose};
use trainer::model::decoder::Positions;
use trainer::model::{Architecture, Lora, Model, Spec, Trained, read_json};

use super::support::*;
use crate::support::{fixture, shared};

fn altered(name: &str, changes: Value) -> Result<Architecture> {
    let file = tempfile::NamedTempFile::new()?;
    std::fs::copy(case(name).join("config.json"), file.path())?;
    patch(file.path(), changes)?;
    Architecture::read(file.path())
}

#[test]
fn what_is_not_implemented_is_refused_by_name() {
    let quantized = |section: Value| json!({ "quantization_config": section });
    let cases = [
        ("llama3", json!({"model_type": "llama4"}), &["llama4", "baichuan, chatglm, ", "phi3"][..]),
        ("llama3", json!({"architectures": ["LlamaForTokenClassification"]}), &["TokenClass"]),
        ("llama3", json!({"rope_scaling": {"type": "axial"}}), &["rope_scaling", "axial", "yarn"]),
        (
            "llama2",
            json!({"rope_scaling": null, "rope_parameters": {"rope_type": "dynamic"}}),
            &["factor"],
        ),
        ("phi3", json!({"partial_rotary_factor": 0.5}), &["long_factor", "4 numbers"]),
        ("phi3", json!({"partial_rotary_factor": 0.2}), &["partial_rotary_factor", "pairs"]),
        ("smollm3", json!({"no_rope_layers": [1]}), &["no_rope_layers", "1 of 2"]),
        (
            "ministral",
            json!({"layer_types": ["chunked_attention", "full_attention"]}),
            &["chunked"],
        ),
        ("llama3", json!({"rope_scaling": {"factor": 2}}), &["factor"]),
        ("llama3", json!({"hidden_act": "gelu"}), &["hidden_act", "gelu"]),
        ("llama3", json!({"partial_rotary_factor": 0.5}), &["partial_rotary_factor"]),
        ("llama3", json!({"attention_dropout": 0.1}), &["attention_dropout"]),
        ("llama3", json!({"rope_interleaved": true}), &["rope_interleaved"]),
        ("llama3", json!({"final_logit_softcapping": 30}), &["final_logit_softcapping"]),
        ("llama3", json!({"num_key_value_heads": 3}), &["4 attention heads", "3 key"]),
        ("llama3", json!({"num_hidden_layers": 1_000_000_000}), &["num_hidden_layers", "1024"]),
        ("llama3", json!({"hidden_size": "128"}), &["hidden_size"]),
        ("llama3", json!({"head_dim": 514}), &["514"]),
        ("llama3", quantized(json!({"quant_method": "gptq"})), &["gptq", "16-bit"]),
        ("llama3", quantized(json!({"quant_method": "awq"})), &["awq"]),
        ("llama3", quantized(json!({"load_in_8bit": true})), &["load_in_8bit"]),
        ("llama3", quantized(json!({"load_in_4bit": true})), &["fp4"]),
        ("mistral", json!({"num_local_experts": 8}), &["num_local_experts"]),
        ("gemma2", json!({"use_bidirectional_attention": true}), &["use_bidirectional_attention"]),
        ("gemma2", json!({"hidden_activation": "gelu"}), &["hidden_activation"]),
        ("gemma3", json!({"text_config": null}), &["text_config", "missing"]),
        (
            "gemma3",
            json!({"text_config": {"model_type": "llama"}}),
            &["text_config", "gemma3_text"],
        ),
        ("gemma3", json!({"text_config": {"attention_dropout": 0.1}}), &["text_config", "dropout"]),
        (
            "gemma4-e",
            json!({"text_config": {"num_kv_shared_layers": 28}}),
            &["full_attention", "reuse"],
        ),
        ("gemma4-e", json!({"text_config": {"use_bidirectional_attention": "all"}}), &["all"]),
        (
            "gemma4-e",
            json!({"text_config": {"per_layer_config": {"1": {"skip": true}}}}),
            &["skip"],
        ),
        ("qwen3-next", json!({"linear_num_value_heads": 3}), &["3"]),
        ("qwen1", json!({"rotary_pct": 0.25}), &["rotary_pct"]),
        ("chatglm2-6b", json!({"quantization_bit": 4}), &["quantization_bit"]),
        ("chatglm2-6b", json!({"pre_seq_len": 128}), &["pre_seq_len"]),
        ("chatglm2-6b", json!({"apply_residual_connection_post_layernorm": true}), &["apply_res"]),
        ("chatglm2-6b", json!({"rope_ratio": 4, "_name_or_path": "mine"}), &["rope_ratio"]),
        ("chatglm-6b", json!({"position_encoding_2d": false}), &["position_encoding_2d"]),
    ];
    for (name, changes, words) in cases {
        assert_refused(altered(name, changes), words);
    }
}

#[test]
fn other_spellings_describe_the_same_model() -> Result<()> {
    let labels = json!({
        "_pre_quantization_dtype": "float16", "is_llama_config": true, "rope_interleaved": false, "unsloth_version": "2025.1",
        "transformers.js_config": {"kv_cache_dtype": {"q4f16": "float16"}},
    });
    let llama3 = Architecture::read(&case("llama3"))?;
    assert_eq!(altered("llama3", labels)?, llama3);
    let resaved = Architecture::read(&fixture("nf4/llama3-bnb-4bit"))?;
    assert_eq!(Architecture { prequantized: None, ..resaved }, llama3);
    for name in ["chatglm2-6b-32k", "chatglm3-6b-32k"] {
        let moved = altered(name, json!({"_name_or_path": "/data/model"}))?;
        assert_eq!(moved, Architecture::read(&case(name))?);
    }

    let folder = copy(&case("qwen1"))?;
    let file = folder.path().join("config.json");
    let mut text = format!("\u{feff}{}", std::fs::read_to_string(&file)?);
    for (new, first_release) in [
        ("hidden_size", "n_embd"),
        ("intermediate_size", "ffn_hidden_size"),
        ("num_attention_heads", "n_head"),
        ("num_hidden_layers", "n_layer"),
    ] {
        text = text.replace(new, first_release);
    }
    std::fs::write(&file, text)?;
    assert_eq!(Architecture::read(&file)?, Architecture::read(&case("qwen1"))?);
    Ok(())
}

#[test]
fn qwen2_has_a_window_only_in_the_layers_that_ask_for_one() -> Result<()> {
    let windows = |found: Architecture| Vec::from_iter(found.attentions().map(|it| it.window));
    let upper = json!({"use_sliding_window": true, "max_window_layers": 1});
    assert_eq!(windows(altered("qwen2", upper)?), [None, Some(12)]);
    let listed =
        json!({"use_sliding_window": true, "layer_types": ["sliding_attention", "full_attention"]});
    assert_eq!(windows(altered("qwen2", listed)?), [Some(12), None]);
    Ok(())
}

#[test]
fn a_7b_model_is_forecast_without_its_weights() -> Result<()> {
    let sizes = json!({
        "hidden_size": 4096, "intermediate_size": 11008, "num_attention_heads": 32,
        "num_hidden_layers": 32, "vocab_size": 64000,
    });
    let trained = Trained::Adapter(Lora { rank: 64, ..lora(&[]) });
    let spec = Spec { compute: trainer::backend::DType::Bf16, storage: NF4, ..spec(trained) };
    let mut device = Device::dry();
    let model = Model::allocate(&mut device, altered("baichuan-7b", sizes)?, &spec)?;
    assert_eq!(model.architecture.parameters(), 7_000_559_616);
    assert_eq!(model.trainable.count(), 143_130_624);
    // 4.127 bits for each of 6.476e9 quantised weights, and two tables in bf16.
    assert_eq!(device.memory()[&Purpose::Weights] / 10_000_000, 439);
    assert_eq!(device.buffers(Purpose::Weights).len(), 34);
    Ok(())
}

#[test]
#[ignore = "reads the real models' configs from TRAINER_SHARED"]
fn real_configs_are_recognised() -> Result<()> {
    // The family, whether it has ALiBi, and its published size in tens of millions of weights.
    let expected = [
        ("Baichuan-13B", "Baichuan", true, 1326),
        ("Baichuan-7B.reconstructed", "Baichuan", false, 700),
        ("Baichuan2-13B", "Baichuan2", true, 1389),
        ("Baichuan2-7B", "Baichuan2", false, 750),
        ("ChatGLM-6B", "ChatGLM-6B", false, 617),
        ("ChatGLM2-6B", "ChatGLM", false, 624),
        ("ChatGLM3-6B", "ChatGLM", false, 624),
        ("GLM-4-9B-Chat.reconstructed", "ChatGLM", false, 939),
        ("Llama-2-7B", "LLaMA", false, 673),
        ("Llama-3-8B", "LLaMA", false, 803),
        ("Qwen-7B", "Qwen", false, 772),
        ("Qwen2.5-7B-Instruct", "Qwen2", false, 761),
        ("Qwen3-8B", "Qwen3", false, 819),
    ];
    let folder = shared("golden/real-configs");
    assert_eq!(folder.read_dir()?.count(), expected.len());
    for row in expected {
        let found = Architecture::read(&folder.join(format!("{}.json", row.0)))?;
        let alibi = found.attentions().all(|it| matches!(it.positions, Positions::Alibi { .. }));
        assert_eq!((row.0, found.family, alibi, found.parameters() / 10_000_000), row);
    }
    Ok(())
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(4), cases: 1024, ..Default::default() })]

    #[test]
    fn an_odd_value_is_refused_or_gives_a_model_that_can_be_planned(
        name in prop::sample::select(CASES),
        key in any::<prop::sample::Index>(),
        value in prop::sample::select(vec![
            json!(null), json!(0), json!(1), json!(-1), json!(3), json!(0.5), json!(1 << 22),
            json!(u64::MAX), json!(1e300), json!("x"), json!([]), json!({}), json!(true),
        ]),
    ) {
        let config: serde_json::Map<String, Value> = read_json(&case(name).join("config.json")).unwrap();
        let text = config.get("text_config").and_then(Value::as_object);
        let key = *key.get(&text.unwrap_or(&config).keys().collect::<Vec<_>>());
        let changes = match text.cloned() {
            Some(mut text) => {
                text.insert(key.clone(), value);
                json!({ "text_config": text })
            }
            None => json!({ key: value }),
        };
        if let Ok(architecture) = altered(name, changes) {
            let spec = Spec { storage: NF4, ..spec(Trained::Adapter(lora(&[]))) };
            prop_assert!(Model::allocate(&mut Device::dry(), architecture, &spec).is_ok());
        }
    }
}

#[test]
fn per_layer_inputs_may_be_wider_than_the_stream() -> Result<()> {
    let config = read_json::<Value>(&case("gemma4-e").join("config.json"))?;
    let mut text = config["text_config"].clone();
    text["hidden_size_per_layer_input"] = 72.into();
    let architecture = altered("gemma4-e", json!({ "text_config": text }))?;
    let device = &mut cpu();
    let mut model = Model::allocate(device, architecture, &spec(Trained::Everything))?;
    model.randomize(device, 0)?;
    let loss = step(device, &model, &records("gemma4-e")?[..1])?.loss;
    assert!(loss.is_finite() && loss > 0.0);
    Ok(())
}
