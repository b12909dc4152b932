"""Writes tiny random models in their shipped layouts, with transformers' and PEFT's results.

Without options this writes the cases in tests/fixtures/models again. With --vary the sizes are
drawn from the seed too, and the gradient of every base weight is stored, not only its norm.
"""

import argparse
import json
import math
import random
import shutil
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
import transformers
from bitsandbytes import functional as bnb
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import load_file, save_file

Json = dict[str, Any]

# Holds the ids of tests/fixtures/tokenizer. The first three are special, and never drawn.
VOCABULARY, SPECIAL = 320, 3
# The original context of the rotary scalings. A batch has sequences on both sides of it.
CONTEXT = 24


@dataclass(frozen=True)
class Sizes:
    hidden: int = 32
    mlp: int = 40
    heads: int = 4
    kv_heads: int = 2
    head: int = 16
    window: int = 11
    experts: int = 4
    chosen: int = 2
    expert: int = 24
    key_heads: int = 2
    key_head: int = 16
    value_head: int = 8
    rank: int = 2
    # The third crosses a chunk of the delta rule.
    lengths: tuple[int, ...] = (6, 37, 71, CONTEXT)

    @staticmethod
    def draw(rng: random.Random) -> "Sizes":
        kv_heads = rng.choice([1, 2, 3])
        heads = kv_heads * rng.choice([1, 2, 4])
        return Sizes(
            hidden=heads * 2 * rng.randint(math.ceil(12 / heads), 96 // heads),
            mlp=rng.randint(17, 150),
            heads=heads,
            kv_heads=kv_heads,
            head=rng.choice([8, 24, 40, 64, 128, 256]),
            window=rng.randint(2, 80),
            experts=rng.choice([4, 6, 10, 16]),
            chosen=rng.randint(2, 4),
            expert=rng.randint(9, 80),
            key_heads=rng.randint(1, 3),
            key_head=rng.choice([8, 20, 32, 64, 128]),
            value_head=rng.choice([8, 20, 32, 64, 128]),
            rank=rng.choice([1, 3, 8]),
            lengths=(rng.randint(3, 20), rng.randint(129, 200), rng.randint(30, 128), 2),
        )


@dataclass(frozen=True)
class Case:
    config: Json
    # Whether the files hold all experts of a layer in two tensors.
    stacked: bool = False
    adapts_experts: bool = True
    # The shapes of tensors that the authors ship and transformers does not load.
    unused: dict[str, tuple[int, ...]] = field(default_factory=dict)


CASES: dict[str, Callable[[Sizes], Case]] = {}


def case(name: str) -> Callable[[Callable[[Sizes], Case]], Callable[[Sizes], Case]]:
    return lambda describe: CASES.setdefault(name, describe)


def decoder(s: Sizes, model_type: str, class_name: str, **changes: Any) -> Json:
    return {
        "architectures": [class_name],
        "model_type": model_type,
        "vocab_size": VOCABULARY,
        "hidden_size": s.hidden,
        "intermediate_size": s.mlp,
        "num_hidden_layers": 2,
        "num_attention_heads": s.heads,
        "num_key_value_heads": s.kv_heads,
        "head_dim": s.head,
        "max_position_embeddings": 16 * CONTEXT,
        "pad_token_id": 0,
        "bos_token_id": 1,
        "eos_token_id": 2,
        "dtype": "bfloat16",
    } | changes


def wrapped(model_type: str, class_name: str, text: Json, vision: Json, **more: Any) -> Json:
    text = {key: value for key, value in text.items() if key != "architectures"}
    outer = {"architectures": [class_name], "model_type": model_type, "dtype": "bfloat16"}
    return outer | {"text_config": text, "vision_config": vision} | more


TOWER = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "patch_size": 2}
SLIDING, FULL, LINEAR = "sliding_attention", "full_attention", "linear_attention"


@case("glm-edge")
def glm(s: Sizes) -> Case:
    return Case(decoder(s, "glm", "GlmForCausalLM", tie_word_embeddings=True))


