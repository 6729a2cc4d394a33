"""Adding `rounding_key` to a function's signature, in a way that JAX and flax can read."""

import functools
import inspect
from collections.abc import Callable
from inspect import Parameter
from typing import Any

from flax import linen

_KEY = "rounding_key"
_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)


def with_rounding_key(
    fn: Callable[..., Any], call: Callable[[Any, Any, dict[str, Any], Any], Any]
) -> Callable[..., Any]:
    """A function with the arguments of `fn` and a key: it gives `call(params, args, kwargs, key)`.

    `jax.jit` reads a signature for `static_argnames`, and `nnx.grad` turns every keyword into a
    position. So the key is also a last positional argument, wherever `fn` leaves room for one.
    """
    parameters = _parameters(fn)
    names = [each.name for each in parameters if each.kind in _POSITIONAL]
    takes_key = any(each.name == _KEY for each in parameters)
    if len(names) == len(parameters) and not takes_key:
        parameters.append(Parameter(_KEY, Parameter.POSITIONAL_OR_KEYWORD, default=None))
        names.append(_KEY)
    elif not takes_key and parameters[-1].kind is not Parameter.VAR_KEYWORD:
        parameters.append(Parameter("_keywords", Parameter.VAR_KEYWORD))

    @functools.wraps(fn, updated=())
    def keyed(*args: Any, **kwargs: Any) -> Any:
        if not args and names and names[0] in kwargs:
            args = (kwargs.pop(names[0]),)
        if not args:
            raise TypeError("Pass the weights as the first argument, as in fn(params, x).")
        key = kwargs.get(_KEY, dict(zip(names, args, strict=False)).get(_KEY))
        if not takes_key:
            kwargs.pop(_KEY, None)
            if names[-1:] == [_KEY] and len(args) == len(names):
                args = args[:-1]
        return call(args[0], args[1:], kwargs, key)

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
