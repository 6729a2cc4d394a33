"""A tuning step's matmuls and convolutions: operands of a chosen precision, summed in float32."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core.primitives import conv_general_dilated_p
from jaxtyping import Array

from roundel.arrays.grid import Snapped
from roundel.arrays.quantize import Quantizer
from roundel.ops.dot import Dot
from roundel.ops.hardware import CPU_HAS_BFLOAT16
from roundel.ops.product import WEIGHT_GRAD, open_product, precision_for
from roundel.ops.recipe import Pass
from roundel.rewrite.interpreter import Product, bind
from roundel.rewrite.matmuls import replace_matmuls
from roundel.rewrite.sites import Site, is_plain_product


@functools.cache
def device_precision() -> str:
    """The fastest type for products that keeps float32's range, on the default device."""
    device = jax.devices()[0]
    if device.platform == "cpu":
        native = CPU_HAS_BFLOAT16
    else:  # NVIDIA's GPUs have bfloat16 from capability 8.0; others state none, or no number.
        major = str(getattr(device, "compute_capability", "")).partition(".")[0]
        native = not major.isdecimal() or int(major) >= 8
    return "bfloat16" if native else "float32"


def with_fast_convolutions(function: Callable[[], Any]) -> Any:
    """`function()`, with each convolution in the one layout for which a CPU has a fast kernel.

    XLA sees to that itself, but not inside a loop, where any other layout is many times slower.
    """

    def choose(site: Site) -> Product | None:
        is_convolution = site.eqn.primitive is conv_general_dilated_p
        return functools.partial(_channels_last, site.eqn.params) if is_convolution else None

    if jax.default_backend() != "cpu":
        return function()
    return replace_matmuls(lambda _: function(), choose)(None)


def _channels_last(settings: Any, lhs: Array, rhs: Array, key: Any) -> Array:
    inputs, kernel, outputs = settings["dimension_numbers"]
    last = lhs.ndim - 1
    spec = (0, last, *range(1, last))
    numbers = lax.ConvDimensionNumbers(spec, (last, last - 1, *range(last - 1)), spec)
    lhs = lhs.transpose(inputs[0], *inputs[2:], inputs[1])
    rhs = rhs.transpose(*kernel[2:], kernel[1], kernel[0])
    # The barriers keep XLA from folding the transposes back in.
    operands = lax.optimization_barrier((lhs, rhs))
    result = conv_general_dilated_p.bind(*operands, **settings | {"dimension_numbers": numbers})
    return jnp.moveaxis(lax.optimization_barrier(result), spec, outputs)


def at_own_precision(site: Site, lhs: Array, rhs: Array, key: Any = None) -> Array:
    """The site's product as it was written, but with float32 operands taken in full.

    Where a product names no precision, a GPU rounds them to TF32, and a TPU to bfloat16.
    """
    eqn = site.eqn
    is_float32 = jnp.float32 in (jnp.result_type(lhs), jnp.result_type(rhs))
    if is_float32 and is_plain_product(eqn) and eqn.params["precision"] is None:
        eqn = eqn.replace(params=eqn.params | {"precision": (lax.Precision.HIGHEST,) * 2})
    return bind(eqn, lhs, rhs)[0]


def in_precision(site: Site, dtype: str, lhs: Array, rhs: Array, key: Any) -> Array:
    """The site's product, with operands in `dtype` in all three passes."""
    input, weight = (x.astype(jnp.float32) for x in site.ordered((lhs, rhs)))
    operation = site.operation
    if isinstance(operation, Dot) and jax.default_backend() == "cpu":
        operation = _CpuDot(operation.input, operation.weight, operation.output)
    return open_product(operation, _passes(dtype), input, weight).astype(site.result.dtype)


@functools.cache
def _passes(dtype: str) -> tuple[Pass, Pass, Pass]:
    """Each of the input, the weight and the cotangent is cast once, and serves two passes."""
    cast = None if dtype == "float32" else _Cast(dtype)
    return Pass(cast, cast), Pass(cast, "reuse"), Pass("reuse", "reuse")


class _Cast(Quantizer):
    """Rounds to a dtype by the device's own instruction."""

    def snap(self, x: Array, key: Array | None, state: object = None) -> tuple[Snapped, None]:
        rounded = x.astype(str(self.format)).astype(jnp.float32)
        return Snapped(rounded, None, jnp.zeros(x.shape, bool)), None


class _CpuDot(Dot):
    """For a weight's gradient a CPU must transpose one operand, and XLA redoes that operand's
    arithmetic to do it, in an order that defeats the cache. Taking the smaller saves a tenth."""

    def compute(self, stage: int, left: Array, right: Array) -> Array:
        if stage != WEIGHT_GRAD or len(self.weight) != 2:
            return super().compute(stage, left, right)
        operands = [(right, self.input), (left, self.output)]
        (small, small_labels), (large, large_labels) = sorted(operands, key=lambda x: x[0].size)
        last = (*small_labels[-1:], *large_labels[-1:])
        if small_labels[:-1] != large_labels[:-1] or sorted(last) != sorted(self.weight):
            return super().compute(stage, left, right)
        rows = lax.optimization_barrier(small.reshape(-1, small.shape[-1]).T)
        columns = large.reshape(-1, large.shape[-1])
        precision = precision_for(rows)
        product = lax.dot(rows, columns, precision=precision, preferred_element_type=jnp.float32)
        product = lax.optimization_barrier(product)
        return product if last == self.weight else product.T
