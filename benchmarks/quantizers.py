"""Each quantizer on one large array, beside one multiply over it and beside the peers."""

import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import qwix
import torch
from qtorch import quant as qtorch
from torchao.prototype.mx_formats import mx_tensor, nvfp4_tensor

import roundel as rd
from benchmarks.timing import Timing, time_in_turn
from torch_bridge import reference

SIDE = 4096
Work = dict[str, Callable[[], Any]]


def measure() -> Iterator[tuple[str, dict[str, Timing]]]:
    """For each format, the times of "limit", "nearest", "stochastic" and each peer."""
    values = np.random.default_rng(0).standard_normal((SIDE, SIDE), np.float32)
    x, key = jnp.asarray(values), jax.random.key(0)
    multiply = jax.jit(lambda x: 1.5 * x)
    for name, peers in _peers(x, torch.from_numpy(values)).items():
        ours: Work = {
            "limit": functools.partial(multiply, x),
            "nearest": functools.partial(rd.quantize, x, name),
            "stochastic": functools.partial(rd.quantize, x, name, rounding=rd.stochastic, key=key),
        }
        timings = time_in_turn(ours | peers, rounds=9)
        _check_same_work(name, values, ours | peers)
        yield name, timings


def _peers(x: jax.Array, tensor: torch.Tensor) -> dict[str, Work]:
    """A peer that rounds at random says "stochastic"; one that is not eager says "compiled"."""
    tiles = functools.partial(reference.hbfp, mantissa_bits=7, tile=32)
    compiled_tiles, compiled_qwix = torch.compile(tiles), jax.jit(_qwix_int8)
    runs = functools.partial(qtorch.block_quantize, tensor.reshape(-1, 32), wl=8, dim=0)
    fixed = functools.partial(qtorch.fixed_point_quantize, tensor, wl=8, fl=4)
    return {
        "bfp8-t32x32": {
            "HBFP in torch": lambda: tiles(tensor),
            "HBFP in torch, stochastic": lambda: tiles(tensor, rounding=reference.stochastic),
            "HBFP in torch, compiled": lambda: compiled_tiles(tensor),
        },
        "bfp8": {
            "QPyTorch": lambda: runs(rounding="nearest"),
            "QPyTorch, stochastic": lambda: runs(rounding="stochastic"),
        },
        "mxfp8_e4m3": {"torchao": lambda: _torchao_mx(tensor, torch.float8_e4m3fn)},
        "mxfp4": {"torchao": lambda: _torchao_mx(tensor, torch.float4_e2m1fn_x2)},
        "nvfp4": {"torchao": lambda: _torchao_nvfp4(tensor)},
        "int8-channel-absmax-f32": {
            "torch fake_quantize": lambda: _torch_int8(tensor),
            "Qwix, compiled": lambda: compiled_qwix(x),
        },
        "fixed8.4": {
            "QPyTorch": lambda: fixed(rounding="nearest"),
            "QPyTorch, stochastic": lambda: fixed(rounding="stochastic"),
        },
    }


def _check_same_work(format: str, values: np.ndarray, work: Work) -> None:
    """A peer's error has to be about ours, or the comparison is of different things."""

    def error(name: str) -> float:
        return float(np.std(np.asarray(work[name]()).reshape(values.shape) - values))

    for name in work.keys() - {"limit", "nearest", "stochastic"}:
        ratio = error(name) / error("stochastic" if "stochastic" in name else "nearest")
        if not 0.8 < ratio < 1.25:
            raise RuntimeError(f"{name}'s error in {format} is {ratio:.2f} times roundel's.")


def _torchao_mx(tensor: torch.Tensor, element: torch.dtype) -> torch.Tensor:
    scale, codes = mx_tensor.to_mx(tensor, element, 32)
    return mx_tensor.to_dtype(codes, scale, element, 32, torch.float32)


def _torchao_nvfp4(tensor: torch.Tensor) -> torch.Tensor:
    scale = nvfp4_tensor.per_tensor_amax_to_scale(tensor.abs().amax())
    stored = nvfp4_tensor.NVFP4Tensor.to_nvfp4(tensor, per_tensor_scale=scale)
    return stored.dequantize(torch.float32)


def _torch_int8(tensor: torch.Tensor) -> torch.Tensor:
    scale, zero = tensor.abs().amax(1) / 127, torch.zeros(len(tensor), dtype=torch.int32)
    return torch.fake_quantize_per_channel_affine(tensor, scale, zero, 0, -127, 127)


def _qwix_int8(x: jax.Array) -> jax.Array:
    return qwix.dequantize(qwix.quantize(x, jnp.int8, channelwise_axes=[0]))
