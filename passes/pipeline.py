"""The passes, in order."""

from __future__ import annotations

from dataclasses import replace
from functools import partial

from mlcc.ir import Graph, ops, verify
from mlcc.options import Options, Precision
from mlcc.passes.attention import fuse_attention, fuse_forward_attention
from mlcc.passes.common.sensitivity import Sensitivity, find_sensitivity
from mlcc.passes.constant_folding import fold_constants
from mlcc.passes.conv_bn import fold_batch_norms
from mlcc.passes.cse import share_equal_nodes
from mlcc.passes.dce import drop_dead_nodes
from mlcc.passes.deep_products import split_deep_products
from mlcc.passes.fewer_rows import multiply_fewer_rows
from mlcc.passes.fold_scales import fold_scales
from mlcc.passes.fusion import fuse
from mlcc.passes.fusion.legalise import legalise
from mlcc.passes.fusion.norms import fold_norms
from mlcc.passes.layout import sink_views
from mlcc.passes.manager import Pass, PassManager
from mlcc.passes.merge_elementwise import merge_elementwise
from mlcc.passes.mixed_precision import HALF_TYPES, Excerpt, kept_from_the_start, mix_precision
from mlcc.passes.picked_weights import pick_weights
from mlcc.passes.quantised.motion import move_conversions, of_codes
from mlcc.passes.quantised.products import multiply_codes
from mlcc.passes.quantised.requantising import shorten_requantising
from mlcc.passes.quantised.weights import pack_weights
from mlcc.passes.reproducible_rounding import round_reproducibly
from mlcc.passes.simplify import simplify
from mlcc.passes.substitution.greedy import substitute_greedily
from mlcc.plan.groups import Crossing, Fusion
from mlcc.targets.backend import Backend

DCE = Pass("dce", drop_dead_nodes)  # Needed only once: the rewriter drops what a pass leaves unread.
LOCAL = (
    Pass("constant-folding", fold_constants),
    Pass("simplify", simplify),
    Pass("cse", share_equal_nodes),
    Pass("conv-bn", fold_batch_norms),
)
SHAPING = (Pass("merge-elementwise", merge_elementwise), Pass("layout", sink_views), Pass("rows", multiply_fewer_rows))
ATTENTION = (Pass("attention", fuse_attention),)
FOLD_SCALES = Pass("fold-scales", fold_scales)
WEIGHTS = (
    Pass("pick-weights", pick_weights),
    FOLD_SCALES,
    Pass("substitution", substitute_greedily),
    Pass("requantising", shorten_requantising),
)

# Each stage joins those before it, and together they run until none changes the graph. So a pass sees a graph that
# the earlier stages are done with: attention sees one spelling, and takes its scales before the weights can.
STAGES = (LOCAL, SHAPING, ATTENTION, WEIGHTS)


def canonicalise(graph: Graph, passes: PassManager | None = None) -> Graph:
    """The graph in its simplest form, in the file's own types."""
    passes = passes or PassManager(graph)
    graph = passes.run(DCE, graph)
    steps: list[Pass] = []
    for stage in STAGES:
        steps += stage
        graph = passes.run_to_fixed_point(steps, graph)
    return graph


def apply_precision(
    graph: Graph, options: Options, passes: PassManager | None = None, excerpt: Excerpt | None = None
) -> Graph:
    """The graph with the storage types that the options ask for. It comes last: other passes would undo it."""
    if (half := HALF_TYPES.get(options.precision)) is None:
        return graph
    step = Pass("mixed-precision", partial(mix_precision, half=half, keep_fp32=options.keep_fp32, excerpt=excerpt))
    return (passes or PassManager(graph)).run(step, graph)


def keep_quantised(graph: Graph, passes: PassManager, *, float8: bool, byte_blocks: bool = False) -> Graph:
    """The graph with products of codes, and packed weights. It comes first: other passes would hide the conversions."""
    if not any(map(of_codes, graph.nodes)):
        return graph
    steps = (
        Pass("fold-codes", partial(fold_constants, spared=of_codes)),
        Pass("move-conversions", move_conversions),
        Pass("multiply-codes", partial(multiply_codes, float8=float8)),
        Pass("pack-weights", partial(pack_weights, byte_blocks=byte_blocks)),
    )
    for step in steps:
        graph = passes.run(step, graph)
    return graph


def prepare(graph: Graph, options: Options, backend: Backend, passes: PassManager) -> Graph:
    """Everything that comes before the search."""
    graph = passes.run(DCE, graph)
    if any(isinstance(node.op, ops.MatMul) and node.op.deep for node in graph.nodes):
        graph = passes.run(Pass("deep-products", split_deep_products), graph)
    if options.level == 0:
        return graph
    float8 = backend.multiplies_float8 and options.precision is not Precision.FP32  # Such sums are not strict.
    graph = keep_quantised(graph, passes, float8=float8, byte_blocks=backend.multiplies_byte_blocks)
    graph = canonicalise(graph, passes)
    if options.gradient_of is None and not options.trains:
        return graph
    fused = passes.run(Pass("forward-attention", fuse_forward_attention), graph)
    return graph if fused is graph else canonicalise(fused, passes)


def group_kernels(graph: Graph, options: Options, backend: Backend, crosses: Crossing | None = None) -> Fusion:
    """Everything that comes after precision."""
    graph = fold_norms(graph, crosses) if crosses else graph
    sensitivity = _sensitivity(graph, options)
    legal = round_reproducibly(drop_dead_nodes(legalise(graph, backend, sensitivity.strict)))
    verify(legal, "legalise")
    sensitivity = sensitivity if legal is graph else _sensitivity(legal, options)
    return fuse(legal, backend, sensitivity, enabled=options.level > 0, crosses=crosses)


def _sensitivity(graph: Graph, options: Options) -> Sensitivity:
    if options.precision is Precision.FP32:
        return Sensitivity(strict=set(graph.nodes), exact=set(graph.nodes))
    found, kept = find_sensitivity(graph), kept_from_the_start(graph, options.keep_fp32)
    return replace(found, strict=found.strict | kept, exact=found.exact | kept)
