"""What each buffer of an optimizer's state is, read from the program that updates it.

The signs of the gradients and of the weights are followed through the jaxprs of `init` and
`update`. A momentum keeps the gradients' signs. A second moment has lost them, to a square or an
absolute value. A copy of the weights starts with their signs, or only ever gets those.
"""

import contextlib
import dataclasses
import enum
import functools
import operator
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.extend.core import Jaxpr, JaxprEqn, Literal


class Role(enum.Enum):
    MOMENTUM = enum.auto()
    SECOND_MOMENT = enum.auto()
    EXACT = enum.auto()
    """A copy of the weights, or an array that mirrors no parameter. Rounding would harm it."""


class _Trait(enum.Flag):
    MIRRORS = enum.auto()
    """It takes in gradients or weights as arrays, and not only through a scalar such as a norm."""
    GRADIENT_SIGNS = enum.auto()
    WEIGHT_SIGNS = enum.auto()


_NOTHING = _Trait(0)
_SIGNS = _Trait.GRADIENT_SIGNS | _Trait.WEIGHT_SIGNS
_NEVER_NEGATIVE = ("abs", "square", "sqrt", "rsqrt", "pow")
_SCALINGS = ("mul", "div", "convert_element_type")
_NEGATED = -1
"""The source of minus a magnitude."""


@dataclasses.dataclass(frozen=True)
class _Value:
    traits: _Trait = _NOTHING
    source: int = 0
    """Equal for multiples of one signed array, whose product is therefore a square."""


def roles_of(optimizer: optax.GradientTransformation, params: Any) -> list[Role] | None:
    """A role for each leaf of the state, or None if `update` cannot be traced on stand-ins."""
    params = jax.tree.map(lambda x: jax.ShapeDtypeStruct(jnp.shape(x), jnp.result_type(x)), params)
    init, state = jax.make_jaxpr(optimizer.init, return_shape=True)(params)
    update = _traced_update(optimizer, state, params)
    if update is None:
        return None

    paths = [path for path, _ in jax.tree.leaves_with_path(params)]
    weights = [_Trait.MIRRORS | _Trait.WEIGHT_SIGNS] * len(paths)
    gradients = [_Trait.MIRRORS | _Trait.GRADIENT_SIGNS] * len(paths)
    first = _traits_of_outputs(init.jaxpr, weights)
    # A buffer can feed another in the next step, so take steps until nothing changes.
    before, settled = None, first
    while settled != before:
        stepped = _traits_of_outputs(update, [*gradients, *settled, *weights])
        before, settled = settled, list(map(operator.or_, settled, stepped))

    def role(path: Any, buffer: Any, first: _Trait, settled: _Trait) -> Role:
        if first & _SIGNS or settled & _SIGNS == _Trait.WEIGHT_SIGNS:
            return Role.EXACT
        if settled & _SIGNS:
            return Role.MOMENTUM
        # Adafactor fills the place of a moment that it does not use with a single zero.
        is_filler = buffer.size == 1 and any(path[len(path) - len(p) :] == p for p in paths)
        return Role.SECOND_MOMENT if settled or is_filler else Role.EXACT

    buffers = zip(jax.tree.leaves_with_path(state), first, settled, strict=True)
    return [role(*buffer, *traits) for buffer, *traits in buffers]


def _traced_update(optimizer: Any, state: Any, params: Any) -> Jaxpr | None:
    """The program from gradients, state and weights to the next state."""

    def next_state(names: Sequence[str], grads: Any, state: Any, params: Any) -> Any:
        def loss(params: Any) -> jax.Array:
            return optax.tree.sum(jax.tree.map(lambda w: w**4, params))

        extra = {
            "value": jnp.ones(()),
            "grad": grads,
            "value_fn": loss,
            "obj_fn": loss,
            "grad_fn": lambda params, _: grads,
        }
        return optimizer.update(grads, state, params, **{name: extra[name] for name in names})[1]

    # These are the extra arguments that optax's optimizers take. dpsgd takes a batch of gradients.
    batch = jax.tree.map(lambda x: jax.ShapeDtypeStruct((1, *x.shape), x.dtype), params)
    calls = [
        ((), params),
        (("value", "grad", "value_fn"), params),
        (("value", "obj_fn"), params),
        (("grad_fn",), params),
        ((), batch),
    ]
    for names, grads in calls:
        # A call that does not suit the optimizer can fail in any way.
        with contextlib.suppress(Exception):
            return jax.make_jaxpr(functools.partial(next_state, names))(grads, state, params).jaxpr
    return None


def _traits_of_outputs(jaxpr: Jaxpr, inputs: Sequence[_Trait]) -> list[_Trait]:
    values = [_Value(traits, source) for source, traits in enumerate(inputs)]
    return [value.traits for value in _follow(jaxpr, values)]


def _follow(jaxpr: Jaxpr, inputs: Sequence[_Value]) -> list[_Value]:
    known = dict(zip(jaxpr.invars, inputs, strict=True))

    def read(var: Any) -> _Value:
        is_scalar = isinstance(var, Literal) or not getattr(var.aval, "ndim", 0)
        return _Value() if is_scalar else known.get(var, _Value())

    for eqn in jaxpr.eqns:
        operands = [read(var) for var in eqn.invars]
        # A body takes the last operands; those before are a branch's index or a loop's condition.
        bodies = [_follow(b, operands[len(operands) - len(b.invars) :]) for b in _bodies(eqn)]
        if bodies:
            known.update(zip(eqn.outvars, map(_either, *bodies), strict=True))
        else:
            known.update(dict.fromkeys(eqn.outvars, _result(eqn, operands)))
    return [read(var) for var in jaxpr.outvars]


def _bodies(eqn: JaxprEqn) -> Iterator[Jaxpr]:
    """The programs whose outputs are the equation's. That of `reduce` is of scalars, so is not."""
    if eqn.primitive.name != "reduce":
        named = [eqn.params.get(name) for name in ("jaxpr", "call_jaxpr", "body_jaxpr")]
        for body in (*named, *eqn.params.get("branches", ())):
            if body is not None:
                yield getattr(body, "jaxpr", body)


def _result(eqn: JaxprEqn, operands: list[_Value]) -> _Value:
    name, mixed = eqn.primitive.name, _either(*operands)
    signed = [value for value in operands if value.traits & _SIGNS]
    is_square = name == "mul" and len(signed) == 2 and signed[0].source == signed[1].source
    is_even_power = name == "integer_pow" and eqn.params["y"] % 2 == 0
    if is_square or is_even_power or name in _NEVER_NEGATIVE:
        return _Value(mixed.traits & ~_SIGNS)
    if name == "select_n" and not _puts_sign_back(operands[1:]):
        chosen = _either(*operands[1:])
        return _Value(chosen.traits | mixed.traits & ~_SIGNS, hash((name, mixed.source)))
    if name == "neg" and not signed:
        return _Value(mixed.traits, _NEGATED)
    if name in _SCALINGS and len(signed) == 1:
        return signed[0]
    return _Value(mixed.traits, hash((name, mixed.source)))


def _puts_sign_back(choices: Sequence[_Value]) -> bool:
    """Whether this is where(x < 0, -size, size), as `copysign` writes it."""
    return any(choice.source == _NEGATED for choice in choices)


def _either(*values: _Value) -> _Value:
    if len(values) == 1:
        return values[0]
    traits = functools.reduce(operator.or_, (value.traits for value in values), _NOTHING)
    return _Value(traits, hash(tuple(value.source for value in values)))
