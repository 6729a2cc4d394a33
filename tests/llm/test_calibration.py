import bz2
import csv
import gzip
import io
import json
import lzma
import unicodedata

import datasets
import numpy as np
import pandas
import pyarrow
import pyarrow.parquet
import pytest
import safetensors.numpy
from hypothesis import given
from hypothesis import strategies as st

from roundel.llm.calibration import read_windows
from roundel.train.text import builtin_text
from tests.export.models import tokenizer

TEXTS = [
    "Plain words, with a comma; and more.",
    'She said "naïve café"\nand left.',
    "The third one.",
]
CHAT = [{"role": "user", "content": "Why?"}, {"role": "assistant", "content": "Because."}]
IDS = np.arange(10, 22).reshape(3, 4)


@pytest.fixture(scope="module")
def words():
    return tokenizer()


@pytest.fixture
def read(tmp_path, words):
    def read(name, content, **options):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return tokens_of(tmp_path / name, words, **options)

    return read


@pytest.fixture
def offline(monkeypatch, tmp_path):
    monkeypatch.setattr(datasets.config, "HF_HUB_OFFLINE", True)
    monkeypatch.setattr(datasets.config, "HF_DATASETS_CACHE", tmp_path / "cache")


def tokens_of(source, words, **options):
    return read_windows(source, words, None, 1, **options).ravel().tolist()


def packed(words, texts=TEXTS):
    return [token for text in texts for token in [*words(text).input_ids, words.eos_token_id]]


def lines(rows):
    return "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in rows)


def table(rows, **dialect):
    file = io.StringIO()
    csv.writer(file, **dialect).writerows(rows)
    return file.getvalue()


def saved(save, *arrays, **named):
    file = io.BytesIO()
    save(file, *arrays, **named)
    return file.getvalue()


@pytest.mark.parametrize("kind", ["gpt-2", "sentencepiece"])
def test_plain_text_gives_the_first_windows_of_the_whole_without_reading_it(tmp_path, kind):
    words, text = tokenizer(kind), " \n = Title = \n \n" + builtin_text()[:60_000]
    (tmp_path / "a.txt").write_bytes(text.encode())
    whole, sizes = words(text, add_special_tokens=False).input_ids, []

    def spy(text, **options):
        sizes.append(len(text))
        return words(text, **options)

    windows = read_windows(tmp_path / "a.txt", spy, 7, 100)
    assert (
        windows.dtype == np.int32 and windows.tolist() == np.reshape(whole[:700], (7, 100)).tolist()
    )
    assert sum(sizes) < len(text) / 4


def test_long_tokens_make_it_read_further(tmp_path):
    def by_word(text, **options):
        return {"input_ids": [len(word) for word in text.split()]}

    (tmp_path / "a.txt").write_text(("x" * 50 + " ") * 9000)
    assert (read_windows(tmp_path / "a.txt", by_word, 30, 100) == np.full((30, 100), 50)).all()


@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"]
)
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_encodings_and_line_ends(read, words, encoding, newline):
    def as_saved(text):
        return text.replace("\n", newline).encode(encoding)

    assert read("a.txt", as_saved("\n".join(TEXTS))) == words("\n".join(TEXTS)).input_ids
    assert read("a.jsonl", as_saved(lines({"text": text} for text in TEXTS))) == packed(words)
    rows = table([["id", "text"], *enumerate(TEXTS)], lineterminator="\n")
    assert read("a.csv", as_saved(rows)) == packed(words)


