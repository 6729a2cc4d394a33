"""An element and a scaling that a user wrote work wherever a built-in format does."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import roundel as rd
from roundel.formats import registry
from tests import meshes
from tests.arrays.oracle import blockwise
from tests.backends.test_kernels import assert_same_bits, there_and_back


@dataclasses.dataclass(frozen=True)
class Squares(rd.Element):
    """A sign, and the square of three bits."""

    bits = 4

    def from_codes(self, codes):
        root = (codes & 7).astype(jnp.float32)
        return jnp.where(codes >= 8, -root * root, root * root)


@dataclasses.dataclass(frozen=True)
class TwoBitScale(rd.Scaling):
    """1 or 1.5 times a power of two, rounded up, and stored as a float's top bits."""

    def fit(self, x, element, blocks):
        bits = blocks.divide(blocks.amax(x), element.max).view(jnp.int32)
        return rd.Scales(jnp.maximum((bits + 2**22 - 1) >> 22, 2).astype(jnp.uint16))

    def values(self, stored):
        return (stored.astype(jnp.int32) << 22).view(jnp.float32)

    def store(self, scale):
        return jnp.maximum((scale.view(jnp.int32) + 2**21) >> 22, 2).astype(jnp.uint16)


MINE = rd.BlockScaled(Squares(), 16, TwoBitScale())
GRID = np.float32([sign * k * k for k in range(8) for sign in (1, -1)])
SCALES = np.float32([m * 2.0**e for e in range(-60, 30) for m in (1, 1.5)])
KEY = jax.random.key(0)
X, W = np.random.default_rng(0).standard_normal((2, 32, 32), np.float32)


def expected(x):
    def one(values):
        scale = SCALES[np.searchsorted(SCALES, np.abs(values).max() / np.float32(49))]
        return scale * GRID[np.abs(values[..., None] / scale - GRID).argmin(-1)]

    return blockwise(np.asarray(x), (1, 16), one)


def is_on_grid(x):
    """Whether each run of 16 is elements times one scale."""
    runs = np.asarray(x).reshape(-1, 1, 16)
    return np.isin(runs / SCALES[:, None], GRID).all(-1).any(-1).all()


@pytest.fixture(autouse=True)
def registered(monkeypatch):
    for table in "FORMATS", "NAMES":
        monkeypatch.setattr(registry, table, dict(getattr(registry, table)))
    rd.register_format("my-format", MINE)


def test_it_quantizes_and_is_stored_in_its_own_bits(tmp_path):
    stored = rd.encode(X, "my-format")
    rd.save(tmp_path / "x", {"x": stored})
    loaded = rd.load(tmp_path / "x")["x"]
    assert loaded.format == MINE and stored.nbytes == X.size * 5 / 8 + 1
    np.testing.assert_array_equal(rd.quantize(X, MINE), expected(X))
    np.testing.assert_array_equal(rd.decode(loaded), expected(X))
    assert np.isnan(rd.decode(rd.encode(np.where(X > 3, np.inf, X), MINE))).all()


def test_a_file_needs_the_same_format_under_its_name(tmp_path):
    stored = rd.encode(X, MINE)
    rd.save(tmp_path / "x", stored)
    del registry.FORMATS["my-format"], registry.NAMES[MINE]
    with pytest.raises(ValueError, match=r"Unknown format 'my-format'.*register_format first"):
        rd.load(tmp_path / "x")
    with pytest.raises(ValueError, match=r"has no name.*register_format"):
        rd.save(tmp_path / "y", stored)
    rd.register_format("my-format", dataclasses.replace(MINE, element="fp4_e2m1"))
    with pytest.raises(ValueError, match="had other values"):
        rd.load(tmp_path / "x")


@dataclasses.dataclass(frozen=True)
class Doubled(TwoBitScale):
    def values(self, stored):
        return 2 * super().values(stored)


