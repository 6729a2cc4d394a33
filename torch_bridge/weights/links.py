"""Links from each torch entry to the flax leaves that hold its numbers.

A link's `view` only slices, permutes and mirrors, so it serves both directions: reading through it
gives the flax leaf, and writing through it gives back the torch entry.
"""

import dataclasses
import itertools
import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeAlias

import numpy as np
from flax import nnx

from roundel.rules import RulesLike, as_rules
from torch_bridge.mismatches import raise_mismatches
from torch_bridge.weights.names import Address, Names, Renamer
from torch_bridge.weights.sides import FlaxLeaf, FlaxSide, TorchSide

View: TypeAlias = Callable[[np.ndarray], np.ndarray]
Layout: TypeAlias = Literal["out_in", "in_out", "transpose_kernel"]
Layouts: TypeAlias = Layout | RulesLike[Layout] | None

_RENAMED = {
    "weight": ("embedding", "scale", "negative_slope"),
    "running_mean": ("mean",),
    "running_var": ("var",),
}
_PROJECTIONS = {"q": "query", "k": "key", "v": "value"}
_LSTM_ENTRY = re.compile(r"((?:weight|bias)_[ih]h)(?:_(l\d+(?:_reverse)?))?")
_LAYOUT_HINT = (
    "Layouts come from the torch layers' classes if you pass module=, or from layouts={pattern: "
    'layout}: "out_in" for nn.Linear and convolutions, "in_out" for GPT-2\'s Conv1D and transposed '
    'convolutions, "transpose_kernel" for a flax ConvTranspose that has that option.'
)


@dataclasses.dataclass(frozen=True)
class Link:
    """`view(torch entry)`, reshaped, is the flax leaf at `place`; or a term of it, if `summed`."""

    name: str
    place: Address
    view: View = np.asarray
    summed: bool = False


def _out_in(weight: np.ndarray) -> np.ndarray:
    return np.moveaxis(weight, (1, 0), (-2, -1)) if weight.ndim > 1 else weight


def _in_out(kernel_shape: Sequence[int]) -> View:
    def view(weight: np.ndarray) -> np.ndarray:
        if weight.ndim <= 2:
            return weight
        # A transposed convolution is a plain one, with a mirrored kernel, over a dilated input.
        mirrored = np.flip(weight, tuple(range(2, weight.ndim)))
        groups, rest = divmod(len(weight), kernel_shape[-2])
        if rest or groups <= 1:
            return np.moveaxis(mirrored, (0, 1), (-2, -1))
        return np.moveaxis(mirrored.reshape(groups, -1, *weight.shape[1:]), (1, 0, 2), (-3, -2, -1))

    return view


def _rows(index: int, count: int) -> View:
    """One of `count` matrices or vectors that torch stacks."""
    return lambda stacked: _out_in(np.array_split(stacked, count)[index])


def _fits(shape: Sequence[int], other: Sequence[int]) -> bool:
    """Whether the shapes are equal, or one only splits axes of the other (into heads, say)."""
    if len(shape) == len(other):
        return tuple(shape) == tuple(other)
    short, long = sorted((shape, other), key=len)
    cuts = set(itertools.accumulate(long, operator.mul, initial=1))
    return math.prod(short) == math.prod(long) and cuts.issuperset(
        itertools.accumulate(short, operator.mul)
    )


