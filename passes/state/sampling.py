"""Chooses a language model's next tokens where its logits are, so that only the tokens come back.

The sampler is a procedure like any other, and runs after the model if the context's `mode` asks for it. Top-k and
top-p need no sort: each is a threshold on the weights, which a search finds three bits at a time.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from enum import IntEnum

from mlcc.ir import Builder, DType, Graph, Node, Procedure, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.blocks import Partition
from mlcc.ir.control import Assign, Branch, Carried, Let, Loop, Statement, Step, Steps
from mlcc.ir.editing import Editor, sources_of
from mlcc.ir.index import Dim, Size
from mlcc.ir.ops.memory import ROW_ALIGNMENT
from mlcc.ir.state import Sampler
from mlcc.passes.partition import partition

_DIGIT_BITS, _DIGITS = 3, 10  # A weight of at most 1 has 30 bits, which are in the same order as its value.


class Mode(IntEnum):
    """As in the runtime's `sampling.h`."""

    OUTPUTS = 0
    GREEDY = 1
    DRAW = 2
    FILTERED_DRAW = 3


class Setting(IntEnum):
    """The floats that the runtime writes before a run. There is a uniform number for each row."""

    TEMPERATURE = 0
    TOP_K = 1
    TOP_P = 2
    UNIFORM = 3


def prepare_sampling(graph: Graph) -> Graph:
    """Afterwards, a language model with state gives only its last logits in a run that samples."""
    if not isinstance(graph, Procedure) or not graph.state or (name := _find_logits(graph)) is None:
        return graph
    logits, rows = graph.outputs[name], ix.upper(graph.outputs[name].shape[0])
    mode = Size("sampling mode", 0, 0, int(max(Mode)))
    settings = ops.Local(DType.FLOAT32, Setting.UNIFORM + rows, is_state=True)
    sampler = Sampler(name, mode, settings, ops.Local(DType.INT64, rows, is_state=True))
    if logits.rank == 2 or (length := logits.shape[1]) == 1:
        return replace(graph, state=replace(graph.state, sampler=sampler))

    positions = Size("rows of logits", 1, 1, ix.upper(length))
    editor, local = Editor(graph), ops.Local(logits.dtype, ix.upper(logits.type.elements))
    editor.copy_nodes()
    for source in sources_of(graph, logits):
        with editor.in_place_of(source):
            last = editor.slice(editor.copies[source.value], 1, length - positions.expression, positions.expression)
            editor.emit(Assign(local, last))

    outputs = {name: editor.copies[node] for name, node in graph.outputs.items()}
    outputs[name] = editor.add(ops.Fetch(local, logits.shape), outputs[name])
    count = Let(positions, sc.where(sc.holds([mode.expression - 1]), 1, sc.index_value(length)))
    state = replace(graph.state, sampler=replace(sampler, positions=positions))
    return replace(editor.finish_procedure(graph.inputs, outputs, [count]), state=state)


def _find_logits(graph: Graph) -> str | None:
    """The output of that name or else the only one, if it has a row of scores for each of some tokens."""
    name = "logits" if len(graph.outputs) != 1 else next(iter(graph.outputs))
    logits = graph.outputs.get(name)
    tokens = [node for node in graph.inputs.values() if node.dtype.is_integer and node.rank == 2]
    if not logits or not logits.dtype.is_float or logits.rank not in (2, 3) or not isinstance(logits.shape[-1], int):
        return None
    fits = any(logits.shape[:-1] in (x.shape, x.shape[:1], (x.shape[0], 1)) for x in tokens)
    return name if fits and ix.never_negative(ix.product(logits.shape[1:]) - 1) else None


def with_sampler(model: Partition) -> Partition:
    """It is cut into blocks apart from the model, or the analysis of precision would make the last layer strict."""
    if not model.state or not (sampler := model.state.sampler):
        return model
    logits = model.outputs[sampler.logits]
    b = _SamplerBuilder(sampler, logits.local, (logits.type.shape[0], logits.type.shape[-1]))
    ways = {
        Mode.GREEDY: b.take_greatest,
        Mode.DRAW: lambda: b.draw(b.weights()),
        Mode.FILTERED_DRAW: lambda: b.draw(b.filtered(b.weights())),
    }
    steps: Steps[Statement] = tuple(
        Branch(sampler.mode.expression - int(mode), (), b.steps_of(way), ("", mode.name.lower().replace("_", " ")))
        for mode, way in ways.items()
    )
    return replace(model, steps=(*model.steps, *partition(Procedure({}, {}, tuple(b.nodes), steps, {})).steps))