ROWS = [{"id": f"n{index}", "text": text} for index, text in enumerate(TEXTS)]
NUMBERED = [["id", "text"], *enumerate(TEXTS)]
FILES = {
    "blank.jsonl": "\n"
    + lines([ROWS[0], {"text": " "}, {"text": None}, {}, None, *ROWS[1:]])
    + " \n",
    "strings.jsonl": lines(TEXTS),
    "other-name.jsonl": lines({"id": "a", "review": text, "stars": 3} for text in TEXTS),
    "lines.json": lines(ROWS),
    "lines.txt": lines(ROWS),
    "pretty.jsonl": "\n".join(json.dumps(row, indent=2) for row in ROWS),
    "array.json": json.dumps(ROWS, indent=2),
    "strings.json": json.dumps(TEXTS),
    "wrapped.json": json.dumps({"version": 1, "data": ROWS}),
    "columns.json": json.dumps({"id": [1, 2, 3], "Text": TEXTS}),
    "a.JSONL.gz": gzip.compress(lines(ROWS).encode()),
    "a.csv.bz2": bz2.compress(table(NUMBERED).encode()),
    "a.json.xz": lzma.compress(json.dumps(ROWS).encode()),
    "a.jsonl.zst": pyarrow.compress(lines(ROWS).encode(), "zstd", asbytes=True),
    **{
        f"pandas-{orient}.json": pandas.DataFrame(ROWS).to_json(orient=orient)
        for orient in ("columns", "split", "index", "table", "records")
    },
    "pandas-other-name.json": pandas.DataFrame({"review": TEXTS, "stars": 3}).to_json(),
    "types.csv": table(
        [["id", "type", "body"], *zip("abc", ["x", "text", "y"], TEXTS, strict=True)]
    ),
    "padded-title.csv": table([["Export", ""], ["id", "review"], *NUMBERED[1:]]),
    "labels.jsonl": lines({"kind": "résumé", "review": text} for text in TEXTS),
    "wide-title.csv": table([["Source", "us"], *NUMBERED]),
    "a.tsv": table(NUMBERED, delimiter="\t"),
    "semicolons.csv": table(NUMBERED, delimiter=";"),
    "hint.csv": "sep=|\n" + table(NUMBERED, delimiter="|"),
    "titled.csv": table([["My data", ""], [], [" ID", " Text "], *NUMBERED[1:], ["", ""]]),
    "joined.csv": table([*NUMBERED[:2], NUMBERED[0], *NUMBERED[2:]]),
    "other-name.csv": table([["id", "review"], *NUMBERED[1:]], delimiter=";"),
    "remarks.csv": "# Source: us\n# Rows: 3\n" + table([["id", "review"], *NUMBERED[1:]]),
    "loose-accents.jsonl": unicodedata.normalize("NFD", lines(ROWS)),
    "no-header.csv": table(NUMBERED[1:]),
    "one-column.csv": table([[text] for text in TEXTS]),
    "unquoted.csv": f"text\n{TEXTS[0]}\n" + table([[text] for text in TEXTS[1:]]),
}


@pytest.mark.parametrize("name", FILES)
def test_samples_are_packed_however_they_are_saved(read, words, name):
    assert read(name, FILES[name]) == packed(words)


def test_quotes_in_a_tsv_that_quotes_nothing(read, words):
    texts = ['"Stop, she said.', '"Why" he asked.']
    assert read("a.tsv", "id\ttext\n" + "".join(f"1\t{t}\n" for t in texts)) == packed(words, texts)


def test_columns(read, words):
    rows = lines([{"title": "A title", "body": "A body"}])
    with pytest.raises(ValueError, match="several columns that may hold its text: title, body"):
        read("a.jsonl", rows)
    assert read("a.jsonl", rows, column="body") == packed(words, ["A body"])
    assert read("a.jsonl", rows, column="body,title") == packed(words, ["A body\n\nA title"])
    alpaca = lines([{"output": "Three.", "instruction": "Count.", "input": ""}])
    assert read("a.jsonl", alpaca) == packed(words, ["Count.\n\nThree."])


def test_rows_may_change_their_kind_at_any_point(words):
    rows = [{"review": "Some words."}] * 150 + [{"text": "More."}] * 150 + [{"messages": CHAT}]
    texts = ["Some words."] * 150 + ["More."] * 150 + ["Why?\n\nBecause."]
    assert tokens_of(rows, words) == packed(words, texts)
    pairs = [{"prompt": "A", "output": "B"}, {"instruction": "C"}, {"prompt": "D", "response": "E"}]
    assert tokens_of(pairs, words) == packed(words, ["A\n\nB", "C", "D\n\nE"])


def test_it_says_what_it_read_and_what_it_left_out(read, words):
    rows, notes = (
        lines([{"content": "статья", "body": text} for text in ("Раз два три", "И ещё")]),
        [],
    )
    tokens = read("a.jsonl", rows.encode("cp866"), encoding="cp866", notify=notes.append)
    assert tokens == packed(words, ["статья"] * 2)
    assert notes[0].startswith("Read 2 samples of ")
    assert "as cp866, from the column content, starting 'статья'. The text in body is" in notes[0]
    with pytest.warns(UserWarning, match="body is left out"):
        read("a.jsonl", rows)
    with pytest.raises(ValueError, match="no text file, so it has no encoding"):
        read("a.npy", saved(np.save, IDS), encoding="gbk")


