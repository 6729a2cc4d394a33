"""Timing for every benchmark: rivals run in turn, after a first call that is reported apart."""

import dataclasses
import os
import platform
import time
from collections.abc import Callable, Mapping
from importlib import metadata
from typing import Any

import jax


@dataclasses.dataclass(frozen=True)
class Timing:
    """Milliseconds: the first call, which compiles, and the least of the later ones."""

    first_call: float
    least: float


def time_in_turn(work: Mapping[str, Callable[[], Any]], rounds: int = 7) -> dict[str, Timing]:
    """Time each function once a round, so that a noisy spell of the machine falls on all alike."""
    runs: dict[str, list[float]] = {name: [] for name in work}
    for _ in range(rounds + 1):
        for name, function in work.items():
            start = time.perf_counter()
            jax.block_until_ready(function())
            runs[name].append(1e3 * (time.perf_counter() - start))
    return {name: Timing(times[0], min(times[1:])) for name, times in runs.items()}


def stepper(step: Callable[..., Any], carry: Any, *constants: Any) -> Callable[[], Any]:
    """Jit `carry = step(carry, *constants)` with the carry donated; each call takes one step."""
    jitted = jax.jit(step, donate_argnums=0)
    carry = jax.tree.map(jax.numpy.copy, carry)

    def advance() -> Any:
        nonlocal carry
        carry = jitted(carry, *constants)
        return carry

    return advance


def environment(*packages: str) -> dict[str, Any]:
    """What a reader needs to place a figure."""
    return {
        "device": jax.devices()[0].device_kind,
        "machine": platform.machine(),
        "cores": os.cpu_count(),
        "allocator": {name: value for name, value in os.environ.items() if "MALLOC_" in name},
        "versions": {name: metadata.version(name) for name in ("jax", *packages)},
    }