class _SamplerBuilder(Builder):
    def __init__(self, sampler: Sampler, logits: ops.Local, shape: ix.Shape) -> None:
        super().__init__()
        self.origins = ("sampler",)
        self.steps: list[Statement | Step[Statement]] = []
        self._sampler, self._logits, self._shape = sampler, logits, shape

    def add(self, op: ops.Op, *inputs: Node, dtype: DType | None = None) -> Node:
        self.steps.append(node := super().add(op, *inputs, dtype=dtype))
        return node

    def steps_of(self, build: Callable[[], None]) -> Steps[Statement]:
        outer, self.steps = self.steps, []
        build()
        inner, self.steps = self.steps, outer
        return tuple(inner)

    # ---- Choosing ----

    def take_greatest(self) -> None:
        """The first of equals, as in `argmax`. A row with a NaN gives the last token, and never one out of range."""
        logits = self._fetch_logits()
        last = self._shape[1] - 1

        def candidate(logit: sc.Scalar, most: sc.Scalar, token: sc.Scalar) -> sc.Scalar:
            return sc.where(logit >= most, token, sc.index_value(last, DType.INT32))

        candidates = self.map(candidate, logits, self.reduce("maximum", logits, [1]), self._tokens())
        self._give(self.reduce("minimum", candidates, [1]))

    def weights(self) -> Node:
        """In proportion to the probabilities, with 1 as the greatest."""
        logits = self._fetch_logits()
        operands = logits, self.reduce("maximum", logits, [1]), self._setting(Setting.TEMPERATURE)
        return self.map(lambda logit, most, temperature: sc.call("exp", (logit - most) / temperature), *operands)

    def filtered(self, weights: Node) -> Node:
        """Top-k, and then top-p of what that leaves. Tokens that tie at a threshold all stay."""
        weights = self._from(weights, self._threshold(weights, self._setting(Setting.TOP_K), counts=True))
        share = self.call("multiply", self.reduce("add", weights, [1]), self._setting(Setting.TOP_P))
        return self._from(weights, self._threshold(weights, share, counts=False))

    def draw(self, weights: Node) -> None:
        """The last token that has weight, and whose share of the running sum starts at or below a uniform number."""
        sums = self.add(ops.Scan("add", 1), weights)
        total = self.slice(sums, 1, self._shape[1] - 1, 1)

        def candidate(weight: sc.Scalar, end: sc.Scalar, point: sc.Scalar, token: sc.Scalar) -> sc.Scalar:
            return sc.where((weight > 0) & (end - weight <= point), token, 0)

        point = self.call("multiply", total, self._setting(Setting.UNIFORM, self._shape[0]))
        self._give(self.reduce("maximum", self.map(candidate, weights, sums, point, self._tokens()), [1]))

    def _threshold(self, weights: Node, goal: Node, *, counts: bool) -> Node:
        """The bits of the greatest weight from which on the weights, or their number, still reach the goal."""
        rows, digits = self._shape[0], 1 << _DIGIT_BITS
        pitch = ix.upper(rows) * ROW_ALIGNMENT
        found = ops.Local(DType.INT32, (_DIGITS + 1) * pitch)  # Each trip's, so none overwrites what it reads.
        self.steps.append(Assign(found, self.full((rows, 1), 0, DType.INT32)))

        counter = Size("digit of a threshold", 0, 0, _DIGITS)
        trip = counter.expression
        unit = sc.call("shift_left", 1, sc.index_value(_DIGIT_BITS * (_DIGITS - 1 - trip), DType.INT32))

        def term(weight: sc.Scalar, low: sc.Scalar, digit: sc.Scalar) -> sc.Scalar:
            is_above = sc.call("to_bits", weight) >= low + digit * unit
            return sc.where(is_above, sc.literal(1, weight.dtype) if counts else weight, 0)

        def find_digit() -> None:
            low = self.add(ops.Fetch(found, (rows, 1), trip * pitch))
            choices = self.generate((1, digits - 1, 1), lambda _, digit, __: sc.index_value(digit + 1, DType.INT32))
            terms = self.map(term, self.unsqueeze(weights, [1]), self.unsqueeze(low, [1]), choices)
            reached = self.call("less_equal", goal, self.squeeze(self.reduce("add", terms, [2]), [2]))
            digit = self.reduce("add", self.cast(reached, DType.INT32), [1])
            self.steps.append(Assign(found, self.map(lambda x, y: x + y * unit, low, digit), (trip + 1) * pitch))

        self.steps.append(Loop((Carried(counter, 0, trip + 1),), (_DIGITS - 1 - trip,), self.steps_of(find_digit)))
        return self.add(ops.Fetch(found, (rows, 1), _DIGITS * pitch))

    def _from(self, weights: Node, threshold: Node) -> Node:
        return self.map(lambda weight, low: sc.where(sc.call("to_bits", weight) >= low, weight, 0), weights, threshold)

    # ---- Memory ----

    def _fetch_logits(self) -> Node:
        return self.cast(self.add(ops.Fetch(self._logits, self._shape)), DType.FLOAT32)

    def _tokens(self) -> Node:
        return self.generate((1, self._shape[1]), lambda _, token: sc.index_value(token, DType.INT32))

    def _setting(self, first: Setting, rows: Dim = 1) -> Node:
        settings = self._sampler.settings
        return self.view(
            self.add(ops.Fetch(settings, (settings.elements,))), (rows, 1), lambda row, _: [int(first) + row]
        )

    def _give(self, tokens: Node) -> None:
        self.steps.append(Assign(self._sampler.tokens, self.cast(tokens, DType.INT64)))
