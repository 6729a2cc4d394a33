"""Published formats that are compositions of an element, a block and a scaling."""

from roundel.formats.base import Format
from roundel.formats.elements import FixedPoint
from roundel.formats.scaled import Scaled
from roundel.formats.scalings.four_over_six import FourOverSix

CATALOG: dict[str, Format] = {
    "nvfp4-4over6": FourOverSix(),
    # BitNet b1.58's weights and inputs.
    "ternary": Scaled(FixedPoint(2, 0, symmetric=True), rule="absmean", least=1e-5),
    "bitnet_int8": Scaled(FixedPoint(8, 0), "channel", least=1e-5),
}
