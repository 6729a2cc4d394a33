"""Finds what export has lost, by running its graph against the module.

Both run in torch, on the same kernels and the same random numbers. So they agree closely, and
nothing has to be compiled. JAX's own arithmetic is for `compare` to check.
"""

import dataclasses
import functools
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, Literal

import torch

from torch_bridge.integers import X64_HINT
from torch_bridge.operators import RULES
from torch_bridge.operators.table import Rule, find_rule
from torch_bridge.program import Program, tensor_arguments
from torch_bridge.replay import GraphRun, ModuleRun, Seen, Tensors, Trial, is_inexact

# The most that a call's parameters and activations may take, unless the check is asked for.
_BYTES_LIMIT = 4 * 2**30
# The least relative change of the inputs with which rounding is told from a fault.
_SMALLEST_NUDGE = 2.0**-17
_MARGIN = 4
_ANYWAY = "module_to_jax(..., check=False) goes without this check."


@dataclasses.dataclass(frozen=True)
class Fault:
    """Something that the converted function would get wrong.

    Attributes:
      stage: which result is wrong. With None it is only a doubt, and nothing is refused.
      message: the cause and the fix.
      names: for a gradient, the parameters and arguments that have a wrong one.
    """

    stage: Literal["output", "gradient", "state"] | None
    message: str
    names: Sequence[str] = ()


def find_faults(
    module: torch.nn.Module,
    example: Any,
    program: Program,
    constants: Tensors,
    rules: Mapping[str, Rule],
    check: bool | None,
) -> list[Fault]:
    """What `program` lacks of `module`. Without `check`, only what export itself showed."""
    faults = []
    if program.custom_backward_passes:
        message = (
            f"Export leaves out the backward pass of {', '.join(program.custom_backward_passes)}. "
            "If it is not the derivative of the forward code, use torch.library.custom_op, and "
            "give that a jax.custom_vjp in operators=."
        )
        faults.append(Fault(None, message))
    if program.written_parameters:
        message = (
            f"forward writes in place to the parameters {_listed(program.written_parameters)}, as "
            "weight.data.clamp_ does, but a JAX function cannot change params. So with_buffers is "
            "refused. Make that write after the optimizer's step."
        )
        faults.append(Fault("state", message))
    if check is False:
        return faults
    if (
        check is None
        and (size := sum(x.numel() * x.itemsize for x in _values(program))) > _BYTES_LIMIT
    ):
        message = (
            f"The conversion was not checked against torch, as one call takes {size / 2**30:.1f} "
            "GiB. Pass check=True to check it all the same, or check=False to do without."
        )
        return [*faults, Fault(None, message)]
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # Export has shown the module's own.
        found = _check(module, example, program, constants)
    if any(
        find_rule(n.target, rules) is not find_rule(n.target, RULES) for n in program.graph.nodes
    ):
        # The user's rules may bring the gradient that the graph lacks.
        found = [Fault(None, f.message) if f.stage == "gradient" else f for f in found]
    return faults + found


def _check(
    module: torch.nn.Module, example: Any, program: Program, constants: Tensors
) -> list[Fault]:
    trial = _trial(module, example, constants)
    expected = ModuleRun(module, example, trial)
    if not expected.calls:
        return [_unchecked(f"the module fails on the example ({expected.error})")]
    trial = dataclasses.replace(trial, arguments=trial.arguments[: len(expected.calls)])
    try:
        judge = _Judge(program, trial, expected.calls)
        if fault := _output_fault(judge, expected):
            return [fault]
        return [f for f in (_state_fault(judge, expected), _gradient_fault(judge)) if f]
    except (RuntimeError, IndexError) as error:
        return [_unchecked(f"torch cannot run the exported graph ({error})")]


def _output_fault(judge: "_Judge", expected: ModuleRun) -> Fault | None:
    if judge.good_calls:
        return None
    if judge.run.overflow:
        message = f"{judge.run.overflow} gives integers beyond 32 bits, and the output needs them."
        return Fault("output", f"{message} {X64_HINT}")
    if expected.is_random:
        return _unchecked("the exported graph draws its random numbers in another way")
    message = (
        "The exported graph does not give the module's output on the example. Export fixes "
        "whatever forward takes from outside torch, such as Python's random numbers or a global "
        f"counter. Pass that as a tensor. {_ANYWAY}"
    )
    return Fault("output", message)


def _state_fault(judge: "_Judge", expected: ModuleRun) -> Fault | None:
    counters, buffers = _listed(expected.counters), _listed(judge.wrong_in_good_calls("buffers"))
    if buffers or judge.good_calls < len(expected.calls):
        differs = f"the buffers {buffers} differ" if buffers else "the output differs"
        cause = f"forward keeps state that export cannot follow{counters and f' ({counters})'}"
        fix = "Keep it in a registered buffer that has a value and a fixed shape."
        if judge.run.overflow:
            fix += f" Or the cause is integers beyond 32 bits, in {judge.run.overflow}. {X64_HINT}"
        message = (
            f"Over two calls, {differs} from torch's, so with_buffers is refused, and each call of "
            f"apply is the module's first. {cause}. {fix} {_ANYWAY}"
        )
        return Fault("state", message)
    if counters:
        message = (
            f"Each call of the module changes {counters}, but the converted function keeps the "
            "present value. If a later call depends on it, make it a buffer."
        )
        return Fault(None, message)
    return None


