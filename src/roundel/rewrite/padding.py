"""Whether a recipe minds the zeros that fill each expert's window in a ragged dot.

A maximum does not, but a mean over tokens does. Of a function or a user's format nothing is known,
so it is tried on a sample, with and without zeros.
"""

import functools
from concurrent.futures import ThreadPoolExecutor
from typing import NamedTuple

import jax
import numpy as np

from roundel.arrays.quantize import FunctionQuantizer, Quantizer
from roundel.formats.elements import FixedPoint, Float
from roundel.formats.scaled import ScaledFormat
from roundel.ops.bilinear import FORWARD, WEIGHT_GRAD
from roundel.ops.placing import maker, placed
from roundel.ops.recipe import Recipe
from roundel.ops.stateful import LearnedStep, StatefulQuantizer
from roundel.ops.unbiased import Eden, Headroom
from roundel.rewrite.sites import Site


class _Effect(NamedTuple):
    """What padding does under one quantizer."""

    moves_tokens: bool = False
    moves_zeros: bool = False


def harm(recipe: Recipe, site: Site) -> str | None:
    """How padding would change the numbers of a forward site, as the end of a sentence."""
    input, weight, result = zip(site.one_expert.shapes, site.token_axes, strict=True)
    arrays = input, weight, result, weight, result, input
    uses = [use for i, spec in enumerate(recipe.passes) for use in placed(site.operation, i, spec)]
    effects = [_effect(use.quantizer, *arrays[use.stream]) for use in uses]
    if any(effect.moves_tokens for effect in effects):
        return (
            "and they would change how this recipe rounds the tokens, as in a mean over them. "
            "Take such scales for each token, or from a maximum."
        )
    summing = FORWARD if site.token_axes[-1] is None else WEIGHT_GRAD
    if all(effects[maker(recipe, 2 * summing + side)].moves_zeros for side in (0, 1)):
        return (
            "and this recipe rounds zero to something else in both operands of a sum over tokens. "
            "Give one of them a format with a zero."
        )
    return None


@functools.lru_cache(maxsize=256)
def _effect(quantizer: Quantizer | None, shape: tuple[int, ...], axis: int | None) -> _Effect:
    """For an operand whose tokens lie along `axis`."""
    if isinstance(quantizer, LearnedStep):
        return _Effect(moves_zeros=quantizer.bits == 2)
    if quantizer is None or axis is None or _is_known_harmless(quantizer):
        return _Effect()
    # A new thread is outside the caller's trace and mesh. Inside shard_map, nothing can run.
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(_tried, quantizer, shape, axis).result()


def _tried(quantizer: Quantizer, shape: tuple[int, ...], axis: int) -> _Effect:
    # A format must meet a block that is partly filled, but a function may need whole ones.
    tokens = 128 if isinstance(quantizer, FunctionQuantizer) else 37
    sample = np.random.default_rng(0).standard_normal((tokens, *np.delete(shape, axis)), "float32")
    sample[0] = 0

    def rounded(x: np.ndarray, seed: int) -> np.ndarray:
        values = quantizer(np.moveaxis(x, 0, axis), jax.random.key(seed))
        return np.moveaxis(np.asarray(values), axis, 0)

    alone, padded = rounded(sample, 0), rounded(np.concatenate([sample, np.zeros_like(sample)]), 0)
    # Another shape may get other noise, so a change counts only beyond what another key makes.
    change, noise = (np.linalg.norm(x - alone) for x in (padded[:tokens], rounded(sample, 1)))
    moves_tokens = change > 2 * noise + 1e-3 * np.linalg.norm(alone)
    return _Effect(bool(moves_tokens), bool(padded[0].any() or padded[-1].any()))


def _is_known_harmless(quantizer: Quantizer) -> bool:
    """Whether it keeps zero, and takes its scales from extremes."""
    if isinstance(quantizer, StatefulQuantizer):
        return True
    if type(quantizer) not in (Quantizer, Eden, Headroom):
        return False
    format = quantizer.format
    if isinstance(format, ScaledFormat):
        return format.scaling.fits_range and isinstance(format.element, FixedPoint | Float)
    return isinstance(format, FixedPoint | Float)
