"""Several processes as one run, on `jax.distributed`. All of it works in one process too."""

import hashlib
import itertools
import json
import re
import signal
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

_LOOPBACK = re.compile(r"localhost|127(\.\d+){3}|\[::1\]")
_steps = itertools.count()


def join(coordinator: str, count: int, index: int) -> None:
    """Wait for the other processes. It must come before any computation."""
    host, _, port = coordinator.rpartition(":")
    if not (host and port.isdecimal() and 0 < int(port) < 2**16):
        raise ValueError(
            f"--coordinator must be process 0's host and a free port, such as localhost:7000, "
            f"not {coordinator!r}."
        )
    if index >= count:
        raise ValueError(f"--process-id must be from 0 to {count - 1}, not {index}.")
    jax.distributed.initialize(
        coordinator,
        count,
        index,
        cluster_detection_method="deactivate",
        # JAX would listen on every interface, even for a run that never leaves the machine.
        coordinator_bind_address=coordinator if _LOOPBACK.fullmatch(host) else None,
    )
    if len(set(counts := [len(jax.local_devices(n)) for n in range(count)])) > 1:
        raise ValueError(f"The processes have {counts} devices. Give each the same number.")
    signal.signal(signal.SIGINT, _ask_all_to_stop)


def _ask_all_to_stop(*_: Any) -> None:
    """A process that left alone would strand the rest in a collective. JAX passes a SIGTERM on."""
    signal.signal(signal.SIGINT, signal.SIG_DFL)  # A second Ctrl-C ends this process at once.
    signal.raise_signal(signal.SIGTERM)


def stop_if_interrupted() -> None:
    """Call it at each step. After a signal to any process, all raise at the same step."""
    if multihost_utils.reached_preemption_sync_point(next(_steps)):
        raise KeyboardInterrupt


def is_first() -> bool:
    return jax.process_index() == 0


def on_first(function: Callable[[], bytes | None]) -> bytes:
    """Run `function` in process 0. Every process gets its bytes, or its complaint about a file."""
    if jax.process_count() == 1:
        return function() or b""
    failed, content = False, b""
    try:
        content = (function() or b"") if is_first() else b""
    except (ValueError, OSError) as error:
        failed, content = True, str(error).encode()
    failed, size = multihost_utils.broadcast_one_to_all(np.array([failed, len(content)], np.int32))
    if size:
        padded = np.frombuffer(content.ljust(size), np.uint8)
        content = multihost_utils.broadcast_one_to_all(padded).tobytes()
    if failed:
        raise ValueError(content.decode())
    return content


def require_same(settings: dict[str, Any]) -> None:
    """Processes that differ would hang, or train on a mixture without knowing it."""
    digests = [hashlib.sha256(json.dumps(value).encode()).digest() for value in settings.values()]
    each = multihost_utils.process_allgather(np.array([list(d) for d in digests], np.uint8))
    differs = (each != each[0]).any(axis=(0, 2))
    if names := list(itertools.compress(settings, differs)):
        raise ValueError(
            f"The processes differ in {' and '.join(names)}. "
            "Give each the same command and text, and change only --process-id."
        )
