"""Pytrees of arrays and QArrays as safetensors files."""

import functools
import json
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import safetensors
import safetensors.numpy

from roundel.arrays.blocking import hashable_axis
from roundel.arrays.qarray import PARTS, QArray, encode, is_qarray
from roundel.formats.base import Format, name_of
from roundel.formats.elements.protocol import run_apart
from roundel.formats.names import UnknownFormatError, require_name
from roundel.formats.scaled import element_of
from roundel.rules import leaf_names, named_leaves

FILE_VERSION = 1
# safetensors writes some other dtypes too, but does not read them back into NumPy.
_DTYPES = {"bool", "bfloat16", "float16", "float32", "float64", "complex64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
# What reading raises where a header has another structure than `save` gives it.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write a pytree of arrays and QArrays. The file is replaced whole or not at all.

    A tree that `load` would not give back is refused, and the old file stays.
    """
    tensors: dict[str, np.ndarray] = {}
    entries: dict[str, Any] = {}
    for name, leaf in named_leaves(tree, is_qarray).items():
        entries[name] = _describe(name, leaf) if is_qarray(leaf) else None
        for key, part in _parts(name, leaf).items():
            if key in tensors or key == "__metadata__":
                raise ValueError(f"The name {key!r} is taken in the file. Rename that leaf.")
            tensors[key] = _storable(key, part)
    header = json.dumps({"version": FILE_VERSION, "leaves": entries})
    try:
        _leaves(json.loads(header)["leaves"], tensors)
    except ValueError as error:
        raise ValueError(f"{path} is not written, as it would not load: {error}") from None
    write_whole(Path(path), safetensors.numpy.save(tensors, {"roundel": header}))


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Read what `save` wrote, as a dict by path, or in the structure of the pytree `like`.

    `like` gives the structure alone: the float parameters will do for their quantized version.
    A 64-bit array comes back as NumPy's if JAX, at 32 bits, would change its values.
    """
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            header = json.loads((file.metadata() or {})["roundel"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        is_newer = header["version"] > FILE_VERSION
        stored = {} if is_newer else _leaves(header["leaves"], tensors)
    except UnknownFormatError as error:
        raise ValueError(f"In {path}, {error}") from None
    except (safetensors.SafetensorError, *_MALFORMED) as error:
        reason = f"it has no {error}" if isinstance(error, KeyError) else str(error).rstrip(".")
        raise ValueError(
            f"{path} is damaged, or is not a file that roundel.save wrote: {reason}. Save it again."
        ) from None
    if is_newer:
        raise ValueError(f"{path} has format version {header['version']}. Upgrade roundel.")
    leaves = {name: jax.tree.map(_on_device, leaf) for name, leaf in stored.items()}
    if like is None:
        return leaves
    names = leaf_names(like, is_qarray)
    if set(names) != set(leaves):
        raise ValueError(
            f"{path} does not fit `like`. Missing: {sorted(set(names) - set(leaves))}. "
            f"Extra: {sorted(set(leaves) - set(names))}. Leave `like` out to get a dict by path."
        )
    return jax.tree.unflatten(jax.tree.structure(like, is_qarray), map(leaves.get, names))


def write_whole(path: Path, content: bytes) -> None:
    """Write beside `path`, then rename, so that an interruption leaves the old file as it was."""
    partial = path.with_name(f".{path.name}.{os.getpid()}.partial")
    try:
        with partial.open("wb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)


def _describe(name: str, array: QArray) -> dict[str, Any]:
    require_name(array.format, name)
    sample = _sample(array.format)
    return ({} if sample is None else {"sample": sample.tolist()}) | {
        "format": name_of(array.format),
        "shape": array.item_shape,
        "dtype": array.dtype.name,
        "axis": array.axis,
    }


@functools.lru_cache(maxsize=256)
def _sample(format: Format) -> np.ndarray | None:
    """Some of the elements, where a registered name might stand for others when it is read."""
    element = element_of(format)
    if not (format._registered_name() or element._registered_name()):
        return None
    codes = np.linspace(0, 2**element.bits - 1, min(2**element.bits, 256)).astype(np.uint32)
    return np.nan_to_num(run_apart(element.from_codes, codes))


def _parts(name: str, leaf: Any) -> dict[str, Any]:
    """A leaf's arrays, by their names in the file."""
    if not is_qarray(leaf):
        return {name: leaf}
    parts = {f"{name}:{part}": getattr(leaf, part) for part in PARTS}
    return {key: part for key, part in parts.items() if part is not None}


def _storable(name: str, array: Any) -> np.ndarray:
    if not isinstance(array, jax.Array | np.ndarray | np.generic):
        raise TypeError(f"{name!r} is a {type(array).__name__}. Only arrays can be saved.")
    if array.dtype.name not in _DTYPES:
        raise TypeError(
            f"{name!r} is {array.dtype}, which `load` could not read. Convert it with .astype, "
            "roundel.encode or jax.random.key_data."
        )
    return np.asarray(array, order="C")


def _leaves(entries: dict[str, Any], tensors: dict[str, np.ndarray]) -> dict[str, Any]:
    """The leaves that a header lists. Each must have its arrays, and each array its leaf."""
    unclaimed, leaves = dict(tensors), {}
    for name, entry in entries.items():
        template = None if entry is None else _template(name, entry)
        expected = _parts(name, template)
        if missing := [key for key in expected if key not in unclaimed]:
            raise ValueError(f"the array {missing[0]!r} is missing.")
        parts = {key: unclaimed.pop(key) for key in expected}
        leaves[name] = parts[name] if template is None else _filled(name, template, parts)
    if unclaimed:
        raise ValueError(f"the array {min(unclaimed)!r} belongs to no leaf.")
    return leaves


def _template(name: str, entry: dict[str, Any]) -> QArray:
    """A QArray of the shapes and dtypes that an entry's parts must have."""
    try:
        template: QArray = jax.eval_shape(
            lambda x: encode(x, entry["format"], axis=hashable_axis(entry["axis"])),
            jax.ShapeDtypeStruct(entry["shape"], jnp.dtype(entry["dtype"])),
        )
        saved = np.array(entry.get("sample", ()), np.float64)
    except UnknownFormatError as error:
        raise UnknownFormatError(f"{name!r} cannot be read. {error}") from None
    except _MALFORMED as error:
        raise ValueError(f"the description of {name!r} cannot be read. {error}") from None
    present = _sample(template.format) if saved.size else None
    # The last bits of a decoder's arithmetic may differ between devices.
    if present is not None and not (
        saved.shape == present.shape and np.allclose(saved, present, rtol=1e-5, atol=0)
    ):
        raise UnknownFormatError(
            f"{name!r} was saved when {entry['format']!r} had other values than it has now. "
            "Register the format that it was saved with."
        )
    return template


def _filled(name: str, template: QArray, parts: dict[str, np.ndarray]) -> QArray:
    # `jax.vmap(encode)` puts the same leading axes on every part.
    codes = parts[f"{name}:codes"]
    stack = codes.shape[: max(0, codes.ndim - template.codes.ndim)]
    for key, like in _parts(name, template).items():
        part, shape = parts[key], (*stack, *like.shape)
        both_floats = all(jnp.issubdtype(x.dtype, jnp.floating) for x in (part, like))
        if part.shape != shape or not (both_floats or part.dtype.name == like.dtype.name):
            raise ValueError(
                f"the array {key!r} is {part.dtype}{list(part.shape)}, and {template} needs "
                f"{like.dtype}{list(shape)}."
            )
    return jax.tree.unflatten(jax.tree.structure(template), parts.values())


def _on_device(array: np.ndarray) -> jax.Array | np.ndarray:
    dtype = jax.dtypes.canonicalize_dtype(array.dtype)
    with np.errstate(all="ignore"):
        fits = dtype == array.dtype or np.array_equal(array.astype(dtype), array, equal_nan=True)
    return jnp.asarray(array) if fits else array
