"""Spells out the steps that the host takes between launches: reads, formulas, checks, branches, loops and transfers."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import groupby

from mlcc.errors import InternalError
from mlcc.ir import DType
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.control import Branch, Check, Let, Loop, Message, Read, Step
from mlcc.plan.kernels import Action, Collective, Copy, Kernel, Transfer, Wait
from mlcc.targets.common.source import block, braced
from mlcc.targets.spelling import c_string

_REFRESH = "derived = derive(size);"  # After any size has changed.
_TYPES = {DType.FLOAT32: "float", DType.FLOAT64: "double", DType.BOOL: "bool"}
_FORMS = {  # One for each of HOST_PRIMITIVES.
    "add": "({} + {})",
    "subtract": "({} - {})",
    "multiply": "({} * {})",
    "divide": "({} / {})",
    "negate": "(-{})",
    "equal": "({} == {})",
    "less": "({} < {})",
    "less_equal": "({} <= {})",
    "where": "({} ? {} : {})",
    "cast": "{}",
    "minimum": "lesser({}, {})",
    "maximum": "greater({}, {})",
    "abs": "__builtin_fabs({})",
    "floor": "__builtin_floor({})",
    "ceil": "__builtin_ceil({})",
    "round": "__builtin_nearbyint({})",
    "sqrt": "__builtin_sqrt({})",
}


class StepSpeller:
    """`refusal` is the function that takes a complaint."""

    def __init__(
        self,
        dim: Callable[[ix.Dim], str],
        place_of: Callable[[Read], str],
        launch: Callable[[Sequence[Kernel]], Iterable[str]],
        transfer: Callable[[Transfer | Wait], str],
        refusal: str,
    ) -> None:
        self._dim, self._place_of, self._launch, self._transfer, self._refusal = (
            dim,
            place_of,
            launch,
            transfer,
            refusal,
        )

    def function_body(self, steps: Iterable[Action | Step[Action]]) -> list[str]:
        return ["[[maybe_unused]] Derived derived = derive(size);", *self._steps(steps)]

    def _steps(self, steps: Iterable[Action | Step[Action]]) -> Iterator[str]:
        for _, run in groupby(steps, lambda step: isinstance(step, Kernel)):
            members = list(run)
            yield from self._launch([kernel for kernel in members if isinstance(kernel, Kernel)])
            yield from (line for step in members if not isinstance(step, Kernel) for line in self._step(step))

    def _step(self, step: Step[Action] | Transfer | Wait) -> Iterator[str]:
        match step:
            case Read():
                yield from self._define(step, f"to.read({self._place_of(step)})")
            case Let():
                yield from self._define(step, self._scalar(step.value))
            case Check():
                yield self._refuse_if(f"{self._dim(step.difference)} != 0", step.complaint)
            case Branch():
                taken = block(f"if ({self._dim(step.condition)} != 0)", self._steps(step.taken))
                yield f"{taken} {block('else', self._steps(step.otherwise))}"
            case Loop():
                yield from self._loop(step)
            case Copy() | Collective() | Wait():
                yield self._transfer(step)

    def _define(self, step: Read | Let, value: str) -> Iterator[str]:
        size = self._dim(step.size.expression)
        yield f"{size} = {value};"
        if step.complaint:
            yield self._refuse_if(f"{size} < {step.size.low} || {size} > {step.size.high}", step.complaint)
        yield _REFRESH

    def _loop(self, loop: Loop[Action]) -> Iterator[str]:
        def carry(values: Iterable[ix.Dim]) -> list[str]:
            sizes = braced(f"&{self._dim(carried.size.expression)}" for carried in loop.carried)
            return [f"set_all({sizes}, {braced(map(self._dim, values))});", _REFRESH]

        yield from carry(carried.first for carried in loop.carried)
        going = " && ".join(f"{self._dim(condition)} >= 0" for condition in loop.conditions) or "true"
        yield block(f"while ({going})", [*self._steps(loop.body), *carry(x.following for x in loop.carried)])

    def _refuse_if(self, condition: str, complaint: Message) -> str:
        parts = ([c_string(part)] if isinstance(part, str) else ["nullptr", self._dim(part)] for part in complaint)
        return f"if ({condition}) {self._refusal}({braced(map(braced, parts))});"

    def _scalar(self, value: sc.Scalar) -> str:
        """Each operation is rounded to its own type, as the file's is. Unoptimised code fuses none of them."""
        match value:
            case sc.Literal(value=number):
                text = number.hex() if isinstance(number, float) else f"{int(number)}ll"
            case sc.IndexValue(index=index):
                text = self._dim(index)
            case sc.Holds(conditions=conditions):
                text = " && ".join(f"{self._dim(condition)} >= 0" for condition in conditions)
            case sc.Call(name=name, arguments=arguments):
                text = _FORMS[name].format(*map(self._scalar, arguments))
            case _:
                raise InternalError(f"the host cannot compute {type(value).__name__}")
        return f"{_TYPES.get(value.dtype, 'int64_t')}({text})"
