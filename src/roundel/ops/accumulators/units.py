"""Matrix units: the input types of each, and the step that it takes for them."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, TypeAlias

from roundel.formats.base import Format
from roundel.formats.elements import NAMED_FLOATS, FixedPoint, Float
from roundel.ops.accumulators.addends import Grid
from roundel.ops.accumulators.registers import FixedRegister, FixedSum, FloatRegister
from roundel.ops.accumulators.steps import Fused, Interleaved, Pairwise, RoundedDown, Step
from roundel.rounding import toward_zero

FLOAT32, FLOAT16, BFLOAT16 = (NAMED_FLOATS[name] for name in ("float32", "float16", "bfloat16"))
TF32, FP4, INT8 = Float(8, 10), NAMED_FLOATS["fp4_e2m1"], FixedPoint(8, 0)
_FP8 = (NAMED_FLOATS["fp8_e4m3"], NAMED_FLOATS["fp8_e5m2"])
_FP6 = (NAMED_FLOATS["fp6_e2m3"], NAMED_FLOATS["fp6_e3m2"])
_FP8_FNUZ = (Float(4, 3, bias=8, specials="none"), Float(5, 2, bias=16, specials="none"))
_IEEE = FloatRegister(FLOAT32)

Input: TypeAlias = Float | FixedPoint


class Row(NamedTuple):
    """One instruction. Its two operands can be of any of `inputs`."""

    inputs: tuple[Input, ...]
    step: Step
    float16_step: Step | None = None
    """With a float16 running sum, where the unit has that."""
    scales_products: bool = False
    """Whether it takes block scales."""
    widened: Float | None = None
    """The type that it converts its inputs to."""


class Unit(NamedTuple):
    rows: tuple[Row, ...]
    checked: bool
    """Whether sums that were recorded on the hardware confirm the model."""


def _nvidia_row(
    floors: tuple[int, int], inputs: tuple[Float, ...], terms: int, alignment: int, bits: int = 23
) -> Row:
    """`floors` are the least exponents to align to, for float32 and for float16 sums."""
    step = Fused(FloatRegister(Float(8, bits), toward_zero), terms, alignment, floors[0])
    in_float16 = Fused(FloatRegister(FLOAT16), terms, alignment, floors[1])
    return Row(inputs, step, in_float16 if inputs[0].exponent_bits < 8 else None)


def _wide_rows(row: Callable[..., Row], terms: int, alignment: int) -> tuple[Row, ...]:
    """For 16-bit inputs, and for tf32 with half the terms."""
    halves = (row((type,), terms, alignment) for type in (FLOAT16, BFLOAT16))
    return (*halves, row((TF32,), terms // 2, alignment))


def _through_mma_sync(float16: Row) -> Row:
    assert isinstance(float16.step, Fused) and isinstance(float16.float16_step, Fused)
    return Row(_FP8, Interleaved(float16.step), Interleaved(float16.float16_step), widened=FLOAT16)


def _amd_rows(step: Callable[[FloatRegister, int], Step], terms: dict[Float, int]) -> list[Row]:
    return [Row((type,), step(_IEEE, count)) for type, count in terms.items()]


_volta, _ampere = partial(_nvidia_row, (-132, -19)), partial(_nvidia_row, (-132, -20))
_hopper = partial(_nvidia_row, (-133, -21))
_AMPERE, _HOPPER = _wide_rows(_ampere, 8, 24), _wide_rows(_hopper, 16, 25)
_INTEGERS = Row((INT8,), Fused(FixedRegister(FixedSum(32, 0), wraps=True), 32))
_FMA = Row((FLOAT32,), Fused(_IEEE, 1))
_BLACKWELL = _hopper((*_FP8, *_FP6, FP4), 32, 25)._replace(scales_products=True)
_SYNC = Unit((_through_mma_sync(_HOPPER[0]), _INTEGERS, *_HOPPER), True)
_CDNA3_FP8 = Row(_FP8_FNUZ, RoundedDown(_IEEE, 16, is_fp8=True))
_CDNA3 = _amd_rows(RoundedDown, {FLOAT16: 8, BFLOAT16: 8, TF32: 4})

UNITS = {
    "v100": Unit((_volta((FLOAT16,), 4, 23),), True),
    "t4": Unit((_INTEGERS, _ampere((FLOAT16,), 8, 24)), False),
    "a100": Unit((_INTEGERS, *_AMPERE), True),
    "ada": Unit((_ampere(_FP8, 16, 13, 13), _INTEGERS, *_AMPERE), True),
    "h100": Unit((_hopper(_FP8, 32, 13, 13), _INTEGERS, *_HOPPER), True),
    "b200": Unit((_BLACKWELL, _INTEGERS, *_HOPPER), True),
    "h100-sync": _SYNC,
    "b200-sync": _SYNC,
    "mi100": Unit((_INTEGERS, *_amd_rows(Fused, {FLOAT16: 4, BFLOAT16: 2}), _FMA), False),
    "mi250": Unit((_INTEGERS, *_amd_rows(Pairwise, {FLOAT16: 4, BFLOAT16: 4}), _FMA), False),
    "mi300": Unit((_CDNA3_FP8, _INTEGERS, *_CDNA3, _FMA), False),
}
ALIASES = {
    "turing": "t4",
    "a2": "a100",
    "l40s": "ada",
    "h200": "h100",
    "h200-sync": "h100-sync",
    "cdna1": "mi100",
    "cdna2": "mi250",
    "mi210": "mi250",
    "cdna3": "mi300",
}


class Choice(NamedTuple):
    """A unit's instruction for two operands, and the input type that each is given as."""

    row: Row
    types: tuple[Input, Input]

    def step(self, unit: str, format: Format | FixedSum, elements: Sequence[Format]) -> Step:
        step = self.row.float16_step if format == FLOAT16 else self.row.step
        if step is None:
            raise ValueError(
                f"{unit} has no float16 sum of {_named(self.types[0])} inputs. Sum in float32, "
                "and round the result to float16 if you need to."
            )
        if self.row is _INTEGERS:  # The register counts the steps of the codes' products.
            fraction = sum(x.frac_bits for x in elements if isinstance(x, FixedPoint))
            return Fused(FixedRegister(FixedSum(32, fraction), wraps=True), 32)
        return step

    def grids(self, elements: Sequence[Format]) -> tuple[Grid, Grid]:
        types = elements if self.row is _INTEGERS else [self.row.widened or x for x in self.types]
        return Grid.of(types[0]), Grid.of(types[1])


