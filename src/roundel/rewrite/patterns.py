"""What a site is called, and which sites and layers a pattern selects.

In full, a pattern is `GLOB (KIND) #N@LAYERS`. A label has the same form, and so is a pattern.
"""

import collections
import functools
import re
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from roundel.rules import (
    Layers,
    Pattern,
    alternatives,
    layer_mask,
    matches,
    split_layers,
    unmatched_error,
)

if TYPE_CHECKING:
    from roundel.rewrite.sites import Site

ACTIVATIONS = "activations"
"""The last segment in the name of a product that has no weight."""
ATTENTION = "attention"
ROLES = ("q", "k", "p", "v")
ENDS = ("@first", "@last")
MARK = "value"
_KINDS = (None, "input_grad", "weight_grad")
"""For each pass."""


class _Parts(NamedTuple):
    name: Pattern
    kind: str | None
    ordinal: int | None
    layers: Layers | None


class Directory:
    """A function's sites. It tells apart those that share a path, and knows the first and last."""

    def __init__(self) -> None:
        self.sites: Sequence[Site] = ()
        self.marks: Sequence[Site] = ()
        self._taken: dict[Pattern, bool] = {}
        self._left: dict[Pattern, list[Pattern]] = {}
        self.operand_scope = ATTENTION
        """Where a model's own weights are called "attention/k" or the like, "activations"."""
        self._ordinals: dict[int, int] = {}
        self._totals: collections.Counter[tuple[str, str | None]] = collections.Counter()

    def enter(self, sites: Sequence["Site"], marks: Sequence["Site"]) -> None:
        """Take the sites, once the walk that made them has ended."""
        self.sites, self.marks = sites, marks
        weights = {view.name for site in sites for view in site.weight}
        if any(matches(ATTENTION + "/[qkpv]", name) for name in weights):
            self.operand_scope = ACTIVATIONS
        for site in (*sites, *marks):
            self._totals[site.path, _kind(site)] += 1
            self._ordinals[site.number] = self._totals[site.path, _kind(site)]

    def path(self, site: "Site") -> str:
        """A site's names as one: what they share, with the segment that differs in braces."""
        site = site.origin or site
        names = site.names
        if site.roles and not site.weight:
            roles = sorted(site.roles, key=ROLES.index)
            names = tuple(_operand_name(names[0], self.operand_scope, role) for role in roles)
        split = [name.split("/") for name in names]
        choices = [list(dict.fromkeys(column)) for column in zip(*split, strict=False)]
        if len(set(map(len, split))) > 1 or sum(len(c) > 1 for c in choices) > 1:
            return ", ".join(names)
        return "/".join(c[0] if len(c) == 1 else "{" + ",".join(c) + "}" for c in choices)

    def label(self, site: "Site") -> str:
        path, kind = site.path, _kind(site)
        label = path + (f" ({kind})" if kind else "")
        if site.number not in self._ordinals:
            return label
        numbered = f"{label} #{self._ordinals[site.number]}"
        # Only a site that has these words in its names could be selected as well.
        words = [] if re.search(r"[*?\[]|, ", path) else re.split("[/.]", path)[:-1]
        words = [word for word in words if "{" not in word and word != ATTENTION]
        others = [
            other
            for other in (*self.sites, *self.marks)
            if other.path != path and all(word in other.path for word in words)
        ]
        # "kernel" would also select "block/kernel", and "activations" attention's products.
        forms = [label, f"/{label}"] * (self._totals[path, kind] == 1) + [numbered]
        for form in forms:
            is_loose = any(selects_any(form, other) for other in others)
            if not is_loose and not means_weight_by_mistake(form, self.sites):
                return form
        return f"/{numbered}"

    def ordinal(self, site: "Site") -> int | None:
        """Its place, from 1, among the sites of the same path and pass."""
        return self._ordinals.get(site.number)

    def names_products(self, pattern: Pattern) -> bool:
        if pattern not in self._taken:
            self._taken[pattern] = any(selects_any(pattern, site) for site in self.sites)
        return self._taken[pattern]

    def left_for_operands(self, pattern: Pattern) -> list[Pattern]:
        """A pattern, or those of its alternatives, that match no weight's path and no scope.

        "attention/k*" may have been written for "attention/key/kernel", and must keep to that.
        """

        def is_free(part: Pattern) -> bool:
            return not any(matches(part, name) for site in self.sites for name in site.names)

        if pattern not in self._left:
            parts = alternatives(pattern) if isinstance(pattern, str) else []
            self._left[pattern] = [pattern] if is_free(pattern) else [*filter(is_free, parts)]
        return self._left[pattern]

    @functools.cached_property
    def ends(self) -> dict[str, "Site"]:
        """The first and the last forward product with a weight."""
        weighted = [site for site in self.sites if site.weight and not _kind(site)]
        return dict(zip(ENDS, (*weighted[:1], *weighted[-1:]), strict=False))


def selected(pattern: Pattern, site: "Site", name: str, role: str | None = None) -> np.ndarray:
    """The layers in which a pattern selects one of a site's names; in attention, one operand."""
    parts = _parse(pattern)
    if site.origin is not None and parts.kind is None:  # A gradient follows its product.
        mask = selected(pattern, site.origin, name, role)
        return mask if mask.shape == site.layers else np.full(site.layers, mask.all())
    if site.is_mark and not _asks_for_mark(parts, site):
        return np.zeros(site.layers, bool)
    if pattern in ENDS:
        return _end(str(pattern), site, name)
    if matches(pattern, name):  # Even if the name has an "@" or a "#" of its own.
        return np.ones(site.layers, bool)
    if role and not site.weight:
        is_in_scope = matches(parts.name, name) or any(_operand_matches(parts.name, site, role))
        # A number counts the sites of one path, and attention's path holds its operands.
        is_named = is_in_scope and not parts.ordinal
    else:
        is_named = matches(parts.name, name)
    is_named = is_named or names_operand(pattern, site, role)
    has_kind = parts.kind in (None, _kind(site))
    if not (is_named and has_kind and parts.ordinal in (None, site.directory.ordinal(site))):
        return np.zeros(site.layers, bool)
    return layer_mask(parts.layers or (), site.layers)


