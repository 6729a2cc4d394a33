"""From a pretrained model's name to a folder with its quantized checkpoint."""

import hashlib
import importlib.metadata
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np

from roundel.arrays.qarray import QArray
from roundel.formats.base import is_integer
from roundel.llm.calibration import check_size, read_windows
from roundel.llm.pipeline import plan, quantize_model
from roundel.llm.settings import Settings
from roundel.rules import as_rules
from roundel.runs.progress import Progress
from roundel.runs.report import peak_memory_gib, write_errors, write_report
from roundel.runs.workspace import Workspace
from torch_bridge.pretrained.convert import language_model
from torch_bridge.pretrained.exports import DEFAULT_FORMAT, Exports
from torch_bridge.pretrained.files import check_length
from torch_bridge.pretrained.source import Source
from torch_bridge.pretrained.writing import write_windows

HELD_OUT = 8
"""How many windows after the samples serve to measure the errors."""


def quantize_pretrained(
    name_or_folder: str | os.PathLike[str],
    format: Any = DEFAULT_FORMAT,
    *,
    out: str | os.PathLike[str],
    calibration: Any = None,
    column: str | None = None,
    encoding: str | None = None,
    samples: int = 128,
    seq_len: int = 256,
    preset: str = "default",
    settings: Mapping[str, Any] | None = None,
    export: str | Sequence[str] = "compressed-tensors",
    overwrite: bool = False,
    restart: bool = False,
    trust_remote_code: bool = False,
    quiet: bool = False,
) -> dict[str, Any]:
    """Quantize the linear layers in a Hugging Face decoder's blocks, and write a checkpoint.

    If the call is interrupted, the same call resumes, and gives the bits of an unbroken one.

    Args:
      name_or_folder: a hub name, or a folder with `config.json` and safetensors files.
      format: a format or its name, or rules such as `[("down_proj", None), ("*", "int3-g64")]`.
        If it is left out of a run that writes GGUF, which has no "int4-g64", it is "int4-g32".
      out: the folder to make. It is complete or absent; the work is done in `OUT.unfinished`.
      calibration: a file, a hub data set, texts or tokens. With None, the model writes its own.
      column: the field of the calibration's records that holds the text, if it must be named.
      encoding: that of the calibration file, such as "cp1251". By default it is detected.
      samples: how many of the text's first windows calibrate. A few more measure the errors.
      seq_len: the tokens in a window.
      preset: "fast", "default", "best", or "nearest" for plain rounding.
      settings: values by name that replace the preset's.
      export: any of "compressed-tensors", "gguf" and "dequantized".
      overwrite: replace an earlier output. Nothing else is ever replaced.
      restart: discard an unfinished run.
      trust_remote_code: run code that comes with the model.
      quiet: show no progress and no notes. Warnings go to Python's `warnings`.

    Returns:
      The report that is also written to `OUT/roundel.json`.
    """
    tuning = Settings.from_dict({**Settings.preset(preset).to_dict(), **(settings or {})})
    exports, workspace = Exports(export), Workspace(out, overwrite)
    rules, watch = as_rules(format).map(exports.parse), workspace.watch
    _check_arguments(workspace, name_or_folder, calibration, column, samples, seq_len)
    samples, seq_len = int(samples), int(seq_len)
    check_size(samples, seq_len)
    if encoding is not None and calibration is None:
        raise ValueError("--encoding is that of the calibration file. Give --calibration too.")

    with workspace.claimed(), Progress(quiet) as progress:
        progress.step(f"Reading {name_or_folder}")
        with watch("loading"):
            source = Source(name_or_folder, trust_remote_code)
            check_length(source.model.config, seq_len)
            rules = rules.map(lambda choice: exports.adapt(choice, source.config["dtype"]))
            exports.check_early(source, rules)
            source.files.fetch(progress.note)
            digest = source.files.digest()
        windows = None
        if calibration is not None:
            with watch("calibration"):
                windows = read_windows(
                    calibration,
                    source.files.tokenizer,
                    samples + HELD_OUT,
                    seq_len,
                    at_least=samples,
                    column=column,
                    vocabulary=source.vocabulary,
                    encoding=encoding,
                    notify=None if quiet else progress.say,
                )

        progress.step("Checking each block against torch")
        with watch("converting"):
            model = language_model(source, seq_len)
            layers = plan(model, seq_len, rules)
            if not layers:
                raise ValueError("The rules skip every layer, so there is nothing to quantize.")
            export_notes = exports.check(source, layers)
        recipe = {
            "model_sha256": digest,
            "samples": samples,
            "seq_len": seq_len,
            "calibration_sha256": None if windows is None else _digest(windows),
            "settings": tuning.on_these_devices().to_dict(),
            "versions": _versions(),
            "devices": f"{len(jax.local_devices())} x {jax.local_devices()[0].device_kind}",
            "layers": {key.replace("/", "."): str(layer.format) for key, layer in layers.items()},
        }
        resumed = workspace.begin(recipe, restart, progress.note)
        for note in _changes(source, exports) + export_notes:
            progress.note(note)

        if windows is None and tuning.needs_data:
            with watch("calibration"):
                count = samples + HELD_OUT
                windows = write_windows(
                    source, count, seq_len, tuning.seed, workspace.store("text"), progress
                )
        tokens, measured = _split(windows, samples, progress.note)
        with watch("quantizing"):
            result = quantize_model(
                model,
                tokens if tuning.needs_data else None,
                measured,
                rules,
                tuning,
                length=seq_len,
                store=workspace.store("tuning"),
                progress=progress,
                notify=progress.note,
            )
            jax.block_until_ready(result.weights)
        for note in result.notes:
            progress.note(note)

        progress.step(f"Writing {workspace.out}")
        held_out = 0 if windows is None else len(windows) - samples
        with workspace.publishing() as folder:
            with watch("exporting"):
                written = exports.write(folder, source, result.weights, progress.note)
                if result.errors:
                    write_errors(folder, result.errors, held_out > 0)
            errors = {n: {"error": e, "nearest_error": b} for n, (e, b) in result.errors.items()}
            report = {
                "model": source.files.name,
                "preset": preset,
                "calibration": _describe(calibration, windows),
                "held_out_windows": held_out,
                "bits_per_weight": _bits_per_weight(result.weights),
                "exports": written,
                "seconds": watch.read(),
                "resumed": resumed,
                "peak_memory_gib": peak_memory_gib(),
                "notes": progress.notes,
                **recipe,
                "blocks": errors,
            }
            return write_report(folder, report)


