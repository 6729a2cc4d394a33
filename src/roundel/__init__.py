"""Low-precision training and quantization for JAX."""
# ruff: noqa: F401

from roundel.arrays.qarray import QArray, decode, encode
from roundel.arrays.quantize import Quantizer, quantize
from roundel.formats.base import Format
from roundel.formats.elements import FixedPoint, Float
from roundel.formats.names import parse_format
from roundel.formats.scaled import BFP, HBFP, MX, NVFP4, Int, Scaled
from roundel.learned import *  # noqa: F403
from roundel.optim import *  # noqa: F403
from roundel.rewrite import *  # noqa: F403
from roundel.rounding import down, nearest, nearest_away, stochastic, toward_zero
from roundel.rules import Rules
