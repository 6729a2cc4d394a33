"""How rules are named and found.

A rule takes an operator's arguments in the order of its schema, with arrays for tensors. If it has
a keyword-only parameter `result`, that gets the shape and dtype that torch gave; one named `key`
gets a random key, or None; one named `traced` gets the first argument as export saw it, a tensor
with a dtype and strides but no values. What a rule returns is cast to torch's dtype.
"""

import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import torch

from torch_bridge.tensors import numpy_dtype

Rule: TypeAlias = Callable[..., Any]
Result: TypeAlias = jax.ShapeDtypeStruct


class Table(dict[str, Rule]):
    """Rules by operator name. `aten.max.dim` is one overload, and `aten.max` all the others."""

    def rule(self, *names: str) -> Callable[[Rule], Rule]:
        """A decorator that lists a function under each ATen name."""

        def add(rule: Rule) -> Rule:
            self.add(**dict.fromkeys(names, rule))
            return rule

        return add

    def add(self, **rules: Rule) -> None:
        """List each function under its keyword's ATen name."""
        self.update({f"aten.{name}": rule for name, rule in rules.items()})


def rule_name(op: Any) -> str:
    """The table's name for a torch operator, one of its overloads, or its spelling."""
    if callable(op) and not str(type(op).__module__).startswith("torch._ops"):
        op = getattr(op, "_opoverload", op)  # What torch.library.custom_op returns.
    name = str(op).replace("::", ".").removeprefix("torch.ops.")
    try:
        operator.attrgetter(name)(torch.ops)
    except AttributeError:
        name = ""
    if "." not in name:
        raise ValueError(f'{op!r} is not a torch operator. Name one like "aten.erf".')
    return name


def find_rule(target: Any, rules: Mapping[str, Rule]) -> Rule | None:
    """The rule for a graph node's target, if there is one."""
    if target is operator.getitem:
        return operator.getitem
    # An operator that writes to its arguments has to be rewritten as a pure one first.
    if not isinstance(target, torch._ops.OpOverload) or target._schema.is_mutable:
        return None
    return rules.get(str(target)) or rules.get(str(target.overloadpacket))


def describe(tensor: torch.Tensor) -> Result:
    """The shape and dtype of the array that stands for a tensor."""
    return Result(tuple(tensor.shape), jax.dtypes.canonicalize_dtype(numpy_dtype(tensor.dtype)))


def widen(x: Any) -> Any:
    """Float32 for an array of narrower floats; anything else as it is."""
    is_float = isinstance(x, jax.Array) and jnp.issubdtype(x.dtype, jnp.floating)
    return x.astype(jnp.float32) if is_float and x.dtype.itemsize < 4 else x


def in_float32(rule: Rule) -> Rule:
    """Compute half-precision arguments in float32 and round once, as torch's kernels do."""

    @functools.wraps(rule, updated=())
    def widened(*args: Any, **kwargs: Any) -> Any:
        return rule(*map(widen, args), **kwargs)

    return widened


def on_scalars(rule: Rule) -> Rule:
    """For a rule along an axis: torch lets a scalar have an axis 0, as if it were a vector."""

    @functools.wraps(rule, updated=())
    def lifted(x: jax.Array, *args: Any, **kwargs: Any) -> Any:
        if x.ndim:
            return rule(x, *args, **kwargs)
        return jax.tree.map(jnp.squeeze, rule(x[None], *args, **kwargs))

    return lifted


def lowest(dtype: Any) -> Any:
    """The value that no other of `dtype` is below."""
    if jnp.issubdtype(dtype, jnp.integer):
        return jnp.array(jnp.iinfo(dtype).min, dtype)
    return jnp.array(False if dtype == jnp.bool else -jnp.inf, dtype)


def per_axis(value: int | Sequence[int], count: int) -> tuple[int, ...]:
    """One number for each of `count` axes, from one number or from all of them."""
    values = (value,) if isinstance(value, int) else tuple(value)
    return values * count if len(values) == 1 else values
