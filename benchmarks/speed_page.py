"""Write the tables and the plot of docs/benchmarks.md from the two files of one `make bench`."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple, TypeAlias

import typer
from matplotlib.figure import Figure

from benchmarks.quantizers import ragged_shape

Run: TypeAlias = Mapping[str, Any]
Rivals: TypeAlias = Mapping[str, Any]

_OURS = ("limit", "nearest", "stochastic")
_RUN_TWICE = ("quantizers", "steps")
_ABOUT_TEN = 12
_STEP_NAMES = {("Adam step", "limit"): "optax.adam", ("whole step", "limit"): "float32 in JAX"}


class Target(NamedTuple):
    work: str
    part: str
    ratio: Callable[[str, Rivals], float | None]
    """For one piece of the part's work; None where the target says nothing of it."""
    bound: float
    aim: float | None = None
    at_least: bool = False
    needs_bfloat16: bool = False

    @property
    def stated(self) -> str:
        return f"at {'least' if self.at_least else 'most'} {self.bound}"

    def measured(self, run: Run) -> str:
        """The range of the ratios, and whether the worst of them is within the bound."""
        ratios = {work: self.ratio(work, rivals) for work, rivals in run.get(self.part, {}).items()}
        found = {work: ratio for work, ratio in ratios.items() if ratio is not None}
        if not found:
            return "not measured"
        span = " to ".join(dict.fromkeys(f"{pick(found.values()):.2f}" for pick in (min, max)))
        if self.needs_bfloat16 and not run["environment"]["bfloat16_units"]:
            return f"{span}: no bfloat16 units, so the target does not apply"
        sign = -1 if self.at_least else 1
        missed = [f"`{work}`" for work, ratio in found.items() if sign * ratio > sign * self.bound]
        if not missed:
            return f"{span}: met"
        return f"{span}: **missed**" + (f" for {', '.join(missed)}" if len(found) > 1 else "")


def _over(top: str, bottom: str, figure: str = "least") -> Callable[[str, Rivals], float | None]:
    return lambda _, rivals: rivals[top][figure] / rivals[bottom][figure] if top in rivals else None


def _compiling(top: str, only: str | None = None) -> Callable[[str, Rivals], float | None]:
    """A first call also runs the program once, so a later call's time is taken off."""

    def ratio(work: str, rivals: Rivals) -> float | None:
        if top not in rivals or only not in (None, work):
            return None
        own, limit = (rivals[by]["first_call"] - rivals[by]["least"] for by in (top, "limit"))
        return own / limit

    return ratio


def _slower_rounding(_: str, rivals: Rivals) -> float:
    return max(rivals[name]["least"] for name in _OURS[1:]) / rivals["limit"]["least"]


def _speed_up(_: str, rivals: Rivals) -> float | None:
    times = _peer_times(rivals, compiled=True).values()
    return min(times) / rivals["nearest"]["least"] if times else None


def _growth(figure: str) -> Callable[[str, Rivals], float | None]:
    ratio = _over("tenfold", "once", figure)
    return lambda work, rivals: None if work == "multiply" else ratio(work, rivals)


TARGETS = (
    Target("each quantizer over one multiply", "quantizers", _slower_rounding, 3, 1.5),
    Target(
        "nearest rounding of a ragged array over one multiply",
        "ragged",
        _over("nearest", "limit"),
        3,
        1.5,
    ),
    Target("stochastic over nearest", "quantizers", _over("stochastic", "nearest"), 1.25, 1),
    Target(
        "`with_shadow(adam)` over `optax.adam`", "steps", _over("with_shadow", "limit"), 2.5, 1.3
    ),
    Target("whole HBFP8 step over float32", "steps", _over("HBFP8", "limit"), 1, 0.6, False, True),
    Target(
        "the README's chain over `optax.adam`",
        "steps",
        _over("bfp_shadow and narrow_params", "limit"),
        2,
    ),
    Target(
        "compiling `with_shadow` on 300 leaves, over Adam",
        "leaves",
        _compiling("with_shadow", "300"),
        3,
    ),
    Target("compiling the HBFP8 step, over float32", "steps", _compiling("HBFP8"), 3),
    Target(
        "compiling a 30-layer model's HBFP8 gradient, over float32", "deep", _compiling("HBFP8"), 3
    ),
    Target("speed-up over the fastest compiled peer", "quantizers", _speed_up, 1, 2, True),
    Target("time at ten times the size", "growth", _growth("least"), _ABOUT_TEN),
    Target("peak memory at ten times the size", "growth", _growth("peak_mib"), _ABOUT_TEN),
)


