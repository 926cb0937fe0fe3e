"""The suppression template: a block sorts a row's candidates a batch at a time, and keeps boxes greedily."""

from __future__ import annotations

from collections.abc import Iterator

from mlcc.ir import DType
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.ops.suppression import EDGES, OVERLAP_ARGUMENTS, OVERLAPS
from mlcc.problems import SuppressionProblem, extent_of
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.emitter import Emitter
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.cuda.templates import costs
from mlcc.targets.cuda.templates.base import CudaTemplate
from mlcc.targets.cuda.templates.nests.per_thread import power_of_two_above
from mlcc.targets.cuda.templates.nests.warp_costs import WarpWork, footprint, time_us
from mlcc.targets.cuda.templates.occupancy import WARP
from mlcc.targets.cuda.templates.sequences.common import counts, sequence_kernel
from mlcc.targets.cuda.templates.sequences.sort import READING, SORT_ITEMS, sorting_work
from mlcc.targets.template import Knobs

_MOST_CACHED = 2048  # Kept boxes. Those after them are found again through the result.
_BOX_BYTES, _ENTRY_BYTES, _COUNTER_BYTES = 16, 8, 16

# The work depends on the data. Estimates take a busy row, with this many candidates for each box that it keeps.
_TYPICALLY_KEPT, _CANDIDATES_PER_KEPT = 300, 4
_TESTING = WarpWork(10, cache_cycles=1)
_SETTLING = WarpWork(40, stall_cycles=3 * costs.SHUFFLE_CYCLES)
_LOADING_BOXES = WarpWork(30, cache_cycles=WARP, l2_bytes=32 * WARP, round_trips=1)


class SuppressTemplate(CudaTemplate[SuppressionProblem]):
    """Knobs: the `capacity` of the buffer of candidates, and `threads` in a block."""

    name = "suppress"
    solves = SuppressionProblem

    def candidates(self, problem: SuppressionProblem, sizes: Sizes) -> Iterator[Knobs]:
        largest = power_of_two_above(max(ix.upper(extent_of(problem.source)), 2))
        for capacity in dict.fromkeys(min(wish, largest) for wish in (256, 1024, 4096)):
            useful = (threads for threads in (128, 512) if threads < largest)
            yield from ({"capacity": capacity, "threads": threads} for threads in (WARP, *useful))

    def estimate(self, problem: SuppressionProblem, knobs: Knobs, sizes: Sizes) -> float:
        capacity, threads = int(knobs["capacity"]), int(knobs["threads"])
        rows, sources, columns = counts(problem, sizes)
        kept = min(columns, _TYPICALLY_KEPT)
        candidates = min(sources, _CANDIDATES_PER_KEPT * kept)
        batches = 1 if candidates <= capacity else -(-2 * candidates // capacity)
        sorts = batches * -(-candidates // capacity)
        visits = -(-candidates // threads)

        work = sorting_work(min(capacity, power_of_two_above(candidates)), threads, sorts)
        work = work.then(READING, batches * -(-sources // (threads * SORT_ITEMS)))
        work = work.then(_LOADING_BOXES, visits).then(_TESTING, visits * kept / 2).then(_SETTLING, kept)
        return time_us(work, rows, threads, footprint(problem, sizes), self.target)

    def generate(self, problem: SuppressionProblem, knobs: Knobs) -> CudaKernel:
        capacity, threads = int(knobs["capacity"]), int(knobs["threads"])
        cached = min(ix.upper(extent_of(problem.column)), _MOST_CACHED)
        place = "const Parameters& p, int row"
        methods = [
            _method(problem, "int limit(const Parameters& p)", problem.limit),
            _method(problem, "float threshold(const Parameters& p)", problem.threshold),
            _method(problem, f"Box box({place}, int source)", *problem.edges),
            _method(problem, f"int stored({place}, int column)", _stored_result(problem)),
            _overlaps_method(problem),
        ]
        return sequence_kernel(
            problem,
            "Suppress",
            {"THREADS": threads, "CAPACITY": capacity, "CACHED": cached, "DESCENDING": True},
            methods,
            blocks=extent_of(problem.row),
            shared_bytes=cached * _BOX_BYTES + capacity * _ENTRY_BYTES + _COUNTER_BYTES,
        )


def _method(problem: SuppressionProblem, signature: str, *values: sc.Scalar) -> str:
    """A member that returns one value, or a struct of several."""
    emitter = Emitter(problem)
    results = emitter.values(values)
    return source.method(
        signature, [*emitter.lines, f"return {source.braced(results) if results[1:] else results[0]};"]
    )


def _stored_result(problem: SuppressionProblem) -> sc.Scalar:
    """Fusion always stores the result itself, whatever else it computes from it."""
    store = next(store for store in problem.stores if store.value is problem.result)
    return sc.load(DType.INT32, store.buffer, store.offset)


def _overlaps_method(problem: SuppressionProblem) -> str:
    emitter = Emitter(problem)
    edges = (f"{box}.edges[{edge}]" for box in ("first", "second") for edge in range(EDGES))
    for argument, name in zip(OVERLAP_ARGUMENTS, (*edges, "threshold"), strict=True):
        emitter.bind(argument, name)
    result = emitter.value(OVERLAPS)
    signature = "bool overlaps(const Box& first, const Box& second, float threshold)"
    return source.method(signature, [*emitter.lines, f"return {result};"])


TEMPLATES = (SuppressTemplate,)
