"""The sums of matrix units, bit for bit: NVIDIA's, AMD's, and a user's own."""

from roundel.ops.accumulators.accumulator import Accumulator
from roundel.ops.accumulators.names import as_accumulator, parse_accumulator
from roundel.ops.accumulators.passes import summed, summed_with_overflow

__all__ = ["Accumulator", "as_accumulator", "parse_accumulator", "summed", "summed_with_overflow"]
