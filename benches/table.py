#!/usr/bin/env python3
"""Times every command and mode through the real binary, beside the fastest peer, on two sizes.

    python3 benches/table.py --trainer target/release/trainer --data alpaca_en_demo.json \\
        --unsloth DIR --llama-cpp DIR --converter FILE [ROW ...]

Run it from the repository's root on an otherwise idle machine, with GNU time and the packages
of requirements.txt. --unsloth is a folder with those of requirements-unsloth.txt, --llama-cpp one
with llama.cpp's programs, built for this processor, and --converter its convert_hf_to_gguf.py.

Each time is that of whole commands, from the start of the process to its end. The large input is
about ten times the small one. Where a row has several peers, they all take the large input, and the
fastest takes the small one too. "Added work" divides what the large input adds to the peer's time
by what it adds to ours, so neither side's start-up counts in it.
"""

import argparse
import itertools
import json
import os
import shutil
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import export
from cpu import BENCHES, NO_LABEL, TUNED_MALLOC, Words, run
from huggingface_hub import snapshot_download

import data
from generation import LONG_ANSWER, PROMPTS

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-1.7B-Instruct"]
SIZES = [1, 10]
PEER = BENCHES / "peer.py"
PYTHON = sys.executable
PEERS = {
    "Unsloth": ["--unsloth", "--setup", "single"],
    "Unsloth, packed": ["--unsloth", "--setup", "packed"],
    "PEFT": ["--setup", "single"],
}
# Each side's commands, by its name. Ours come first.
Sides = dict[str, Sequence[Words]]


@dataclass(frozen=True)
class Bench:
    trainer: Path
    data: Path
    llama_cpp: Path
    converter: Path
    scratch: Path

    @property
    def output(self) -> Path:
        """Removed after each side has run."""
        return self.scratch / "output"

    def write(self, name: str, records: Sequence[object]) -> Path:
        path = self.scratch / f"{name}.jsonl"
        path.write_text("".join(f"{json.dumps(record)}\n" for record in records))
        return path


Row = Callable[[Bench, int], Sides]


@cache
def model(size: int = 1) -> str:
    files = ["*.json", "*.jinja", "*.txt", "model*.safetensors"]
    return str(snapshot_download(MODELS[SIZES.index(size)], allow_patterns=files))


@cache
def random_model(bench: Bench, config: str, layers: int) -> Path:
    """A few layers at a real model's widths. The vocabulary is SmolLM2's, whose tokens it reads."""
    folder = bench.scratch / Path(config).stem
    shape = json.loads((BENCHES / config).read_text())
    vocabulary = json.loads(Path(model(), "config.json").read_text())["vocab_size"]
    file = bench.scratch / "config.json"
    file.write_text(json.dumps(shape | {"num_hidden_layers": layers, "vocab_size": vocabulary}))
    run([PYTHON, BENCHES / "checkpoint.py", file, "safetensors", folder])
    for name in ("tokenizer.json", "tokenizer_config.json"):
        shutil.copy(Path(model(), name), folder)
    return folder


@cache
def examples(bench: Bench) -> list[Any]:
    """The end of the file, since the other benchmarks read its start."""
    dump = bench.scratch / "examples.jsonl"
    source = ["--model_name_or_path", model(), "--train_file", bench.data, "--dump", dump]
    run([bench.trainer, "check", *source])
    return list(map(json.loads, reversed(dump.read_text().splitlines())))


def blocks(records: list[Any], length: int) -> list[object]:
    ids = [token for record in records for token in record["input_ids"]]
    cut = [ids[start : start + length] for start in range(0, len(ids) - length, length)]
    return [{"input_ids": block, "labels": block} for block in cut]


def as_pairs(records: list[Any]) -> Iterator[object]:
    def split(record: Any) -> tuple[list[int], list[int]]:
        start = next(at for at, label in enumerate(record["labels"]) if at and label != NO_LABEL)
        return record["input_ids"][:start], record["input_ids"][start:]

    for (prompt, chosen), (_, rejected) in itertools.pairwise(map(split, [*records, records[0]])):
        yield {"prompt_ids": prompt, "chosen_ids": chosen, "rejected_ids": rejected}


