"""The trace: the graph's text after each pass, and how nodes, kernels and memory relate to each other."""

from __future__ import annotations

import json
import lzma
from collections import defaultdict
from collections.abc import Mapping, Sequence
from itertools import groupby

from mlcc.compiler import Program
from mlcc.description import Json
from mlcc.ir import Graph, Node
from mlcc.ir.printer import format_graph, format_partition
from mlcc.plan.kernels import Buffer, Home, Kernel, Plan
from mlcc.problems import Access
from mlcc.targets.executable import Launch, TileTask

_WINDOW_BYTES = 1 << 22  # Wide enough for each stage's text to refer back to the one before.


class Tracer:
    """Watches a graph go through the compiler. It keeps text, since graphs would keep their weights alive."""

    def __init__(self, imported: Graph, operators: Mapping[str, str]) -> None:
        """`operators` has the ONNX operator of each node name."""
        self._imported, self._operators = imported, operators
        self._stages: list[Json] = [{"name": "import", "text": format_graph(imported)}]
        self._blocks: dict[tuple[str, ...], str] = {}  # The latest text of each, by its outputs.

    def observe(self, name: str, graph: Graph) -> None:
        """Records a block as the pass `name` left it, beside the others that have changed so far."""
        self._blocks[tuple(graph.outputs)] = format_graph(graph)
        self._stages.append({"name": name, "text": "\n".join(self._blocks.values())})

    def finish(self, program: Program) -> Json:
        """The trace, as plain data."""
        kernels = program.plan.kernels
        listing = "".join(
            f"kernel {kernel.name}  # {', '.join(map(json.dumps, kernel.origins))}\n" for kernel in kernels
        )

        sources: dict[str, int] = {}  # Each distinct text, with its number.
        wiring = [
            {"inputs": inputs, "source": sources.setdefault(_source_of(launch), len(sources))}
            for launch, inputs in zip(program.launches, _producers(kernels), strict=True)
        ]

        return {
            "stages": [*self._stages, {"name": "fusion", "text": format_partition(program.partition) + listing}],
            "nodes": _onnx_nodes(self._imported, self._operators, kernels),
            "kernels": wiring,
            "sources": list(sources),
            "buffers": _arena_buffers(program.plan),
            "tasks": list(map(_task_row, program.megakernel.tasks)) if program.megakernel else [],
        }


def pack_trace(trace: Json) -> bytes:
    """The trace as a build stores it."""
    filters = [{"id": lzma.FILTER_LZMA2, "preset": 1, "dict_size": _WINDOW_BYTES}]
    return lzma.compress(json.dumps(trace, separators=(",", ":")).encode(), filters=filters)


def _task_row(task: TileTask) -> list[float]:
    return [task.queue, task.launch, round(task.start_us, 2), round(task.ready_us, 2), round(task.end_us, 2)]


def _source_of(launch: Launch) -> str:
    code = launch.usual.code
    source: str = code.source(code.symbol(launch.kernel.name))
    return source


def _onnx_nodes(graph: Graph, operators: Mapping[str, str], kernels: Sequence[Kernel]) -> list[Json]:
    """The file's graph, without its weights. Each input comes just before its first reader, to keep edges short."""
    kernels_of = defaultdict(list)
    for number, kernel in enumerate(kernels):
        for origin in kernel.origins:
            kernels_of[origin].append(number)

    input_names = {node: name for name, node in graph.inputs.items()}
    rows: list[Json] = []
    row_of: dict[Node, int] = {}

    def add(name: str, operator: str, members: Sequence[Node], operands: Sequence[Node], port: bool) -> None:
        for operand in operands:
            if operand in input_names and operand not in row_of:
                add(input_names[operand], "Input", [operand], [], port=True)

        inputs = sorted({row_of[operand] for operand in operands if operand in row_of})
        row_of.update({node: len(rows) for node in members if node not in row_of})
        place = {"port": port, "inputs": inputs, "kernels": [] if port else kernels_of[name]}
        rows.append({"name": name, "operator": operator, "type": str(members[-1].type), **place})

    for origin, members in _runs_by_origin(graph):
        operands = [operand for node in members for operand in node.inputs]
        add(origin, operators.get(origin, members[-1].op.name), members, operands, port=False)
    for name, node in graph.outputs.items():
        add(name, "Output", [node], [node], port=True)
    return rows


def _runs_by_origin(graph: Graph) -> list[tuple[str, list[Node]]]:
    """The nodes that each ONNX node was lowered to. An unrolled loop's body appears once for each trip."""
    computed = (node for node in graph.nodes if node.inputs and node.origins)
    return [(origin, list(members)) for origin, members in groupby(computed, lambda node: node.origins[-1])]


def _producers(kernels: Sequence[Kernel]) -> list[list[int]]:
    """For each kernel, the earlier ones whose results it reads."""
    writers: dict[Buffer, list[int]] = defaultdict(list)
    producers = []
    for number, kernel in enumerate(kernels):
        producers.append(sorted({writer for read in kernel.accessed(Access.READ) for writer in writers[read.whole]}))
        for buffer in kernel.accessed(Access.WRITE):
            writers[buffer.whole].append(number)
    return producers


def _arena_buffers(plan: Plan) -> list[Json]:
    spans: dict[Buffer, Json] = {}
    for number, kernel in enumerate(plan.kernels):
        for buffer in (used.whole for used in kernel.buffers):
            if buffer.home is Home.ARENA:
                place = {"offset": plan.arena.offsets[buffer], "bytes": buffer.most_bytes, "first": number}
                spans.setdefault(buffer, place)["last"] = number
    return list(spans.values())
