"""`roundel quantize --size` beside `llama-quantize` at the same file sizes, scored by llama.cpp.

    python -m benchmarks.gguf_sizes WIKITEXT_FOLDER

Both tools calibrate on the first 128 windows of 256 tokens of valid.txt. The score is the mean KL
divergence from the bf16 file. A step whose result is already in --out is not done again, so the
work can be split with --llama-cpp-only and --mixes. Only a run with all the usual mixes draws the
plot. llama.cpp's programs must be on the PATH.
"""

import argparse
import json
import re
import shutil
import subprocess
import sys
from collections.abc import Mapping
from pathlib import Path
from pydoc_data.topics import topics
from typing import NamedTuple

from matplotlib.figure import Figure

from benchmarks.speed_page import table

MIXES = ("Q2_K", "IQ4_NL", "Q3_K_M", "Q4_K_M")
SAMPLES, SAMPLE_TOKENS, SCORED_TOKENS = 128, 256, 512
TEXTS = {"wikitext": "WikiText-2", "manual": "Python's manual"}
THEIRS, OURS = "llama-quantize", "roundel"


class Score(NamedTuple):
    size: int
    divergence: dict[str, float]
    """On each of `TEXTS`."""


class Comparison:
    """The files of one model, each made when it is first asked for."""

    def __init__(self, model: str, wikitext: Path, home: Path, chunks: int, threads: int) -> None:
        self.model, self.home, self.chunks, self.threads = model, home, chunks, threads
        self.calibration = wikitext / "valid.txt"
        self.texts = {"wikitext": wikitext / "test.txt", "manual": home / "manual.txt"}
        home.mkdir(parents=True, exist_ok=True)
        self.texts["manual"].write_text("\n".join(topics.values()), "utf-8")

    def float_file(self) -> Path:
        return self._roundel("bf16", "--format", "bf16")

    def theirs(self, mix: str) -> Path:
        matrix, file = self.home / "importance.gguf", self.home / f"{mix}.gguf"
        if not matrix.exists():
            command = ["llama-imatrix", "-m", self.float_file(), "-f", self.calibration]
            command += ["-c", SAMPLE_TOKENS, "--chunks", SAMPLES, "-t", self.threads]
            _run(*command, "--no-escape", "-o", _unfinished(matrix))
            _unfinished(matrix).rename(matrix)
        if not file.exists():
            files = self.float_file(), _unfinished(file)
            _run("llama-quantize", "--imatrix", matrix, *files, mix, self.threads)
            _unfinished(file).rename(file)
        return file

    def ours(self, mix: str, preset: str) -> Path:
        """A file that is no larger than the mix's. Mixes within 10% share the smallest one's."""
        sizes = {each: self.theirs(each).stat().st_size for each in {*MIXES, mix}}
        limit, mix = min((size, each) for each, size in sizes.items() if size > 0.9 * sizes[mix])
        options = ["--export", "gguf", "--size", limit, "--preset", preset]
        options += ["--calibration", self.calibration]
        options += ["--samples", SAMPLES, "--seq-len", SAMPLE_TOKENS]
        file = self._roundel(f"roundel-{preset}-{mix}", *options)
        if file.stat().st_size > limit:
            sys.exit(f"{file} is larger than the {limit} bytes that it was given.")
        return file

    def score(self, file: Path) -> Score:
        return Score(file.stat().st_size, {text: self._divergence(file, text) for text in TEXTS})

    def _divergence(self, file: Path, text: str) -> float:
        name = "-".join(file.relative_to(self.home).with_suffix("").parts)
        record = self.home / f"{name}-{text}-{self.chunks}.json"
        # A file that was made again is scored again.
        if not record.exists() or record.stat().st_mtime < file.stat().st_mtime:
            logits = self._float_logits(text)
            log = self._perplexity(file, text, "--kl-divergence-base", logits, "--kl-divergence")
            [(mean, error)] = re.findall(r"Mean +KLD: +(\S+) ± +(\S+)", log)
            record.write_text(json.dumps({"kl": float(mean), "standard_error": float(error)}))
        return json.loads(record.read_text())["kl"]

    def _float_logits(self, text: str) -> Path:
        logits = self.home / f"bf16-{text}-{self.chunks}.logits"
        if not logits.exists():
            self._perplexity(self.float_file(), text, "--kl-divergence-base", _unfinished(logits))
            _unfinished(logits).rename(logits)
        return logits

    def _perplexity(self, file: Path, text: str, *options: object) -> str:
        command = ["llama-perplexity", "-m", file, "-f", self.texts[text], "--no-escape"]
        command += ["-c", SCORED_TOKENS, "--chunks", self.chunks, "-t", self.threads]
        # Repacked types would round the activations too, and the others not.
        return _run(*command, "--no-repack", *options)

    def _roundel(self, name: str, *options: object) -> Path:
        folder = self.home / name
        if not folder.exists():
            command = [sys.executable, "-m", "roundel", "quantize", self.model, "--out", folder]
            subprocess.run([*map(str, [*command, *options])], check=True, stdout=sys.stderr)
        return folder / "model.gguf"


