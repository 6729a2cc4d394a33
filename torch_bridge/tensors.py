"""Tensors to arrays and back, bit for bit."""

from collections import UserDict
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import torch


def to_jax(tree: Any, device: jax.Device | None = None) -> Any:
    """Copy a tensor, or each tensor of a pytree, to JAX.

    Without `jax_enable_x64`, 64-bit integers become 32-bit ones if they all fit, and float64 is
    refused.

    Args:
      tree: a tensor, or any pytree.
      device: where the copies go. By default a CPU tensor goes to JAX's default device and is not
        committed to it, as with `jnp.asarray`; a CUDA tensor stays on its GPU if JAX has it too.

    >>> to_jax(torch.tensor([1.0078125], dtype=torch.bfloat16))
    Array([1.00781], dtype=bfloat16)
    """
    return map_leaves(lambda x: _array(x, device) if isinstance(x, torch.Tensor) else x, tree)


def to_torch(tree: Any, device: torch.device | str | None = None) -> Any:
    """Copy an array, or each JAX or NumPy array of a pytree, to torch.

    Args:
      tree: an array, or any pytree.
      device: where the copies go. By default each stays on its device, if torch has it too.

    >>> to_torch({"x": jnp.arange(2.0)})
    {'x': tensor([0., 1.])}
    """
    return map_leaves(lambda x: _tensor(x, device) if is_array(x) else x, tree)


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    """`jax.tree.map`, but dicts keep their order, which torch code may rely on."""

    def is_dict(x: Any) -> bool:
        # A tokenizer's output is a UserDict, which JAX would take for one leaf.
        return type(x) is dict or isinstance(x, UserDict)

    def visit(x: Any) -> Any:
        if is_dict(x):
            return {key: map_leaves(function, value) for key, value in x.items()}
        return function(x)

    return jax.tree.map(visit, tree, is_leaf=is_dict)


def is_array(x: Any) -> bool:
    """Whether `x` is a JAX or NumPy array."""
    return isinstance(x, jax.Array | np.ndarray | np.generic)


def numpy_dtype(dtype: torch.dtype) -> np.dtype:
    """The NumPy dtype with the same bits."""
    name = str(dtype).removeprefix("torch.")
    if not hasattr(jnp, name):
        raise TypeError(f"JAX has no dtype like {dtype}. Convert the tensor first, with .to().")
    return jnp.dtype(getattr(jnp, name))


def to_numpy(x: Any) -> np.ndarray:
    """A tensor or an array on the host, in its own dtype. It may share memory with `x`."""
    if not isinstance(x, torch.Tensor):
        return np.asarray(x)
    # Tensor.numpy() refuses bfloat16 and float8, but bytes can be read as anything.
    flat = x.detach().cpu().resolve_conj().resolve_neg().contiguous().reshape(-1)
    raw = flat.as_strided(flat.shape, (1,)).view(torch.uint8).numpy()
    return raw.view(numpy_dtype(x.dtype)).reshape(x.shape)


def on_host(tree: Any) -> Any:
    """NumPy copies of a pytree's tensors, which follow a computation to any device."""
    return map_leaves(lambda x: to_numpy(_copy(x, "cpu")) if torch.is_tensor(x) else x, tree)


def _array(tensor: torch.Tensor, device: jax.Device | None) -> jax.Array:
    if tensor.is_cuda and jax.default_backend() == "gpu":
        return jax.device_put(jax.dlpack.from_dlpack(_copy(tensor, tensor.device)), device)
    # DLPack would need JAX's CPU back end, and would commit the array to it.
    return jax.device_put(on_host(tensor), device)


def _copy(tensor: torch.Tensor, device: torch.device | str) -> torch.Tensor:
    """JAX takes over the memory that it is shown, so it gets a copy that nothing else can reach."""
    if tensor.is_meta:
        raise ValueError("A tensor on the meta device has no values. Load the weights first.")
    tensor = _narrowed(tensor.detach().to_dense())
    return torch.empty(tensor.shape, dtype=tensor.dtype, device=device).copy_(tensor)


def _narrowed(tensor: torch.Tensor) -> torch.Tensor:
    dtype = numpy_dtype(tensor.dtype)
    held = jax.dtypes.canonicalize_dtype(dtype)
    if held == dtype:
        return tensor
    narrow = tensor.to(getattr(torch, held.name))
    if jnp.issubdtype(dtype, jnp.integer) and torch.equal(narrow.to(tensor.dtype), tensor):
        return narrow
    raise ValueError(
        f"This {dtype} tensor would lose bits as JAX's {held}. Convert it in torch first, or set "
        'jax.config.update("jax_enable_x64", True).'
    )


def _tensor(array: Any, device: torch.device | str | None) -> torch.Tensor:
    dtype = getattr(torch, array.dtype.name, None)
    # Torch has names for integers below 8 bits, but no operations on them.
    if dtype is None or array.dtype.name in ("int1", "uint1", "int2", "uint2", "int4", "uint4"):
        raise TypeError(f"Torch has no dtype like {array.dtype}. Widen the array with .astype().")
    if _torch_can_read(array):
        return torch.from_dlpack(array).to(device, copy=True)
    host = np.array(array, order="C")
    tensor = torch.empty(host.shape, dtype=dtype)
    to_numpy(tensor)[...] = host
    return tensor.to(device)


def _torch_can_read(array: Any) -> bool:
    if not isinstance(array, jax.Array) or len(array.devices()) > 1:
        return False
    (device,) = array.devices()
    return device.platform == "cpu" or (device.platform == "gpu" and torch.cuda.is_available())
