"""Golden cases, recorded from the systems that each one names as its `source`."""

import json
from pathlib import Path

import numpy as np
import pytest


def cases(file, prefix=""):
    """The cases of `vectors/<file>.json` whose names start with `prefix`, for `parametrize`."""
    listed = json.loads((Path(__file__).parent / "vectors" / f"{file}.json").read_text())["cases"]
    chosen = [pytest.param(c, id=c["name"]) for c in listed if c["name"].startswith(prefix)]
    assert chosen, f"no case in {file} starts with {prefix!r}"
    return chosen


def array(values):
    """A float32 array; the files spell non-finite numbers as strings."""
    return np.array(values, dtype=object).astype(np.float32)
