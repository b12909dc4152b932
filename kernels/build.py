#!/usr/bin/env python3
"""Compiles the kernels to PTX, and lists them in a manifest.

Needs `pip install -r kernels/requirements.txt`, and no GPU.
"""

import argparse
import ctypes
import importlib.metadata
import itertools
import json
import os
import re
import subprocess
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

KERNELS = Path(__file__).resolve().parent
MANIFEST = "manifest.json"

# For each target, the architectures on which its PTX must assemble. An `a` means that one alone.
ARCHITECTURES = {"80": ["sm_80", "sm_89", "sm_90", "sm_120"], "90a": ["sm_90a"]}
# The target of the sources whose names start so. All others have "80".
TARGETS = {"hopper_": "90a"}

TYPES = ["TYPE=BF16", "TYPE=F16"]
HEADS = [f"HEAD={size}" for size in (64, 128, 256, 512)]
HEADS += [f"HEAD={size} SCORES=CAPPED" for size in (64, 128, 256)]
HOPPER_HEADS = ["HEAD=64", "HEAD=128"]
RANKS = ["RANK=16", "RANK=64"]

# These are compiled once for each combination, so that a run loads only the one it needs.
VARIANTS = {
    "attention_f32": [HEADS],
    "attention_forward": [TYPES, HEADS],
    "attention_keys": [TYPES, HEADS],
    "attention_queries": [TYPES, HEADS],
    "delta": [["COMPUTE=BF16", "COMPUTE=F16", "COMPUTE=F32"]],
    "grouped": [TYPES],
    "lora_backward": [TYPES, RANKS],
    "lora_fused": [TYPES],
    "hopper_forward": [TYPES, HOPPER_HEADS],
    "hopper_keys": [TYPES, HOPPER_HEADS],
    "hopper_queries": [TYPES, HOPPER_HEADS],
    "lora_project": [TYPES, RANKS],
}


class Module(NamedTuple):
    file: str
    target: str
    ptx: str
    # Its kernels, as the manifest lists them.
    entries: list[dict[str, str | int | bool]]


def installed(package: str, path: str) -> str:
    """A file of a package that requirements.txt pins."""
    pins = (KERNELS / "requirements.txt").read_text().splitlines()
    for found in importlib.metadata.distributions(name=package):
        if f"{package}=={found.version}" in pins:
            return str(found.locate_file(path))
    sys.exit(f"the pinned {package} is missing: pip install -r {KERNELS / 'requirements.txt'}")


def load_nvrtc() -> ctypes.CDLL:
    folder = installed("nvidia-cuda-nvrtc-cu12", "nvidia/cuda_nvrtc/lib")
    # NVRTC opens its built-ins by name, and this folder is not on the loader's path.
    ctypes.CDLL(f"{folder}/libnvrtc-builtins.so.12.0")
    return ctypes.CDLL(f"{folder}/libnvrtc.so.12")


def read_output(nvrtc: ctypes.CDLL, program: ctypes.c_void_p, what: str) -> str:
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{what}Size")(program, ctypes.byref(size))
    text = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{what}")(program, text)
    return text.value.decode()


def compile_source(
    nvrtc: ctypes.CDLL, source: Path, target: str, definitions: tuple[str, ...]
) -> str:
    program = ctypes.c_void_p()
    name = source.name.encode()
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.read_bytes(), name, 0, None, None)
    options = [f"--gpu-architecture=compute_{target}", "--std=c++17", f"--include-path={KERNELS}"]
    options += [f"-D{definition}" for definition in definitions]
    array = (ctypes.c_char_p * len(options))(*(option.encode() for option in options))
    if nvrtc.nvrtcCompileProgram(program, len(options), array):
        sys.exit(read_output(nvrtc, program, "ProgramLog"))
    ptx = read_output(nvrtc, program, "PTX")
    nvrtc.nvrtcDestroyProgram(ctypes.byref(program))
    # Comments and alignment are a third of the text.
    lines = (" ".join(line.partition("//")[0].split()) for line in ptx.splitlines())
    header = f"// Generated from {source.name} by build.py. Do not edit.\n"
    return header + "".join(f"{line}\n" for line in lines if line)


