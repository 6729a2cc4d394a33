"""The report's figures, against NumPy."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P, lax

import roundel as rd
from tests.rewrite.reference import FRACTION_BITS, RECIPE, normal

W, X, C = normal(0, 8, 8), normal(1, 4, 8), normal(2, 4, 8)
MESH = jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Auto,))


def loss(p, x):
    return jnp.sum(x @ p["w"] * C)


def snr(exact, rounded):
    return 10 * np.log10(np.sum(np.square(exact, dtype=float)) / np.sum(np.square(rounded - exact)))


def expected():
    exact = dict(zip(FRACTION_BITS, (X, W, C, W, C, X), strict=True))
    q = {n: np.round(exact[n].astype(float) * 2**b) / 2**b for n, b in FRACTION_BITS.items()}
    return {
        "input": snr(X, q["x"]),
        "weight": snr(W, q["w"]),
        "output": snr(X @ W, q["x"] @ q["w"]),
        "input_grad/cotangent": snr(C, q["c_dx"]),
        "input_grad/weight": snr(W, q["w_dx"]),
        "input_grad": snr(C @ W.T, q["c_dx"] @ q["w_dx"].T),
        "weight_grad/cotangent": snr(C, q["c_dw"]),
        "weight_grad/input": snr(X, q["x_dw"]),
        "weight_grad": snr(X.T @ C, q["x_dw"].T @ q["c_dw"]),
    }


def with_rule(p, x):
    dot = jax.custom_vjp(lambda x, w: x @ w)
    dot.defvjp(lambda x, w: (dot(x, w), (x, w)), lambda r, c: (c @ r[1].T, r[0].T @ c))
    return jnp.sum(dot(x, p["w"]) * C)


@pytest.mark.parametrize("fn", [loss, jax.checkpoint(loss), with_rule, jax.grad(loss, (0, 1))])
def test_signal_to_noise_ratios_of_every_operand_and_result(fn):
    is_loss = isinstance(jax.eval_shape(fn, {"w": W}, X), jax.ShapeDtypeStruct)
    rows = rd.report_matmuls(fn, RECIPE, gradients=is_loss)({"w": W}, X).rows
    found = {name: each.snr_db for row in rows for name, each in row.statistics.items()}
    assert found == pytest.approx(expected(), abs=1e-3)
    assert {row.path for row in rows} == {"w"}


def scanned(p, x):
    return jnp.sum(lax.map(lambda rows: rows @ p["w"], x.reshape(2, 2, 8)).reshape(4, 8) * C)


def sharded(p, x):
    product = jax.shard_map(jnp.matmul, mesh=MESH, in_specs=(P("data"), P()), out_specs=P("data"))
    return jnp.sum(product(x, p["w"]) * C)


@pytest.mark.parametrize("fn", [scanned, sharded])
def test_loop_steps_and_shards_are_pooled(fn):
    (row,) = rd.report_matmuls(fn, RECIPE)({"w": W}, X).rows
    assert (row.repeats, row.flops) == (2, 2 * 4 * 8 * 8)
    for name in ("input", "output", "input_grad/cotangent", "input_grad"):
        assert row.statistics[name].snr_db == pytest.approx(expected()[name], abs=1e-3)


def stack(p, x):
    return jnp.sum(lax.scan(lambda x, w: (x + x @ w / 4, None), x, p["w"])[0] * C)


def test_each_layer_of_a_scan_has_its_own_figures_and_recipe():
    weights = np.stack([W, W / 1000, W.T])  # The middle layer's weights round to zero.
    rules = [("w@2", "weights:fixed16.6"), ("*", "weights:fixed16.3")]
    report = jax.jit(rd.report_matmuls(stack, rules, gradients=False))({"w": weights}, X)
    (row,) = report.rows
    rounded = [np.round(w * 2**bits) / 2**bits for w, bits in zip(weights, (3, 3, 6), strict=True)]
    assert [layer.label for layer in row.layers] == ["w@0", "w@1", "w@2"]
    assert [layer.recipe[-1] for layer in row.layers] == ["3", "3", "6"]
    found = [layer.statistics["weight"].snr_db for layer in row.layers]
    assert found == pytest.approx(list(map(snr, weights, rounded)), abs=1e-3)
    assert row.statistics["weight"].snr_db == pytest.approx(snr(weights, np.stack(rounded)))
    assert "w@1 weight 0.0 0.00% 100.00%" in " ".join(str(report).split())
    assert len(report.plot().axes[0].get_yticklabels()) == 3


def test_a_scan_is_compiled_once_but_a_changed_function_is_not_taken_for_it(caplog):
    def input_snr(gain, w):
        report = rd.report_matmuls(lambda p, x: stack(p, gain * x), RECIPE, gradients=False)
        return report({"w": w[None]}, X).rows[0].statistics["input"].snr_db

    first = input_snr(1, W)
    with jax.log_compiles():
        assert input_snr(1, 2 * W) == first
    assert "XLA compilation" not in caplog.text
    with jax.log_compiles():
        assert input_snr(2, W) == pytest.approx(snr(2 * X, np.round(8 * X) / 4), abs=1e-3)
    assert "XLA compilation" in caplog.text


def test_the_error_of_sums_is_apart_from_that_of_operands():
    # Products are multiples of 2^-5, so only the range of the sums, from -4 to 4, matters.
    sums = rd.Accumulator(rd.FixedPoint(8, 5), terms=1)
    recipe = dataclasses.replace(
        RECIPE, forward=rd.Pass("fixed16.2", "fixed16.3", accumulator=sums)
    )
    x, w = np.round(X * 4) / 4, np.round(W * 8) / 8
    total, overflowed = np.zeros((4, 8)), np.zeros((4, 8), bool)
    for term in np.einsum("ik,kj->kij", x, w):
        overflowed |= (total + term >= 4) | (total + term < -4)
        total = np.clip(total + term, -4, 4 - 2**-5)
    assert 0 < overflowed.mean() < 1

    report = jax.jit(rd.report_matmuls(loss, recipe))({"w": W}, X)
    found = report.rows[0].statistics
    want = snr(X @ W, total), None, None, snr(X @ W, x @ w), snr(x @ w, total), overflowed.mean()
    assert dataclasses.astuple(found["output"]) == pytest.approx(want, abs=1e-3)
    assert found["input_grad"].sums_snr_db is None
    assert f"w output {want[3]:.1f} {want[4]:.1f} {want[5]:.2%}" in " ".join(str(report).split())
    watched = jax.jit(rd.watch_matmuls(loss, recipe))({"w": W}, X)[2]
    assert watched.flat()["w/output/saturated"] == overflowed.mean()


def test_saturated_and_flushed_shares_and_gradients_too_small_to_square():
    x = np.tile(np.float32([0, 0.1, -0.1, 0.1, 1, 1.8, 1.9, -3]), (4, 1))
    report = rd.report_matmuls(lambda p, x: 1e-30 * loss(p, x), "fixed4.2")({"w": W}, x)
    found = report.rows[0].statistics
    assert (found["input"].saturated, found["input"].flushed) == (2 / 8, 3 / 8)
    assert dataclasses.astuple(found["input_grad/cotangent"])[:3] == (0, 0, 1)
    assert "w input 12.0 25.00% 37.50%" in " ".join(str(report).split())


def test_shapes_and_flops_need_no_data():
    def model(p, x):
        x = lax.conv_general_dilated(x, p["conv"], (2,), "SAME", feature_group_count=2)
        return lax.scan(lambda x, w: (x @ w, None), x, p["stack"])[0]

    def like(*shape):
        return jax.ShapeDtypeStruct(shape, jnp.float32)

    stack = jax.eval_shape(lambda x: rd.encode(x, "mxfp4"), like(3, 5, 5))
    params = {"conv": like(6, 2, 5), "stack": stack}
    report = rd.report_matmuls(model, None)(params, like(2, 4, 10))
    assert str(report).splitlines() == [
        "site   product                   recipe          FLOPs",
        "------------------------------------------------------",
        "conv   [2,4,10] * [6,2,5]        float: by rule  40.0%",
        "stack  [2,6,5] @ [5,5], 3 times  codes in mxfp4  60.0%",
        "",
        f"2 sites, {2 * 60 * 10 + 3 * 2 * 60 * 5:,} FLOPs, 60.0% quantized",
    ]
    with pytest.raises(ValueError, match="nothing to plot"):
        report.plot()
    with pytest.raises(ValueError, match="compared on data"):
        rd.report_matmuls(model, None, compare=["fp8"])(params, like(2, 4, 10))


def test_recipes_are_compared_at_every_site_and_plotted(tmp_path):
    def model(p, x):
        return x @ p["w"] @ p["head"]

    params, rules = {"w": W, "head": W}, {"head": None, "*": "fixed4.2"}
    report = rd.report_matmuls(model, rules, compare=[RECIPE, "weights:fixed16.3"])(params, X)
    first, head = report.rows
    assert first.compared["six grids"]["output"].snr_db == pytest.approx(expected()["output"])
    assert not head.statistics
    assert head.compared["weights:fixed16.3"]["weight_grad"].snr_db == np.inf
    assert "SNR of the output (dB)  six grids  weights:fixed16.3" in str(report)

    output = report.plot(tmp_path / "sites.png").axes[0]
    assert (tmp_path / "sites.png").read_bytes().startswith(b"\x89PNG")
    assert [label.get_text() for label in output.get_yticklabels()] == ["w", "head"]
    columns = [label.get_text() for label in output.get_xticklabels()]
    assert columns == ["fixed4.2", "six grids", "weights:fixed16.3"]
    assert [text.get_text() for text in output.texts][1:4:2] == [f"{expected()['output']:.0f}", "–"]


def test_a_function_with_no_gradient_says_how_to_do_without():
    def model(p, x):
        return lax.while_loop(lambda s: s[0] < 1, lambda s: (s[0] + 1, s[1] @ p["w"]), (0, x))

    with pytest.raises(ValueError, match="gradients=False"):
        rd.report_matmuls(model, RECIPE)({"w": W}, X)
    (row,) = rd.report_matmuls(model, RECIPE, gradients=False)({"w": W}, X).rows
    assert row.statistics["output"].snr_db == pytest.approx(expected()["output"])


def test_mistakes_are_named():
    with pytest.raises(ValueError, match="both named 'hbfp8'"):
        rd.report_matmuls(loss, "fp8", compare=["hbfp8", rd.Recipe.hbfp(tile=8)])
    with pytest.raises(ValueError, match="fp8-delayed has state"):
        rd.report_matmuls(loss, "fp8", compare=["fp8-delayed"])
    with pytest.raises(TypeError, match="outside jit"):
        jax.eval_shape(lambda *args: rd.report_matmuls(loss, RECIPE)(*args).rows, {"w": W}, X)


def test_one_callback_is_not_taken_for_another():
    def fn(p, x):
        return lax.scan(lambda x, w: (x @ w, None), x, p["w"])[0]

    def snr_db(gain):
        def quantizer(x, *, key, axis):
            like = jax.ShapeDtypeStruct(x.shape, x.dtype)
            return jax.pure_callback(lambda x: np.asarray(x) * np.float32(gain), like, x)

        report = rd.report_matmuls(fn, rd.Recipe(rd.Pass(None, quantizer)), gradients=False)
        (row,) = report({"w": normal(0, 1, 2, 2)}, normal(1, 2, 2)).rows
        return row.statistics["weight"].snr_db

    assert [snr_db(0.9), snr_db(0.99)] == pytest.approx([20, 40], rel=1e-3)


def test_a_report_is_a_dataclass_of_its_rows():
    batch = jax.ShapeDtypeStruct(X.shape, X.dtype)
    report = rd.report_matmuls(lambda p, x: x @ p["w"], "mxfp8")({"w": W}, batch)
    (row,) = dataclasses.asdict(report)["rows"]
    assert (row["path"], row["recipe"]) == ("w", "mxfp8")
    remade = dataclasses.replace(report, rows=report.rows)
    assert jax.tree.map(lambda x: x, remade) == remade == report
