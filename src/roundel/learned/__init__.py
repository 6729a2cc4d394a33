"""Learned rounding: choosing each weight's code so that a block's output changes least."""

from roundel.learned.config import RoundingConfig
from roundel.learned.many_blocks import learn_blocks
from roundel.learned.names import register_name
from roundel.learned.one_block import learn_rounding
from roundel.learned.optimizers import cayley_sgd, sign_sgd
from roundel.learned.paths import Block
from roundel.learned.relaxations import Relaxation
from roundel.learned.rotation import learn_rotation, rotate_inputs
from roundel.learned.tuning import Tuning

__all__ = [
    "Block",
    "Relaxation",
    "RoundingConfig",
    "Tuning",
    "cayley_sgd",
    "learn_blocks",
    "learn_rotation",
    "learn_rounding",
    "register_name",
    "rotate_inputs",
    "sign_sgd",
]
