"""Models on a hub that fails. No request leaves the process."""

import shutil

import huggingface_hub
import pytest
from huggingface_hub import errors

from torch_bridge.pretrained.files import ModelFiles

NAME = "someone/model"


class Absent(errors.RemoteEntryNotFoundError):
    def __init__(self):
        pass


@pytest.fixture
def hub(llama, monkeypatch):
    """Serves the tiny model, but for the files in the set that it gives."""
    refused = set()

    def download(name, file):
        if file in refused:
            # The client's own message blames the connection, whatever the cause.
            raise errors.LocalEntryNotFoundError("Check your connection") from OSError("403 Forbid")
        if not (llama / file).exists():
            raise Absent
        return str(llama / file)

    monkeypatch.setattr(huggingface_hub, "hf_hub_download", download)
    monkeypatch.setattr(ModelFiles, "tokenizer", None)
    return refused


@pytest.mark.parametrize("file", ["config.json", "model.safetensors"])
def test_a_file_that_the_hub_refuses_is_not_called_absent(hub, file):
    hub.add(file)
    with pytest.raises(OSError, match=rf"its {file} could not be downloaded .*\(403 Forbid\)"):
        ModelFiles(NAME, False).fetch(print)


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
