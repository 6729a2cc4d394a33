"""The budget of `quantize_pretrained`: what a model allows, and what is chosen."""

import dataclasses
import hashlib
import json
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from roundel.budget.allocation import Allocation
from roundel.budget.costs import Costs
from roundel.budget.display import option_name
from roundel.budget.files import save_rules
from roundel.budget.language_models import model_costs
from roundel.budget.limits import Limit
from roundel.budget.menu import Menu, Option
from roundel.export.schemes import Activations
from roundel.llm.model import LanguageModel
from roundel.llm.settings import Settings
from roundel.rules import Rules
from roundel.runs.pieces import Store
from roundel.runs.progress import Progress
from torch_bridge.pretrained.budget_menu import Open, Tensors
from torch_bridge.pretrained.exports import Exports
from torch_bridge.pretrained.source import Source

RULES, PLOT = "roundel-rules.json", "roundel-budget.png"


class Budget:
    """A limit that one model can meet. Making one refuses any other, and reads no weight.

    Attributes:
      allocation: the choice. Until `spend`, it is a guess of about the right size, which shows
        what the run needs and what the solver or an export would refuse.
      is_spent: whether that choice rests on measured costs.
      notes: what the user should know.
    """

    def __init__(
        self, limit: Limit, source: Source, exports: Exports, rules: Rules[Open | Option]
    ) -> None:
        if limit.size is not None and list(exports.writers) == ["dequantized"]:
            raise ValueError(
                "The dequantized export has the size of the float model, whatever the formats. "
                "Give --bits, or add --export gguf or compressed-tensors."
            )
        self._limit, self._tensors = limit, Tensors(source, exports, limit)
        self._menu, self.notes = self._tensors.menu(rules)
        self.is_spent = False
        self.count_in(Activations())

    def count_in(self, activations: Activations) -> None:
        """Make room for all that the files hold beside the weights, or refuse the limit."""
        self._activations, menu = activations, self._menu
        self._menu = self._tensors.with_other_bytes(menu, menu.smallest, activations)
        self._menu.room(self._limit)
        self.allocation = self._fitted(_guessed_costs(menu))

    @property
    def rules(self) -> Rules[Option]:
        return Rules([*self._by_name().items(), ("*", None)])

    def describe(self) -> dict[str, Any]:
        """What a resumed run must have in common with this one."""
        options = {name: list(map(option_name, own)) for name, own in self._menu.nbytes.items()}
        choice = options, self._menu.groups, self._limit.size and self._menu.other_bytes
        digest = hashlib.sha256(json.dumps(choice).encode()).hexdigest()
        return {**self._limit._asdict(), "choice_of_formats_sha256": digest}

    def spend(
        self,
        model: LanguageModel,
        tokens: np.ndarray,
        settings: Settings,
        store: Store,
        progress: Progress,
    ) -> None:
        """Estimate what each format would cost, unless the store knows, and choose."""
        options = self._menu.nbytes
        if "costs" not in store:
            found = model_costs(model, tokens, options, settings, store, progress)
            store["costs"] = {n: np.array([*x.values()], np.float32) for n, x in found.items()}
        # Always by way of the store, so that a resumed run chooses by the same bits.
        stored = store["costs"]
        costs = {n: dict(zip(options[n], stored[n].tolist(), strict=True)) for n in options}
        self.allocation, self.is_spent = self._fitted(costs), True
        progress.note(f"The budget chose {self.allocation.summary}.")

    def write(self, folder: Path) -> None:
        """The rules and the plot."""
        save_rules(folder / RULES, self._by_name())
        self.allocation.plot(folder / PLOT)

    def _by_name(self) -> dict[str, Option]:
        return {f"/{name}": self.allocation.formats.get(name) for name in self._tensors.shapes}

    def _fitted(self, costs: Costs) -> Allocation:
        """The best choice that fits, though a file's header grows and shrinks with the choice."""
        menu, size = self._menu, self._limit.size
        while True:
            allocation = Allocation(menu, costs, self._limit)
            if size is None:
                return allocation
            menu = self._tensors.with_other_bytes(menu, allocation.formats, self._activations)
            if menu.bytes_of(allocation.formats) + menu.other_bytes <= size:
                return allocation
            if menu.bytes_of(menu.smallest) + menu.other_bytes > size:
                smallest = {n: {x: menu.nbytes[n][x]} for n, x in menu.smallest.items()}
                only_smallest = dataclasses.replace(self._menu, nbytes=smallest)
                return Allocation(only_smallest, costs, self._limit)


def _guessed_costs(menu: Menu) -> Costs:
    """As if all weights counted alike: each further bit quarters the squared error."""

    def of(count: int, sizes: Mapping[Option, int]) -> dict[Option, float]:
        return {option: count * 4.0 ** (-8 * size / count) for option, size in sizes.items()}

    return {name: of(menu.counts[name], sizes) for name, sizes in menu.nbytes.items()}