def _unfinished(path: Path) -> Path:
    return path.with_name(f"unfinished-{path.name}")


def _run(*command: object) -> str:
    print(*command, file=sys.stderr, flush=True)
    run = subprocess.run([*map(str, command)], capture_output=True, text=True, errors="replace")
    if run.returncode:
        sys.exit(f"{command[0]} failed:\n{run.stderr[-2000:]}")
    return run.stdout + run.stderr


def as_table(scores: Mapping[str, Mapping[str, Score]]) -> str:
    """A row for each file. Ours also give their divergence as a share of llama-quantize's."""
    rows = []
    for mix, theirs in scores[THEIRS].items():
        for tool in scores:
            size, divergence = scores[tool][mix]
            row = [f"{tool} {mix}" if tool == THEIRS else tool, f"{size / 1e6:.2f}"]
            for text in TEXTS:
                ratio = divergence[text] / theirs.divergence[text]
                row += [f"{divergence[text]:.4f}", "" if tool == THEIRS else f"{ratio:.2f}"]
            rows.append(row)
    headings = [each for title in TEXTS.values() for each in (f"KL on {title}", "ratio")]
    return table(["file", "MB", *headings], rows)


def plot(scores: Mapping[str, Mapping[str, Score]], title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 3.6), layout="constrained")
    panels = figure.subplots(1, len(TEXTS), sharey=True)
    for axes, (text, heading) in zip(panels, TEXTS.items(), strict=True):
        for tool, color in (THEIRS, "tab:gray"), (OURS, "tab:blue"):
            points = sorted((s.size / 1e6, s.divergence[text], m) for m, s in scores[tool].items())
            sizes, divergences, _ = zip(*points, strict=True)
            axes.plot(sizes, divergences, "o-", color=color, label=tool)
            for size, divergence, mix in points if tool == THEIRS else ():
                # IQ4_NL lies in a dip, just left of Q3_K_M.
                offset = (4, -11) if mix == "IQ4_NL" else (5, 3)
                style = {"color": color, "fontsize": "small"}
                axes.annotate(mix, (size, divergence), offset, textcoords="offset points", **style)
        axes.set(title=heading, xlabel="file size, MB", yscale="log")
        axes.margins(x=0.24, y=0.1)
        axes.grid(which="both", alpha=0.3)
    panels[0].set_ylabel("KL divergence from bf16")
    panels[0].yaxis.set_major_formatter("{x:g}")
    panels[0].yaxis.set_minor_formatter(lambda x, _: f"{x:g}" * (f"{x:e}"[0] in "25"))
    panels[0].legend(frameon=False)
    figure.suptitle(title)
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("wikitext", type=Path, help="a folder with valid.txt and test.txt")
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--out", type=Path, default=Path("build/gguf"))
    parser.add_argument("--preset", default="default")
    parser.add_argument("--mixes", nargs="+", type=str.upper, default=MIXES)
    parser.add_argument("--chunks", type=int, default=16, help=f"of {SCORED_TOKENS} tokens")
    parser.add_argument("--threads", type=int, default=2, help="for llama.cpp")
    parser.add_argument("--llama-cpp-only", action="store_true", help="leave our side out")
    parser.add_argument("--plot", type=Path, default=Path("docs/images/kl-by-size.png"))
    args = parser.parse_args()
    if not shutil.which("llama-perplexity"):
        parser.error("llama.cpp is not on the PATH. docs/gguf.md says how to get it.")

    name = Path(args.model).name
    files = Comparison(args.model, args.wikitext, args.out / name, args.chunks, args.threads)
    scores = {THEIRS: {mix: files.score(files.theirs(mix)) for mix in args.mixes}}
    if not args.llama_cpp_only:
        scores[OURS] = {mix: files.score(files.ours(mix, args.preset)) for mix in args.mixes}
    print(as_table(scores))
    if OURS in scores and set(MIXES) <= set(args.mixes):
        plot(scores, name, args.plot)


if __name__ == "__main__":
    main()
