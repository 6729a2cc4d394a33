"""Settings from TOML, YAML and JSON files."""

import json
import tomllib
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any, ClassVar

import yaml

from roundel.decoding import decode_text
from roundel.nesting import check_nesting, limited_nesting

MOST_BYTES = 2**18
MOST_VALUES = 100_000


def read_settings(path: Path) -> dict[str, Any]:
    """The table that a file holds, in the language that its suffix names."""
    parse = _PARSERS.get(path.suffix.lower())
    if parse is None:
        raise ValueError(f"The file's name must end in one of {', '.join(_PARSERS)}.")
    with path.open("rb") as file:
        data = file.read(MOST_BYTES + 1)
    if len(data) > MOST_BYTES:
        raise ValueError(f"A config may have at most {MOST_BYTES >> 10} KiB. Is this another file?")
    lines = decode_text(data).replace("\N{NO-BREAK SPACE}", " ").splitlines()
    try:
        with limited_nesting("The file"):
            settings = parse("\n".join(line.rstrip() for line in lines))
            check_nesting(settings, MOST_VALUES)
    except (json.JSONDecodeError, tomllib.TOMLDecodeError, yaml.YAMLError) as error:
        reason = " ".join(str(error).replace('"<unicode string>", ', "").split())
        raise ValueError(f"This is not valid {path.suffix[1:].upper()}: {reason}") from error
    if not isinstance(settings, dict):
        raise ValueError("The file must hold keys with their values.")
    return settings


def unique_keys(pairs: Iterable[tuple[Any, Any]]) -> dict[Any, Any]:
    settings = {}
    for key, value in pairs:
        if key in settings:
            raise ValueError(f"The key {key!r} is given twice. Keep one.")
        settings[key] = value
    return settings


class _YamlLoader(yaml.SafeLoader):
    """Leaves scalars as text for the field's type to read: YAML takes `010` for 8."""

    yaml_implicit_resolvers: ClassVar[dict[Any, Any]] = {  # type: ignore[misc]
        first: [(tag, form) for tag, form in resolvers if tag.endswith((":null", ":merge"))]
        for first, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items()
    }

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        unique_keys((str(key.value), None) for key, _ in node.value if key.id == "scalar")
        return super().construct_mapping(node, deep)

    def flatten_mapping(self, node: yaml.MappingNode) -> None:
        super().flatten_mapping(node)
        check_nesting([None] * len(node.value), MOST_VALUES)  # Merges of merges multiply.

    def construct_object(self, node: yaml.Node, deep: bool = False) -> Any:
        try:
            return super().construct_object(node, deep)
        except (LookupError, AttributeError, TypeError):  # As PyYAML meets `!!bool maybe`.
            raise yaml.YAMLError(f"the value does not fit its tag {node.start_mark}") from None


def _parse_yaml(text: str) -> Any:
    documents = [part for part in yaml.load_all(text, _YamlLoader) if part is not None]
    if len(documents) > 1:
        raise ValueError("The file holds several YAML documents. Keep one.")
    return documents[0] if documents else {}


_PARSERS: dict[str, Callable[[str], Any]] = {
    ".toml": tomllib.loads,
    ".yaml": _parse_yaml,
    ".yml": _parse_yaml,
    ".json": lambda text: json.loads(text, object_pairs_hook=unique_keys),
}
