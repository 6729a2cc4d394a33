"""Hold roundel's programs to their targets, by a compiler's account of their traffic.

`make bench-compilers` runs this for a TPU v5e and an H100, and `compilers_page` writes the table.
"""

import dataclasses
import functools
import json
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
import typer

import roundel as rd
from benchmarks import accounts, rounding_programs
from benchmarks.accounts import Account, account
from roundel.train.arms import Arm
from roundel.train.experiment import DEFAULT_STEPS, default_config
from roundel.train.model import CONTEXT, Transformer

VERSION = 1
SIDE = 4096
LOCAL = ("bfp8-t32x32", "hbfp8", "bfp8", "mxfp8_e4m3", "mxfp4", "int4-g64", "int4-g64-asym")
GLOBAL = ("nvfp4", "int8-channel", "fp8_e4m3-scaled")
PRESETS = ("mxfp8", "mxfp6", "mxfp4", "nvfp4", "fp8", "int8", "fixed-point", "weights-only")
QUICK = ("bfp8-t32x32, stochastic", "mxfp4", "nvfp4", "with_shadow", "bfp_shadow", "quantize_state")
_HALF_OF_212 = 106


class Work(NamedTuple):
    name: str
    measure: Callable[[], Account]
    limit: Callable[[], Account] | None = None
    """What its traffic is divided by. Without one, it only has to compile."""
    tpu: float | None = None
    cuda: float | None = None
    cuda_kernels: int | None = None


def main(
    out: Annotated[Path | None, typer.Option(help="Write the accounts here, as JSON.")] = None,
    quick: Annotated[bool, typer.Option(help="Only the small set that CI compiles.")] = False,
) -> None:
    """Exit with 1 if a target is missed."""
    platform, rows = accounts.platform(), {}
    with accounts.as_on_the_device():
        for work in all_work():
            if not quick or work.name in QUICK:
                rows[work.name] = row = _judged(work, platform)
                print(platform, work.name, json.dumps(row), flush=True)
    if out:
        run = {"version": VERSION, "platform": platform, "jax": jax.__version__, "work": rows}
        out.write_text(json.dumps(run, indent=1) + "\n")
    if missed := [name for name, row in rows.items() if not row["met"]]:
        raise SystemExit(f"Past their targets: {'; '.join(missed)}.")


def _judged(work: Work, platform: str) -> dict[str, Any]:
    own, target = work.measure(), getattr(work, platform)
    ratio = own.traffic / work.limit().traffic if work.limit else None
    most = work.cuda_kernels if platform == "cuda" else None
    met = target is None or (
        ratio <= target and not own.loops and own.kernels <= (most or own.kernels)
    )
    return {
        "ratio": ratio,
        "target": target,
        "most_kernels": most,
        "met": met,
    } | dataclasses.asdict(own)


def all_work() -> Iterator[Work]:
    for format in (*LOCAL, *GLOBAL):
        targets = (1.1, 1.7, 4) if format in LOCAL else (1.7, 1.7)
        yield Work(format, functools.partial(_quantizer, format), _multiply, *targets)
    local = functools.partial(Work, limit=_multiply, tpu=1.1, cuda=1.7, cuda_kernels=4)
    yield local(
        "bfp8-t32x32, stochastic", lambda: _quantizer("bfp8-t32x32", rounding=rd.stochastic)
    )
    yield local("mxfp4, along axis 0", lambda: _quantizer("mxfp4", axis=0))
    yield local("mxfp4, ragged", lambda: _quantizer("mxfp4", _array(SIDE - 3, SIDE + 3)))
    for dtype in ("bfloat16", "float16"):
        x = _array(SIDE, SIDE, dtype=dtype)
        measure, limit = (
            functools.partial(_quantizer, "mxfp4", x),
            functools.partial(_multiply, dtype),
        )
        yield Work(f"mxfp4, of {dtype}", measure, limit, *(1.1, 1.7, 4) * (dtype == "bfloat16"))
    encode = functools.partial(rd.encode, format="int3-g64")
    yield Work("encode to int3-g64", lambda: account(encode, _array(SIDE, SIDE)), _multiply)

    chain = optax.chain(rd.bfp_shadow(), _ADAM)
    yield Work("with_shadow", lambda: _optimizer(_SHADOWED), _adam, 1.5, 1.5)
    yield Work("quantize_state", lambda: _optimizer(rd.quantize_state(_ADAM)), _adam, 1.5, 1.5)
    yield Work("bfp_shadow", lambda: _optimizer(chain, narrows=True), _adam, 1.7, 1.7)

    hbfp = functools.partial(_whole_step, "hbfp8", _SHADOWED)
    yield Work("whole step, hbfp8", hbfp, _whole_step, 1.6, 1.4, _HALF_OF_212)
    for name in PRESETS:
        yield Work(f"whole step, {name}", functools.partial(_whole_step, name), _whole_step, 2, 2)
    yield Work("roundel train, hbfp8", lambda: _train("hbfp8"), lambda: _train("float32"))
    for name, (function, arguments) in rounding_programs.programs().items():
        yield Work(name, functools.partial(account, function, *arguments))


