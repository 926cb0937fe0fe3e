"""Flash decoding: attention for a few queries, with the keys divided among a cluster.

Its operands are formulas, evaluated in float32. See attention/flash_decoding.cuh.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache
from types import MappingProxyType

from mlcc.ir import Node
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Dim, Index
from mlcc.ir.types import Array
from mlcc.plan.absorption import Absorption
from mlcc.problems import ACCUMULATOR, AttentionProblem, Format, extent_of
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.emitter import Emitter, index_method
from mlcc.targets.cuda.codegen.hints import write_prefetches
from mlcc.targets.cuda.codegen.prologue import PrologueCode, zero_outside
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.cuda.templates import costs, occupancy
from mlcc.targets.cuda.templates.attention.absorption import decoding_absorption
from mlcc.targets.cuda.templates.base import Coverage, CudaTemplate
from mlcc.targets.cuda.templates.gemm import tiled
from mlcc.targets.gpus import Target
from mlcc.targets.template import Knobs

_KNOBS = ("warps", "heads", "split_k", "width", "items", "release")
_MOST_FRESH = 4  # Keys.
_MOST_SUMS = 32  # In a thread.
_MOST_STEP_ELEMENTS = 32  # Of the keys that a thread has in flight.
_PREFETCHED_BYTES = 8 << 20  # In all. More would not arrive before the wait ends.
_CLUSTER_US = 0.4
_LATE_RELEASE_US = 0.1


def _keys_and_values(problem: AttentionProblem) -> tuple[sc.Scalar, sc.Scalar]:
    return problem.keys.element, problem.values.element


@lru_cache(maxsize=256)
def _cached_keys(problem: AttentionProblem) -> Dim:
    """The first seam of a concatenation that has only a few keys behind it; or else, the number of keys."""
    keys = extent_of(problem.key)
    guards = (node for node in sc.walk(*_keys_and_values(problem)) if isinstance(node, sc.Holds))
    conditions = [condition for guard in guards for condition in guard.conditions]
    seams = [seam for condition in conditions for seam in (problem.key - condition, problem.key + condition + 1)]
    inside = [seam for seam in seams if ix.is_dim(seam) and ix.never_negative(seam) and ix.never_negative(keys - seam)]
    late = [seam for seam in inside if ix.upper(keys - seam) <= _MOST_FRESH]
    return max(late, key=lambda seam: ix.upper(keys - seam), default=keys)


@lru_cache(maxsize=256)
def _prologue(
    problem: AttentionProblem, element: sc.Scalar, first: Dim, count: Dim, width: int, team: int
) -> PrologueCode:
    """`count` queries, keys or values from `first` on, padded with zeros to a chunk of `width` for each of a team."""
    sharing = 1 if element is problem.queries.element else problem.sharing
    batch = ix.variable("batch", extent_of(problem.batch) // sharing) * sharing
    outer, lane = first + ix.variable("outer", count), ix.variable("lane", width)
    inner = ix.variable("chunk", team) * width + lane
    variables = (problem.batch, problem.query, problem.key, problem.depth, problem.column)
    head = extent_of(problem.column if element.depends_on(problem.column) else problem.depth)
    padded = zero_outside(element, ix.bind(variables, (batch, outer, outer, inner, inner)), [head - 1 - inner])
    return PrologueCode(problem, padded, ("batch", "outer", "chunk"), lane)


class DecodingTiling:
    """Everything that follows from a setting of the knobs."""

    def __init__(self, problem: AttentionProblem, knobs: Knobs) -> None:
        self.problem = problem
        self.warps, self.heads, self.split_k, self.width, self.items = (int(knobs[name]) for name in _KNOBS[:-1])
        self.columns = ix.concrete(extent_of(problem.column))
        self.queries = ix.upper(extent_of(problem.query))
        self.rows = self.heads * self.queries
        self.cached = _cached_keys(problem)
        self.fresh = extent_of(problem.key) - self.cached

        # A team is the lanes that share a key.
        chunks = max(ix.concrete(extent_of(problem.depth)), self.columns) // self.width
        self.team = 1 << (chunks - 1).bit_length()
        self.threads = occupancy.WARP * self.warps
        self.teams = self.threads // self.team
        self.blocks = extent_of(problem.batch) // self.heads * self.split_k * ix.minimum(extent_of(problem.query), 1)

        quads = self.rows * self.columns // 4
        partial_sums_bytes = 24 * (self.warps * quads + (self.split_k * quads if self.split_k > 1 else 2))
        staged_bytes = 4 * self.team * self.width * (self.rows + 2 * max(ix.upper(self.fresh), 1))
        self.shared_bytes = partial_sums_bytes + staged_bytes + 16
        self.registers = 40 + self.rows * (self.width + self.items + 2) + 2 * self.items * self.width

    def prologue(self, element: sc.Scalar, first: Dim, count: Dim) -> PrologueCode:
        return _prologue(self.problem, element, first, count, self.width, self.team)

    @property
    def cache_prologues(self) -> list[PrologueCode]:
        return [self.prologue(element, 0, self.cached) for element in _keys_and_values(self.problem)]

    @property
    def key_bytes(self) -> int:
        """What is read for one cached key and its value."""
        return sum(prologue.bytes for prologue in self.cache_prologues) * self.team

    def fits(self, target: Target) -> bool:
        is_small = self.rows * self.width <= _MOST_SUMS and self.items * self.width <= _MOST_STEP_ELEMENTS
        return self.team <= 32 and is_small and self.shared_bytes <= target.shared_bytes_per_block


class FlashDecoding(CudaTemplate[AttentionProblem]):
    """Knobs: `warps`; the `heads` in a block; `split_k`, the blocks of a cluster that share the keys; the `width` of
    a lane's part of a key; `items`, the keys that a lane takes in a step; and whether the next kernel's `release`
    comes on `entry` or after the `wait`.
    """

    name = "decode_attention"
    solves = AttentionProblem
    former_knobs = MappingProxyType({"split": "split_k", "keys": "items"})

    def absorbs(self, node: Node, format: Format) -> Absorption | None:
        return decoding_absorption(node)

    def may_release_on_entry(self, problem: AttentionProblem) -> bool:
        return not problem.layouts

    def candidates(self, problem: AttentionProblem, sizes: Sizes) -> Iterator[Knobs]:
        if problem.layouts:
            return
        keys = ix.concrete(extent_of(problem.key), sizes)
        heads = [count for count in range(1, 9) if problem.sharing % count == 0]
        splits = [count for count in (1, 2, 4, 8) if count == 1 or (self.target.has_clusters and keys >= 16 * count)]
        releases = ("entry", "wait") if self.target.has_dependent_launch else ("wait",)
        for values in itertools.product((8, 4), heads, splits, (4, 8), (2, 4, 8), releases):
            knobs: Knobs = dict(zip(_KNOBS, values, strict=True))
            tiling = DecodingTiling(problem, knobs)
            keys_per_step = tiling.items * tiling.teams * tiling.split_k
            if tiling.fits(self.target) and (tiling.items == 2 or keys_per_step < 2 * keys):
                yield knobs

    def estimate(self, problem: AttentionProblem, knobs: Knobs, sizes: Sizes) -> float:
        tiling = DecodingTiling(problem, knobs)
        rows, width, items = tiling.rows, tiling.width, tiling.items
        blocks = max(ix.concrete(tiling.blocks, sizes), 1)
        own_keys = math.ceil(max(ix.concrete(extent_of(problem.key), sizes), 1) / tiling.split_k)
        steps = math.ceil(own_keys / tiling.teams / items)

        shuffles = rows * (steps * items * math.log2(tiling.team) + width * math.log2(32 / tiling.team))
        arithmetic = steps * (items * (rows * (2 * width + 8) + 30) + rows * width)
        issue_cycles = max(tiling.warps / 4, 1.5) * (arithmetic + 3 * shuffles)
        busy_cycles = costs.overlapped(issue_cycles, own_keys * tiling.key_bytes / costs.L2_BYTES_PER_CYCLE)
        waiting_cycles = (1 + steps / 2) * costs.MEMORY_LATENCY_CYCLES

        resident = occupancy.resident_blocks(self.target, tiling.threads, tiling.registers, tiling.shared_bytes)
        places = math.ceil(blocks / costs.CLUSTERED_SHARE) if tiling.split_k > 1 else blocks
        computing_us = costs.grid_us(self.target, places, resident, busy_cycles, waiting_cycles)
        distinct_bytes = blocks * own_keys * tiling.key_bytes * tiling.heads / problem.sharing

        fixed_us = costs.LAUNCH_US + (_CLUSTER_US if tiling.split_k > 1 else 0)
        if knobs["release"] == "wait":
            fixed_us += _LATE_RELEASE_US
        return fixed_us + costs.with_memory(computing_us, distinct_bytes / self.target.bytes_per_us)

    def generate(self, problem: AttentionProblem, knobs: Knobs) -> CudaKernel:
        tiling = DecodingTiling(problem, knobs)
        definitions = [
            _config(tiling, knobs),
            source.struct("Queries", tiling.prologue(problem.queries.element, 0, extent_of(problem.query)).members()),
            _cache_definition("Keys", tiling, problem.keys.element),
            _cache_definition("Values", tiling, problem.values.element),
            tiled.epilogue_of(problem, 4).definition(),
            "using Kernel = attention::FlashDecoding<Config, Queries, Keys, Values, Epilogue>;",
        ]
        resident = occupancy.resident_blocks(self.target, tiling.threads, tiling.registers + 16, tiling.shared_bytes)
        return CudaKernel(
            problem=problem,
            header="attention/flash_decoding.cuh",
            definitions=definitions,
            resident=min(resident, 2),
            blocks=tiling.blocks,
            threads=tiling.threads,
            shared_bytes=tiling.shared_bytes,
            cluster=tiling.split_k,
            registers=tiling.registers,
        )

    def coverage(self, problem: AttentionProblem, knobs: Knobs, tiles: Array) -> Coverage:
        return Coverage.of_pieces((problem.batch, tiles // int(knobs["split_k"]), int(knobs["heads"])))


def _cache_definition(name: str, tiling: DecodingTiling, element: sc.Scalar) -> str:
    parts = {"Cached": (0, tiling.cached), "Fresh": (tiling.cached, tiling.fresh)}
    structs = [source.struct(part, tiling.prologue(element, *keys).members()) for part, keys in parts.items()]
    return source.struct(name, structs)


def _config(tiling: DecodingTiling, knobs: Knobs) -> str:
    problem = tiling.problem
    settings = {
        **{name.upper(): int(knobs[name]) for name in _KNOBS[:-1]},
        "TEAM": tiling.team,
        "SHARING": problem.sharing,
        "QUERIES": tiling.queries,
        "COLUMNS": tiling.columns,
        "MOST_FRESH": ix.upper(tiling.fresh),
        "PREFETCHED": _PREFETCHED_BYTES // max(ix.concrete(tiling.blocks) * tiling.teams * tiling.key_bytes, 1),
        "SHARED_BYTES": tiling.shared_bytes,
        "ZERO_NAN_WEIGHTS": problem.zero_nan_weights,
        "RELEASES_ON_ENTRY": knobs["release"] == "entry",
    }

    scorer = Emitter(problem)
    scorer.bind(ACCUMULATOR, "dot")
    score = scorer.value(problem.score)

    members = [
        *source.constants(settings),
        "using Math = math;",
        index_method(problem, "keys", extent_of(problem.key)),
        index_method(problem, "cached", tiling.cached),
        source.method("void prefetch(const Parameters& p, int batch, int outer, int chunk)", _prefetches(tiling)),
        source.method(
            "float score(const Parameters& p, int batch, int query, int key, float dot)",
            [*scorer.lines, f"return {score};"],
        ),
    ]
    return source.struct("Config", members)


def _prefetches(tiling: DecodingTiling) -> list[str]:
    prologues = tiling.cache_prologues
    emitter = Emitter(tiling.problem, prologues[0].lane)
    for prologue in prologues:
        variables = (leaf for leaf in prologue.element.leaves if isinstance(leaf, ix.Variable))
        known: list[Index] = [leaf.expression for leaf in variables]
        write_prefetches(emitter, prologue.element, known, weights_only=False)
    return emitter.lines


TEMPLATES = (FlashDecoding,)
