"""The files of a pretrained model, in a folder or on the hub."""

import functools
import hashlib
import json
import os
import shutil
from collections.abc import Callable
from http import HTTPStatus
from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub.errors import (
    LocalEntryNotFoundError,
    RemoteEntryNotFoundError,
    StrictDataclassError,
)

from roundel.decoding import read_json
from roundel.export.shards import INDEX_SUFFIX, WEIGHTS, Shards, read_index

_INDEX = WEIGHTS + INDEX_SUFFIX
_PROCESSORS = (
    *("preprocessor_config.json", "video_preprocessor_config.json"),
    *("processor_config.json", "chat_template.json"),
)
"""What a model needs to read other inputs than text."""
_VOCABULARIES = ("tokenizer.json", "vocab.*", "*.model", "*.tiktoken")
_COMPANIONS = (
    *_VOCABULARIES,
    *_PROCESSORS,
    *("tokenizer_config.json", "merges.txt", "special_tokens_map.json", "added_tokens.json"),
    *("chat_template.*", "additional_chat_templates/*", "generation_config.json"),
    *("LICENSE*", "NOTICE*"),
)


class ModelFiles:
    """Only the config is read at once, so that a model can be refused before it is downloaded.

    Attributes:
      name: the hub name, or the folder's absolute path.
      folder: where the files are on this machine.
      raw_config: what `config.json` holds.
    """

    def __init__(self, name_or_folder: str | os.PathLike[str], trust_remote_code: bool) -> None:
        path = Path(name_or_folder).expanduser()
        if path.is_file():
            raise ValueError(f"{path} is a file. Give the model's folder, {path.parent}.")
        looks_local = str(name_or_folder).startswith((".", "/", "~")) or len(path.parts) > 2
        if not path.is_dir() and (looks_local or not isinstance(name_or_folder, str)):
            raise ValueError(f"There is no folder {path}. Give a model's folder or its hub name.")
        self.name = str(path.resolve() if path.is_dir() else name_or_folder)
        self.trust_remote_code, self._is_local = trust_remote_code, path.is_dir()
        self._found: dict[str, Path | None] = {}
        self._failures: dict[str, Exception] = {}
        config = self.find("config.json")
        if config is None:
            self._raise_failure("config.json")
            raise ValueError(f"{self.name} has no config.json, so it is not a Hugging Face model.")
        self.folder, self.raw_config = config.parent, read_json(config)

    @functools.cached_property
    def config(self) -> Any:
        if (kind := self.raw_config.get("model_type")) not in transformers.CONFIG_MAPPING:
            if "auto_map" not in self.raw_config:
                raise ValueError(
                    f"{self.name} has the model type {kind!r}, which transformers "
                    f"{transformers.__version__} does not know. Upgrade transformers."
                )
            self._need_trust("model")
        try:
            return transformers.AutoConfig.from_pretrained(
                self.name, trust_remote_code=self.trust_remote_code
            )
        except StrictDataclassError as error:
            raise ValueError(f"{self.folder / 'config.json'} is not valid: {error}") from None

    @functools.cached_property
    def tokenizer(self) -> Any:
        """None if the model comes without one."""
        described = self.find("tokenizer_config.json")
        if not (self.find("tokenizer.json") or self._has_vocabulary()):
            self._raise_failure("tokenizer.json")
            if not described:
                return None  # Transformers would make up an empty one.
        try:
            return transformers.AutoTokenizer.from_pretrained(
                self.name, config=self.config, trust_remote_code=self.trust_remote_code
            )
        except ValueError as error:
            if "trust_remote_code" in str(error):
                self._need_trust("tokenizer")
            raise ValueError(f"The tokenizer of {self.name} cannot be read: {error}") from error

    @functools.cached_property
    def generation(self) -> dict[str, Any]:
        """What `generation_config.json` holds, if there is one."""
        path = self.find("generation_config.json")
        return {} if path is None else read_json(path)

    @property
    def shards(self) -> dict[str, Path]:
        """The file that holds each tensor."""
        return self._stored.files

    @functools.cached_property
    def _stored(self) -> Shards:
        names = [WEIGHTS]
        if self.find(WEIGHTS) is None:
            if (index := self.find(_INDEX)) is None:
                self._raise_failure(WEIGHTS, _INDEX)
                raise ValueError(
                    f"{self.name} has no {WEIGHTS}. Weights in .bin or .pt files are pickles, "
                    "which can run code, and are never read. If you trust them, load the model in "
                    "transformers, write it with save_pretrained, and give that folder."
                )
            names = sorted(set(read_index(index).values()))
        return Shards(map(self._shard, names), "pt")

    def _shard(self, name: str) -> Path:
        if (path := self.find(name)) is None:
            self._raise_failure(name)
            raise ValueError(f"{self.name} lacks {name}. Download the model again.")
        return path

    def tensor(self, key: str) -> torch.Tensor:
        """A view of the file, which takes memory only where it is read and while it is held."""
        return self._stored[key]

    def digest(self) -> str:
        """A hash of the config and the weights."""
        digest = hashlib.sha256(json.dumps(self.raw_config, sort_keys=True).encode())
        for path in sorted(set(self.shards.values())):
            with path.open("rb") as file:
                digest.update(hashlib.file_digest(file, "sha256").digest())
        return digest.hexdigest()

    def copy_companions(self, folder: Path) -> None:
        """Copy the tokenizer's files, the generation settings, the licence and trusted code."""
        for path in self._matching(_COMPANIONS + ("*.py",) * self.trust_remote_code):
            copy = folder / path.relative_to(self.folder)
            copy.parent.mkdir(parents=True, exist_ok=True)
            shutil.copyfile(path, copy)

    def fetch(self, note: Callable[[str], None]) -> None:
        """Download and open all that the export will need, so that it cannot fail for a file."""
        _ = self.tokenizer, self.shards, self.generation
        processors = _PROCESSORS if "vision_config" in self.raw_config else ()
        for name in "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", *processors:
            self.find(name)
        if lost := [name for name in self._failures if not name.startswith(WEIGHTS)]:
            note(
                f"The hub did not give {', '.join(lost)} ({_cause(self._failures[lost[0]])}). "
                "If the model has them, the output goes without."
            )

    def find(self, name: str) -> Path | None:
        """A file, downloaded if need be. None if the model has none, or the hub failed."""
        if self._is_local:
            path = Path(self.name, name)
            return path if path.is_file() else None
        if name not in self._found:
            self._found[name] = self._download(name)
        return self._found[name]

    def _download(self, name: str) -> Path | None:
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, name))
        except RemoteEntryNotFoundError:
            pass
        except Exception as error:  # noqa: BLE001 (The hub's HTTP client varies, with its errors.)
            # A mirror answers 404 alike for a file and for a model that it lacks.
            is_absent = _status(error) == HTTPStatus.NOT_FOUND and name != "config.json"
            # A cached model must work offline, so this is only raised for a file that is needed.
            if not is_absent and huggingface_hub.try_to_load_from_cache(self.name, name) is None:
                self._failures[name] = error
        return None

    def _raise_failure(self, *names: str) -> None:
        """A file that the hub did not give is not thereby one that the model lacks."""
        for name in names:
            if error := self._failures.get(name):
                raise OSError(
                    f"{self.name} is not a folder, and its {name} could not be downloaded from "
                    f"the Hugging Face hub ({_cause(error)}). Check the name, the connection and "
                    "your access (hf auth login), or give the model's folder."
                ) from error

    def _has_vocabulary(self) -> bool:
        return bool(self.find("vocab.json") or self._matching(_VOCABULARIES))

    def _matching(self, patterns: tuple[str, ...]) -> list[Path]:
        return sorted({p for pattern in patterns for p in self.folder.glob(pattern) if p.is_file()})

    def _need_trust(self, what: str) -> None:
        if not self.trust_remote_code:
            raise ValueError(
                f"The {what} of {self.name} needs code that comes with it. Read that code, and "
                "pass --trust-remote-code to run it."
            )


