"""Whether the whole-model stage fits."""

import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path

import jax

from roundel.learned.distillation import is_tunable
from roundel.learned.fit import Fit
from roundel.learned.planning import Survey

_MEMBERSHIPS, _GROUPS = Path("/proc/self/cgroup"), Path("/sys/fs/cgroup")
_USABLE = 0.8
_FLOAT = 4


def needed_bytes(
    blocks: Iterable[tuple[Survey, Fit]], head: Survey, windows: int, steps: int
) -> int:
    """What `steps` steps on `windows` windows each hold. The surveys are of one window."""
    held, largest = _float_bytes(head.leaves.values()), 0
    for survey, fit in blocks:
        quantized = {weight.name for weight in fit.weights}
        inline = {layer.name for layer in fit.layers if layer.is_inline}
        held += _float_bytes(x for name, x in survey.leaves.items() if name not in quantized)
        for weight in fit.weights:
            size = math.prod(weight.shape)
            held += size * weight.format.bits // 8
            if is_tunable(weight.format):  # Unpacked codes, and the optimizer's state thrice.
                held += size + 9 * _FLOAT * math.prod(weight.blocking.counts)
        results = [_FLOAT * windows * math.prod(site.shapes[2]) for site in survey.sites]
        named = zip(survey.sites, results, strict=True)
        held += sum(size for site, size in named if site.names[0] in inline)
        held += windows * _float_bytes([survey.output])
        # While it has its turn: its weights and their gradients, and its activations' too.
        largest = max(largest, 2 * _float_bytes(survey.leaves.values()) + 4 * sum(results))
    held += (steps + 1) * windows * _float_bytes([survey.output])  # The float model's targets.
    logits = 4 * windows * _float_bytes([head.output]) + _float_bytes(head.leaves.values())
    return held + max(largest, logits)


def usable_bytes() -> float:
    """Most of the device's memory. Not what is free just now, or a resumed run might differ."""
    limit = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit")
    if limit is None:
        known = hasattr(os, "sysconf")
        limit = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") if known else math.inf
        limit = min([limit, *_group_limits()])
    return _USABLE * limit


def _group_limits() -> Iterator[int]:
    """What a container, Slurm or systemd allows, through either version of Linux's cgroups."""
    for line in _MEMBERSHIPS.read_text().splitlines() if _MEMBERSHIPS.exists() else ():
        _, controller, group = line.split(":", 2)
        own = Path(group.lstrip("/"))
        for folder in own, *own.parents:
            for name in "memory.max", "memory.limit_in_bytes":
                path = _GROUPS / controller / folder / name
                if path.exists() and (allowed := path.read_text().strip()).isdecimal():
                    yield int(allowed)


def _float_bytes(arrays: Iterable[jax.ShapeDtypeStruct]) -> int:
    return _FLOAT * sum(math.prod(x.shape) for x in arrays)
