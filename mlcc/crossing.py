"""Decides where kernels are fused across layers: everywhere if the user says so, or else where that measured faster.

A model is planned both ways. The kernels that differ fall into *sites*, which share no ONNX node, and each site goes to
the side that its records favour.
"""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from mlcc.costing import costs_of
from mlcc.ir import Graph
from mlcc.options import Options
from mlcc.passes.pipeline import group_kernels
from mlcc.passes.search.costs import Gain
from mlcc.plan.groups import Crossing
from mlcc.plan.kernels import Kernel, Plan
from mlcc.plan.lowering import make_plan
from mlcc.schedules.database import Database
from mlcc.targets.backend import Backend


def plan_across_layers(graph: Graph, options: Options, backend: Backend) -> Plan:
    """Of a graph that has its precision, with every such fusion made."""
    return make_plan(group_kernels(graph, options, backend, lambda _: True), backend)


def may_cross(options: Options, backend: Backend) -> bool:
    return backend.fuses_layers and options.level > 0 and options.fuse_layers is not False and not options.megakernel


def choose_crossing(graph: Graph, options: Options, database: Database) -> Crossing | None:
    backend = database.backend
    if not may_cross(options, backend) or not (options.fuse_layers or database.own.records):
        return None
    if options.fuse_layers:
        return lambda _: True

    apart, fused = (
        make_plan(group_kernels(graph, options, backend), backend),
        plan_across_layers(graph, options, backend),
    )
    faster: set[str] = set()
    for origins, gone, new in _sites(apart.kernels, fused.kernels):
        gain = Gain.between(costs_of(gone, database), costs_of(new, database))
        if gain.is_clear and gain.source == "measured":
            faster |= origins
    return (lambda node: not faster.isdisjoint(node.origins)) if faster else None


def _sites(apart: Sequence[Kernel], fused: Sequence[Kernel]) -> Iterator[tuple[set[str], list[Kernel], list[Kernel]]]:
    """The ONNX nodes of each, and its kernels on either side."""
    common = {(x.problem, x.origins) for x in apart} & {(x.problem, x.origins) for x in fused}
    gone, new = ([x for x in kernels if (x.problem, x.origins) not in common] for kernels in (apart, fused))

    sites: list[set[str]] = []
    for kernel in (*gone, *new):
        touched = [site for site in sites if not site.isdisjoint(kernel.origins)]
        sites = [*(site for site in sites if site not in touched), set(kernel.origins).union(*touched)]
    for site in sites:
        before, after = ([x for x in kernels if not site.isdisjoint(x.origins)] for kernels in (gone, new))
        yield site, before, after
