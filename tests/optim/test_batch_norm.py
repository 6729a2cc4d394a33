import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import linen, nnx

import roundel as rd
from tests import golden
from tests.optim.trajectories import assert_close, normal


class LinenNet(linen.Module):
    @linen.compact
    def __call__(self, x, train):
        x = linen.BatchNorm(axis=1, name="first")(x, use_running_average=not train)
        x = linen.Dropout(0.5, deterministic=not train)(linen.relu(x))
        return linen.BatchNorm(not train, axis=1, name="second")(x)


class NnxNet(nnx.Module):
    def __init__(self):
        rngs = nnx.Rngs(0)
        self.first, self.second = (nnx.BatchNorm(2, axis=1, rngs=rngs) for _ in range(2))
        self.dropout = nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.second(self.dropout(nnx.relu(self.first(x))))


def in_linen(scale, bias, batches):
    variables = LinenNet().init(jax.random.key(0), batches[0], train=False)
    variables["params"]["first"] = {"scale": scale, "bias": bias}
    return rd.reestimate_batch_norm(LinenNet(), variables, batches, train=False)["batch_stats"]


def in_nnx(scale, bias, batches):
    model = NnxNet()
    model.first.scale[...], model.first.bias[...] = scale, bias
    state = rd.reestimate_batch_norm(*nnx.split(model), batches)
    assert not model.first.mean[...].any()
    nnx.update(model, state)
    return nnx.to_pure_dict(nnx.state(model, nnx.BatchStat))


@pytest.mark.parametrize("reestimate", [in_linen, in_nnx])
@pytest.mark.parametrize("case", golden.cases("optimizers", "evit_reset_bn"))
def test_vectors(case, reestimate):
    scale, bias = (jnp.array(case["settings"][name]) for name in ("scale0", "bias0"))
    stats = reestimate(scale, bias, [golden.array(batch) for batch in case["inputs"]["batches"]])
    for index, layer in enumerate(["first", "second"]):
        expected = {name: np.array(case["expected"][f"{name}{index}"]) for name in ("mean", "var")}
        assert_close(stats[layer], expected, **case["tolerance"])


def test_one_channel_of_flat_inputs_and_an_empty_batch():
    layer, x = linen.BatchNorm(use_running_average=True), normal(6, 1)
    variables = rd.reestimate_batch_norm(layer, layer.init(jax.random.key(0), x), [x[:0], (x,)])
    assert_close(variables["batch_stats"], {"mean": x.mean(0), "var": x.var(0)})


def test_nothing_changes_without_batches_or_layers():
    x = normal(6, 1)
    for model, batches in [(linen.BatchNorm(True), []), (linen.Dense(1), [x])]:
        variables = model.init(jax.random.key(0), x)
        assert rd.reestimate_batch_norm(model, variables, batches) is variables


def test_a_whole_nnx_module_is_told_to_split():
    with pytest.raises(TypeError, match=r"nnx\.split"):
        rd.reestimate_batch_norm(NnxNet(), {}, [])
