"""Text that a model writes, against sampling from transformers' logits with no cache."""

import numpy as np
import pytest
import torch

from tests.bridge.pretrained import tiny
from torch_bridge.pretrained import writing
from torch_bridge.pretrained.source import Source

LENGTH, SEED = 8, 5


def write(source, count=2, store=None, **options):
    store = {} if store is None else store
    return writing.write_windows(source, count, LENGTH, SEED, store, lambda *_: None, **options)


def draws(row):
    return np.random.default_rng([SEED, row]).random(LENGTH + 1)


def cumulative(model, tokens):
    """The distribution function of the token after each of these."""
    return torch.tensor(tiny.logits(model, [tokens])[0]).double().softmax(-1).cumsum(-1).numpy()


def continued(model, tokens, row):
    for draw in draws(row)[len(tokens) :]:
        tokens = [*tokens, int((cumulative(model, tokens)[-1] < draw).sum())]
    return tokens


@pytest.mark.parametrize(
    "family", ["gemma3", "gpt2", "opt", "neox", "gpt-oss", "lfm2", "qwen3-next", "qwen2.5-vl"]
)
def test_the_model_writes_what_it_would_sample_without_a_cache(family, tmp_path):
    source = Source(tiny.save(tmp_path, family, torch.float32))
    windows, model = write(source), tiny.load(tmp_path)
    assert all(x.is_meta for x in source.model.parameters())
    for row, window in enumerate(windows):
        assert window.tolist() == continued(model, [0], row)[row : row + LENGTH]


def test_the_first_windows_continue_their_prompts(tmp_path):
    source, prompts = Source(tiny.save(tmp_path, dtype=torch.float32)), [[7, 8, 9], [4, 5, 6]]
    windows, model = write(source, 3, prompts=np.array(prompts)), tiny.load(tmp_path)
    for row, start in enumerate([*prompts, [0]]):
        assert windows[row].tolist() == continued(model, start, row)[:LENGTH]
    for bad in np.zeros((4, 2), int), np.zeros((1, 9), int), [3], [[0.5]], [[tiny.VOCABULARY]]:
        with pytest.raises(ValueError, match="The prompts"):
            write(source, 3, prompts=bad)


def test_in_bfloat16_each_token_is_near_its_draw(llama, monkeypatch):
    monkeypatch.setattr(writing, "_multiplies_bfloat16", lambda: True)
    (window,) = write(Source(llama), 1)
    reached = cumulative(tiny.load(llama), window[:-1].tolist())
    places, drawn = np.arange(LENGTH - 1), draws(0)[1:LENGTH]
    assert (reached[places, window[1:]] > drawn - 0.01).all()
    assert (reached[places, window[1:] - 1] < drawn + 0.01).all()


@pytest.mark.parametrize("batch_bytes", [1, 2**30])
def test_only_lost_pieces_are_stored_again_and_they_are_the_same(llama, monkeypatch, batch_bytes):
    monkeypatch.setattr(writing, "_BATCH_TOKENS", 2 * LENGTH)
    monkeypatch.setitem(writing._BATCH_BYTES, "cpu", batch_bytes)
    source, store = Source(llama), {}
    whole = write(source, 5, store)
    assert len(np.unique(whole, axis=0)) == 5
    del store["text-1"]
    kept = dict(store)
    np.testing.assert_array_equal(write(source, 5, store), whole)
    assert len(store) == 3 and all(store[key] is piece for key, piece in kept.items())


def test_a_model_that_overflows_is_reported(tmp_path):
    model = tiny.build("llama")
    model.model.norm.weight.data *= torch.inf
    model.save_pretrained(tmp_path)
    with pytest.raises(ValueError, match="cannot write text here: it gives NaN or infinity"):
        write(Source(tmp_path))


def test_more_windows_go_on_from_pieces_of_the_samples_or_start_freely(llama):
    samples = np.arange(1, 129, dtype=np.int32).reshape(4, 32)
    windows = writing.write_more(Source(llama), samples, 8, SEED, {}, lambda *_: None)
    is_piece = (np.diff(windows[:, :4]) % 128 == 1).all(1)
    assert windows.shape == (8, 32) and is_piece.tolist() == [True] * 6 + [False] * 2
    assert len(np.unique(windows, axis=0)) == 8