@case("glm4-0414")
def glm4(s: Sizes) -> Case:
    return Case(decoder(s, "glm4", "Glm4ForCausalLM", partial_rotary_factor=0.5, rope_theta=500))


@case("glm4-moe")
def glm4_moe(s: Sizes) -> Case:
    config = decoder(s, "glm4_moe", "Glm4MoeForCausalLM", attention_bias=True, use_qk_norm=True)
    config |= {"n_routed_experts": 3 * s.experts // 2, "num_experts_per_tok": s.chosen}
    config |= {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 2.5}
    config |= {"moe_intermediate_size": s.expert, "n_shared_experts": 2}
    config |= {"first_k_dense_replace": 1, "num_nextn_predict_layers": 1}
    return Case(config, unused={"model.layers.2.eh_proj.weight": (s.hidden, 2 * s.hidden)})


def qwen_experts(s: Sizes) -> Json:
    sizes = {"num_experts": s.experts, "moe_intermediate_size": s.expert}
    return sizes | {"num_experts_per_tok": s.chosen, "router_aux_loss_coef": 0.001}


@case("qwen2-moe")
def qwen2_moe(s: Sizes) -> Case:
    config = decoder(s, "qwen2_moe", "Qwen2MoeForCausalLM", **qwen_experts(s))
    config |= {"shared_expert_intermediate_size": s.mlp, "decoder_sparse_step": 2}
    config |= {"use_sliding_window": True, "sliding_window": s.window}
    return Case(config, adapts_experts=False)


@case("qwen3-moe")
def qwen3_moe(s: Sizes) -> Case:
    config = decoder(s, "qwen3_moe", "Qwen3MoeForCausalLM", **qwen_experts(s))
    return Case(config | {"norm_topk_prob": True, "mlp_only_layers": []})


def delta_rule(s: Sizes) -> Json:
    heads = {"linear_num_key_heads": s.key_heads, "linear_num_value_heads": 2 * s.key_heads}
    sizes = {"linear_key_head_dim": s.key_head, "linear_value_head_dim": s.value_head}
    return heads | sizes | {"linear_conv_kernel_dim": 4, "full_attention_interval": 2}


@case("qwen3-next")
def qwen3_next(s: Sizes) -> Case:
    config = decoder(s, "qwen3_next", "Qwen3NextForCausalLM", **qwen_experts(s), **delta_rule(s))
    config |= {"shared_expert_intermediate_size": s.expert, "mlp_only_layers": [1]}
    unused: dict[str, tuple[int, ...]] = {"mtp.fc.weight": (s.hidden, 2 * s.hidden)}
    return Case(config, adapts_experts=False, unused=unused)


def qwen3_5_wrapper(s: Sizes, model_type: str, class_name: str, tied: bool, **more: Any) -> Json:
    rotary = {"rope_type": "default", "rope_theta": 1000, "partial_rotary_factor": 0.25}
    rotary |= {"mrope_interleaved": True, "mrope_section": [1, 1, 0]}
    text = decoder(s, f"{model_type}_text", "", rope_parameters=rotary, **delta_rule(s), **more)
    text |= {"layer_types": [LINEAR, FULL], "attn_output_gate": True, "mtp_num_hidden_layers": 1}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2}
    vision |= {"patch_size": 2, "out_hidden_size": s.hidden, "num_position_embeddings": 4}
    text["tie_word_embeddings"] = tied
    return wrapped(model_type, class_name, text, vision, tie_word_embeddings=tied)


@case("qwen3.5")
def qwen3_5(s: Sizes) -> Case:
    config = qwen3_5_wrapper(s, "qwen3_5", "Qwen3_5ForConditionalGeneration", tied=True)
    return Case(config, unused={"mtp.fc.weight": (s.hidden, 2 * s.hidden)})


