"""One error for everything that is missing, extra or misshapen."""

from collections.abc import Mapping, Sequence


def raise_mismatches(
    subject: str,
    expected: Mapping[str, Sequence[int]],
    given: Mapping[str, Sequence[int]],
    *,
    others: Sequence[str] = (),
    hint: str = "",
) -> None:
    """Raise a ValueError that lists each difference between two sets of named shapes, if any."""
    problems = [f"missing: {name}" for name in expected if name not in given]
    problems += [f"extra: {name}" for name in given if name not in expected]
    problems += [
        f"misshapen: {name} is {tuple(given[name])}, not {tuple(shape)}"
        for name, shape in expected.items()
        if name in given and tuple(given[name]) != tuple(shape)
    ]
    if problems or others:
        lines = [f"{subject}:", *(f"  {line}" for line in [*problems, *others]), hint]
        raise ValueError("\n".join(lines).rstrip())
