import gzip
import unicodedata

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from roundel.train import text as text_module
from roundel.train.text import Corpus, builtin_text

TEXT = "Café “crème”\n\n  second line"


def read_text(path, *options):
    return "".join(text_module.read_text(path, *options))


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_files_read_the_same_however_they_were_saved(tmp_path, encoding, newline):
    (tmp_path / "text").write_bytes((TEXT + " \n").replace("\n", newline).encode(encoding))
    assert read_text(tmp_path / "text") == TEXT


def test_a_file_cut_inside_a_letter_is_still_utf8(tmp_path):
    (tmp_path / "text").write_bytes((TEXT + "”").encode()[:-1])
    assert read_text(tmp_path / "text") == TEXT


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "is empty"),
        (b"\xef\xbb\xbf \r\n", "is empty"),
        (gzip.compress(b"abc"), "not text"),
    ],
    ids=["empty", "blank", "gzip"],
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path / "text")


def test_an_accent_after_megabytes_of_ascii_decides_the_encoding(tmp_path):
    text, notes = "plain words\n" * 400_000 + TEXT, []
    (tmp_path / "text").write_bytes(text.encode("cp1252"))
    assert read_text(tmp_path / "text", None, notes.append) == text
    assert "as cp1252, starting 'plain words plain" in notes[0]


@settings(max_examples=100)
@given(st.text("ae\u0301 \n\r\t\x0c", max_size=30), st.integers(1, 9))
def test_the_cuts_between_pieces_change_nothing(tmp_path_factory, text, size):
    path, text = tmp_path_factory.getbasetemp() / "pieces", f"{text}a{text}"
    path.write_bytes(text.encode())
    lines = unicodedata.normalize("NFC", text).splitlines()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_module, "_PIECE", size)
        patch.setattr(text_module, "_OVERLAP", 1)
        assert read_text(path) == "\n".join(map(str.rstrip, lines)).strip("\n")


@pytest.mark.parametrize("length", [90, 99, 1234])
def test_a_tenth_is_held_out_and_never_trained_on(length):
    # Two bytes a letter, and no letter twice.
    corpus = Corpus.of("".join(chr(0x100 + i) for i in range(length)), context=17)
    trained, held = (set(part.tobytes().decode()) for part in (corpus.train, corpus.validation))
    assert not trained & held
    assert len(trained | held) == length
    assert 0.08 < len(held) / length <= 0.1


def test_batches_depend_on_seed_and_step_alone():
    corpus = Corpus.of(builtin_text(), context=64)
    batch = corpus.batch(0, 5, 4)
    assert batch.shape == (4, 65)
    assert all(row.tobytes() in corpus.train.tobytes() for row in batch)
    np.testing.assert_array_equal(corpus.batch(0, 5, 4), batch)
    assert (corpus.batch(1, 5, 4) != batch).any() and (corpus.batch(0, 6, 4) != batch).any()
