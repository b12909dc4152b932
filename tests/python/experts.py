"""Prints PEFT's loss and gradient norm for each of a list of adapters on models with experts.

The sequences are one padded batch, since the auxiliary loss depends on all of them together. An
entry with settings under "lora" has PEFT make and save the adapter first. One with
"quantized" first writes the model there in 4 bits, as transformers 4 did, and runs those weights.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
import transformers
from bitsandbytes import functional as bnb
from peft import LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from torch.nn.utils.rnn import pad_sequence


def quantize(model: Path, folder: Path) -> None:
    tensors, packed = load_file(model / "model.safetensors"), {}
    for name, tensor in tensors.items():
        packed[name] = tensor
        if ".layers." in name and tensor.ndim == 2:
            codes, state = bnb.quantize_4bit(
                tensor.float(), blocksize=64, compress_statistics=True, quant_type="nf4"
            )
            packed[name], tensors[name] = codes, bnb.dequantize_4bit(codes, state)
            parts = state.as_dict(packed=True).items()
            packed |= {f"{name}.{key}": part.clone() for key, part in parts}
    save_file(packed, folder / "model.safetensors", {"format": "pt"})
    save_file(tensors, model / "dequantized", {"format": "pt"})
    (model / "dequantized").replace(model / "model.safetensors")


def load(entry: dict[str, Any]) -> Any:
    if "quantized" in entry:
        quantize(Path(entry["model"]), Path(entry["quantized"]))
    named = transformers.AutoConfig.from_pretrained(entry["model"]).architectures[0]
    base = getattr(transformers, named).from_pretrained(
        entry["model"], dtype=torch.float32, experts_implementation="eager"
    )
    if not entry.get("lora"):
        return PeftModel.from_pretrained(base, entry["adapter"], is_trainable=True).eval()
    torch.manual_seed(0)
    config = LoraConfig(task_type="CAUSAL_LM", init_lora_weights=False, **entry["lora"])
    model = get_peft_model(base, config)
    model.save_pretrained(entry["adapter"])
    return model


def step(entry: dict[str, Any]) -> list[float]:
    sequences = json.loads(Path(entry["batch"]).read_text())["sequences"]

    def padded(key: str, padding: int) -> Any:
        rows = [torch.tensor(sequence[key]) for sequence in sequences]
        return pad_sequence(rows, batch_first=True, padding_value=padding)

    model, ids = load(entry), padded("input_ids", -1)
    labels = padded("labels", -100)
    loss = model(input_ids=ids.clamp(min=0), attention_mask=ids >= 0, labels=labels).loss
    loss.backward()
    gradients = [one.grad.flatten() for one in model.parameters() if one.grad is not None]
    return [loss.item(), torch.cat(gradients).double().norm().item()]


if __name__ == "__main__":
    torch.set_num_threads(1)
    print(json.dumps([step(entry) for entry in json.loads(Path(sys.argv[1]).read_text())]))
