"""Published formats that are compositions of an element, a block and a scaling."""

from roundel.formats.base import Format
from roundel.formats.elements import FixedPoint
from roundel.formats.elements.codebook import Codebook
from roundel.formats.elements.unsigned import Unsigned
from roundel.formats.scaled import BlockScaled, Scaled
from roundel.formats.scalings.four_over_six import FourOverSix
from roundel.formats.scalings.hif4 import HiF4Scaling
from roundel.formats.scalings.k_quants import SUPER_BLOCK, KQuantScaling
from roundel.formats.scalings.microexponents import MicroexponentScaling
from roundel.formats.scalings.searched import HalfScaling
from roundel.formats.scalings.served import BinaryTwoLevelScaling

# Quantiles of the normal distribution, with zero among them, as QLoRA has them in float32.
_NORMAL_FLOAT = Codebook(
    (
        *(-1.0, -0.6961928, -0.52507305, -0.39491749, -0.28444138, -0.18477343, -0.091050036),
        *(0.0, 0.0795803, 0.1609302, 0.2461123, 0.33791524, 0.44070983, 0.562617, 0.72295684, 1.0),
    )
)
# llama.cpp's non-linear 4-bit values.
_IQ4 = Codebook((-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113))


def _microexponents(magnitude_bits: int) -> Format:
    element = FixedPoint(magnitude_bits + 1, magnitude_bits - 1, symmetric=True)
    return BlockScaled(element, 16, MicroexponentScaling())


CATALOG: dict[str, Format] = {
    "normalfloat4": _NORMAL_FLOAT,
    "nf4": Scaled(_NORMAL_FLOAT, 64),
    "mx4": _microexponents(2),
    "mx6": _microexponents(4),
    "mx9": _microexponents(7),
    "hif4": BlockScaled(FixedPoint(4, 2, symmetric=True), 64, HiF4Scaling()),
    "nvfp4-4over6": FourOverSix(),
    "nvfp4-pow2": BlockScaled("fp4_e2m1", 16, BinaryTwoLevelScaling()),
    # BitNet b1.58's weights and inputs.
    "ternary": Scaled(FixedPoint(2, 0, symmetric=True), rule="absmean", least=1e-5),
    "bitnet_int8": Scaled(FixedPoint(8, 0), "channel", least=1e-5),
    # llama.cpp's types. Q4_0, Q5_0 and Q8_0 are plain integers in groups of 32.
    "q2_k": BlockScaled(Unsigned(2), SUPER_BLOCK, KQuantScaling(16, 4, minimum=True)),
    "q3_k": BlockScaled(FixedPoint(3, 0), SUPER_BLOCK, KQuantScaling(16, 6)),
    "q4_k": BlockScaled(Unsigned(4), SUPER_BLOCK, KQuantScaling(32, 6, minimum=True)),
    "q5_k": BlockScaled(Unsigned(5), SUPER_BLOCK, KQuantScaling(32, 6, minimum=True)),
    "q6_k": BlockScaled(FixedPoint(6, 0), SUPER_BLOCK, KQuantScaling(16, 8)),
    "iq4_xs": BlockScaled(_IQ4, SUPER_BLOCK, KQuantScaling(32, 6)),
    "iq4_nl": BlockScaled(_IQ4, 32, HalfScaling()),
    "q4_1": BlockScaled(Unsigned(4), 32, HalfScaling(minimum=True)),
    "q5_1": BlockScaled(Unsigned(5), 32, HalfScaling(minimum=True)),
}
