"""Tensors cross in both directions with every bit, and share no memory."""

import subprocess
import sys
from collections import UserDict

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch

from torch_bridge import to_jax, to_torch

DTYPES = "float32 float16 bfloat16 float8_e4m3fn float8_e5m2 float8_e4m3fnuz float8_e5m2fnuz \
float8_e8m0fnu int8 uint8 int16 uint16 int32 uint32 complex64"
LAYOUTS = {
    "plain": lambda x: x,
    "transposed": lambda x: x.T,
    "strided": lambda x: x[1::2, ::3],
    "expanded": lambda x: x[:1].expand(3, -1),
    "scalar": lambda x: x[2, 3],
    "empty": lambda x: x[:0],
}


def bits(tensor):
    copy = torch.empty(tensor.shape, dtype=tensor.dtype).copy_(tensor)
    return copy.reshape(-1).view(torch.uint8).numpy().tobytes()


@pytest.mark.parametrize("name", DTYPES.split())
def test_random_bits_survive_in_every_layout(name):
    raw = torch.randint(256, (16, 128), dtype=torch.uint8, generator=torch.manual_seed(0))
    for layout in LAYOUTS.values():
        tensor = layout(raw.view(getattr(torch, name)))
        array = to_jax(tensor)
        assert (array.dtype.name, array.shape) == (name, tensor.shape)
        assert np.asarray(array).tobytes() == bits(tensor)
        for back in (to_torch(array), to_torch(np.asarray(array))):
            assert (back.dtype, back.shape, bits(back)) == (
                tensor.dtype,
                tensor.shape,
                bits(tensor),
            )


def test_trees_booleans_and_lazy_views():
    tree = {"z": torch.tensor([True, False]), "a": (torch.tensor([1j]).conj(), "text")}
    back = to_torch(to_jax(tree))
    assert list(back) == ["z", "a"]
    assert (back["z"].tolist(), back["a"][0].tolist(), back["a"][1]) == (
        [True, False],
        [-1j],
        "text",
    )


def test_no_later_write_reaches_an_array():
    tensor = torch.nn.Parameter(torch.ones(1024))
    array = to_jax(tensor)
    tensor.data.zero_()
    to_torch(array).zero_()
    assert np.all(np.asarray(array) == 1)


def test_64_bits_are_kept_or_refused():
    assert to_jax(torch.tensor([-(2**31)])).tolist() == [-(2**31)]
    for tensor in (torch.tensor([2**31]), torch.tensor([0.1], dtype=torch.float64)):
        with pytest.raises(ValueError, match="jax_enable_x64"):
            to_jax(tensor)
        with jax.enable_x64():
            back = to_torch(to_jax(tensor))
        assert (back.dtype, back.tolist()) == (tensor.dtype, tensor.tolist())


def test_a_sharded_array_and_a_chosen_device():
    first, second = jax.devices("cpu")[:2]
    assert to_jax(torch.ones(2), second).devices() == {second}
    mesh = jax.sharding.Mesh([first, second], "x")
    array = jax.device_put(np.arange(4.0), jax.NamedSharding(mesh, jax.P("x")))
    assert to_torch(array).tolist() == [0, 1, 2, 3]


def test_an_array_follows_params_that_were_placed():
    second = jax.devices("cpu")[1]
    total = jax.jit(jnp.add)(to_jax(torch.ones(2), second), to_jax(torch.ones(2)))
    assert (total.devices(), total.tolist()) == ({second}, [2, 2])


def test_a_cpu_tensor_needs_no_cpu_back_end(monkeypatch):
    monkeypatch.delattr(jax.dlpack, "from_dlpack")  # It looks the tensor's back end up.
    with jax.default_device(jax.devices()[1]):
        assert to_jax(torch.ones(2)).devices() == {jax.devices()[1]}


def test_what_cannot_cross_is_named():
    with pytest.raises(ValueError, match="meta device"):
        to_jax(torch.empty(2, device="meta"))
    with pytest.raises(TypeError, match="int4"):
        to_torch(np.zeros(2, jnp.int4))


def test_without_torch_the_import_says_what_to_install():
    code = "import sys; sys.modules['torch'] = None; import torch_bridge"
    run = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=False)
    assert 'pip install ".[torch]"' in run.stderr.splitlines()[-1]


def test_a_tokenizers_kind_of_dict_is_converted():
    assert isinstance(to_jax(UserDict(input_ids=torch.arange(2)))["input_ids"], jax.Array)
