"""Plans graphs, and executes a plan with NumPy: a check of fusion and memory planning that needs no compiler."""

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import ops
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator, grid
from mlcc.ir.interpreter import sizes_of
from mlcc.ir.ops.reductions import UFUNCS
from mlcc.ir.primitives import identity_of
from mlcc.options import Options, Precision
from mlcc.passes.dce import drop_dead_nodes
from mlcc.passes.fusion import fuse
from mlcc.passes.fusion.legalise import legalise
from mlcc.passes.pipeline import optimise
from mlcc.plan.kernels import Home
from mlcc.plan.lowering import make_plan
from mlcc.plan.problems import (
    AttentionProblem,
    DecodeAttention,
    Product,
    ScanProblem,
    SequenceProblem,
    SortProblem,
    extent_of,
)


def plan_of(graph, precision=Precision.TF32, level=1):
    exact = precision is Precision.FP32
    graph = drop_dead_nodes(legalise(optimise(graph, Options(precision, level))[0], strict_float32=exact))
    return make_plan(fuse(graph, enabled=level > 0), exact=exact)


def execute(plan, graph, feeds):
    """Intermediate tensors really share the arena, which starts out as NaN."""
    sizes, arena = sizes_of(graph, feeds), np.full(plan.arena.bytes, 255, np.uint8)
    memory = {port.buffer: feeds[port.name].ravel() for port in plan.inputs}
    for port in plan.outputs:
        memory[port.buffer] = np.full(ix.concrete(port.type.bytes, sizes), 255, np.uint8).view(port.type.dtype.numpy)
    for buffer, offset in plan.arena.offsets.items():
        memory[buffer] = arena[offset : offset + buffer.most_bytes].view(buffer.dtype.numpy)
    for kernel in plan.kernels:
        buffers = [one.array.ravel() if one.home is Home.WEIGHT else memory[one] for one in kernel.buffers]
        _run(kernel.problem, buffers, sizes)
    return {
        one.name: memory[one.buffer].reshape([ix.concrete(dim, sizes) for dim in one.type.shape])
        for one in plan.outputs
    }


def _run(problem, buffers, sizes):
    def over(*variables, arguments=()):
        shape = [ix.concrete(extent_of(one), sizes) for one in variables]
        return Evaluator(sizes, grid(variables, shape), arguments, buffers), shape

    def values(expression, *variables, arguments=()):
        evaluator, shape = over(*variables, arguments=arguments)
        return np.broadcast_to(evaluator.scalar(expression), shape)

    def strided(layout, outer, depth):
        if isinstance(layout, sc.Scalar):
            return values(layout, problem.batch, outer, depth)
        offset = layout.start + outer * layout.outer_stride + depth * layout.depth_stride
        return values(sc.load(problem.format.dtype, layout.buffer, offset), problem.batch, outer, depth)

    sums, sibling_sums = None, []
    if isinstance(problem, Product):
        left = values(problem.left.element, problem.batch, problem.row, problem.depth)
        sums, *sibling_sums = (
            left @ values(one.element, problem.batch, problem.depth, problem.column) for one in problem.rights
        )
    elif isinstance(problem, AttentionProblem | DecodeAttention):
        keys = strided(problem.keys, problem.key, problem.depth).swapaxes(1, 2)
        dots = strided(problem.queries, problem.query, problem.depth) @ keys
        scores = values(problem.score, problem.batch, problem.query, problem.key, arguments=[dots])
        with np.errstate(invalid="ignore"):
            powers = np.exp(scores - scores.max(-1, keepdims=True))
        weights = powers / powers.sum(-1, keepdims=True)
        sums = (np.nan_to_num(weights) if problem.zero_nan_weights else weights) @ strided(
            problem.values, problem.key, problem.column
        )
    elif isinstance(problem, SequenceProblem):
        terms = values(problem.term, problem.row, problem.source)
        sums = _sequence(problem, terms, lambda: values(problem.target, problem.row, problem.source), sizes)
    evaluator, _ = over(*problem.variables(), arguments=[sums, *sibling_sums])
    for store in problem.stores:
        offset, value, mask = np.broadcast_arrays(
            evaluator.index(store.offset), evaluator.scalar(store.value), evaluator.holds(store.mask)
        )
        buffers[store.buffer][offset[mask]] = value[mask]


def _sequence(problem, terms, targets, sizes):
    columns = ix.concrete(extent_of(problem.column), sizes)
    if isinstance(problem, ScanProblem):
        return ops.Scan(problem.combine, 1).reference([terms], sizes)
    if isinstance(problem, SortProblem):
        return ops.Sort(1, columns, problem.descending).reference([terms], sizes)
    lands = targets()[:, None, :] == np.arange(columns)[:, None]
    nothing = np.asarray(identity_of(problem.combine, problem.term.dtype), terms.dtype)
    return UFUNCS[problem.combine].reduce(np.where(lands, terms[:, None, :], nothing), -1, terms.dtype)
