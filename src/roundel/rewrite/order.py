"""When each site runs: enough to say which of a step's arrays came first."""

import numpy as np

from roundel.ops.bilinear import FORWARD
from roundel.rewrite.outline import Plan
from roundel.rewrite.sites import Site


def array_times(plan: Plan) -> dict[int, np.ndarray]:
    """For each site's number, integers [*site.loops, pass, place] that rise as the step goes on."""
    starts: dict[int, np.ndarray] = {}
    total = _clock(plan, np.zeros((), int), starts)
    within = np.arange(9).reshape(3, 3)
    times = {}
    for site in plan.sites_and_marks:
        start = starts[site.number][..., None, None]
        # The backward passes come after every forward one, and in the opposite order.
        is_later = (np.arange(3) != FORWARD)[:, None] & (site.stage == FORWARD)
        times[site.number] = np.where(is_later, 2 * total - start, start) * within.size + within
    return times


def _clock(plan: Plan, start: np.ndarray, starts: dict[int, np.ndarray]) -> int:
    """Enter the plan's sites in `starts`, each of which takes one tick, and give its duration."""
    elapsed = 0
    for step in plan.steps.values():
        if isinstance(step, Site):
            starts[step.number] = start + elapsed
            elapsed += 1
        elif step.eqn.primitive.name == "scan":
            (body,), length = step.plans, step.eqn.params["length"]
            turns = np.arange(length)[:: -1 if step.eqn.params["reverse"] else 1]
            duration = _clock(body, np.zeros((), int), {})
            _clock(body, (start + elapsed)[..., None] + turns * duration, starts)
            elapsed += length * duration
        else:
            for inner in step.plans:
                elapsed += _clock(inner, start + elapsed, starts)
    return elapsed