@pytest.mark.parametrize(
    ("name", "saved", "read"),
    [
        ("own", *(rd.BlockScaled("fp4", 16, each) for each in (TwoBitScale(), Doubled()))),
        ("own", *(rd.BlockScaled("fp4", block, TwoBitScale()) for block in (16, 24))),
        ("own", rd.MX(Squares()), rd.MX("fp4_e2m1")),
        ("int4-g8-absmax-by-own", Squares(), rd.Codebook(range(16))),
    ],
    ids=["scaling", "block", "built in", "scale's type"],
)
def test_a_file_is_refused_if_its_name_now_decodes_otherwise(tmp_path, name, saved, read):
    rd.register_format("own", saved)
    rd.save(tmp_path / "x", rd.encode(30 * X, name))
    rd.load(tmp_path / "x")
    del registry.NAMES[registry.FORMATS.pop("own")]
    rd.register_format("own", read)
    with pytest.raises(ValueError, match="had other values"):
        rd.load(tmp_path / "x")


def test_its_name_takes_options_and_is_not_given_twice():
    rd.register_format("Squares", Squares())
    for name in (
        "my-format-t8x8",
        "squares-mx-g16",
        "squares-scaled-by-squares",
        "int4-g8-by-squares",
    ):
        assert str(rd.parse_format(name)) == name
    assert rd.parse_format("my-format-g64") == dataclasses.replace(MINE, block=64)
    assert (
        str(rd.register_format("alias", rd.Int(4))) == "int4-g64" == str(rd.parse_format("alias"))
    )
    for taken in "my-format", "int4-g32", "nf4", "fp16":
        with pytest.raises(ValueError, match="already the name"):
            rd.register_format(taken, Squares())


def model(params, x):
    return x @ params["w"]


def test_it_serves_in_a_recipe_and_in_the_report():
    result, pull = jax.vjp(jax.jit(rd.quantize_matmuls(model, "my-format")), {"w": W}, X)
    np.testing.assert_allclose(result, expected(X) @ expected(W.T).T, atol=1e-4)
    np.testing.assert_allclose(pull(X)[1], expected(X) @ expected(W).T, atol=1e-4)
    report = rd.report_matmuls(model, "my-format")({"w": W}, X)
    decibels = 10 * np.log10(np.sum(X**2) / np.sum((expected(X) - X) ** 2))
    assert "my-format" in str(report) and f"{decibels:.1f}" in str(report)


def test_it_holds_shadowed_weights():
    tx = rd.with_shadow(optax.sgd(1.0), MINE, "float32", rd.nearest)
    updates, _ = jax.jit(lambda w, g: tx.update(g, tx.init(w), w))(W, X)
    np.testing.assert_allclose(W + updates, expected(W - X), atol=1e-6)


@pytest.mark.parametrize("format", [MINE, "mx6", "hif4", "int8-g16-by-e5m2"], ids=str)
def test_it_holds_a_second_moment_that_grows_slowly(format):
    tx = rd.quantize_state(optax.adam(1.0), format)
    start, gradient = jnp.zeros((32, 64)), np.random.default_rng(0).uniform(1, 2, (32, 64))

    @jax.jit
    def run(gradient):
        return jax.lax.fori_loop(
            0, 200, lambda _, s: tx.update(gradient, s, start)[1], tx.init(start)
        )

    state = run(np.float32(gradient))
    state = serialization.from_bytes(state, serialization.to_bytes(state))
    nu = jax.jit(rd.dequantize_state)(state)[0].nu
    assert state.inner[0].nu.root.format == rd.parse_format(str(format))
    # Noise in a root adds to its square, the more so the coarser the grid.
    assert 0.9 < np.mean(nu / gradient**2) / (1 - 0.999**200) < 2


def test_a_second_moment_stays_positive_where_no_element_is_zero():
    tx = rd.quantize_state(optax.adam(1.0), rd.Scaled(rd.Codebook([-1, -0.3, 0.3, 1]), 64))

    @jax.jit
    def run(gradient):
        state = tx.update(gradient, tx.init(gradient), gradient)[1]
        return rd.dequantize_state(state)[0].nu, tx.update(0 * gradient, state, gradient)[0]

    nu, updates = run(np.tile(X, (2, 2)))
    assert nu.min() > 0 and np.isfinite(updates).all()


