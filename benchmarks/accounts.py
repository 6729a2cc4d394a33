"""What XLA's compiler for a TPU v5e or an H100 makes of a program. Nothing is run or timed.

It needs `benchmarks/deviceless`, which supplies the compiler.
"""

import dataclasses
import math
import os
import re
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import jax
from jax.experimental.topologies import get_topology_desc

# XLA's description of an H100 SXM.
_H100 = """
platform_name: "CUDA"
device_description_str: "NVIDIA H100 80GB HBM3"
runtime_version { major: 13 }
dnn_version_info { major: 9 minor: 12 }
gpu_device_info {
  cuda_compute_capability { major: 9 }
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  device_memory_size: 84929347584 memory_bandwidth: 3352320000000 l2_cache_size: 52428800
  threads_per_warp: 32 threads_per_block_limit: 1024 threads_per_core_limit: 2048
  registers_per_block_limit: 65536 registers_per_core_limit: 65536
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
}
"""
_LINE = re.compile(
    r"\s*(?:ROOT )?(?P<name>%\S+) = (?P<type>.*?) (?P<op>[a-z][\w-]*)\((?P<of>.*?)\)(,|$)"
)
_ARRAY = re.compile(r"\b(?:pred|[a-z]+(\d+)\w*)\[([\d,]*)\]")
_BOOKKEEPING = {"parameter", "constant", "tuple", "get-tuple-element", "bitcast"}
_LEAST_KERNEL = 4096


@dataclasses.dataclass(frozen=True)
class Account:
    traffic: int
    """The bytes that kernels read and write, without padding."""
    kernels: int
    """Those that move more than 4 KB."""
    loops: int
    """Traffic inside a loop is not counted, so a figure holds only where there is none."""
    temporaries: int
    float32_products: int


def platform() -> str:
    if "DEVICELESS" not in os.environ:
        raise SystemExit("Run this under benchmarks/deviceless, as `make bench-compilers` does.")
    return os.environ["DEVICELESS"]


def as_on_the_device() -> Any:
    """A context for all tracing, in which JAX names the default back end of the real machine."""
    return mock.patch("jax.default_backend", lambda: "tpu" if platform() == "tpu" else "gpu")


def devices() -> Sequence[Any]:
    if platform() == "tpu":
        return get_topology_desc("v5e:2x2", "tpu").devices
    return get_topology_desc("", "cuda", target_config=_H100, topology="1x1x1").devices


def compiled(function: Callable[..., Any], *arguments: Any, donate: Sequence[int] = ()) -> Any:
    """The lowered and the compiled program, for abstract arguments. Unsharded ones get a device."""
    first = jax.sharding.SingleDeviceSharding(devices()[0])

    def placed(x: Any) -> jax.ShapeDtypeStruct:
        sharded = isinstance(x.sharding, jax.NamedSharding) and not x.sharding.mesh.empty
        return x if sharded else jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=first)

    lowered = jax.jit(function, donate_argnums=donate).lower(*jax.tree.map(placed, arguments))
    return lowered, lowered.compile()


def account(function: Callable[..., Any], *arguments: Any, donate: Sequence[int] = ()) -> Account:
    lowered, program = compiled(function, *arguments, donate=donate)
    moved = list(traffic_by_kernel(program.as_text()).values())
    return Account(
        traffic=sum(moved),
        kernels=sum(size > _LEAST_KERNEL for size in moved),
        loops=program.as_text().count(" while("),
        temporaries=program.memory_analysis().temp_size_in_bytes,
        float32_products=len(re.findall(r"dot_general.*HIGHEST", lowered.as_text())),
    )


def traffic_by_kernel(hlo: str) -> dict[str, int]:
    """Each kernel of the entry computation reads its distinct operands, and writes its result."""
    sizes, traffic = {}, {}
    for line in hlo.partition("\nENTRY")[2].splitlines():
        if not (found := _LINE.match(line)):
            continue
        # cuBLAS's second result is its workspace.
        result = found["type"].partition(", s8[")[0] if "cublas" in line else found["type"]
        sizes[found["name"]] = _bytes(result)
        prefetches = found["op"].endswith(("-start", "-done")) or "ConcatBitcast" in line
        if found["op"] not in _BOOKKEEPING and not prefetches:
            touched = {found["name"], *re.findall(r"%[^\s,]+", found["of"])}
            traffic[found["name"]] = sum(sizes[name] for name in touched)
    return traffic


def _bytes(type: str) -> int:
    return sum(
        int(bits or 8) * math.prod(int(n) for n in lengths.split(",") if n) // 8
        for bits, lengths in _ARRAY.findall(type)
    )
