"""Generates the host code that is particular to a model: its C header, and the tables and launches of `model.cpp`.

Everything else on the host is the fixed code in `runtime/`, whose `description.h` defines the words used here.
"""

from __future__ import annotations

import string
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from mlcc.errors import InternalError
from mlcc.ir import index as ix
from mlcc.plan.kernels import Buffer, Home, Plan, Port
from mlcc.targets.cuda.prefetch import plan_prefetches
from mlcc.targets.cuda.source import block
from mlcc.targets.cuda.spelling import GENERATED_MARK, c_identifier, c_string, comment, quoted
from mlcc.targets.cuda.template import Im2colMap, KernelCode, Launch, TensorMap, Variant
from mlcc.targets.cuda.weights import WeightWriter
from mlcc.targets.gpus import Target

RUNTIME_FOLDER = Path(__file__).parent / "runtime"

_LAUNCHES_PER_FUNCTION = 200  # A C++ compiler's time grows faster than a function's length.
_MOST_ORIGINS = 12
_DIMENSION_FUNCTIONS = {ix.Quotient: "floor_divide", ix.Remainder: "modulo", ix.Minimum: "minimum"}


@dataclass(frozen=True)
class NamedKernel:
    """A distinct kernel of the library. `index` is its row in the table of kernels."""

    index: int
    symbol: str
    source: str
    code: KernelCode

    @property
    def path(self) -> str:
        return f"src/kernels/{self.symbol}.cu"


def name_kernels(launches: Sequence[Launch]) -> dict[str, NamedKernel]:
    """The distinct kernels by digest, each named after its first use."""
    kernels: dict[str, NamedKernel] = {}
    for launch in launches:
        codes = [variant.code for variant in launch.variants]
        for code in (*codes, *(code.on_any_grid for code in codes if code.on_any_grid)):
            known = kernels.get(code.digest)
            if known is None:
                kernels[code.digest] = NamedKernel(len(kernels), *code.named(launch.kernel.name), code)
            elif _block_shape(known.code) != _block_shape(code):
                raise InternalError(f"kernel {known.symbol} is launched with two different kinds of block")
    return kernels


def _block_shape(code: KernelCode) -> tuple[int, int, int]:
    return code.threads, code.shared_bytes, code.cluster


def header_source(name: str, plan: Plan, target: Target) -> str:
    """The C header, which begins with a list of the model's tensors."""
    lines = comment(f"The C interface of the model {quoted(name)}, for {target.name}.")
    for role, ports in (("input", plan.inputs), ("output", plan.outputs)):
        for index, port in enumerate(ports):
            shape = ", ".join(str(dim) if isinstance(dim, int) else quoted(str(dim)) for dim in port.type.shape)
            optional = "" if port.default is None else ", optional"
            lines.append(f"//   {role} {index}: {quoted(port.name)}, {port.type.dtype}[{shape}]{optional}")
    lines += [f"//   dimension {quoted(one.name)}: {one.low} to {one.high}, usually {one.usual}" for one in plan.sizes]
    template = string.Template((RUNTIME_FOLDER / "library.h.in").read_text())
    types = (RUNTIME_FOLDER / "types.h").read_text()
    return f"{GENERATED_MARK}\n" + template.substitute(prefix=c_identifier(name), summary="\n".join(lines), types=types)


def _braced(items: Iterable[object]) -> str:
    return "{" + ", ".join(map(str, items)) + "}"


def _spell_operation(operation: ix.Binary, left: str, right: str) -> str:
    return f"{_DIMENSION_FUNCTIONS[type(operation)]}({left}, {right})"


def _table(type_name: str, name: str, rows: Sequence[str]) -> str:
    """C++ has no empty arrays."""
    if not rows:
        return f"constexpr const {type_name}* {name} = nullptr;"
    return block(f"const {type_name} {name}[] =", (f"{row}," for row in rows), ";")


