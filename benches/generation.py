#!/usr/bin/env python3
"""Compares greedy generation on this CPU with transformers and with llama.cpp.

    python3 benches/generation.py --trainer target/release/trainer --llama-cpp DIR

Needs an otherwise idle machine, the packages of requirements.txt, and in DIR llama.cpp's programs.
Build those for this processor: conda-forge's use no AVX, and are many times slower. The sides take
turns, and each one's best round counts.

batch: the seconds to answer 64 prompts. Ours are those of the whole `trainer predict` command,
loading included; transformers' are those of one call of `generate` on a loaded model.

chat: tokens a second in one answer. Ours are timed as `trainer chat` prints them; llama.cpp's are
those of `llama-bench` at the same lengths, which neither samples nor makes text.
"""

import argparse
import itertools
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import gguf
import torch
from cpu import TUNED_MALLOC, run
from huggingface_hub import snapshot_download
from transformers import AutoModelForCausalLM, AutoTokenizer

TASKS = [
    "Explain {} to a child.",
    "Write a short poem about {}.",
    "List three facts about {}.",
    "What is a common mistake that people make about {}?",
    "Tell a story in which {} matters.",
    "Name one book about {}.",
    "How would you teach a class about {}? Give a plan for one hour.",
    "In one sentence, why should anybody care about {}?",
]
TOPICS = ["tides", "bread", "chess", "volcanoes", "the violin", "bees", "inflation", "glass"]
PROMPTS = [task.format(topic) for task, topic in itertools.product(TASKS, TOPICS)]
LONG_ANSWER = "Write a very long story about a ship's cook who sails around the world."


def ours(options: argparse.Namespace, command: str, base: str, tokens: int) -> list[str]:
    model = ["--model", options.model, "--base", base, "--device", "cpu"]
    return [options.trainer, command, *model, "--max-new-tokens", str(tokens)]


def chat_prompts(tokenizer: Any, prompts: list[str]) -> Any:
    conversations = [[{"role": "user", "content": prompt}] for prompt in prompts]
    return tokenizer.apply_chat_template(
        conversations, add_generation_prompt=True, padding=True, return_tensors="pt"
    )


def our_batch(options: argparse.Namespace, tokenizer: Any, base: str) -> tuple[float, int]:
    """The seconds, and the tokens of all answers."""
    with tempfile.TemporaryDirectory() as scratch:
        questions, answers = Path(scratch, "questions.jsonl"), Path(scratch, "answers.jsonl")
        questions.write_text("".join(json.dumps({"instruction": it}) + "\n" for it in PROMPTS))
        command = ours(options, "predict", base, options.batch_tokens)
        started = time.perf_counter()
        run([*command, "--input", questions, "--output", answers])
        seconds = time.perf_counter() - started
        texts = [json.loads(line)["predict"] for line in answers.read_text().splitlines()]
    return seconds, sum(len(tokenizer.encode(text)) for text in texts)


def their_batch(options: argparse.Namespace, tokenizer: Any, dtype: str) -> tuple[float, int]:
    model: Any = AutoModelForCausalLM.from_pretrained(options.model, dtype=getattr(torch, dtype))
    inputs = chat_prompts(tokenizer, PROMPTS)
    with torch.inference_mode():
        model.generate(**chat_prompts(tokenizer, PROMPTS[:1]), max_new_tokens=2, do_sample=False)
        started = time.perf_counter()
        ids = model.generate(**inputs, max_new_tokens=options.batch_tokens, do_sample=False)
    seconds = time.perf_counter() - started
    return seconds, int((ids[:, inputs["input_ids"].shape[1] :] != tokenizer.pad_token_id).sum())


def batch(options: argparse.Namespace, tokenizer: Any) -> None:
    sides = {
        "transformers, bf16": partial(their_batch, options, tokenizer, "bfloat16"),
        "transformers, float32": partial(their_batch, options, tokenizer, "float32"),
        "trainer, 16-bit": partial(our_batch, options, tokenizer, "original"),
        "trainer, NF4": partial(our_batch, options, tokenizer, "nf4"),
    }
    best = {name: min(results) for name, results in in_turn(sides, options.rounds).items()}
    peer = min(seconds for name, (seconds, _) in best.items() if name.startswith("transformers"))
    print(f"\n| {len(PROMPTS)} prompts | Seconds | Tokens | Speed |\n|---|--:|--:|--:|")
    for name, (seconds, tokens) in best.items():
        print(f"| {name} | {seconds:.1f} | {tokens:,} | {peer / seconds:.2f}x |")


