"""Whole modules as JAX functions."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import torch
from torch import nn

import roundel as rd
from torch_bridge import compare, module_to_jax, reference, to_jax


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args, **kwargs):
        return self.function(*args, **kwargs)


@pytest.fixture(scope="module")
def net():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4), nn.ReLU(inplace=True)).eval()
    module[1].running_mean += 0.5
    with torch.inference_mode():
        return module, *module_to_jax(module, torch.zeros(1, 3))


def test_params_have_torchs_names_and_vmap_gives_any_batch(net):
    module, apply, params = net
    assert {k: x.shape for k, x in params.items()} == {
        k: x.shape for k, x in module.named_parameters()
    }
    x = torch.randn(5, 3)
    got = jax.jit(jax.vmap(apply, (None, 0)))(params, to_jax(x[:, None]))
    np.testing.assert_allclose(got[:, 0], module(x).detach(), atol=1e-6)


def test_the_function_keeps_no_link_to_the_module():
    module, x = nn.BatchNorm1d(2, eps=3).eval(), np.ones((1, 2), np.float32)
    apply, params = module_to_jax(module, (x,))
    module.running_mean += 1
    module.weight.data += 1
    module.train()
    assert jax.jit(apply)(params, x).tolist() == [[0.5, 0.5]]
    assert not module._forward_hooks


def test_training_mode_updates_buffers_and_leaves_the_module_alone():
    module, x = nn.BatchNorm2d(2), torch.randn(3, 2, 2, 2)
    apply, params = module_to_jax(module, x)
    assert module.num_batches_tracked == 0
    y, buffers = jax.jit(apply.with_buffers)(params, apply.buffers, to_jax(x))
    np.testing.assert_allclose(y, module(x).detach(), atol=1e-5)
    for name, expected in module.named_buffers():
        np.testing.assert_allclose(buffers[name], expected, atol=1e-6)


def test_dropout_needs_a_key_and_each_site_has_its_own_noise():
    module = Function(lambda x: (nn.functional.dropout(x, 0.25), nn.functional.dropout(x, 0.25)))
    x = np.ones(4096, np.float32)
    apply, params = module_to_jax(module, x)
    with pytest.raises(ValueError, match=r"module\.eval\(\)"):
        apply(params, x)
    first, second = map(np.asarray, jax.jit(apply)(params, x, dropout_key=jax.random.key(0)))
    np.testing.assert_allclose(np.unique(first), [0, 4 / 3])
    assert first.mean() == pytest.approx(1, abs=0.03)
    assert np.mean(first != second) == pytest.approx(0.375, abs=0.03)


def test_nested_arguments_fixed_values_and_structured_outputs():
    def function(parts, *, gain, flip):
        joined = torch.cat(list(parts.values())) * gain
        return {"y": joined.flip(0) if flip else joined, "more": (None, 3, object())}

    same = torch.zeros(1)
    apply, params = module_to_jax(
        Function(function), [{"z": same, "a": same}], {"gain": same[0], "flip": True}
    )
    parts = {"z": np.ones(1), "a": np.full(1, 2)}
    output = jax.jit(apply)(params, parts, gain=2.0)
    assert (output["y"].tolist(), output["more"]) == ([4, 2], (None, 3, None))
    with pytest.raises(ValueError, match="flip is fixed at True"):
        apply(params, parts, gain=2.0, flip=False)


def test_tied_weights_are_one_parameter():
    module = nn.Sequential(nn.Embedding(5, 3), nn.Linear(3, 5, bias=False))
    module[1].weight = module[0].weight
    report = compare(module, None, torch.tensor([1, 4, 1]))
    assert report
    assert [d.name for d in report.differences if d.stage == "gradient"] == ["0.weight"]


def test_bfloat16_stays_bfloat16():
    torch.manual_seed(0)
    module = nn.Sequential(nn.Conv1d(2, 2, 1), nn.Linear(8, 8), nn.LayerNorm(8), nn.Softmax(-1))
    x = torch.randn(3, 2, 8).bfloat16()
    apply, params = module_to_jax(module.bfloat16(), x)
    assert jax.eval_shape(apply, params, to_jax(x)).dtype == jnp.bfloat16
    compare(module, apply, x, params=params, gradients=False, tolerance=2e-2).check()


def test_unsupported_operators_are_all_named_and_can_be_added():
    module = nn.Sequential(Function(torch.digamma), Function(torch.special.i0e))
    x = torch.tensor([2.0, 3.0])
    with pytest.raises(
        ValueError, match=r"aten.digamma.default, in 0\n.*special_i0e.default, in 1"
    ):
        module_to_jax(module, x)
    operators = {"aten.digamma": jax.lax.digamma, torch.ops.aten.special_i0e: jax.lax.bessel_i0e}
    apply, params = module_to_jax(module, x, operators=operators)
    compare(module, apply, x, params=params).check()
    with pytest.raises(ValueError, match="not a torch operator"):
        module_to_jax(module, x, operators={"aten.digama": jax.lax.digamma})


def test_a_custom_operator():
    @torch.library.custom_op("bridge_test::triple", mutates_args=())
    def triple(x: torch.Tensor) -> torch.Tensor:
        return 3 * x

    triple.register_fake(torch.empty_like)
    apply, _ = module_to_jax(Function(triple), torch.ones(1), operators={triple: lambda x: 3 * x})
    assert apply({}, np.ones(1)).tolist() == [3]


@pytest.mark.parametrize("function", [lambda x: x[x > 0], lambda x: x if x.sum() > 0 else -x])
def test_shapes_and_branches_that_depend_on_values_are_refused(function):
    with pytest.raises(ValueError, match=r"depends on the values.*torch\.where"):
        module_to_jax(Function(function), torch.ones(2))


def test_a_backward_pass_that_export_drops_is_named():
    with pytest.warns(UserWarning, match="backward pass of _RoundCotangent, _RoundValue"):
        module_to_jax(reference.HBFPLinear(2, 2).requires_grad_(False), torch.ones(1, 2))


def test_calls_that_do_not_fit_are_explained(net):
    _, apply, params = net
    x = np.ones((1, 3))
    with pytest.raises(ValueError, match=r"(?s)argument 0 is \(2, 3\), not \(1, 3\).*vmap"):
        apply(params, np.ones((2, 3)))
    wrong = {"0.weight": params["0.weight"].T, "1.weight": params["1.weight"], "other": x}
    with pytest.raises(ValueError, match=r"(?s)missing: 0.bias.*extra: other.*misshapen: 0.weight"):
        apply(wrong, x)
    with pytest.raises(TypeError, match="to_jax"):
        apply(params, torch.ones(1, 3))


def test_quantize_matmuls_turns_plain_layers_into_the_hbfp_references():
    torch.manual_seed(0)
    settings = {"mantissa_bits": 4, "tile": 4}
    conv, linear = reference.HBFPConv2d(2, 3, 3, **settings), reference.HBFPLinear(2, 5, **settings)
    theirs = nn.Sequential(conv, nn.ReLU(inplace=True), linear, nn.Linear(5, 2))
    plain = nn.Sequential(nn.Conv2d(2, 3, 3), nn.ReLU(True), nn.Linear(2, 5), nn.Linear(5, 2))
    plain.load_state_dict(theirs.state_dict())
    x = torch.randn(5, 2, 4, 4)
    apply, params = module_to_jax(plain, x)
    ours = rd.quantize_matmuls(apply, {"3.weight": None, "*": rd.Recipe.shared(rd.HBFP(4, 4))})
    compare(theirs, ours, x, params=params, tolerance=1e-5).check()


def test_rules_find_every_kind_of_weight():
    class Mixed(nn.Module):
        def __init__(self):
            super().__init__()
            self.up = nn.ConvTranspose1d(4, 4, 2, 2, groups=2)
            self.lstm = nn.LSTM(6, 4)
            self.attention = nn.MultiheadAttention(4, 2)

        def forward(self, x):
            y = self.lstm(self.up(x))[0]
            return self.attention(y, y.cos(), y.sin())[0]

    x = np.ones((2, 4, 3), np.float32)
    apply, params = module_to_jax(Mixed(), x)
    # A rule that decides no product is an error.
    rules = [(name, "mxfp8") for name in params if "weight" in name] + [("activations", None)]
    assert jax.eval_shape(rd.quantize_matmuls(apply, rules), params, x).shape == (2, 4, 4)