def training(
    bench: Bench,
    size: int,
    flags: Words = (),
    *,
    steps: int = 2,
    batch: int = 4,
    length: int | None = None,
    base: Callable[[Bench], object] = lambda _: model(),
    peers: Sequence[str] = ("Unsloth, packed",),
    ranks: int = 1,
) -> Sides:
    """QLoRA at rank 16 unless `flags` say otherwise. `length` joins and cuts the examples."""
    records = blocks(examples(bench), length) if length else examples(bench)
    records = records[: steps * size * batch * ranks]
    is_dpo = "dpo" in flags
    file = bench.write("train", list(as_pairs(records)) if is_dpo else records)
    flags = [
        *["--model_name_or_path", base(bench), "--train_file", file, "--output_dir", bench.output],
        *["--max_steps", steps * size, "--per_device_train_batch_size", batch],
        *["--lora_rank", 16, "--lora_dropout", 0, "--bf16", "true", "--max_seq_length", 4096],
        *["--gradient_checkpointing", "false", "--device", "cpu", *flags],
    ]
    own = ["--shuffle", "false", "--nproc", ranks, *["--max_prompt_length", 2048] * is_dpo]
    launcher = ["-m", "torch.distributed.run", "--standalone", "--nproc_per_node", ranks]
    python = [PYTHON, *launcher * (ranks > 1), PEER]
    return {"trainer": [[bench.trainer, *flags, *own]]} | {
        name: [[*python, *flags, *PEERS[name]]] for name in peers
    }


def in_int8(row: Row) -> Row:
    def sides(bench: Bench, size: int) -> Sides:
        plain = row(bench, size)
        return plain | {"trainer": [[*plain["trainer"][0], "--matmul_precision", "int8"]]}

    return sides


def loading(bench: Bench, size: int) -> Sides:
    peers = ["Unsloth", "PEFT"]
    return training(bench, 1, steps=1, batch=1, length=16, base=lambda _: model(size), peers=peers)


def evaluation(bench: Bench, size: int) -> Sides:
    (_, (ours,)), *peers = training(bench, size, steps=5).items()
    ours = ["--eval_file" if word == "--train_file" else word for word in ours]
    return {"trainer": [[*ours, "--do_train", "false", "--do_eval", "true"]]} | {
        name: [[*command, "--evaluate"]] for name, (command,) in peers
    }


def resuming(bench: Bench, size: int) -> Sides:
    """Saves after each short step, and then takes the last step again in another folder."""
    steps = 4
    again = ["--resume_from_checkpoint", bench.output / f"checkpoint-{steps * size - 1}"]
    again += ["--output_dir", bench.output / "again"]
    sides = training(bench, size, ["--save_steps", 1], steps=steps, batch=1, length=32)
    return {name: [command, [*command, *again]] for name, (command,) in sides.items()}


def checkpoints(bench: Bench, size: int) -> Sides:
    """On a tiny model, so that any cost that grows with the run shows."""
    flags = ["--max_steps", 500 * size, "--logging_steps", 1, "--save_steps", 5]
    return {
        "trainer": [[bench.trainer, "configs/smoke.json", *flags, "--output_dir", bench.output]]
    }


def grpo(bench: Bench, size: int) -> Sides:
    keys = json.loads(Path("configs/grpo.json").read_text())
    keys = {key: value for key, value in keys.items() if key not in ("val_size", "eval_steps")}
    keys |= {"max_steps": 2 * size, "learning_rate": 1e-12, "output_dir": str(bench.output)}
    file = bench.scratch / "grpo.json"
    file.write_text(json.dumps(keys))
    peer = ["--only", "TRL, bf16$", "--steps", 2 * size - 1, "--rounds", 1]
    return {"trainer": [[bench.trainer, file]], "TRL": [[PYTHON, BENCHES / "grpo.py", *peer]]}


def start_up(bench: Bench, _: int) -> Sides:
    return {"trainer": [[bench.trainer, "--help"]], "PEFT": [[PYTHON, PEER, "--help"]]}


def check(bench: Bench, size: int) -> Sides:
    file = bench.scratch / f"check-{size}/conversations.jsonl"
    file.parent.mkdir()
    data.generate(file, 3000 * size, model())
    ours = ["--model_name_or_path", model(), "--train_file", file]
    ours += ["--max_seq_length", data.MAX_LENGTH]
    cache_home = f"XDG_CACHE_HOME={bench.output}"
    return {
        "trainer": [["env", cache_home, bench.trainer, "check", *ours]],
        "datasets": [[PYTHON, BENCHES / "data.py", "--model", model(), "--as-peer", file]],
    }


def with_transformers(bench: Bench, words: Words) -> Sides:
    peer = [PYTHON, BENCHES / "peer_commands.py"]
    return {"trainer": [[bench.trainer, *words]], "transformers": [[*peer, *words]]}