@pytest.mark.parametrize("as_chat", [False, True])
def test_a_long_sample_gives_its_first_tokens(as_chat):
    words, text = tokenizer(), builtin_text()[:40_000].strip()
    words.chat_template = "{{ messages[0].content }}"
    sample = [{"role": "user", "content": text}] if as_chat else text
    assert read_windows([sample], words, 3, 50).ravel().tolist() == words(text).input_ids[:150]


def test_chats_go_through_the_template_with_no_second_start_token(tmp_path, words):
    chatty = tokenizer("llama-bpe")
    chatty.chat_template = "<s>{% for m in messages %}{{ m.role }}: {{ m.content }}</s>{% endfor %}"
    expected = chatty("user: Why?</s>assistant: Because.</s>").input_ids
    shared = [{"from": "human", "value": "Why?"}, {"from": "gpt", "value": "Because."}]
    parts = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in CHAT]
    halves = {"prompt": CHAT[:1], "completion": CHAT[1:]}
    rows = [{"messages": CHAT}, {"conversations": shared}, CHAT, {"messages": parts}, halves]
    assert tokens_of(rows, chatty) == expected * 5
    (tmp_path / "a.csv").write_text(table([["messages"], [json.dumps(CHAT)], [repr(CHAT)]]))
    assert tokens_of(tmp_path / "a.csv", chatty) == expected * 2
    assert tokens_of([CHAT], words) == packed(words, ["Why?\n\nBecause."])
    chatty.chat_template = "{{ raise_exception('Roles must alternate') }}"
    with pytest.raises(ValueError, match=r"\(user, assistant\).*Roles must alternate"):
        tokens_of([CHAT], chatty)


PADDED = {
    "input_ids": np.pad(IDS, [(0, 0), (1, 2)]),
    "attention_mask": np.pad(IDS**0, [(0, 0), (1, 2)]),
}
ARRAYS = {
    "rows.npy": saved(np.save, IDS),
    "flat.npy": saved(np.save, IDS.ravel().astype(">u2")),
    "batches.npy": saved(np.save, IDS[:, None]),
    "unnamed.npz": saved(np.savez, IDS),
    "masked.npz": saved(np.savez_compressed, **PADDED),
    "masked.safetensors": safetensors.numpy.save(PADDED),
    "flat.json": json.dumps(IDS.ravel().tolist()),
    "ragged.json": json.dumps([[10], [], list(range(11, 22))]),
    "masked.jsonl": lines(
        {key: rows[i].tolist() for key, rows in PADDED.items()} for i in range(3)
    ),
    "ids.csv": table([["input_ids"], [IDS[0]], *([row.tolist()] for row in IDS[1:])]),
}


@pytest.mark.parametrize("name", ARRAYS)
def test_token_ids(read, name):
    assert read(name, ARRAYS[name]) == IDS.ravel().tolist()


def test_padding_without_a_mask_is_dropped(words):
    rows = np.array([[7, 8, 2, 2, 2], [2, 2, 2, 9, 9], [2, 2, 2, 2, 2], [2, 5, 2, 6, 2]])
    assert tokens_of(rows, words) == [7, 8, 2, 9, 9, 2, 5, 2, 6, 2]


@given(st.lists(st.lists(st.integers(0, 99), max_size=9)), st.integers(1, 5), st.integers(1, 5))
def test_windows_are_the_first_tokens_in_order(rows, count, length):
    flat = [token for row in rows for token in row]
    found = min(count, len(flat) // length)
    windows = read_windows(iter(rows), None, count, length, at_least=0)
    assert windows.shape == (found, length) and windows.ravel().tolist() == flat[: found * length]
    if found < count:
        with pytest.raises(ValueError, match=f"{found} windows of {length}, and {count} are"):
            read_windows(rows, None, count, length)


def test_parquet_and_data_set_folders(tmp_path, words, offline):
    (tmp_path / "set").mkdir()
    for split, rows in {"train": ROWS, "test": ROWS[:1]}.items():
        pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / f"{split}.parquet")
        (tmp_path / "set" / f"{split}.jsonl").write_text(lines(rows), "utf-8")
    datasets.Dataset.from_list(ROWS).save_to_disk(tmp_path / "saved")
    for source in ("train.parquet", "set", "saved"):
        assert tokens_of(tmp_path / source, words) == packed(words)
    assert tokens_of(f"{tmp_path}/set:test", words) == packed(words, TEXTS[:1])
    with pytest.raises(ValueError, match=r"no config or split 'dev'\. Its splits are train, test"):
        tokens_of(f"{tmp_path}/set:dev", words)


