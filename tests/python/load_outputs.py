"""Loads models and adapters with transformers and PEFT, and prints their losses as a JSON list.

The argument is a JSON file that lists {model, batch}, each with any of {adapter, rows, training}.
"""

import json
import sys
import warnings
from pathlib import Path
from typing import Any

import torch
from make_models import load as load_float32
from make_models import logits_of
from peft import PeftModel


def train(model: Any, records: Path, steps: int) -> None:
    """Trains every weight, on the next four records in each step."""
    weights = list(model.parameters())
    groups = [
        {"params": [weight for weight in weights if weight.ndim == 2], "weight_decay": 0.5},
        {"params": [weight for weight in weights if weight.ndim == 1], "weight_decay": 0.0},
    ]
    optimizer = torch.optim.AdamW(groups, lr=1e-4)
    examples = [json.loads(line) for line in records.read_text().splitlines()]
    for step in range(steps):
        batch = examples[4 * step : 4 * step + 4]
        targets = sum(label != -100 for example in batch for label in example["labels"][1:])
        for example in batch:
            tensors = {key: torch.tensor([example[key]]) for key in ("input_ids", "labels")}
            model(**tensors, num_items_in_batch=targets).loss.backward()
        torch.nn.utils.clip_grad_norm_(weights, 1.0)
        optimizer.step()
        optimizer.zero_grad()


def load(check: dict[str, Any]) -> Any:
    folder = Path(check["model"])
    model = load_float32(folder, json.loads((folder / "config.json").read_text()))
    if check.get("rows"):
        model.resize_token_embeddings(check["rows"], mean_resizing=False)
    if check.get("adapter"):
        model = PeftModel.from_pretrained(model, check["adapter"])
    if training := check.get("training"):
        train(model, Path(training["records"]), training["steps"])
    return model.eval()


def mean_loss(model: Any, batch: Path) -> float:
    total, count = 0.0, 0
    for sequence in json.loads(batch.read_text())["sequences"]:
        logits = logits_of(model, sequence["input_ids"])[:-1]
        labels = torch.tensor(sequence["labels"][1:])
        total += torch.nn.functional.cross_entropy(logits, labels, reduction="sum").item()
        count += int((labels != -100).sum())
    return total / count


def main() -> None:
    warnings.filterwarnings("error", message=".*missing adapter keys")
    checks = json.loads(Path(sys.argv[1]).read_text())
    print(json.dumps([mean_loss(load(check), Path(check["batch"])) for check in checks]))


if __name__ == "__main__":
    main()
