"""One primitive that stands for a plain function until it is known where the program will run.

A Pallas kernel needs a TPU, and XLA cannot split it over devices. Tracing shows neither: the
arrays may be on the host, and `jit` may be given a mesh that their types do not mention.
"""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any, Protocol

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir
from jaxtyping import Array


class Work(Protocol):
    """A hashable function of arrays, in two forms that give the same bits."""

    def plain(self, *operands: Array) -> Sequence[Array]: ...

    def tuned(self, on_tpu: bool, *operands: Array) -> Sequence[Array]:
        """For arrays that lie whole on one device."""


deferred_p = core.Primitive("roundel_deferred")
deferred_p.multiple_results = True


def defer(work: Work, *operands: Array) -> Sequence[Array]:
    return deferred_p.bind(*operands, work=work)


@dataclasses.dataclass(frozen=True)
class _Mapped:
    work: Work
    axes: tuple[int | None, ...]

    def plain(self, *operands: Array) -> Sequence[Array]:
        return jax.vmap(self.work.plain, self.axes)(*operands)

    def tuned(self, on_tpu: bool, *operands: Array) -> Sequence[Array]:
        return jax.vmap(functools.partial(self.work.tuned, on_tpu), self.axes)(*operands)


def _lower(on_tpu: bool, context: Any, *operands: Any, work: Work) -> Any:
    devices = context.module_context.axis_context
    if hasattr(devices, "manual_axes"):  # Inside shard_map.
        whole = {*devices.manual_axes, *devices.mesh.manual_axes} == {*devices.mesh.axis_names}
    else:
        whole = devices.num_devices == 1
    function = functools.partial(work.tuned, on_tpu) if whole else work.plain
    # A kernel has no use for the mesh axes in its operands' types.
    bare = [jax.core.ShapedArray(x.shape, x.dtype) for x in context.avals_in]
    return mlir.lower_fun(function)(context.replace(avals_in=bare), *operands)


def _result_types(*operands: Any, work: Work) -> list[Any]:
    return jax.make_jaxpr(work.plain)(*operands).out_avals


def _map(operands: Sequence[Array], axes: Sequence[int | None], work: Work) -> Any:
    results = defer(_Mapped(work, tuple(axes)), *operands)
    return results, [0] * len(results)


def _differentiate(primals: Sequence[Array], tangents: Sequence[Any], work: Work) -> Any:
    filled = [ad.instantiate_zeros(tangent) for tangent in tangents]
    return jax.jvp(work.plain, list(primals), filled)


deferred_p.def_impl(jax.jit(deferred_p.bind, static_argnames="work"))
deferred_p.def_abstract_eval(_result_types)
mlir.register_lowering(deferred_p, functools.partial(_lower, False))
mlir.register_lowering(deferred_p, functools.partial(_lower, True), platform="tpu")
batching.primitive_batchers[deferred_p] = _map
ad.primitive_jvps[deferred_p] = _differentiate
