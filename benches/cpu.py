#!/usr/bin/env python3
"""Jobs that table.py lacks, beside transformers, PEFT and bitsandbytes on this CPU.

    python3 benches/cpu.py --data alpaca_en_demo.json       the first job, in ten minutes
    python3 benches/cpu.py --data alpaca_en_demo.json all   every job; needs 14 GB of disk

Needs Linux and an otherwise idle machine. Both sides compute in bf16, recompute nothing unless a
row's flags say so, and take the same tokenised records in file order. The peer's rate leaves out
its first step, and its set-ups are described in peer.py. "Of peak" counts the trainer's useful
FLOPs per token for both sides.
"""

import argparse
import hashlib
import itertools
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

BENCHES = Path(__file__).resolve().parent
ROOT = BENCHES.parent
NO_LABEL = -100
# glibc returns large blocks to the system at once, so PyTorch would fault them in at every step.
TUNED_MALLOC = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**40)}

Words = Sequence[object]
Results = dict[str, float]


@dataclass(frozen=True)
class Variant:
    """What one run of the trainer has that the peer does not."""

    flags: Words = ()
    environment: Mapping[str, str] = field(default_factory=dict)

    def __str__(self) -> str:
        return " ".join(
            ["trainer", *map(str, self.flags), *map("=".join, self.environment.items())]
        )


@dataclass(frozen=True)
class Job:
    about: str
    steps: int = 40
    batch: int = 4
    flags: Words = ("--lora_rank", 16, "--lora_dropout", 0)
    setups: Sequence[str] = ("padded", "packed", "single")
    # The last is the one that the peer is compared with.
    variants: Sequence[Variant] = (Variant(),)
    # Random tokens in each record of a job on the large model; 0 for the small model and the data.
    tokens: int = 0
    # The large model's file format; without one, four layers of it are made in memory.
    checkpoint: str = ""
    # Another large model's config, with the number of its layers to keep. Its vocabulary is cut in
    # proportion, so that the head has the share of the work that it has in the whole model.
    model: tuple[str, int] | None = None


def in_float32(isa: str, *flags: object) -> Variant:
    return Variant(["--bf16", "false", *flags], {"TRAINER_CPU_ISA": isa})


INT8 = ["--matmul_precision", "int8"]
LARGE = Job("", steps=1, batch=1, setups=["single"])
WHOLE = replace(
    LARGE,
    tokens=512,
    variants=[Variant(["--gradient_checkpointing", "true", "--max_memory", "6GB"])],
)
JOBS = {
    "rank16": Job("QLoRA, rank 16, batch 4"),
    "threads": Job(
        "rank16 on one thread and on two",
        setups=[],
        steps=12,
        variants=[Variant([], {"TRAINER_THREADS": count}) for count in "1212"],
    ),
    "int8-avx2": Job(
        "rank16 in float32 on AVX2, without int8 and with it, and on AVX-VNNI",
        setups=[],
        steps=20,
        variants=[
            *[in_float32("avx2"), in_float32("avx2", *INT8)] * 2,
            in_float32("avxvnni", *INT8),
        ],
    ),
    "long": replace(LARGE, about="4 layers of the large model, 8192 tokens", tokens=8192),
    "adapted-experts": Job(
        "2 layers of Qwen3-30B-A3B, 4 sequences of 1024 tokens, adapters on the experts too",
        steps=2,
        flags=[*LARGE.flags, "--target_modules", "q_proj,v_proj,gate_proj,up_proj,down_proj"],
        setups=["packed", "single"],
        variants=[Variant(["--micro_batch_tokens", 4096])],
        tokens=1024,
        model=("qwen3-30b-a3b.json", 2),
    ),
    "load": replace(WHOLE, about="the large model from safetensors", checkpoint="safetensors"),
    "load-bin": replace(WHOLE, about="the large model from .bin", checkpoint="bin"),
}


def run(command: Words, environment: Mapping[str, str] | None = None) -> tuple[str, Results]:
    """A command's standard output, with its wall time and peak resident memory."""
    words = [str(word) for word in command]
    with tempfile.TemporaryFile("w+") as output, tempfile.TemporaryFile("w+") as errors:
        started = time.perf_counter()
        variables = {**os.environ, **(environment or {})}
        process = subprocess.Popen(words, stdout=output, stderr=errors, env=variables)
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
        measured = {"seconds": time.perf_counter() - started, "peak_bytes": usage.ru_maxrss * 1024}
        output.seek(0)
        errors.seek(0)
        if process.returncode != 0:
            sys.exit(f"{' '.join(words)} ended with {process.returncode}:\n{errors.read()[-4000:]}")
        return output.read(), measured


