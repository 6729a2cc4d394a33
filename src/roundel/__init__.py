"""Low-precision training and quantization for JAX."""
# ruff: noqa: F401

from roundel.arrays.files import load, save
from roundel.arrays.qarray import QArray, decode, encode
from roundel.arrays.quantize import Quantizer, quantize
from roundel.formats.base import Format
from roundel.formats.elements import FixedPoint, Float
from roundel.formats.names import parse_format
from roundel.formats.scaled import BFP, HBFP, MX, NVFP4, Int, Scaled
from roundel.learned import *  # noqa: F403
from roundel.ops import fixed_point
from roundel.ops.conv import conv_general_dilated
from roundel.ops.dot import dot_general
from roundel.ops.recipe import Pass, Recipe
from roundel.optim import *  # noqa: F403
from roundel.optim.grid import on_grid, quantize_gradients, with_shadow
from roundel.optim.shadow import bfp_shadow, narrow_params, shadow, wide_params
from roundel.rewrite import *  # noqa: F403
from roundel.rounding import down, nearest, nearest_away, stochastic, toward_zero
from roundel.rules import Rules
