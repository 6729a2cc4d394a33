"""Optimizers, their state and their weights, at any precision."""

from roundel.optim.batch_norm import reestimate_batch_norm
from roundel.optim.fixed_point import fixed_point_sgd
from roundel.optim.gradients import accumulate_gradients, clip_grad_norm, param_groups
from roundel.optim.hyperparams import set_hyperparams, variable
from roundel.optim.loss_scale import dynamic_loss_scale, scale_loss, static_loss_scale
from roundel.optim.optimizers import adam, adamw, lamb, rmsprop, sgd
from roundel.optim.run_config import RunConfig
from roundel.optim.state import dequantize_state, quantize_state

__all__ = [
    "RunConfig",
    "accumulate_gradients",
    "adam",
    "adamw",
    "clip_grad_norm",
    "dequantize_state",
    "dynamic_loss_scale",
    "fixed_point_sgd",
    "lamb",
    "param_groups",
    "quantize_state",
    "reestimate_batch_norm",
    "rmsprop",
    "scale_loss",
    "set_hyperparams",
    "sgd",
    "static_loss_scale",
    "variable",
]
