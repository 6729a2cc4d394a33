import functools
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import nnx, serialization
from flax.training.train_state import TrainState

import roundel as rd
from tests.arrays import oracle
from tests.golden import array, cases

RNG = np.random.default_rng(0)
X = RNG.standard_normal((16, 8), np.float32)
Y = X @ RNG.standard_normal((8, 4), np.float32) + 1
START = {"bias": np.zeros(4, np.float32), "kernel": 0.1 * RNG.standard_normal((8, 4), np.float32)}
NARROW, WIDE = rd.BFP(7, (32, 32)), rd.BFP(15, (32, 32))
FORMS = {
    "chain": lambda inner: optax.chain(rd.bfp_shadow(), inner),
    "wrapper": lambda inner: rd.with_shadow(inner, NARROW, WIDE),
}
both_forms = pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)


def loss(params):
    return ((X @ params["kernel"] + params["bias"] - Y) ** 2).mean()


def runner(tx, steps, objective=loss):
    def step(carry, _):
        params, state = carry
        updates, state = tx.update(
            jax.grad(objective)(rd.narrow_params(params, state)), state, params
        )
        return (optax.apply_updates(params, updates), state), None

    return jax.jit(lambda carry: jax.lax.scan(step, carry, length=steps)[0], donate_argnums=0)


def begin(tx, params=START):
    params = jax.tree.map(jnp.array, params)
    return params, tx.init(params)


def trained(tx, steps, params=START, objective=loss):
    return runner(tx, steps, objective)(begin(tx, params))


def assert_on_grid(params, bits=7):
    for leaf in jax.tree.leaves(params):
        leaf = np.asarray(leaf, np.float32)
        np.testing.assert_array_equal(oracle.bfp(leaf, bits, (32,) * leaf.ndim), leaf)


def assert_equal(left, right):
    jax.tree.map(np.testing.assert_array_equal, left, right)


@pytest.mark.parametrize("case", cases("hbfp", "shadow/"))
@pytest.mark.optimized
def test_equals_the_emulator(case):
    s = case["settings"]
    inner = {
        "sgd": lambda: optax.chain(
            optax.add_decayed_weights(s["weight_decay"]), optax.sgd(s["lr"], s["momentum"])
        ),
        "adam": lambda: optax.adam(s["lr"]),
        "adamw": lambda: optax.adamw(s["lr"], weight_decay=s["weight_decay"]),
    }[s["optimizer"]]()
    formats = rd.HBFP(s["mantissa_bits"], s["tile"]), rd.HBFP(s["wide_bits"], s["tile"])
    forms = [rd.with_shadow(inner, *formats, rd.nearest)]
    if s["optimizer"] == "adam":  # Only without decay, which in a chain reads `params`.
        forms.append(optax.chain(rd.shadow(*formats, rd.nearest), inner))
    for tx in forms:
        params, state = begin(tx, array(case["inputs"]["w0"]))
        rd.narrow_params(params, state)
        update = jax.jit(tx.update)
        for step, grads in enumerate(array(case["inputs"]["grads"])):
            updates, state = update(grads, state, params)
            params = optax.apply_updates(params, updates)
            assert_equal(rd.narrow_params(params, state), array(case["expected"]["narrow"][step]))
            if tx is forms[0]:
                assert_equal(rd.wide_params(params, state), array(case["expected"]["wide"][step]))


@pytest.mark.parametrize(
    "tx",
    [
        optax.chain(rd.bfp_shadow(), rd.adam(0.05)),
        optax.chain(optax.adam(0.05), rd.bfp_shadow()),
        optax.chain(rd.shadow(rd.FixedPoint(8, 5), rd.FixedPoint(16, 13)), optax.adam(0.05)),
        optax.chain(rd.quantize_gradients("mxfp8"), rd.on_grid(optax.adam(0.05), "bfp12")),
    ],
)
def test_trains(tx):
    assert loss(rd.narrow_params(*trained(tx, 300))) < loss(START) / 500


def test_the_shadow_keeps_steps_that_the_narrow_grid_loses():
    narrow, wide, sgd = rd.FixedPoint(8, 0), rd.FixedPoint(16, 8), optax.sgd(1 / 64 + 1e-3)

    def final(tx):
        return np.asarray(rd.narrow_params(*trained(tx, 640, np.zeros(500, np.float32), jnp.sum)))

    # The wide grid drops the 1e-3, so the result tells it from float32's -11.
    assert_equal(final(optax.chain(rd.shadow(narrow, wide, rd.nearest), sgd)), -10)
    assert_equal(final(rd.with_shadow(sgd, narrow, wide, rd.nearest)), -10)
    assert_equal(final(rd.on_grid(sgd, narrow, rd.nearest)), 0)
    assert final(rd.on_grid(sgd, narrow)).mean() == pytest.approx(-10.64, abs=0.6)


