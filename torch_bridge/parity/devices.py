"""The devices that a comparison runs on, and the precision of their products."""

import contextlib
import dataclasses
import os
from collections.abc import Iterator
from typing import Any

import jax
import torch

from torch_bridge.tensors import is_array, map_leaves, to_jax, to_torch

# JAX would take 75% of a GPU's memory and leave torch the rest. It reads this when it makes its
# first array, which is usually well before a comparison.
os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


@dataclasses.dataclass(frozen=True)
class Devices:
    """A JAX device, and the torch device that it is checked against."""

    name: str
    jax_device: Any
    torch_device: torch.device

    def __str__(self) -> str:
        kind = "" if self.name == "cpu" else f" ({self.jax_device.device_kind})"
        return f"JAX on {self.name}{kind}, torch on {self.torch_device.type}"

    def on_jax(self, tree: Any) -> Any:
        """`tree` with its tensors and arrays on the JAX device."""
        tree = to_jax(tree, self.jax_device)
        return jax.tree.map(
            lambda x: jax.device_put(x, self.jax_device) if is_array(x) else x, tree
        )

    def on_torch(self, tree: Any) -> Any:
        """`tree` with copies of its tensors and arrays on the torch device."""

        def move(x: Any) -> Any:
            return x.detach().to(self.torch_device, copy=True) if torch.is_tensor(x) else x

        return map_leaves(move, to_torch(tree))

    @contextlib.contextmanager
    def full_precision(self) -> Iterator[None]:
        """Float32 products in float32 in both frameworks, not in TF32 or bfloat16."""
        with (
            jax.default_device(self.jax_device),
            jax.default_matmul_precision("highest"),
            _ieee_torch(),
        ):
            yield


def devices_present() -> list[Devices]:
    """The CPU, then each kind of accelerator that JAX has. Torch uses CUDA where it can."""
    present = []
    for name in ("cpu", "cuda", "tpu"):
        try:
            device = jax.local_devices(backend=name)[0]
        except RuntimeError:
            continue
        on_cuda = name == "cuda" and torch.cuda.is_available()
        present.append(Devices(name, device, torch.device("cuda" if on_cuda else "cpu")))
    return present


def pick_devices(name: str | None = None) -> Devices:
    """The devices for "cpu", "cuda" or "tpu". By default, an accelerator if there is one."""
    present = {devices.name: devices for devices in devices_present()}
    if name is not None and name not in present:
        raise ValueError(f"JAX has no device {name!r} here. Choose from: {', '.join(present)}.")
    return present[name or list(present)[-1]]


@contextlib.contextmanager
def _ieee_torch() -> Iterator[None]:
    # Torch has old and new switches for this, and raises on reading an old one that disagrees with
    # the new. So both sets move together.
    backends: Any = torch.backends
    cudnn, mkldnn = backends.cudnn, backends.mkldnn
    switches = [backends.cuda.matmul, cudnn.conv, cudnn.rnn, mkldnn.matmul, mkldnn.conv, mkldnn.rnn]
    with contextlib.ExitStack() as restore:
        for switch in switches:
            restore.callback(setattr, switch, "fp32_precision", switch.fp32_precision)
        with contextlib.suppress(RuntimeError):
            restore.callback(
                torch.set_float32_matmul_precision, torch.get_float32_matmul_precision()
            )
            torch.set_float32_matmul_precision("highest")
        with contextlib.suppress(RuntimeError):
            restore.callback(setattr, cudnn, "allow_tf32", cudnn.allow_tf32)
            cudnn.allow_tf32 = False
        for switch in switches:
            switch.fp32_precision = "ieee"
        yield
