"""Recipes: a quantizer for each operand of a product's three passes."""

import dataclasses
from typing import Any

from roundel.arrays.quantize import Quantizer
from roundel.formats.elements import FixedPoint
from roundel.formats.names import FormatLike
from roundel.formats.scaled import BFP, MX, NVFP4, Int, Scaled
from roundel.ops.accumulators import Accumulator, as_accumulator
from roundel.ops.passes import Operand as Operand
from roundel.ops.passes import Pass as Pass
from roundel.ops.stateful import Delayed, LearnedStep
from roundel.ops.unbiased import Eden, Headroom
from roundel.rounding import Rounding, nearest, stochastic


@dataclasses.dataclass(frozen=True)
class Recipe:
    """The quantizers of y = product(input, weight) and of its two gradients.

    Attributes:
      forward: for (input, weight).
      input_grad: for (cotangent, weight).
      weight_grad: for (cotangent, input).
      name: a label for reports.
      needs_weight: in a whole model, leave products that have no weight, as attention's, in float.

    By default products accumulate in float32, and the backward passes multiply a float cotangent
    by the operands that the forward pass saw.

    >>> Recipe(Pass("mxfp8", "mxfp4")).needs_key, Recipe.hbfp().needs_key
    (False, True)
    """

    forward: Pass
    input_grad: Pass = dataclasses.field(default_factory=lambda: Pass(None, "reuse"))
    weight_grad: Pass = dataclasses.field(default_factory=lambda: Pass(None, "reuse"))
    name: str = dataclasses.field(default="custom", compare=False)
    needs_weight: bool = dataclasses.field(default=False, kw_only=True)

    def __post_init__(self) -> None:
        if not all(isinstance(each, Pass) for each in self.passes):
            raise TypeError(
                "A Recipe is made of passes, as in Recipe(Pass(input_format, weight_format)). "
                "For one format everywhere, use Recipe.uniform(format)."
            )
        if "reuse" in (self.forward.left, self.forward.right, self.input_grad.left):
            raise ValueError(
                "The forward operands and the cotangent of input_grad have no earlier copy to "
                '"reuse". Give each a quantizer, or None.'
            )
        for operand, origin, user in [
            (self.input_grad.right, self.forward, self.input_grad),
            (self.weight_grad.right, self.forward, self.weight_grad),
            (self.weight_grad.left, self.input_grad, self.weight_grad),
        ]:
            if operand == "reuse" and (origin.hadamard or user.hadamard):
                raise ValueError(
                    'A pass with a Hadamard transform shares no copies. Replace "reuse" by a '
                    "quantizer, or None."
                )
        if self.forward.requantize:
            raise ValueError("requantize is for the backward passes. Leave it out of forward.")
        for each in self.passes[1:]:
            if each.requantize and self.forward.hadamard:
                raise ValueError(
                    "A forward pass with a Hadamard transform shares no copies. Leave out "
                    "requantize."
                )
            if any(getattr(x, "gradient", None) == "masked" for x in (each.left, each.right)):
                raise ValueError(
                    "Only the forward pass has a gradient to mask, or a step to learn. Give the "
                    'backward passes plain quantizers, or "reuse".'
                )
        if isinstance(self.forward.left, LearnedStep) and self.forward.left.per_channel:
            raise ValueError(
                "An input's rows change from batch to batch, so it has one step in all. Give it "
                "LearnedStep(bits, per_channel=False)."
            )
        if all(each.is_exact for each in self.passes):
            raise ValueError("This recipe quantizes nothing. Give at least one operand a format.")

    @property
    def passes(self) -> tuple[Pass, Pass, Pass]:
        return self.forward, self.input_grad, self.weight_grad

    @property
    def quantizers(self) -> list[Quantizer]:
        return [quantizer for each in self.passes for quantizer in each.quantizers]

    @property
    def needs_key(self) -> bool:
        """Whether any pass rounds at random."""
        return any(each.needs_key for each in self.passes)

    @property
    def takes_key(self) -> bool:
        """Whether a key may change the result, as it may that of a user's function."""
        return self.needs_key or any(quantizer.takes_key for quantizer in self.quantizers)

    def with_accumulator(self, accumulator: Accumulator | str) -> "Recipe":
        """The same recipe, with this accumulator in all three passes.

        >>> str(Recipe.fp8().with_accumulator("h100"))
        'fp8@h100'
        """
        accumulator = as_accumulator(accumulator)
        passes = [dataclasses.replace(each, accumulator=accumulator) for each in self.passes]
        name = f"{self.name.partition('@')[0]}@{accumulator}"
        return Recipe(passes[0], passes[1], passes[2], name, needs_weight=self.needs_weight)

    def __str__(self) -> str:
        return self.name

    @classmethod
    def uniform(cls, format: FormatLike, rounding: Rounding = nearest) -> "Recipe":
        """One format for all six operands, each quantized afresh along its contracted axes."""
        quantizer = Quantizer(format, rounding)
        each = Pass(quantizer, quantizer)
        return cls(each, each, each, str(quantizer.format))

    @classmethod
    def shared(cls, format: FormatLike, rounding: Rounding = nearest) -> "Recipe":
        """Input, weight and cotangent are each quantized once, and that copy serves every pass.

        With an `HBFP` format and operands in torch's layouts, this is HBFPEmulator's layer.
        """
        quantizer = Quantizer(format, rounding)
        return cls._once(quantizer, quantizer, str(quantizer.format))

    @classmethod
    def hbfp(
        cls, mantissa_bits: int = 7, tile: int = 32, rounding: Rounding = stochastic
    ) -> "Recipe":
        """Hybrid block floating point: square `BFP` tiles, or one block with `tile=0`."""
        quantizer = Quantizer(BFP(mantissa_bits, (tile, tile) if tile else None), rounding)
        return cls._once(quantizer, quantizer, f"hbfp{mantissa_bits + 1}")

    @classmethod
    def mxfp8(cls, rounding: Rounding = nearest, scale_rule: Any = "ceil") -> "Recipe":
        """MXFP8 (E4M3) everywhere. The default scale rule clips nothing."""
        return cls._microscaling("fp8_e4m3", "mxfp8", rounding, scale_rule)

    @classmethod
    def mxfp6(cls, rounding: Rounding = nearest, scale_rule: Any = "ceil") -> "Recipe":
        """MXFP6 (E2M3) everywhere."""
        return cls._microscaling("fp6_e2m3", "mxfp6", rounding, scale_rule)

    @classmethod
    def mxfp4(cls, rounding: Rounding = nearest, scale_rule: Any = "ceil") -> "Recipe":
        """MXFP4 everywhere."""
        return cls._microscaling("fp4_e2m1", "mxfp4", rounding, scale_rule)

    @classmethod
    def nvfp4(cls) -> "Recipe":
        """NVIDIA's recipe (arXiv 2509.25149): weights in 16 x 16 tiles, the rest in runs of 16,
        stochastic rounding for gradients, and a Hadamard transform in the weight gradient.
        Block scales may be subnormal, as in Transformer Engine."""
        runs, tiles = (NVFP4(block, subnormal_scales=True) for block in (16, (16, 16)))
        forward, gradient = Pass(runs, tiles), Quantizer(runs, stochastic)
        return cls(forward, Pass(gradient, "reuse"), Pass(gradient, runs, hadamard=16), "nvfp4")

    @classmethod
    def mxfp4_sr(cls, forward: FormatLike = "bfloat16") -> "Recipe":
        """MXFP4 in the backward passes, with no bias, as in mxfp4-llm: a Hadamard transform of 64
        with fresh signs, then stochastic rounding of three quarters of each value."""
        unbiased = Headroom(MX("fp4_e2m1", scale_rule="floor"), stochastic)
        backward = Pass(unbiased, unbiased, hadamard=64, fresh_signs=True)
        return cls(Pass(forward, forward), backward, backward, "mxfp4-sr")

    @classmethod
    def quartet2(cls) -> "Recipe":
        """Quartet II: NVFP4 by Four Over Six forward. Backward, MS-EDEN of the cotangent and of the
        forward copies, after a Hadamard transform of 128 with fresh signs."""
        backward = Pass(Eden(), Eden(), hadamard=128, fresh_signs=True, requantize=True)
        return cls(Pass("nvfp4-4over6", "nvfp4-4over6"), backward, backward, "quartet2")

    @classmethod
    def bitnet(cls) -> "Recipe":
        """BitNet b1.58: ternary weights, and 8-bit inputs with a scale for each token."""
        return cls(Pass("bitnet_int8", "ternary"), name="bitnet", needs_weight=True)

    @classmethod
    def fp8_delayed(cls, history: int = 1024, margin: int = 0) -> "Recipe":
        """`fp8`, with each scale from the amax of earlier steps, as in Transformer Engine."""
        forward = Delayed("fp8_e4m3", history=history, margin=margin)
        backward = Delayed("fp8_e5m2", history=history, margin=margin)
        return cls._once(forward, backward, "fp8-delayed")

    @classmethod
    def fp8_block(cls, block: int = 128) -> "Recipe":
        """DeepSeek-V3's recipe: E4M3 with float32 scales, weights in tiles and the rest in runs."""
        runs, tiles = Scaled("fp8_e4m3", block), Scaled("fp8_e4m3", (block, block))
        return cls(Pass(runs, tiles), Pass(runs, "reuse"), Pass(runs, runs), "fp8-block")

    @classmethod
    def lsq(cls, bits: int = 4) -> "Recipe":
        """Weights alone, with a learned step for each output channel, as in ParetoQ."""
        return cls(Pass(None, LearnedStep(bits)), name=f"lsq{bits}")

    @classmethod
    def fp8(cls, rounding: Rounding = nearest) -> "Recipe":
        """E4M3 inputs and weights and E5M2 cotangents, each scaled by its own current amax."""
        forward, backward = (Quantizer(Scaled(e), rounding) for e in ("fp8_e4m3", "fp8_e5m2"))
        return cls._once(forward, backward, "fp8")

    @classmethod
    def int8(cls, rounding: Rounding = nearest) -> "Recipe":
        """Integers from -127 to 127, with a float32 scale for each row or column."""
        format = Int(8, "channel", full_range=False, scale_dtype="float32")
        return dataclasses.replace(cls.uniform(format, rounding), name="int8")

    @classmethod
    def fixed_point(
        cls,
        forward: FormatLike = FixedPoint(16, 10),  # noqa: B008 (frozen)
        backward: FormatLike = FixedPoint(16, 15),  # noqa: B008
        rounding: Rounding = stochastic,
    ) -> "Recipe":
        """Inputs and weights on one fixed grid, and cotangents on another."""
        return cls._once(Quantizer(forward, rounding), Quantizer(backward, rounding), "fixed-point")

    @classmethod
    def weights_only(
        cls, format: FormatLike = "int4-g64", rounding: Rounding = nearest
    ) -> "Recipe":
        """Quantization-aware training: quantized weights with a straight-through gradient."""
        quantizer = Quantizer(format, rounding)
        return cls(Pass(None, quantizer), name=f"weights:{quantizer.format}")

    @classmethod
    def _once(cls, forward: Quantizer, backward: Quantizer, name: str) -> "Recipe":
        return cls(Pass(forward, forward), Pass(backward, "reuse"), Pass("reuse", "reuse"), name)

    @classmethod
    def _microscaling(cls, element: str, name: str, rounding: Rounding, rule: Any) -> "Recipe":
        recipe = cls.uniform(MX(element, scale_rule=rule), rounding)
        return dataclasses.replace(recipe, name=name)
