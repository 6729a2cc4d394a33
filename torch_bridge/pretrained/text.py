"""The calibration text that a run was given, and what it does with the windows."""

import dataclasses
import hashlib
import os
from collections.abc import Callable
from typing import Any

import numpy as np

from roundel.formats.base import is_integer
from roundel.llm.calibration import check_size, read_windows
from torch_bridge.pretrained.source import Source

HELD_OUT = 8
"""How many windows after the samples serve to measure the errors."""


@dataclasses.dataclass
class Text:
    """Those arguments of `quantize_pretrained` that concern the text. Making one checks them."""

    calibration: Any
    column: str | None
    encoding: str | None
    samples: int
    seq_len: int

    def __post_init__(self) -> None:
        for name, value, least in ("samples", self.samples, 1), ("seq_len", self.seq_len, 2):
            if not is_integer(value) or value < least:
                raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}.")
        self.samples, self.seq_len = int(self.samples), int(self.seq_len)
        check_size(self.samples, self.seq_len)
        if self.calibration is None and self.column is not None:
            raise ValueError(
                "--column names a field of the calibration data. Give --calibration too."
            )
        if self.calibration is None and self.encoding is not None:
            raise ValueError("--encoding is that of the calibration file. Give --calibration too.")

    @property
    def count(self) -> int:
        """The windows wanted, with those that are held out."""
        return self.samples + HELD_OUT

    def read(self, source: Source, say: Callable[[str], None] | None) -> np.ndarray | None:
        """The windows, or None if no text was given."""
        if self.calibration is None:
            return None
        return read_windows(
            self.calibration,
            source.files.tokenizer,
            self.count,
            self.seq_len,
            at_least=self.samples,
            column=self.column,
            vocabulary=source.vocabulary,
            encoding=self.encoding,
            notify=say,
        )

    def split(
        self, windows: np.ndarray | None, note: Callable[[str], None]
    ) -> tuple[np.ndarray | None, np.ndarray | None]:
        """The windows to calibrate on, and those on which the errors are measured."""
        if windows is None:
            note("Nearest rounding reads no text. Give --calibration to have each block's error.")
            return None, None
        if len(windows) > self.samples:
            return windows[: self.samples], windows[self.samples :]
        note(
            f"The text ends after the {self.samples} samples, so none is held out: the errors are "
            "those on the last samples, and flatter the result. Lower --samples to hold some out."
        )
        return windows, windows[-HELD_OUT:]

    def identity(self, given: np.ndarray | None) -> dict[str, int | str | None]:
        """What a resumed run must have in common with this one. `given` is what `read` gave."""
        tokens = None if given is None else given.astype("<i4").tobytes()
        digest = None if tokens is None else hashlib.sha256(tokens).hexdigest()
        return {"samples": self.samples, "seq_len": self.seq_len, "calibration_sha256": digest}

    def describe(self, windows: np.ndarray | None) -> dict[str, int | str | None]:
        """The report's entries."""
        if isinstance(self.calibration, str | os.PathLike):
            origin = str(self.calibration)
        else:
            origin = "written by the model" if self.calibration is None else "given in Python"
        if windows is None:
            return {"calibration": None, "held_out_windows": 0}
        return {"calibration": origin, "held_out_windows": len(windows) - self.samples}
