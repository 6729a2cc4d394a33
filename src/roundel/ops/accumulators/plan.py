"""What an accumulator does with two particular operands: its step, and where their scales go."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from roundel.formats.base import Format
from roundel.formats.elements import Float
from roundel.ops.accumulators import units
from roundel.ops.accumulators.accumulator import Accumulator, SumFormat
from roundel.ops.accumulators.addends import Grid
from roundel.ops.accumulators.registers import FixedRegister, FixedSum, FloatRegister, Register
from roundel.ops.accumulators.steps import Fused, Grouped, Step
from roundel.rounding import Rounding, toward_zero

_FP4_BLOCK = 16


class Operand(NamedTuple):
    """An operand, as far as the choice of arithmetic goes."""

    element: Format
    scales: Literal["power of two", "e4m3", "float"] | None = None
    """The kind of those that are not simply applied to the result."""
    run: int = 0
    """They are constant over this many terms at a time; with 0, over each whole sum."""


class Plan(NamedTuple):
    step: Step
    grids: tuple[Grid, Grid]
    interval: int | None
    """The terms between promotions."""
    scales_at: Literal["promotion", "products", "blocks"] = "promotion"
    """Where block scales multiply: promoted sums, products, or the exact sums within a step."""
    reads_tf32: bool = False

    @property
    def hides_overflow(self) -> bool:
        """Whether a sum can be finite after it or one of its products overflowed."""
        registers = [self.step.register, getattr(self.step, "product_register", None)]
        formats = [register.format for register in registers if register is not None]
        return any(isinstance(x, FixedSum) or x.overflow == "saturate" for x in formats)


def plan_for(accumulator: Accumulator, operands: Sequence[Operand], length: int) -> Plan:
    """For sums of `length` terms."""
    run = math.gcd(*(operand.run for operand in operands))
    if accumulator.unit is not None:
        return _unit_plan(accumulator, accumulator.unit, operands, run, length)
    register = _register(accumulator.format, accumulator.rounding, accumulator.overflow == "wrap")
    products = accumulator.products and _register(
        accumulator.products, accumulator.product_rounding
    )
    step = Fused(register, accumulator.terms, accumulator.alignment_bits, product_register=products)
    promoted_within_blocks = run % (accumulator.promote or length) == 0
    on_products = not promoted_within_blocks and isinstance(register, FloatRegister)
    left, right = (_own_grid(accumulator, operand, on_products) for operand in operands)
    if on_products:
        return Plan(step, (left, right), accumulator.promote, "products")
    return Plan(step, (left, right), _interval(accumulator, operands, run, length))


def _unit_plan(
    accumulator: Accumulator, unit: str, operands: Sequence[Operand], run: int, length: int
) -> Plan:
    elements = [operand.element for operand in operands]
    choice = units.choose(unit, elements, accumulator.inputs)
    step, grids = choice.step(unit, accumulator.format, elements), choice.grids(elements)
    kinds = {operand.scales for operand in operands}
    plan = None
    if choice.row.scales_products and accumulator.format == units.FLOAT32 and kinds != {None}:
        is_fp4 = choice.types == (units.FP4, units.FP4) and run != 1
        if is_fp4 and kinds in ({"power of two"}, {"e4m3"}):
            # A short block stands for one that a kernel pads with zeros.
            block = run if 0 < run < _FP4_BLOCK else math.gcd(run, _FP4_BLOCK)
            grouped = Grouped(FloatRegister(units.FLOAT32, toward_zero), block)
            plan = Plan(grouped, grids, accumulator.promote, "blocks")
        elif kinds <= {"power of two", None}:
            left, right = (Grid(grid.bits, grid.min_exponent) for grid in grids)
            plan = Plan(step, (left, right), accumulator.promote, "products")
    if plan is None:
        interval = _interval(accumulator, operands, run, length)
        plan = Plan(step, grids, interval, reads_tf32=units.TF32 in choice.types)
    if accumulator.promote and accumulator.promote % plan.step.terms:
        raise ValueError(
            f"{unit} takes {plan.step.terms} terms in a step for {elements[0]} times "
            f"{elements[1]}. Make promote a multiple of that, and not {accumulator.promote}."
        )
    return plan


def _interval(
    accumulator: Accumulator, operands: Sequence[Operand], run: int, length: int
) -> int | None:
    """Promote wherever a scale changes, and wherever the accumulator asks."""
    if run == 1 and accumulator.promote != 1:
        element = next(
            operand.element for operand in operands if operand.run <= 1 and operand.scales
        )
        raise ValueError(
            f"The scales of a {element} operand change from each term of a sum to the next, so "
            f"{accumulator} would have nothing to add up. That happens to a reused copy whose "
            "blocks lie along another axis, and under a convolution's sliding window. Give this "
            "pass its own quantizers, one scale for the tensor, or no accumulator."
        )
    interval = math.gcd(run, accumulator.promote or 0)
    return interval or (length if any(operand.scales for operand in operands) else None)


def _own_grid(accumulator: Accumulator, operand: Operand, on_products: bool) -> Grid:
    grid = Grid.of(operand.element)
    if accumulator.alignment_bits is None:  # An exact sum needs each product's true exponent.
        grid = grid._replace(min_exponent=Grid().min_exponent)
    if not (on_products and operand.scales):
        return grid
    return Grid(grid.bits, grid.min_exponent) if operand.scales == "power of two" else Grid()


def _register(format: SumFormat, rounding: Rounding, wraps: bool = False) -> Register:
    if isinstance(format, Float):
        return FloatRegister(format, rounding)
    assert isinstance(format, FixedSum)
    return FixedRegister(format, rounding, wraps)
