"""What PyTorch's libraries reach on this GPU for a LLaMA step's products and attention."""

import argparse
import json
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

Call = Callable[[], Any]
# Takes tokens, outputs and inputs.
Product = Callable[[int, int, int], Call]


def bf16(tokens: int, outputs: int, inputs: int, extra: int = 0, padding: int = 0) -> Call:
    """Adapters lengthen the sum by `extra` columns, in rows with `padding` for them."""
    x, weight = (
        torch.randn(rows, inputs + padding).bfloat16()[:, : inputs + extra]
        for rows in (tokens, outputs)
    )
    return lambda: x @ weight.T


def fp8(tokens: int, outputs: int, inputs: int) -> Call:
    x, weight = (
        (100 * torch.randn(rows, inputs)).clamp(-448, 448).to(torch.float8_e4m3fn)
        for rows in (tokens, outputs)
    )
    scales = torch.rand(tokens, 1), torch.rand(1, outputs)
    return lambda: torch._scaled_mm(
        x, weight.T, *scales, out_dtype=torch.bfloat16, use_fast_accum=True
    )


def int8(tokens: int, outputs: int, inputs: int) -> Call:
    x, weight = (
        (30 * torch.randn(rows, inputs)).clamp(-127, 127).to(torch.int8)
        for rows in (tokens, outputs)
    )
    return lambda: torch._int_mm(x, weight.T)


PRODUCTS: dict[str, Product] = {
    "bf16": bf16,
    "bf16, 48 more columns, rows on 128 bytes": partial(bf16, extra=48, padding=64),
    "bf16, 48 more columns, rows on 32 bytes": partial(bf16, extra=48, padding=48),
    "fp8 with row scales": fp8,
    "int8": int8,
}


def sustained(call: Call, seconds: float) -> float:
    """Seconds a call, over the second half of a run long enough for the power limit to act."""

    def timed(calls: int) -> float:
        began = time.perf_counter()
        for _ in range(calls):
            call()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
        return (time.perf_counter() - began) / calls

    timed(1)
    calls = max(2, int(seconds / 2 / timed(1)))
    timed(calls)
    return timed(calls)


@dataclass
class Model:
    layers: int
    hidden: int
    mlp: int
    heads: int
    kv_heads: int

    @staticmethod
    def read(path: Path) -> "Model":
        config = json.loads(path.read_text())
        keys = ["num_hidden_layers", "hidden_size", "intermediate_size", "num_attention_heads"]
        layers, hidden, mlp, heads = (config[key] for key in keys)
        return Model(layers, hidden, mlp, heads, config.get("num_key_value_heads", heads))

    @property
    def head_size(self) -> int:
        return self.hidden // self.heads

    def rate(self, seconds: float, flops: float) -> str:
        """Takes one layer's."""
        return f"{1e3 * self.layers * seconds:7.1f} ms a step {flops / seconds / 1e12:6.1f} TFLOP/s"

    def products(self, product: Product, tokens: int) -> str:
        """The frozen weights' products, forward and backward."""
        hidden, qkv = self.hidden, (self.heads + 2 * self.kv_heads) * self.head_size
        shapes = [(qkv, hidden), (hidden, hidden), (2 * self.mlp, hidden), (hidden, self.mlp)]
        shapes += [(inputs, outputs) for outputs, inputs in shapes]
        calls = [product(tokens, *shape) for shape in shapes]
        flops = sum(2 * tokens * outputs * inputs for outputs, inputs in shapes)
        return self.rate(sustained(lambda: [call() for call in calls], 1.6), flops)

    def attention(self, backend: Any, batch: int, length: int) -> str:
        """FLOPs are counted as the trainer counts them: two products forward, four backward."""
        operands = [
            torch.randn(batch, length, heads, self.head_size).bfloat16().transpose(1, 2)
            for heads in (self.heads, self.kv_heads, self.kv_heads)
        ]
        forward = partial(
            torch.nn.functional.scaled_dot_product_attention,
            *(operand.requires_grad_() for operand in operands),
            is_causal=True,
            enable_gqa=self.kv_heads != self.heads,
        )
        flops = 2 * batch * length * (length + 1) * self.hidden
        with sdpa_kernel(backend):
            out = forward()
            d_out = torch.randn_like(out)
            backward = partial(torch.autograd.grad, out, operands, d_out, retain_graph=True)
            there, back = sustained(forward, 0.2), sustained(backward, 0.2)
        return f"{self.rate(there, flops)}, backward {self.rate(back, 2 * flops)}"


def copy(source: str, target: str) -> str:
    size = 1 << 29
    tensors = [torch.empty(size, dtype=torch.uint8, device=place) for place in (source, target)]
    x, y = (tensor if tensor.is_cuda else tensor.pin_memory() for tensor in tensors)
    moved = 2 * size if source == target else size
    return f"{moved / sustained(lambda: y.copy_(x, non_blocking=True), 0.1) / 1e9:7.0f} GB/s"


def report(name: str, measure: Callable[[], str]) -> None:
    try:
        outcome = measure()
    except RuntimeError as error:
        # Not every card and release has every kernel.
        outcome = "not available: " + str(error).partition("\n")[0][:100]
    print(f"{name:42}{outcome}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("config", type=Path)
    parser.add_argument("length", type=int, help="of each of a step's two sequences")
    parser.add_argument("long", type=int, help="the length of a single long sequence")
    parser.add_argument("--device", default="cuda")
    arguments = parser.parse_args()
    torch.set_default_device(arguments.device)
    model = Model.read(arguments.config)

    for name, product in PRODUCTS.items():
        report(name, partial(model.products, product, 2 * arguments.length))
    for batch, length in [(2, arguments.length), (1, arguments.long)]:
        for backend in [SDPBackend.FLASH_ATTENTION, SDPBackend.CUDNN_ATTENTION]:
            name = f"{backend.name.lower()}, {batch} x {length}"
            report(name, partial(model.attention, backend, batch, length))
    if arguments.device == "cuda":
        for source, target in [("cuda", "cuda"), ("cpu", "cuda"), ("cuda", "cpu")]:
            report(f"copy from {source} to {target}", partial(copy, source, target))


if __name__ == "__main__":
    main()
