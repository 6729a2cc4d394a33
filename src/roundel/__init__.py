"""Low-precision training and quantization for JAX."""

from roundel.learned import *  # noqa: F403
from roundel.optim import *  # noqa: F403
from roundel.rewrite import *  # noqa: F403
from roundel.rules import Rules as Rules
