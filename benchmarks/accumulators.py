"""Time a product under each unit's sums, beside a float32 one and beside the `mmasim` package.

Ours is all of `dot_general`, with the rounding of its operands. mmasim holds every product in
memory, so it is timed on the first rows and scaled up. On those, the two are compared bit for bit.
"""

import functools
import importlib
import time
from collections.abc import Callable
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import typer

import roundel as rd
from benchmarks.timing import Program, environment, time_in_turn

_NUMBERS = (((1,), (0,)), ((), ()))
_PEER_ROWS = 8
_TORCH_DTYPES = {
    "float32": "float32",
    "float16": "float16",
    "bfloat16": "bfloat16",
    "fp8_e4m3": "float8_e4m3fn",
    "e4m3-bias8-finite": "float8_e4m3fnuz",
}
_VOLTA, _HALF = "m8n8k4.f32.f16.f16.f32", "m16n8k16.f32.f16.f16.f32"


class Row(NamedTuple):
    format: str
    accumulator: str
    peer: tuple[str, ...] = ()
    """mmasim's module and class, and its architecture and instruction."""


ROWS = [
    Row("fp8_e4m3", "h100", ("nv_ptx", "WGMMA", "Hopper", "m64n8k32.f32.e4m3.e4m3")),
    Row("fp8_e4m3", "h100-promote128"),
    Row("fp8_e4m3", "ada", ("nv_ptx", "MMA", "Ada Lovelace", "m16n8k32.f32.e4m3.e4m3.f32")),
    Row(
        "fp8_e4m3",
        "b200",
        ("nv_ptx", "TCGen05MMA", "Blackwell", "m64n8k32.kind::f8f6f4.f32.e4m3.e4m3"),
    ),
    Row("mxfp8", "b200"),
    Row("nvfp4", "b200"),
    Row("float16", "v100", ("nv_ptx", "MMA", "Volta", _VOLTA)),
    Row("float16", "a100", ("nv_ptx", "MMA", "Ampere", _HALF)),
    Row("float16", "h100", ("nv_ptx", "MMA", "Hopper", _HALF)),
    Row("bfloat16", "h100", ("nv_ptx", "MMA", "Hopper", "m16n8k16.f32.bf16.bf16.f32")),
    Row("float32", "h100", ("nv_ptx", "MMA", "Hopper", "m16n8k8.f32.tf32.tf32.f32")),
    Row("int8-channel", "h100"),
    Row("float16", "mi100", ("amd", "MFMA", "CDNA1", "f32_16x16x16f16")),
    Row("float16", "mi250", ("amd", "MFMA", "CDNA2", "f32_16x16x16f16")),
    Row("bfloat16", "mi300", ("amd", "MFMA", "CDNA3", "f32_16x16x16_bf16")),
    Row("e4m3-bias8-finite", "mi300", ("amd", "MFMA", "CDNA3", "f32_16x16x32_fp8_fp8")),
    Row("fp8_e4m3", "e8m8-trunc-terms8-align13"),
    Row("fp8_e4m3", "bfloat16"),
]


def main(
    side: Annotated[int, typer.Option(min=64, help="All three lengths of the product.")] = 512,
    only: Annotated[str, typer.Option(help="Time the rows whose name has this in it.")] = "",
    rounds: int = 5,
) -> None:
    a, b = jax.random.normal(jax.random.key(0), (2, side, side))
    plain = Program(functools.partial(jnp.matmul, precision="highest"), a, b)
    print(environment("torch", "mmasim"))
    print(
        "| operands and sums | ms | times float32 | mmasim, ms | same bits |\n|---|---|---|---|---|"
    )
    for row in ROWS:
        if only not in (name := f"{row.format}@{row.accumulator}"):
            continue
        recipe = rd.Recipe.uniform(row.format).with_accumulator(row.accumulator)
        ours = Program(
            functools.partial(rd.dot_general, dimension_numbers=_NUMBERS, recipe=recipe), a, b
        )
        times = time_in_turn({"plain": plain, "ours": ours}, rounds)
        ms, ratio = times["ours"].least, times["ours"].least / times["plain"].least
        print(
            f"| `{name}` | {ms:.1f} | {ratio:.1f} | {_beside_peer(row, a, b, ours)} |", flush=True
        )


def _beside_peer(row: Row, a: jax.Array, b: jax.Array, ours: Callable[[], Any]) -> str:
    if not row.peer:
        return " | "
    try:
        torch, module = map(importlib.import_module, ("torch", f"mmasim.{row.peer[0]}"))
    except (ImportError, RuntimeError):  # It compiles an extension as it is imported.
        return "not run | "
    instruction = getattr(module, row.peer[1])(*row.peer[2:])
    dtype = getattr(torch, _TORCH_DTYPES[row.format])
    # Adding zero drops the sign of zero, which is NaN in AMD's FP8.
    rounded = (np.asarray(rd.quantize(x, row.format)) + 0 for x in (a[:_PEER_ROWS], b))
    left, right = (torch.from_numpy(x).to(dtype) for x in rounded)
    seconds = []
    for _ in range(2):
        began = time.perf_counter()
        theirs = instruction(left, right, torch.zeros(_PEER_ROWS, b.shape[1])).numpy()
        seconds.append(time.perf_counter() - began)
    same = np.mean(theirs.view("u4") == np.asarray(ours())[:_PEER_ROWS].view("u4"))
    return f"{1e3 * min(seconds) * len(a) / _PEER_ROWS:,.0f} | {same:.2%}"


if __name__ == "__main__":
    typer.run(main)
