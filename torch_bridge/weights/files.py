"""State dicts in safetensors files, whole or in shards."""

import os
from collections.abc import Mapping
from pathlib import Path

import safetensors.torch
import torch

from roundel.export.shards import INDEX_SUFFIX, METADATA, Shards, read_index, write_shards
from torch_bridge.mismatches import raise_mismatches
from torch_bridge.tensors import is_array, to_torch


def read_state_dict(path: str | os.PathLike[str]) -> dict[str, torch.Tensor]:
    """Read a safetensors file, the shards that an index names, or a folder with one of these.

    Args:
      path: the file, the index or the folder. A pickle is never read.
    """
    path = Path(path).expanduser()
    if path.is_dir():
        path = _only_checkpoint(path)
    elif not path.exists() and Path(f"{path}{INDEX_SUFFIX}").exists():
        path = Path(f"{path}{INDEX_SUFFIX}")
    if path.suffix.lower() != ".json":
        return dict(Shards([path], "pt"))
    shard_of = read_index(path)
    shards = {name: path.parent / name for name in sorted(set(shard_of.values()))}
    stored = Shards(shards.values(), "pt")
    raise_mismatches(
        f"The shards do not hold what {path} says",
        {f"{name} in {shard}": () for name, shard in shard_of.items()},
        {f"{name} in {shard}": () for shard in shards for name in stored.names_in[shards[shard]]},
    )
    return {name: stored[name] for name in shard_of}


def write_state_dict(
    state: Mapping[str, torch.Tensor], path: str | os.PathLike[str], shard_bytes: int | None = None
) -> None:
    """Write a safetensors file. Tied tensors are written under each of their names.

    Args:
      state: a flat dict of tensors or arrays.
      path: a file name that ends in `.safetensors`.
      shard_bytes: write shards of about this size and an index, named as Hugging Face does.
    """
    path = Path(path).expanduser()
    if path.suffix != ".safetensors":
        raise ValueError(f"{path} should name a file that ends in .safetensors.")
    if shard_bytes is not None and shard_bytes <= 0:
        raise ValueError(f"shard_bytes must be positive, or None for one file, not {shard_bytes}.")
    index = Path(f"{path}{INDEX_SUFFIX}")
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
    each = ({name: tensor} for name, tensor in tensors.items())
    write_shards(
        path.parent,
        each,
        name=path.name,
        shard_bytes=shard_bytes,
        save=_write_file,
        always_index=True,
    )


def _write_file(tensors: Mapping[str, torch.Tensor], path: Path) -> None:
    # Safetensors refuses tensors that share memory.
    copies = {k: x.detach().cpu().contiguous().clone() for k, x in tensors.items()}
    safetensors.torch.save_file(copies, path, METADATA)


def _only_checkpoint(folder: Path) -> Path:
    for pattern in (f"*.safetensors{INDEX_SUFFIX}", "*.safetensors"):
        # macOS leaves a hidden "._" twin beside each file that it copies.
        found = sorted(p for p in folder.glob(pattern) if not p.name.startswith("."))
        if len(found) == 1:
            return found[0]
        if found:
            names = ", ".join(p.name for p in found)
            raise ValueError(f"{folder} holds several checkpoints ({names}). Name one of them.")
    raise FileNotFoundError(f"{folder} holds no .safetensors file. Save the weights as one.")
