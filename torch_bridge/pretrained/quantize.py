"""From a pretrained model's name to a folder with its quantized checkpoint."""

import dataclasses
import importlib.metadata
import os
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from roundel.arrays.qarray import QArray
from roundel.export.compressed_tensors_reading import ambiguous_scales
from roundel.export.layers import Layer
from roundel.llm.model import LanguageModel
from roundel.llm.pipeline import Quantized, plan, quantize_model, whole_model_bytes
from roundel.llm.settings import Settings
from roundel.runs.needs import require_disk
from roundel.runs.progress import Progress
from roundel.runs.report import peak_memory_gib, write_errors, write_report
from roundel.runs.workspace import Workspace
from torch_bridge.pretrained.choice import Choice
from torch_bridge.pretrained.convert import language_model
from torch_bridge.pretrained.exports import DEFAULT_EXPORT, DEFAULT_FORMAT
from torch_bridge.pretrained.files import check_length
from torch_bridge.pretrained.needs import Needs
from torch_bridge.pretrained.reexport import export_again
from torch_bridge.pretrained.result_files import find_result
from torch_bridge.pretrained.sampling import CannotWrite
from torch_bridge.pretrained.source import Source
from torch_bridge.pretrained.text import Text
from torch_bridge.pretrained.writing import write_more, write_windows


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
    export: str | Sequence[str] = DEFAULT_EXPORT,
    overwrite: bool = False,
    restart: bool = False,
    trust_remote_code: bool = False,
    quiet: bool = False,
    embedding: Any = None,
    head: Any = None,
    scheme: str | None = None,
    kv_cache: str | None = None,
    size: int | str | None = None,
    bits: float | None = None,
) -> dict[str, Any]:
    """Quantize the linear layers in a Hugging Face decoder's blocks, and write a checkpoint.

    If the call is interrupted, the same call resumes, and gives the bits of an unbroken one.

    Args:
      name_or_folder: a hub name, or a folder with `config.json` and safetensors files. An
        earlier result is exported again, with no solve.
      format: a format or its name, or rules such as `[("down_proj", None), ("*", "int3-g64")]`.
        If it is left out of a run that writes GGUF, which has no "int4-g64", it is "int4-g32".
        One of llama.cpp's names, such as "q4_k_m" or "bf16", gives that GGUF file.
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
      embedding: its format, or "skip". Without one, only llama.cpp's names quantize it.
      head: likewise. If the two are tied, either argument is for both.
      scheme: in place of `format`, weights and activations as servers run them, such as "w8a8".
      kv_cache: "fp8" stores scales for a quantized cache of keys and values.
      size: the most that the weights' files may take, in bytes or as a text such as "92MB". Each
        tensor then gets the format that serves best, unless a rule gives it one.
      bits: in place of `size`, the most bits that a quantized weight may take on average.

    Returns:
      The report that is also written to `OUT/roundel.json`.
    """
    arguments = dict(locals())
    tuning = Settings.from_dict({**Settings.preset(preset).to_dict(), **(settings or {})})
    choice = Choice(
        format,
        export,
        embedding=embedding,
        head=head,
        scheme=scheme,
        kv_cache=kv_cache,
        size=size,
        bits=bits,
    )
    text = Text(calibration, column, encoding, samples, seq_len)
    if choice.is_float_file and (calibration is not None or tuning != Settings.preset("default")):
        raise ValueError(
            "A float file has nothing to solve for. Remove --calibration, --preset, --config and "
            "--set, or give a quantized --format."
        )
    workspace = Workspace(out, overwrite)
    workspace.check_inputs(name_or_folder, calibration)
    if earlier := find_result(name_or_folder, trust_remote_code):
        return export_again(earlier, quantize_pretrained, arguments)

    with workspace.claimed(), Progress(quiet) as progress:
        stored = None if restart else workspace.stored("settings")
        if (resumed := tuning.resumed(preset, settings or {}, stored)) != tuning:
            tuning = resumed
            progress.say("The unfinished run keeps the presets of 0.1.0. --restart takes today's.")
        run = _Run(choice, text, tuning, workspace, progress, {"preset": preset})
        source = run.open(name_or_folder, trust_remote_code)
        if choice.is_float_file:
            return run.copy(source, restart)
        given = run.read_text(source)
        model, layers = run.convert(source)
        run.state_needs(source, model)
        run.begin(source, layers, given, restart)
        windows = run.write_text(source) if given is None else given
        run.spend_budget(source, model, windows)
        result = run.solve(model, windows, run.write_more(source, windows))
        return run.publish(source, result, windows)