def sections(reused: Run, default: Run) -> dict[str, str]:
    """The text for each marked place of the page."""
    return {
        "setting": _setting(reused, default),
        "targets": table(
            ("ratio", "target", "aim", "reused pages", "default allocator"),
            (
                (t.work, t.stated, t.aim or "", t.measured(reused), t.measured(default))
                for t in TARGETS
            ),
        ),
        "quantizers": _quantizers(reused),
        "quantizers, default allocator": _quantizers(default),
        "steps": _steps(reused, default),
        "shapes": _shapes(reused),
        "codes": table(
            ("format", "multiply", "`encode`", "`decode`"),
            ((f"`{f}`", *map(_ms, rivals.values())) for f, rivals in reused["codes"].items()),
        ),
        "leaves": table(
            ("leaves", "by", "step", "first call, s", "peak, MiB"),
            (
                (leaves, _step_name("Adam step", name), _ms(timing), *_costs(timing))
                for leaves, rivals in reused["leaves"].items()
                for name, timing in rivals.items()
            ),
        ),
    }


def _setting(run: Run, default: Run) -> str:
    facts = run["environment"]
    host = f"{facts['cores']} cores ({facts['machine']})"
    device = host if facts["platform"] == "cpu" else f"one {facts['device']}"
    units = "with" if facts["bfloat16_units"] else "without"
    versions = ", ".join(" ".join(pair) for pair in facts["versions"].items())
    absent = {
        f"- `{work}` has no figure for {name}: `{reason}`"
        for part in _RUN_TWICE
        for work, rivals in run[part].items()
        for name, reason in rivals.items()
        if isinstance(reason, str)
    }
    if lacking := [w for part in _RUN_TWICE for w in run[part] if w not in default[part]]:
        absent.add(f"- Not measured with the default allocator: `{'`, `'.join(lacking)}`.")
    lines = [
        f"These figures are from {device}, {units} bfloat16 units; {versions}.",
        "The array is {0} × {0} float32, and the ragged one {1} × {2}.".format(
            run["side"], *ragged_shape(run["side"])
        ),
    ]
    return "\n".join(lines + [""] * bool(absent) + sorted(absent))


def _quantizers(run: Run) -> str:
    def row(format: str, rivals: Rivals) -> Iterable[str]:
        def peers(compiled: bool) -> str:
            names = [name.removesuffix(", compiled") for name in _peer_times(rivals, compiled)]
            suffixes = [", compiled"] if compiled else ["", ", stochastic"]
            return "; ".join(f"{name} {pair(name + end for end in suffixes)}" for name in names)

        def pair(names: Iterable[str]) -> str:
            return " / ".join(_ms(rivals[name]) for name in names if name in rivals)

        over = " / ".join(f"{_over(name, 'limit')(format, rivals):.2f}" for name in _OURS[1:])
        speed_up = _speed_up(format, rivals)
        ours = f"`{format}`", _ms(rivals["limit"]), pair(_OURS[1:]), over
        return *ours, peers(True), f"{speed_up:.2f}" if speed_up else "", peers(False)

    header = "format", "multiply", "roundel", "ratio", "compiled peers", "speed-up", "eager peers"
    return table(header, (row(*item) for item in run["quantizers"].items()))


def _steps(reused: Run, default: Run) -> str:
    def row(work: str, name: str, timing: Any) -> Iterable[str]:
        other = default["steps"].get(work, {}).get(name, "absent")
        return work, _step_name(work, name), _ms(timing), _ms(other), *_costs(timing)

    rows = (row(work, *item) for work, each in reused["steps"].items() for item in each.items())
    header = "work", "by", "reused pages", "default allocator", "first call, s", "peak, MiB"
    return table(header, rows)


