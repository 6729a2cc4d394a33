"""The checks of `roundel parity`: each takes a device's name and gives a report."""

import functools
from collections.abc import Callable
from typing import Any, TypeAlias

import jax
import optax
import torch
from flax import nnx
from torch import nn
from torch.nn import functional

from roundel.arrays.quantize import quantize
from roundel.formats.scaled import HBFP
from roundel.ops import fixed_point
from roundel.ops.conv import conv_general_dilated
from roundel.ops.dot import dot_general
from roundel.ops.recipe import Recipe
from roundel.optim.shadow import with_shadow
from roundel.rounding import nearest, stochastic
from torch_bridge import reference
from torch_bridge.parity import schedules
from torch_bridge.parity.boundaries import tied_quotients, with_boundaries
from torch_bridge.parity.compare import compare
from torch_bridge.parity.report import ParityReport
from torch_bridge.parity.training import compare_training
from torch_bridge.weights.transfer import weights_to_flax

Check: TypeAlias = Callable[[str], ParityReport]

FORMATS = [
    *("fixed8.4", "float16", "bfloat16", "e4m3", "fp8_e4m3", "fp4_e2m1"),
    *("bfp8", "bfp4-t16x16", "hbfp8"),
    *("mxfp8_e4m3", "mxfp8_e5m2", "mxfp6_e2m3", "mxfp6_e3m2", "mxfp4", "mxfp4-ceil", "mxint8"),
    *("nvfp4", "int4-g64", "int4-g32-asym", "int8-channel-absmax", "fp8_e4m3-scaled"),
]
_HBFP = HBFP(mantissa_bits=5, tile=4)


def checks() -> dict[str, Check]:
    """Every check, by a name such as `quantize/mxfp4`."""
    listed: dict[str, Check] = {
        **{f"quantize/{name}": functools.partial(_quantizer, name) for name in FORMATS},
        "quantize/stochastic": _stochastic,
        "fixed_point/divide": _divide,
        **{
            f"schedule/{name}": functools.partial(schedules.check, work)
            for name, work in schedules.WORK.items()
        },
        "hbfp/linear": _hbfp_linear,
        "hbfp/convolution": _hbfp_convolution,
        "hbfp/shadow": _shadow,
        "module/convolutional": lambda d: compare(_convnet().eval(), None, _images(), device=d),
        "module/transformer": _transformer,
        "module/lstm": lambda d: compare(nn.LSTM(6, 8), None, torch.randn(5, 2, 6), device=d),
        "weights/flax": _flax_weights,
        "train/sgd": functools.partial(_training, torch.optim.SGD, lr=0.05, momentum=0.9),
        "train/adamw": functools.partial(_training, torch.optim.AdamW, lr=1e-3),
    }
    return {name: functools.partial(_seeded, check) for name, check in listed.items()}


def _seeded(check: Check, device: str) -> ParityReport:
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(0)
        return check(device)


def _hard_values() -> torch.Tensor:
    """Rows of many sizes, with short edge blocks, ties, powers of two and a row of zeros."""
    x = torch.randn(50, 150) * torch.exp2(torch.randint(-12, 9, (50, 1)).float())
    x[0], x[1], x[2] = 0, torch.arange(-75, 75) / 32, torch.exp2(torch.arange(150.0) % 29 - 14)
    return x


def _quantizer(format: str, device: str) -> ParityReport:
    ours, theirs = (functools.partial(f, format=format) for f in (quantize, reference.quantize))
    x = with_boundaries(_hard_values(), format)
    return compare(theirs, ours, x, gradients=False, tolerance=0, device=device)