def choose(unit: str, elements: Sequence[Format], inputs: Format | None) -> Choice:
    """The row for the operands' own types. Failing that, one type's row, if it holds the other.

    With `inputs`, both operands are widened to that type first.
    """
    rows = UNITS[unit].rows
    if inputs is not None:
        for element in elements:
            if not _holds(inputs, element):
                raise ValueError(
                    f"{_named(inputs)} does not hold every value of {element}. Give {unit} wider "
                    "inputs, or round the operand to this type first."
                )
        elements = [inputs, inputs]
    read = elements
    if all(FLOAT32 not in row.inputs for row in rows):
        read = [TF32 if _is(FLOAT32, element) else element for element in elements]
    owned = [[_own_type(row, element) for element in read] for row in rows]
    for row, (left, right) in zip(rows, owned, strict=True):
        if left and right:
            return Choice(row, (left, right))
    for row, own in zip(rows, owned, strict=True):
        for type in filter(None, own):
            if all(_holds(type, element) for element in elements):
                return Choice(row, (type, type))
    types = [type for row in rows for type in row.inputs]
    wider = [type for type in types if all(_holds(type, element) for element in elements)]
    fix = "Round the operands to one of those, or describe an Accumulator of your own."
    if wider:
        fix = f"To widen the operands first, as a kernel would, use '{unit}-inputs={wider[0]}'."
    raise ValueError(
        f"{unit} has no instruction for {_named(elements[0])} times {_named(elements[1])}: it "
        f"takes {', '.join(map(_named, types))}. {fix}"
    )


def _own_type(row: Row, element: Format) -> Input | None:
    return next((type for type in row.inputs if _is(type, element)), None)


def _is(type: Input, element: Format) -> bool:
    """Whether the element has the type's grid, whatever it does on overflow."""
    if isinstance(type, FixedPoint):
        return _holds(type, element)
    same_kind = isinstance(element, Float) and element.exponent_bits == type.exponent_bits
    return same_kind and Grid.of(element)[:2] == Grid.of(type)[:2] and _holds(type, element)


def _holds(type: Format, element: Format) -> bool:
    if isinstance(type, FixedPoint):
        return isinstance(element, FixedPoint) and element.total_bits <= type.total_bits
    if type == FLOAT32 or (type == TF32 and element == FLOAT32):  # tf32 is read from float32.
        return True
    wide, narrow = Grid.of(type), Grid.of(element)
    if narrow.step == 0:
        return element.exact_in_bfloat16 and type in (BFLOAT16, TF32)
    return narrow.bits <= wide.bits and narrow.step >= wide.step and narrow.largest <= wide.largest


def _named(type: Format) -> str:
    return "tf32" if type == TF32 else "int8" if type == INT8 else str(type)