class ModelSource:
    """Spells out `model.cpp`. Constructing it writes the weights, since the launches hold their offsets."""

    def __init__(
        self,
        plan: Plan,
        launches: Sequence[Launch],
        kernels: Mapping[str, NamedKernel],
        weights: WeightWriter,
        target: Target,
    ) -> None:
        self._plan, self._kernels, self._weights = plan, kernels, weights
        self._sizes = {size: f"size[{position}]" for position, size in enumerate(plan.sizes)}
        self._speller = ix.Speller(self._size, _spell_operation, "derived.s{}")
        self._ports = {port.buffer: f"input({index})" for index, port in enumerate(plan.inputs)}
        self._ports |= {port.buffer: f"output({index})" for index, port in enumerate(plan.outputs)}
        if len(self._ports) != len(plan.inputs) + len(plan.outputs):
            raise InternalError("two of the model's inputs and outputs share a buffer")
        prefetches = plan_prefetches([launch.kernel for launch in launches], target)
        self._prefetches = {early: (launches[later], slot) for early, (later, slot) in prefetches.items()}
        self._launches = ["\n".join(self._launch(position, launch)) for position, launch in enumerate(launches)]
        self._defaults = [self._default(port) for port in plan.inputs]
        shapes = (port.type.shape for port in (*plan.inputs, *plan.outputs))
        self._shapes = [" ".join(f"*extents++ = {self._dim(dim)};" for dim in shape) for shape in shapes if shape]

    def text(self, name: str, target: Target, weights_file: str | None, weights_digest: str) -> str:
        """The whole file. `weights_file` names the file beside the library, if the weights are not inside it."""
        kernel_rows = [_braced([c_string(one.symbol), *_block_shape(one.code)]) for one in self._kernels.values()]
        size_rows = [_braced([c_string(one.name), one.low, one.usual, one.high]) for one in self._plan.sizes]
        parts = [
            "\n".join(
                [
                    f"{GENERATED_MARK} The tables and launches of one model.",
                    f"#define MLCC_EXPORTED_NAME(function) {c_identifier(name)}_##function",
                    '#include "runtime/description.h"',
                    '#include "runtime/interface.h"',
                ]
            ),
            "namespace mlcc {\nnamespace {",
            *self._port_tables("input", self._plan.inputs),
            *self._port_tables("output", self._plan.outputs),
            _table("DefaultValue", "defaults", self._defaults),
            _table("mlcc_dimension_info", "dimensions", size_rows),
            block("enum Kernel", (f"k_{kernel.symbol}," for kernel in self._kernels.values()), ";"),
            "// Symbol, threads, bytes of shared memory, blocks in a cluster.\n"
            + _table("KernelInfo", "kernels", kernel_rows),
            *self._derived_sizes(),
            self._all_shapes(),
            *self._launch_all(),
            "}  // namespace",
            self._description(name, target, weights_file, weights_digest),
            "}  // namespace mlcc",
        ]
        return "\n\n".join(parts) + "\n"

    # ---- Tables ----

    def _default(self, port: Port) -> str:
        if port.default is None:
            return "{}"
        array = port.default.astype(port.type.dtype.numpy, copy=False)
        return _braced([self._weights.add(array), array.nbytes])

    @staticmethod
    def _port_tables(role: str, ports: Sequence[Port]) -> Iterator[str]:
        rows = []
        for index, port in enumerate(ports):
            dtype, axes = port.type.dtype, f"{role}{index}_axes"
            extents = [
                (dim, "nullptr") if isinstance(dim, int) else (-1, c_string(str(dim))) for dim in port.type.shape
            ]
            yield _table("mlcc_axis_info", axes, [", ".join(map(_braced, extents))] if extents else [])
            optional = int(port.default is not None)
            rows.append(_braced([c_string(port.name), f"MLCC_{dtype.name}", dtype.bytes, len(extents), axes, optional]))
        yield _table("mlcc_tensor_info", f"{role}s", rows)

    def _derived_sizes(self) -> Iterator[str]:
        """A function that computes each long size expression once."""
        if definitions := self._speller.definitions:
            yield block("struct Derived", (f"int64_t s{number};" for number in range(len(definitions))), ";")
            lines = (f"derived.s{number} = {value};" for number, value in enumerate(definitions))
            yield block("Derived derive(const int64_t* size)", ["Derived derived;", *lines, "return derived;"])

    def _function_of_sizes(self, head: str, lines: Sequence[str]) -> str:
        derived = ["[[maybe_unused]] const Derived derived = derive(size);"] if self._speller.definitions else []
        return block(head, [*derived, *lines])

    def _all_shapes(self) -> str:
        head = "void all_shapes([[maybe_unused]] const int64_t* size, [[maybe_unused]] int64_t* extents)"
        return self._function_of_sizes(head, self._shapes)

    def _description(self, name: str, target: Target, weights_file: str | None, weights_digest: str) -> str:
        plan = self._plan
        counts = len(plan.inputs), len(plan.outputs), len(plan.sizes), len(self._launches)
        tables = "inputs", "outputs", "dimensions"
        fields = {
            "info": _braced(
                [c_string(name), c_string(target.name), *counts, *tables, self._weights.bytes, plan.arena.bytes]
            ),
            "capability": target.capability,
            "exact_capability": str(target.nvcc_architecture.endswith("a")).lower(),
            "dependent_launch": str(target.has_dependent_launch).lower(),
            "kernel_count": len(self._kernels),
            "kernels": "kernels",
            "defaults": "defaults",
            "weights_file": c_string(weights_file) if weights_file else "nullptr",
            "weights_digest": c_string(weights_digest) if weights_file else "nullptr",
            "all_shapes": "all_shapes",
            "launch_all": "launch_all",
            "megakernel": self._megakernel(),
        }
        lines = (f"/* {field} */ {value}," for field, value in fields.items())
        return block("const Description description =", lines, ";")

    def _megakernel(self) -> str:
        return "nullptr"

    # ---- Launches ----

    def _launch_all(self) -> Iterator[str]:
        parameters = "([[maybe_unused]] Launcher& to, [[maybe_unused]] const int64_t* size)"
        lines = self._launches
        if len(lines) > _LAUNCHES_PER_FUNCTION:
            starts = range(0, len(lines), _LAUNCHES_PER_FUNCTION)
            for start in starts:
                part = lines[start : start + _LAUNCHES_PER_FUNCTION]
                yield self._function_of_sizes(f"void launch_from_{start}{parameters}", part)
            lines = [f"launch_from_{start}(to, size);" for start in starts]
        launch_all = self._function_of_sizes(f"void launch_all{parameters}", lines)
        yield f"// Kernel, blocks, order, buffers, sizes, tensor maps.\n{launch_all}"

    def _launch(self, position: int, launch: Launch) -> Iterator[str]:
        origins = launch.kernel.origins
        more = [f"and {len(origins) - _MOST_ORIGINS} more"] if len(origins) > _MOST_ORIGINS else []
        yield from comment(f"Launch {position}. " + ", ".join([*map(quoted, origins[:_MOST_ORIGINS]), *more]))
        if position in self._prefetches:
            later, slot = self._prefetches[position]
            offset = self._weights.add_buffer(later.kernel.buffers[slot], later.usual.code.packing.get(slot))
            yield f"to.prefetch(weights({offset}), {self._weights.lengths[offset]});"
        *earlier, last = launch.variants
        for number, variant in enumerate(earlier):
            head = f"{'else if' if number else 'if'} ({self._dim(launch.work)} <= {variant.limit})"
            yield block(head, [self._call(launch, variant)])
        yield block("else", [self._call(launch, last)]) if earlier else self._call(launch, last)

    def _call(self, launch: Launch, variant: Variant) -> str:
        code, grid = variant.code, variant.code.grid
        call = self._call_code(launch, code, self._dim(code.blocks))
        if not grid or not code.on_any_grid:
            return call

        blocks = f"persistent_blocks({self._dim(grid.tiles)}, to.multiprocessors() * {grid.resident}, {grid.width})"
        on_target_card = block(f"if (to.multiprocessors() == {grid.multiprocessors})", [call])
        return f"{on_target_card} {block('else', [self._call_code(launch, code.on_any_grid, blocks)])}"

    def _call_code(self, launch: Launch, code: KernelCode, blocks: str) -> str:
        places = [self._place(buffer, code, slot) for slot, buffer in enumerate(launch.kernel.buffers)]
        order = "Order::OverlapsPrevious" if launch.kernel.overlaps_previous else "Order::AfterPrevious"
        lines = [
            f"k_{self._kernels[code.digest].symbol}, {blocks}, {order}",
            f"{_braced(places)}, {_braced(self._sizes[size] for size in code.sizes)}",
        ]
        if code.maps:
            lines.append("{" + ",\n           ".join(self._map(one, places[one.buffer]) for one in code.maps) + "}")
        return "to.launch(" + ",\n          ".join(lines) + ");"

    def _place(self, buffer: Buffer, code: KernelCode, slot: int) -> str:
        if buffer.home is Home.WEIGHT:
            return f"weights({self._weights.add_buffer(buffer, code.packing.get(slot))})"
        return f"arena({self._plan.arena.offsets[buffer]})" if buffer.home is Home.ARENA else self._ports[buffer]

    def _map(self, layout: TensorMap | Im2colMap, place: str) -> str:
        def dims(*lists: Sequence[ix.Dim]) -> str:
            return ", ".join(_braced(map(self._dim, one)) for one in lists)

        tensor = f"{place}, {self._dim(layout.start)}, MapFormat::{layout.format}, {dims(layout.shape, layout.strides)}"
        if isinstance(layout, TensorMap):
            return f"tiled_map({tensor}, {dims(layout.box)}, {layout.swizzle_bytes})"
        window = dims(layout.lower, layout.upper, layout.steps)
        return f"im2col_map({tensor}, {window}, {layout.channels}, {layout.pixels}, {layout.swizzle_bytes})"

    def _dim(self, dim: ix.Dim) -> str:
        return self._speller.spell(dim)

    def _size(self, atom: ix.Atom) -> str:
        if not isinstance(atom, ix.Size) or atom not in self._sizes:
            raise InternalError(f"a launch depends on {atom}, which is not one of the model's dimensions")
        return self._sizes[atom]
