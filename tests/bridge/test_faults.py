"""What export would lose is right or refused, and the user's module is never changed."""

import copy
import itertools
import types
import warnings

import jax
import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

import roundel as rd
from torch_bridge import compare, compare_training, faults, module_to_jax, to_jax

X = torch.tensor([[1.0, -2], [0.5, 3], [2, 1], [-1, 0.25]])


class Net(nn.Module):
    """Two layers and state of every kind, for `function(net, x)` to use."""

    def __init__(self, function=lambda net, x: net.b(net.a(x))):
        super().__init__()
        torch.manual_seed(0)
        self.function, self.a, self.b = function, nn.Linear(2, 2), nn.Linear(2, 2)
        self.register_buffer("c", torch.ones(2))
        self.register_buffer("empty", None)
        self.count, self.tensor, self.log = 0, torch.ones(2), []
        self.box = types.SimpleNamespace(tensor=torch.ones(2))

    def forward(self, x):
        return self.function(self, x)


def gradients(apply, params, argnums=0):
    return jax.jit(jax.grad(lambda p, x: apply(p, x).sum(), argnums))(params, to_jax(X))


def test_gradients_pass_a_reentrant_checkpoint():
    net = Net(lambda net, x: net.b(checkpoint(net.a, x, use_reentrant=True)))
    apply, params = module_to_jax(net, X)
    assert gradients(apply, params)["b.bias"].tolist() == [4, 4]
    compare(net, apply, X, params=params).check()
    compare(lambda x: net(x), lambda x: apply(params, x), X).check()
    assert all(p.grad is None for p in net.parameters())


def test_a_parameter_that_is_reached_through_a_list_has_its_gradient():
    net = Net(lambda net, x: x @ net.log[0])
    net.log.append(net.a.weight)
    assert gradients(*module_to_jax(net, X))["a.weight"].tolist() == [[2.5, 2.5], [2.25, 2.25]]


BUFFER_WRITES = {
    "assigned": lambda net: setattr(net, "c", net.c + 1),
    "registered": lambda net: net.register_buffer("c", net.c + 1),
    "through a view": lambda net: net.c[:].add_(1),
    "through data": lambda net: net.c.data.add_(1),
    "data assigned": lambda net: setattr(net.c, "data", net.c.data + 1),
}


@pytest.mark.parametrize("write", BUFFER_WRITES.values(), ids=BUFFER_WRITES)
def test_each_way_of_writing_to_a_buffer_is_followed(write):
    net = Net(lambda net, x: (write(net), x * net.c)[1])
    apply, params = module_to_jax(net, X)
    buffers, seen = apply.buffers, []
    for _ in range(3):
        y, buffers = apply.with_buffers(params, buffers, X.numpy())
        seen.append(float(y[0, 0]))
    assert (seen, net.c.tolist(), net.c._version) == ([2, 3, 4], [1, 1], 0)


def test_a_batch_norm_with_two_names_is_updated_twice():
    norm = nn.BatchNorm1d(2)
    report = compare(nn.Sequential(norm, nn.Tanh(), norm), None, X, gradients=False)
    assert report
    assert sum(row.stage == "buffer" for row in report.differences) == 3


def counted(net, x):
    net.count += 1
    return x * net.count


def accumulated(net, x):
    net.tensor = net.tensor + 1
    return x * net.tensor


def first_input_kept(net, x):
    if net.empty is None:
        net.empty = x.detach().mean(0)
    return x - net.empty


def grown(net, x):
    net.c = torch.cat([net.c, x[0].detach()])
    return x * net.c.sum()


def logged(net, x):
    net.log.append(x.detach())
    net.box.tensor = net.box.tensor * 2
    return x * len(net.log)


def clamped(net, x):
    net.a.weight.data.clamp_(-0.1, 0.1)
    return net.a(x)


