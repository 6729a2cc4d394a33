"""The files of a folder that transformers loads: safetensors shards, their index, the config."""

import json
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, Literal

import numpy as np
import safetensors
import safetensors.numpy

from roundel.arrays.files import write_whole
from roundel.decoding import read_json

WEIGHTS, INDEX_SUFFIX = "model.safetensors", ".index.json"
METADATA = {"format": "pt"}
SHARD_BYTES = 2**30
"""One shard is in memory at a time, beside its serialized copy."""
# What describes the source folder, and not the model.
_STALE_KEYS = ("_name_or_path", "torch_dtype", "quantization_config", "transformers_weights")


class Shards(Mapping[str, Any]):
    """The tensors of some safetensors files, by name. Each is read when it is asked for.

    Args:
      paths: the files.
      framework: "pt" gives torch tensors, which are views of the file; "numpy" gives arrays.
    """

    def __init__(self, paths: Iterable[Path], framework: Literal["pt", "numpy"]) -> None:
        self.framework = framework
        self.names_in: dict[Path, list[str]] = {}
        for path in paths:
            with self._opened(path) as file:
                self.names_in[path] = list(file.keys())
        self.files = {name: path for path, names in self.names_in.items() for name in names}

    def __getitem__(self, name: str) -> Any:
        with self._opened(self.files[name]) as file:
            return file.get_tensor(name)

    def __contains__(self, name: object) -> bool:
        return name in self.files

    def __iter__(self) -> Iterator[str]:
        return iter(self.files)

    def __len__(self) -> int:
        return len(self.files)

    def _opened(self, path: Path) -> Any:
        if not path.is_file():
            raise FileNotFoundError(f"There is no file {path}.")
        try:
            return safetensors.safe_open(path, self.framework)
        except safetensors.SafetensorError as error:
            advice = "Download it again; in a git clone, run git lfs pull."
            if path.suffix != ".safetensors":
                advice = (
                    "Pickled checkpoints (.bin, .pt) are never opened: load one that you trust "
                    "with torch.load, and pass the state dict."
                )
            raise ValueError(
                f"{path} is cut short, damaged, or not a safetensors file ({error}). {advice}"
            ) from None


def read_index(path: Path) -> dict[str, str]:
    """The name of the shard that holds each tensor."""
    shard_of = read_json(path).get("weight_map")
    if not isinstance(shard_of, dict) or not all(isinstance(v, str) for v in shard_of.values()):
        raise ValueError(f'{path} is no index of shards: it needs a "weight_map" of file names.')
    return shard_of


def _save_arrays(tensors: Mapping[str, np.ndarray], path: Path) -> None:
    contiguous = {name: np.asarray(tensor, order="C") for name, tensor in tensors.items()}
    write_whole(path, safetensors.numpy.save(contiguous, METADATA))


def write_shards(
    folder: Path,
    layers: Iterable[Mapping[str, Any]],
    *,
    name: str = WEIGHTS,
    shard_bytes: int | None = None,
    save: Callable[[Mapping[str, Any], Path], None] = _save_arrays,
    always_index: bool = False,
) -> None:
    """Write tensors as they come, in shards with an index, named as Hugging Face does.

    Args:
      folder: where they go.
      layers: groups of tensors. A group stays in one shard.
      name: that of a lone file. The shards and the index are named after it.
      shard_bytes: the most that a shard of several groups holds. By default, `SHARD_BYTES`.
      save: writes one shard. The default takes NumPy arrays.
      always_index: number a lone shard too, and write its index.
    """
    path, limit = folder / name, shard_bytes or SHARD_BYTES
    # The final names hold the number of shards, which is known only at the end.
    written: dict[Path, list[str]] = {}
    shard: dict[str, Any] = {}
    held = total = 0

    def flush() -> None:
        provisional = path.with_name(f".{name}.shard-{len(written)}")
        save(shard, provisional)
        written[provisional] = list(shard)
        shard.clear()

    try:
        for tensors in layers:
            size = sum(tensor.nbytes for tensor in tensors.values())
            if shard and held + size > limit:
                flush()
                held = 0
            shard |= tensors
            held, total = held + size, total + size
        flush()
        if len(written) == 1 and not always_index:
            next(iter(written)).replace(path)
            return
        weight_map: dict[str, str] = {}
        for number, (provisional, names) in enumerate(written.items(), 1):
            file = path.with_stem(f"{path.stem}-{number:05}-of-{len(written):05}")
            provisional.replace(file)
            weight_map |= dict.fromkeys(names, file.name)
    finally:
        for provisional in written:
            provisional.unlink(missing_ok=True)
    index = {"metadata": {"total_size": total}, "weight_map": weight_map}
    _write_json(folder / f"{name}{INDEX_SUFFIX}", index)


def write_config(folder: Path, config: Mapping[str, Any], **changes: Any) -> None:
    kept = {key: value for key, value in config.items() if key not in _STALE_KEYS}
    _write_json(folder / "config.json", kept | changes)


def _write_json(path: Path, content: Mapping[str, Any]) -> None:
    write_whole(path, (json.dumps(content, indent=2) + "\n").encode())
