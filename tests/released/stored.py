"""Files as users stored them with a release, and the programs that wrote them.

`python -m tests.released.stored FOLDER` writes a set with the present code. Add one when a stored
format gets a new version, and never write an old one again.
"""

import contextlib
import functools
import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
from flax import serialization

import roundel as rd
from roundel.llm.settings import Settings
from roundel.runs.checkpoints import Checkpoints
from roundel.train.arms import Arm
from roundel.train.experiment import Experiment, default_config
from roundel.train.loop import train_arm
from roundel.train.model import CONTEXT, Transformer
from roundel.train.text import Corpus

# Between them, these have every part of a QArray, and codes that do and do not fill a byte.
ARRAYS = {
    "int3-g4-asym": 0,
    "int4-g8": -1,
    "mxfp4": -1,
    "nvfp4": -1,
    "bfp8-t4x4": -1,
    "fp6_e2m3": -1,
    "fixed12.8": -1,
}
RUN = rd.RunConfig(
    n_epochs=4,
    warmup_epochs=1,
    batch_per_epoch=2,
    init_lr=0.05,
    restart_epochs=[2],
    optimizer_params={"betas": [0.8, 0.9], "amsgrad": True},
    weight_decay=0.1,
    no_wd_keys=["bias"],
    grad_clip=2,
    ema_decay=0.5,
    ema_warmup_steps=2,
)
ROUNDING = rd.RoundingConfig(
    steps=30,
    start="search",
    relaxation='sigmoid {"temperature": 0.5}',
    loss=["token_mse", "regulariser"],
    offsets=rd.Tuning('adam {"b1": 0.8}', "0.3/steps", "cosine"),
    params=(rd.Tuning("sgd", 1e-3, leaves=["bias"]), rd.Tuning("lion", 1e-4, leaves="*norm")),
)
QUANTIZE = Settings(seed=3, batch_size=2, scrambled=0.5, precision="float32", memory_gib=1.5)
CONFIGS = {"run": RUN, "rounding": ROUNDING, "quantize": QUANTIZE}
OPTIMIZERS = {
    "chain": optax.chain(
        rd.quantize_gradients("fp8_e5m2"),
        rd.bfp_shadow(),
        rd.accumulate_gradients(rd.dynamic_loss_scale(rd.sgd(rd.variable(0.02), 0.9), 4.0), 2),
    ),
    "wrapper": rd.with_shadow(RUN.optimizer(rd.quantize_state), "bfp8-t4x4", "bfp16-t4x4"),
}
# Apart from Adafactor's, 0.1.0 stored some buffer of each of these in another way than now.
QUANTIZED = rd.quantize_state(
    optax.chain(optax.contrib.muon(0.1), optax.adafactor(0.1), optax.contrib.prodigy())
)


def values(*shape):
    """Numbers from -1 to 1 that depend on no random generator."""
    return np.float32(np.arange(1, np.prod(shape) + 1) ** 2 * 37 % 101 / 50 - 1).reshape(shape)


def start(name):
    params = {"kernel": values(6, 10)}
    if name == "wrapper":
        params["bias"] = values(3)
    return params, OPTIMIZERS[name].init(params)


@functools.partial(jax.jit, static_argnums=0)
def three_steps(name, checkpoint):
    """The next checkpoint, and its narrow and wide weights."""

    def step(_, checkpoint):
        params, state = checkpoint
        grads = jax.tree.map(lambda w: 4 * w - 1, rd.narrow_params(params, state))
        updates, state = OPTIMIZERS[name].update(grads, state, params)
        return optax.apply_updates(params, updates), state

    checkpoint = jax.lax.fori_loop(0, 3, step, checkpoint)
    return checkpoint, (rd.narrow_params(*checkpoint), rd.wide_params(*checkpoint))


def train(folder=None, on_step=lambda history: None):
    """Four steps of `roundel train -f hbfp8`, on the smallest model."""
    corpus = Corpus.of("the quick brown fox jumps over the lazy dog\n" * 20, CONTEXT)
    model = Transformer(width=4, depth=0)
    experiment = Experiment(corpus, default_config(4), batch_size=2, model=model)
    checkpoints = folder and Checkpoints(folder, experiment.describe())
    return train_arm(experiment, Arm.parse("hbfp8"), checkpoints, on_step)


def write_quantized(folder):
    params = {"kernel": values(6, 10)}
    state = jax.jit(lambda p: QUANTIZED.update(p, QUANTIZED.init(p), p)[1])(params)
    both = jax.device_get({"state": state, "values": rd.dequantize_state(state)})
    (folder / "quantized.msgpack").write_bytes(serialization.to_bytes(both))
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder / "quantized.orbax", both["state"])


def write(folder):
    folder.mkdir()
    arrays = {name: rd.encode(values(6, 10), name, axis=axis) for name, axis in ARRAYS.items()}
    arrays["stacked"] = jax.vmap(lambda x: rd.encode(x, "int4-g8"))(values(2, 6, 10))
    arrays["plain"] = jnp.bfloat16(values(3))
    rd.save(folder / "arrays.safetensors", arrays)
    expected = {"arrays": rd.decode(arrays)}

    for name in OPTIMIZERS:
        checkpoint = jax.device_get(three_steps(name, start(name))[0])
        (folder / f"{name}.msgpack").write_bytes(serialization.to_bytes(checkpoint))
        with ocp.StandardCheckpointer() as checkpointer:
            checkpointer.save(folder / f"{name}.orbax", checkpoint)
        expected[name] = three_steps(name, checkpoint)[1]

    write_quantized(folder)
    for name, config in CONFIGS.items():
        (folder / f"{name}.json").write_text(json.dumps(config.to_dict(), indent=1) + "\n")

    def interrupt(history):
        if history.steps == 2:
            raise KeyboardInterrupt

    with contextlib.suppress(KeyboardInterrupt):
        train(folder, interrupt)
    unbroken = train()
    expected["losses"] = np.array([*unbroken.train_losses, unbroken.validation_loss])
    (folder / "expected.msgpack").write_bytes(serialization.to_bytes(expected))


if __name__ == "__main__":
    write(Path(sys.argv[1]).resolve())
