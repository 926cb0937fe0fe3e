"""Plans graphs, and executes a plan with NumPy: a check of fusion and memory planning that needs no compiler."""

import math

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir.interpreter import implied_sizes
from mlcc.options import Options, Precision
from mlcc.passes.manager import PassManager
from mlcc.passes.mixed_precision import check_patterns
from mlcc.passes.pipeline import apply_precision, group_kernels, prepare
from mlcc.plan.kernels import Home
from mlcc.plan.lowering import make_plan
from mlcc.problems import extent_of
from tests.support.backends import BACKEND


def optimise(graph, options, observe=None):
    """The graph after the passes, without the search, and what each pass did."""
    check_patterns(graph, options.keep_fp32)
    passes = PassManager(graph, observe)
    return apply_precision(prepare(graph, options, BACKEND, passes), options, passes), passes.records


def plan_of(graph, precision=Precision.TF32, level=1, backend=BACKEND):
    options = Options(precision, level)
    return make_plan(group_kernels(optimise(graph, options)[0], options, backend), backend)


def execute(plan, graph, feeds):
    """Intermediate tensors really share the arena, which starts out as NaN."""
    sizes, arena = implied_sizes(graph.declared, feeds), np.full(plan.arena.bytes, 255, np.uint8)
    memory = {port.buffer: feeds[port.name].ravel() for port in plan.inputs}
    for port in plan.outputs:
        memory[port.buffer] = np.full(ix.concrete(port.type.bytes, sizes), 255, np.uint8).view(port.type.dtype.numpy)
    for buffer, offset in plan.arena.offsets.items():
        memory[buffer] = arena[offset : offset + buffer.most_bytes].view(buffer.dtype.numpy)
    for kernel in plan.kernels:
        buffers = [buffer.array.ravel() if buffer.home is Home.WEIGHT else memory[buffer] for buffer in kernel.buffers]
        _run(kernel.problem, buffers, sizes)
    return {
        port.name: memory[port.buffer].reshape([ix.concrete(dim, sizes) for dim in port.type.shape])
        for port in plan.outputs
    }


def _run(problem, buffers, sizes):
    """The problem's own reference, at every point."""
    groups = [[ix.concrete(extent_of(variable), sizes) for variable in group] for group in problem.axis_groups()]
    points = {}
    for variables, extents, flat in zip(
        problem.axis_groups(), groups, np.indices([math.prod(group) for group in groups], sparse=True), strict=True
    ):
        if not flat.size:
            return
        points |= dict(zip(variables, np.unravel_index(flat, extents) if extents else (), strict=True))
    for store, (offsets, values) in zip(problem.all_stores(), problem.reference(sizes, buffers, points), strict=True):
        buffers[store.buffer][offsets] = values
