"""The templates for scans, sorts and scatters. Their algorithms are in the headers; this spells out the elements."""

from __future__ import annotations

from collections.abc import Iterator, Mapping

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.primitives import identity_of
from mlcc.ir.strided import stride_along
from mlcc.plan.problems import ScanProblem, ScatterProblem, SequenceProblem, SortProblem, extent_of
from mlcc.targets.cuda import source
from mlcc.targets.cuda.emitter import Emitter, index_method, spell_literal
from mlcc.targets.cuda.template import KernelCode, Knobs, Template
from mlcc.targets.cuda.templates.nest_costs import WARP, Work, footprint, time_us
from mlcc.targets.cuda.templates.nests import power_of_two_above
from mlcc.targets.gpus import Target

_BARRIER_CYCLES, _SHUFFLE_CYCLES = 70, 28
_LARGEST_SORT_BYTES = 64 * 1024
_SORT_ITEMS, _SCATTER_ITEMS = 8, 4  # Loads in flight in each thread, as in the headers.


def _element_method(problem: SequenceProblem, name: str, value: sc.Scalar) -> str:
    emitter = Emitter(problem)
    result = emitter.value(value)
    signature = f"{source.C_TYPES[value.dtype]} {name}(const Parameters& p, int row, int source)"
    return source.method(signature, [*emitter.lines, f"return {result};"])


def _source(problem: SequenceProblem, kernel: str, constants: Mapping[str, int | bool]) -> str:
    """The file for the class template `kernel`, whose header has its name."""
    dtype, emitter = problem.term.dtype, Emitter(problem)
    emitter.bind(problem.result, "result")
    emitter.stores(problem.stores)
    extents = {"rows": problem.row, "sources": problem.source, "columns": problem.column}
    result_type = source.C_TYPES[problem.result.dtype]
    members = [
        *source.constants(constants),
        f"using Value = {source.C_TYPES[dtype]};",
        *(index_method(problem, name, extent_of(variable)) for name, variable in extents.items()),
        _element_method(problem, "term", problem.term),
        source.method(f"void store(const Parameters& p, int row, int column, {result_type} result)", emitter.lines),
    ]
    if isinstance(problem, ScanProblem | ScatterProblem):
        nothing = spell_literal(identity_of(problem.combine, dtype), dtype)
        members.append(f"using Combine = {problem.combine.capitalize()};")
        members.append(source.method("Value nothing()", [f"return {nothing};"]))
    if isinstance(problem, ScatterProblem):
        members.append(_element_method(problem, "target", problem.target))
    definitions = [source.struct("Body", members), f"using Kernel = {kernel}<Body>;"]
    return source.kernel_source(problem, f"{kernel.lower()}.cuh", definitions, constants["THREADS"])


def _counts(problem: SequenceProblem, sizes: Sizes) -> tuple[int, int, int]:
    """Rows, sources and columns."""
    rows, sources, columns = (
        ix.concrete(extent_of(one), sizes) for one in (problem.row, problem.source, problem.column)
    )
    return rows, sources, columns


def _columns_are_adjacent(problem: SequenceProblem) -> bool:
    along = stride_along(problem.stores[0].offset, problem.column)
    return problem.row == 0 or (along is not None and along[1] == 1)


