"""Which flax path a torch name stands for."""

import re
from collections.abc import Iterable, Mapping
from typing import TypeAlias

Address: TypeAlias = tuple[str, ...]
Names: TypeAlias = Mapping[str, str | None]


def address(path: str) -> Address:
    """A path in a spelling that torch, linen and nnx share.

    >>> address("net.0.weight"), address("net/layers_0/weight") == address("net/layers/0/weight")
    (('net', '0', 'weight'), True)
    """
    path = re.sub(r"_(\d+)(?=/|$)", r"/\1", path.replace(".", "/"))
    return tuple(filter(None, re.sub(r"(?<![^/])layers/(?=\d+(/|$))", "", path).split("/")))


class Renamer:
    """Replaces the start of a torch name by the first rule that fits. `*` is any one segment."""

    def __init__(self, names: Names | None) -> None:
        if not isinstance(names, Mapping | None):
            raise TypeError('names is a dict of torch and flax paths, as in {"fc": "Dense_0"}.')
        self._rules = dict(names or {})
        self._used: set[str] = set()
        for pattern, path in self._rules.items():
            if path is not None and path.count("*") > pattern.count("*"):
                raise ValueError(f"In names, {path!r} has more stars than {pattern!r} can fill.")

    def __call__(self, name: str) -> Address | None:
        """The flax address for `name`, or None if it is to be left out."""
        for pattern, path in self._rules.items():
            expression = re.escape(pattern).replace(r"\*", "([^.]+)")
            if match := re.match(rf"{expression}(?=\.|$)" if pattern else "", name):
                self._used.add(pattern)
                if path is None:
                    return None
                for segment in match.groups():
                    path = path.replace("*", segment, 1)
                return address(f"{path}/{name[match.end() :]}")
        return address(name)

    def idle(self) -> Iterable[str]:
        """The patterns that have not fitted any name so far."""
        return [pattern for pattern in self._rules if pattern not in self._used]