def _gradient_fault(judge: "_Judge") -> Fault | None:
    if judge.expected[0].gradients and not judge.run.calls[0].gradients:
        return _unchecked("torch cannot differentiate the exported graph")
    if not (names := judge.wrong_in_good_calls("gradients")):
        return None
    message = (
        f"The gradients of {_listed(names)} would differ from torch's, so taking them is refused. "
        "Export drops backward hooks, the backward of an autograd.Function, no_grad inside "
        "autocast, and what a write under no_grad or through .data does to a gradient. Remove "
        f"that, or spell it with detach(), or do it to the gradients in JAX. {_ANYWAY}"
    )
    return Fault("gradient", message, names)


class _Judge:
    """Tells a fault from rounding.

    Rewritten operators round in their own way, and an ill-conditioned module magnifies that. So a
    difference counts only if it is well beyond what a slight nudge of the inputs does to the graph.
    """

    def __init__(self, program: Program, trial: Trial, expected: list[Seen]) -> None:
        self.program, self.trial, self.expected = program, trial, expected
        self.run = GraphRun(program, trial)
        dtypes = {x.dtype for x in _values(program) if is_inexact(x) and x.itemsize > 1}
        self.nudge = max([_SMALLEST_NUDGE, *(torch.finfo(dtype).eps for dtype in dtypes)])

    @functools.cached_property
    def nudged(self) -> list[GraphRun]:
        # Both ways, so that an input next to a kink crosses it in one of them.
        return [GraphRun(self.program, _nudged(self.trial, s)) for s in (self.nudge, -self.nudge)]

    @functools.cached_property
    def good_calls(self) -> int:
        """How many calls give the right output, before one does not."""
        count = len(self.expected)
        return next((call for call in range(count) if self.wrong("outputs", call)), count)

    def wrong_in_good_calls(self, stage: str) -> list[str]:
        """After a wrong output all else differs too, which says nothing more."""
        names = (name for call in range(self.good_calls) for name in self.wrong(stage, call))
        return list(dict.fromkeys(names))

    def wrong(self, stage: str, call: int) -> list[str]:
        """The names of the outputs, gradients or buffers that are not the module's."""
        expected, got = getattr(self.expected[call], stage), getattr(self.run.calls[call], stage)
        if stage == "outputs" and len(expected) != len(got):
            return list(expected | got)
        # A gradient that is zero in theory is noise on the scale of the others.
        floor = 2.0**-20 * max(map(_largest, expected.values()), default=0) * (stage == "gradients")

        def differs(name: str) -> bool:
            if expected[name].shape != got[name].shape:
                return (
                    stage == "outputs"
                )  # A buffer that is resized is a cache, if nothing differs.
            error = _largest(expected[name] - got[name])
            if error <= max(self.nudge * _largest(expected[name]), floor):
                return False
            others = [getattr(run.calls[call], stage)[name] for run in self.nudged]
            return error > _MARGIN * max(_largest(other - got[name]) for other in others)

        return [name for name in expected if name in got and differs(name)]


def _trial(module: torch.nn.Module, example: Any, constants: Tensors) -> Trial:
    """The example, then other values. Zeros would hide gradients, and the same values a cache."""
    generator = torch.Generator().manual_seed(0)

    def uniform(x: torch.Tensor) -> torch.Tensor:
        return torch.rand(x.shape, generator=generator).to(x.device)

    def is_varied(x: torch.Tensor) -> bool:
        return x.is_floating_point() and x.itemsize > 1

    def filled(x: torch.Tensor) -> torch.Tensor:
        return (uniform(x) / 16).to(x.dtype) if is_varied(x) and not x.any() else x

    def shrunk(x: torch.Tensor) -> torch.Tensor:
        return (x * (1 - uniform(x) / 2)).to(x.dtype) if is_varied(x) else x

    first = {name: x.detach() for name, x in tensor_arguments(example).items()}
    return Trial(
        parameters={name: filled(x.detach()) for name, x in module.named_parameters()},
        buffers=dict(module.named_buffers()),
        constants=constants,
        arguments=[first, {name: shrunk(filled(x)) for name, x in first.items()}],
    )


def _nudged(trial: Trial, size: float) -> Trial:
    """`trial` with each float moved up or down by `size` of itself, and each zero by `size`."""
    generator = torch.Generator().manual_seed(0)

    def nudge(x: torch.Tensor) -> torch.Tensor:
        if not is_inexact(x) or x.itemsize == 1:
            return x
        steps = size * torch.randn(x.shape, generator=generator).to(x.device)
        x = x.detach().to_dense()
        return torch.where(x == 0, steps, x * (1 + steps)).to(x.dtype)

    def each(tensors: Tensors) -> Tensors:
        return {name: nudge(x) for name, x in tensors.items()}

    arguments = list(map(each, trial.arguments))
    return Trial(each(trial.parameters), trial.buffers, trial.constants, arguments)


def _values(program: Program) -> list[torch.Tensor]:
    """Each tensor of the graph that has memory of its own, as a shape and a dtype."""
    # A layer's output is copied only in order to be recorded.
    nodes = (n for n in program.graph.nodes if n.target is not torch.ops.aten.clone.default)
    return [x for node in nodes if torch.is_tensor(x := node.meta.get("val")) and x._base is None]


def _largest(x: torch.Tensor) -> float:
    return float(x.nan_to_num(0, 0, 0).abs().max()) if len(x) else 0.0


def _listed(names: Sequence[str]) -> str:
    return ", ".join(names[:5]) + (f" and {len(names) - 5} more" if len(names) > 5 else "")


def _unchecked(reason: str) -> Fault:
    return Fault(None, f"The conversion was not checked against torch, as {reason}. {_ANYWAY}")
