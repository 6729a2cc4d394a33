"""From the formats that were asked for to rules for one model's weights."""

from collections.abc import Mapping, Sequence
from typing import Any

from roundel.budget.files import SKIP
from roundel.budget.limits import Limit
from roundel.export.gguf_mixes import FLOAT_FILES, Mix, mix_name
from roundel.export.layers import Layer
from roundel.rules import Pattern, Rules, as_rules
from torch_bridge.pretrained.budget import Budget
from torch_bridge.pretrained.budget_menu import parse_offer
from torch_bridge.pretrained.exports import DEFAULT_EXPORT, Exports
from torch_bridge.pretrained.serving import Serving
from torch_bridge.pretrained.source import Source
from torch_bridge.pretrained.sparing import spare_small_layers


class Choice:
    """Those arguments of `quantize_pretrained` that decide formats. Making one checks them.

    Attributes:
      exports: what is to be written.
      serving: the activations that are quantized too.
      rules: as they were given, and after `settle`, as the solver takes them.
      budget: after `settle`, what chooses the formats under a size or a number of bits.
      notes: where the output will not be what was asked for.
    """

    def __init__(
        self,
        format: Any,
        export: str | Sequence[str],
        *,
        embedding: Any,
        head: Any,
        scheme: str | None,
        kv_cache: str | None,
        size: int | str | None = None,
        bits: float | None = None,
    ) -> None:
        *own, (last, for_the_rest) = as_rules(format).pairs
        self._mix = mix_name(for_the_rest) if last == "*" else None
        self.exports = Exports("gguf" if self._mix and export is DEFAULT_EXPORT else export)
        if self._mix in FLOAT_FILES and "gguf" not in self.exports.writers:
            self._mix = None  # It is a format too, which the dequantized export holds.
        self._limit = None if size is None and bits is None else Limit.of(size, bits)
        self.budget: Budget | None = None
        if self._limit and (self._mix or scheme is not None):
            raise ValueError(
                f"{self._mix or scheme} gives each layer its format, as a budget does. Keep one of "
                "the two. For a GGUF file under a budget, give --export gguf."
            )
        parse = parse_offer if self._limit else self.exports.parse
        rest = (last, None if self._mix else for_the_rest)
        self.serving = Serving(Rules([*own, rest]), scheme, kv_cache, self.exports.writers)
        self.rules: Rules[Any] = self.serving.rules.map(parse)
        self.notes = list(self.serving.notes)
        self._ends = {
            end: None if str(given).lower() in SKIP else parse(given)
            for end, given in (("embedding", embedding), ("head", head))
            if given is not None
        }

    @property
    def is_float_file(self) -> bool:
        """Whether a GGUF file with nothing quantized was asked for."""
        formats = [*self._ends.values(), *(format for _, format in self.rules.pairs)]
        return self._mix in FLOAT_FILES and all(format is None for format in formats)

    @property
    def needs_text(self) -> bool:
        """Whether even nearest rounding needs calibration text."""
        return self._limit is not None or self.serving.needs_text

    def settle(self, source: Source, calibrated: bool) -> None:
        """Fit the rules to a model, and refuse what the exports cannot hold. No weight is read."""
        rules: Rules[Any] = Rules([*self._rules_for_ends(source), *self.rules.pairs])
        if self._mix:
            shapes = {n: source.model.get_parameter(n).shape for n in source.parameters()}
            mix = Mix.of(self._mix, source.config, shapes, rules.pairs[:-1], calibrated)
            self.exports.mix, rules = mix, mix.rules
            self.notes += mix.notes
        rules, spared = spare_small_layers(source, rules)
        if self._limit:
            self.budget = Budget(self._limit, source, self.exports, rules)
            rules, self.notes = self.budget.rules, self.notes + self.budget.notes
        dtype = source.config["dtype"]
        self.rules = rules.map(lambda format: self.exports.adapt(format, dtype))
        self.exports.check_early(source, self.rules)
        self.notes += spared + self.exports.about_changes()

    def check(self, source: Source, layers: Mapping[str, Layer]) -> None:
        """Refuse layers, as the solver has planned them, that cannot be served or written."""
        self.serving.plan(source, layers)
        notes = self.exports.check(source, layers, self.serving.activations)
        if self.budget and not self.budget.is_spent:
            self.budget.count_in(self.serving.activations)
        else:
            self.notes += notes

    def _rules_for_ends(self, source: Source) -> list[tuple[Pattern, Any]]:
        names, ends = end_names(source), dict(self._ends)
        if ends and names["head"] not in source.saved_names:
            if len(set(ends.values())) > 1:
                raise ValueError(
                    "This model's embedding and head are one tied matrix, which has one format. "
                    "Give --embedding alone."
                )
            ends = {"embedding": next(iter(ends.values()))}
            if len(self._ends) == 1:
                (given,) = self._ends
                self.notes.append(f"The embedding and the head are tied: --{given} is for both.")
        return [(f"/{names[end]}", format) for end, format in ends.items()]


def end_names(source: Source) -> dict[str, str]:
    """The names of the weights of the "embedding" and of the "head", even if they are tied."""
    model = source.model
    names = {module: f"{name}.weight" for name, module in model.named_modules()}
    ends = {"embedding": model.get_input_embeddings(), "head": model.get_output_embeddings()}
    return {end: names.get(module, "lm_head.weight") for end, module in ends.items()}