def built_trainer() -> Path:
    subprocess.run(["cargo", "build", "--release"], cwd=ROOT, check=True)
    return ROOT / os.environ.get("CARGO_TARGET_DIR", "target") / "release/trainer"


def installed_peer() -> Path:
    """The interpreter of an environment that is made once for each set of pins."""
    requirements = BENCHES / "requirements.txt"
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    folder = cache / "trainer" / f"peer-{hashlib.sha256(requirements.read_bytes()).hexdigest()[:8]}"
    python, complete = folder / "bin/python", folder / "complete"
    if not complete.exists():
        print(f"installing the peer in {folder}", flush=True)
        run([sys.executable, "-m", "venv", folder])
        run([python, "-m", "pip", "install", "uv"])
        run([python, "-m", "uv", "pip", "install", "--compile-bytecode", "-r", requirements])
        complete.touch()
    return python


def local_model(options: argparse.Namespace) -> str:
    """A folder, so that neither side is timed on the network."""
    if Path(options.model).is_dir():
        return str(options.model)
    script = (
        "import sys, huggingface_hub as hub; print(hub.snapshot_download(sys.argv[1],"
        " allow_patterns=['*.json', '*.jinja', '*.model', '*.safetensors']))"
    )
    return run([options.python, "-c", script, options.model])[0].strip()


def inputs(job: Job, options: argparse.Namespace, scratch: Path) -> Words:
    """Prepares the job's model and records, and returns the flags that name them."""
    count, train_file = job.steps * job.batch, scratch / "records.jsonl"
    records: list[Any]
    if job.tokens and not job.checkpoint:
        config = scratch / "config.json"
        file, layers = (BENCHES / job.model[0], job.model[1]) if job.model else (options.large, 4)
        shape = json.loads(file.read_text())
        if job.model:
            shape["vocab_size"] = shape["vocab_size"] * layers // shape["num_hidden_layers"]
        config.write_text(json.dumps(shape | {"num_hidden_layers": layers}))
        return ["--model-config", config, "--max_seq_length", job.tokens]
    if job.checkpoint:
        model = str(scratch / "model")
        run([options.python, BENCHES / "checkpoint.py", options.large, job.checkpoint, model])
        os.sync()
        ids = [position % 100 for position in range(job.tokens)]
        records = [{"input_ids": ids, "labels": ids}] * count
    else:
        model = local_model(options)
        source = ["--model_name_or_path", model, "--train_file", options.data]
        run([options.trainer, "check", *source, "--device", "cpu", "--dump", train_file])
        with train_file.open() as lines:
            records = list(map(json.loads, itertools.islice(itertools.cycle(lines), count)))
    train_file.write_text("".join(f"{json.dumps(record)}\n" for record in records))
    return ["--model_name_or_path", model, "--train_file", train_file, "--max_seq_length", 2048]


def run_trainer(trainer: Path, flags: Words, environment: Mapping[str, str]) -> Results:
    flags = ["--bf16", "true", *flags]
    if "--model-config" in flags:
        report, measured = run([trainer, "bench", "--json", *flags], environment)
    else:
        with tempfile.TemporaryDirectory() as folder:
            flags = [*flags, "--shuffle", "false", "--output_dir", folder]
            _, measured = run([trainer, *flags], environment)
            report = (Path(folder) / "train_results.json").read_text()
    results: Results = json.loads(report) | measured
    return results


def run_peer(options: argparse.Namespace, flags: Words, setup: str, compiled: bool) -> Results:
    command = [options.python, BENCHES / "peer.py", *flags, "--setup", setup]
    environment = {"HF_HUB_OFFLINE": "1"} | ({} if setup == "padded" else TUNED_MALLOC)
    report, measured = run([*command, *["--compile"] * compiled], environment)
    results: Results = json.loads(report.splitlines()[-1]) | measured
    return results