def our_chat(options: argparse.Namespace, base: str) -> float:
    command = [*ours(options, "chat", base, options.chat_tokens), "--prompt", LONG_ANSWER]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as chat:
        assert chat.stdout and chat.stderr
        chat.stdout.read(1)
        started = time.perf_counter()
        # Reading token by token would take a core from the trainer. The note follows the answer.
        for line in chat.stderr:
            if cut := re.search(rb"cut after (\d+) tokens", line):
                return (int(cut[1]) - 1) / (time.perf_counter() - started)
    raise SystemExit("the trainer failed, or ended its answer early; lower --chat-tokens")


def write_gguf(folder: str, path: Path) -> None:
    """A LLaMA for timing alone: with no vocabulary, and its queries and keys in another order."""
    model: Any = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    config = model.config
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(config.num_hidden_layers)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(config.hidden_size)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_vocab_size(config.vocab_size)
    writer.add_tokenizer_model("none")
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    for name, values in model.named_parameters():
        stored = values.detach().half() if values.dim() == 2 else values.detach()
        writer.add_tensor(names.get_name(name, try_suffixes=(".weight",)), stored.numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def their_chat(options: argparse.Namespace, model: Path, prompt: int, flash: int) -> float:
    lengths = ["-p", 0, "-n", options.chat_tokens, "-d", prompt]
    settings = ["-t", options.threads, "-fa", flash, "-r", 1, "-o", "json"]
    printed, _ = run([options.llama_cpp / "llama-bench", "-m", model, *lengths, *settings])
    (result,) = json.loads(printed)
    return float(result["avg_ts"])


def chat(options: argparse.Namespace, tokenizer: Any) -> None:
    prompt = chat_prompts(tokenizer, [LONG_ANSWER])["input_ids"].shape[1]
    with tempfile.TemporaryDirectory() as scratch:
        wide, narrow = Path(scratch, "f16.gguf"), Path(scratch, "q4_0.gguf")
        write_gguf(options.model, wide)
        run([options.llama_cpp / "llama-quantize", wide, narrow, "Q4_0"])
        sides: dict[str, Callable[[], float]] = {
            "llama.cpp, Q4_0": partial(their_chat, options, narrow, prompt, 0),
            "llama.cpp, Q4_0, flash attention": partial(their_chat, options, narrow, prompt, 1),
            "trainer, NF4": partial(our_chat, options, "nf4"),
            "trainer, 16-bit": partial(our_chat, options, "original"),
        }
        best = {name: max(rates) for name, rates in in_turn(sides, options.rounds).items()}
    peer = max(rate for name, rate in best.items() if name.startswith("llama.cpp"))
    print("\n| One conversation | Tokens/s | Speed |\n|---|--:|--:|")
    for name, rate in best.items():
        print(f"| {name} | {rate:.0f} | {rate / peer:.2f}x |")


def in_turn(sides: dict[str, Any], rounds: int) -> dict[str, list[Any]]:
    results: dict[str, list[Any]] = {name: [] for name in sides}
    for _, (name, side) in itertools.product(range(rounds), sides.items()):
        results[name].append(side())
    return results


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--only", choices=["batch", "chat"])
    parser.add_argument("--trainer", default="trainer")
    parser.add_argument("--llama-cpp", type=Path, metavar="DIR")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--threads", type=int, default=len(os.sched_getaffinity(0)))
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--batch-tokens", type=int, default=128)
    parser.add_argument("--chat-tokens", type=int, default=256)
    options = parser.parse_args()
    if options.only != "batch" and not options.llama_cpp:
        parser.error("give --llama-cpp, or --only batch")
    if not TUNED_MALLOC.items() <= os.environ.items():
        os.execve(sys.executable, [sys.executable, *sys.argv], os.environ | TUNED_MALLOC)
    if not Path(options.model).is_dir():
        files = ["*.json", "*.jinja", "*.txt", "model*.safetensors"]
        options.model = snapshot_download(options.model, allow_patterns=files)
    torch.set_num_threads(options.threads)
    os.environ["OMP_NUM_THREADS"] = str(options.threads)
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    for job in (batch, chat):
        if options.only in (None, job.__name__):
            job(options, tokenizer)


if __name__ == "__main__":
    main()
