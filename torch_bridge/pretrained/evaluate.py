"""A checkpoint's perplexity on a text, and its distance from the model that it was made from."""

import collections
import contextlib
import functools
import io
import os
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
import transformers
from compressed_tensors.quantization import QuantizationArgs, QuantizationStrategy

from roundel.llm.calibration import read_windows
from roundel.llm.perplexity import score
from roundel.runs.progress import Progress
from roundel.runs.report import read_report
from roundel.spelling import did_you_mean
from torch_bridge.pretrained.files import ModelFiles, check_length, why_not_causal
from torch_bridge.pretrained.source import auto_class

DEFAULT_LENGTH = 512
DTYPES = ("auto", "float32", "bfloat16", "float16")
_LEAK = 0.02
"""Of the logits' norm. A later token may change the rounding, as in a mixture of experts."""
_NOT_GGUF = "Score it with llama-perplexity, or score the same run's --export dequantized."


def evaluate(
    checkpoint: str | os.PathLike[str],
    text: Any,
    *,
    column: str | None = None,
    encoding: str | None = None,
    seq_len: int | None = None,
    windows: int | None = None,
    original: str | None = None,
    kl: bool = True,
    dtype: str = "auto",
    trust_remote_code: bool = False,
) -> dict[str, Any]:
    """Score the text's first windows, on the model as transformers loads it.

    With the dtype "auto", the checkpoint and its original each run in the dtype that they load in.
    Activations and the KV cache are rounded as the checkpoint's config says, and the result tells.
    """
    if dtype not in DTYPES:
        hint = did_you_mean(dtype, DTYPES)
        raise ValueError(f"Unknown dtype {dtype!r}.{hint} They are {', '.join(DTYPES)}.")
    if original is not None and not kl:
        raise ValueError("--original serves only for the KL. Remove it, or --no-kl.")
    with Progress() as progress:
        progress.step(f"Reading {checkpoint}")
        scored = _Checkpoint(checkpoint, trust_remote_code)
        reference = None
        if original is not None:
            reference = _Checkpoint(original, trust_remote_code)
        elif kl:
            reference = _remembered(checkpoint, trust_remote_code)
            if reference is None:
                progress.note("For the KL divergence, name the float model with --original.")
        config = scored.config.get_text_config()
        limit = getattr(config, "max_position_embeddings", None) or DEFAULT_LENGTH
        length = seq_len or min(DEFAULT_LENGTH, limit)
        check_length(config, length)
        if reference is not None:
            _check_comparable(config, reference, length)
        options = {"column": column, "vocabulary": config.vocab_size}
        options |= {"encoding": encoding, "notify": progress.say}
        tokens = read_windows(text, scored.tokenizer, windows, length, **options)
        model = scored.load(dtype)
        rounded = _rounded_activations(model)
        if rounded["activations"] and any("experts" in name for name, _ in model.named_modules()):
            progress.note("Transformers leaves the inputs of experts in floats. A server may not.")
        unquantized = None if reference is None else reference.load(dtype)
        result = score(
            functools.partial(_logits, model),
            tokens,
            None if unquantized is None else functools.partial(_logits, unquantized),
            progress=lambda done, total: progress("Scoring", done, total),
        )
    name = None if reference is None else reference.name
    described = {"checkpoint": scored.name, "original": name, "windows": len(tokens)}
    dtypes = {"dtype": _dtype_name(model), "reference_dtype": _dtype_name(unquantized)}
    return {**described, "seq_len": length, **dtypes, **rounded, **result._asdict()}


class _Checkpoint:
    """A folder, a hub name, or a GGUF file, which may be all that its folder holds."""

    def __init__(self, name: str | os.PathLike[str], trust_remote_code: bool) -> None:
        path = Path(name).expanduser()
        if path.is_dir() and not (path / "config.json").exists():
            found = list(path.glob("*.gguf"))
            path = found[0] if len(found) == 1 else path
        self.options: dict[str, Any] = {"trust_remote_code": trust_remote_code}
        self.files = None
        self.gguf_size: int | None = None
        if path.suffix.lower() == ".gguf":
            if not path.is_file():
                raise ValueError(f"There is no file {path}.")
            self.gguf_size = _checked_size(path)
            self.name, self.folder = str(path.resolve()), str(path.absolute().parent)
            self.options["gguf_file"] = path.name
            self.config = transformers.AutoConfig.from_pretrained(self.folder, **self.options)
            self.tokenizer = transformers.AutoTokenizer.from_pretrained(self.folder, **self.options)
        else:
            self.files = ModelFiles(name, trust_remote_code)
            self.name = self.folder = self.files.name
            self.config, self.tokenizer = self.files.config, self.files.tokenizer
            _ = self.files.shards
            self.options |= {"use_safetensors": True, "attn_implementation": None}
        if reason := why_not_causal(self.config):
            raise self._not_causal(reason)

    def load(self, dtype: str) -> Any:
        if dtype == "auto" and self.gguf_size is not None:
            dtype = "float32"  # What llama.cpp keeps its activations in.
        with contextlib.redirect_stderr(io.StringIO()):  # Each library would draw its own bars.
            model, found = auto_class(self.config).from_pretrained(
                self.folder,
                dtype=dtype,
                output_loading_info=True,
                ignore_mismatched_sizes=True,
                **self.options,
            )
            self._check_whole(model, found)
            _unpack(model)
        if _sees_ahead(model):
            raise self._not_causal("its tokens see later ones")
        return model

    def _check_whole(self, model: Any, found: dict[str, Any]) -> None:
        """Refuse a model that does not have the checkpoint's weights. Transformers would go on."""
        random = sorted({*found["missing_keys"], *(name for name, *_ in found["mismatched_keys"])})
        if self.gguf_size is not None and (random or self.gguf_size > model.num_parameters()):
            raise ValueError(f"Transformers does not read all weights of {self.name}. {_NOT_GGUF}")
        if random:
            raise ValueError(
                f"{self.name} lacks {random[0]} in the shape that its config.json asks for, so "
                "that would be scored at random."
            )

    def _not_causal(self, reason: str) -> ValueError:
        return ValueError(f"{self.name} cannot be scored: {reason}. Give a causal language model.")


