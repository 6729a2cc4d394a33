"""A language model as the engine sees it."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any

import jax
import numpy as np

from roundel.arrays.qarray import decode
from roundel.learned import planning
from roundel.learned.block import Flat
from roundel.learned.heads import Head
from roundel.learned.paths import Model, surveyed
from roundel.learned.planning import Survey
from roundel.learned.samples import Samples
from roundel.learned.streams import Stream
from roundel.learned.weights import Weight
from roundel.llm import memory
from roundel.llm.ends import Tables, split_rules
from roundel.llm.model import LanguageModel
from roundel.llm.settings import Settings

Embed = Callable[[np.ndarray], Any]


@dataclasses.dataclass(frozen=True)
class Planned:
    source: LanguageModel
    model: Model
    surveys: dict[str, Survey]
    """Each block, traced on one window."""
    head: Survey
    tables: Tables | None

    @classmethod
    def of(
        cls, source: LanguageModel, length: int, rules: Any, settings: Settings, recipe: Any = None
    ) -> "Planned":
        config, one = settings.config(), Samples(source.embed(np.zeros((1, length), np.int32)))
        surveys = surveyed(list(source.blocks), source.blocks.__getitem__, one, 1)
        prefixed = {f"{name}/": survey for name, survey in surveys.items()}
        leaves = [prefix + leaf for prefix, survey in prefixed.items() for leaf in survey.leaves]
        rules, formats = split_rules(source.ends, rules, leaves)
        plans = planning.plan(prefixed, rules, recipe, config).values()
        fits = {
            name: dataclasses.replace(fit, block=dataclasses.replace(fit.block, spreads=True))
            for name, fit in zip(surveys, plans, strict=True)
        }
        # Logits are large, so each device gets those of one window.
        parts = lambda: Head(*source.head()), (), len(jax.local_devices())
        model = Model(fits, source.blocks.__getitem__, config, *parts)
        apply, params, side_inputs = source.head()
        head = Survey.of(apply, params, Samples([*surveys.values()][-1].output, tuple(side_inputs)))
        tables = (
            Tables.planned(source.ends, formats, model, head) if source.ends and formats else None
        )
        return cls(source, model, surveys, head, tables)

    @functools.cached_property
    def weights(self) -> dict[str, Weight]:
        fits = self.model.fits.items()
        inner = {f"{name}/{weight.name}": weight for name, fit in fits for weight in fit.weights}
        return inner | (self.tables.weights if self.tables else {})

    def whole_model_bytes(self) -> int:
        """The memory that the whole-model stage needs."""
        config = self.model.config
        pairs = zip(self.surveys.values(), self.model.fits.values(), strict=True)
        total = memory.needed_bytes(
            pairs, self.head, config.model_batch_size or 1, config.model_steps
        )
        # A quantized table is held in float32, beside the float head.
        tables = self.tables.weights.values() if self.tables else ()
        return total + sum(4 * math.prod(weight.shape) for weight in tables)

    def embedder(self, quantized: Flat) -> Embed:
        """The model's `embed`, with the table of `quantized` if it has one."""
        ends = self.source.ends
        if ends is None or ends.embedding not in quantized:
            return self.source.embed
        return functools.partial(ends.embed_with, decode(quantized[ends.embedding]))

    def head_changes(self, quantized: Flat) -> Flat:
        """The head's leaf, if `quantized` has it."""
        if (ends := self.source.ends) is None:
            return {}
        name = ends.embedding if ends.tied else ends.head
        return {ends.head_leaf: quantized[name]} if name in quantized else {}

    def embedded(self, tokens: np.ndarray, embed: Embed | None = None) -> Stream:
        """The first block's inputs."""
        embed = embed or self.source.embed
        x = np.empty((len(tokens), *embed(tokens[:1]).shape[1:]), np.float32)
        for index in range(len(tokens)):
            x[index] = np.asarray(embed(tokens[index : index + 1]))[0]
        return Stream.of(Samples(x), self.model.config.batch_size, is_own=True)