@pytest.mark.parametrize(
    ("suffix", "config", "split"),
    [("", None, "train"), (":en", "en", "train"), (":dev", None, "dev"), (":en:dev", "en", "dev")],
)
def test_a_hub_data_set_is_streamed(monkeypatch, words, suffix, config, split):
    def load_dataset(name, config, *, streaming):
        assert streaming
        endless = {
            s: iter(lambda s=s: {"text": f"{name} {config} {s}"}, None) for s in ("dev", "train")
        }
        return endless

    monkeypatch.setattr(datasets, "load_dataset", load_dataset)
    monkeypatch.setattr(datasets, "get_dataset_config_names", lambda name: ["en", "fr"])
    expected = packed(words, [f"owner/set-2.5 {config} {split}"])
    windows = read_windows(f"owner/set-2.5{suffix}", words, 3, len(expected))
    assert windows.tolist() == [expected] * 3


@pytest.mark.parametrize(
    ("name", "content", "column", "message"),
    [
        ("a.txt", "", None, "0 tokens, which make 0 windows"),
        ("a.txt", "words", "text", "plain text, with no column"),
        ("a.bin", IDS.tobytes(), None, "not text"),
        ("a.pt", b"", None, "pickle"),
        ("a.npy", saved(np.save, np.array([[1], [2, 3]], object)), None, "pickled objects"),
        ("a.npy", saved(np.save, IDS / 2), None, "type float64"),
        ("a.npy", saved(np.save, IDS * 1000), None, "token id 10000"),
        ("a.json", "[[5, -100]]", None, "token id -100"),
        ("a.npz", saved(np.savez, a=IDS, b=IDS), None, "several columns"),
        ("a.safetensors", b"cut", None, "Cannot read"),
        ("a.txt.gz", gzip.compress(b"some words")[:-9], None, "Cannot read"),
        ("a.jsonl", lines(ROWS) + "\n{'text': 1}\n" + lines(ROWS), None, "JSON at line 5"),
        ("a.jsonl", lines(ROWS) + '{"text": "cut', None, "JSON at line 4"),
        ("a.jsonl", lines(ROWS), "body", "no column 'body'. Its columns are id, text"),
        ("a.csv", "id,stars\n1,5\n", None, "no column of text"),
        ("a.csv", "id,text\n1,fine\n2,not, quoted\n", None, "3 cells in line 3"),
        ("a.csv", 'id,text\n1,fine\n2,"open\n' + "3,some words\n" * 300, None, "quote in line 3"),
        ("a.csv", 'id,text\n1,"open\n2,some words\n3,"quoted"\n', None, "quote in line 2"),
        ("a.jsonl", lines([{"tokens": ["The", "river"], "tags": [0, 3]}]), None, "tokens, tags"),
        ("a.json", "[" * 65 + "1" + "]" * 65, None, "more than 64 deep"),
        ("a.jsonl.zst", b"not packed", None, "Cannot read"),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 25 else "",
)
def test_bad_files_are_refused_with_the_cause(read, name, content, column, message):
    with pytest.raises(ValueError, match=message):
        read(name, content, column=column)


@pytest.mark.parametrize("name", ["valid.txt", "data/valid.jsonl", "./notes", "a/b/c"])
def test_a_missing_file_is_not_taken_for_a_data_set(words, offline, name):
    with pytest.raises(ValueError, match="There is no file"):
        tokens_of(name, words)


def test_each_window_of_text_opens_with_the_token_that_its_tokenizer_adds(tmp_path, words):
    opening, text = tokenizer("llama-bpe"), " ".join(TEXTS)
    (tmp_path / "a.txt").write_text(text)
    ids = np.reshape(opening(text, add_special_tokens=False).input_ids[:12], (3, 4))
    expected = [[opening.bos_token_id, *row[1:]] for row in ids]
    assert read_windows(tmp_path / "a.txt", opening, 3, 4).tolist() == expected
    assert set(read_windows(TEXTS, opening, 3, 4)[:, 0]) == {opening.bos_token_id}
    assert read_windows(ids, opening, 3, 4).tolist() == ids.tolist()
    assert words.bos_token_id not in read_windows(tmp_path / "a.txt", words, 3, 4)


def test_a_chat_does_not_depend_on_the_day():
    chatty = tokenizer()
    chatty.chat_template = "{{ strftime_now('%d %b %Y') }}"
    assert chatty.decode(tokens_of([CHAT], chatty)) == "01 Jan 2025"
