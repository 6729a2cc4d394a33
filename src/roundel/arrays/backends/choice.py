"""Which schedule is in force."""

import contextlib
import os
from typing import Literal, TypeAlias, get_args

import jax

Request: TypeAlias = Literal["auto", "plain", "interpret"]
Schedule: TypeAlias = Literal["cpu", "plain", "tpu", "interpret", "recording"]
"""While "recording", work on blocks is only marked, for a TPU's kernels to be made from."""

_VARIABLE = "ROUNDEL_SCHEDULE"
_TUNED: dict[str, Schedule] = {"cpu": "cpu", "tpu": "tpu"}
# jit traces again when this changes.
_requested = jax.make_user_context(os.environ.get(_VARIABLE) or "auto")


def schedule(name: Request) -> contextlib.AbstractContextManager[None]:
    """A context that chooses how work is cut into kernels. No quantized value depends on it.

    The environment variable `ROUNDEL_SCHEDULE` sets it for a whole program.

    Args:
      name: "auto" is the back end's own: vector loops on a CPU, plain XLA on a GPU, and Pallas
        kernels on a TPU. "plain" is plain XLA everywhere. "interpret" runs the TPU's kernels in
        Pallas's interpreter, slowly, on any device.

    >>> import roundel as rd
    >>> with schedule("plain"):
    ...     rd.quantize([5.5, 0.6], "mxfp4").tolist()
    [6.0, 0.5]
    """
    _check(name, "A schedule")
    return _requested(name)


def recording() -> contextlib.AbstractContextManager[None]:
    return _requested("recording")


def current() -> Schedule:
    name = _requested.value
    if name != "recording":
        _check(name, _VARIABLE)
    return _TUNED.get(jax.default_backend(), "plain") if name == "auto" else name


def _check(name: str, who: str) -> None:
    if name not in get_args(Request):
        raise ValueError(f'{who} must be "auto", "plain" or "interpret", not {name!r}.')
