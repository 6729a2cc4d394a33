import pytest

from roundel.runs.progress import Progress, TimeLeft


def test_a_quiet_run_still_warns(capsys):
    with Progress(quiet=True) as progress, pytest.warns(UserWarning, match="^Mind this") as caught:
        progress.note("A remark.")
        progress.note("Warning: Mind this.")
    assert len(caught) == 1 and not capsys.readouterr().err


def test_the_time_left_forgets_compiling_and_earlier_stages():
    time_left = TimeLeft()
    assert time_left(0, 0, 100) is None
    estimates = [time_left(60 + 2 * done, done, 100) for done in range(1, 51)]
    assert set(estimates[:9]) == {None} and estimates[9] == pytest.approx(180)
    assert time_left(200, 0, 10) is None
    assert [time_left(200 + 5 * done, done, 10) for done in (1, 2)] == [None, 40]


def test_a_log_gets_a_plain_line_every_half_minute(capsys):
    seconds = iter(range(100))
    with Progress(clock=lambda: next(seconds)) as progress:
        for done in range(100):
            progress("Tuning", done, 100)
    assert capsys.readouterr().err.splitlines() == [
        "Tuning: 0%",
        "Tuning: 30%, 0:01:10 left",
        "Tuning: 60%, 0:00:40 left",
        "Tuning: 90%, 0:00:10 left",
    ]
