"""Spells out a recurrence's expressions for recurrence/persistent.cuh."""

from __future__ import annotations

from collections.abc import Sequence

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.problems import RecurrenceProblem, extent_of
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.emitter import Emitter

_PLACE = "int row, int direction, int unit"
_STEP = f"const Parameters& p, int time, {_PLACE}, const Terms& terms, const States& states, const Sums& sums"


def loads_in(values: Sequence[sc.Scalar]) -> list[sc.Load]:
    return [node for node in sc.walk(*values) if isinstance(node, sc.Load)]


def weights_method(problem: RecurrenceProblem, chunks: int, width: int) -> str:
    """Gives one of the `chunks` of a unit's weights, with zeros past the end of the depth."""
    lane = ix.variable("lane", width)
    depth = ix.variable("chunk", chunks) * width + lane
    element = sc.substitute(problem.weight, ix.bind([problem.depth], [depth]))
    padded = sc.guard([extent_of(problem.depth) - 1 - depth], lambda: element, sc.literal(0, element.dtype))

    emitter = Emitter(problem, lane)
    weight = emitter.value(padded)
    emitter.write("Vector<Value, WIDTH> result;")
    emitter.each_lane(f"result[lane] = {weight};")
    head = "Vector<Value, WIDTH> weights(const Parameters& p, int direction, int gate, int unit, int chunk)"
    return source.method(head, [*emitter.lines, "return result;"])


def cell_definition(problem: RecurrenceProblem) -> str:
    """`struct Cell`, which follows `Config`."""
    length = _returning(Emitter(problem), [problem.length])
    initial = _returning(Emitter(problem), problem.initial)
    update = _returning(_step_emitter(problem), [_with_terms(problem, state) for state in problem.op.cell.updates])
    members = [
        "using Value = Config::Value;",
        "using States = Vector<Value, Config::STATES>;",
        "using Sums = Vector<Value, Config::GATES>;",
        source.method("int length(const Parameters& p, int row)", length),
        source.method(f"States initial(const Parameters& p, {_PLACE})", initial),
        *_fetching(problem),
        "template <int STAGE>",
        source.method(f"Value operand({_STEP})", _operands(problem)),
        source.method(f"States update({_STEP})", update),
        source.method(f"void store(const Parameters& p, int position, {_PLACE}, Value result)", _stores(problem)),
    ]
    return source.struct("Cell", members)


def _returning(emitter: Emitter, values: Sequence[sc.Scalar]) -> list[str]:
    results = emitter.values(values)
    return [*emitter.lines, f"return {source.braced(results)};"]


def _fetching(problem: RecurrenceProblem) -> list[str]:
    """The terms stay in their stored types, since converting one would wait for its load a step too soon."""
    emitter = Emitter(problem)
    members, results = [], []
    for number, load in enumerate(loads_in(problem.terms)):
        members.append(f"Packed<{source.C_TYPES[problem.slots[load.buffer].dtype]}, 1> x{number};")
        results.append(f"load<1, 1>({emitter.address(load.buffer, load.offset)}, {emitter.conditions(load.mask)})")

    lines = [*emitter.lines, f"return {source.braced(results)};"]
    head = f"Terms fetch(const Parameters& p, int time, {_PLACE})"
    return [source.struct("Terms", members), source.method(head, lines)]


def _own_arguments(problem: RecurrenceProblem) -> list[sc.Scalar]:
    """The sums and the states."""
    cell = problem.op.cell
    return [sc.argument(position, problem.weight_dtype) for position in range(cell.gates + cell.states)]


def _with_terms(problem: RecurrenceProblem, expression: sc.Scalar) -> sc.Scalar:
    return sc.apply(expression, [*_own_arguments(problem), *problem.terms])


def _step_emitter(problem: RecurrenceProblem) -> Emitter:
    cell, emitter = problem.op.cell, Emitter(problem)
    names = [*(f"sums[{gate}]" for gate in range(cell.gates)), *(f"states[{state}]" for state in range(cell.states))]
    for argument, name in zip(_own_arguments(problem), names, strict=True):
        emitter.bind(argument, name)
    for number, load in enumerate(loads_in(problem.terms)):
        emitter.bind(load, f"terms.x{number}[0]")
    return emitter


def _operands(problem: RecurrenceProblem) -> list[str]:
    emitter = _step_emitter(problem)
    emitter.write("Value result;")
    for number, stage in enumerate(problem.op.cell.stages):
        with emitter.scope(f"if constexpr (STAGE == {number})"):
            emitter.write(f"result = {emitter.value(_with_terms(problem, stage.operand))};")
    return [*emitter.lines, "return result;"]


def _stores(problem: RecurrenceProblem) -> list[str]:
    emitter = Emitter(problem)
    emitter.bind(problem.result, "result")
    emitter.stores(problem.stores)
    return emitter.lines
