"""The passes, in order."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial

from mlcc.ir import DType, Graph, verify
from mlcc.ir.groups import Fusion
from mlcc.options import Options, Precision
from mlcc.passes.attention import fuse_attention
from mlcc.passes.common.sensitivity import find_sensitivity
from mlcc.passes.constant_folding import fold_constants
from mlcc.passes.conv_bn import fold_batch_norms
from mlcc.passes.cse import share_equal_nodes
from mlcc.passes.dce import drop_dead_nodes
from mlcc.passes.fold_scales import fold_scales
from mlcc.passes.fusion import fuse
from mlcc.passes.fusion.legalise import legalise
from mlcc.passes.layout import sink_views
from mlcc.passes.merge_elementwise import merge_elementwise
from mlcc.passes.mixed_precision import check_patterns, mix_precision
from mlcc.passes.reproducible_rounding import round_reproducibly
from mlcc.passes.search.moves import Rewrite
from mlcc.passes.simplify import simplify
from mlcc.passes.substitution.greedy import substitute_greedily

Observer = Callable[[str, Graph], None]


@dataclass(frozen=True)
class Pass:
    """A function that returns the very same graph when it has nothing to do. It may also list its rewrites."""

    name: str
    run: Callable[[Graph], Graph | tuple[Graph, Sequence[Rewrite]]]


DCE = Pass("dce", drop_dead_nodes)  # Needed only once: the rewriter drops what a pass leaves unread.
LOCAL = (
    Pass("constant-folding", fold_constants),
    Pass("simplify", simplify),
    Pass("cse", share_equal_nodes),
    Pass("conv-bn", fold_batch_norms),
)
SHAPING = (Pass("merge-elementwise", merge_elementwise), Pass("layout", sink_views))
ATTENTION = (Pass("attention", fuse_attention),)
WEIGHTS = (Pass("fold-scales", fold_scales), Pass("substitution", substitute_greedily))
MIXED_PRECISION = "mixed-precision"

# Each stage joins those before it, and together they run until none changes the graph. So a pass sees a graph that
# the earlier stages are done with: attention sees one spelling, and takes its scales before the weights can.
STAGES = (LOCAL, SHAPING, ATTENTION, WEIGHTS)
PASS_NAMES = (DCE.name, *(one.name for stage in STAGES for one in stage), MIXED_PRECISION)

# Models settle in a few rounds. The limit keeps the time linear for any graph, which is valid whenever it stops.
MOST_ROUNDS = 12
_HALF_TYPES = {Precision.FP16: DType.FLOAT16, Precision.BF16: DType.BFLOAT16}


@dataclass(frozen=True)
class PassRecord:
    """What one pass did in all its runs together, counting nodes other than inputs and constants."""

    name: str
    nodes_before: int
    nodes_after: int


class Runner:
    """Runs passes, verifies what they return, and keeps account."""

    def __init__(self, graph: Graph, observe: Observer | None = None) -> None:
        self.rewrites: list[Rewrite] = []
        self._observe = observe
        self._first_count = graph.operation_count
        self._removed: dict[str, int] = {}
        self._idle_on: dict[str, Graph] = {}

    def run(self, step: Pass, graph: Graph) -> Graph:
        self._removed.setdefault(step.name, 0)
        if self._idle_on.get(step.name) is graph:
            return graph
        result = step.run(graph)
        if isinstance(result, tuple):
            result, rewrites = result
            self.rewrites += rewrites
        if result is graph:
            self._idle_on[step.name] = graph
            return graph
        self._idle_on.clear()
        verify(result, step.name)
        self._removed[step.name] += graph.operation_count - result.operation_count
        if self._observe:
            self._observe(step.name, result)
        return result

    def run_to_fixed_point(self, steps: Sequence[Pass], graph: Graph) -> Graph:
        for _ in range(MOST_ROUNDS):
            before = graph
            for step in steps:
                graph = self.run(step, graph)
            if graph is before:
                break
        return graph

    @property
    def records(self) -> tuple[PassRecord, ...]:
        """One for each pass, as if all its runs had been in one go: each starts from the count before it."""
        records, count = [], self._first_count
        for name, removed in self._removed.items():
            records.append(PassRecord(name, max(count, 0), max(count - removed, 0)))
            count -= removed
        return tuple(records)


def canonicalise(graph: Graph, runner: Runner | None = None) -> Graph:
    """The graph in its simplest form, in the file's own types."""
    runner = runner or Runner(graph)
    graph = runner.run(DCE, graph)
    steps: list[Pass] = []
    for stage in STAGES:
        steps += stage
        graph = runner.run_to_fixed_point(steps, graph)
    return graph


def apply_precision(graph: Graph, options: Options, runner: Runner | None = None) -> Graph:
    """The graph with the storage types that the options ask for. It comes last: other passes would undo it."""
    if (half := _HALF_TYPES.get(options.precision)) is None:
        return graph
    step = Pass(MIXED_PRECISION, partial(mix_precision, half=half, keep_fp32=options.keep_fp32))
    return (runner or Runner(graph)).run(step, graph)


def prepare(graph: Graph, options: Options, runner: Runner) -> Graph:
    """Everything that comes before the search."""
    check_patterns(graph, options.keep_fp32)
    return canonicalise(graph, runner) if options.level > 0 else runner.run(DCE, graph)


def group_kernels(graph: Graph, options: Options) -> Fusion:
    """Everything that comes after precision."""
    graph = drop_dead_nodes(legalise(graph, strict_float32=options.precision is Precision.FP32))
    verify(graph, "legalise")
    graph = round_reproducibly(graph)

    sensitivity = find_sensitivity(graph)
    fusion = fuse(graph, enabled=options.level > 0)
    return replace(fusion, strict=frozenset(sensitivity.strict), exact=frozenset(sensitivity.exact))


def optimise(graph: Graph, options: Options, observe: Observer | None = None) -> tuple[Graph, tuple[PassRecord, ...]]:
    """Runs the passes, without the search. `observe(name, graph)` follows each one that changes something."""
    runner = Runner(graph, observe)
    return apply_precision(prepare(graph, options, runner), options, runner), runner.records
