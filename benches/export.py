#!/usr/bin/env python3
"""Times `trainer export` beside merging, converting and quantising with llama.cpp's tools.

    python3 benches/export.py --trainer target/release/trainer --adapter output/qlora \\
        --llama-cpp DIR --converter FILE [--perplexity TEXT]

DIR holds llama.cpp's programs, and FILE is its convert_hf_to_gguf.py, whose packages this Python
must have. Needs an otherwise idle machine. The sides take turns, and each one's best round counts.
The other side merges with `trainer merge`, so that both start from the same weights.
"""

import argparse
import os
import re
import resource
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from pathlib import Path

from cpu import run

Command = list[object]


@dataclass
class Timing:
    seconds: list[float]
    cpu_seconds: float


def cpu_time() -> float:
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def timed(commands: list[Command]) -> Timing:
    seconds = []
    before = cpu_time()
    for command in commands:
        start = time.perf_counter()
        run(command)
        seconds.append(time.perf_counter() - start)
    return Timing(seconds, cpu_time() - before)


def ours(options: argparse.Namespace, output: Path) -> list[Command]:
    flags = ["--adapter", options.adapter, "--quantization", options.quantization]
    return [[options.trainer, "export", *flags, "--output", output]]


def theirs(options: argparse.Namespace, output: Path) -> list[Command]:
    merged = output.with_name("merged")
    # The converter writes these types itself.
    is_direct = options.quantization in ("f16", "bf16", "q8_0")
    kind = options.quantization if is_direct else "f16"
    converted = output if is_direct else output.with_name("f16.gguf")
    commands: list[Command] = [
        [options.trainer, "merge", "--adapter", options.adapter, "--dtype", "fp16"]
        + ["--output", merged],
        [sys.executable, options.converter, merged, "--outtype", kind, "--outfile", converted],
    ]
    if not is_direct:
        program = options.llama_cpp / "llama-quantize"
        commands.append([program, converted, output, options.quantization, cores()])
    return commands


def cores() -> int:
    return len(os.sched_getaffinity(0))


def perplexity(options: argparse.Namespace, model: Path) -> str:
    flags = ["--file", options.perplexity, "--chunks", options.chunks, "--threads", cores()]
    command = map(str, [options.llama_cpp / "llama-perplexity", "--model", model, *flags])
    printed = subprocess.check_output(list(command), stderr=subprocess.STDOUT, text=True)
    return str(re.findall(r"PPL = ([\d.]+)", printed)[-1])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("--trainer", "--adapter", "--llama-cpp", "--converter"):
        parser.add_argument(name, type=Path, required=True)
    parser.add_argument("--quantization", default="q4_k_m")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--perplexity", type=Path, help="a text on which to score both files")
    parser.add_argument("--chunks", type=int, default=16, help="of 512 tokens, for --perplexity")
    options = parser.parse_args()

    sides = {"trainer export": ours, "merge, convert, quantise": theirs}
    timings: dict[str, list[Timing]] = {name: [] for name in sides}
    for number in range(options.rounds):
        for name, side in sides.items():
            with tempfile.TemporaryDirectory() as folder:
                output = Path(folder, "model.gguf")
                timings[name].append(timed(side(options, output)))
                if options.perplexity and number == 0:
                    size = output.stat().st_size / 1e6
                    print(f"{name}: {size:.1f} MB, perplexity {perplexity(options, output)}")
    totals = []
    for name, rounds in timings.items():
        best = min(rounds, key=lambda timing: sum(timing.seconds))
        totals.append(sum(best.seconds))
        steps = " + ".join(f"{seconds:.2f}" for seconds in best.seconds)
        print(f"{name}: {steps} s, {best.cpu_seconds:.2f} s of CPU time")
    print(f"{options.quantization} on {cores()} cores: {totals[1] / totals[0]:.1f}x as fast")


if __name__ == "__main__":
    main()
