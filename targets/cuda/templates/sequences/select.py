"""The select template: finds a row's first few elements by radix selection, and ranks only those."""

from __future__ import annotations

from collections.abc import Iterator

from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.problems import SortProblem, extent_of
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.cuda.templates import costs
from mlcc.targets.cuda.templates.base import CudaTemplate
from mlcc.targets.cuda.templates.nests.warp_costs import WarpWork, footprint, time_us
from mlcc.targets.cuda.templates.occupancy import WARP
from mlcc.targets.cuda.templates.sequences.common import counts, sequence_kernel
from mlcc.targets.cuda.templates.sequences.sort import READING, SORT_ITEMS
from mlcc.targets.template import CLIFF, Knobs

_KEY_REGISTERS = 32
_MOST_WINNERS = 1024
_BINS = 256
_COUNTING = WarpWork(12, cache_cycles=4)  # For an item. Lanes that meet in a bank take turns.
_COMPARING = WarpWork(4, cache_cycles=0.5)
_FINDING = WarpWork(70, cache_cycles=8, stall_cycles=costs.BARRIER_CYCLES + 9 * costs.SHUFFLE_CYCLES)


def _key_bytes(problem: SortProblem) -> int:
    return max(problem.term.dtype.bytes, 4)


def _items(problem: SortProblem, threads: int) -> int:
    return -(-ix.upper(extent_of(problem.source)) // threads)


def _capacity(problem: SortProblem) -> int:
    return max(ix.upper(extent_of(problem.column)), 1)


class SelectTemplate(CudaTemplate[SortProblem]):
    """Knobs: `threads` in a block."""

    name = "select"
    solves = SortProblem
    handicap = CLIFF

    def candidates(self, problem: SortProblem, sizes: Sizes) -> Iterator[Knobs]:
        if _capacity(problem) <= min(_MOST_WINNERS, ix.upper(extent_of(problem.source)) // 2):
            most_items = _KEY_REGISTERS * 4 // _key_bytes(problem)
            yield from (
                {"threads": threads} for threads in (WARP, 128, 256, 512) if _items(problem, threads) <= most_items
            )

    def estimate(self, problem: SortProblem, knobs: Knobs, sizes: Sizes) -> float:
        threads = int(knobs["threads"])
        items = _items(problem, threads)
        one_pass = _FINDING.then(_COUNTING, items)
        work = WarpWork(6 * items, round_trips=1, registers=items).then(READING, items / SORT_ITEMS)
        rows, _, columns = counts(problem, sizes)
        comparisons = columns * columns / min(threads, max(columns, 1))
        work = work.then(one_pass, _key_bytes(problem)).then(_COMPARING, comparisons)
        return time_us(work, rows, threads, footprint(problem, sizes), self.target)

    def generate(self, problem: SortProblem, knobs: Knobs) -> CudaKernel:
        threads, key_bytes, capacity = int(knobs["threads"]), _key_bytes(problem), _capacity(problem)
        constants = {"THREADS": threads, "ITEMS": _items(problem, threads), "CAPACITY": capacity}
        return sequence_kernel(
            problem,
            "Select",
            {**constants, "DESCENDING": problem.descending},
            (),
            blocks=extent_of(problem.row),
            shared_bytes=(key_bytes + 2) * _BINS * 4 + capacity * 2 * key_bytes + 16,
        )


TEMPLATES = (SelectTemplate,)