def _check_arguments(
    workspace: Workspace, model: Any, calibration: Any, column: Any, samples: Any, seq_len: Any
) -> None:
    for name, value, least in ("samples", samples, 1), ("seq_len", seq_len, 2):
        if not is_integer(value) or value < least:
            raise ValueError(f"{name} must be a whole number from {least} up, not {value!r}.")
    if column is not None and calibration is None:
        raise ValueError("--column names a field of the calibration data. Give --calibration too.")
    for given in model, calibration:
        if isinstance(given, str | os.PathLike) and os.path.exists(os.path.expanduser(given)):
            path = Path(given).expanduser().resolve()
            if path.is_relative_to(workspace.out) or path.is_relative_to(workspace.folder):
                raise ValueError(
                    f"The output would replace the input {path}. Choose another --out."
                )


def _changes(source: Source, exports: Exports) -> list[str]:
    """Notes on where the output is not what was asked for."""
    export = next(iter(exports.writers))
    notes = [
        f"{asked} becomes {used}, whose scales {export} stores unchanged for this model."
        for asked, used in exports.changes.items()
    ]
    if source.unused:
        some = ", ".join(source.unused[:3]) + " and more" * (len(source.unused) > 3)
        notes.append(f"The output leaves out tensors that the model does not use: {some}.")
    return notes


def _split(
    windows: np.ndarray | None, samples: int, note: Callable[[str], None]
) -> tuple[Any, Any]:
    """The windows to calibrate on, and those on which the errors are measured."""
    if windows is None:
        note("Nearest rounding reads no text. Give --calibration to have each block's error.")
        return None, None
    if len(windows) > samples:
        return windows[:samples], windows[samples:]
    note(
        f"The text ends after the {samples} samples, so none is held out: the errors are those on "
        "the last samples, and flatter the result. Lower --samples to hold some out."
    )
    return windows, windows[-HELD_OUT:]


def _bits_per_weight(weights: Mapping[str, QArray]) -> float:
    return 8 * sum(w.nbytes for w in weights.values()) / sum(w.size for w in weights.values())


def _digest(windows: np.ndarray) -> str:
    return hashlib.sha256(windows.astype("<i4").tobytes()).hexdigest()


def _describe(calibration: Any, windows: np.ndarray | None) -> str | None:
    if calibration is None:
        return None if windows is None else "written by the model"
    return str(calibration) if isinstance(calibration, str | os.PathLike) else "given in Python"


def _versions() -> dict[str, str]:
    installed: dict[str, str] = {}
    for name in "roundel", "jax", "torch", "transformers":
        # A checkout that is run in place has no version.
        for found in importlib.metadata.distributions(name=name):
            installed.setdefault(name, found.version)
    return installed
