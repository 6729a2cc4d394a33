import gzip

import numpy as np
import pytest

from roundel.train.text import Corpus, builtin_text, read_text

TEXT = "Café “crème”\n\n  second line"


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
        (gzip.compress(b"abc"), "not plain text"),
    ],
    ids=["empty", "blank", "gzip"],
)
def test_bad_files(tmp_path, content, message):
    (tmp_path / "text").write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read_text(tmp_path / "text")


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