def predict(bench: Bench, size: int) -> Sides:
    prompts = [f"{number}. {PROMPTS[number % len(PROMPTS)]}" for number in range(32 * size)]
    file = bench.write("prompts", [{"instruction": prompt} for prompt in prompts])
    files = ["--input", file, "--output", bench.output / "answers.jsonl"]
    return with_transformers(bench, ["predict", "--model", model(), *files, "--max-new-tokens", 64])


def chat(bench: Bench, size: int) -> Sides:
    """llama-bench neither samples nor makes text."""
    wide, narrow = bench.scratch / "f16.gguf", bench.scratch / "q4_0.gguf"
    if not narrow.exists():
        run([PYTHON, bench.converter, model(), "--outtype", "f16", "--outfile", wide])
        run([bench.llama_cpp / "llama-quantize", wide, narrow, "Q4_0"])
    tokens = 25 * size
    ours = ["--model", model(), "--base", "nf4", "--temperature", 0, "--prompt", LONG_ANSWER]
    peer = ["-m", narrow, "-p", 0, "-d", 45, "-n", tokens, "-r", 1, "-t", export.cores()]
    return {
        "trainer": [[bench.trainer, "chat", *ours, "--max-new-tokens", tokens]],
        "llama.cpp": [[bench.llama_cpp / "llama-bench", *peer]],
    }


@cache
def adapter(bench: Bench, size: int) -> Path:
    folder = bench.scratch / f"adapter-{size}"
    run([*loading(bench, size)["trainer"][0], "--train_mode", "lora", "--output_dir", folder])
    return folder


def merge(bench: Bench, size: int) -> Sides:
    source = ["--adapter", adapter(bench, size), "--model", model(size)]
    return with_transformers(bench, ["merge", *source, "--output", bench.output])


def gguf(bench: Bench, size: int) -> Sides:
    options = argparse.Namespace(**vars(bench), adapter=adapter(bench, size), quantization="q4_k_m")
    file = bench.output / "model.gguf"
    return {"trainer": export.ours(options, file), "llama.cpp": export.theirs(options, file)}


def compare(bench: Bench, size: int) -> Sides:
    folders = [bench.scratch / f"run-{size}-{seed}" for seed in (1, 2)]
    for seed, folder in enumerate(folders):
        flags = ["--max_steps", 1000 * size, "--save_strategy", "no", "--logging_steps", 1]
        run([bench.trainer, "configs/smoke.json", *flags, "--seed", seed, "--output_dir", folder])
    return {"trainer": [[bench.trainer, "compare", *folders, "--output", bench.output / "a.html"]]}


def shaped(config: str, layers: int, *flags: object) -> Row:
    base = partial(random_model, config=config, layers=layers)
    peers = ["Unsloth", "PEFT"]
    return partial(training, flags=flags, steps=1, batch=1, length=1024, base=base, peers=peers)


ROWS: dict[str, Row] = {
    "start-up": start_up,
    "check": check,
    "loading": loading,
    "qlora": partial(training, steps=4, peers=["Unsloth", "Unsloth, packed"]),
    "int8": in_int8(partial(training, steps=4)),
    "lora": partial(training, flags=["--train_mode", "lora"]),
    "full": partial(training, flags=["--train_mode", "full"], peers=["Unsloth, packed", "PEFT"]),
    "dora": partial(training, flags=["--use_dora", "true"]),
    "rank-8": partial(training, flags=["--lora_rank", 8]),
    "rank-256": partial(training, flags=["--lora_rank", 256]),
    "dropout": partial(training, flags=["--lora_rank", 64, "--lora_dropout", 0.05]),
    "dpo": partial(training, flags=["--task_type", "dpo"], steps=1, peers=["Unsloth"]),
    "grpo": grpo,
    "short": partial(training, batch=16, length=32),
    "long": lambda bench, size: training(bench, 1, batch=1, length=400 * size, peers=["Unsloth"]),
    "batch-1": partial(training, steps=8, batch=1, peers=["Unsloth"]),
    "float32": partial(training, flags=["--bf16", "false"], steps=1),
    "fp16": partial(training, flags=["--bf16", "false", "--fp16", "true"], steps=1, batch=1),
    "1.7b": partial(training, steps=1, batch=2, base=lambda _: model(10)),
    "7b-width": shaped("llama-2-7b.json", 2),
    "7b-width-int8": in_int8(shaped("llama-2-7b.json", 2)),
    "experts": shaped("qwen3-30b-a3b.json", 2, "--target_modules", "q_proj,k_proj,v_proj,o_proj"),
    "delta-rule": shaped("qwen3.5-0.8b.json", 4),
    "nproc-2": partial(training, batch=2, ranks=2, peers=["Unsloth"]),
    "evaluation": evaluation,
    "resuming": resuming,
    "checkpoints": checkpoints,
    "predict": predict,
    "chat": chat,
    "merge": merge,
    "export": gguf,
    "compare": compare,
}


