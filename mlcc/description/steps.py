"""What the manifest says of the steps that the host takes between launches."""

from __future__ import annotations

from collections.abc import Iterator

from mlcc.description import Json
from mlcc.ir import index as ix
from mlcc.ir.control import Branch, Check, Loop, Read, Steps, split_prelude, walk
from mlcc.plan.kernels import Action, Plan


def describe_steps(plan: Plan) -> Json:
    prelude, _ = split_prelude(plan.steps, plan.given_sizes)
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


def with_places(steps: Steps[Action], around: tuple[str, ...] = (), plan: str = "") -> Iterator[tuple[Action, Json]]:
    """Each, with the branches and loops that it is `within`, from the outermost, and the `plan` that it is of."""
    for step in steps:
        if isinstance(step, Action):
            yield step, {key: value for key, value in {"within": list(around), "plan": plan}.items() if value}
        elif isinstance(step, Branch) and step.plans:
            for body, name in zip((step.taken, step.otherwise), step.plans, strict=True):
                yield from with_places(body, around, name)
        elif isinstance(step, Branch):
            yield from with_places(step.taken, (*around, "then"), plan)
            yield from with_places(step.otherwise, (*around, "else"), plan)
        elif isinstance(step, Loop):
            yield from with_places(step.body, (*around, "loop"), plan)
