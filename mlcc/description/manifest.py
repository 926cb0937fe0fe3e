"""The manifest: what `mlcc inspect --json` prints. Sizes and times are those at the usual dimensions."""

from __future__ import annotations

from dataclasses import asdict
from typing import Any

from mlcc import __version__
from mlcc.compiler import Program
from mlcc.description import FORMAT, Json
from mlcc.description.domains import find_domains
from mlcc.description.kernel_forms import forms_of, forms_run_on_hardware
from mlcc.flags import flags_of
from mlcc.ir import DType, Graph, Node, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.options import Options
from mlcc.plan.kernels import Home, Port
from mlcc.plan.problems import AttentionProblem, Format, Problem, Product
from mlcc.plan.work import Work, work_of
from mlcc.targets.cuda.megakernel.tasks import Megakernel
from mlcc.targets.cuda.template import Launch
from mlcc.targets.gpus import Target


def make_manifest(name: str, imported: Graph, program: Program, options: Options, target: Target) -> Json:
    """Everything that is known before nvcc runs. Writing the library adds the rest, such as registers."""
    plan = program.plan
    works = {problem: work_of(problem) for problem in dict.fromkeys(kernel.problem for kernel in plan.kernels)}
    in_megakernel = program.megakernel is not None
    kernels = [_kernel(launch, works[launch.kernel.problem], target, in_megakernel) for launch in program.launches]
    weights = {buffer for kernel in plan.kernels for buffer in kernel.buffers if buffer.home is Home.WEIGHT}
    limits, halves, domains = _index_limits(imported), _half_types(imported), find_domains(imported)
    return {
        "format": FORMAT,
        "mlcc": __version__,
        "name": name,
        "target": target.name,
        "gpu": {"card": target.card, "memory_gb_per_s": target.memory_gb_per_s},
        "precision": options.precision.value,
        "flags": flags_of(options),
        "sizes": [{"name": one.name, "low": one.low, "usual": one.usual, "high": one.high} for one in plan.sizes],
        "inputs": [
            _port(
                port,
                optional=port.default is not None,
                index_limit=limits.get(imported.inputs[port.name]),
                domain=asdict(domains[port.name]),
            )
            for port in plan.inputs
        ],
        "outputs": [
            _port(port, half_types=sorted(map(str, halves.get(imported.outputs.get(port.name), ()))))
            for port in plan.outputs
        ],
        "passes": [asdict(record) for record in program.passes],
        "rewrites": [asdict(rewrite) for rewrite in program.rewrites],
        "kernels": kernels,
        "launches": 1 if program.megakernel else len(kernels),
        "megakernel": program.megakernel and _megakernel(program.megakernel),
        "flops": sum(kernel["flops"] for kernel in kernels),
        "bytes": sum(kernel["bytes"] for kernel in kernels),
        "memory": {
            "weights_bytes": sum(buffer.most_bytes for buffer in weights),
            "arena_bytes": plan.arena.bytes,
            "peak_live_bytes": plan.arena.peak_live_bytes,
        },
    }


def _port(port: Port, **more: Any) -> Json:
    return {
        "name": port.name,
        "dtype": str(port.type.dtype),
        "shape": [dim if isinstance(dim, int) else str(dim) for dim in port.type.shape],
        "usual_shape": [ix.concrete(dim) for dim in port.type.shape],
        **more,
    }


def _kernel(launch: Launch, work: Work, target: Target, in_megakernel: bool) -> Json:
    variant, peak = launch.usual, _peak_tflops(launch.kernel.problem, target)
    least_us = max(2 * work.multiply_adds / (peak * 1e6), work.bytes / (target.memory_gb_per_s * 1e3))
    forms = forms_of(target.name, launch, in_megakernel=in_megakernel)
    return {
        "name": launch.kernel.name,
        "template": variant.schedule.template,
        "nodes": list(launch.kernel.origins),
        "schedule": dict(variant.schedule.knobs),
        "form": forms[0],
        "run_on_hardware": forms_run_on_hardware().issuperset(forms),
        "time_us": round(variant.time_us, 3),
        "time_source": "measured" if variant.measured else "predicted",
        "blocks": ix.concrete(variant.code.blocks),
        "threads": variant.code.threads,
        "shared_bytes": variant.code.shared_bytes,
        "flops": 2 * work.multiply_adds,
        "bytes": work.bytes,
        "peak_tflops": peak,
        "roofline_us": round(least_us, 4),
    }


def _megakernel(megakernel: Megakernel) -> Json:
    """Totals only. The tasks themselves are in the trace."""
    return {
        "blocks": megakernel.queues,
        "tasks": len(megakernel.tasks),
        "counters": len({task.signal for task in megakernel.tasks} - {None}),
        "waits": sum(len(task.waits) for task in megakernel.tasks),
        "time_us": round(megakernel.time_us, 3),
        "time_source": "predicted",
    }


def _peak_tflops(problem: Problem, target: Target) -> float:
    """The best rate of the units that the problem's number format may use."""
    if isinstance(problem, Product | AttentionProblem) and problem.format is not Format.FLOAT32:
        return target.tensor_tflops / (2 if problem.format is Format.TFLOAT32 else 1)
    lanes = 64 if target.capability == 80 else 128
    return round(2 * lanes * target.multiprocessors * target.clock_ghz / 1e3, 1)


def _index_limits(graph: Graph) -> dict[Node, int]:
    """For each tensor whose values become a Gather's indices unchanged, the shortest axis that they index."""
    limits: dict[Node, int] = {}
    for node in reversed(graph.nodes):
        found = [(source, limits[node]) for source in _copied(node)] if node in limits else []
        if isinstance(node.op, ops.Gather):
            data, *indices = node.inputs
            extents = (dim for dim, axis in zip(data.shape, node.op.axes, strict=True) if axis is None)
            found += zip(indices, map(ix.concrete, extents), strict=True)
        for source, limit in found:
            if source.dtype.is_integer:
                limits[source] = min(limit, limits.get(source, limit))
    return limits


def _copied(node: Node) -> tuple[Node, ...]:
    """The inputs whose values the node only moves or converts."""
    match node.op:
        case ops.View() | ops.Concat():
            return node.inputs
        case ops.Gather():
            return node.inputs[:1]
        case ops.Elementwise(expression=sc.Argument() | sc.Call(name="cast", arguments=(sc.Argument(),))):
            return node.inputs
    return ()


def _half_types(graph: Graph) -> dict[Node | None, frozenset[DType]]:
    """The 16-bit float types that the file itself rounds to on the way to each tensor."""
    halves: dict[Node | None, frozenset[DType]] = {}
    for node in graph.nodes:
        rounds = node.dtype.is_half and not node.op.only_moves_data
        halves[node] = frozenset([node.dtype] if rounds else []).union(*(halves[one] for one in node.inputs))
    return halves
