"""The parts of `make device-check` that are no command of their own."""

import json
import platform
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import jax
import numpy as np
import typer

import roundel as rd
from benchmarks import timing
from benchmarks.rounding_programs import FORMAT, block, block_shapes
from roundel.learned import solver
from roundel.learned.layers import Layer
from roundel.learned.weights import Weight

app = typer.Typer(pretty_exceptions_enable=False)


@app.command()
def environment(out: Path) -> None:
    """The device, its memory, and the packages' versions."""
    facts = timing.environment("flax", "optax", "torch", "transformers")
    facts["versions"]["python"] = platform.python_version()
    memory = (jax.devices()[0].memory_stats() or {}).get("bytes_limit", 0)
    out.write_text(json.dumps(facts | {"memory_bytes": memory}))


@app.command()
def rounding(out: Path, width: int = 1024) -> None:
    """Learn a random block's rounding, and solve a random layer's. Each must beat nearest."""
    results: dict[str, Any] = {}
    for name, work in {"learn_rounding": _learn, "solver": _solve}.items():
        start = time.perf_counter()
        ratio = work(np.random.default_rng(0), width)
        results[name] = {"error_over_nearest": ratio, "seconds": time.perf_counter() - start}
        out.write_text(json.dumps({"width": width, "format": str(FORMAT), "methods": results}))
    if not all(result["error_over_nearest"] < 1 for result in results.values()):
        raise SystemExit(f"No better than nearest rounding: {results}")


def _learn(random: np.random.Generator, width: int) -> float:
    """By the squared error on held-out inputs."""
    params = {
        name: random.standard_normal(shape, np.float32) / shape[0] ** 0.5
        for name, shape in block_shapes(width).items()
    }
    inputs, held_out = _correlated(random, 2, 64, width // 4, width)
    exact = _in_float32(block)
    targets, key = exact(params, inputs), jax.random.key(0)
    config = rd.RoundingConfig(steps=50, start="gptq")
    learned, _ = rd.learn_rounding(block, params, inputs, targets, FORMAT, key=key, config=config)

    def error(weights: Any) -> float:
        return float(np.square(exact(weights, held_out) - exact(params, held_out)).sum())

    nearest = jax.jit(lambda w: rd.quantize(w, FORMAT, axis=0))
    return error(jax.jit(rd.decode)(learned)) / error(jax.tree.map(nearest, params))


def _solve(random: np.random.Generator, width: int) -> float:
    """By the cost that the solver lowers, tr(Dᵀ H D G)."""
    leaf = random.standard_normal((width, width), np.float32)
    hessian, fisher = (x.T @ x for x in (_correlated(random, 4 * width, width) for _ in range(2)))
    weight = Weight("", leaf.shape, leaf.dtype, FORMAT, axis=0, contracted=(0,))

    def cost(stored: rd.QArray) -> float:
        error = np.float64(jax.jit(rd.decode)(stored)) - leaf
        return float((error * (hessian @ error @ fisher)).sum())

    problem = solver.Problem(hessian, fisher, 0.1)
    solved = solver.solve(Layer(weight, (0,)), leaf, problem, steps=40, precision="bfloat16")
    return cost(solved.stored) / cost(solver.nearest(weight, leaf).stored)


def _correlated(random: np.random.Generator, *shape: int) -> np.ndarray:
    """Features that depend on each other, without which nearest rounding is already the best."""
    strengths = 1 / np.arange(1, shape[-1] + 1, dtype=np.float32)[:, None]
    mixing = random.standard_normal((shape[-1], shape[-1]), np.float32) * strengths
    return random.standard_normal(shape, np.float32) @ mixing


def _in_float32(function: Callable[..., jax.Array]) -> Callable[..., np.ndarray]:
    jitted = jax.jit(function)

    def run(*args: Any) -> np.ndarray:
        with jax.default_matmul_precision("highest"):
            return np.asarray(jitted(*args))

    return run


if __name__ == "__main__":
    app()
