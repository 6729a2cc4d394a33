"""A back end's tuned schedule against plain XLA, bit for bit, on one device."""

from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import optax
import torch

import roundel as rd
from roundel.rules import named_leaves
from torch_bridge.parity.devices import pick_devices
from torch_bridge.parity.report import ParityReport, differences

_SHAPE = 520, 1100
"""Large enough for each back end's kernels, with short blocks at both edges."""


def check(work: Callable[[jax.Array], Any], device: str) -> ParityReport:
    """Each array of `work(x)` under both schedules. An error is a distance between bit patterns."""
    devices = pick_devices(device)
    sizes = torch.exp2(torch.randint(-12, 9, (_SHAPE[0], 1)).float())
    x = devices.on_jax(torch.randn(_SHAPE) * sizes)

    def bits_under(name: Any) -> dict[str, np.ndarray]:
        with jax.default_device(devices.jax_device), rd.schedule(name):
            arrays = named_leaves(jax.device_get(jax.jit(work)(x)))
        return {path: array.view(f"u{array.itemsize}") for path, array in arrays.items()}

    rows = differences("output", bits_under("plain"), bits_under("auto"), tolerance=0)
    return ParityReport(tuple(rows), 0, f"JAX on {devices.name}, tuned against plain")


def _quantize(x: jax.Array) -> Any:
    return {
        "tiles": rd.quantize(x, "bfp8-t32x32", rounding=rd.stochastic, key=jax.random.key(0)),
        "columns": rd.quantize(x.astype("bfloat16"), "mxfp4", axis=0),
        "nvfp4": rd.quantize(x, "nvfp4"),
    }


def _encode(x: jax.Array) -> Any:
    return {format: rd.encode(x, format) for format in ("mxfp8_e4m3", "int4-g32-asym")}


def _step(optimizer: optax.GradientTransformation, x: jax.Array) -> Any:
    params = x[::-1]
    return optimizer.update(x, optimizer.init(params), params)


# Products with powers of two are exact, so it does not matter which of them a compiler fuses.
_SGD = optax.sgd(2**-4, momentum=0.5)

WORK: dict[str, Callable[[jax.Array], Any]] = {
    "quantize": _quantize,
    "encode": _encode,
    "shadow": lambda x: _step(rd.with_shadow(_SGD, "bfp8-t32x32", "bfp16-t32x32"), x),
    "state": lambda x: _step(rd.quantize_state(_SGD), x),
}
