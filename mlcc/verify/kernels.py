"""Finds the kernel at which a build goes wrong.

The model is compiled again with the same flags and the same fusion, except that every tensor between kernels is also
an output. Each is compared with what the interpreter gives for the same node when nothing is rounded below float32.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from mlcc.building import analyse, write_build
from mlcc.description import Json
from mlcc.flags import stored_options
from mlcc.ir import Array, Graph, Node, ops
from mlcc.ir.blocks import Block, Partition
from mlcc.ir.interpreter import Machine, implied_sizes
from mlcc.ir.types import widen
from mlcc.passes.common.products import matrix_operands
from mlcc.plan.kernels import Kernel
from mlcc.targets.backend import find_backend
from mlcc.verify.comparison import Comparison, compare
from mlcc.verify.outputs import Verification, bound_of
from mlcc.verify.running import load_build

log = logging.getLogger("mlcc")


@dataclass(frozen=True)
class KernelCheck:
    """One tensor that a launch wrote. `largest` is the greatest finite magnitude among its right values."""

    launch: int
    kernel: Kernel
    node: Node
    comparison: Comparison
    largest: float
    remedy: tuple[str, ...]  # The ONNX nodes that `--keep-fp32` must match for the tensor never to be narrowed.

    @property
    def limit(self) -> float:
        """The greatest finite value of the type that the tensor is stored in."""
        dtype = self.node.dtype
        return float(np.nextafter(*np.array([np.inf, 0], dtype.numpy))) if dtype.is_float else np.inf

    @property
    def overflows(self) -> bool:
        return self.largest > self.limit

    @property
    def passed(self) -> bool:
        return self.comparison.passed and not self.overflows


def check_kernels(model: Path, verification: Verification, plugins: Sequence[Path] = ()) -> list[KernelCheck]:
    """A check for each tensor between kernels, in launch order, on the inputs that were verified."""
    manifest, feeds = verification.manifest, verification.feeds
    options = stored_options(manifest, plugins)
    analysis = analyse(model, manifest["name"], options, find_backend(manifest["target"]), expose=True)
    if manifest.get("state") or manifest.get("usual_plan"):
        log.warning("the kernels below are those of one plan with no state, whose tensors can all be seen")
    elif _fused_nodes(analysis.manifest) != _fused_nodes(manifest):
        log.warning("%s now compiles to other kernels than the build has; the numbers below are the new ones'", model)

    with TemporaryDirectory(prefix="mlcc-") as scratch:
        write_build(analysis, Path(scratch), link=not verification.emulated)
        with load_build(Path(scratch), emulate=verification.emulated) as build, build.context() as context:
            context.seed(0)
            names = [output.name for output in build.get_outputs()]
            found = dict(zip(names, context.run(names, feeds), strict=True))

    log.info("interpreting the optimised graph in float32")
    program = analysis.program
    bound = max(bound_of(port, manifest) for port in manifest["outputs"])
    boundaries = {boundary.node: boundary for boundary in program.boundaries}
    checks: list[KernelCheck] = []

    def check(graph: Graph, node: Node, expected: Array) -> None:
        if boundary := boundaries.get(node):
            kernel = program.plan.kernels[boundary.launch]
            comparison = compare(widen(found.pop(boundary.name)), expected, bound)
            largest = float(np.abs(expected[np.isfinite(expected)].astype(np.float64)).max(initial=0))
            checks.append(KernelCheck(boundary.launch, kernel, node, comparison, largest, _remedy(graph, node)))

    _UnroundedMachine(program.partition, feeds, check).run(program.partition.steps)
    return sorted(checks, key=lambda check: check.launch)


def _fused_nodes(manifest: Json) -> list[list[str]]:
    return [kernel["nodes"] for kernel in manifest["kernels"]]


def _remedy(graph: Graph, node: Node) -> tuple[str, ...]:
    """The node's own name, and those of the products that read it, since they would narrow their operand again."""
    if not node.dtype.is_half:
        return ()
    holders, products = [node], []
    for holder in holders:
        products += [reader for reader in graph.users[holder] if holder in matrix_operands(reader)]
        holders += [reader for reader in graph.users[holder] if reader.op.only_moves_data and reader not in holders]
    return tuple(culprit.origins[-1] for culprit in (node, *products) if culprit.origins)


class _UnroundedMachine(Machine[Block]):
    """Shows `observe` each node's value, in its arithmetic type. A value is dropped once its last reader has run."""

    def __init__(
        self, partition: Partition, feeds: Mapping[str, Array], observe: Callable[[Graph, Node, Array], None]
    ) -> None:
        super().__init__(implied_sizes({name: port.type for name, port in partition.inputs.items()}, feeds))
        self._observe = observe
        for name, port in partition.inputs.items():
            self.assign(port.local, 0, np.asarray(feeds.get(name, port.default)))

    def do(self, work: Block) -> None:
        graph = work.graph
        values: dict[Node, Array] = {}
        for node in graph.nodes:
            with np.errstate(all="ignore"):
                if isinstance(node.op, ops.Input):
                    value = self.fetch(*work.inputs[node.op.label], node.shape)
                else:
                    value = node.op.reference([values[operand] for operand in node.inputs], self.sizes)
                values[node] = np.asarray(value).astype(node.dtype.arithmetic.numpy, copy=False)

            self._observe(graph, node, values[node])
            for operand in dict.fromkeys(node.inputs):
                if graph.users[operand][-1] is node and operand not in graph.results:
                    del values[operand]

        for name, node in graph.outputs.items():
            self.assign(*work.outputs[name], values[node])