def selects_any(pattern: Pattern, site: "Site") -> bool:
    roles = roles_at(site)
    return any(selected(pattern, site, name, role).any() for name in site.names for role in roles)


def roles_at(site: "Site") -> tuple[str | None, ...]:
    """Of attention's input and weight. Any other product is selected as a whole."""
    site = site.origin or site
    return site.ordered(site.roles) if site.roles else (None,)


def names_operand(pattern: Pattern, site: "Site", role: str | None) -> bool:
    """Whether a pattern names an operand of attention, and not just a scope that holds it."""
    name, site = _parse(pattern).name, site.origin or site
    if role is None or any(matches(name, own) for own in site.names):
        return False
    found = _operand_matches(name, site, role)
    return any(not matches(part, operand.rpartition("/")[0]) for part, operand in found)


def means_weight_by_mistake(pattern: Pattern, sites: Sequence["Site"]) -> bool:
    """Whether a pattern reads like an operand of attention, but weights have taken that name."""
    name = _parse(pattern).name
    taken = any(site.roles and site.directory.operand_scope != ATTENTION for site in sites)
    operands = {f"{ATTENTION}/{role}" for role in ROLES}
    return taken and isinstance(name, str) and operands.issuperset(alternatives(name))


def spans(mask: np.ndarray) -> str:
    """Layers, as patterns name them.

    >>> spans(np.array([True, True, False, True]))
    '@0:2 @3'
    """
    found = []
    for outer in np.ndindex(mask.shape[:-1]):
        edges = np.flatnonzero(np.diff(mask[outer], prepend=False, append=False))
        for start, stop in edges.reshape(-1, 2):
            inner = str(start) if stop == start + 1 else f"{start}:{stop}"
            found.append("@" + ",".join([*map(str, outer), inner]))
    return " ".join(found)


def unmatched(pattern: Pattern, sites: Sequence["Site"]) -> ValueError:
    """The error for a pattern that selects none of `sites`."""
    if pattern in ENDS:
        return ValueError(
            f"The pattern {pattern!r} matches nothing, since no product takes a weight from the "
            "first argument. Pass the weights there, as in fn(params, x), not through a closure."
        )
    name, layers = split_layers(pattern)
    named = [site for site in sites if selects_any(name, site)]
    if layers and named:
        scanned = next((site for site in named if site.layers), None)
        has = f"has {' x '.join(map(str, scanned.layers))} layers" if scanned else "is in none"
        return ValueError(
            f"The pattern {pattern!r} matches nothing. After '@' come layers of a scan over "
            f"stacked weights, counted from 0, and {(scanned or named[0]).path} {has}."
        )
    names = [name for site in sites for name in (*site.names, *alternatives(site.path))]
    return unmatched_error(pattern, list(dict.fromkeys(names)))


def _operand_matches(pattern: Pattern, site: "Site", role: str) -> Iterator[tuple[Pattern, str]]:
    """Each part of a pattern that matches a name of an operand, with that name."""
    own = ACTIVATIONS if site.weight else site.names[0]
    for part in site.directory.left_for_operands(pattern):
        text = part if isinstance(part, str) else part.pattern
        for scope in {ACTIVATIONS, site.directory.operand_scope}:
            # It must spell the scope: a bare "k" means a weight.
            if scope in text and matches(part, operand := _operand_name(own, scope, role)):
                yield part, operand


def _operand_name(site_name: str, scope: str, role: str) -> str:
    """Both "block/activations" and "block/attention/activations" give "block/attention/k"."""
    outer = site_name.split("/")[:-1]
    return "/".join([*outer, role] if outer[-1:] == [scope] else [*outer, scope, role])


def _kind(site: "Site") -> str | None:
    return MARK if site.is_mark else _KINDS[site.stage]


def _asks_for_mark(parts: _Parts, mark: "Site") -> bool:
    """A pattern for products, such as "*", rounds no marked value by the way."""
    if parts.kind == MARK or not isinstance(parts.name, str):
        return parts.kind == MARK
    ending = "/" + mark.eqn.params["name"]
    spells_name = any(f"/{glob}".endswith(ending) for glob in alternatives(parts.name))
    return spells_name and not mark.directory.names_products(parts.name)


def _end(pattern: str, site: "Site", name: str) -> np.ndarray:
    """Every use of the first or last weight, and of a stack only the layer at that end."""
    end = site.directory.ends.get(pattern)
    mask = np.zeros(site.layers, bool)
    if end is None or name not in end.names or site.layers != end.layers:
        return mask
    last_layer = tuple(n - 1 - first for n, first in zip(end.layers, end.first_layer, strict=True))
    if mask.size:
        mask[end.first_layer if pattern == "@first" else last_layer] = True
    return mask


@functools.lru_cache(maxsize=4096)
def _parse(pattern: Pattern) -> _Parts:
    name, layers = split_layers(pattern)
    if not isinstance(name, str):
        return _Parts(name, None, None, None)
    found = re.fullmatch(rf"(?s)(.*?)(?: \((input_grad|weight_grad|{MARK})\))?(?: #(\d+))?", name)
    assert found is not None
    return _Parts(found[1], found[2], int(found[3]) if found[3] else None, layers)