class ScanTemplate(Template[ScanProblem]):
    """Knobs: `members` of the team that walks a row, and adjacent `items` that each member takes at a time."""

    name = "scan"
    solves = ScanProblem

    def candidates(self, problem: ScanProblem, target: Target, sizes: Sizes) -> Iterator[Knobs]:
        return ({"members": members, "items": items} for members in (1, WARP, 128, 512) for items in (1, 4, 8))

    def estimate(self, problem: ScanProblem, knobs: Knobs, target: Target, sizes: Sizes) -> float:
        members, items, (rows, _, columns) = int(knobs["members"]), int(knobs["items"]), _counts(problem, sizes)
        threads, size = max(members, 128), problem.term.dtype.bytes
        coalesced = _columns_are_adjacent(problem) == (members > 1)
        lines = 2 * items * ((items if members > 1 else 1) * size / 4 if coalesced else WARP)
        stalls = (members > 1) * 7 * _SHUFFLE_CYCLES + (members > WARP) * _BARRIER_CYCLES
        one_pass = Work(14 * items + 20 * (members > 1) + members // 10, lines, 32 * lines, 1, stalls, 2 * items)
        work = Work().then(one_pass, -(-columns // (members * items)))
        return time_us(work, -(-rows * members // threads), threads, footprint(problem, sizes), target)

    def generate(self, problem: ScanProblem, knobs: Knobs, target: Target) -> KernelCode:
        members = int(knobs["members"])
        threads = max(members, 128)
        text = _source(problem, "Scan", {"THREADS": threads, "MEMBERS": members, "ITEMS": int(knobs["items"])})
        blocks = ix.ceil_divide(extent_of(problem.row), threads // members)
        return KernelCode(text, blocks, threads, problem.sizes, 2 * (members // WARP) * problem.term.dtype.bytes)


class SortTemplate(Template[SortProblem]):
    """Knobs: the `capacity` of the buffer in entries, and `threads` in a block."""

    name = "sort"
    solves = SortProblem

    @staticmethod
    def _entry_bytes(problem: SortProblem) -> int:
        return 2 * max(problem.term.dtype.bytes, 4)

    def candidates(self, problem: SortProblem, target: Target, sizes: Sizes) -> Iterator[Knobs]:
        _, sources, columns = _counts(problem, sizes)
        largest = min(
            power_of_two_above(ix.upper(extent_of(problem.source))), _LARGEST_SORT_BYTES // self._entry_bytes(problem)
        )
        wishes = (max(64, 2 * columns), max(256, 4 * columns), max(1024, 8 * columns))
        for capacity in dict.fromkeys(min(power_of_two_above(wish), largest) for wish in wishes):
            useful = (threads for threads in (128, 512) if threads < sources)
            yield from ({"capacity": capacity, "threads": threads} for threads in (WARP, *useful))

    def estimate(self, problem: SortProblem, knobs: Knobs, target: Target, sizes: Sizes) -> float:
        capacity, threads, (rows, sources, columns) = (
            int(knobs["capacity"]),
            int(knobs["threads"]),
            _counts(problem, sizes),
        )
        batches = 1 if sources <= capacity else -(-2 * columns // capacity)
        # In random order, each sort of a full buffer lets it see `capacity / kept` times as much of the row.
        sorts, seen = 1, float(capacity)
        while seen < sources:
            sorts, seen = sorts + 1, seen * capacity / max(min(columns, capacity // 2), 1)
        size = min(capacity, power_of_two_above(sources))
        stages, pairs = size.bit_length() * (size.bit_length() - 1) // 2, -(-size // (2 * threads))
        stage = Work(8 + 16 * pairs, 8 * pairs * min(size / (2 * threads), 1), stall_cycles=_BARRIER_CYCLES)
        reading = Work(16 * _SORT_ITEMS, _SORT_ITEMS, 128 * _SORT_ITEMS, 1, _BARRIER_CYCLES, 2 * _SORT_ITEMS)
        work = (
            Work().then(stage, batches * sorts * stages).then(reading, batches * -(-sources // (threads * _SORT_ITEMS)))
        )
        return time_us(work, rows, threads, footprint(problem, sizes), target)

    def generate(self, problem: SortProblem, knobs: Knobs, target: Target) -> KernelCode:
        capacity, threads = int(knobs["capacity"]), int(knobs["threads"])
        text = _source(problem, "Sort", {"THREADS": threads, "CAPACITY": capacity, "DESCENDING": problem.descending})
        return KernelCode(
            text, extent_of(problem.row), threads, problem.sizes, capacity * self._entry_bytes(problem) + 4
        )


class ScatterTemplate(Template[ScatterProblem]):
    """Knobs: the `rows` and `columns` of a block's tile, and its `threads`."""

    name = "scatter"
    solves = ScatterProblem

    def candidates(self, problem: ScatterProblem, target: Target, sizes: Sizes) -> Iterator[Knobs]:
        most_rows, most_columns = (power_of_two_above(ix.upper(extent_of(one))) for one in problem.variables())
        heights = (1,) if _columns_are_adjacent(problem) else (min(8, most_rows), min(WARP, most_rows))
        tiles = ((rows, min(cells // rows, most_columns)) for rows in heights for cells in (256, 1024, 4096))
        for rows, columns in dict.fromkeys(tiles):
            yield from ({"rows": rows, "columns": columns, "threads": threads} for threads in (128, 512))

    def estimate(self, problem: ScatterProblem, knobs: Knobs, target: Target, sizes: Sizes) -> float:
        (rows, sources, columns), threads = _counts(problem, sizes), int(knobs["threads"])
        height, width = int(knobs["rows"]), int(knobs["columns"])
        looks = sources * (height if problem.target.depends_on(problem.row) else 1)
        hits = sources * height * min(width / max(columns, 1), 1)
        work = Work().then(Work(16 * _SCATTER_ITEMS, 8, 1024, 1), -(-looks // (threads * _SCATTER_ITEMS)))
        work = work.then(Work(20, WARP, 256, 0.5), hits / threads).then(
            Work(30, 4, 256, 1), -(-height * width // threads)
        )
        return time_us(work, -(-rows // height) * -(-columns // width), threads, footprint(problem, sizes), target)

    def generate(self, problem: ScatterProblem, knobs: Knobs, target: Target) -> KernelCode:
        shape = {name.upper(): int(value) for name, value in sorted(knobs.items())}
        text = _source(problem, "Scatter", {**shape, "SAME_TARGETS": not problem.target.depends_on(problem.row)})
        rows, columns = map(extent_of, problem.variables())
        blocks = ix.ceil_divide(rows, shape["ROWS"]) * ix.ceil_divide(columns, shape["COLUMNS"])
        shared_bytes = shape["ROWS"] * shape["COLUMNS"] * max(problem.term.dtype.bytes, 4)
        return KernelCode(text, blocks, shape["THREADS"], problem.sizes, shared_bytes)


TEMPLATES = (ScanTemplate(), SortTemplate(), ScatterTemplate())
