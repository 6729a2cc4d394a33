"""Optimizer steps and whole training steps. The "limit" of each is its float32 JAX version."""

import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax

import roundel as rd
from benchmarks.quantizers import gaussian
from benchmarks.speed_peers import finished, torch_device
from benchmarks.timing import Program, Results, stepper, time_in_turn, time_with_peers

BLOCKS = 4
LEAF_SHAPES = ((64, 64), (64,), (64, 128), (128,), (3, 3, 16, 16), (48, 50))
NARROW, WIDE = rd.BFP(7, (32, 32)), rd.BFP(15, (32, 32))


def beside_peers(side: int) -> Iterator[tuple[str, Results]]:
    """Adam on one square array; then residual MLPs, with `side / 2` samples and hidden units."""
    yield "Adam step", _optimizer_steps(gaussian(side, side))
    yield "whole step", _training_steps(batch=side // 2, width=side // 8, hidden=side // 2)


def growth(side: int) -> Iterator[tuple[str, Results]]:
    """`with_shadow` on the array ("once") and on one with ten times the rows ("tenfold")."""
    x, tx = gaussian(side, side), _shadowed(optax.adam(1e-3))
    work = {"once": _step_of(tx, x), "tenfold": _step_of(tx, jnp.tile(x, (10, 1)))}
    yield "with_shadow", {**time_in_turn(work, 4)}


def small_leaves(count: int) -> Iterator[tuple[str, Results]]:
    """Adam on a tree of `count` small leaves, and on one of a tenth as many."""
    for leaves in (count // 10, count):
        tree = [gaussian(*s) for s in itertools.islice(itertools.cycle(LEAF_SHAPES), leaves)]
        optimizers = {"limit": optax.adam(1e-3), "with_shadow": _shadowed(optax.adam(1e-3))}
        work = {name: _step_of(tx, tree) for name, tx in optimizers.items()}
        yield str(leaves), {**time_in_turn(work)}


def deep_model(layers: int = 30) -> Iterator[tuple[str, Results]]:
    """The gradient of a narrow transformer from the bridge, for the sake of its first call."""
    import torch

    import torch_bridge

    layer = functools.partial(torch.nn.TransformerEncoderLayer, 128, 4, 512, 0, batch_first=True)
    module = torch.nn.Sequential(*(layer() for _ in range(layers)))
    apply, params = torch_bridge.module_to_jax(module, (torch.randn(2, 64, 128),))

    def loss(params: Any, x: jax.Array) -> jax.Array:
        return jnp.mean(apply(params, x) ** 2)

    def under_hbfp(params: Any, x: jax.Array, key: jax.Array) -> Any:
        return jax.grad(rd.quantize_matmuls(loss, "hbfp8"))(params, x, rounding_key=key)

    x, key = gaussian(2, 64, 128), jax.random.key(0)
    work = {
        "limit": Program(jax.grad(loss), params, x),
        "HBFP8": Program(under_hbfp, params, x, key),
    }
    yield f"{layers} layers", {**time_in_turn(work, 3)}


def _shadowed(tx: optax.GradientTransformation) -> optax.GradientTransformation:
    return rd.with_shadow(tx, NARROW, WIDE)


def _apply(tx: optax.GradientTransformation, carry: Any, grads: Any) -> Any:
    params, state = carry
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


def _step_of(tx: optax.GradientTransformation, weights: Any) -> Program:
    """The weights' first values serve as gradients."""
    return stepper(functools.partial(_apply, tx), (weights, tx.init(weights)), weights)


def _optimizer_steps(weights: jax.Array) -> Results:
    chained = optax.chain(rd.bfp_shadow(), optax.adam(1e-3))

    def chained_step(carry: Any, grads: jax.Array) -> Any:
        params, state = _apply(chained, carry[:2], grads)
        return params, state, rd.narrow_params(params, state)

    def in_torch() -> Callable[[], Any]:
        import torch

        parameter = torch.nn.Parameter(torch.randn(weights.shape, device=torch_device()))
        parameter.grad = torch.randn_like(parameter)
        return finished(_torch_shadow(torch.optim.Adam([parameter])).step)

    state = chained.init(weights)
    ours = {
        "limit": _step_of(optax.adam(1e-3), weights),
        "with_shadow": _step_of(_shadowed(optax.adam(1e-3)), weights),
        "bfp_shadow and narrow_params": stepper(
            chained_step, (weights, state, rd.narrow_params(weights, state)), weights
        ),
    }
    return time_with_peers(ours, {"HBFP in torch": in_torch}, rounds=9, patience_ms=1000)


class ResidualMlps(nn.Module):
    hidden: int

    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(BLOCKS):
            hidden = nn.relu(nn.Dense(self.hidden)(x))
            x = x + nn.Dense(x.shape[-1])(hidden)
        return x


def _training_steps(batch: int, width: int, hidden: int) -> Results:
    key, model, adam = jax.random.key(0), ResidualMlps(hidden), optax.adam(1e-4)
    x, target = gaussian(2, batch, width)
    params = model.init(key, x[:1])

    def jax_step(apply: Callable[..., jax.Array], tx: Any = adam) -> Program:
        def step(carry: Any, x: jax.Array, target: jax.Array, key: jax.Array) -> Any:
            grads = jax.grad(lambda p: jnp.mean((apply(p, x, key) - target) ** 2))(carry[0])
            return _apply(tx, carry, grads)

        return stepper(step, (params, tx.init(params)), x, target, key)

    def in_float32(params: Any, x: jax.Array, _: jax.Array) -> Any:
        # Left to itself, an accelerator would multiply in TF32 or bfloat16.
        with jax.default_matmul_precision("highest"):
            return model.apply(params, x)

    def in_bfloat16(params: Any, x: jax.Array, _: jax.Array) -> Any:
        return model.apply(*optax.tree.cast((params, x), jnp.bfloat16))

    def under(recipe: rd.Recipe) -> Callable[..., jax.Array]:
        quantized = rd.quantize_matmuls(model.apply, recipe)
        return lambda params, x, key: quantized(params, x, rounding_key=key)

    def in_qwix() -> Program:
        import qwix

        rule = qwix.QtRule(weight_qtype="int8", act_qtype="int8", bwd_qtype="int8")
        quantized = qwix.quantize_model(model, qwix.QtProvider([rule]))
        return jax_step(lambda params, x, _: quantized.apply(params, x))

    ours = {
        "limit": jax_step(in_float32),
        "bfloat16": jax_step(in_bfloat16),
        "HBFP8": jax_step(under(rd.Recipe.hbfp()), _shadowed(adam)),
        "int8": jax_step(under(rd.Recipe.int8())),
    }
    peers = {
        "int8 in Qwix": in_qwix,
        "float32 in torch": functools.partial(_torch_step, batch, width, hidden, hbfp=False),
        "HBFP in torch": functools.partial(_torch_step, batch, width, hidden, hbfp=True),
    }
    return time_with_peers(ours, peers, rounds=3)


def _torch_shadow(optimizer: Any) -> Any:
    from torch_bridge import reference

    hbfp = functools.partial(reference.hbfp, tile=32, rounding=reference.stochastic)
    return reference.ShadowOptimizer(optimizer, lambda w: hbfp(w, 7), lambda w: hbfp(w, 15))


def _torch_step(batch: int, width: int, hidden: int, hbfp: bool) -> Callable[[], None]:
    import torch

    from torch_bridge import reference

    hbfp_linear = functools.partial(reference.HBFPLinear, tile=32, rounding=reference.stochastic)
    linear: Any = hbfp_linear if hbfp else torch.nn.Linear
    blocks = torch.nn.ModuleList(
        torch.nn.Sequential(linear(width, hidden), torch.nn.ReLU(), linear(hidden, width))
        for _ in range(BLOCKS)
    ).to(torch_device())
    adam = torch.optim.Adam(blocks.parameters(), 1e-4)
    optimizer = _torch_shadow(adam) if hbfp else adam
    inputs, target = torch.randn(2, batch, width, device=torch_device())

    def step() -> None:
        optimizer.zero_grad()
        x = inputs
        for block in blocks:
            x = x + block(x)
        torch.nn.functional.mse_loss(x, target).backward()
        optimizer.step()

    return finished(step)