@both_forms
@pytest.mark.parametrize(
    "wrap",
    [
        lambda tx: optax.apply_if_finite(optax.MultiSteps(tx, 2).gradient_transformation(), 3),
        lambda tx: optax.multi_transform({"a": tx, "b": tx}, {"kernel": "a", "bias": "b"}),
    ],
    ids=["finite-multisteps", "multi_transform"],
)
def test_inside_optax_wrappers(form, wrap):
    narrow = rd.narrow_params(*trained(wrap(form(optax.adam(0.05))), 400))
    assert_on_grid(narrow)
    assert loss(narrow) < loss(START) / 100


@both_forms
def test_train_state(form):
    state = TrainState.create(apply_fn=None, params=START, tx=form(optax.adam(0.05)))

    @jax.jit
    def step(state):
        grads = jax.grad(lambda p: loss(rd.narrow_params(p, state.opt_state)))(state.params)
        return state.apply_gradients(grads=grads)

    for _ in range(200):
        state = step(state)
    narrow = rd.narrow_params(state.params, state.opt_state)
    assert_on_grid(narrow)
    assert loss(narrow) < loss(START) / 100


@both_forms
def test_nnx_optimizer(form):
    model = nnx.Linear(8, 4, rngs=nnx.Rngs(0))
    optimizer = nnx.Optimizer(model, form(optax.adam(0.05)), wrt=nnx.Param)

    @nnx.jit
    def step(model, optimizer):
        narrow = rd.narrow_params(nnx.state(model, nnx.Param), optimizer.opt_state)
        optimizer.update(model, jax.grad(lambda p: loss(nnx.as_pure(p)))(narrow))
        return nnx.as_pure(narrow), rd.wide_params(nnx.state(model), optimizer.opt_state)

    for _ in range(200):
        narrow, wide = step(model, optimizer)
    assert_on_grid(narrow)
    assert max(loss(narrow), loss(nnx.as_pure(wide))) < loss(START) / 100


@both_forms
@pytest.mark.optimized
def test_resuming_gives_the_bits_of_an_unbroken_run(form, tmp_path):
    tx = optax.chain(rd.quantize_gradients("bfp6"), form(optax.adam(0.05)))
    run = runner(tx, 2)
    halfway = run(begin(tx))
    saved = serialization.to_bytes(halfway)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", halfway)
        checkpointer.wait_until_finished()
        from_orbax = checkpointer.restore(tmp_path / "state", begin(tx))
    unbroken = run(halfway)
    assert_equal(run(from_orbax), unbroken)
    assert_equal(run(serialization.from_bytes(begin(tx), saved)), unbroken)


def test_noise_differs_by_leaf_step_seed_and_transformation():
    halves = {"a": jnp.full(256, 0.5), "b": jnp.full(256, 0.5)}
    zeros, patterns = jax.tree.map(jnp.zeros_like, halves), []
    for tx in (
        rd.quantize_gradients("fixed8.0"),
        rd.quantize_gradients("fixed8.0", seed=1),
        rd.on_grid(optax.identity(), "fixed8.0"),
        optax.chain(rd.shadow("fixed8.0", "fixed16.8")),
    ):
        state = tx.init(zeros)
        for _ in range(2):
            narrow = rd.narrow_params(halves, state) if type(state) is tuple else None
            rounded, state = tx.update(halves, state, zeros)
            patterns += (narrow or rounded).values()
    np.testing.assert_allclose(np.mean(patterns, 1), 0.5, atol=0.13)
    assert np.abs(np.corrcoef(patterns) - np.eye(16)).max() < 0.27


def test_rules_leave_a_leaf_out_bit_for_bit():
    start = {**START, "bias": RNG.standard_normal(4, np.float32)}
    inner = optax.multi_transform(
        {"kernel": optax.adam(0.05), "bias": optax.set_to_zero()}, {name: name for name in START}
    )
    rules = [("bias", None), ("*", rd.BFP(3, (32, 32)))]
    for tx in (
        optax.chain(rd.shadow(rules, WIDE), inner),
        rd.with_shadow(inner, rules, [("*", None)]),
        rd.on_grid(inner, rules),
    ):
        narrow = rd.narrow_params(*trained(tx, 3, start))
        assert_equal(narrow["bias"], start["bias"])
        assert_on_grid(narrow["kernel"], 3)


