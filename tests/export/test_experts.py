"""An expert's matrix, cut from a quantized stack, decodes to its part of that stack."""

import jax
import numpy as np
import pytest

import roundel as rd
from roundel.export import experts
from roundel.export.layout import Cut, Layout

STACK = np.random.default_rng(0).normal(size=(3, 32, 64)).astype(np.float32)
CUTS = {
    f"layers.0.experts.{expert}.{part}.weight": Cut(expert, rows)
    for expert in range(3)
    for part, rows in (("gate", slice(0, 16)), ("up", slice(16, 32)))
}
LAYOUT = Layout({"stack": CUTS})


@pytest.mark.parametrize(
    ("format", "each_alone"),
    [("int3-g16-asym", False), ("nvfp4", True), ("nvfp4", False), ("int8-channel", True)],
)
def test_matrices_decode_to_their_parts_of_the_stack(format, each_alone):
    if each_alone:
        stack = jax.vmap(lambda x: rd.encode(x, format))(STACK)
    else:
        stack = rd.encode(STACK, format, axis=2)
    values, matrices = np.asarray(rd.decode(stack)), experts.to_pack("stack", stack, LAYOUT)
    planned, _ = experts.layers_to_pack({"stack": stack}, LAYOUT)
    assert matrices.keys() == planned.keys() == CUTS.keys()
    for name, (expert, rows) in CUTS.items():
        assert planned[name].shape == matrices[name].shape
        np.testing.assert_array_equal(rd.decode(matrices[name]), values[expert, rows])
