import json
import math

import pytest
import torch

from tests import golden
from tests.bridge.poptorch_stand_ins import poptorch
from torch_bridge import describe_optimizer, optimizer_to_optax

OUR_NAMES = {
    "learningRate": "learning_rate",
    "weightDecay": "weight_decay",
    "velocityScaling": "velocity_scaling",
    "maxWeightNorm": "max_weight_norm",
    "beta1": "b1",
    "beta2": "b2",
    "alpha": "decay",
}


def build(case):
    settings, inputs = case["settings"], case["inputs"]
    module = torch.nn.ParameterList(torch.zeros(2) for _ in inputs["group_overrides"])
    groups = [{"params": [p], **g} for p, g in zip(module, inputs["group_overrides"], strict=True)]
    arguments = inputs["constructor_args"]
    if settings["flavour"] == "torch":
        return getattr(torch.optim, settings["optimizer"])(groups, **arguments), module
    return poptorch(settings["optimizer"], groups, inputs["marks"], **arguments), module


def poptorch_kind(described):
    kind, options = described["kind"].upper(), described["options"]
    if kind == "SGD":
        return "SGD1" if options["combined"] else "SGD2"
    if kind == "RMSPROP":
        return kind + "_CENTERED" * described["groups"][0]["centered"]["value"]
    return kind + "_NO_BIAS" * (not options["bias_correction"])


@pytest.mark.parametrize("case", golden.cases("optimizers", "poptorch_describe"))
def test_vectors(case):
    optimizer, module = build(case)
    if "lifted" in case:
        assert optimizer_to_optax(optimizer, module)[1]
        return
    if "error" in case["expected"]:
        with pytest.raises(TypeError, match="Adagrad cannot be converted"):
            describe_optimizer(optimizer)
        return
    mode = "dynamic" if case["settings"]["automatic_loss_scaling"] else "static"
    described = describe_optimizer(optimizer, loss_scale=mode, warn=False)
    described = json.loads(json.dumps(described, allow_nan=False))
    options, expected = described["options"], dict(case["expected"]["description"])
    assert poptorch_kind(described) == expected.pop("optimizer_type")
    assert (options["mean"] == "running_mean") == (case["expected"]["mean_strategy"] == "Running")

    ours = [described["defaults"] | {"lossScaling": described["loss_scale"]}, *described["groups"]]
    for group, theirs in zip(
        ours, [expected.pop("defaults"), *expected.pop("groups")], strict=True
    ):
        assert {key: list(group[OUR_NAMES.get(key, key)].values()) for key in theirs} == theirs

    first, second = ("nu", "mu") if described["kind"] == "rmsprop" else ("mu", "nu")
    buffers = {
        "accumType": "gradient",
        "velocityAccumType": "accumulator",
        "firstOrderMomentumAccumType": first,
        "secondOrderMomentumAccumType": second,
    }
    fixed = {key: options.get(f"{name}_dtype") == "float16" for key, name in buffers.items()}
    fixed |= {"maxGradNorm": options["max_grad_norm"] or "inf"}
    fixed |= {"useTfVariant": options.get("tf_variant")}
    assert {key: fixed[key] for key in expected} == expected
    assert optimizer_to_optax(optimizer, module, loss_scale=mode, warn=False)[1]


def weights():
    return [torch.zeros(1, requires_grad=True)]


def test_adamw_is_never_taken_for_adam():
    class Mine(torch.optim.AdamW):
        pass

    for optimizer in (Mine(weights()), torch.optim.Adam(weights(), decoupled_weight_decay=True)):
        assert describe_optimizer(optimizer)["kind"] == "adamw"


class OwnStep(torch.optim.Adam):
    def step(self, closure=None):
        return super().step(closure)


def with_attribute():
    optimizer = torch.optim.SGD(weights())
    optimizer.lookahead = 5
    return optimizer


def with_hook():
    optimizer = torch.optim.SGD(weights())
    optimizer.register_step_post_hook(print)
    return optimizer


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: OwnStep(weights()), "OwnStep has its own step"),
        (lambda: torch.optim.SGD([{"params": weights(), "lr_scale": 2}]), "'lr_scale' is unknown"),
        (with_attribute, "'lookahead' is unknown"),
        (with_hook, "step hooks"),
        (lambda: poptorch("SGD", weights(), velocity_scaling=8), "not by velocity_scaling"),
    ],
)
def test_warnings_come_once_and_can_be_turned_off(make, message):
    optimizer = make()
    describe_optimizer(optimizer, warn=False)
    with pytest.warns(UserWarning, match=message) as caught:
        describe_optimizer(optimizer)
        describe_optimizer(optimizer)
    assert len(caught) == 1


def test_schedulers_and_implementation_flags_pass_silently():
    optimizer = torch.optim.Adam(weights(), torch.tensor(0.5), foreach=False)
    torch.optim.lr_scheduler.OneCycleLR(optimizer, 25.0, total_steps=10)
    group = describe_optimizer(optimizer, variable="b1")["groups"][0]
    assert group["learning_rate"] == {"value": 1.0, "constant": False}
    assert (group["b1"]["constant"], group["b2"]["constant"]) == (False, True)


def test_bad_settings_are_named():
    with pytest.raises(ValueError, match="max_grad_norm must be positive, not nan"):
        describe_optimizer(poptorch("Adam", weights(), max_grad_norm=math.nan))
    with pytest.raises(ValueError, match="Did you mean 'momentum'"):
        describe_optimizer(torch.optim.SGD(weights()), variable=["momentun"])
    groups = [{"params": weights(), "loss_scaling": scale} for scale in (1, 2)]
    with pytest.raises(ValueError, match="loss_scaling belongs to the whole optimizer"):
        describe_optimizer(torch.optim.SGD(groups))
