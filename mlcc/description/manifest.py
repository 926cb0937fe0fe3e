"""The manifest: what `mlcc inspect --json` prints. Sizes and times are those at the usual dimensions."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import asdict
from typing import Any

from mlcc import __version__
from mlcc.compiler import Program
from mlcc.description import Json
from mlcc.description.domains import Domain, find_domains
from mlcc.description.kernel_forms import forms_of, forms_run_on_hardware
from mlcc.description.reading import kernels_of_a_run
from mlcc.description.steps import describe_bound, describe_steps, with_places
from mlcc.description.transfers import describe_transfers
from mlcc.flags import flags_of
from mlcc.ir import DType, Graph, Node, TensorType, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.state import State
from mlcc.options import Options
from mlcc.plan.kernels import Plan, Port
from mlcc.problems import Work
from mlcc.targets.backend import Backend
from mlcc.targets.executable import Launch, Megakernel


def make_manifest(imported: Graph, program: Program, options: Options, backend: Backend) -> Json:
    """What is known once the model is scheduled. Emitting adds the rest, such as memory, and linking the registers."""
    plan = program.plan
    in_megakernel = program.megakernel is not None
    works = {problem: problem.work() for problem in {kernel.problem for kernel in plan.kernels}}
    kernels = [_kernel(launch, works[launch.kernel.problem], backend, in_megakernel) for launch in program.launches]
    places = dict(with_places(plan.steps))
    for kernel, launched in zip(kernels, plan.kernels, strict=True):
        kernel |= places[launched] | {"live_bytes": plan.arena.live_bytes[launched], "recomputes": launched.recomputes}
    usual_plan = program.regimes and program.regimes.usual
    usual = kernels_of_a_run({"kernels": kernels, "usual_plan": usual_plan})
    domains = find_domains(imported)

    return {
        "mlcc": __version__,
        "gpu": {"card": backend.card, "memory_gb_per_s": backend.memory_gb_per_s},
        "precision": options.precision.value,
        "flags": flags_of(options),
        "inputs": _inputs(plan.inputs, imported, domains),
        "outputs": _outputs(plan, imported),
        "state": plan.state and _state(plan.state, imported, domains),
        "usual_plan": usual_plan,
        **describe_steps(plan),
        "passes": [asdict(record) for record in program.passes],
        "rewrites": [asdict(rewrite) for rewrite in program.rewrites],
        "kernels": kernels,
        "transfers": describe_transfers(plan, backend),
        "launches": 1 if program.megakernel else len(usual),
        "megakernel": program.megakernel and _megakernel(program.megakernel),
        "flops": sum(kernel["flops"] for kernel in usual),
        "bytes": sum(kernel["bytes"] for kernel in usual),
    }


def _inputs(ports: Sequence[Port], imported: Graph, domains: Mapping[str, Domain]) -> list[Json]:
    limits = _index_limits(imported)
    return [
        _port(
            port.name,
            port.type,
            optional=port.default is not None,
            index_limit=limits.get(imported.inputs[port.name]),
            domain=asdict(domains[port.name]),
        )
        for port in ports
    ]


def _outputs(plan: Plan, imported: Graph) -> list[Json]:
    halves = _half_types(imported)  # Exposed tensors have none.
    return [
        _port(x.name, x.type, half_types=halves.get(x.name, []), **describe_bound(x.type.shape, plan.bound_of(x)))
        for x in plan.outputs
    ]


def _state(state: State, imported: Graph, domains: Mapping[str, Domain]) -> Json:
    """Each tensor is described as the file's input is, and has the name of its output."""
    halves = _half_types(imported)
    tensors = [
        _port(
            x.input, x.whole_type, domain=asdict(domains[x.input]), output=x.output, half_types=halves[x.output],
            stored_as=str(x.local.dtype), writing=x.writing.value,
        )
        for x in state.tensors
    ]  # fmt: skip
    return {
        "tensors": tensors,
        "sizes": [asdict(size) for size in state.following],
        "bytes": sum(x.local.elements * x.local.dtype.bytes for x in state.tensors),
        "samples": state.sampler is not None,
    }


def _port(name: str, tensor: TensorType, **more: Any) -> Json:
    return {
        "name": name,
        "dtype": str(tensor.dtype),
        "shape": [dim if isinstance(dim, int) else str(dim) for dim in tensor.shape],
        "usual_shape": [ix.concrete(dim) for dim in tensor.shape],
        **more,
    }


def _kernel(launch: Launch, work: Work, backend: Backend, in_megakernel: bool) -> Json:
    peak = backend.peak_tflops(launch.kernel.problem.operand_format)
    compute_us = 2 * work.multiply_adds / (peak * 1e6)
    memory_us = work.bytes / (backend.memory_gb_per_s * 1e3)

    variant = launch.usual
    forms = forms_of(backend.target, launch, in_megakernel=in_megakernel)
    return {
        "name": launch.kernel.name,
        "template": variant.schedule.template,
        "nodes": list(launch.kernel.origins),
        "schedule": dict(variant.schedule.knobs),
        "form": forms[0],
        "run_on_hardware": backend.is_host or forms_run_on_hardware().issuperset(forms),
        "time_us": round(variant.time_us, 3),
        "time_source": "measured" if variant.measured else "predicted",
        "flops": 2 * work.multiply_adds,
        "bytes": work.bytes,
        "peak_tflops": peak,
        "roofline_us": round(max(compute_us, memory_us), 4),
    }


def _megakernel(megakernel: Megakernel) -> Json:
    """Totals only. The tasks themselves are in the trace."""
    return {
        "blocks": megakernel.queues,
        "tasks": len(megakernel.tasks),
        "counters": megakernel.counters,
        "waits": sum(len(task.waits) for task in megakernel.tasks),
        "time_us": round(megakernel.time_us, 3),
        "time_source": "predicted",
    }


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


def _half_types(graph: Graph) -> dict[str, list[str]]:
    """The 16-bit float types that the file itself rounds to on the way to each output."""
    halves: dict[Node, frozenset[DType]] = {}
    for node in graph.nodes:
        halves[node] = frozenset().union(*(halves[operand] for operand in node.inputs))
        if node.dtype.is_half and not node.op.only_moves_data:
            halves[node] |= {node.dtype}
    return {name: sorted(map(str, halves[node])) for name, node in graph.outputs.items()}
