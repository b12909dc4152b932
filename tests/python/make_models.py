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


@case("glm4-0414")
def glm4(s: Sizes) -> Case:
    return Case(decoder(s, "glm4", "Glm4ForCausalLM", partial_rotary_factor=0.5, rope_theta=500))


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


def write_base(folder: Path, described: Case) -> None:
    text = json.dumps(described.config, indent=1) + "\n"
    (folder / "config.json").write_text(text)
    model = model_class(described.config)(transformers.AutoConfig.from_pretrained(folder))
    randomize(model)
    model.to(torch.bfloat16).save_pretrained(folder, save_original_format=not described.stacked)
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
    assert not report["missing_keys"], report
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


def backward(model: Any, batch: list[Json]) -> tuple[float, Any]:
    """The mean loss over the target tokens, and the first sequence's logits."""
    targets = sum(label != -100 for sequence in batch for label in sequence["labels"][1:])
    total, all_logits = 0.0, []
    for sequence in batch:
        # A dynamic scaling keeps the longest length that it has seen, until it sees a short one.
        model(input_ids=torch.tensor([[SPECIAL]]), use_cache=False)
        logits = model(input_ids=torch.tensor([sequence["input_ids"]]), use_cache=False).logits[0]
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
    write_base(folder, described)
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
