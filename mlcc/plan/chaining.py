"""Joins kernels into chains: back-to-back products, an inverted residual, or a product and the pooling behind it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from itertools import pairwise

from mlcc.ir import index as ix
from mlcc.ir import ops
from mlcc.ir import scalar as sc
from mlcc.plan.groups import Fusion, Group
from mlcc.plan.inlining import Inliner
from mlcc.plan.kernels import Buffer, Home, Kernel
from mlcc.plan.matrices import MatrixLowering
from mlcc.plan.stencils import stencil_problem, windows_of
from mlcc.plan.storage import Memory
from mlcc.problems import Access, Chain, Gemm, Problem, Stencil, Strided, extent_of

# In the order in which they claim kernels: the one that saves most goes first.
_SHAPES = ((Gemm, Stencil, Gemm), (Stencil, Gemm), (Gemm, Stencil), (Gemm, Gemm))


def chain_kernels(
    kernels: Mapping[Group, Kernel], fusion: Fusion, memory: Memory, solves: Callable[[Problem], bool]
) -> list[Kernel]:
    """A chain runs where its last link did. So nothing that its earlier ones read may be updated in place."""
    crosses = fusion.crosses
    if not crosses or any(isinstance(node.op, ops.Update) for node in fusion.graph.nodes):
        return list(kernels.values())

    following, remaining = _only_readers(kernels), dict(kernels)
    kinds = {x: Stencil if windows_of(x) else type(kernel.problem) for x, kernel in kernels.items()}
    for shape in _SHAPES:
        for group in kernels:
            run = [group]
            while len(run) < len(shape) and run[-1] in following and crosses(following[run[-1]].anchor):
                run.append(following[run[-1]])
            if tuple(map(kinds.get, run)) != shape:
                continue

            chained = _chained({member: kernels[member] for member in run}, fusion, memory)
            if chained and solves(chained.problem):
                remaining[run[-1]] = chained
                kinds |= dict.fromkeys(run, Chain)
                remaining = {member: kernel for member, kernel in remaining.items() if member not in run[:-1]}
    return list(remaining.values())


def _only_readers(kernels: Mapping[Group, Kernel]) -> dict[Group, Group]:
    """For each kernel that writes one whole tensor, which one other reads, that other."""
    users: defaultdict[Buffer, list[Group]] = defaultdict(list)
    for group, kernel in kernels.items():
        for buffer in kernel.buffers:
            users[buffer].append(group)

    written = {group: kernel.accessed(Access.WRITE) for group, kernel in kernels.items() if not group.pieces}
    single = {group: buffers[0] for group, buffers in written.items() if [x.home for x in buffers] == [Home.ARENA]}
    return {group: users[buffer][1] for group, buffer in single.items() if len(users[buffer]) == 2}


def _chained(kernels: Mapping[Group, Kernel], fusion: Fusion, memory: Memory) -> Kernel | None:
    on_chip = [kernel.accessed(Access.WRITE)[0] for kernel in kernels.values()][:-1]
    inliner = Inliner(fusion, memory, next(iter(kernels)), on_chip)
    lowered: list[Problem] = []
    for group in kernels:
        inliner.move_on(group)
        windows = windows_of(group) or ()
        lowered += [
            MatrixLowering(inliner, group.absorption).problem()
            if group.absorption
            else stencil_problem(inliner, windows)
        ]

    links: Sequence[Problem] = [replace(link, slots=inliner.slots, exact=inliner.is_exact) for link in lowered]
    if not all(_feeds(*pair) for pair in pairwise(links)):
        return None
    first, second = (link if isinstance(link, Gemm) else None for link in (links[0], links[-1]))
    stencil = next((link for link in links if isinstance(link, Stencil)), None)
    chain = Chain(tuple(inliner.buffers.values()), links[-1].stores, inliner.is_exact, first, stencil, second)

    name = "_".join(kernel.name.split("_")[0] for kernel in kernels.values())
    origins = tuple(dict.fromkeys(origin for kernel in kernels.values() for origin in kernel.origins))
    return Kernel(name, chain, tuple(inliner.buffers), origins)


def _feeds(writer: Problem, reader: Problem) -> bool:
    """Whether the writer's rows and columns are just the reader's pixels and channels, which it reads nowhere else."""
    (batch, row, column), (store, *others) = writer.variables(), writer.stores
    if isinstance(reader, Stencil):
        source, shape = reader.image.element, reader.image.shape
        is_whole = source is sc.load(source.dtype, store.buffer, ix.flatten(ix.axes_of(shape), shape))
        rows, columns, pitch = ix.product(shape[:-1]), shape[-1], shape[-1]
    elif isinstance(reader, Gemm) and isinstance(matrix := reader.left.layout, Strided):
        source, is_whole = reader.left.element, matrix == Strided(store.buffer, 0, matrix.outer_stride, 1)
        rows, columns, pitch = extent_of(reader.row), extent_of(reader.depth), matrix.outer_stride
    else:
        return False

    is_matrix = (extent_of(row), extent_of(column), store.offset) == (rows, columns, row * pitch + column)
    rest = sc.walk(*(value for value in reader.expressions() if value is not source))
    reads_again = any(isinstance(node, sc.Load) and node.buffer == store.buffer for node in rest)
    return is_whole and is_matrix and batch == 0 and not (others or store.mask or reads_again)
