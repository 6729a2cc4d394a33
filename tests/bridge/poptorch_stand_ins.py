"""Optimizers that carry PopTorch's attributes. PopTorch itself needs Graphcore's SDK."""

import torch

WHOLE_OPTIMIZER = (
    *("loss_scaling", "accum_type", "velocity_accum_type", "use_combined_accum", "max_grad_norm"),
    *("first_order_momentum_accum_type", "second_order_momentum_accum_type"),
    *("bias_correction", "use_tf_variant"),
)


class LAMB(torch.optim.Optimizer):
    def __init__(self, params, lr=1e-3, weight_decay=0.01, max_weight_norm=None):
        defaults = {"lr": lr, "betas": (0.9, 0.999), "eps": 1e-8, "weight_decay": weight_decay}
        super().__init__(params, {**defaults, "max_weight_norm": max_weight_norm})


class VariableAttributes:
    def __init__(self, names):
        self.names = set(names)

    def isConstant(self, name):
        return name not in self.names


def poptorch(kind, params, marks=None, **arguments):
    """As in PopTorch, exactly the arguments that are given are variable, unless marked."""
    marks = marks or {}
    variable = [name for name in [*arguments, *marks] if marks.get(name) != "constant"]
    extras = {name: arguments.pop(name) for name in WHOLE_OPTIMIZER if name in arguments}
    scaling = arguments.pop("velocity_scaling", None)
    optimizer = (LAMB if kind == "LAMB" else getattr(torch.optim, kind))(params, **arguments)
    for name, value in extras.items():
        setattr(optimizer, name, getattr(torch, value) if name.endswith("_type") else value)
    for group in (optimizer.defaults, *optimizer.param_groups) if scaling else ():
        group["velocity_scaling"] = scaling
    optimizer.variable_attrs = VariableAttributes(variable)
    return optimizer
