//! DoRA against PEFT's trajectory, and against autograd over PEFT's formula.

use std::collections::HashMap;

use anyhow::{Context, Result};
use candle_core::{D, Device::Cpu, Tensor, Var};
use serde_json::json;
use trainer::args::Targets;
use trainer::backend::op::Weight;
use trainer::backend::reference::Reference;
use trainer::backend::{DType, Device, Dropout, Op, Purpose, mix};
use trainer::generation::{Generator, Limits};
use trainer::model::decoder::{
    Batch, Capacity, Decoder, LossWeights, Passes, Positions, SelfAttention, row_keys,
};
use trainer::model::{
    Architecture, BaseWeights, Lora, Model, Part, Role, Sequence, Spec, Storage, Trained,
};

use super::On;
use crate::model::generation::next_logits;
use crate::model::support::*;
use crate::runs::{Scratch, assert_trajectory, trajectory_flags};
use crate::support::on_gpu;

const IDS: [u32; 7] = [336, 5, 300, 17, 5, 99, 338];
const DROPOUT_KEY: u64 = 77;

fn dora() -> Lora {
    Lora { dora: true, ..lora(&[]) }
}

#[test]
fn twelve_steps_follow_peft_on_the_cpu() {
    let scratch = Scratch::new();
    assert_trajectory(&On::Cpu.train(&scratch, "out", &trajectory_flags("dora")), "dora");
}

#[test]
fn twelve_steps_follow_peft_on_the_simulator() {
    let scratch = Scratch::new();
    assert_trajectory(&On::Simulator.train(&scratch, "out", &trajectory_flags("dora")), "dora");
}

/// Qwen2 in tensor arithmetic. Of the decoder it shares only the dropout masks.
struct Oracle<'a> {
    model: &'a Model,
    /// By the module's name.
    tensors: HashMap<(String, Role, Part), Tensor>,
    dropout: Dropout,
}

impl Oracle<'_> {
    fn get(&self, module: &str, role: Role, part: Part) -> Option<&Tensor> {
        self.tensors.get(&(module.to_owned(), role, part))
    }

    fn base(&self, module: &str, role: Role) -> &Tensor {
        self.get(module, role, Part::Base).unwrap()
    }

    fn norm(&self, module: &str, x: &Tensor) -> Result<Tensor> {
        let epsilon = f64::from(self.model.architecture.epsilon);
        let root = (x.sqr()?.mean_keepdim(1)? + epsilon)?.sqrt()?;
        Ok(x.broadcast_div(&root)?.broadcast_mul(self.base(module, Role::NormWeight))?)
    }

    /// `place` is four times the linear's number in the layer, plus the part's.
    fn project(&self, layer: usize, (name, place): (&str, usize), x: &Tensor) -> Result<Tensor> {
        let module = self.model.architecture.in_layer(layer, name);
        let weight = self.base(&module, Role::Linear);
        let mut y = x.matmul(&weight.t()?)?;
        if let Some(bias) = self.get(&module, Role::Bias, Part::Base) {
            y = y.broadcast_add(bias)?;
        }
        let parts = [Part::LoraA, Part::LoraB, Part::Magnitude];
        let [Some(a), Some(b), Some(magnitudes)] =
            parts.map(|it| self.get(&module, Role::Linear, it))
        else {
            return Ok(y);
        };
        let dropout = Dropout { module_key: mix((16 * layer + place + 1) as u32), ..self.dropout };
        let (rows, cols) = x.dims2()?;
        let keys: Vec<u32> = row_keys(DROPOUT_KEY, &IDS).collect();
        let factor =
            |at: usize| f32::from(dropout.keeps(keys[at / cols], at % cols)) / (1.0 - dropout.rate);
        let mask = Tensor::from_iter((0..rows * cols).map(factor), &Cpu)?.reshape((rows, cols))?;
        let change = (b.matmul(a)? * f64::from(self.model.spec.lora().unwrap().scale()))?;
        let lengths = (weight + &change)?.sqr()?.sum_keepdim(1)?.sqrt()?.t()?.detach();
        let (gains, dropped) = ((magnitudes / lengths)?, (x * mask)?);
        let rescaled = dropped.matmul(&weight.t()?)?.broadcast_mul(&(&gains - 1.0)?)?;
        Ok(((y + rescaled)? + dropped.matmul(&change.t()?)?.broadcast_mul(&gains)?)?)
    }

    fn attend(&self, [q, k, v]: [Tensor; 3]) -> Result<Tensor> {
        let SelfAttention { heads, positions, .. } =
            self.model.architecture.attentions().next().unwrap();
        let Positions::Rotary { frequencies, .. } = positions else { unreachable!() };
        let (tokens, half) = (IDS.len(), heads.size / 2);
        let angles = (0..tokens).flat_map(|at| frequencies.iter().map(move |it| at as f32 * it));
        let angles = Tensor::from_iter(angles, &Cpu)?.reshape((tokens, half))?;
        let (cos, sin) = (angles.cos()?, angles.sin()?);
        let rotated = |all: &Tensor, head: usize| {
            let (a, b) = (
                all.narrow(1, 2 * head * half, half)?,
                all.narrow(1, (2 * head + 1) * half, half)?,
            );
            Tensor::cat(&[((&a * &cos)? - (&b * &sin)?)?, ((b * &cos)? + (a * &sin)?)?], 1)
        };
        let seen = Tensor::tril2(tokens, candle_core::DType::F32, &Cpu)?;
        let head = |head: usize| {
            let shared = heads.kv_head(head);
            let scores = rotated(&q, head)?.matmul(&rotated(&k, shared)?.t()?)?;
            let shares = ((scores / (heads.size as f64).sqrt())?.exp()? * &seen)?;
            let values = v.narrow(1, shared * heads.size, heads.size)?.contiguous()?;
            shares.broadcast_div(&shares.sum_keepdim(1)?)?.matmul(&values)
        };
        Ok(Tensor::cat(&(0..heads.heads).map(head).collect::<Result<Vec<_>, _>>()?, 1)?)
    }

    /// Summed over every token but the first.
    fn loss(&self) -> Result<Tensor> {
        let (architecture, ids) = (&self.model.architecture, Tensor::new(&IDS, &Cpu)?);
        let mut x = self.base("model.embed_tokens", Role::Embedding).index_select(&ids, 0)?;
        for layer in 0..architecture.layers.len() {
            let norm = |name, x: &Tensor| self.norm(&architecture.in_layer(layer, name), x);
            let project = |which, x: &Tensor| self.project(layer, which, x);
            let u = norm("input_layernorm", &x)?;
            let [q, k, v] =
                [("self_attn.q_proj", 0), ("self_attn.k_proj", 1), ("self_attn.v_proj", 2)]
                    .map(|which| project(which, &u));
            x = (x + project(("self_attn.o_proj", 4), &self.attend([q?, k?, v?])?)?)?;
            let u = norm("post_attention_layernorm", &x)?;
            let (gate, up) = (project(("mlp.gate_proj", 8), &u)?, project(("mlp.up_proj", 9), &u)?);
            x = (x + project(("mlp.down_proj", 12), &(gate.silu()? * up)?)?)?;
        }
        let x = self.norm("model.norm", &x.narrow(0, 0, IDS.len() - 1)?)?;
        let logits = x.matmul(&self.base("lm_head", Role::Head).t()?)?;
        let picked = logits.gather(&Tensor::new(&IDS[1..], &Cpu)?.unsqueeze(1)?, 1)?;
        Ok((logits.exp()?.sum(D::Minus1)?.log()?.sum_all()? - picked.sum_all()?)?)
    }
}