@pytest.mark.parametrize("format", [MINE, "hif4"], ids=str)
def test_its_rounding_is_learned(format):
    inputs = np.random.default_rng(1).standard_normal((64, 32), np.float32) @ X
    targets, config = inputs @ W, rd.RoundingConfig(steps=8, score_batches=8)
    small, history = rd.learn_rounding(
        model, {"w": W}, inputs, targets, format, key=KEY, config=config
    )
    learned, nearest = rd.decode(small)["w"], rd.quantize(W, format, axis=0)
    errors = [np.mean((inputs @ np.asarray(w) - targets) ** 2) for w in (learned, nearest)]
    assert history.nearest_score == pytest.approx(errors[1], rel=1e-3)
    assert errors[0] < 0.8 * errors[1]
    assert format != MINE or is_on_grid(learned.T)


@pytest.mark.parametrize("format", [MINE, "mx4"], ids=str)
def test_every_schedule_gives_the_same_bits(format):
    x = np.random.default_rng(0).standard_normal((256, 256), np.float32)
    function = there_and_back(format, rd.stochastic)
    in_kernels = assert_same_bits(function, x)
    assert meshes.bits(jax.jit(function)(x)) == meshes.bits(in_kernels)


def test_its_table_is_made_inside_a_mesh_too():
    @dataclasses.dataclass(frozen=True)
    class Unseen(Squares):
        bits = 3

    mesh = jax.make_mesh((2,), ("rows",), (jax.sharding.AxisType.Explicit,))
    with jax.set_mesh(mesh):
        x = jax.device_put(np.float32([2.4, 2.6, 40, 99]), jax.P("rows"))
        run = jax.shard_map(lambda x: rd.quantize(x, Unseen()), out_specs=jax.P("rows"))
        assert jax.jit(run)(x).tolist() == [1, 4, 36, 49]


@dataclasses.dataclass(frozen=True)
class Halves(rd.Element):
    """Arithmetic, and no codes."""

    bits, min, max = 4, -3.0, 3.0

    def round(self, x, to_integer):
        return to_integer(2 * x) / 2


@dataclasses.dataclass(frozen=True)
class Amax(rd.Scaling):
    def fit(self, x, element, blocks):
        return rd.Scales(blocks.amax(x) / element.max)


def test_what_is_not_implemented_is_refused_by_name():
    assert rd.quantize([0.3, -9.0], Halves()).tolist() == [0.5, -3]
    with pytest.raises(NotImplementedError, match="Halves does not implement to_codes"):
        rd.encode(X, Halves())
    untunable = rd.BlockScaled("fp4_e2m1", 16, Amax())
    with pytest.raises(NotImplementedError, match=r"Amax does not implement store.*scales=None"):
        rd.learn_rounding(model, {"w": W}, X, X @ W, untunable, key=KEY)


@pytest.mark.parametrize(
    ("recipe", "message"),
    [
        (rd.Recipe.fp8_delayed(), "has a Delayed, whose state comes from training"),
        (rd.Recipe(rd.Pass("fp8_e4m3", "fp8_e4m3", accumulator="h100")), "has an accumulator"),
    ],
)
def test_tuning_refuses_what_it_would_not_run(recipe, message):
    for learn, *formats in (rd.learn_rounding, "nf4"), (rd.learn_rotation,):
        with pytest.raises(ValueError, match=message):
            learn(model, {"w": W}, X, X @ W, *formats, recipe=recipe, key=KEY)


def test_mistakes_are_named():
    def element(**members):
        return type("Mine", (Squares,), members)()

    def scaled(fit):
        return rd.BlockScaled(Squares(), 16, type("Mine", (Amax,), {"fit": fit})())

    for format, message in [
        (element(bits=None), "Mine needs `bits`"),
        (element(__hash__=None), "frozen=True"),
        (element(from_codes=lambda _, codes: 0.0 * codes), "two different finite values"),
        (Squares, "an instance of a subclass"),
        (scaled(lambda _, x, element, blocks: blocks.amax(x)), "must return roundel.Scales"),
        (scaled(lambda _, x, *rest: rd.Scales(x.max())), r"shape \(\), where \(32, 2\)"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            rd.quantize(X, format)
    with pytest.raises(ValueError, match="Make round, to_codes and from_codes agree"):
        rd.register_format("wrong", element(round=lambda _, x, to_integer: to_integer(x)))