def test_a_quantizer_in_a_rule_brings_its_axis_and_rounding():
    tx = rd.quantize_gradients([("kernel", rd.Quantizer("bfp4", rd.down, axis=0)), ("*", None)])
    rounded, _ = tx.update(START, tx.init(START))
    assert_equal(rounded["kernel"], oracle.bfp(START["kernel"], 3, (32, 1), np.floor))


def test_gradients_are_rounded_before_the_loss_scale_is_removed():
    tx = optax.chain(rd.quantize_gradients("fp8_e5m2", rd.nearest), optax.scale(2.0**-10))
    scaled = jnp.array([2.0**-14])
    assert tx.update(scaled, tx.init(scaled))[0] == 2.0**-24


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_half_precision_parameters(dtype):
    start = jax.tree.map(lambda x: x.astype(dtype), START)
    shadowed = FORMS["wrapper"](optax.inject_hyperparams(optax.adam)(0.05))
    params, state = begin(shadowed, rd.quantize(start["kernel"], NARROW))
    assert_equal(jax.jit(shadowed.update)(jnp.zeros_like(params), state, params)[0], 0)
    upcast = optax.stateless(lambda grads, _: optax.tree.cast(grads, jnp.float32))
    guarded = optax.apply_if_finite(optax.MultiSteps(shadowed, 2).gradient_transformation(), 3)
    tx = optax.chain(upcast, guarded)
    params, _ = trained(tx, 400, start)
    assert params["kernel"].dtype == dtype
    assert_on_grid(params)
    assert loss(params) < loss(START) / 100
    with pytest.warns(UserWarning, match="with_shadow"):
        rd.bfp_shadow().init(start)


def test_the_wide_weights_take_two_bytes():
    params = jax.ShapeDtypeStruct((256, 256), jnp.float32)
    state = jax.eval_shape(rd.with_shadow(optax.sgd(0.1), NARROW, WIDE).init, params)
    assert 2 < sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) / params.size < 2.01


@pytest.mark.optimized
def test_as_params_is_exact_where_an_update_is_not():
    params = jnp.array([57344.0])
    tx = rd.with_shadow(optax.identity(), "e8m2", "float32", rd.nearest)
    update = functools.partial(tx.update, jnp.zeros(1), tx.init(jnp.array([2.0**-16])), params)
    assert params + update()[0] == 0
    assert update(as_params=True)[0] == 2.0**-16


@both_forms
def test_a_nan_reaches_the_weights(form):
    params, state = trained(form(optax.sgd(0.1)), 2, objective=lambda p: loss(p) * jnp.nan)
    assert np.isnan(rd.narrow_params(params, state)["kernel"]).all()
    assert np.isnan(rd.wide_params(params, state)["kernel"]).all()


def test_a_loop_without_narrow_params_is_warned_once():
    tx = FORMS["chain"](optax.sgd(0.1))
    state = tx.init(START)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        jax.eval_shape(tx.update, START, state, START)
        tx.update(START, state, START)
    assert ["narrow_params" in str(each.message) for each in caught] == [True]


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: (tx := rd.bfp_shadow()).update(START, tx.init(START)), "needs the parameters"),
        (
            lambda: (tx := rd.on_grid(optax.sgd(1), WIDE)).update(START, tx.init(START)),
            "needs the p",
        ),
        (lambda: rd.shadow(NARROW, None), "A format is needed"),
        (lambda: rd.bfp_shadow(7, 3), "wide_bits"),
        (lambda: rd.bfp_shadow(seed=jax.random.key(0)), "seed must be an integer"),
        (lambda: rd.with_shadow(optax.adam, NARROW, WIDE), "wraps an optimizer"),
        (lambda: rd.bfp_shadow().init({"steps": jnp.zeros(2, int)}), r"\('steps', None\)"),
        (lambda: rd.quantize_gradients({"weight": NARROW}).init(START), "matches nothing"),
        (lambda: rd.narrow_params(START, optax.adam(1.0).init(START)), "holds no shadow"),
        (lambda: rd.narrow_params({"p": START}, rd.bfp_shadow().init(START)), "initialised with"),
    ],
)
def test_bad_input(call, message):
    with pytest.raises((TypeError, ValueError), match=message):
        call()


def test_many_leaves_without_jit_each_get_their_own_noise():
    halves, tx = [jnp.full(64, 0.5)] * 30, rd.quantize_gradients("fixed8.0")
    rounded, _ = tx.update(halves, tx.init(halves))
    assert len(np.unique(rounded, axis=0)) == 30
