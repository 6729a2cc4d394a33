"""State dicts in safetensors files, whole or in shards."""

import json
import os
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch

from torch_bridge.mismatches import raise_mismatches
from torch_bridge.tensors import is_array, to_torch

_INDEX = ".index.json"


def read_state_dict(path: str | os.PathLike[str]) -> dict[str, torch.Tensor]:
    """Read a safetensors file, the shards that an index names, or a folder with one of these."""
    path = Path(path).expanduser()
    if path.is_dir():
        path = _only_checkpoint(path)
    elif not path.exists() and Path(f"{path}{_INDEX}").exists():
        path = Path(f"{path}{_INDEX}")
    if path.suffix.lower() != ".json":
        return _read_file(path)
    shard_of = _read_index(path)
    shards = {name: _read_file(path.parent / name) for name in sorted(set(shard_of.values()))}
    raise_mismatches(
        f"The shards do not hold what {path} says",
        {f"{name} in {shard}": () for name, shard in shard_of.items()},
        {f"{name} in {shard}": () for shard, tensors in shards.items() for name in tensors},
    )
    return {name: shards[shard][name] for name, shard in shard_of.items()}


def write_state_dict(
    state: Mapping[str, torch.Tensor], path: str | os.PathLike[str], shard_bytes: int | None = None
) -> None:
    """Write a safetensors file. Tied tensors are written under each of their names.

    With `shard_bytes`, write shards of about that size and an index, named as Hugging Face does.
    """
    path = Path(path).expanduser()
    if path.suffix != ".safetensors":
        raise ValueError(f"{path} should name a file that ends in .safetensors.")
    if shard_bytes is not None and shard_bytes <= 0:
        raise ValueError(f"shard_bytes must be positive, or None for one file, not {shard_bytes}.")
    index = Path(f"{path}{_INDEX}")
    if (other := index if shard_bytes is None else path).exists():
        raise FileExistsError(f"{other} would be read in place of these weights. Remove it first.")
    for name, value in state.items():
        if not (torch.is_tensor(value) or is_array(value)):
            raise TypeError(
                f"{name} is a {type(value).__name__}, and a state dict is a flat dict of tensors "
                "or arrays. Write QArrays with roundel.save, or roundel.decode them first."
            )
    tensors = to_torch(dict(state))
    path.parent.mkdir(parents=True, exist_ok=True)
    if shard_bytes is None:
        return _write_file(tensors, path)
    shards: list[dict[str, torch.Tensor]] = []
    room = 0
    for name, tensor in tensors.items():
        if tensor.nbytes > room or not shards:
            shards.append({})
            room = shard_bytes
        shards[-1][name] = tensor
        room -= tensor.nbytes
    shard_of = {}
    for number, shard in enumerate(shards, 1):
        file = path.with_stem(f"{path.stem}-{number:05}-of-{len(shards):05}")
        _write_file(shard, file)
        shard_of.update(dict.fromkeys(shard, file.name))
    size = sum(tensor.nbytes for tensor in tensors.values())
    index.write_text(
        json.dumps({"metadata": {"total_size": size}, "weight_map": shard_of}, indent=2)
    )


def _write_file(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    # Safetensors refuses tensors that share memory.
    copies = {k: x.detach().cpu().contiguous().clone() for k, x in tensors.items()}
    safetensors.torch.save_file(copies, path, metadata={"format": "pt"})


def _only_checkpoint(folder: Path) -> Path:
    for pattern in (f"*.safetensors{_INDEX}", "*.safetensors"):
        # macOS leaves a hidden "._" twin beside each file that it copies.
        found = sorted(p for p in folder.glob(pattern) if not p.name.startswith("."))
        if len(found) == 1:
            return found[0]
        if found:
            names = ", ".join(p.name for p in found)
            raise ValueError(f"{folder} holds several checkpoints ({names}). Name one of them.")
    raise FileNotFoundError(f"{folder} holds no .safetensors file. Save the weights as one.")


def _read_index(path: Path) -> dict[str, str]:
    try:
        index = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    shard_of = index.get("weight_map") if isinstance(index, dict) else None
    if not isinstance(shard_of, dict) or not all(isinstance(v, str) for v in shard_of.values()):
        raise ValueError(f'{path} is no index of shards: it needs a "weight_map" of file names.')
    return shard_of


def _read_file(path: Path) -> dict[str, torch.Tensor]:
    if not path.is_file():
        raise FileNotFoundError(f"There is no file {path}.")
    try:
        return safetensors.torch.load_file(path)
    except safetensors.SafetensorError as error:
        raise ValueError(
            f"{path} is not a whole safetensors file ({error}). If it was downloaded, fetch it "
            "again. Pickled checkpoints (.bin, .pt) are never opened: load one that you trust with "
            "torch.load, and pass the state dict."
        ) from None