/// Returns the relative errors of the loss, and of the worst gradient.
fn errors(device: &mut Device, spec: &Spec, recomputed: usize) -> Result<(f32, f64)> {
    let model = load(device, &case("qwen2"), spec)?;
    let (values, rate) = (disturb(device, &model)?, spec.lora().unwrap().dropout as f32);
    let (mut batch, tokens) = (Batch::default(), IDS.len());
    let sequence = Sequence { ids: &IDS, labels: &IDS.map(|id| id as i32) };
    batch.push(&model.architecture, sequence, Some(DROPOUT_KEY));
    let capacity = Capacity {
        tile_tokens: None,
        tokens,
        longest_sequence: tokens,
        passes: Passes::Training { recomputed, keeps_outputs: false },
    };
    let mut decoder = Decoder::allocate(device, &model, capacity)?;
    let losses = device.allocate(Purpose::Activations, tokens - 1, 2, DType::F32)?;
    let flat = model.trainable.gradients.context("no gradients")?;
    device.run(Op::Zero(flat))?;
    decoder.forward(device, &model, &batch, rate)?;
    decoder.backward(device, &model, LossWeights { rows: &[1.0; 6], z: 0.0 }, losses)?;
    let loss: f32 = device.download::<f32>(losses)?.into_iter().step_by(2).sum();
    let found: Vec<f32> = device.download(flat)?;

    let (base, mut tensors) =
        (BaseWeights::open(&case("qwen2"), &model.architecture)?, HashMap::new());
    for tensor in model.architecture.tensors() {
        let held = match spec.storage.of(&tensor, &model.architecture) {
            Storage::Nf4 { double } => dequantized(&base, &tensor, double)?,
            Storage::Dense => base.stored(&tensor)?.all_floats()?,
        };
        let held = Tensor::from_vec(held, (tensor.rows, tensor.cols), &Cpu)?;
        tensors.insert((tensor.module, tensor.role, Part::Base), held);
    }
    let mut variables = Vec::new();
    for tensor in &model.trainable.tensors {
        let variable = Var::from_slice(&values[tensor.range()], tensor.view(flat).shape(), &Cpu)?;
        let key = (tensor.base.module.clone(), Role::Linear, tensor.part);
        tensors.insert(key, variable.as_tensor().clone());
        variables.push((tensor, variable));
    }
    let dropout = Dropout { rate, row_keys: losses, module_key: 0 };
    let expected = Oracle { model: &model, tensors, dropout }.loss()?;
    let (gradients, mut errors) = (expected.backward()?, Vec::new());
    for (tensor, variable) in variables {
        let gradient = gradients.get(&variable).context("autograd dropped a gradient")?;
        errors.push(relative_error(&found[tensor.range()], &gradient.flatten_all()?.to_vec1()?));
    }
    let worst = errors.into_iter().map(f64::abs).max_by(f64::total_cmp).context("no tensors")?;
    Ok(((loss / expected.to_scalar::<f32>()? - 1.0).abs(), worst))
}