def describe(stem: str, variant: list[str], target: str, ptx: str) -> Module:
    """Moves what TILE and SHARED_BYTES state from the PTX to the manifest."""
    file = ".".join([stem, *variant, "ptx"])
    statement = re.compile(r"^.*\.global .* (\w+_(?:tile|shared_bytes))(?: = (\d+))?;\n", re.M)
    stated = {name: int(value or 0) for name, value in statement.findall(ptx)}
    entries: list[dict[str, str | int | bool]] = [
        {
            "name": ".".join([kernel, *variant]),
            "file": file,
            "capability": int(target.removesuffix("a")),
            "or_newer": not target.endswith("a"),
            "threads": int(threads),
            "shared_bytes": stated.pop(f"{kernel}_shared_bytes", 0),
            "tile": stated.pop(f"{kernel}_tile", 1),
        }
        for kernel, threads in re.findall(r"\.entry (\w+)\([^{]*?\.maxntid (\d+)", ptx)
    ]
    if stated:
        sys.exit(f"{file} has no kernel for {', '.join(stated)}")
    return Module(file, target, statement.sub("", ptx), entries)


def compile_all() -> Iterator[Module]:
    nvrtc = load_nvrtc()
    for source in sorted(KERNELS.glob("*.cu")):
        targets = (target for start, target in TARGETS.items() if source.name.startswith(start))
        target = next(targets, "80")
        for choices in itertools.product(*VARIANTS.get(source.stem, [])):
            definitions = tuple(" ".join(choices).split())
            variant = [definition.partition("=")[2].lower() for definition in definitions]
            ptx = compile_source(nvrtc, source, target, definitions)
            yield describe(source.stem, variant, target, ptx)


def files_of(modules: list[Module]) -> dict[str, str]:
    """The name and text of every generated file."""
    names = [entry["name"] for module in modules for entry in module.entries]
    if repeated := {name for name in names if names.count(name) > 1}:
        sys.exit(f"more than one kernel is called {repeated.pop()}")
    lines = ",\n".join(json.dumps(entry) for module in modules for entry in module.entries)
    return {module.file: module.ptx for module in modules} | {MANIFEST: f"[\n{lines}\n]\n"}


def assembly_fault(path: Path, architecture: str) -> str | None:
    ptxas = installed("nvidia-cuda-nvcc-cu12", "nvidia/cuda_nvcc/bin/ptxas")
    command = [ptxas, "--verbose", f"--gpu-name={architecture}", "-o", os.devnull, str(path)]
    result = subprocess.run(command, capture_output=True, text=True, check=False)
    # ptxas calls it a performance loss when it serialises wgmma or ignores setmaxnreg.
    slow = r"[1-9]\d* bytes (spill|stack frame)|Performance Loss|serialized|ignored"
    if result.returncode or re.search(slow, result.stderr):
        return f"{path.name} fails, spills or is slowed on {architecture}:\n{result.stderr}"
    return None


def check(folder: Path, modules: list[Module]) -> list[str]:
    fresh = files_of(modules)
    stored = {path.name: path.read_text() for path in folder.iterdir()}
    stale = sorted(name for name in fresh | stored if fresh.get(name) != stored.get(name))
    if stale:
        return [f"{name} is out of date: run kernels/build.py" for name in stale]
    jobs = [(folder / it.file, on) for it in modules for on in ARCHITECTURES[it.target]]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        return [fault for fault in pool.map(lambda job: assembly_fault(*job), jobs) if fault]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, default=KERNELS / "ptx")
    parser.add_argument(
        "--check",
        action="store_true",
        help="write nothing; fail unless the PTX is fresh and assembles without spills",
    )
    arguments = parser.parse_args()
    modules = list(compile_all())
    if arguments.check:
        sys.exit("\n".join(check(arguments.folder, modules)) or 0)
    arguments.folder.mkdir(parents=True, exist_ok=True)
    for earlier in arguments.folder.glob("*.ptx"):
        if earlier.read_text().startswith("// Generated from"):
            earlier.unlink()
    for name, text in files_of(modules).items():
        (arguments.folder / name).write_text(text)


if __name__ == "__main__":
    main()