def _shapes(run: Run) -> str:
    def row(work: str, sizes: Rivals) -> Iterable[str]:
        ragged = run["ragged"].get(work)
        over = f"{_over('nearest', 'limit')(work, ragged):.2f}" if ragged else ""
        first = run["quantizers"].get(work, {}).get("nearest", sizes["once"])
        tenfold = (f"{_over('tenfold', 'once', f)(work, sizes):.1f}" for f in ("least", "peak_mib"))
        return f"`{work}`", *_costs(first), over, *tenfold

    header = ["work", "first call, s", "peak, MiB", "ragged, in multiplies"]
    header += ["time at ten times the rows", "memory at ten times"]
    return table(header, (row(*item) for item in run["growth"].items()))


def _peer_times(rivals: Rivals, compiled: bool) -> dict[str, float]:
    """The peers that ran and round to nearest."""
    return {
        name: timing["least"]
        for name, timing in rivals.items()
        if name not in _OURS and "stochastic" not in name
        if ("compiled" in name) == compiled and not isinstance(timing, str)
    }


def _step_name(work: str, name: str) -> str:
    return _STEP_NAMES.get((work, name), name)


def _ms(timing: Any) -> str:
    if isinstance(timing, str):
        return "not measured"
    least = timing["least"]
    return f"{least:.0f}" if least >= 100 else f"{least:.1f}" if least >= 1 else f"{least:.3f}"


def _costs(timing: Any) -> tuple[str, str]:
    if isinstance(timing, str) or timing["peak_mib"] is None:
        return "", ""
    return f"{timing['first_call'] / 1e3:.1f}", f"{timing['peak_mib']:.0f}"


def table(header: Iterable[str], rows: Iterable[Iterable[Any]]) -> str:
    names = list(header)
    lines = ["| " + " | ".join(map(str, cells)) + " |" for cells in (names, *rows)]
    return "\n".join([lines[0], "|---" * len(names) + "|", *lines[1:]])


def filled(page: str, texts: Mapping[str, str]) -> str:
    """`page` with each text between the lines `<!-- its name -->` and `<!-- end -->`."""
    for name, text in texts.items():
        place = re.search(rf"<!-- {name} -->\n(.*?)<!-- end -->", page, re.DOTALL)
        if not place:
            raise ValueError(f"The page lacks <!-- {name} --> and <!-- end -->. Put them back.")
        page = f"{page[: place.start(1)]}\n{text}\n\n{page[place.end(1) :]}"
    return page


def plot(run: Run, path: Path) -> None:
    def fastest(rivals: Rivals, compiled: bool) -> float:
        return min(_peer_times(rivals, compiled).values(), default=float("nan"))

    series: dict[tuple[str, str], Callable[[Rivals], float]] = {
        ("roundel, nearest", "o"): lambda rivals: rivals["nearest"]["least"],
        ("roundel, stochastic", "x"): lambda rivals: rivals["stochastic"]["least"],
        ("fastest compiled peer", "d"): lambda rivals: fastest(rivals, True),
        ("fastest eager peer", "s"): lambda rivals: fastest(rivals, False),
    }
    figure, formats = Figure(figsize=(8, 4), layout="constrained"), run["quantizers"]
    axes = figure.subplots()
    for (label, marker), time in series.items():
        ratios = [time(rivals) / rivals["limit"]["least"] for rivals in formats.values()]
        axes.plot(ratios, list(formats), marker, label=label)
    axes.axvline(TARGETS[0].bound, color="grey", linestyle="--", label="target")
    axes.set(xscale="log", xlabel="time, in multiplies over the array")
    axes.xaxis.set_major_formatter("{x:g}")
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.3)
    figure.legend(loc="outside upper center", ncols=5, frameon=False, fontsize="small")
    path.parent.mkdir(exist_ok=True)
    figure.savefig(path, dpi=100)


def main(reused: Path, default: Path, page: Path = Path("docs/benchmarks.md")) -> None:
    runs = [json.loads(path.read_text()) for path in (reused, default)]
    texts = sections(*runs)
    page.write_text(filled(page.read_text(encoding="utf-8"), texts), encoding="utf-8")
    plot(runs[0], page.parent / "images" / "speed.png")
    print(texts["targets"])


if __name__ == "__main__":
    typer.run(main)