@pytest.mark.parametrize(
    ("function", "cause"),
    [
        (counted, r"state that export cannot follow \(count\)"),
        *((f, "state that export") for f in (accumulated, first_input_kept, grown, logged)),
        (clamped, "writes in place to the parameters a.weight"),
    ],
)
def test_other_state_is_refused_and_the_module_is_unchanged(function, cause):
    net, fresh = Net(function), Net(function)
    with pytest.warns(UserWarning, match=cause):
        apply, params = module_to_jax(net, X)
    with pytest.raises(ValueError, match=cause):
        apply.with_buffers(params, apply.buffers, X.numpy())
    assert str(compare(net, apply, X, params=params, gradients=False).first_divergence) == (
        "export state"
    )
    assert (net.count, net.empty, net.log) == (0, None, [])
    torch.testing.assert_close(
        (net.state_dict(), net.tensor, net.box.tensor), (fresh.state_dict(), *torch.ones(2, 2))
    )
    np.testing.assert_allclose(apply(params, X.numpy()), fresh(X).detach(), rtol=1e-6)


def test_a_cache_in_an_empty_buffer_converts():
    def cached(net, x):
        if net.empty is None:
            net.empty = torch.arange(2.0)
        return x * net.empty

    net = Net(cached)
    apply, params = module_to_jax(net, X)
    assert net.empty is None
    np.testing.assert_array_equal(apply.with_buffers(params, apply.buffers, X.numpy())[0], net(X))


def test_a_counter_that_two_calls_do_not_show_is_named():
    with pytest.warns(UserWarning, match="changes count, but"):
        module_to_jax(Net(lambda net, x: (counted(net, x), x * (net.count > 100))[1]), X)


def test_an_output_that_depends_on_the_outside_is_refused():
    numbers = itertools.count()
    with pytest.raises(ValueError, match="global counter"):
        module_to_jax(Net(lambda net, x: x * next(numbers)), X)


def hooked_inside(net, x):
    hidden = net.a(x)
    hidden.register_hook(torch.neg)
    return net.b(hidden)


def rounded_unseen(net, x):
    hidden = net.a(x)
    with torch.no_grad():
        hidden.round_()
    return net.b(hidden)


def scaled_in_autocast(net, x):
    with torch.autocast("cpu"):
        hidden = net.a(x)
        with torch.no_grad():
            largest = hidden.abs().max()
        return net.b(hidden / largest).float()


def halve_grad(parameter):
    parameter.grad /= 2


GRADIENT_CHANGES = {
    "tensor": lambda net: net.a.weight.register_hook(lambda g: g * torch.eye(2)),
    "idle clipping": lambda net: net.a.weight.register_hook(lambda g: g.clamp(-1000, 1000)),
    "accumulated": lambda net: net.a.weight.register_post_accumulate_grad_hook(halve_grad),
    "module": lambda net: net.b.register_full_backward_hook(lambda _, g, __: (2 * g[0],)),
    "before module": lambda net: net.a.register_full_backward_pre_hook(lambda _, g: (2 * g[0],)),
    "activation": lambda net: setattr(net, "function", hooked_inside),
    "write under no_grad": lambda net: setattr(net, "function", rounded_unseen),
}


@pytest.mark.parametrize("change", GRADIENT_CHANGES.values(), ids=GRADIENT_CHANGES)
def test_a_gradient_that_export_changes_is_refused(change):
    net = Net()
    change(net)
    nn.init.zeros_(net.b.weight)  # Neither this nor an example of zeros may hide it.
    with pytest.warns(UserWarning, match="gradients of .*a.weight"):
        apply, params = module_to_jax(net, torch.zeros_like(X))
    with pytest.raises(ValueError, match="backward hooks"):
        gradients(apply, params)
    np.testing.assert_array_equal(jax.jit(apply)(params, X.numpy()), net(X).detach())
    assert not compare(net, apply, X, params=params)


@pytest.mark.parametrize("change", ["tensor", "accumulated"])
def test_a_comparison_of_training_keeps_a_parameters_hooks(change):
    net = Net()
    GRADIENT_CHANGES[change](net)
    optimizer = torch.optim.SGD(net.parameters(), 0.1)
    with pytest.warns(UserWarning, match="a.weight"), pytest.raises(ValueError, match="hooks"):
        compare_training(net, optimizer, nn.functional.mse_loss, [(X, X)])


def test_no_grad_inside_autocast_is_refused():
    with pytest.warns(UserWarning, match="gradients of .*inside autocast"):
        module_to_jax(Net(scaled_in_autocast), X)


