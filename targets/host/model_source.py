"""Generates `model.cpp`: the tables and launches that are particular to a model.

Everything else on the host is the fixed code in `runtime/`, whose `tables.h` and `description.h` define the words here.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import ClassVar, Generic

from mlcc.errors import InternalError
from mlcc.ir import DType
from mlcc.ir import index as ix
from mlcc.ir.control import Read, Steps, Verb, split_prelude
from mlcc.ir.mesh import Axis, Mesh
from mlcc.plan.kernels import Action, Buffer, Collective, Copy, Home, Kernel, Plan, Port, Transfer, Wait
from mlcc.targets.common.source import block, braced
from mlcc.targets.executable import Launch
from mlcc.targets.host.state_tables import StateTables
from mlcc.targets.host.steps import StepSpeller
from mlcc.targets.host.tables import initialised, named, size_row, table, tensor_tables
from mlcc.targets.spelling import GENERATED_MARK, c_identifier, c_string, comment, quoted
from mlcc.targets.template import Code
from mlcc.targets.weights import WeightWriter

_LAUNCHES_PER_FUNCTION = 200  # A C++ compiler's time grows faster than a function's length.
_MOST_ORIGINS = 12
_FOLLOWING = "void following([[maybe_unused]] const int64_t* size, [[maybe_unused]] int64_t* kept)"
_DIMENSION_FUNCTIONS = {ix.Quotient: "floor_divide", ix.Remainder: "modulo", ix.Minimum: "minimum"}


def _spell_operation(operation: ix.Binary, left: str, right: str) -> str:
    return f"{_DIMENSION_FUNCTIONS[type(operation)]}({left}, {right})"


class BaseModelSource(ABC, Generic[Code]):
    """Spells out `model.cpp`. Constructing it writes the weights, since the launches hold their offsets."""

    launch_arguments: ClassVar[str]  # What those of `Launcher::launch` are.

    def __init__(self, plan: Plan, launches: Sequence[Launch[Code]], weights: WeightWriter) -> None:
        self._plan, self.weights, self.host_weights = plan, weights, weights.sibling()
        self._rank = plan.rank or Mesh().rank(0)
        sizes = *plan.given_sizes, *plan.inner_sizes
        self._sizes = {size: f"size[{position}]" for position, size in enumerate(sizes)}
        self._speller = ix.Speller(self._size, _spell_operation, "derived.s{}")

        self._ports = {port.buffer: f"input({index})" for index, port in enumerate(plan.inputs)}
        self._ports |= {port.buffer: f"output({index})" for index, port in enumerate(plan.outputs)}
        if len(self._ports) != len(plan.inputs) + len(plan.outputs):
            raise InternalError("two of the model's inputs and outputs share a buffer")

        self._launches = ["\n".join(self._launch(position, launch)) for position, launch in enumerate(launches)]
        self._defaults = [self._default(port) for port in plan.inputs]

        ports = (*plan.inputs, *plan.outputs)
        self._shapes = self._extents(port.type.shape for port in ports)
        is_bounded = any(plan.bound_of(port) != port.type.shape for port in plan.outputs)
        self._bounds = self._extents(map(plan.bound_of, ports)) if is_bounded else None

        self._state = StateTables(plan, self._dim)
        self._positions = {kernel: position for position, kernel in enumerate(plan.kernels)}
        self._stretches: list[range] = []
        body: Steps[Action]
        prelude, body = split_prelude(plan.steps, plan.given_sizes)
        self._tickets = {transfer: ticket for ticket, transfer in enumerate(plan.transfers)}
        speller = partial(StepSpeller, self._dim, self._source, self._stretch, self._transfer)
        self._prelude, self._steps = speller("broken.add").function_body(prelude), speller("refuse").function_body(body)

    def text(self, name: str, target: str) -> str:
        """The whole file."""
        preamble = [
            f"{GENERATED_MARK} The tables and launches of one model.",
            f"#define MLCC_EXPORTED_NAME(function) {c_identifier(name)}_##function",
            '#include "runtime/description.h"',
            '#include "runtime/interface.h"',
        ]
        parts = [
            "\n".join(preamble),
            "namespace mlcc {\nnamespace {",
            *self._port_tables("input", self._plan.inputs),
            *self._port_tables("output", self._plan.outputs),
            table("DefaultValue", "defaults", self._defaults),
            table("mlcc_dimension_info", "dimensions", list(map(size_row, self._plan.sizes))),
            *self._state.tables(),
            *self._kernel_tables(),
            *self._derived_sizes(),
            block("void prelude(int64_t* size, [[maybe_unused]] Objections& broken)", self._prelude),
            *self._all_shapes(),
            self._function_of_sizes(_FOLLOWING, self._state.following),
            *self._launch_all(),
            "}  // namespace",
            self._description(name, target),
            "}  // namespace mlcc",
        ]
        return "\n\n".join(parts) + "\n"

    # ---- Tables ----

    def _default(self, port: Port) -> str:
        if port.default is None:
            return "{}"
        return braced([self.weights.add_default(port), port.default.size * port.type.dtype.bytes])

    @staticmethod
    def _port_tables(role: str, ports: Sequence[Port]) -> Iterator[str]:
        return tensor_tables(role, [(port.name, port.type, port.default is not None) for port in ports])

    def _derived_sizes(self) -> Iterator[str]:
        """A function that computes each long size expression once."""
        definitions = self._speller.definitions
        yield block("struct Derived", (f"int64_t s{number};" for number in range(len(definitions))), ";")
        lines = (f"derived.s{number} = {value};" for number, value in enumerate(definitions))
        head = "Derived derive([[maybe_unused]] const int64_t* size)"
        yield block(head, ["Derived derived;", *lines, "return derived;"])

    def _function_of_sizes(self, head: str, lines: Sequence[str]) -> str:
        derived = ["[[maybe_unused]] const Derived derived = derive(size);"] if self._speller.definitions else []
        return block(head, [*derived, *lines])

    def _extents(self, shapes: Iterable[ix.Shape]) -> list[str]:
        return [" ".join(f"*extents++ = {self._dim(dim)};" for dim in shape) for shape in shapes if shape]

    def _all_shapes(self) -> Iterator[str]:
        parameters = "([[maybe_unused]] const int64_t* size, [[maybe_unused]] int64_t* extents)"
        yield self._function_of_sizes(f"void all_shapes{parameters}", self._shapes)
        if self._bounds is not None:
            yield self._function_of_sizes(f"void all_bounds{parameters}", self._bounds)

    def _description(self, name: str, target: str) -> str:
        plan = self._plan
        counts = len(plan.inputs), len(plan.outputs), len(plan.sizes), len(self._launches)
        tables = "inputs", "outputs", "dimensions"
        info = [c_string(name), c_string(target), *counts, *tables, self.weights.bytes, plan.arena.bytes]
        fields = {
            "info": braced(info),
            "defaults": "defaults",
            "size_count": len(self._sizes),
            "prelude": "prelude",
            "all_shapes": "all_shapes",
            "all_bounds": "all_shapes" if self._bounds is None else "all_bounds",
            "launch_all": "launch_all",
            "waits": str(bool(plan.reads or plan.rank)).lower(),
            "loops": str(plan.has_loop).lower(),
            "random_state": plan.arena.offsets[plan.random_state] if plan.random_state else -1,
            "state": self._state.initialiser(),
            "transfer_count": len(self._tickets),
            "rank": braced([self._rank.number, self._rank.mesh.devices, "&description.state.info", "state_shares"]),
            "colours": braced(self._rank.group(axis)[0].number for axis in Axis),
        }
        shared = block("", named(fields)).lstrip()
        return initialised("const Description description", {"tables": shared, **self._own_fields()})

    @abstractmethod
    def _kernel_tables(self) -> Iterable[str]:
        """What gives each distinct kernel the name that its launches use."""

    @abstractmethod
    def _own_fields(self) -> Mapping[str, object]:
        """Those that the backend's `Description` adds."""

    # ---- Launches ----

    def _launch_all(self) -> Iterator[str]:
        yield f"// {self.launch_arguments}"
        for stretch in self._stretches:
            head = f"void launch_from_{stretch.start}(Launcher& to, [[maybe_unused]] const int64_t* size)"
            launches = self._launches[stretch.start : stretch.stop]
            yield self._function_of_sizes(head, [f"to.go_to({stretch.start});", *launches])
        yield block("void launch_all([[maybe_unused]] Launcher& to, int64_t* size)", self._steps)

    def _stretch(self, kernels: Sequence[Kernel]) -> Iterator[str]:
        """Calls of the functions that make these launches, which have no step between them."""
        for first in range(0, len(kernels), _LAUNCHES_PER_FUNCTION):
            part = kernels[first : first + _LAUNCHES_PER_FUNCTION]
            start = self._positions[part[0]]
            self._stretches.append(range(start, start + len(part)))
            yield f"launch_from_{start}(to, size);"

    def _source(self, read: Read) -> str:
        return f"arena({self._plan.arena.offsets[self._plan.reads[read]]})"

    def _transfer(self, step: Transfer | Wait) -> str:
        if isinstance(step, Wait):
            return f"to.aside().wait({self._tickets[step.transfer]});"
        if isinstance(step, Copy):
            places = self._address(step.destination), self._address(step.source)
            return f"to.aside().copy({self._tickets[step]}, {', '.join(places)}, {self._dim(step.bytes)});"
        return f"to.aside().exchange({self._tickets[step]}, {braced(self._parcels(step))});  // {step.exchange.title}"

    def _parcels(self, collective: Collective) -> Iterator[str]:
        for (verb, peer, local, elements), buffer in zip(collective.exchange.parcels, collective.buffers, strict=True):
            dtype = local.dtype if verb is Verb.SUM else DType.UINT8
            count = self._dim(elements * (local.dtype.bytes // dtype.bytes))
            yield braced([f"MLCC_{verb.name}", peer, f"MLCC_{dtype.name}", dtype.bytes, self._address(buffer), count])

    def _launch(self, position: int, launch: Launch[Code]) -> Iterator[str]:
        origins = launch.kernel.origins
        more = [f"and {len(origins) - _MOST_ORIGINS} more"] if len(origins) > _MOST_ORIGINS else []
        yield from comment(f"Launch {position}. " + ", ".join([*map(quoted, origins[:_MOST_ORIGINS]), *more]))
        yield from self._before_launch(position)

        *earlier, last = launch.variants
        for number, variant in enumerate(earlier):
            head = f"{'else if' if number else 'if'} ({self._dim(launch.work)} <= {variant.limit})"
            yield block(head, [self._call(launch, variant.code)])
        yield block("else", [self._call(launch, last.code)]) if earlier else self._call(launch, last.code)

    def _before_launch(self, position: int) -> Iterable[str]:
        return ()

    @abstractmethod
    def _call(self, launch: Launch[Code], code: Code) -> str:
        """The statement that launches one variant."""

    def _arguments(self, launch: Launch[Code], code: Code) -> str:
        places = (self._place(buffer, code, slot) for slot, buffer in enumerate(launch.kernel.buffers))
        return f"{braced(places)}, {braced(self._sizes[size] for size in launch.kernel.problem.sizes)}"

    def _place(self, buffer: Buffer, code: Code, slot: int) -> str:
        if buffer.home is Home.WEIGHT:
            return f"weights({self.weights.add_buffer(buffer, code.packing.get(slot))})"
        return self._address(buffer)

    def _address(self, buffer: Buffer) -> str:
        if buffer.home is Home.HOST_WEIGHT:
            return f"host_weights({self.host_weights.add_buffer(buffer, buffer.packing)})"
        if buffer.home is Home.HOST_ARENA:
            return f"host_arena({self._plan.host_arena.offsets[buffer]})"
        if buffer.window:
            return f"arena({self._dim(self._plan.arena.offsets[buffer] + buffer.window.offset * buffer.dtype.bytes)})"
        return f"arena({self._plan.arena.offsets[buffer]})" if buffer.home is Home.ARENA else self._ports[buffer]

    def _dim(self, dim: ix.Dim) -> str:
        return self._speller.spell(dim)

    def _size(self, atom: ix.Atom) -> str:
        if not isinstance(atom, ix.Size) or atom not in self._sizes:
            raise InternalError(f"a launch depends on {atom}, which is not one of the model's dimensions")
        return self._sizes[atom]
