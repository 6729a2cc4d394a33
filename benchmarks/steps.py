"""Optimizer steps and whole training steps, beside float32 and beside the peers."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import optax
import qwix
import torch

import roundel as rd
from benchmarks.timing import Timing, stepper, time_in_turn
from torch_bridge import reference

SIDE = 4096
BATCH, WIDTH, HIDDEN, BLOCKS = 2048, 512, 2048, 4
NARROW, WIDE = rd.BFP(7, (32, 32)), rd.BFP(15, (32, 32))


def measure() -> Iterator[tuple[str, dict[str, Timing]]]:
    """The float32 JAX version of each piece of work is its "limit"."""
    yield "Adam step", time_in_turn(_optimizer_steps())
    yield "whole step", time_in_turn(_training_steps(), rounds=5)


def _optimizer_steps() -> dict[str, Callable[[], Any]]:
    weights, grads = jax.random.normal(jax.random.key(0), (2, SIDE, SIDE))

    def jax_step(tx: optax.GradientTransformation) -> Callable[[], Any]:
        return stepper(functools.partial(_apply, tx), (weights, tx.init(weights)), grads)

    chained = optax.chain(rd.bfp_shadow(), optax.adam(1e-3))

    def chained_step(carry: Any, grads: jax.Array) -> Any:
        params, state = _apply(chained, carry[:2], grads)
        return params, state, rd.narrow_params(params, state)

    state = chained.init(weights)
    parameter = torch.nn.Parameter(torch.randn(SIDE, SIDE))
    parameter.grad = torch.randn(SIDE, SIDE)
    return {
        "limit": jax_step(optax.adam(1e-3)),
        "with_shadow": jax_step(rd.with_shadow(optax.adam(1e-3), NARROW, WIDE)),
        "bfp_shadow and narrow_params": stepper(
            chained_step, (weights, state, rd.narrow_params(weights, state)), grads
        ),
        "HBFP in torch": _torch_shadow(torch.optim.Adam([parameter])).step,
    }


def _apply(tx: optax.GradientTransformation, carry: Any, grads: Any) -> Any:
    params, state = carry
    updates, state = tx.update(grads, state, params)
    return optax.apply_updates(params, updates), state


class _ResidualMlps(nn.Module):
    @nn.compact
    def __call__(self, x: jax.Array) -> jax.Array:
        for _ in range(BLOCKS):
            hidden = nn.relu(nn.Dense(HIDDEN)(x))
            x = x + nn.Dense(WIDTH)(hidden)
        return x


def _training_steps() -> dict[str, Callable[[], Any]]:
    key, model, adam = jax.random.key(0), _ResidualMlps(), optax.adam(1e-4)
    x, target = jax.random.normal(key, (2, BATCH, WIDTH))
    params = model.init(key, x)

    def jax_step(apply: Callable[..., jax.Array], tx: Any = adam) -> Callable[[], Any]:
        def step(carry: Any, x: jax.Array, target: jax.Array, key: jax.Array) -> Any:
            grads = jax.grad(lambda p: jnp.mean((apply(p, x, key) - target) ** 2))(carry[0])
            return _apply(tx, carry, grads)

        return stepper(step, (params, tx.init(params)), x, target, key)

    def under(recipe: rd.Recipe) -> Callable[..., jax.Array]:
        quantized = rd.quantize_matmuls(model.apply, recipe)
        return lambda params, x, key: quantized(params, x, rounding_key=key)

    rule = qwix.QtRule(weight_qtype="int8", act_qtype="int8", bwd_qtype="int8")
    qwix_model = qwix.quantize_model(model, qwix.QtProvider([rule]))
    hbfp_linear = functools.partial(reference.HBFPLinear, tile=32, rounding=reference.stochastic)
    return {
        "limit": jax_step(lambda params, x, _: model.apply(params, x)),
        "HBFP8": jax_step(under(rd.Recipe.hbfp()), rd.with_shadow(adam, NARROW, WIDE)),
        "HBFP in torch": _torch_step(hbfp_linear, _torch_shadow),
        "float32 in torch": _torch_step(torch.nn.Linear, lambda optimizer: optimizer),
        "int8": jax_step(under(rd.Recipe.int8())),
        "int8 in Qwix": jax_step(lambda params, x, _: qwix_model.apply(params, x)),
    }


def _torch_shadow(optimizer: torch.optim.Optimizer) -> reference.ShadowOptimizer:
    hbfp = functools.partial(reference.hbfp, tile=32, rounding=reference.stochastic)
    return reference.ShadowOptimizer(optimizer, lambda w: hbfp(w, 7), lambda w: hbfp(w, 15))


def _torch_step(linear: Callable[..., Any], wrap: Callable[..., Any]) -> Callable[[], None]:
    blocks = torch.nn.ModuleList(
        torch.nn.Sequential(linear(WIDTH, HIDDEN), torch.nn.ReLU(), linear(HIDDEN, WIDTH))
        for _ in range(BLOCKS)
    )
    optimizer = wrap(torch.optim.Adam(blocks.parameters(), 1e-4))
    inputs, target = torch.randn(2, BATCH, WIDTH)

    def step() -> None:
        optimizer.zero_grad()
        x = inputs
        for block in blocks:
            x = x + block(x)
        torch.nn.functional.mse_loss(x, target).backward()
        optimizer.step()

    return step
