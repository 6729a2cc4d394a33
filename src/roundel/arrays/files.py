"""Pytrees of arrays and QArrays as safetensors files."""

import dataclasses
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
from roundel.arrays.qarray import PARTS, QArray, decode, encode, is_qarray
from roundel.formats.base import name_of
from roundel.formats.elements.protocol import run_apart
from roundel.formats.names import UnknownFormatError, is_users, require_name
from roundel.formats.scaled import element_of
from roundel.rules import leaf_names, named_leaves

FILE_VERSION = 1
# safetensors writes some other dtypes too, but does not read them back into NumPy.
_DTYPES = {"bool", "bfloat16", "float16", "float32", "float64", "complex64"} | {
    f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)
}
_SAMPLED_CODES, _SAMPLED_VALUES = 256, 64
# What reading raises where a header has another structure than `save` gives it.
_MALFORMED = (ValueError, TypeError, LookupError, AttributeError, OverflowError, RecursionError)


def save(path: str | os.PathLike[str], tree: Any) -> None:
    """Write a pytree of arrays and QArrays. The file is replaced whole or not at all.

    A tree that `load` would not give back is refused, and the old file stays.

    Args:
      path: the safetensors file to write.
      tree: any pytree. Each leaf is stored under its path.
    """
    tensors: dict[str, np.ndarray] = {}
    entries: dict[str, Any] = {}
    for name, leaf in named_leaves(tree, is_qarray).items():
        entries[name] = _describe(name, leaf) if is_qarray(leaf) else None
        for key, part in _parts(name, leaf).items():
            if key in tensors or key == "__metadata__":
                raise ValueError(f"The name {key!r} is taken in the file. Rename that leaf.")
            tensors[key] = _storable(key, part)
    try:
        stored = _leaves(json.loads(json.dumps(entries)), tensors)
    except ValueError as error:
        raise ValueError(f"{path} is not written, as it would not load: {error}") from None
    for name, entry in entries.items():
        if entry and is_users(entry["format"]):
            entry["sample"] = run_apart(_sample, stored[name]).tolist()
    header = json.dumps({"version": FILE_VERSION, "leaves": entries})
    write_whole(Path(path), safetensors.numpy.save(tensors, {"roundel": header}))


def load(path: str | os.PathLike[str], like: Any = None) -> Any:
    """Read what `save` wrote, as a dict by path, or in the structure of the pytree `like`.

    A 64-bit array comes back as NumPy's if JAX, at 32 bits, would change its values.

    Args:
      path: the file.
      like: gives the structure alone, so the float parameters will do for their quantized version.
    """
    try:
        with safetensors.safe_open(os.fspath(path), "numpy") as file:
            header = json.loads((file.metadata() or {})["roundel"])
            tensors = {name: file.get_tensor(name) for name in file.keys()}  # noqa: SIM118
        is_newer = header["version"] > FILE_VERSION
        stored = {} if is_newer else _leaves(header["leaves"], tensors)
        for name, leaf in stored.items():
            _check_sample(name, header["leaves"][name], leaf)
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
    return {
        "format": name_of(array.format),
        "shape": array.item_shape,
        "dtype": array.dtype.name,
        "axis": array.axis,
    }


def _sample(array: QArray) -> jax.Array:
    """Some of the format's elements, and then some of the array's values."""
    element = element_of(array.format)
    codes = _spaced(2**element.bits, _SAMPLED_CODES).astype(np.uint32)
    values = decode(dataclasses.replace(array, dtype=np.dtype("float32"))).ravel()
    sample = element.from_codes(jnp.asarray(codes)), values[_spaced(values.size, _SAMPLED_VALUES)]
    return jnp.nan_to_num(jnp.concatenate(sample))


def _spaced(length: int, most: int) -> np.ndarray:
    """Up to `most` indices, spread evenly."""
    return np.linspace(0, length - 1, min(length, most)).astype(np.int64)


def _check_sample(name: str, entry: dict[str, Any] | None, array: QArray) -> None:
    """Refuse codes that a registered name now reads otherwise than when they were saved."""
    if entry is None or "sample" not in entry:
        return
    saved, present = np.array(entry["sample"], np.float64), run_apart(_sample, array)
    # The last bits of a decoder's arithmetic may differ between devices, as may subnormals.
    if saved.shape != present.shape or not np.allclose(saved, present, rtol=1e-5, atol=2.0**-126):
        raise UnknownFormatError(
            f"{name!r} was saved when {entry['format']!r} had other values than it has now. "
            "Register the format that it was saved with. If you did, the file is damaged."
        )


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
    except UnknownFormatError as error:
        raise UnknownFormatError(f"{name!r} cannot be read. {error}") from None
    except _MALFORMED as error:
        raise ValueError(f"the description of {name!r} cannot be read. {error}") from None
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
