"""Solving a block's layers in the order in which they run, each on what those before it give."""

from collections.abc import Callable, Iterable

import jax
import numpy as np
from jaxtyping import Array

from roundel.arrays.qarray import decode
from roundel.learned import solver
from roundel.learned.aiming import Aim, Kind, residual_layer
from roundel.learned.block import Flat
from roundel.learned.descent import every_layer, stored
from roundel.learned.fit import Fit
from roundel.learned.hessians import Hessians, hessian_of
from roundel.learned.layers import Layer
from roundel.learned.probe import Sensitivity
from roundel.learned.samples import Samples
from roundel.learned.solver import Problem, Solution
from roundel.learned.taps import Sums, add_to


def solve_in_turn(
    fit: Fit,
    params: Flat,
    batches: Callable[[bool], Iterable[Samples]],
    found: Sensitivity,
    key: Array,
    is_relative: bool,
    largest: float | None,
) -> dict[str, Solution]:
    """Each weight's solution.

    `batches(is_closing)` gives all samples, with targets as `Aim` takes them: the float model's
    outputs for a closing layer, and its inputs for any other.

    A layer that cannot be aimed, as in a loop or among experts, keeps to its own float weight and
    to the float model's Hessian. Those are solved first, and the closing layers last.
    """
    groups: dict[str, list[Layer]] = {}  # Layers that read one input have one Hessian.
    for layer in fit.layers:
        if layer.name not in found.closing:
            groups.setdefault(layer.shares_with or layer.name, []).append(layer)
    solved: dict[str, Solution] = {}

    def token_weights(group: list[Layer]) -> np.ndarray:
        return np.mean([found.token_weights[layer.name] for layer in group], 0)

    def solve(layer: Layer, sums: dict[str, Array] | None) -> None:
        problem = Problem()
        if sums is not None:
            fisher, damping = found.fisher.get(layer.name), found.damping.get(layer.name)
            aim = sums.get("misses"), sums.get("drift")
            problem = Problem(hessian_of(layer, sums), fisher, damping, *aim)
        problem = jax.device_get(problem)  # It may be spread over devices.
        solved[layer.name] = solver.solve(
            layer,
            params[layer.name],
            problem,
            largest=largest,
            steps=fit.config.solver_steps,
            precision=fit.precision,
        )

    def summed(of_batch: Callable[[Samples], Sums], is_closing: bool = False) -> Sums:
        sums: Sums = {}
        for batch in batches(is_closing):
            add_to(sums, of_batch(batch))
        return sums

    def solve_aimed(group: list[Layer], aim: Aim) -> None:
        so_far, first = decode(jax.device_put(params | stored(solved))), aim.layer.name
        weights, is_closing = token_weights(group), aim.kind == "closing"
        sums = summed(lambda batch: aim.of_batch(params, so_far, batch, weights, key), is_closing)
        for layer in group:
            solve(layer, sums[first])

    aimed = [group for group in groups.values() if group[0].tokens and group[0].is_inline]
    others = [group for group in groups.values() if group not in aimed]
    if others:
        hessians = Hessians(fit.block.in_float, tuple(x[0] for x in others), fit.precision)
        weights = {group[0].name: token_weights(group) for group in others if group[0].tokens}
        sums = summed(lambda batch: hessians.of_batch(params, _in_float(batch), weights))
        for group in others:
            for layer in group:
                solve(layer, sums[group[0].name])
    for layer in every_layer(fit):
        if layer not in fit.layers:
            solve(layer, None)

    inline = [layer for group in aimed for layer in group]
    example = next(iter(batches(False)))
    residual = inline and residual_layer(fit.block.in_float, inline, params, example)
    for group in aimed:
        is_residual = [layer.name for layer in group] == [residual]
        kind: Kind = "residual" if is_residual else "inner"
        solve_aimed(group, Aim(fit.block, group[0], kind, fit.precision, is_relative))
    for layer in fit.layers:
        if layer.name in found.closing:
            solve_aimed([layer], Aim(fit.block, layer, "closing", fit.precision, is_relative))
    return {weight.name: solved[weight.name] for weight in fit.weights}


def _in_float(batch: Samples) -> Samples:
    return batch._replace(inputs=batch.targets, targets=None)