def _unpack(model: Any) -> None:
    """Left to the first forward pass, FP4 would unpack to bfloat16, whatever the model's dtype."""
    if compressor := getattr(getattr(model, "hf_quantizer", None), "compressor", None):
        compressor.decompress_model(model)
        for module in model.modules():
            if hasattr(module, "quantization_scheme") and hasattr(module, "weight"):
                module.weight.data = module.weight.data.to(model.config.dtype)


def _rounded_activations(model: torch.nn.Module) -> dict[str, Any]:
    """How many layers round their inputs in each way, and how the KV cache is rounded."""
    inputs: collections.Counter[str] = collections.Counter()
    kv_cache = None
    for module in model.modules():
        scheme = getattr(module, "quantization_scheme", None)
        if scheme is None or scheme.input_activations is None:
            continue
        if hasattr(module, "kv_cache"):
            kv_cache = _spelled(scheme.input_activations)
        else:
            inputs[_spelled(scheme.input_activations)] += 1
    return {"activations": dict(inputs), "kv_cache": kv_cache}


def _spelled(arguments: QuantizationArgs) -> str:
    """Such as "int8 per token"."""
    element = f"{'int' if arguments.type == 'int' else 'fp'}{arguments.num_bits}"
    if arguments.group_size:
        return f"{element} in groups of {arguments.group_size}"
    return f"{element} per {QuantizationStrategy(arguments.strategy).value}"


@torch.no_grad()
def _logits(model: Any, tokens: np.ndarray) -> np.ndarray:
    return model(torch.tensor(tokens, dtype=torch.int64), use_cache=False).logits.float().numpy()


def _sees_ahead(model: Any) -> bool:
    """Whether the first token's logits depend on the second, which it is to predict."""
    first, second = (_logits(model, np.array([[3, token]]))[0, 0] for token in (4, 5))
    return bool(np.linalg.norm(first - second) > _LEAK * np.linalg.norm(first))


def _dtype_name(model: Any) -> str | None:
    if model is None:
        return None
    return str(model.get_input_embeddings().weight.dtype).removeprefix("torch.")


def _checked_size(path: Path) -> int:
    """The weights in a GGUF file. One with rotary scaling is refused: transformers drops that."""
    file = gguf.GGUFReader(path)
    factors = (f.contents() for key, f in file.fields.items() if key.endswith("scaling.factor"))
    if any(x not in (0, 1) for x in factors) or any("rope_f" in x.name for x in file.tensors):
        raise ValueError(
            f"{path} has rotary scaling, which transformers does not read. {_NOT_GGUF}"
        )
    return sum(int(x.n_elements) for x in file.tensors)


def _remembered(checkpoint: Any, trust_remote_code: bool) -> _Checkpoint | None:
    """The model that the report beside a checkpoint names."""
    path = Path(checkpoint).expanduser()
    for folder in path, path.absolute().parent:
        if (report := read_report(folder)) is None:
            continue
        places = [folder / export["path"] for export in report["exports"].values()]
        if path.resolve() not in [place.resolve() for place in [folder, *places]]:
            continue
        way_out = "Name the float model with --original, or pass --no-kl."
        try:
            original = _Checkpoint(report["model"], trust_remote_code)
        except (ValueError, OSError) as error:
            raise ValueError(f"The original cannot be read. {error} {way_out}") from error
        if original.files is None or original.files.digest() != report["model_sha256"]:
            raise ValueError(f"{original.name} has changed since it was quantized. {way_out}")
        return original
    return None


def _check_comparable(config: Any, reference: _Checkpoint, length: int) -> None:
    theirs = reference.config.get_text_config()
    check_length(theirs, length)
    if theirs.vocab_size != config.vocab_size:
        raise ValueError(
            f"The checkpoint has {config.vocab_size} tokens and {reference.name} has "
            f"{theirs.vocab_size}, so that is not its original."
        )
