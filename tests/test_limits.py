"""Large and deep input costs little, in a process whose memory and time are capped."""

import gzip
import json
import os
import subprocess
import sys

import pytest

# It runs each line of its argument with so many MiB and CPU seconds to spare, and prints the end.
CHILD = """
import json, pathlib, re, resource, sys, time
import roundel as rd
from roundel.cli import app
from roundel.llm import calibration, calibration_sources, calibration_tables
from roundel.llm.calibration import read_windows
from roundel.train.text import Corpus, read_text

def letters(text, **options):
    assert len(text) < 100_000, "It tokenized more than it needs."
    return {"input_ids": list(text.encode())}

calibration_sources.MOST_AT_ONCE = calibration_tables.MOST_IN_A_ROW = 2**22  # For speed.
calibration.MOST_TOKENS = 2**22
rd.RunConfig(n_epochs="1", init_lr=1)  # JAX starts its threads.
for line, mebibytes in json.loads(sys.argv[1]):
    used = int(re.search(r"VmData:\\s*(\\d+)", open("/proc/self/status").read())[1]) << 10
    resource.setrlimit(resource.RLIMIT_DATA, (used + (mebibytes << 20), -1))
    resource.setrlimit(resource.RLIMIT_CPU, (int(time.process_time()) + 20, -1))
    try:
        print(eval(line), flush=True)
    except Exception as error:
        print(type(error).__name__, error, flush=True)
"""
# Each large buffer is mapped alone, so that a case's need does not depend on what ran before it.
MALLOC = {"MALLOC_MMAP_THRESHOLD_": "65536", "MALLOC_ARENA_MAX": "1"}
WORDS = "some plain words " * 2**16  # A little over 1 MiB.
RUN, READ = "rd.RunConfig.from_file('{}')", "read_windows('{}', letters, {}, 128).shape"
CASES = {
    (RUN.format("aliases.yaml"), 64): "ValueError aliases.yaml: There are more than 100,000 values",
    (RUN.format("merges.yaml"), 64): "ValueError merges.yaml: ",
    (RUN.format("circle.yaml"), 64): "ValueError circle.yaml: The file nests",
    (RUN.format("deep.json"), 64): "ValueError deep.json: The file nests",
    (RUN.format("deep.yaml"), 64): "ValueError deep.yaml: The file nests",
    (RUN.format("deep.toml"), 64): "ValueError deep.toml: The file nests",
    (RUN.format("large.json"), 64): "ValueError large.json: A config may have at most 256 KiB",
    ("rd.RoundingConfig.from_options(['loss=' + '[' * 5000])", 64): "ValueError The value of loss",
    (READ.format("deep.json", 3), 64): "ValueError deep.json nests lists and tables more than 64",
    (READ.format("row.jsonl", 3), 64): "(3, 128)",
    (READ.format("large.txt", 3), 32): "(3, 128)",
    (
        READ.format("large.txt", 10**9),
        64,
    ): "ValueError 1,000,000,000 windows of 128 tokens are over",
    (READ.format("large.txt", None), 32): "ValueError large.txt has over 4,194,304 characters",
    (READ.format("endless.json.gz", 3), 64): "ValueError endless.json.gz has a JSON value of over",
    (READ.format("endless.csv.gz", 3), 64): "ValueError endless.csv.gz has a line of 4,194,304",
    ("len(Corpus.of(read_text(pathlib.Path('large.txt')), 64).train) >> 20", 96): "30",
    ("list(read_text(pathlib.Path('large.json')))", 64): "ValueError The text is held in memory",
    ("app('train --batch-size 1000000000'.split(), standalone_mode=False)", 64): "BadParameter",
}


def write_files(folder):
    def repeated(first, form):
        levels = (f"k{n}: &k{n} " + form % ", ".join([f"*k{n - 1}"] * 9) for n in range(1, 10))
        return "\n".join([f"k0: &k0 {first}", *levels])

    files = {
        "aliases.yaml": repeated("[1]", "[%s]"),
        "merges.yaml": repeated("{a: 1}", "{<<: [%s]}"),
        "circle.yaml": "no_wd_keys: &a [*a]",
        "deep.json": "[" * 5000 + "]" * 5000,
        "deep.yaml": "a: " + "[" * 5000 + "]" * 5000,
        "deep.toml": "a = " + "[" * 5000 + "]" * 5000,
        "row.jsonl": json.dumps({"text": WORDS * 3}),
        "large.txt": WORDS * 32,
        "large.json": "",
    }
    for name, text in files.items():
        (folder / name).write_text(text)
    os.truncate(folder / "large.json", 2**33 + 1)  # It takes no room.
    for name in "endless.json.gz", "endless.csv.gz":  # 1 GiB each, unpacked.
        (folder / name).write_bytes(gzip.compress(b'"') + gzip.compress(WORDS.encode()) * 1000)


@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
def test_input_is_read_or_refused_under_a_cap(tmp_path):
    write_files(tmp_path)
    command = [sys.executable, "-c", CHILD, json.dumps(list(CASES))]
    child = subprocess.run(
        command, cwd=tmp_path, env=os.environ | MALLOC, capture_output=True, text=True, timeout=900
    )
    for path in tmp_path.iterdir():
        path.unlink()
    assert child.returncode == 0, child.stdout + child.stderr
    printed = dict(zip(CASES, child.stdout.splitlines(), strict=True))
    assert not {case: end for case, end in printed.items() if not end.startswith(CASES[case])}
