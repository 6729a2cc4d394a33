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
    is_uneven: bool = False
    """Whether they vary within those runs all the same, as microexponents do, and as blocks do
    under a convolution's window. The largest of a run then stands for it."""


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
    format, rounding = accumulator.products, accumulator.product_rounding
    products = None if format is None else _register(format, rounding)
    step = Fused(register, accumulator.terms, accumulator.alignment_bits, product_register=products)
    is_even = not any(operand.is_uneven for operand in operands)
    promoted_within_blocks = is_even and run % (accumulator.promote or length) == 0
    on_products = not promoted_within_blocks and isinstance(register, FloatRegister)
    grids = [Grid.of(operand.element) for operand in operands]
    if accumulator.alignment_bits is None:  # An exact sum needs each product's true exponent.
        grids = [grid._replace(min_exponent=Grid().min_exponent) for grid in grids]
    if on_products:
        return Plan(step, _scaled(grids, operands, True), accumulator.promote, "products")
    interval = _interval(accumulator, operands, run, length)
    return Plan(step, _scaled(grids, operands, False), interval)


def _unit_plan(
    accumulator: Accumulator, unit: str, operands: Sequence[Operand], run: int, length: int
) -> Plan:
    elements = [operand.element for operand in operands]
    choice = units.choose(unit, elements, accumulator.inputs)
    step, grids = choice.step(unit, accumulator.format, elements), choice.grids(elements)
    kinds = {operand.scales for operand in operands}
    plan = None
    if choice.row.scales_products and accumulator.format == units.FLOAT32 and kinds != {None}:
        is_even = run != 1 and not any(operand.is_uneven for operand in operands)
        is_fp4 = is_even and choice.types == (units.FP4, units.FP4)
        if is_fp4 and kinds in ({"power of two"}, {"e4m3"}):
            # A short block stands for one that a kernel pads with zeros.
            block = run if 0 < run < _FP4_BLOCK else math.gcd(run, _FP4_BLOCK)
            grouped = Grouped(FloatRegister(units.FLOAT32, toward_zero), block)
            plan = Plan(grouped, grids, accumulator.promote, "blocks")
        elif kinds <= {"power of two", None}:
            plan = Plan(step, _scaled(grids, operands, True), accumulator.promote, "products")
    if plan is None:
        interval = _interval(accumulator, operands, run, length)
        grids = _scaled(grids, operands, False)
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
        raise ValueError(
            f"An operand's scales change from each term of a sum to the next, so {accumulator} "
            "would have nothing to add up. That happens to a reused copy whose blocks lie along "
            "another axis. Give this pass its own quantizers, or use tiles or a tensor's scale."
        )
    interval = math.gcd(run, accumulator.promote or 0)
    return interval or (length if any(operand.scales for operand in operands) else None)


def _scaled(
    grids: Sequence[Grid], operands: Sequence[Operand], on_products: bool
) -> tuple[Grid, Grid]:
    """The grids of the factors, with whatever scales multiply them first."""

    def scaled(grid: Grid, operand: Operand) -> Grid:
        if not (operand.scales and (on_products or operand.is_uneven)):
            return grid
        return Grid(grid.bits, grid.min_exponent) if operand.scales == "power of two" else Grid()

    left, right = map(scaled, grids, operands)
    return left, right


def _register(format: SumFormat, rounding: Rounding, wraps: bool = False) -> Register:
    if isinstance(format, Float):
        return FloatRegister(format, rounding)
    assert isinstance(format, FixedSum)
    return FixedRegister(format, rounding, wraps)
