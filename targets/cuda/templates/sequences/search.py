"""The search template: each thread looks for one query in a sorted row."""

from __future__ import annotations

from collections.abc import Iterator

from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.problems import SearchProblem, extent_of
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.cuda.templates.base import CudaTemplate
from mlcc.targets.cuda.templates.nests.warp_costs import PROBING_TRIP, WarpWork, footprint, time_us
from mlcc.targets.cuda.templates.occupancy import WARP
from mlcc.targets.cuda.templates.sequences.common import counts, element_method, sequence_kernel
from mlcc.targets.template import Knobs

_ENDS = WarpWork(30, cache_cycles=2, l2_bytes=256, round_trips=1)
_PROBING = WarpWork(14, cache_cycles=4, l2_bytes=64, round_trips=PROBING_TRIP)


class SearchTemplate(CudaTemplate[SearchProblem]):
    """Knobs: `threads` in a block."""

    name = "search"
    solves = SearchProblem

    def candidates(self, problem: SearchProblem, sizes: Sizes) -> Iterator[Knobs]:
        is_short = ix.upper(extent_of(problem.column)) <= WARP
        return ({"threads": threads} for threads in ((WARP,) if is_short else (128, 256)))

    def estimate(self, problem: SearchProblem, knobs: Knobs, sizes: Sizes) -> float:
        threads = int(knobs["threads"])
        rows, sources, columns = counts(problem, sizes)
        work = _ENDS.then(_PROBING, sources.bit_length())
        return time_us(work, rows * -(-columns // threads), threads, footprint(problem, sizes), self.target)

    def generate(self, problem: SearchProblem, knobs: Knobs) -> CudaKernel:
        threads = int(knobs["threads"])
        rows, columns = map(extent_of, problem.variables())
        query = element_method(problem, "query", problem.query, "column")
        blocks = rows * ix.ceil_divide(columns, threads)
        return sequence_kernel(problem, "Search", {"THREADS": threads}, [query], blocks=blocks, shared_bytes=0)


TEMPLATES = (SearchTemplate,)
