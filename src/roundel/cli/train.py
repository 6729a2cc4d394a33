"""`roundel train`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer
from rich import box
from rich.console import Console
from rich.table import Table

from roundel.cli.pretrained import Encoding
from roundel.ops.names import PHASED_PRESETS, PRESETS
from roundel.runs import processes
from roundel.runs.checkpoints import Checkpoints
from roundel.runs.progress import Progress
from roundel.train import results
from roundel.train.arms import BASELINE, Arm
from roundel.train.experiment import DEFAULT_STEPS, Experiment, default_config, read_config
from roundel.train.layout import Layout, Parallel
from roundel.train.loop import History, train_arm
from roundel.train.model import CONTEXT
from roundel.train.text import Corpus, builtin_text, read_text

MOST_WINDOWS = 2**16
_PRESETS = [*PRESETS, *PHASED_PRESETS]
_FORMAT_HELP = (
    f"Repeat it, or separate with commas. A preset ({', '.join(_PRESETS)}; 'all' for each), "
    "weights:FORMAT, any format's name, or my_module:RECIPE. Add @ACCUMULATOR for its sums, "
    "+state8 for 8-bit optimizer state, or +no-shadow."
)


def train(
    text: Annotated[
        Path | None, typer.Argument(help="A text file. Default: Python's language reference.")
    ] = None,
    format: Annotated[
        list[str] | None, typer.Option("--format", "-f", help=_FORMAT_HELP, show_default="hbfp8")
    ] = None,
    steps: Annotated[
        int | None, typer.Option(min=1, help="Steps a format.", show_default=str(DEFAULT_STEPS))
    ] = None,
    config: Annotated[
        Path | None, typer.Option(help="A run recipe in TOML, YAML or JSON, in place of --steps.")
    ] = None,
    batch_size: Annotated[
        int, typer.Option(min=1, max=MOST_WINDOWS, help=f"Windows of {CONTEXT} bytes.")
    ] = 16,
    seed: Annotated[int, typer.Option(min=0, max=2**31 - 1, help="For start, data and noise.")] = 0,
    out: Annotated[Path, typer.Option(help="The folder for results.")] = Path("roundel-train"),
    restart: Annotated[
        bool, typer.Option("--restart", help="Discard an interrupted run's checkpoints.")
    ] = False,
    parallel: Annotated[
        Parallel | None,
        typer.Option(help="Use every device. data splits batches; full, weights and state too."),
    ] = None,
    coordinator: Annotated[
        str | None, typer.Option(help="For several processes: HOST:PORT, where process 0 listens.")
    ] = None,
    process_count: Annotated[
        int | None, typer.Option("--processes", min=1, help="How many processes there are.")
    ] = None,
    process_id: Annotated[int | None, typer.Option(min=0, help="Which one this is.")] = None,
    encoding: Encoding = None,
    statistics: Annotated[
        bool, typer.Option(help="Watch each layer, to plot it and to say where a run diverged.")
    ] = True,
) -> None:
    """Train a small transformer in float32 and in each format, from the same start.

    If it is interrupted, the same command resumes it.
    """
    if config and steps:
        raise ValueError("The config sets the length of the run. Remove --steps, or --config.")
    if encoding and text is None:
        raise ValueError("--encoding is that of a text file. Give one, or remove --encoding.")
    arms = _arms(format or ["hbfp8"])
    notes: list[str] = []
    pieces = builtin_text() if text is None else read_text(text, encoding, notes.append)
    corpus = Corpus.of(pieces, CONTEXT)
    recipe = (
        read_config(config, corpus, batch_size)
        if config
        else default_config(steps or DEFAULT_STEPS)
    )
    experiment = Experiment(corpus, recipe, seed, batch_size)
    if coordinator and process_count and process_id is not None and parallel:
        processes.join(coordinator, process_count, process_id)
        run = {"format": [arm.name for arm in arms], "parallel": parallel, "restart": restart}
        run["statistics"] = statistics
        processes.require_same(experiment.describe() | run)
    elif (coordinator, process_count, process_id) != (None, None, None):
        raise ValueError(
            "Several processes need all of --parallel, --coordinator, --processes and --process-id."
        )
    layout = Layout.of(parallel, batch_size)
    checkpoints = Checkpoints(out, experiment.describe())
    names = [arm.name for arm in arms]
    watched = names if statistics else []

    def prepare() -> None:
        out.mkdir(parents=True, exist_ok=True)
        results.require_free(out, watched)
        checkpoints.require_free(names)
        if restart:
            checkpoints.discard()
        checkpoints.check()
        for note in notes:
            typer.echo(note, err=True)
        if parallel:
            typer.echo(layout.describe(experiment.start), err=True)

    def report() -> None:
        Console(markup=False).print(_table(histories))
        for history in histories:
            if history.culprit:
                typer.echo(f"{history.name} diverged. {history.culprit[1]}")
        results.require_free(out, watched)  # A file may have come during the run.
        results.write_json(out / results.JSON_NAME, experiment, histories, layout)
        results.write_plot(out / results.PLOT_NAME, histories)
        plots = results.write_layers(out, histories if statistics else [])
        checkpoints.discard(names)
        written = out / results.JSON_NAME, out / results.PLOT_NAME, *plots
        typer.echo(f"Wrote {', '.join(map(str, written[:-1]))} and {written[-1]}")

    processes.on_first(prepare)
    try:
        histories = _train_all(
            experiment, layout, arms, checkpoints, config is not None, statistics
        )
    except KeyboardInterrupt:
        typer.echo("Interrupted. The same command resumes from the last checkpoint.", err=True)
        raise typer.Exit(130) from None
    processes.on_first(report)


def _arms(options: Sequence[str]) -> list[Arm]:
    names = [name.strip() for option in options for name in option.split(",")]
    expanded = [each for name in names for each in (_PRESETS if name.lower() == "all" else [name])]
    return list({arm.name: arm for arm in map(Arm.parse, [BASELINE, *expanded])}.values())


def _train_all(
    experiment: Experiment,
    layout: Layout,
    arms: Sequence[Arm],
    checkpoints: Checkpoints,
    show_epochs: bool,
    watched: bool,
) -> list[History]:
    config, progress = experiment.config, Progress(quiet=not processes.is_first())

    def run(number: int, arm: Arm) -> History:
        name = f"{arm.name} ({number} of {len(arms)})"
        progress.step(f"{name}, compiling")

        def show(history: History) -> None:
            epoch = f"{config.epoch_label(history.steps - 1)} " * show_epochs
            status = "diverged" if history.diverged_at else f"loss {history.train_losses[-1]:.3f}"
            progress(f"{name}, {epoch}{status}", history.steps, config.total_steps)

        return train_arm(experiment, arm, checkpoints, show, layout, watched)

    with progress:
        return [run(number, arm) for number, arm in enumerate(arms, 1)]


def _table(histories: Sequence[History]) -> Table:
    table = Table(box=box.SIMPLE_HEAD)
    table.add_column("format", no_wrap=True)
    for heading in "validation loss", "against float32", "ms a step", "state bytes a weight":
        table.add_column(heading, justify="right")
    baseline = histories[0].validation_loss
    for history in histories:
        loss, seconds = history.validation_loss, history.seconds_per_step
        table.add_row(
            history.name,
            f"diverged at step {history.diverged_at}" if loss is None else f"{loss:.4f}",
            f"{loss / baseline - 1:+.2%}" if loss and baseline and history.name != BASELINE else "",
            f"{1e3 * seconds:.1f}" if seconds else "",
            f"{history.state_bytes_per_weight:.2f}",
        )
    return table
