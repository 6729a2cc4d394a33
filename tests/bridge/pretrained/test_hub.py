"""Models on a hub that fails. No request leaves the process."""

import shutil
from types import SimpleNamespace

import huggingface_hub
import pytest
from huggingface_hub import errors

from torch_bridge.pretrained.files import ModelFiles

NAME = "someone/model"


def failure(status):
    """As the client raises it: its own message blames the connection, whatever the cause."""
    error = errors.LocalEntryNotFoundError("Check your connection")
    error.__cause__ = OSError(f"{status} Client Error")
    error.__cause__.response = SimpleNamespace(status_code=status)
    return error


@pytest.fixture
def hub(llama, monkeypatch):
    """Serves the tiny model, but for the files in the set that it gives."""
    refused = set()

    def download(name, file):
        if file in refused or name != NAME or not (llama / file).exists():
            raise failure(403 if file in refused else 404)
        return str(llama / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(ModelFiles, "tokenizer", None)
    return refused


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_file_that_the_hub_refuses_is_not_called_absent(hub, file):
    hub.add(file)
    with pytest.raises(
        OSError, match=rf"its {file} could not be downloaded .*\(403 Client Error\)"
    ):
        ModelFiles(NAME, False).fetch(print)


def test_a_model_that_a_mirror_lacks_is_not_called_another_kind_of_thing(hub):
    with pytest.raises(OSError, match=r"404 Client Error.*Check the name"):
        ModelFiles("someone/other", False)


def test_a_companion_that_the_hub_refuses_is_noted(hub):
    hub.add("generation_config.json")
    notes = []
    ModelFiles(NAME, False).fetch(notes.append)
    assert len(notes) == 1 and "give generation_config.json (403" in notes[0]


def test_offline_a_cached_model_is_read_and_anything_else_names_the_cause(
    llama, tmp_path, monkeypatch
):
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    with pytest.raises(OSError, match=r"config\.json could not be downloaded.*(offline|OFFLINE)"):
        ModelFiles(NAME, False)

    cache, commit = tmp_path / "models--someone--model", "a" * 40
    snapshot = shutil.copytree(llama, cache / "snapshots" / commit)
    (cache / "refs").mkdir()
    (cache / "refs/main").write_text(commit)
    files = ModelFiles(NAME, False)
    files.fetch(print)
    assert files.digest() == ModelFiles(llama, False).digest()
    assert files.tokenizer("in").input_ids == [257]

    (snapshot / "tokenizer.json").unlink()
    with pytest.raises(OSError, match=r"tokenizer\.json could not be downloaded"):
        ModelFiles(NAME, False).fetch(print)
