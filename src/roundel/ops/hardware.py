"""What this machine's processor can do."""

from pathlib import Path


def _cpu_has_bfloat16() -> bool:
    """Linux lists the instructions for x86 and Arm. Elsewhere, float32 is the safe guess."""
    try:
        flags = set(Path("/proc/cpuinfo").read_text().split())
    except OSError:
        return False
    return bool(flags & {"avx512_bf16", "amx_bf16", "bf16"})


CPU_HAS_BFLOAT16 = _cpu_has_bfloat16()