def print_row(side: str, results: Results, ours: Results) -> None:
    rate = results["train_tokens_per_second"]
    flops = rate * ours["train_flops_per_second"] / ours["train_tokens_per_second"]
    cells = [
        side,
        f"{rate:.1f}",
        f"{flops / ours['peak_flops_per_second']:.1%}",
        f"{results['peak_bytes'] / 1e9:.2f}",
        f"{results['seconds_to_first_step']:.1f}",
        f"{results['seconds']:.1f}",
        f"{results['train_loss']:.3f}" if "train_loss" in results else "",
    ]
    print(f"| {' | '.join(cells)} |", flush=True)


def compare(job: Job, options: argparse.Namespace, scratch: Path) -> None:
    flags = [*inputs(job, options, scratch), *job.flags, "--device", "cpu"]
    flags += ["--max_steps", job.steps, "--per_device_train_batch_size", job.batch]
    flags += ["--gradient_checkpointing", "false"]
    print("| | tokens/s | of peak | peak GB | s to first step | s in all | mean loss |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    rates: dict[str, list[float]] = {}
    for variant in job.variants:
        ours = run_trainer(options.trainer, [*flags, *variant.flags], variant.environment)
        print_row(str(variant), ours, ours)
        rates.setdefault(str(variant), []).append(ours["train_tokens_per_second"])

    peers: dict[str, Results] = {}

    def rate_of(setup: str, compiled: bool = False) -> float:
        name = f"peer, {setup}{', compiled' * compiled}"
        peers[name] = run_peer(options, flags, setup, compiled)
        print_row(name, peers[name], ours)
        if peers[name]["num_input_tokens_seen"] != ours["num_input_tokens_seen"]:
            sys.exit(f"the two sides trained on different tokens:\n{ours}\n{peers[name]}")
        return peers[name]["train_tokens_per_second"]

    if job.setups and not options.no_peer:
        fastest = max(job.setups, key=rate_of)
        if options.compile:
            rate_of(fastest, compiled=True)

    tokens, rate = ours["num_input_tokens_seen"], ours["train_tokens_per_second"]
    peak = ours["peak_flops_per_second"] / 1e9
    print(f"\n{tokens} tokens; the measured peak is {peak:.0f} GFLOP/s.")
    (first, first_rate), *others = ((name, statistics.median(its)) for name, its in rates.items())
    for name, other_rate in others:
        print(f"`{name}` runs at {other_rate / first_rate:.2f} times the rate of `{first}`.")
    if job.checkpoint:
        start_up = ours["seconds_to_first_step"] - tokens / job.steps / rate
        print(f"The trainer's start-up, with loading and quantising, took {start_up:.1f} s.")
        for results in peers.values():
            print(f"The peer's loading and quantising took {results['seconds_to_load']:.1f} s.")
    if peers:
        best = max(results["train_tokens_per_second"] for results in peers.values())
        print(f"The trainer runs at {rate / best:.2f} times the peer's best rate.")


def parse_options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="jobs:\n" + "\n".join(f"  {name:15} {job.about}" for name, job in JOBS.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("jobs", nargs="*", default="rank16", choices=[*JOBS, "all"], metavar="JOB")
    add(
        "--data",
        default=ROOT / "configs/data/captain.jsonl",
        help="any file that the trainer reads",
    )
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="the small model")
    add("--large", type=Path, default=BENCHES / "llama-2-7b.json", help="the large model's config")
    add("--steps", type=int, help="replaces each job's own number")
    add("--tokens", type=int, help="replaces the length of the large model's records")
    add("--compile", action="store_true", help="also try the peer's best under torch.compile")
    add("--no-peer", action="store_true", help="run the trainer alone")
    add("--python", type=Path, help="an interpreter that has benches/requirements.txt")
    add("--trainer", type=Path, help="a binary to use in place of a fresh release build")
    return parser.parse_args()


def main() -> None:
    options = parse_options()
    options.trainer = options.trainer or built_trainer()
    options.python = options.python or installed_peer()
    names = [options.jobs] if isinstance(options.jobs, str) else options.jobs
    for name in JOBS if "all" in names else names:
        job = JOBS[name]
        tokens = job.tokens and (options.tokens or job.tokens)
        job = replace(job, steps=options.steps or job.steps, tokens=tokens)
        print(f"\n## {name}: {job.about}; {job.steps} steps\n", flush=True)
        with tempfile.TemporaryDirectory() as scratch:
            compare(job, options, Path(scratch))


if __name__ == "__main__":
    main()
