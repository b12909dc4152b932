#!/usr/bin/env python3
"""Follows time per step and resident memory through a long run, and through one a tenth as long.

    python3 benches/steady.py

Needs Linux and a release build. Every step has the same number of random tokens and is logged.
"""

import argparse
import json
import random
import statistics
import subprocess
import tempfile
import time
from pathlib import Path

from cpu import ROOT

TOKENS = 48
PARTS = 5


def resident_bytes(process: int) -> int:
    status = Path(f"/proc/{process}/status").read_text()
    return 1024 * int(status.partition("VmRSS:")[2].split()[0])


def follow(options: argparse.Namespace, steps: int, scratch: Path) -> None:
    draws, records = random.Random(0), scratch / "records.jsonl"
    rows = (draws.choices(range(100), k=TOKENS) for _ in range(steps))
    records.write_text("".join(json.dumps({"input_ids": it, "labels": it}) + "\n" for it in rows))
    command = [options.trainer, "--model_name_or_path", options.model, "--train_file", records]
    command += ["--output_dir", scratch / "output", "--max_steps", steps, "--logging_steps", 1]
    command += ["--per_device_train_batch_size", 1, "--lora_rank", 16, "--device", "cpu"]
    times: list[float] = []
    memory, started = [], time.perf_counter()
    with subprocess.Popen(
        list(map(str, command)), stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        for line in process.stdout or []:
            if line.startswith(f"step {len(times) + 1}/"):
                times.append(time.perf_counter())
                memory.append(resident_bytes(process.pid))
    if process.returncode != 0 or len(times) != steps:
        raise SystemExit(
            f"the run ended with {process.returncode} after {len(times)} steps: {line}"
        )
    print(f"\n{steps} steps took {time.perf_counter() - started:.1f} s in all.\n")
    print("| steps | median ms | most resident MB |\n|---|--:|--:|")
    for part in range(PARTS):
        first, end = part * steps // PARTS, (part + 1) * steps // PARTS
        taken = statistics.median(times[at] - times[at - 1] for at in range(first + 1, end))
        print(f"| {first + 1} to {end} | {1e3 * taken:.1f} | {max(memory[first:end]) / 1e6:.1f} |")


def main() -> None:
    formatter = argparse.RawDescriptionHelpFormatter
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=formatter)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--steps", type=int, default=2000)
    parser.add_argument("--trainer", type=Path, default=ROOT / "target/release/trainer")
    options = parser.parse_args()
    for steps in [options.steps // 10, options.steps]:
        with tempfile.TemporaryDirectory() as scratch:
            follow(options, steps, Path(scratch))


if __name__ == "__main__":
    main()