def _array(*shape: int, dtype: Any = jnp.float32) -> jax.ShapeDtypeStruct:
    return jax.ShapeDtypeStruct(shape, dtype)


_KEY = _array(2, dtype=jnp.uint32)
_ADAM = optax.adam(1e-4)
_SHADOWED = rd.with_shadow(_ADAM, "bfp8-t32x32", "bfp16-t32x32")


@functools.cache
def _multiply(dtype: str = "float32") -> Account:
    return account(lambda x: 1.5 * x, _array(SIDE, SIDE, dtype=dtype))


def _quantizer(format: str, x: Any = None, **options: Any) -> Account:
    def quantize(x: jax.Array, key: jax.Array) -> jax.Array:
        return rd.quantize(x, format, key=key, **options)

    return account(quantize, x or _array(SIDE, SIDE), _KEY)


def _step(tx: Any, gradient: Callable[..., Any], params: Any, *data: Any) -> Account:
    def step(params: Any, state: Any, *data: Any) -> Any:
        updates, state = tx.update(gradient(params, state, *data), state, params)
        return optax.apply_updates(params, updates), state

    return account(step, params, jax.eval_shape(tx.init, params), *data, donate=(0, 1))


def _optimizer(tx: Any, narrows: bool = False) -> Account:
    def gradient(params: jax.Array, state: Any, given: jax.Array) -> jax.Array:
        return given * rd.narrow_params(params, state) if narrows else given

    return _step(tx, gradient, _array(SIDE, SIDE), _array(SIDE, SIDE))


@functools.cache
def _adam() -> Account:
    return _optimizer(_ADAM)


def _gradient_of(loss: Callable[..., jax.Array], recipe: Any) -> Callable[..., Any]:
    if recipe is None:
        return lambda params, _, x, key: jax.grad(loss)(params, x)
    gradient = jax.grad(rd.quantize_matmuls(loss, recipe))
    return lambda params, _, x, key: gradient(params, x, rounding_key=key)


@functools.cache
def _whole_step(recipe: str | None = None, tx: Any = _ADAM) -> Account:
    def loss(params: Any, x: jax.Array) -> jax.Array:
        for up, down in params:
            x = x + jax.nn.relu(x @ up) @ down
        return jnp.mean(x * x)

    params = [(_array(2048, 8192), _array(8192, 2048))] * 2
    return _step(tx, _gradient_of(loss, recipe), params, _array(8192, 2048), _KEY)


def _train(name: str) -> Account:
    """The command's model, recipe and optimizer, at its default batch size."""
    model, arm, batch = Transformer(), Arm.parse(name), _array(16, CONTEXT + 1, dtype=jnp.uint8)
    params = jax.eval_shape(model.init, _KEY, _array(1, CONTEXT, dtype=jnp.int32))["params"]
    gradient = _gradient_of(lambda params, x: model.losses(params, x).mean(), arm.recipe)
    return _step(arm.optimizer(default_config(DEFAULT_STEPS), 0), gradient, params, batch, _KEY)


if __name__ == "__main__":
    typer.run(main)