@case("qwen3.5-moe")
def qwen3_5_moe(s: Sizes) -> Case:
    experts = qwen_experts(s) | {"shared_expert_intermediate_size": s.expert}
    class_name = "Qwen3_5MoeForConditionalGeneration"
    config = qwen3_5_wrapper(s, "qwen3_5_moe", class_name, tied=False, **experts)
    del config["text_config"]["intermediate_size"]
    return Case(config, stacked=True)


@case("gemma2")
def gemma2(s: Sizes) -> Case:
    config = decoder(s, "gemma2", "Gemma2ForCausalLM", sliding_window=s.window)
    caps = {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
    return Case(config | caps | {"query_pre_attn_scalar": s.head + 5})


def gemma3_text(s: Sizes) -> Json:
    config = decoder(s, "gemma3_text", "Gemma3ForCausalLM", sliding_window=s.window)
    return config | {"query_pre_attn_scalar": s.head + 5, "sliding_window_pattern": 2}


@case("gemma3-text")
def gemma3_alone(s: Sizes) -> Case:
    return Case(gemma3_text(s) | {"rope_theta": 5000, "rope_local_base_freq": 100})


@case("gemma3")
def gemma3(s: Sizes) -> Case:
    text = gemma3_text(s) | {"rope_scaling": {"rope_type": "linear", "factor": 8.0}}
    vision = TOWER | {"model_type": "siglip_vision_model", "num_attention_heads": 2}
    vision |= {"image_size": 4, "vision_use_head": False}
    class_name = "Gemma3ForConditionalGeneration"
    return Case(wrapped("gemma3", class_name, text, vision, mm_tokens_per_image=4))


def gemma4_text(s: Sizes, model_type: str, **changes: Any) -> Json:
    config = decoder(s, model_type, "", sliding_window=s.window, layer_types=[SLIDING, FULL])
    full = {"rope_type": "proportional", "partial_rotary_factor": 0.25, "rope_theta": 5000.0}
    rotary = {SLIDING: {"rope_type": "default", "rope_theta": 100.0}, FULL: full}
    config |= {"rope_parameters": rotary, "global_head_dim": 2 * s.head}
    return config | {"final_logit_softcapping": 3.0} | changes


def gemma4_wrapper(text: Json) -> Json:
    vision = TOWER | {"num_attention_heads": 1, "num_key_value_heads": 1, "head_dim": 8}
    vision["position_embedding_size"] = 4
    return wrapped("gemma4", "Gemma4ForConditionalGeneration", text, vision)


@case("gemma4-e")
def gemma4_small(s: Sizes) -> Case:
    """As E2B: per-layer inputs, and upper layers on the keys and values of lower ones."""
    layers = [SLIDING, FULL, SLIDING, SLIDING, FULL]
    text = gemma4_text(s, "gemma4_text", layer_types=layers, num_hidden_layers=len(layers))
    text |= {"num_kv_shared_layers": 3, "use_double_wide_mlp": True}
    text |= {
        "hidden_size_per_layer_input": s.expert,
        "vocab_size_per_layer_input": VOCABULARY,
    }
    name = "model.language_model.layers.2.self_attn.k_proj.weight"
    return Case(gemma4_wrapper(text), unused={name: (s.kv_heads * s.head, s.hidden)})


@case("gemma4-moe")
def gemma4_moe(s: Sizes) -> Case:
    text = gemma4_text(s, "gemma4_text", attention_k_eq_v=True, num_global_key_value_heads=1)
    text |= {"enable_moe_block": True, "num_experts": s.experts, "top_k_experts": s.chosen}
    text |= {"moe_intermediate_size": s.expert, "hidden_size_per_layer_input": 0}
    return Case(gemma4_wrapper(text | {"use_bidirectional_attention": "vision"}), stacked=True)


@case("gemma4-unified")
def gemma4_unified(s: Sizes) -> Case:
    text = gemma4_text(s, "gemma4_unified_text", attention_k_eq_v=True)
    text["num_global_key_value_heads"] = 1
    vision = {"patch_size": 2, "pooling_kernel_size": 1, "mm_posemb_size": 4}
    vision |= {"mm_embed_dim": 8, "output_proj_dims": 8}
    return Case(wrapped("gemma4_unified", "Gemma4UnifiedForConditionalGeneration", text, vision))


@case("phi3")
def phi3(s: Sizes) -> Case:
    """As Phi-4-mini: longrope on three quarters of a head."""
    hidden = s.heads * min(s.head, 40)
    config = decoder(s, "phi3", "Phi3ForCausalLM", hidden_size=hidden, sliding_window=s.window)
    del config["head_dim"]
    pairs = range(3 * hidden // s.heads // 8)
    factors = {"short_factor": [1 + pair / 8 for pair in pairs]}
    factors["long_factor"] = [1.5 + pair for pair in pairs]
    config |= {"rope_scaling": {"type": "longrope"} | factors, "partial_rotary_factor": 0.75}
    return Case(config | {"original_max_position_embeddings": CONTEXT, "tie_word_embeddings": True})


@case("smollm3")
def smollm3(s: Sizes) -> Case:
    return Case(decoder(s, "smollm3", "SmolLM3ForCausalLM", no_rope_layers=[1, 0]))


@case("ministral")
def ministral(s: Sizes) -> Case:
    config = decoder(s, "ministral", "MinistralForCausalLM", sliding_window=s.window)
    return Case(config | {"layer_types": [FULL, SLIDING], "tie_word_embeddings": True})


@case("ministral3")
def ministral3(s: Sizes) -> Case:
    rotary: Json = {"rope_type": "yarn", "type": "yarn", "rope_theta": 100.0, "factor": 16.0}
    rotary |= {"original_max_position_embeddings": CONTEXT, "beta_fast": 2.0, "beta_slow": 0.25}
    rotary |= {"mscale": 1.0, "mscale_all_dim": 1.0, "llama_4_scaling_beta": 0.3}
    text = decoder(s, "ministral3", "", rope_parameters=rotary)
    vision = TOWER | {"model_type": "pixtral", "num_attention_heads": 2, "image_size": 4}
    class_name = "Mistral3ForConditionalGeneration"
    return Case(wrapped("mistral3", class_name, text, vision, tie_word_embeddings=False))


@case("mixtral")
def mixtral(s: Sizes) -> Case:
    config = decoder(s, "mixtral", "MixtralForCausalLM", intermediate_size=s.expert)
    return Case(config | {"num_local_experts": s.experts, "num_experts_per_tok": s.chosen})


@case("internlm3")
def internlm3(s: Sizes) -> Case:
    config = decoder(s, "internlm3", "InternLM3ForCausalLM", qkv_bias=True, bias=True)
    config["max_position_embeddings"] = CONTEXT
    return Case(config | {"rope_scaling": {"rope_type": "dynamic", "factor": 6.0}})


@case("qwen3-yarn")
def qwen3_yarn(s: Sizes) -> Case:
    rotary = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4 * CONTEXT}
    config = decoder(s, "qwen3", "Qwen3ForCausalLM", rope_scaling=rotary, rope_theta=100)
    return Case(config | {"tie_word_embeddings": True})


def model_class(config: Json) -> Any:
    """The class that the folder names. transformers runs InternLM3 on LLaMA's."""
    name = config["architectures"][0].replace("InternLM3", "Llama")
    return getattr(transformers, name)


@torch.no_grad()
def randomize(model: Any) -> None:
    """No weight keeps a neutral value, so that leaving one out changes the result."""
    for name, tensor in sorted(model.state_dict().items()):
        if name.endswith("A_log"):
            # Slow decay, so that the state which crosses a chunk matters.
            tensor.uniform_(-4, -1)
        elif "embed_tokens" in name or "lm_head" in name:
            tensor.normal_(0, 1.5 / math.sqrt(model.config.get_text_config().hidden_size))
        elif tensor.ndim > 1:
            tensor.normal_(0, 1 / math.sqrt(tensor.shape[-1]))
        else:
            tensor.add_(0.2 * torch.randn(tensor.shape))
    # Gemma 4 leaves the scale of the scores to this weight. At 1, they would magnify all rounding.
    for module in model.get_decoder().modules():
        if getattr(module, "scaling", None) == 1.0:
            module.q_norm.weight.div_(math.sqrt(module.head_dim))


def write_base(folder: Path, described: Case, resaved: bool) -> None:
    """The config is spelled as its authors do, or if `resaved` as transformers does today."""
    text = json.dumps(described.config, indent=1) + "\n"
    (folder / "config.json").write_text(text)
    model = model_class(described.config)(transformers.AutoConfig.from_pretrained(folder))
    randomize(model)
    model.to(torch.bfloat16).save_pretrained(folder, save_original_format=not described.stacked)
    if not resaved:
        (folder / "config.json").write_text(text)
    (folder / "generation_config.json").unlink()
    tensors = load_file(folder / "model.safetensors")
    tensors |= {name: torch.randn(shape).bfloat16() for name, shape in described.unused.items()}
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


def load(folder: Path, config: Json) -> Any:
    # Only eager attention has soft caps.
    model, report = model_class(config).from_pretrained(
        folder,
        config=transformers.AutoConfig.from_pretrained(folder),
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    # transformers passes over GLM's extra layer only at the depths of the published models.
    unexpected = [name for name in report["unexpected_keys"] if "eh_proj" not in name]
    assert not report["missing_keys"] and not unexpected, report
    return model


def projections(model: Any) -> dict[str, Any]:
    """The text model's linear layers, but for its head and routers."""
    inside = set(model.get_decoder().modules())
    return {
        name: module
        for name, module in model.named_modules()
        if module in inside and isinstance(module, torch.nn.Linear) and ".router." not in name
    }


def stacked_experts(model: Any) -> dict[str, Any]:
    return {name: tensor for name, tensor in model.named_parameters() if ".experts." in name}


def through_nf4(matrix: Any) -> Any:
    """bitsandbytes' codes, with the nearest code for each scale, which its CPU kernel can miss."""
    codes, state = bnb.quantize_4bit(matrix.contiguous(), blocksize=64, quant_type="nf4")
    table, offset = bnb.create_dynamic_map(), state.absmax.double().mean().float()
    scales = []
    for group in (state.absmax - offset).split(256):
        largest = group.abs().max().clamp(min=1e-38)
        nearest = torch.bucketize(group / largest, (table[:-1] + table[1:]) / 2)
        scales.append(table[nearest] * largest + offset)
    nibbles = torch.stack([codes >> 4, codes & 15], dim=-1).flatten().long()
    values = state.code[nibbles[: matrix.numel()]]
    return (values * torch.cat(scales).repeat_interleave(64)[: matrix.numel()]).view(matrix.shape)


@torch.no_grad()
def quantize(model: Any) -> None:
    """Each expert's gate, up and down matrices are quantised apart, whatever the files' layout."""
    matrices = [module.weight for module in projections(model).values()]
    for name, stack in stacked_experts(model).items():
        for expert in stack:
            matrices.extend(expert.chunk(2 if name.endswith("gate_up_proj") else 1))
    for matrix in matrices:
        matrix.copy_(through_nf4(matrix))


def adapted(model: Any, described: Case, sizes: Sizes, seed: int) -> Any:
    experts = {".".join(name.split(".")[-2:]) for name in stacked_experts(model)}
    config = LoraConfig(
        r=sizes.rank,
        lora_alpha=2 * sizes.rank,
        target_modules=list(projections(model)),
        target_parameters=sorted(experts) if experts and described.adapts_experts else None,
        task_type="CAUSAL_LM",
    )
    model = get_peft_model(model, config)
    torch.manual_seed(seed)
    for name, tensor in model.named_parameters():
        if "lora_" in name:
            deviation = 0.1 if "lora_B" in name else 1 / math.sqrt(tensor.shape[1])
            torch.nn.init.normal_(tensor, 0, deviation)
    return model


def draw_batch(sizes: Sizes, rng: random.Random) -> list[Json]:
    """The last two sequences start as the second does, so that they can share its prefix."""
    sequences: list[Json] = []
    for length in sizes.lengths:
        shared = sequences[1]["input_ids"][: length // 3] if len(sequences) > 1 else []
        ids = shared + [rng.randrange(SPECIAL, VOCABULARY) for _ in range(length - len(shared))]
        prompt = length // 2
        sequences.append({"input_ids": ids, "labels": [-100] * prompt + ids[prompt:]})
    return sequences


def logits_of(model: Any, ids: list[int]) -> Any:
    # A dynamic scaling keeps the longest length that it has seen, until it sees a short one.
    model(input_ids=torch.tensor([[SPECIAL]]), use_cache=False)
    return model(input_ids=torch.tensor([ids]), use_cache=False).logits[0]


def backward(model: Any, batch: list[Json]) -> tuple[float, Any]:
    """The mean loss over the target tokens, and the first sequence's logits."""
    targets = sum(label != -100 for sequence in batch for label in sequence["labels"][1:])
    total, all_logits = 0.0, []
    for sequence in batch:
        logits = logits_of(model, sequence["input_ids"])
        labels = torch.tensor(sequence["labels"][1:])
        loss = torch.nn.functional.cross_entropy(logits[:-1], labels, reduction="sum") / targets
        loss.backward()
        total += loss.item()
        all_logits.append(logits.detach())
    return total, all_logits[0]


def gradients(model: Any) -> Json:
    """A weight that no token reached, such as the vision tower's, has none."""
    return {name: one.grad for name, one in model.named_parameters() if one.grad is not None}


def write_adapter(folder: Path, model: Any) -> None:
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink()
    path = folder / "adapter_config.json"
    config = json.loads(path.read_text()) | {"base_model_name_or_path": folder.parent.name}
    for key in ("target_modules", "target_parameters"):
        config[key] = sorted(config[key] or []) or None
    path.write_text(json.dumps(config) + "\n")


def write_case(folder: Path, name: str, seed: int, vary: bool) -> None:
    rng = random.Random(f"{name} {seed}")
    sizes = Sizes.draw(rng) if vary else Sizes()
    described, batch = CASES[name](sizes), draw_batch(sizes, rng)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True)
    torch.manual_seed(rng.getrandbits(32))
    write_base(folder, described, resaved=vary)
    (folder / "batch.json").write_text(json.dumps({"sequences": batch}) + "\n")

    model = load(folder, described.config)
    numbers: Json = {"base_loss": backward(model, batch)[0]}
    of_base = gradients(model)
    numbers["base_grad_norms"] = {key: one.double().norm().item() for key, one in of_base.items()}
    tensors = {f"base_grad.{key}": one for key, one in of_base.items() if vary}
    for prefix in ("", "nf4_"):
        model = load(folder, described.config)
        if prefix:
            quantize(model)
        model = adapted(model, described, sizes, seed)
        numbers[f"{prefix}loss"], logits = backward(model, batch)
        found = get_peft_model_state_dict(model, gradients(model), save_embedding_layers=False)
        flat = torch.cat([one.flatten() for one in found.values()])
        numbers[f"{prefix}grad_norm"] = flat.double().norm().item()
        tensors |= {f"{prefix}grad.{key}": one.contiguous() for key, one in found.items()}
        if not prefix:
            tensors["logits"] = logits
            write_adapter(folder / "adapter", model)
    save_file(tensors, folder / "expected.safetensors")
    (folder / "expected.json").write_text(json.dumps(numbers, indent=1) + "\n")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", help="all of them by default")
    parser.add_argument(
        "--output", type=Path, default=Path(__file__).parents[1] / "fixtures/models"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--vary", action="store_true")
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    names = arguments.cases or list(CASES)
    for name in names:
        write_case(arguments.output / name, name, arguments.seed, arguments.vary)
    print(json.dumps(names))


if __name__ == "__main__":
    main()
