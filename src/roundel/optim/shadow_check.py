"""The warning for a loop that has a shadow in its chain and does not call `narrow_params`.

Where the step is traced together with its gradient, the program shows which weights the gradient
was taken at. Elsewhere, all that can be known is whether `narrow_params` is being called.
No result depends on anything here.
"""

import warnings
import weakref
from collections.abc import Iterable
from typing import Any

import jax
from jax.extend.core import Primitive, jaxprs_in_params
from jax.interpreters import batching, mlir
from jaxtyping import Array

# The shadows, by identity, that narrow_params has read in a traced program, which may run at
# each step; and those that it has read outside one since their last update.
_read_in_a_program: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_read_this_step: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


def note_read(shadow: object, steps: Array) -> None:
    readers = _read_in_a_program if isinstance(steps, jax.core.Tracer) else _read_this_step
    readers[id(shadow)] = shadow


def check_update(shadow: object, steps: Array, updates: Any, params: Any, offsets: Any) -> Array:
    """Warn if `updates` were not computed with the narrow weights. Go on with the `steps` given."""
    if not jax.tree.leaves(offsets):
        return steps
    loss_inputs = _ancestors(_differentiated(_ancestors(jax.tree.leaves(updates)).values()))
    if any(id(offset) in loss_inputs for offset in jax.tree.leaves(offsets)):
        return steps
    if any(id(param) in loss_inputs for param in jax.tree.leaves(params)):
        _warn()
        return steps
    return steps if id(shadow) in _read_in_a_program else _expect_read_p.bind(steps, shadow=shadow)


def _ancestors(values: Iterable[Any]) -> dict[int, Any]:
    """The values, and all that they were computed from in the program being traced."""
    found, pending = {}, list(values)
    while pending:
        value = pending.pop()
        if id(value) not in found:
            found[id(value)] = value
            pending += getattr(getattr(value, "parent", None), "in_tracers", ())
    return found


def _differentiated(values: Iterable[Any]) -> list[Any]:
    """One result of each equation that autodiff wrote, or that calls a program in which it did."""
    traced = {id(x.parent): x for x in values if getattr(x, "parent", None) is not None}
    return [value for value in traced.values() if _holds_autodiff(value.parent)]


def _holds_autodiff(equation: Any) -> bool:
    inner = (each for jaxpr in jaxprs_in_params(equation.params) for each in jaxpr.eqns)
    return "jvp(" in str(equation.source_info.name_stack) or any(map(_holds_autodiff, inner))


def _warn() -> None:
    warnings.warn(
        "This step's gradient was not taken at roundel.narrow_params, so the model trains in "
        "float32. Compute the loss with narrow_params(params, opt_state), or use "
        "roundel.with_shadow, which needs no such call.",
        stacklevel=2,
    )


def _run(steps: Array, *, shadow: object) -> Array:
    if _read_this_step.pop(id(shadow), None) is None:
        _warn()
    return steps


def _compile(context: Any, steps: Any, *, shadow: object) -> list[Any]:
    if id(shadow) not in _read_in_a_program and id(shadow) not in _read_this_step:
        _warn()
    return [steps]


# The identity. It is compiled once the whole program is traced, so a call after `update` counts.
_expect_read_p = Primitive("expect_narrow_params")
_expect_read_p.def_impl(_run)
_expect_read_p.def_abstract_eval(lambda steps, shadow: steps)
mlir.register_lowering(_expect_read_p, _compile)
batching.primitive_batchers[_expect_read_p] = lambda args, axes, shadow: (
    _expect_read_p.bind(*args, shadow=shadow),
    axes[0],
)