@dataclass(frozen=True)
class Cost:
    seconds: float
    gigabytes: float
    share_of_peak: float | None


def measure(bench: Bench, commands: Sequence[Words], unsloth: Path) -> Cost:
    shutil.rmtree(bench.output, ignore_errors=True)
    bench.output.mkdir()
    # So that no side waits for the disk to take what the other wrote.
    os.sync()
    # Nor for it to read a model, which the first side would do for the others.
    for folder in (Path(str(word)) for command in commands for word in command):
        for file in folder.glob("*.safetensors"):
            with file.open("rb") as source, Path(os.devnull).open("wb") as nowhere:
                shutil.copyfileobj(source, nowhere)
    seconds, kilobytes, memory_file = 0.0, 0, bench.scratch / "memory"
    # A child of this process would start with this one's peak.
    timed = ["time", "--format", "%M", "--output", memory_file]
    for command in commands:
        variables = {"HF_HUB_OFFLINE": "1"} | (TUNED_MALLOC if command[0] == PYTHON else {})
        variables |= {"PYTHONPATH": str(unsloth)} if "--unsloth" in command else {}
        seconds += run([*timed, *command], variables)[1]["seconds"]
        kilobytes = max(kilobytes, int(memory_file.read_text()))
    file, share = bench.output / "train_results.json", None
    if file.exists():
        results = json.loads(file.read_text())
        share = results["train_flops_per_second"] / results["peak_flops_per_second"]
    return Cost(seconds, kilobytes * 1024 / 1e9, share)


def both(small: float, large: float) -> str:
    return " / ".join(f"{it:.{2 if it < 1 else 1 if it < 1000 else 0}f}" for it in (small, large))


def cells(bench: Bench, row: Row, unsloth: Path) -> list[str]:
    peers = {name: measure(bench, it, unsloth) for name, it in row(bench, SIZES[1]).items()}
    large = peers.pop("trainer")
    sides = row(bench, SIZES[0])
    small = measure(bench, sides["trainer"], unsloth)
    share = f"{large.share_of_peak:.0%}" if large.share_of_peak else ""
    ours = [both(small.seconds, large.seconds), both(small.gigabytes, large.gigabytes), share]
    if not peers:
        return [*ours, "none", *[""] * 4]
    name = min(peers, key=lambda it: peers[it].seconds)
    less, more = measure(bench, sides[name], unsloth), peers[name]
    ratios = both(less.seconds / small.seconds, more.seconds / large.seconds)
    added = (more.seconds - less.seconds) / (large.seconds - small.seconds)
    theirs = [name, both(less.seconds, more.seconds), f"{more.gigabytes:.1f}"]
    return [*ours, *theirs, ratios, "" if row is start_up else f"{added:.1f}"]


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog=f"rows: {' '.join(ROWS)}",
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    for name in ("--trainer", "--data", "--unsloth", "--llama-cpp", "--converter"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("rows", nargs="*", default=list(ROWS), metavar="ROW")
    options = parser.parse_args()
    print(f"On {len(os.sched_getaffinity(0))} cores. A pair of figures is small / large.\n")
    print("| | Seconds | GB | Of peak | Peer | Seconds | GB | Speed-up | On added work |")
    print("|---|--:|--:|--:|---|--:|--:|--:|--:|")
    failed = []
    with tempfile.TemporaryDirectory() as scratch:
        tools = options.llama_cpp, options.converter
        bench = Bench(options.trainer, options.data, *tools, Path(scratch))
        for name in options.rows:
            try:
                row = cells(bench, ROWS[name], options.unsloth)
                print(f"| {name} | {' | '.join(row)} |", flush=True)
            except SystemExit as failure:
                print(failure, file=sys.stderr)
                failed.append(name)
    if failed:
        sys.exit(f"These rows failed: {' '.join(failed)}")


if __name__ == "__main__":
    main()