class Linker:
    """Pairs the two sides, or raises one error with everything that does not pair.

    Attributes:
      links: every link.
    """

    def __init__(
        self, torch_side: TorchSide, flax_side: FlaxSide, names: Names | None, layouts: Layouts
    ) -> None:
        self._torch, self._leaves = torch_side, flax_side.leaves
        self._problems: list[str] = []
        rename = Renamer(names)
        places = {name: rename(_with_lstm_layer(name)) for name in torch_side.tensors}
        self._places = {
            name: place
            for name, place in places.items()
            if place is not None and place[-1:] != ("num_batches_tracked",)
        }
        self._layouts = self._resolve(layouts)
        self.links = [link for name in self._places for link in self._links_of(name)]
        self._problems += [f"unused: {pattern!r} in names" for pattern in rename.idle()]
        self._check()

    def _resolve(self, layouts: Layouts) -> dict[str, Any]:
        if layouts is None:
            return {}
        pairs = as_rules(layouts).pairs
        for _, layout in pairs:
            if layout not in ("out_in", "in_out", "transpose_kernel", None):
                raise ValueError(f"Unknown layout {layout!r}. {_LAYOUT_HINT}")
        rules = as_rules([*pairs, ("*", None)] if pairs[-1][0] != "*" else list(pairs))
        weights = [name for name in self._places if name.rpartition(".")[2] == "weight"]
        return dict(zip(weights, rules.resolve(weights), strict=True))

    def _links_of(self, name: str) -> list[Link]:
        place = self._places[name]
        layer, leaf = place[:-1], "".join(place[-1:])
        options = [[Link(name, (*layer, other))] for other in (leaf, *_RENAMED.get(leaf, ()))]
        kind = "bias" if leaf.endswith("bias") else "kernel"
        if leaf == "weight" and (*layer, "kernel") in self._leaves:
            return [self._kernel(name, (*layer, "kernel"))]
        if leaf == "kernel" and name.endswith("weight") and place in self._leaves:
            return [self._kernel(name, place)]
        if leaf in ("in_proj_weight", "in_proj_bias"):
            parts = enumerate(_PROJECTIONS.values())
            options.append([Link(name, (*layer, part, kind), _rows(i, 3)) for i, part in parts])
        elif leaf in ("q_proj_weight", "k_proj_weight", "v_proj_weight"):
            options.append([Link(name, (*layer, _PROJECTIONS[leaf[0]], kind), _out_in)])
        elif layer[-1:] == ("out_proj",):
            options.append([Link(name, (*layer[:-1], "out", kind), _out_in)])
        elif _LSTM_ENTRY.fullmatch(leaf):
            options += self._lstm_options(name, layer, leaf)
        found = (links for links in options if all(link.place in self._leaves for link in links))
        return next(found, [])

    def _kernel(self, name: str, place: Address) -> Link:
        leaf = self._leaves[place]
        views = {
            "out_in": _out_in,
            "transpose_kernel": _out_in,
            "in_out": _in_out(leaf.value.shape),
        }
        usual, *others = [Link(name, place, views[x]) for x in self._possible_layouts(name, leaf)]
        if self._fits(usual) and any(map(self._fits, others)) and math.prod(leaf.value.shape) > 1:
            self._problems.append(f"ambiguous: {name} fits {leaf.name} in two layouts")
        return usual

    def _possible_layouts(self, name: str, leaf: FlaxLeaf) -> list[str]:
        """The usual layout first, then any that the classes of the layers do not rule out."""
        if layout := self._layouts.get(name):
            return [layout]
        if isinstance(leaf.layer, nnx.ConvTranspose):
            return ["transpose_kernel" if leaf.layer.transpose_kernel else "in_out"]
        layout, is_plain_conv = self._torch.layouts.get(name), isinstance(leaf.layer, nnx.Conv)
        if layout == "in_out" and self._torch.tensors[name].dim() > 2 and not is_plain_conv:
            return ["in_out", "transpose_kernel"]
        if (
            layout is None
            and is_plain_conv
            and getattr(leaf.layer, "input_dilation", 0) in (1, None)
        ):
            return ["out_in"]
        return [layout] if layout else ["out_in", "in_out"]

    def _lstm_options(self, name: str, layer: Address, leaf: str) -> list[list[Link]]:
        cells = self._cells_under(layer)
        if not cells and (match := re.fullmatch(r"l(\d+)(_reverse)?", "".join(layer[-1:]))):
            # One torch LSTM is several flax cells: layer by layer, forward before backward.
            directions = 1 + any(
                p[:-1] == (*layer[:-1], "l0_reverse") for p in self._places.values()
            )
            cells = self._cells_under(layer[:-1])[int(match[1]) * directions + bool(match[2]) :]
        if not cells:
            return []
        is_bias = leaf.startswith("bias")  # Flax has one bias where torch has two.
        side, kind = ("h", "bias") if is_bias else (leaf[-2], "kernel")
        gates = [f"{side}{gate}" for gate in "ifgo"]
        spellings = [gates, [gate.replace("if", "if_") for gate in gates], [f"dense_{side}"]]
        return [
            [
                Link(name, (*cells[0], p, kind), _rows(i, len(parts)), is_bias)
                for i, p in enumerate(parts)
            ]
            for parts in spellings
        ]

    def _cells_under(self, layer: Address) -> list[Address]:
        def order(cell: Address) -> list[str]:
            return [s.zfill(9) if s.isdigit() else s.replace("backward", "reverse") for s in cell]

        ends = (("hi", "kernel"), ("dense_h", "kernel"))
        cells = [p[:-2] for p in self._leaves if p[: len(layer)] == layer and p[-2:] in ends]
        return sorted(cells, key=order)

    def _shape_through(self, link: Link) -> tuple[int, ...]:
        return link.view(np.broadcast_to(False, self._torch.tensors[link.name].shape)).shape

    def _fits(self, link: Link) -> bool:
        return _fits(self._shape_through(link), self._leaves[link.place].value.shape)

    def _check(self) -> None:
        first_name = self._torch.first_name
        owners: dict[Address, str] = {}
        for link in self.links:
            leaf, shape = self._leaves[link.place], tuple(self._torch.tensors[link.name].shape)
            if not self._fits(link):
                self._problems.append(
                    f"misshapen: {link.name} is {shape}, which gives {self._shape_through(link)}, "
                    f"but {leaf.name} is {leaf.value.shape}"
                )
            owner = owners.setdefault(link.place, link.name)
            if first_name[owner] != first_name[link.name] and not link.summed:
                self._problems.append(f"repeated: {owner} and {link.name} both fill {leaf.name}")
        linked = {first_name[link.name] for link in self.links}
        missing = [x.name for p, x in self._leaves.items() if x.required and p not in owners]
        extra = [name for name in self._places if first_name[name] not in linked]
        hints = []
        if missing or extra:
            hints.append('Pair them with names={"torch.path": "flax/path"}; None leaves one out.')
        if any(problem.startswith(("ambiguous", "misshapen")) for problem in self._problems):
            hints.append(_LAYOUT_HINT)
        raise_mismatches(
            "The torch weights do not fit the flax model",
            {f"{name} (in flax only)": () for name in missing},
            {f"{name} (in torch only)": () for name in extra},
            others=self._problems,
            hint="\n".join(hints),
        )


def _with_lstm_layer(name: str) -> str:
    """`lstm.weight_ih_l0` as `lstm.l0.weight_ih`, so that each layer has a path of its own."""
    *layer, leaf = name.split(".")
    match = _LSTM_ENTRY.fullmatch(leaf)
    return ".".join([*layer, match[2], match[1]]) if match and match[2] else name
