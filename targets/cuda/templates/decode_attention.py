"""The template for attention with a few queries. See attention/decode.cuh."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from functools import lru_cache

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.index import Dim, Index
from mlcc.ir.types import Array
from mlcc.plan.problems import ACCUMULATOR, DecodeAttention, extent_of
from mlcc.targets.cuda import source
from mlcc.targets.cuda.emitter import Emitter, index_method
from mlcc.targets.cuda.template import Coverage, KernelCode, Knobs, Template
from mlcc.targets.cuda.templates import tiled_product as tiled
from mlcc.targets.cuda.templates.gather import Gather, zero_outside
from mlcc.targets.cuda.templates.prefetch import write_prefetches
from mlcc.targets.gpus import Target

_KNOBS = ("warps", "heads", "split", "width", "keys", "release")
_MOST_FRESH = 4  # Keys.
_MOST_SHARING = 128
_MOST_SUMS = 32  # In a thread.
_MOST_STEP_ELEMENTS = 32  # Of the keys that a thread has in flight.
_PREFETCHED_BYTES = 8 << 20  # In all. More would not arrive before the wait ends.
_CLUSTER_US = 0.4
_CLUSTERED_SHARE = 0.85  # Of the multiprocessors, which come in groups that clusters do not divide evenly.


@lru_cache(maxsize=256)
def _sharing(problem: DecodeAttention) -> int:
    """How many consecutive batches have the same keys and values, as grouped heads do."""
    batches = extent_of(problem.batch)
    for count in range(_MOST_SHARING, 1, -1):
        if ix.divides(count, batches):
            member = ix.variable("member", count)
            batch = ix.bind([problem.batch], [ix.variable("group", batches // count) * count + member])
            if not any(sc.substitute(one, batch).depends_on(member) for one in (problem.keys, problem.values)):
                return count
    return 1


@lru_cache(maxsize=256)
def _cached_keys(problem: DecodeAttention) -> Dim:
    """The first seam of a concatenation that has only a few keys behind it; or else, the number of keys."""
    keys = extent_of(problem.key)
    guards = (node for node in sc.walk(problem.keys, problem.values) if isinstance(node, sc.Holds))
    seams = [seam for node in guards for one in node.conditions for seam in (problem.key - one, problem.key + one + 1)]
    inside = [one for one in seams if ix.is_dim(one) and ix.never_negative(one) and ix.never_negative(keys - one)]
    late = [one for one in inside if ix.upper(keys - one) <= _MOST_FRESH]
    return max(late, key=lambda seam: ix.upper(keys - seam), default=keys)


@lru_cache(maxsize=256)
def _gather(problem: DecodeAttention, element: sc.Scalar, first: Dim, count: Dim, width: int, team: int) -> Gather:
    """`count` queries, keys or values from `first` on, padded with zeros to a chunk of `width` for each of a team."""
    sharing = 1 if element is problem.queries else _sharing(problem)
    batch = ix.variable("batch", extent_of(problem.batch) // sharing) * sharing
    outer, lane = first + ix.variable("outer", count), ix.variable("lane", width)
    inner = ix.variable("chunk", team) * width + lane
    variables = (problem.batch, problem.query, problem.key, problem.depth, problem.column)
    head = extent_of(problem.column if element.depends_on(problem.column) else problem.depth)
    padded = zero_outside(element, ix.bind(variables, (batch, outer, outer, inner, inner)), [head - 1 - inner])
    return Gather(problem, padded, ("batch", "outer", "chunk"), lane)


class _Kernel:
    """Everything that follows from a setting of the knobs."""

    def __init__(self, problem: DecodeAttention, knobs: Knobs) -> None:
        self.problem = problem
        self.warps, self.heads, self.split, self.width, self.keys = (int(knobs[name]) for name in _KNOBS[:-1])
        self.depth, self.columns = ix.concrete(extent_of(problem.depth)), ix.concrete(extent_of(problem.column))
        self.threads, self.team = 32 * self.warps, 1 << (max(self.depth, self.columns) // self.width - 1).bit_length()
        self.teams, self.queries = self.threads // self.team, ix.upper(extent_of(problem.query))
        self.rows, self.cached = self.heads * self.queries, _cached_keys(problem)
        self.fresh = extent_of(problem.key) - self.cached
        self.blocks = extent_of(problem.batch) // self.heads * self.split * ix.minimum(extent_of(problem.query), 1)
        quads = self.rows * self.columns // 4
        partial_sums = 24 * (self.warps * quads + (self.split * quads if self.split > 1 else 2))
        staged = 4 * self.team * self.width * (self.rows + 2 * max(ix.upper(self.fresh), 1))
        self.shared_bytes = partial_sums + staged + 16
        self.registers = 40 + self.rows * (self.width + self.keys + 2) + 2 * self.keys * self.width

    def gather(self, element: sc.Scalar, first: Dim, count: Dim) -> Gather:
        return _gather(self.problem, element, first, count, self.width, self.team)

    @property
    def key_bytes(self) -> int:
        """What is read for one cached key and its value."""
        return (
            sum(self.gather(one, 0, self.cached).bytes for one in (self.problem.keys, self.problem.values)) * self.team
        )

    def fits(self, target: Target) -> bool:
        is_small = self.rows * self.width <= _MOST_SUMS and self.keys * self.width <= _MOST_STEP_ELEMENTS
        return self.team <= 32 and is_small and self.shared_bytes <= target.shared_bytes_per_block


class DecodeAttentionTemplate(Template[DecodeAttention]):
    """Knobs: `warps`; the `heads` in a block; the `split` of the keys among a cluster's blocks; the `width` of a lane's
    part of a key; the `keys` that a lane takes in a step; and whether the next kernel's `release` comes on `entry` or
    after the `wait`."""

    name = "decode_attention"
    solves = DecodeAttention

    def candidates(self, problem: DecodeAttention, target: Target, sizes: Sizes) -> Iterator[Knobs]:
        keys = ix.concrete(extent_of(problem.key), sizes)
        heads = [count for count in range(1, 9) if _sharing(problem) % count == 0]
        splits = [count for count in (1, 2, 4, 8) if count == 1 or (target.has_clusters and keys >= 16 * count)]
        releases = ("entry", "wait") if target.has_dependent_launch else ("wait",)
        for values in itertools.product((8, 4), heads, splits, (4, 8), (2, 4, 8), releases):
            knobs: Knobs = dict(zip(_KNOBS, values, strict=True))
            kernel = _Kernel(problem, knobs)
            if kernel.fits(target) and (kernel.keys == 2 or kernel.keys * kernel.teams * kernel.split < 2 * keys):
                yield knobs

    def estimate(self, problem: DecodeAttention, knobs: Knobs, target: Target, sizes: Sizes) -> float:
        kernel = _Kernel(problem, knobs)
        share = math.ceil(max(ix.concrete(extent_of(problem.key), sizes), 1) / kernel.split)
        steps, blocks = math.ceil(share / kernel.teams / kernel.keys), max(ix.concrete(kernel.blocks, sizes), 1)
        shuffles = kernel.rows * (
            steps * kernel.keys * math.log2(kernel.team) + kernel.width * math.log2(32 / kernel.team)
        )
        arithmetic = steps * (kernel.keys * (kernel.rows * (2 * kernel.width + 8) + 30) + kernel.rows * kernel.width)
        issuing = max(kernel.warps / 4, 1.5) * (arithmetic + 3 * shuffles)
        busy = tiled.overlapped(issuing, share * kernel.key_bytes / tiled.L2_BYTES_PER_CYCLE)
        resident = tiled.resident_blocks(target, kernel.threads, kernel.registers, kernel.shared_bytes)
        places = math.ceil(blocks / _CLUSTERED_SHARE) if kernel.split > 1 else blocks
        computing = tiled.grid_us(target, places, resident, busy, (1 + steps / 2) * tiled.MEMORY_LATENCY_CYCLES)
        distinct = blocks * share * kernel.key_bytes * kernel.heads / _sharing(problem)
        fixed = tiled.LAUNCH_US + _CLUSTER_US * (kernel.split > 1) + 0.1 * (knobs["release"] == "wait")
        return fixed + tiled.with_memory(computing, distinct / (target.memory_gb_per_s * 1e3))

    def generate(self, problem: DecodeAttention, knobs: Knobs, target: Target) -> KernelCode:
        kernel = _Kernel(problem, knobs)
        definitions = [
            _config(kernel, knobs),
            source.struct("Queries", kernel.gather(problem.queries, 0, extent_of(problem.query)).members()),
            _source("Keys", kernel, problem.keys),
            _source("Values", kernel, problem.values),
            tiled.epilogue_of(problem, 4).definition(),
            "using Kernel = attention::Decode<Config, Queries, Keys, Values, Epilogue>;",
        ]
        resident = min(2, tiled.resident_blocks(target, kernel.threads, kernel.registers + 16, kernel.shared_bytes))
        return KernelCode(
            source.kernel_source(problem, "attention/decode.cuh", definitions, kernel.threads, resident=resident),
            blocks=kernel.blocks,
            threads=kernel.threads,
            sizes=problem.sizes,
            shared_bytes=kernel.shared_bytes,
            cluster=kernel.split,
            registers=kernel.registers,
        )

    def coverage(self, problem: DecodeAttention, knobs: Knobs, target: Target, tiles: Array) -> Coverage:
        return Coverage.of_pieces((problem.batch, tiles // int(knobs["split"]), int(knobs["heads"])))


def _source(name: str, kernel: _Kernel, element: sc.Scalar) -> str:
    parts = {"Cached": (0, kernel.cached), "Fresh": (kernel.cached, kernel.fresh)}
    return source.struct(
        name, (source.struct(part, kernel.gather(element, *keys).members()) for part, keys in parts.items())
    )


def _config(kernel: _Kernel, knobs: Knobs) -> str:
    problem = kernel.problem
    settings = {
        **{name.upper(): int(knobs[name]) for name in _KNOBS[:-1]},
        "TEAM": kernel.team,
        "SHARING": _sharing(problem),
        "QUERIES": kernel.queries,
        "COLUMNS": kernel.columns,
        "MOST_FRESH": ix.upper(kernel.fresh),
        "PREFETCHED": _PREFETCHED_BYTES // max(ix.concrete(kernel.blocks) * kernel.teams * kernel.key_bytes, 1),
        "SHARED_BYTES": kernel.shared_bytes,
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
        index_method(problem, "cached", kernel.cached),
        source.method("void prefetch(const Parameters& p, int batch, int outer, int chunk)", _prefetches(kernel)),
        source.method(
            "float score(const Parameters& p, int batch, int query, int key, float dot)",
            [*scorer.lines, f"return {score};"],
        ),
    ]
    return source.struct("Config", members)


def _prefetches(kernel: _Kernel) -> list[str]:
    gathers = [kernel.gather(one, 0, kernel.cached) for one in (kernel.problem.keys, kernel.problem.values)]
    emitter = Emitter(kernel.problem, gathers[0].lane)
    for gather in gathers:
        variables = (leaf for leaf in gather.element.leaves if isinstance(leaf, ix.Variable))
        known: list[Index] = [leaf.expression for leaf in variables]
        write_prefetches(emitter, gather.element, known, weights_only=False)
    return emitter.lines


TEMPLATES = (DecodeAttentionTemplate(),)
