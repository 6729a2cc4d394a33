"""A training run's settings, and the schedule, optimizer and evaluation that follow from them."""

import dataclasses
from collections.abc import Callable, Iterable, Iterator
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import optax
from flax import linen, nnx
from jax.typing import ArrayLike
from jaxtyping import Array

from roundel.configs import Config
from roundel.optim import optimizers
from roundel.optim.batch_norm import reestimate_batch_norm
from roundel.optim.gradients import check_optimizer
from roundel.optim.hyperparams import find_nodes, set_hyperparams, variable, version
from roundel.optim.leafwise import require_params, widen
from roundel.rules import leaf_names
from roundel.spelling import did_you_mean

_Transformation: TypeAlias = optax.GradientTransformation


@dataclasses.dataclass(frozen=True)
class OptimizerParams(Config):
    """Overrides: `momentum` and `nesterov` for sgd, and the rest for adam and adamw."""

    momentum: float | None = None
    nesterov: bool | None = None
    betas: tuple[float, float] | None = None
    eps: float | None = None
    amsgrad: bool | None = None


class RunState(NamedTuple):
    version: dict[str, None]
    step: Array
    inner: optax.OptState
    ema: optax.Params | None


@dataclasses.dataclass(frozen=True)
class RunConfig(Config):
    """EfficientViT's run recipe. Build it here, or with `RunConfig.from_file(path)`.

    A step is one update, and steps count from 0.

    Args:
      n_epochs: the epochs after warm-up.
      init_lr: the peak learning rate.
      batch_per_epoch: the updates in an epoch. It must be known before the config is used.
      warmup_epochs, warmup_lr: the length of warm-up, and the rate that it rises from.
      lr_schedule_name: "cosine" or "constant".
      restart_epochs: the epochs, from the end of warm-up, at which the cosine starts again.
      optimizer_name: "sgd", "adam" or "adamw".
      optimizer_params: `momentum` and `nesterov` for sgd; `betas`, `eps` and `amsgrad` for the
        others.
      weight_decay: the optimizer's.
      no_wd_keys: a parameter whose path contains one of these, in any letter case, is not decayed.
      grad_clip: a bound on each element of the gradient, not on its norm.
      ema_decay, ema_warmup_steps: after update n, the EMA of the parameters decays by ema_decay ·
        (1 − exp(−n / ema_warmup_steps)). With no `ema_decay` there is no EMA.
      reset_bn: whether `evaluations` measures the batch-norm statistics again.
      reset_bn_size, reset_bn_batch_size: on how many samples, and in batches of what size.
      eval_image_size: one size to evaluate at, or several.

    >>> config = RunConfig(n_epochs=2, init_lr=0.5, warmup_epochs=1, batch_per_epoch=2)
    >>> [round(float(config.learning_rate(step)), 2) for step in range(config.total_steps)]
    [0.25, 0.5, 0.5, 0.43, 0.25, 0.07]
    """

    n_epochs: int
    init_lr: float
    batch_per_epoch: int | None = None
    warmup_epochs: int = 0
    warmup_lr: float = 0.0
    lr_schedule_name: Literal["cosine", "constant"] = "cosine"
    restart_epochs: tuple[int, ...] = ()
    optimizer_name: Literal["sgd", "adam", "adamw"] = "adamw"
    optimizer_params: OptimizerParams = dataclasses.field(default_factory=OptimizerParams)
    weight_decay: float = 0.0
    no_wd_keys: tuple[str, ...] = ()
    grad_clip: float | None = None
    ema_decay: float | None = None
    ema_warmup_steps: int = 2000
    reset_bn: bool = False
    reset_bn_size: int = 16000
    reset_bn_batch_size: int = 100
    eval_image_size: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        super().__post_init__()
        counts = "n_epochs batch_per_epoch reset_bn_size reset_bn_batch_size eval_image_size"
        self._require(f"init_lr grad_clip {counts}", "positive", lambda x: x > 0)
        self._require(
            "warmup_epochs warmup_lr weight_decay ema_warmup_steps", "0 or more", lambda x: x >= 0
        )
        self._require("ema_decay", "at least 0 and less than 1", lambda x: 0 <= x < 1)
        self._require("no_wd_keys", "names that are not empty", bool)
        self._require(
            "restart_epochs",
            f"distinct, above 0 and below n_epochs ({self.n_epochs})",
            lambda x: 0 < x < self.n_epochs and self.restart_epochs.count(x) == 1,
        )
        if self.restart_epochs and self.lr_schedule_name != "cosine":
            raise ValueError("restart_epochs needs the cosine schedule. Remove one of the two.")
        if (self.warmup_epochs + self.n_epochs) * (self.batch_per_epoch or 1) >= 2**31:
            raise ValueError(
                "Steps are counted in int32, so a run must have fewer than 2**31. "
                "Lower n_epochs or batch_per_epoch."
            )
        self._base_optimizer()

    @property
    def total_steps(self) -> int:
        return (self.warmup_epochs + self.n_epochs) * self._epoch_steps

    def learning_rate(self, step: ArrayLike) -> Array:
        """The rate of an update. Past the end of the run, the cosine stays at 0."""
        warmup = self.warmup_epochs * self._epoch_steps
        step = jnp.asarray(step)
        rising = self.warmup_lr + (self.init_lr - self.warmup_lr) * (step + 1) / max(warmup, 1)
        if self.lr_schedule_name == "constant":
            return jnp.where(step < warmup, rising, self.init_lr)
        ends = [
            epoch * self._epoch_steps for epoch in (*sorted(self.restart_epochs), self.n_epochs)
        ]
        cosines = [
            optax.cosine_decay_schedule(self.init_lr, end - start)
            for start, end in zip([0, *ends], ends, strict=False)
        ]
        falling = optax.join_schedules(cosines, ends[:-1])(step - warmup)
        return jnp.where(step < warmup, rising, falling)

    def progress(self, step: ArrayLike) -> Array:
        """0 through warm-up, and 1 at the end of the run, after which it goes on rising."""
        after_warmup = jnp.maximum(jnp.asarray(step) - self.warmup_epochs * self._epoch_steps, 0)
        return after_warmup / (self.n_epochs * self._epoch_steps)

    def remaining_epochs(self, step: Any) -> Any:
        """The epochs that are not complete after `step` updates."""
        return self.warmup_epochs + self.n_epochs - step // self._epoch_steps

    def epoch_label(self, step: Any) -> str:
        """The epoch that holds an update. Warm-up ends with `[000/300]`; `[001/300]` follows."""
        number = int(step) // self._epoch_steps + 1 - self.warmup_epochs
        return f"[{number:0{len(str(self.n_epochs)) + (number < 0)}d}/{self.n_epochs}]"

    def optimizer(
        self, wrap: Callable[[_Transformation], _Transformation] | None = None
    ) -> optax.GradientTransformationExtraArgs:
        """Clip by value, step at the scheduled rate, and follow the parameters with their EMA.

        `wrap`, such as `quantize_state` or `dynamic_loss_scale`, goes round the first two. The
        schedule and the EMA advance even if it skips a step. `state.step` counts the updates.
        """
        self.learning_rate(0)  # Fails now if the length of an epoch is not known.
        clip = optax.identity() if self.grad_clip is None else optax.clip(self.grad_clip)
        inner = optax.chain(clip, self._base_optimizer())
        inner = inner if wrap is None else check_optimizer(wrap(inner))

        def init(params: optax.Params) -> RunState:
            self._check_no_wd_keys(params)  # Here, since `wrap` may hide frozen parameters.
            # A copy, since parameters and a state that share a buffer cannot both be donated.
            ema = None if self.ema_decay is None else jax.tree.map(jnp.copy, widen(params))
            return RunState(version(1), jnp.zeros([], jnp.int32), inner.init(params), ema)

        def update(updates: Any, state: Any, params: Any = None, **extra: Any) -> tuple[Any, Any]:
            require_params(params, "A run's optimizer")
            scheduled = set_hyperparams(state.inner, learning_rate=self.learning_rate(state.step))
            updates, inner_state = inner.update(updates, scheduled, params, **extra)
            step, ema = optax.safe_increment(state.step), state.ema
            if self.ema_decay is not None:
                ema = self.update_ema(ema, optax.apply_updates(params, updates), step)
            return updates, RunState(state.version, step, inner_state, ema)

        return optax.GradientTransformationExtraArgs(init, update)

    def update_ema(self, average: Any, current: Any, step: ArrayLike) -> Any:
        """The EMA after `step` updates, for state outside the optimizer, such as batch statistics.

        It is `current` if there is no `ema_decay`, and for leaves that are not floats.
        """
        if self.ema_decay is None:
            return current
        ramp = (
            -jnp.expm1(-jnp.asarray(step) / self.ema_warmup_steps) if self.ema_warmup_steps else 1
        )
        share = 1 - self.ema_decay * ramp

        def follow(old: Array, new: Array) -> Array:
            if not jnp.issubdtype(jnp.result_type(new), jnp.inexact):
                return new
            return (old - share * (old - new)).astype(jnp.result_type(old))

        return jax.tree.map(follow, widen(average), widen(current))

    def evaluation_params(self, params: optax.Params, opt_state: optax.OptState) -> optax.Params:
        """The EMA of the parameters, in their dtypes, or themselves if there is no `ema_decay`."""
        if self.ema_decay is None:
            return params
        found = find_nodes(opt_state, RunState)
        if len(found) != 1 or found[0].ema is None:
            raise ValueError("This state holds no EMA. Pass the state of config.optimizer().")
        leaves, structure = jax.tree.flatten(params)  # nnx boxes the two differently.
        return jax.tree.unflatten(
            structure, optax.tree.cast_like(jax.tree.leaves(found[0].ema), leaves)
        )

    def evaluations(
        self,
        model: linen.Module | nnx.GraphDef,
        variables: Any,
        batches: Callable[[int | None, int], Iterable[Any]],
        **options: Any,
    ) -> Iterator[tuple[int | None, Any]]:
        """Each evaluation size (None if there is none), with the variables to evaluate at it.

        With `reset_bn`, `reestimate_batch_norm` first reads up to `reset_bn_size` samples of
        `batches(size, reset_bn_batch_size)`, which should give training inputs of that size.
        """
        for size in self.eval_image_size or (None,):
            if self.reset_bn:
                inputs = _first_samples(batches(size, self.reset_bn_batch_size), self.reset_bn_size)
                yield size, reestimate_batch_norm(model, variables, inputs, **options)
            else:
                yield size, variables

    @property
    def _epoch_steps(self) -> int:
        if self.batch_per_epoch is None:
            raise ValueError(
                "batch_per_epoch is not set. Put it in the file, or pass it to RunConfig.from_file."
            )
        return self.batch_per_epoch

    def _require(self, names: str, what: str, holds: Callable[[Any], bool]) -> None:
        for name in names.split():
            if not all(map(holds, jax.tree.leaves(getattr(self, name)))):
                raise ValueError(f"{name} must be {what}, not {getattr(self, name)}.")

    def _base_optimizer(self) -> _Transformation:
        given = {k: v for k, v in vars(self.optimizer_params).items() if v is not None}
        is_sgd = self.optimizer_name == "sgd"
        takes = ("momentum", "nesterov") if is_sgd else ("betas", "eps", "amsgrad")
        if unused := [name for name in given if name not in takes]:
            raise ValueError(
                f"{self.optimizer_name} has no use for {unused[0]} in optimizer_params. "
                f"It takes {', '.join(takes)}."
            )
        if is_sgd:
            given.setdefault("nesterov", given.setdefault("momentum", 0.9) > 0)
        elif "betas" in given:
            given["b1"], given["b2"] = given.pop("betas")
        return getattr(optimizers, self.optimizer_name)(
            variable(self.init_lr), weight_decay=self.weight_decay, mask=self._decayed, **given
        )

    def _decayed(self, params: optax.Params) -> Any:
        keys = [_folded(key) for key in self.no_wd_keys]
        decayed = [not any(key in _folded(name) for key in keys) for name in leaf_names(params)]
        return jax.tree.unflatten(jax.tree.structure(params), decayed)

    def _check_no_wd_keys(self, params: optax.Params) -> None:
        names = [_folded(name) for name in leaf_names(params)]
        for key in self.no_wd_keys:
            if names and not any(_folded(key) in name for name in names):
                parts = sorted({part for name in names for part in name.split("/")})
                raise ValueError(
                    f"no_wd_keys has {key!r}, which no parameter's name contains."
                    f"{did_you_mean(_folded(key), parts)} The names begin: {', '.join(names[:4])}."
                )


def _folded(name: str) -> str:
    return name.replace(".", "/").lower()


def _first_samples(batches: Iterable[Any], count: int) -> Iterator[Any]:
    for batch in batches:
        yield jax.tree.map(lambda x, count=count: x[:count], batch)
        count -= len(jax.tree.leaves(batch)[0])
        if count <= 0:
            return
