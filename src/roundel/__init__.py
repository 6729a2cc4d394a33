"""Low-precision training and quantization for JAX."""

from roundel.arrays.backends.choice import schedule
from roundel.arrays.files import load, save
from roundel.arrays.qarray import QArray, decode, encode
from roundel.arrays.quantize import Quantizer, quantize
from roundel.arrays.recovery import encode_exactly
from roundel.arrays.stored_grids import grids_of
from roundel.budget.allocation import Allocation
from roundel.budget.any_model import choose_block_formats, choose_formats
from roundel.budget.files import load_rules
from roundel.formats.base import Format
from roundel.formats.elements import Element, FixedPoint, Float
from roundel.formats.elements.codebook import Codebook
from roundel.formats.elements.logarithmic import Logarithmic
from roundel.formats.elements.p3109 import P3109
from roundel.formats.elements.posit import Posit
from roundel.formats.names import parse_format, register_format
from roundel.formats.scaled import BFP, HBFP, MX, NVFP4, BlockScaled, Int, Scaled
from roundel.formats.scalings.protocol import Scales, Scaling
from roundel.learned.config import RoundingConfig
from roundel.learned.heads import Head
from roundel.learned.many_blocks import learn_blocks
from roundel.learned.names import register_name
from roundel.learned.one_block import learn_rounding
from roundel.learned.paths import Block
from roundel.learned.relaxations import Relaxation
from roundel.learned.rotation import learn_rotation, rotate_inputs
from roundel.learned.tuning import Tuning
from roundel.ops import fixed_point
from roundel.ops.accumulators import Accumulator, parse_accumulator
from roundel.ops.accumulators.instruction import multiply_add
from roundel.ops.conv import conv_general_dilated
from roundel.ops.dot import dot_general
from roundel.ops.phases import Phases
from roundel.ops.recipe import Pass, Recipe
from roundel.ops.stateful import Delayed, LearnedStep
from roundel.ops.unbiased import Eden, Headroom
from roundel.optim.batch_norm import reestimate_batch_norm
from roundel.optim.fixed_point import fixed_point_sgd
from roundel.optim.gradients import accumulate_gradients, clip_grad_norm, param_groups
from roundel.optim.grid import on_grid, quantize_gradients
from roundel.optim.hyperparams import set_hyperparams, variable
from roundel.optim.loss_scale import dynamic_loss_scale, scale_loss, static_loss_scale
from roundel.optim.optimizers import adam, adamw, lamb, rmsprop, sgd
from roundel.optim.run_config import RunConfig
from roundel.optim.shadow import bfp_shadow, narrow_params, shadow, wide_params, with_shadow
from roundel.optim.sign_and_cayley import cayley_sgd, sign_sgd
from roundel.optim.state import dequantize_state, quantize_state
from roundel.optim.state_saving import restore_state
from roundel.optim.state_sharding import buffer_sharding, is_buffer
from roundel.rewrite.matmuls import quantize_matmuls
from roundel.rewrite.plots import plot_statistics
from roundel.rewrite.ranking import rank_matmuls
from roundel.rewrite.report import report_matmuls
from roundel.rewrite.stacks import stacked_axes
from roundel.rewrite.state import QuantizerState, init_quantizers
from roundel.rewrite.watching import watch_matmuls
from roundel.rounding import down, nearest, nearest_away, stochastic, toward_zero
from roundel.rules import Rules

__all__ = [
    "BFP",
    "HBFP",
    "MX",
    "NVFP4",
    "P3109",
    "Accumulator",
    "Allocation",
    "Block",
    "BlockScaled",
    "Codebook",
    "Delayed",
    "Eden",
    "Element",
    "FixedPoint",
    "Float",
    "Format",
    "Head",
    "Headroom",
    "Int",
    "LearnedStep",
    "Logarithmic",
    "Pass",
    "Phases",
    "Posit",
    "QArray",
    "Quantizer",
    "QuantizerState",
    "Recipe",
    "Relaxation",
    "RoundingConfig",
    "Rules",
    "RunConfig",
    "Scaled",
    "Scales",
    "Scaling",
    "Tuning",
    "accumulate_gradients",
    "adam",
    "adamw",
    "bfp_shadow",
    "buffer_sharding",
    "cayley_sgd",
    "choose_block_formats",
    "choose_formats",
    "clip_grad_norm",
    "conv_general_dilated",
    "decode",
    "dequantize_state",
    "dot_general",
    "down",
    "dynamic_loss_scale",
    "encode",
    "encode_exactly",
    "fixed_point",
    "fixed_point_sgd",
    "grids_of",
    "init_quantizers",
    "is_buffer",
    "lamb",
    "learn_blocks",
    "learn_rotation",
    "learn_rounding",
    "load",
    "load_rules",
    "multiply_add",
    "narrow_params",
    "nearest",
    "nearest_away",
    "on_grid",
    "param_groups",
    "parse_accumulator",
    "parse_format",
    "plot_statistics",
    "quantize",
    "quantize_gradients",
    "quantize_matmuls",
    "quantize_state",
    "rank_matmuls",
    "reestimate_batch_norm",
    "register_format",
    "register_name",
    "report_matmuls",
    "restore_state",
    "rmsprop",
    "rotate_inputs",
    "save",
    "scale_loss",
    "schedule",
    "set_hyperparams",
    "sgd",
    "shadow",
    "sign_sgd",
    "stacked_axes",
    "static_loss_scale",
    "stochastic",
    "toward_zero",
    "variable",
    "watch_matmuls",
    "wide_params",
    "with_shadow",
]
