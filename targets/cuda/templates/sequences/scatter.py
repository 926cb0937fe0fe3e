"""The scatter template: each block gathers the updates that land in its tile."""

from __future__ import annotations

from collections.abc import Iterator
from types import MappingProxyType

from mlcc.ir import index as ix
from mlcc.ir.evaluate import Sizes
from mlcc.problems import ScatterProblem, extent_of
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.cuda.templates.base import CudaTemplate
from mlcc.targets.cuda.templates.nests.per_thread import power_of_two_above
from mlcc.targets.cuda.templates.nests.warp_costs import WarpWork, footprint, time_us
from mlcc.targets.cuda.templates.occupancy import WARP
from mlcc.targets.cuda.templates.sequences.common import (
    columns_are_adjacent,
    combining,
    counts,
    element_method,
    sequence_kernel,
)
from mlcc.targets.template import Knobs

_SCATTER_ITEMS = 4  # Loads in flight in each thread, as in the header.
_READING = WarpWork(16 * _SCATTER_ITEMS, cache_cycles=8, l2_bytes=1024, round_trips=1)
_UPDATING = WarpWork(20, cache_cycles=WARP, l2_bytes=256, round_trips=0.5)
_STORING = WarpWork(30, cache_cycles=4, l2_bytes=256, round_trips=1)


class ScatterTemplate(CudaTemplate[ScatterProblem]):
    """Knobs: a block's `tile_m` rows by `tile_n` columns, and its `threads`."""

    name = "scatter"
    solves = ScatterProblem
    former_knobs = MappingProxyType({"rows": "tile_m", "columns": "tile_n"})

    def candidates(self, problem: ScatterProblem, sizes: Sizes) -> Iterator[Knobs]:
        most_rows, most_columns = (power_of_two_above(ix.upper(extent_of(axis))) for axis in problem.variables())
        tile_ms = (1,) if columns_are_adjacent(problem) else (min(8, most_rows), min(WARP, most_rows))
        tiles = ((tile_m, min(cells // tile_m, most_columns)) for tile_m in tile_ms for cells in (256, 1024, 4096))
        for tile_m, tile_n in dict.fromkeys(tiles):
            yield from ({"tile_m": tile_m, "tile_n": tile_n, "threads": threads} for threads in (128, 512))

    def estimate(self, problem: ScatterProblem, knobs: Knobs, sizes: Sizes) -> float:
        tile_m, tile_n, threads = (int(knobs[name]) for name in ("tile_m", "tile_n", "threads"))
        rows, sources, columns = counts(problem, sizes)
        targets_read = sources * (tile_m if problem.target.depends_on(problem.row) else 1)
        updates = sources * tile_m * min(tile_n / max(columns, 1), 1)

        work = WarpWork().then(_READING, -(-targets_read // (threads * _SCATTER_ITEMS)))
        work = work.then(_UPDATING, updates / threads)
        work = work.then(_STORING, -(-tile_m * tile_n // threads))
        blocks = -(-rows // tile_m) * -(-columns // tile_n)
        return time_us(work, blocks, threads, footprint(problem, sizes), self.target)

    def generate(self, problem: ScatterProblem, knobs: Knobs) -> CudaKernel:
        tile_m, tile_n, threads = (int(knobs[name]) for name in ("tile_m", "tile_n", "threads"))
        rows, columns = map(extent_of, problem.variables())
        same_targets = not problem.target.depends_on(problem.row)
        return sequence_kernel(
            problem,
            "Scatter",
            {"TILE_M": tile_m, "TILE_N": tile_n, "THREADS": threads, "SAME_TARGETS": same_targets},
            [*combining(problem.combine, problem.term.dtype), element_method(problem, "target", problem.target)],
            blocks=ix.ceil_divide(rows, tile_m) * ix.ceil_divide(columns, tile_n),
            shared_bytes=tile_m * tile_n * max(problem.term.dtype.bytes, 4),
        )


TEMPLATES = (ScatterTemplate,)