@dataclasses.dataclass
class _Run:
    """The steps of `quantize_pretrained`, in order. All that can be refused is, before `begin`."""

    choice: Choice
    text: Text
    tuning: Settings
    workspace: Workspace
    progress: Progress
    report: dict[str, Any]
    """Each step adds what it knows."""

    def open(self, name: str | os.PathLike[str], trust_remote_code: bool) -> Source:
        self.progress.step(f"Reading {name}")
        with self.workspace.watch("loading"):
            source = Source(name, trust_remote_code)
            if not self.choice.is_float_file:
                check_length(source.model.config, self.text.seq_len)
            self.choice.settle(source, self.tuning.needs_data)
            require_disk(self.workspace.folder, self._needs(source).disk())
            source.files.fetch(self.progress.note)
            self.report.update(model=source.files.name, model_sha256=source.files.digest())
        return source

    def copy(self, source: Source, restart: bool) -> dict[str, Any]:
        """In place of the other steps, if nothing is to be quantized."""
        self.choice.check(source, {})
        self.state_needs(source, None)
        self.begin(source, {}, None, restart)
        return self.publish(source, Quantized({}, {}, []), None)

    def read_text(self, source: Source) -> np.ndarray | None:
        with self.workspace.watch("calibration"):
            return self.text.read(source, None if self.progress.is_quiet else self.progress.say)

    def convert(self, source: Source) -> tuple[LanguageModel, Mapping[str, Layer]]:
        """The model in JAX, and the layers that the rules give a format."""
        self.progress.step("Checking each block against torch")
        with self.workspace.watch("converting"):
            model = language_model(source, self.text.seq_len)
            layers = plan(model, self.text.seq_len, self.choice.rules)
            if not layers:
                raise ValueError("The rules skip every layer, so there is nothing to quantize.")
            self.choice.check(source, layers)
        return model, layers

    def state_needs(self, source: Source, model: LanguageModel | None) -> None:
        whole_model = 0
        if model is not None and self.tuning.model_steps:
            rules, length = self.choice.rules, self.text.seq_len
            whole_model = whole_model_bytes(model, length, rules, self.tuning)
        self.report["needs"] = self._needs(source).state(whole_model, self.progress)

    def _needs(self, source: Source) -> Needs:
        return Needs(source, self.choice, self.text, self.tuning)

    def begin(
        self, source: Source, layers: Mapping[str, Layer], given: np.ndarray | None, restart: bool
    ) -> None:
        """Take up the stored work, if all that decides the result is as it was."""
        devices, budget = jax.local_devices(), self.choice.budget
        identity = {
            "model_sha256": self.report["model_sha256"],
            **self.text.identity(given),
            "settings": self.tuning.on_these_devices().to_dict(),
            "versions": _versions(),
            "devices": f"{len(devices)} x {devices[0].device_kind}",
            **({"budget": budget.describe()} if budget else {"layers": _format_names(layers)}),
            **self.choice.serving.describe(),
        }
        unstored = {"settings": self.tuning.where_unstored()}
        resumed = self.workspace.begin(identity, restart, self.progress.note, unstored)
        self.report.update(identity, resumed=resumed)
        for note in self.choice.notes + _about_unused(source):
            self.progress.note(note)

    def write_text(self, source: Source) -> np.ndarray | None:
        """Windows that the model writes, if the run needs any."""
        if not (self.tuning.needs_data or self.choice.needs_text):
            return None
        count, length, seed = self.text.count, self.text.seq_len, self.tuning.seed
        with self.workspace.watch("calibration"):
            store = self.workspace.store("text")
            return write_windows(source, count, length, seed, store, self.progress)

    def spend_budget(
        self, source: Source, model: LanguageModel, windows: np.ndarray | None
    ) -> None:
        """Choose each layer's format, if that is left to a budget."""
        if (budget := self.choice.budget) is None:
            return
        assert windows is not None
        with self.workspace.watch("choosing"):
            tokens, store = windows[: self.text.samples], self.workspace.store("tuning")
            budget.spend(model, tokens, self.tuning, store, self.progress)
            self.choice.rules = budget.rules
            layers = plan(model, self.text.seq_len, self.choice.rules)
            self.choice.check(source, layers)
        self.report["layers"] = _format_names(layers)
        self.report["budget"] = budget.describe() | {"estimated_kl": budget.allocation.cost}
        for note in self.choice.notes:
            self.progress.note(note)

    def write_more(self, source: Source, windows: np.ndarray | None) -> np.ndarray | None:
        """Windows that the model adds to the samples, since the solver fits too few too well."""
        count, seed = self.tuning.written_windows(self.text.samples), self.tuning.seed
        if windows is None or not count:
            return None
        with self.workspace.watch("writing"):
            store, samples = self.workspace.store("written"), windows[: self.text.samples]
            try:
                return write_more(source, samples, count, seed, store, self.progress)
            except CannotWrite as error:
                self.progress.note(f"The model adds no text to the samples: {error.reason}.")
                return None

    def solve(
        self, model: LanguageModel, windows: np.ndarray | None, written: np.ndarray | None
    ) -> Quantized:
        tokens, held_out = self.text.split(windows, self.progress.note)
        with self.workspace.watch("quantizing"):
            result = quantize_model(
                model,
                tokens if self.tuning.needs_data else None,
                held_out,
                self.choice.rules,
                self.tuning,
                length=self.text.seq_len,
                store=self.workspace.store("tuning"),
                progress=self.progress,
                notify=self.progress.note,
                written=written,
                recipe=self.choice.serving.recipe,
            )
            self.choice.serving.measure(model, result, tokens, self.progress)
        return result

    def publish(
        self, source: Source, result: Quantized, windows: np.ndarray | None
    ) -> dict[str, Any]:
        """Write the exports and the report, and move them into place."""
        self.progress.step(f"Writing {self.workspace.out}")
        report: dict[str, Any] = self.report | self.text.describe(windows)
        with self.workspace.publishing() as folder:
            with self.workspace.watch("exporting"):
                written = self.choice.exports.write(
                    folder,
                    source,
                    result.weights,
                    self.progress.note,
                    self.choice.serving.activations,
                )
                if self.choice.budget:
                    self.choice.budget.write(folder)
                if result.errors:
                    write_errors(folder, result.errors, report["held_out_windows"] > 0)
            report.update(
                bits_per_weight=_bits_per_weight(result.weights),
                tensor_scales=ambiguous_scales(result.weights.values()),
                exports=written,
                seconds=self.workspace.watch.read(),
                peak_memory_gib=peak_memory_gib(),
                notes=self.progress.notes,
                blocks={n: {"error": e, "nearest_error": b} for n, (e, b) in result.errors.items()},
            )
            return write_report(folder, report)


def _about_unused(source: Source) -> list[str]:
    if not source.unused:
        return []
    some = ", ".join(source.unused[:3]) + " and more" * (len(source.unused) > 3)
    return [f"The output leaves out tensors that the model does not use: {some}."]


def _format_names(layers: Mapping[str, Layer]) -> dict[str, str]:
    return {key.replace("/", "."): str(layer.format) for key, layer in layers.items()}


def _bits_per_weight(weights: Mapping[str, QArray]) -> float | None:
    sizes = [(weight.nbytes, weight.size) for weight in weights.values()]
    return 8 * sum(b for b, _ in sizes) / sum(n for _, n in sizes) if sizes else None


def _versions() -> dict[str, str]:
    installed: dict[str, str] = {}
    for name in "roundel", "jax", "torch", "transformers":
        # A checkout that is run in place has no version.
        for found in importlib.metadata.distributions(name=name):
            installed.setdefault(name, found.version)
    return installed