/// The tolerances are those of the golden models, with the loss's taken relative to its size of 8.
fn gradients_with_a_fixed_mask(mut device: Device) -> Result<()> {
    let some = || Targets::Named(["q_proj", "v_proj", "1.mlp.up_proj"].map(Into::into).into());
    for (compute, storage, dropout, targets, recomputed) in [
        (DType::F32, Storage::Dense, 0.25, Targets::AllLinear, 0),
        (DType::F32, NF4, 0.25, Targets::AllLinear, 2),
        (DType::F32, Storage::Dense, 0.25, some(), 1),
        (DType::F32, NF4, 0.0, some(), 0),
        (DType::Bf16, NF4, 0.25, Targets::AllLinear, 2),
        (DType::F16, Storage::Dense, 0.0, Targets::AllLinear, 0),
    ] {
        let trained = Trained::Adapter(Lora { dropout, targets, ..dora() });
        let spec = Spec { compute, storage, ..spec(trained) };
        let (loss, gradient) = errors(&mut device, &spec, recomputed)?;
        let limits = if compute == DType::F32 { (2.5e-6, 1e-4) } else { (4e-3, 0.1) };
        assert!(loss <= limits.0 && gradient <= limits.1, "{loss}, {gradient} with {spec:?}");
        device.clear()?;
    }
    Ok(())
}

#[test]
fn dropout_follows_autograd_on_the_reference() -> Result<()> {
    gradients_with_a_fixed_mask(Device::new(Box::new(Reference::new())))
}

#[test]
fn dropout_follows_autograd_on_the_cpu() -> Result<()> {
    gradients_with_a_fixed_mask(cpu())
}

#[test]
fn dropout_follows_autograd_on_the_simulator() -> Result<()> {
    on_gpu(gradients_with_a_fixed_mask)
}

#[test]
fn a_fresh_adapter_changes_nothing_in_any_family() -> Result<()> {
    for (name, storage) in cases().zip([Storage::Dense, NF4].into_iter().cycle()) {
        let (device, ids) = (&mut cpu(), &records(name)?[0].input_ids);
        let mut logits_with = |trained| {
            let model = load(device, &case(name), &Spec { storage, ..spec(trained) })?;
            model.trainable.initialize(device, 1)?;
            logits(device, &model, ids)
        };
        let (found, base) =
            (logits_with(Trained::Adapter(dora()))?, logits_with(Trained::Nothing)?);
        assert!(relative_error(&found, &base) < 1e-5, "{name}");
    }
    Ok(())
}

#[test]
fn magnitudes_start_at_the_lengths_of_a_large_quantised_matrix() -> Result<()> {
    let (device, folder) = (&mut cpu(), copy(&case("llama3"))?);
    let sizes = json!({"intermediate_size": 4200, "num_hidden_layers": 1});
    patch(&folder.path().join("config.json"), sizes)?;
    let spec = Spec { storage: NF4, ..spec(Trained::Adapter(dora())) };
    let mut model = Model::allocate(device, Architecture::read(folder.path())?, &spec)?;
    model.randomize(device, 1)?;
    let linears = model.weights.layers[0].iter().flat_map(|block| &block.linears);
    for (projection, dora) in linears.flat_map(|linear| linear.parts.iter().zip(&linear.dora)) {
        let Weight::Nf4(weight) = projection.weight else { unreachable!() };
        let y = device.allocate(Purpose::Staging, weight.rows, weight.cols, DType::F32)?;
        device.run(Op::Dequantize { weight, y })?;
        let rows = device.download::<f32>(y)?;
        let lengths: Vec<_> = rows.chunks(weight.cols).map(|row| length(row) as f32).collect();
        let magnitudes = device.download(dora.unwrap().gains.magnitudes.value)?;
        assert!(relative_error(&magnitudes, &lengths) < 1e-6);
    }
    Ok(())
}

#[test]
fn decoding_from_the_cache_gives_the_logits_of_a_whole_pass() -> Result<()> {
    let device = &mut cpu();
    let model = load(device, &case("qwen2"), &spec(Trained::Adapter(dora())))?;
    disturb(device, &model)?;
    let mut generator = Generator::allocate(device, &model, Limits::new(1, 8))?;
    let mut found = Vec::new();
    for len in 1..=IDS.len() {
        found.extend(next_logits(&mut generator, device, &model, &IDS[..len])?.0);
    }
    assert!(relative_error(&found, &logits(device, &model, &IDS)?) < 1e-5);
    Ok(())
}
