"""Settings for every test and doctest."""

import gc
import importlib.util
import os
import sys

import hypothesis
import jax
import pytest

os.environ.setdefault("MPLBACKEND", "agg")
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Torch's idle threads spin, and tensors are tiny.
jax.config.update("jax_num_cpu_devices", 4)
# Recording pytest's deep stack for each operation slows lowering down.
jax.config.update("jax_include_full_tracebacks_in_locations", False)
gc.set_threshold(50_000)

hypothesis.settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=25,
    suppress_health_check=[hypothesis.HealthCheck.too_slow],
)
hypothesis.settings.load_profile("seeded")

# Elsewhere, a test that needs torch asks for it with pytest.importorskip.
NEED_TORCH = [
    "torch_bridge/*",
    "tests/bridge/*",
    "tests/export/*",
    "tests/llm/test_calibration.py",
    "tests/llm/test_perplexity.py",
]
collect_ignore_glob = [] if importlib.util.find_spec("torch") else NEED_TORCH

# These check bits that code generation could change. So do tests marked "optimized".
OPTIMIZED = ("tests/arrays/", "tests/ops/")
USERS_FLAGS = os.environ.get("XLA_FLAGS", "")


def is_optimized(item):
    marks = {mark.name for mark in item.iter_markers()}
    return "unoptimized" not in marks and (
        item.nodeid.startswith(OPTIMIZED) or "optimized" in marks
    )


@pytest.hookimpl(trylast=True)
def pytest_collection_modifyitems(items):
    """Each change of setting loses all that was traced, so there is only one."""
    items.sort(key=is_optimized)


def pytest_terminal_summary(terminalreporter):
    if collect_ignore_glob:
        terminalreporter.write_line(f"Left out, for want of torch: {', '.join(NEED_TORCH)}")


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_setup(item):
    """Most tests spend far longer generating code than running it, so they get the cheapest."""
    quick = not is_optimized(item)
    if jax.config.read("jax_disable_most_optimizations") != quick:
        jax.clear_caches()  # jit does not tell the two settings apart.
    compile_quickly(quick)
    if torch := sys.modules.get("torch"):
        torch.manual_seed(0)  # Or its numbers would depend on which tests ran before.


def compile_quickly(quick):
    jax.config.update("jax_disable_most_optimizations", quick)
    # XLA's older code generator takes half the time. Later versions lack it, and abort on its flag.
    if jax.__version_info__ < (0, 11):
        os.environ["XLA_FLAGS"] = (
            f"--xla_flags_reset=true --xla_cpu_use_fusion_emitters={str(not quick).lower()} "
            # Cutting a small program in pieces for other cores only adds work.
            "--xla_cpu_parallel_codegen_split_count=1 " + USERS_FLAGS
        )


compile_quickly(False)  # Before XLA first reads its flags, so that it reads them for each program.
