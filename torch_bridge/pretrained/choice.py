"""From the formats that were asked for to rules for one model's weights."""

from collections.abc import Sequence
from typing import Any

from roundel.rules import Pattern, Rules, as_rules
from torch_bridge.pretrained.exports import Exports
from torch_bridge.pretrained.source import Source
from torch_bridge.pretrained.sparing import spare_small_layers

SKIP = ("skip", "none")
"""As the format of the embedding or the head, these leave it in floats."""


class Choice:
    """Those arguments of `quantize_pretrained` that decide formats. Making one checks them.

    Attributes:
      exports: what is to be written.
      rules: as they were given, and after `settle`, as the solver takes them.
      notes: where the output will not be what was asked for.
    """

    def __init__(
        self, format: Any, export: str | Sequence[str], embedding: Any = None, head: Any = None
    ) -> None:
        self.exports = Exports(export)
        self.rules = as_rules(format).map(self.exports.parse)
        self.notes: list[str] = []
        self._ends = {
            end: None if str(given).lower() in SKIP else self.exports.parse(given)
            for end, given in (("embedding", embedding), ("head", head))
            if given is not None
        }

    def settle(self, source: Source) -> None:
        """Fit the rules to a model, and refuse what the exports cannot hold. No weight is read."""
        rules = Rules([*self._rules_for_ends(source), *self.rules.pairs])
        rules, spared = spare_small_layers(source, rules)
        dtype = source.config["dtype"]
        self.rules = rules.map(lambda format: self.exports.adapt(format, dtype))
        self.exports.check_early(source, self.rules)
        self.notes += spared + self.exports.about_changes()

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