def check_length(config: Any, length: int) -> None:
    """Refuse windows that are longer than a model's context."""
    limit = getattr(config.get_text_config(), "max_position_embeddings", None)
    if limit and length > limit:
        raise ValueError(
            f"The model reads at most {limit} tokens at once. Lower --seq-len to that."
        )


def why_not_causal(config: Any) -> str | None:
    """Why a config is not that of a causal language model, where it shows."""
    if getattr(config, "is_encoder_decoder", False):
        return "it is an encoder-decoder"
    # Transformers has a causal class for BERT and its like too, which a flag turns on.
    is_masked = type(config) in transformers.MODEL_FOR_MASKED_LM_MAPPING
    if is_masked and not (getattr(config, "is_decoder", False) or getattr(config, "causal", False)):
        return f"it is an encoder ({config.model_type}), whose tokens see later ones"
    return None


def _underlying(error: BaseException) -> BaseException:
    """The hub's client blames the connection for a refusal, but keeps the refusal."""
    return (error.__cause__ or error) if isinstance(error, LocalEntryNotFoundError) else error


def _status(error: BaseException) -> int | None:
    response = getattr(_underlying(error), "response", None)
    return getattr(response, "status_code", None)


def _cause(error: BaseException) -> str:
    cause = _underlying(error)
    return " ".join(str(cause).split()).rstrip(".") or type(cause).__name__