def test_compare_sees_a_hook_by_itself_and_other_gradients_stay():
    net = Net()
    GRADIENT_CHANGES["tensor"](net)
    unchecked, params = module_to_jax(net, X, check=False)
    assert str(compare(net, unchecked, X, params=params).first_divergence) == "gradient a.weight"
    with pytest.warns(UserWarning, match="gradients of a.weight would"):
        apply, _ = module_to_jax(net, X)
    np.testing.assert_array_equal(gradients(apply, params, 1), gradients(unchecked, params, 1))
    quantized = rd.quantize_matmuls(apply, "mxfp8")
    assert jax.eval_shape(quantized, params, X.numpy()).shape == X.shape
    with pytest.raises(ValueError, match="backward hooks"):
        gradients(quantized, params)


def test_the_check_leaves_no_trace():
    net = Net(lambda net, x: F.dropout(net.b(net.a(x)) * outside))
    outside = nn.Parameter(torch.ones(2))
    net.a.weight.grad = grad = torch.ones(2, 2)
    net.b.requires_grad_(False)
    optimizer = torch.optim.Adam([net.a.bias])
    net.a.bias.register_post_accumulate_grad_hook(lambda _: optimizer.step())
    before, state = copy.deepcopy(net.state_dict()), torch.get_rng_state()
    module_to_jax(net, X)
    torch.testing.assert_close((net.state_dict(), torch.get_rng_state()), (before, state))
    assert net.a.weight.grad is grad
    assert (grad.sum(), outside.grad, net.a.bias.grad, optimizer.state) == (4, None, None, {})
    assert not net.b.weight.requires_grad


def ill_conditioned(net, x):
    # Torch rewrites lerp, which then rounds in another way; the rest is that rounding, magnified.
    hidden = net.a(x)
    return (torch.lerp(hidden, hidden.exp(), 0.3) - 0.7 * hidden - 0.3 * hidden.exp()) * 1e7


HARMLESS = {
    "dropout": lambda net, x: F.dropout1d(F.dropout(net.a(x).T.relu_())) + torch.randn(4),
    "ill-conditioned": ill_conditioned,
    "integers": lambda net, x: net.a(x).argmax(1),
    "not finite": lambda net, x: F.smooth_l1_loss(net.a(x).log(), x) / 0,
    "reads data": lambda net, x: x * net.a.weight.data[0],
}


@pytest.mark.parametrize("function", HARMLESS.values(), ids=HARMLESS)
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_check_finds_nothing_where_nothing_is_lost(function, dtype):
    net = Net(function).to(dtype)
    net.a.weight.register_hook(lambda g: None)
    with warnings.catch_warnings(record=True) as said:
        warnings.simplefilter("always")
        module_to_jax(net, X.to(dtype))
    assert not said


def test_a_module_from_inference_mode_is_compared():
    with torch.inference_mode():
        net = nn.Linear(2, 2, bias=False)
    assert compare(net, lambda p, x: x @ p["weight"].T, X, params=to_jax(net.state_dict()))
    assert net.weight.is_inference()


def test_a_call_that_is_too_large_to_check_says_so(monkeypatch):
    monkeypatch.setattr(faults, "_BYTES_LIMIT", 100)
    with pytest.warns(UserWarning, match="not checked .* check=True"):
        module_to_jax(Net(), X)
    with pytest.warns(UserWarning, match="state that export"):
        module_to_jax(Net(lambda net, x: counted(net, net.a(x))), X, check=True)


def test_a_cumulative_batch_norm_is_named():
    with pytest.raises(ValueError, match=r"momentum=None, 1 \(BatchNorm1d\)"):
        module_to_jax(nn.Sequential(nn.ReLU(), nn.BatchNorm1d(2, momentum=None)), X)


def test_integers_beyond_32_bits_are_right_or_refused():
    ids, largest = torch.tensor([3, 70000, 5]), torch.iinfo(torch.int64).max
    apply, params = module_to_jax(Net(lambda _, x: x.masked_fill(x < 4, largest).min()), ids)
    assert apply(params, ids.int().numpy()) == 5
    for function in (lambda _, x: x.masked_fill(x < 4, largest), lambda _, x: x * x % 7):
        with pytest.raises(ValueError, match=r"aten\.m.* beyond 32 bits.*jax_enable_x64"):
            module_to_jax(Net(function), ids)
    apply, params = module_to_jax(Net(lambda _, x: x % 2**32), ids)
    with pytest.raises(ValueError, match="4294967296 does not fit"):
        apply(params, ids.int().numpy())
