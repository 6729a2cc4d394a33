"""Dot products recorded on GPUs. Set ROUNDEL_TENSOR_CORES to the path of `records.npz`."""

import os
from pathlib import Path

import numpy as np
import pytest

import roundel as rd

INPUTS = {
    "fp16": "float16",
    "bf16": "bfloat16",
    "tf32": "float32",
    "E4M3": "fp8_e4m3",
    "E5M2": "fp8_e5m2",
}


def accumulator_for(gpu, inputs, result):
    """FP8 was recorded through mma.sync, except for H100's float32 results."""
    is_sync = inputs.startswith("E") and (gpu, result) in [
        ("B200", "fp32"),
        ("B200", "fp16"),
        ("H100", "fp16"),
    ]
    return f"{gpu}{'-sync' * is_sync}-{result}"


def test_every_record_matches_bit_for_bit():
    path = Path(os.environ.get("ROUNDEL_TENSOR_CORES", ""))
    path = path / "records.npz" if path.is_dir() else path
    if not path.is_file():
        pytest.skip("ROUNDEL_TENSOR_CORES does not name the records.")
    with np.load(path) as file:
        records = dict(file)
    wrong = {}
    for name in (name for name in records if "/d_" in name):
        gpu, inputs, result = name.replace("d_", "").split("/")
        a, b, c = (records[f"{gpu}/{inputs}/{part}"] for part in "abc")
        accumulator = accumulator_for(gpu, inputs, result)
        if accumulator == "H100-fp32" and inputs.startswith("E"):
            c = np.zeros_like(c)  # The recording program started from zero.
        operands = a[:, None, :], b[:, :, None], c[:, None, None]
        ours = rd.multiply_add(*operands, accumulator=accumulator, format=INPUTS[inputs])
        wrong[name] = int((np.ravel(ours).view("u4") != records[name].view("u4")).sum())
    assert wrong == dict.fromkeys(wrong, 0) and len(wrong) >= 30
