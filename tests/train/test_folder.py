"""The files in the output folder of `roundel train`."""

import shutil
from pathlib import Path

import numpy as np
import pytest
from matplotlib.figure import Figure

from roundel.runs.checkpoints import Checkpoints
from roundel.train import results

FINISHED = Path(__file__).parents[1] / "released/v0.1.0/finished-training"


def test_no_damaged_byte_of_a_checkpoint_changes_the_run(tmp_path):
    checkpoints, state = Checkpoints(tmp_path, {"seed": 0}), {"w": np.arange(4, dtype="float32")}
    history = {"name": "fp8", "state_bytes_per_weight": 8.0}
    checkpoints.save("fp8", state, history)
    np.testing.assert_array_equal(checkpoints.restore("fp8", state)[0]["w"], state["w"])
    path = tmp_path / "fp8.checkpoint"
    whole = path.read_bytes()
    for place, byte in enumerate(whole):
        path.write_bytes(whole[:place] + bytes([byte ^ 2]) + whole[place + 1 :])
        try:
            restored = checkpoints.restore("fp8", state)
        except ValueError as error:
            assert "is damaged" in str(error) or "format version" in str(error)
        else:  # msgpack has two spellings of an array.
            np.testing.assert_equal(restored, (state, history))


def test_the_released_results_are_recognised_and_a_users_own_plot_is_not(tmp_path):
    folder = shutil.copytree(FINISHED, tmp_path / "out")
    results.require_free(folder)
    Figure().savefig(folder / "curves.png")
    with pytest.raises(ValueError, match=r"curves\.png is in the way"):
        results.require_free(folder)


def test_a_link_is_not_replaced(tmp_path):
    (tmp_path / "results.json").symlink_to(FINISHED / "results.json")
    with pytest.raises(ValueError, match=r"results\.json is in the way"):
        results.require_free(tmp_path)
