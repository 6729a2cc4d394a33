"""Transferred weights compute what they did in torch, and come back bit for bit."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from flax import linen, nnx
from torch import nn

import roundel as rd
from torch_bridge import read_state_dict, weights_to_flax, weights_to_torch, write_state_dict


def randomized(module):
    torch.manual_seed(0)
    for tensor in module.state_dict().values():
        tensor.copy_(
            torch.rand(tensor.shape) + 0.1 if tensor.dim() < 2 else torch.randn(tensor.shape) / 2
        )
    return module.eval()


def blank(make):
    return nnx.eval_shape(lambda: make(nnx.Rngs(0)))


def variables(model, *args):
    return jax.eval_shape(model.init, jax.random.key(0), *args)


def assert_same_state(got, module):
    assert list(got) == list(module.state_dict())
    torch.testing.assert_close(got, dict(module.state_dict()), rtol=0, atol=0)


def conv(torch_class, flax_name, rank, torch_options, flax_options):
    """Square wherever it can be, so that a wrong layout has the right shape."""
    size = (3,) * rank
    return (
        torch_class(4, 4, size, **torch_options),
        getattr(linen, flax_name)(4, size, **flax_options),
        lambda r: getattr(nnx, flax_name)(4, 4, size, rngs=r, **flax_options),
        (2, 4, *(4,) * rank),
    )


def norm(layer, name, **options):
    options["epsilon"] = 1e-5
    ours = getattr(linen, name)(**options), lambda r: getattr(nnx, name)(4, rngs=r, **options)
    return (layer, *ours, (2, 4, 3) if name in ("BatchNorm", "GroupNorm") else (2, 4))


VALID, UP = {"padding": "VALID"}, {"padding": "VALID", "strides": (2, 2)}
LAYERS = {
    "linear": (nn.Linear(4, 4), linen.Dense(4), lambda r: nnx.Linear(4, 4, rngs=r), (2, 4)),
    "conv1d": conv(nn.Conv1d, "Conv", 1, {}, VALID),
    "grouped": conv(nn.Conv2d, "Conv", 2, {"groups": 2}, {**VALID, "feature_group_count": 2}),
    "conv3d": conv(nn.Conv3d, "Conv", 3, {}, VALID),
    "transposed": conv(nn.ConvTranspose2d, "ConvTranspose", 2, {"stride": 2}, UP),
    "transpose_kernel": conv(
        nn.ConvTranspose2d, "ConvTranspose", 2, {"stride": 2}, {**UP, "transpose_kernel": True}
    ),
    "grouped_transposed": conv(
        *(nn.ConvTranspose1d, "Conv", 1, {"stride": 2, "groups": 2}),
        {"padding": 2, "input_dilation": 2, "feature_group_count": 2},
    ),
    "batch_norm": norm(nn.BatchNorm1d(4), "BatchNorm", use_running_average=True),
    "group_norm": norm(nn.GroupNorm(2, 4), "GroupNorm", num_groups=2),
    "layer_norm": norm(nn.LayerNorm(4), "LayerNorm"),
    "rms_norm": norm(nn.RMSNorm(4, 1e-5), "RMSNorm"),
}
# Linen's variables do not say which kind of ConvTranspose they belong to.
LINEN_LAYOUTS = {
    "transposed": "in_out",
    "grouped_transposed": "in_out",
    "transpose_kernel": "transpose_kernel",
}


@pytest.mark.parametrize("kind", ["linen", "nnx"])
@pytest.mark.parametrize("name", LAYERS)
def test_layer_computes_the_same_and_returns_exactly(name, kind):
    layer, linen_layer, make_nnx, shape = LAYERS[name]
    layer, x = randomized(layer), torch.randn(shape)
    last = x.movedim(1, -1).numpy()
    options = {"layouts": LINEN_LAYOUTS.get(name)} if kind == "linen" else {}
    like = variables(linen_layer, last) if kind == "linen" else blank(make_nnx)
    model = weights_to_flax(layer, like, **options)
    run = linen_layer.apply if kind == "linen" else lambda model, x: model(x)
    expected = layer(x).detach().movedim(1, -1)
    np.testing.assert_allclose(jax.jit(run)(model, last), expected, atol=1e-5, rtol=1e-5)
    original = {key: tensor.clone() for key, tensor in layer.state_dict().items()}
    spoiled = {key: x * (key == "num_batches_tracked") for key, x in original.items()}
    assert_same_state(weights_to_torch(model, spoiled, module=layer, **options), layer)


@pytest.mark.parametrize("width", [4, 6])
def test_attention(width):
    layer = randomized(nn.MultiheadAttention(4, 2, kdim=width, vdim=width, batch_first=True))
    queries, keys = torch.randn(2, 3, 4), torch.randn(2, 5, width)
    inputs = queries.numpy(), keys.numpy()
    ours = linen.MultiHeadDotProductAttention(2)
    params = weights_to_flax(layer.state_dict(), variables(ours, *inputs))
    like = blank(lambda r: nnx.MultiHeadAttention(2, 4, in_kv_features=width, decode=False, rngs=r))
    model = weights_to_flax(layer, like)
    for got in jax.jit(lambda: (ours.apply(params, *inputs), model(*inputs)))():
        np.testing.assert_allclose(got, layer(queries, keys, keys)[0].detach(), atol=1e-5)
    with torch.device("meta"):
        empty = nn.MultiheadAttention(4, 2, kdim=width, vdim=width)
    assert_same_state(weights_to_torch(model, empty), layer)


class TwoWayStack(linen.Module):
    @linen.compact
    def __call__(self, x):
        for _ in range(2):
            x = linen.Bidirectional(linen.RNN(linen.LSTMCell(3)), linen.RNN(linen.LSTMCell(3)))(x)
        return x


def test_a_deep_two_way_lstm():
    layer, x = (
        randomized(nn.LSTM(3, 3, 2, batch_first=True, bidirectional=True)),
        torch.randn(2, 4, 3),
    )
    params = weights_to_flax(layer, variables(TwoWayStack(), x.numpy()))
    got = jax.jit(TwoWayStack().apply)(params, x.numpy())
    np.testing.assert_allclose(got, layer(x)[0].detach(), atol=1e-5)
    assert_same_state(weights_to_torch(params, layer), layer)
    # Another module has another split of the bias, so only the function can be the same.
    other = nn.LSTM(3, 3, 2, batch_first=True, bidirectional=True)
    other.load_state_dict(weights_to_torch(params, other))
    torch.testing.assert_close(other(x)[0], layer(x)[0])
    jax.tree.map(np.testing.assert_array_equal, weights_to_flax(other, params), params)


@pytest.mark.parametrize("cell", [nnx.LSTMCell, nnx.OptimizedLSTMCell])
def test_nnx_lstm_cells(cell):
    layer, (x, h, c) = randomized(nn.LSTMCell(3, 3)), torch.randn(3, 2, 3)
    model = weights_to_flax(layer, blank(lambda r: cell(3, 3, rngs=r)))
    got = jax.jit(lambda: model((c.numpy(), h.numpy()), x.numpy())[1])()
    np.testing.assert_allclose(got, layer(x, (h, c))[0].detach(), atol=1e-5)
    assert_same_state(weights_to_torch(model, layer), layer)


def tied():
    module = nn.ModuleDict({"embed": nn.Embedding(4, 4), "head": nn.Linear(4, 4, bias=False)})
    module["head"].weight = module["embed"].weight
    return module


MATRIX = np.zeros((4, 4), np.float32)


def test_tied_weights_with_one_flax_leaf():
    module = tied()
    params = weights_to_flax(module.state_dict(), {"embed": {"embedding": MATRIX}})
    np.testing.assert_array_equal(params["embed"]["embedding"], module["embed"].weight.detach())
    back = weights_to_torch(params, tied())
    assert_same_state(back, module)
    assert back["head.weight"] is back["embed.weight"]


def test_tied_weights_with_two_flax_leaves_from_a_file_that_keeps_one(tmp_path):
    module, like = tied(), {"embed": {"embedding": MATRIX}, "head": {"kernel": MATRIX}}
    write_state_dict({"embed.weight": module["embed"].weight}, tmp_path / "model.safetensors")
    params = weights_to_flax(tmp_path, like, module=module)
    np.testing.assert_array_equal(params["head"]["kernel"], module["embed"].weight.detach().T)
    params["head"]["kernel"] += 1
    with pytest.raises(ValueError, match="tied in torch, but their values differ"):
        weights_to_torch(params, module)


def test_a_square_matrix_is_laid_out_by_its_class_or_by_rule_and_never_by_guess():
    from transformers.pytorch_utils import Conv1D

    module = nn.ModuleDict({"a": nn.Linear(4, 4), "b": Conv1D(4, 4)})
    like = {name: {"kernel": MATRIX, "bias": MATRIX[0]} for name in "ab"}
    state = module.state_dict()
    with pytest.raises(ValueError, match=r"(?s)ambiguous: a.weight.*ambiguous: b.weight.*module="):
        weights_to_flax(state, like)
    for options in ({"module": module}, {"layouts": {"b": "in_out", "*": "out_in"}}):
        params = weights_to_flax(state, like, **options)
        np.testing.assert_array_equal(params["a"]["kernel"], state["a.weight"].T)
        np.testing.assert_array_equal(params["b"]["kernel"], state["b.weight"])


def test_names_and_sequences():
    module = nn.ModuleDict(
        {"blocks": nn.Sequential(nn.Linear(2, 3, False), nn.Linear(3, 2, False))}
    )
    module.register_buffer("mask", torch.ones(1))
    kernels = [{"kernel": np.zeros(shape, jnp.bfloat16)} for shape in [(2, 3), (3, 2)]]
    for like, names in [
        ({"blocks": {"layers_0": kernels[0], "layers_1": kernels[1]}}, {}),
        ({"blocks": {"layers": kernels}}, {}),
        ({"Dense_0": kernels[0], "Dense_1": kernels[1]}, {"blocks.*": "Dense_*"}),
    ]:
        last = jax.tree.leaves(weights_to_flax(module, like, names={**names, "mask": None}))[-1]
        expected = module["blocks"][1].weight.detach().T.numpy().astype(jnp.bfloat16)
        np.testing.assert_array_equal(last, expected, strict=True)


def test_every_problem_is_in_one_error():
    state = {"a.weight": torch.ones(2, 3), "b.bias": torch.ones(2), "c.bias": torch.ones(2)}
    like = {"a": {"kernel": np.ones((2, 3))}, "d": {"bias": np.ones(2)}, "e": {"scale": np.ones(2)}}
    for transfer in (weights_to_flax, lambda a, b, **k: weights_to_torch(b, a, **k)):
        with pytest.raises(ValueError, match="do not fit") as error:
            transfer(state, like, names={"typo": "x"})
        for line in ("missing: d/bias", "missing: e/scale", "extra: b.bias", "extra: c.bias"):
            assert line in str(error.value)
        assert "misshapen: a.weight" in str(error.value)
        assert "unused: 'typo'" in str(error.value)


def test_a_leaf_keeps_its_sharding():
    sharding = jax.NamedSharding(jax.sharding.Mesh(jax.devices("cpu"), "x"), jax.P("x"))
    like = {"kernel": jax.device_put(MATRIX, sharding)}
    assert weights_to_flax(nn.Linear(4, 4, bias=False), like)["kernel"].sharding == sharding


@pytest.mark.parametrize("shard_bytes", [None, 20])
def test_files_round_trip(tmp_path, shard_bytes):
    state = {**tied().bfloat16().state_dict(), "count": torch.tensor(2**40), "t": torch.eye(2, 3).T}
    write_state_dict(state, tmp_path / "model.safetensors", shard_bytes)
    assert len(list(tmp_path.iterdir())) == (5 if shard_bytes else 1)
    for path in (tmp_path, str(tmp_path / "model.safetensors")):
        torch.testing.assert_close(read_state_dict(path), state, rtol=0, atol=0)


def test_bad_files_are_explained(tmp_path):
    with pytest.raises(FileNotFoundError, match=r"holds no \.safetensors"):
        read_state_dict(tmp_path)
    torch.save({"x": torch.ones(1)}, tmp_path / "model.bin")
    with pytest.raises(ValueError, match="never opened"):
        read_state_dict(tmp_path / "model.bin")
    write_state_dict(dict.fromkeys("ab", torch.ones(2)), tmp_path / "m.safetensors", shard_bytes=8)
    with pytest.raises(FileExistsError, match="in place of"):
        write_state_dict({}, tmp_path / "m.safetensors")
    index = tmp_path / "m.safetensors.index.json"
    shard_of = json.loads(index.read_text())["weight_map"]
    index.write_text(json.dumps({"weight_map": {**shard_of, "c": shard_of["a"]}}), "utf-8-sig")
    with pytest.raises(ValueError, match="missing: c in m-00001"):
        read_state_dict(tmp_path)
    (tmp_path / shard_of["b"]).unlink()
    with pytest.raises(FileNotFoundError, match="m-00002-of-00002"):
        read_state_dict(tmp_path)


def test_entries_that_are_left_out_are_not_made_up():
    like = nn.ModuleDict({name: nn.Embedding(4, 4, device="meta") for name in "ab"})
    with pytest.raises(ValueError, match=r"does not hold b\.weight"):
        weights_to_torch({"a": {"embedding": MATRIX}}, like, names={"b": None})


def test_quantized_arrays_are_named_and_nothing_is_written(tmp_path):
    state = {"w": rd.encode(np.ones((2, 32), np.float32), "mxfp8")}
    with pytest.raises(TypeError, match=r"w is a QArray.*roundel\.decode"):
        write_state_dict(state, tmp_path / "new" / "model.safetensors")
    assert not list(tmp_path.iterdir())