def _divide(device: str) -> ParityReport:
    def theirs(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
        return reference.quantize((a.double() / b.double()).float(), "fixed8.4")

    ours = functools.partial(fixed_point.divide, format="fixed8.4")
    return compare(theirs, ours, tied_quotients(2**-4), gradients=False, tolerance=0, device=device)


def _stochastic(device: str) -> ParityReport:
    """The two sides share their noise, so they have to agree exactly here too."""

    def theirs(x: torch.Tensor, noise: torch.Tensor) -> torch.Tensor:
        return reference.quantize(x, "mxfp4", rounding=lambda p: torch.ceil(p - noise))

    def ours(x: jax.Array, noise: jax.Array) -> jax.Array:
        return quantize(x, "mxfp4", rounding=lambda p: stochastic(p, noise))

    x = _hard_values()
    noise = torch.randint(1 << 10, x.shape) / (1 << 10)
    return compare(theirs, ours, (x, noise), gradients=False, tolerance=0, device=device)


def _hbfp_linear(device: str) -> ParityReport:
    def ours(params: Any, x: jax.Array) -> jax.Array:
        contracted = (((1,), (1,)), ((), ()))
        y = dot_general(x, params["weight"], contracted, recipe=Recipe.shared(_HBFP))
        return y + params["bias"]

    layer = reference.HBFPLinear(14, 10, mantissa_bits=_HBFP.mantissa_bits, tile=_HBFP.tile)
    params = dict(layer.named_parameters())
    return compare(layer, ours, torch.randn(9, 14), params=params, tolerance=1e-6, device=device)


def _hbfp_convolution(device: str) -> ParityReport:
    def ours(params: Any, x: jax.Array) -> jax.Array:
        return conv_general_dilated(
            x, params["weight"], (1, 1), "VALID", recipe=Recipe.shared(_HBFP)
        )

    settings: Any = {"mantissa_bits": _HBFP.mantissa_bits, "tile": _HBFP.tile}
    layer = reference.HBFPConv2d(3, 5, 3, bias=False, **settings)
    params = dict(layer.named_parameters())
    return compare(layer, ours, _images(), params=params, tolerance=1e-6, device=device)


def _shadow(device: str) -> ParityReport:
    """Small whole inputs and a rate of 2^-9 keep each step exact, so no tie can go two ways."""
    layer, wide = nn.Linear(14, 10), HBFP(mantissa_bits=11, tile=4)
    narrow_and_wide = (functools.partial(reference.quantize, format=f) for f in (_HBFP, wide))
    theirs = reference.ShadowOptimizer(torch.optim.SGD(layer.parameters(), 2**-9), *narrow_and_wide)
    batches = [
        (torch.randint(-2, 3, (4, 14)) / 2, torch.randint(-2, 3, (4, 10)) / 2) for _ in range(20)
    ]
    return compare_training(
        layer,
        theirs,
        lambda y, target: (y * target).sum(),
        batches,
        transformation=with_shadow(optax.sgd(2**-9), _HBFP, wide, nearest),
        tolerance=1e-5,
        device=device,
    )


def _images() -> torch.Tensor:
    return torch.randn(4, 3, 8, 8)


def _convnet() -> nn.Module:
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, padding=1, bias=False),
        nn.BatchNorm2d(8),
        nn.SiLU(),
        nn.MaxPool2d(2),
        nn.ConvTranspose2d(8, 4, 3, groups=2),
        nn.Upsample(scale_factor=1.5, mode="bilinear"),
        nn.AdaptiveAvgPool2d(2),
        nn.Flatten(),
        nn.Linear(16, 5),
    )


def _transformer(device: str) -> ParityReport:
    layer = nn.TransformerEncoderLayer(16, 2, 32, activation="gelu", batch_first=True)
    model = nn.Sequential(nn.Embedding(20, 16), layer, nn.Linear(16, 20)).eval()
    return compare(model, None, torch.randint(20, (2, 6)), device=device)


def _flax_weights(device: str) -> ParityReport:
    theirs = nn.Sequential(nn.Conv2d(3, 3, 3), nn.BatchNorm2d(3), nn.ConvTranspose2d(3, 3, 2, 2))
    theirs(_images())  # Gives the batch norm statistics of its own.
    rngs = nnx.Rngs(0)
    blank = nnx.Sequential(
        nnx.Conv(3, 3, (3, 3), padding="VALID", kernel_init=nnx.initializers.zeros, rngs=rngs),
        nnx.BatchNorm(3, use_running_average=True, rngs=rngs),
        nnx.ConvTranspose(3, 3, (2, 2), (2, 2), kernel_init=nnx.initializers.zeros, rngs=rngs),
    )
    ours = weights_to_flax(theirs, blank)
    return compare(theirs.eval(), ours, _images(), channels_last=True, device=device)


def _training(optimizer: Any, device: str, **settings: float) -> ParityReport:
    model = nn.Sequential(
        nn.Linear(6, 8, bias=False), nn.BatchNorm1d(8), nn.Tanh(), nn.Linear(8, 5)
    )
    batches = [(torch.randn(16, 6), torch.randint(5, (16,))) for _ in range(10)]
    return compare_training(
        model,
        optimizer(model.parameters(), **settings),
        functional.cross_entropy,
        batches,
        device=device,
    )
