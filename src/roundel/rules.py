"""Ordered (path pattern, value) pairs that give each leaf of a pytree its own setting."""

import dataclasses
import fnmatch
import functools
import re
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from glob import escape
from typing import Any, Generic, TypeAlias, TypeVar

import jax
import numpy as np

from roundel.spelling import did_you_mean

T = TypeVar("T")
U = TypeVar("U")
Pattern: TypeAlias = str | re.Pattern[str]
Layers: TypeAlias = tuple[slice, ...]
"""Some layers of each scan, outermost first."""

_INDEX = r"(?:first|last|-?\d+|(?:-?\d+)?:(?:-?\d+)?(?::[1-9]\d*)?)"


def path_name(path: Sequence[Any]) -> str:
    """Spell a JAX key path as rules see it, such as `params/Dense_0/kernel`."""
    # nnx boxes a parameter in some calls and not in others; its name must not depend on that.
    if path and path[-1] == jax.tree_util.GetAttrKey("value"):
        path = path[:-1]
    return jax.tree_util.keystr(tuple(path), simple=True, separator="/")


def leaf_names(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> list[str]:
    """The path of each leaf, in the order of `jax.tree.leaves`."""
    return [path_name(path) for path, _ in jax.tree.leaves_with_path(tree, is_leaf)]


def named_leaves(tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> dict[str, Any]:
    """Each leaf under its path, in the order of `jax.tree.leaves`.

    >>> named_leaves({"a": {"b": 1}, "a/b": 2})
    Traceback (most recent call last):
    ValueError: Two leaves have the path 'a/b'. Rename one.
    """
    named = {}
    for path, leaf in jax.tree.leaves_with_path(tree, is_leaf):
        if (name := path_name(path)) in named:
            raise ValueError(f"Two leaves have the path {name!r}. Rename one.")
        named[name] = leaf
    return named


def matches(pattern: Pattern, name: str) -> bool:
    """Whether a glob covers whole segments of a path, or a compiled expression is found in it.

    >>> [matches(p, "params/Dense_1/bias") for p in ("bias", "Dense_*/bias", "Dense_1", "Dense")]
    [True, True, True, False]

    A leading slash ties a glob to the start of the path. Braces, or ", ", give alternatives.

    >>> [matches(p, "block/up") for p in ("/up", "/block/up", "{up,down}", "head, block/up")]
    [False, True, True, True]
    """
    if isinstance(pattern, re.Pattern):
        return pattern.search(name) is not None
    # Torch separates with dots and flax with slashes; one pattern serves both.
    return _compiled(pattern).match(f"/{name}/".replace(".", "/")) is not None


def alternatives(glob: str) -> list[str]:
    """The globs that one with braces or commas stands for.

    >>> alternatives("head, {q,k}/kernel")
    ['head', 'q/kernel', 'k/kernel']
    """
    if braces := re.search(r"\{([^{}]*,[^{}]*)\}", glob):
        before, after = glob[: braces.start()], glob[braces.end() :]
        spelled = (before + choice.strip() + after for choice in braces[1].split(","))
        return list(dict.fromkeys(each for one in spelled for each in alternatives(one)))
    return glob.split(", ")


def split_layers(pattern: Pattern) -> tuple[Pattern, Layers | None]:
    """A pattern without the layers that it names after "@", and those layers.

    >>> split_layers("blocks@-2:"), split_layers("blocks")
    (('blocks', (slice(-2, None, None),)), ('blocks', None))
    """
    if isinstance(pattern, str) and (found := re.search(f"@({_INDEX}(,{_INDEX})*)$", pattern)):
        return pattern[: found.start()] or "*", tuple(map(_as_slice, found[1].split(",")))
    return pattern, None


def layer_mask(layers: Layers, lengths: Sequence[int]) -> np.ndarray:
    """Which steps of nested scans are among `layers`. None are, if there are too few scans."""
    mask = np.zeros(lengths, bool)
    if len(layers) <= len(lengths):
        mask[layers] = True
    return mask


@dataclasses.dataclass(frozen=True, init=False)
class Rules(Generic[T]):
    """Pairs of a path pattern and a value. The first pattern that matches a leaf wins.

    A pattern is a glob over whole path segments, or a compiled regular expression. A leaf that
    no rule covers is an error, and so is a rule that decides no leaf (a last `"*"` apart).
    Wherever rules are taken, a plain list of pairs or a dict does as well.

    Args:
      pairs: each rule's pattern and value, in order.

    >>> Rules([("bias", 0), ("*", 1)]).over({"dense": {"bias": 5.0, "kernel": 7.0}})
    {'dense': {'bias': 0, 'kernel': 1}}
    """

    pairs: tuple[tuple[Pattern, T], ...]

    def __init__(self, pairs: Iterable[tuple[Pattern, T]] | Mapping[Any, T]) -> None:
        listed = list(pairs.items() if isinstance(pairs, Mapping) else pairs)
        for pair in listed:
            is_pair = isinstance(pair, tuple | list) and len(pair) == 2
            if not is_pair or not isinstance(pair[0], str | re.Pattern):
                raise TypeError(
                    f"A rule is a (pattern, value) pair, not {pair!r}. "
                    'Write rules as [("bias", None), ("*", value)].'
                )
        if not listed:
            raise ValueError('The rules are empty. Give at least one, such as ("*", value).')
        object.__setattr__(self, "pairs", tuple((pattern, value) for pattern, value in listed))

    def map(self, function: Callable[[T], U]) -> "Rules[U]":
        """The same patterns, with `function` applied to each value."""
        return Rules([(pattern, function(value)) for pattern, value in self.pairs])

    def first_match(self, name: str) -> int | None:
        """The index of the rule that decides `name`, if any does."""
        return next(
            (i for i, (pattern, _) in enumerate(self.pairs) if matches(pattern, name)), None
        )

    def resolve(self, names: Sequence[str]) -> list[T]:
        """The value for each name, after checking that rules and names cover each other."""
        winners = [self.first_match(name) for name in names]
        for pattern in self.idle(winners):
            if any(matches(pattern, name) for name in names):
                raise shadowed_error(pattern)
            if split_layers(pattern)[1]:
                raise ValueError(
                    f"The pattern {pattern!r} names layers, which only rules for products can. "
                    "Here a leaf has one setting for all its layers: name it without the '@'."
                )
            raise unmatched_error(pattern, names)
        if uncovered := [n for n, winner in zip(names, winners, strict=True) if winner is None]:
            raise uncovered_error(uncovered)
        return [self.pairs[winner][1] for winner in winners if winner is not None]

    def idle(self, winners: Collection[int | None]) -> list[Pattern]:
        """The patterns of the rules that are not among `winners`. A last "*" need not be."""
        return [
            pattern
            for index, (pattern, _) in enumerate(self.pairs)
            if index not in winners and (pattern != "*" or index < len(self.pairs) - 1)
        ]

    def over(self, tree: Any, is_leaf: Callable[[Any], bool] | None = None) -> Any:
        """A tree of the same structure that holds each leaf's value."""
        values = self.resolve(leaf_names(tree, is_leaf))
        return jax.tree.unflatten(jax.tree.structure(tree, is_leaf), values)


RulesLike: TypeAlias = Rules[T] | Sequence[tuple[Pattern, T]] | Mapping[Any, T]


def as_rules(value_or_rules: Any) -> Rules[Any]:
    """Read a list, tuple or dict as rules, and anything else as one value for every leaf."""
    if isinstance(value_or_rules, Rules):
        return value_or_rules
    # A named tuple, such as an optax transformation, is a value.
    if isinstance(value_or_rules, list | Mapping) or type(value_or_rules) is tuple:
        return Rules(value_or_rules)
    return Rules([("*", value_or_rules)])


def shadowed_error(pattern: Pattern) -> ValueError:
    return ValueError(
        f"Earlier rules take every leaf that {pattern!r} matches. Move it up, or remove it."
    )


def uncovered_error(names: Sequence[str]) -> ValueError:
    return ValueError(
        f"No rule covers {_some(names)}. End the rules with a pattern for the rest, "
        'such as ("*", None).'
    )


def unmatched_error(pattern: Pattern, names: Sequence[str]) -> ValueError:
    segments = {segment for name in names for segment in re.split("[/.]", name)}
    hint = did_you_mean(str(pattern), segments | set(names))
    return ValueError(
        f"The pattern {pattern!r} matches nothing.{hint} A pattern is a glob over whole path "
        f"segments (use re.compile for a regular expression), and the paths are {_some(names)}."
    )


@functools.lru_cache(maxsize=4096)
def _compiled(glob: str) -> re.Pattern[str]:
    start = "/" if glob.startswith("/") else "*/"
    body = glob.removeprefix("/").replace(".", "/")
    # A name may hold brackets or braces itself, so each is also tried as plain text.
    globs = [form for each in (body, *alternatives(body)) for form in (each, escape(each))]
    return re.compile("|".join(fnmatch.translate(f"{start}{g}/*") for g in dict.fromkeys(globs)))


def _as_slice(index: str) -> slice:
    if ":" in index:
        return slice(*(int(bound) if bound else None for bound in index.split(":")))
    layer = int({"first": "0", "last": "-1"}.get(index, index))
    return slice(layer, layer + 1 or None)


def _some(names: Sequence[str], most: int = 8) -> str:
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(map(repr, names[:most])) + more if names else "none"
