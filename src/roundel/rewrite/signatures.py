"""Adding keywords such as `rounding_key` to a function's signature, for JAX and flax to read."""

import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from flax import linen

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def with_rounding_key(
    fn: Callable[..., Any], call: Callable[..., Any], *more: str
) -> Callable[..., Any]:
    """A function with the arguments of `fn`, a key, and `more` keywords that are None by default.

    It gives `call(params, args, kwargs, key, *more)`. `jax.jit` reads a signature for
    `static_argnames`, and `nnx.grad` turns every keyword into a position. So these are also the
    last positional arguments, wherever `fn` leaves room for them.
    """
    keywords = ("rounding_key", *more)
    parameters = _parameters(fn)
    names = [each.name for each in parameters if each.kind in _POSITIONAL]
    added = [name for name in keywords if all(each.name != name for each in parameters)]
    own = len(names) if len(names) == len(parameters) else None
    if own is not None:
        parameters += [Parameter(n, Parameter.POSITIONAL_OR_KEYWORD, default=None) for n in added]
        names += added
    elif added and parameters[-1].kind is not Parameter.VAR_KEYWORD:
        parameters.append(Parameter("_keywords", Parameter.VAR_KEYWORD))

    @functools.wraps(fn, updated=())
    def keyed(*args: Any, **kwargs: Any) -> Any:
        if not args and names and names[0] in kwargs:
            args = (kwargs.pop(names[0]),)
        if not args:
            raise TypeError("Pass the weights as the first argument, as in fn(params, x).")
        given = dict(zip(names, args, strict=False)) | kwargs
        rest = {name: value for name, value in kwargs.items() if name not in added}
        # With too many arguments, `fn` is left to say so.
        end = own if len(args) <= len(names) else None
        return call(args[0], args[1:end], rest, *map(given.get, keywords))

    keyed.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return keyed


def _parameters(fn: Any) -> list[Parameter]:
    if not callable(fn):
        raise TypeError(
            f"The first argument is the function, called as fn(params, *args), not {fn!r}."
        )
    if isinstance(fn, linen.Module) and fn.scope is None:
        raise TypeError(
            "A linen module holds no weights. Pass model.apply, or a loss that calls it."
        )
    try:
        return list(inspect.signature(fn).parameters.values())
    except ValueError:  # Some compiled functions have none.
        return [Parameter("args", Parameter.VAR_POSITIONAL)]
