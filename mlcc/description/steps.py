"""What the manifest says of the steps that the host takes between launches."""

from __future__ import annotations

from collections.abc import Iterator

from mlcc.description import Json
from mlcc.ir import index as ix
from mlcc.ir.control import Branch, Check, Loop, Read, Steps, split_prelude, walk
from mlcc.plan.kernels import Kernel, Plan


def describe_steps(plan: Plan) -> Json:
    prelude, _ = split_prelude(plan.steps, plan.sizes)
    reads = [step.size for step in walk(plan.steps) if isinstance(step, Read)]
    return {
        "waits": bool(reads),
        "reads": [{"name": size.name, "low": size.low, "usual": size.usual, "high": size.high} for size in reads],
        "assumptions": ["".join(map(str, step.complaint)) for step in prelude if isinstance(step, Check)],
        "random": plan.random_state is not None,
    }


def describe_bound(shape: ix.Shape, bound: ix.Shape) -> Json:
    """Only an output whose shape is known after a run has a bound."""
    return {} if bound == shape else {"bound": [dim if isinstance(dim, int) else str(dim) for dim in bound]}


def nesting_of_kernels(steps: Steps[Kernel], around: tuple[str, ...] = ()) -> Iterator[tuple[str, ...]]:
    """For each kernel, the branches and loops that it is in, from the outermost."""
    for step in steps:
        if isinstance(step, Kernel):
            yield around
        elif isinstance(step, Branch):
            yield from nesting_of_kernels(step.taken, (*around, "then"))
            yield from nesting_of_kernels(step.otherwise, (*around, "else"))
        elif isinstance(step, Loop):
            yield from nesting_of_kernels(step.body, (*around, "loop"))
