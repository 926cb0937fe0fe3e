"""The links of chain/stencil.cuh: filling a patch from a formula, and the windows over it."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property

from mlcc.ir import DType
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.problems import Access, Stencil, Store, extent_of
from mlcc.targets.common.emitter import spell_literal, split_into_lanes
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.emitter import Emitter
from mlcc.targets.cuda.codegen.prologue import PrologueCode
from mlcc.targets.cuda.templates import costs
from mlcc.targets.cuda.templates.chain.tiles import Tiles
from mlcc.targets.cuda.templates.gemm.tiled import epilogue_of
from mlcc.targets.cuda.templates.nests.warp_costs import WarpWork
from mlcc.targets.cuda.templates.occupancy import WARP

_STAGED_WIDTH = 8  # Channels that a thread moves together.
_MOST_STAGING_REGISTERS = 56  # For the loads that are in flight.
_MOST_WEIGHT_REGISTERS = 64
_WORKING_REGISTERS = 24
_LINE_BYTES = 128


@dataclass(frozen=True)
class Patch:
    """A slice of `channels` at each of a tile's points, in the on-chip `buffer`."""

    tiles: Tiles
    buffer: int
    dtype: DType
    channels: int
    pitch: int

    @property
    def points(self) -> int:
        return math.prod(self.tiles.patch)

    @property
    def bytes(self) -> int:
        return self.points * self.pitch * self.dtype.bytes

    def members(self, threads: int) -> list[str]:
        pointer = f"static DEVICE auto patch(const Parameters& p) {{ return p.b{self.buffer}; }}"
        return [*source.constants({"THREADS": threads, "PITCH": self.pitch}), pointer]


@dataclass(frozen=True)
class Staging:
    stencil: Stencil
    patch: Patch
    threads: int

    @cached_property
    def _prologue(self) -> PrologueCode:
        image, channels = self.stencil.image, extent_of(self.stencil.column)
        chunk = ix.variable("chunk", ix.round_up(channels, self.patch.channels) // _STAGED_WIDTH)
        lane = ix.variable("lane", _STAGED_WIDTH)
        channel = chunk * _STAGED_WIDTH + lane

        pixel, inside = self.patch.tiles.under(ix.variable("point", self.patch.points))
        value = sc.substitute(image.element, ix.bind(ix.axes_of(image.shape), (*pixel, channel)))
        padded = sc.guard(
            [*inside, channels - 1 - channel], lambda: value, sc.literal(self.stencil.padding, DType.FLOAT32)
        )
        return PrologueCode(self.stencil, padded, ("batch", "point", "chunk"), lane)

    @property
    def _items(self) -> float:
        return self.patch.points * self.patch.channels / _STAGED_WIDTH / self.threads

    @property
    def _at_once(self) -> int:
        return max(min(math.ceil(self._items), _MOST_STAGING_REGISTERS // max(self._prologue.registers, 4)), 1)

    @property
    def registers(self) -> int:
        return _WORKING_REGISTERS + self._at_once * (self._prologue.registers + 1) + 2 * _STAGED_WIDTH

    def work(self) -> WarpWork:
        """Of a warp, for one slice."""
        prologue, items = self._prologue, self._items
        calls = sum(costs.nest_instructions(x.name) for x in sc.walk(prologue.element) if isinstance(x, sc.Call))
        lines = prologue.bytes * WARP / _LINE_BYTES if prologue.is_vectorised else prologue.load_instructions * WARP / 4
        stored = _STAGED_WIDTH * self.patch.dtype.bytes * WARP / _LINE_BYTES
        instructions = 12 + 6 * prologue.load_instructions + _STAGED_WIDTH * (1 + calls)
        waiting = WarpWork(round_trips=math.ceil(items / self._at_once), stall_cycles=costs.BARRIER_CYCLES)
        return waiting.then(WarpWork(instructions, lines + stored, prologue.bytes * WARP), items)

    def definitions(self, slices: int) -> list[str]:
        counts = {"POINTS": self.patch.points, "CHUNKS": self.patch.channels // _STAGED_WIDTH, "SLICES": slices}
        members = [
            *self.patch.members(self.threads),
            *source.constants({**counts, "WIDTH": _STAGED_WIDTH, "AT_ONCE": self._at_once}),
        ]
        return [source.struct("Source", [*members, *self._prologue.members()]), "using Kernel = Staging<Source>;"]


@dataclass(frozen=True)
class Windowing:
    """A thread has `width` channels of `own` results, down and across."""

    stencil: Stencil  # Localised.
    patch: Patch
    threads: int
    width: int
    own: tuple[int, int]
    follows_staging: bool  # Which leaves it registers to spare, as a GEMM does not.

    @property
    def tasks(self) -> int:
        tiles = self.patch.tiles
        return tiles.height * tiles.width // math.prod(self.own) * self.patch.channels // self.width

    @property
    def _band(self) -> int:
        down, across = self.stencil.image.windows
        return down.taps if down.taps * across.taps * self.width <= _MOST_WEIGHT_REGISTERS else 1

    @property
    def early_registers(self) -> int:
        """Those of the weights that load ahead of the patch."""
        down, across = self.stencil.image.windows
        keeps_channels = self.threads % (self.patch.channels // self.width) == 0
        is_early = self.follows_staging and keeps_channels and self._band == down.taps
        is_constant = self.stencil.weight and all(
            self.stencil.slots[x.buffer].access is Access.WEIGHT for x in self._weight_loads
        )
        return down.taps * across.taps * self.width if is_early and is_constant else 0

    @property
    def _weight_loads(self) -> list[sc.Load]:
        return [x for x in sc.walk(*filter(None, [self.stencil.weight])) if isinstance(x, sc.Load)]

    @property
    def _lines_and_length(self) -> tuple[int, int]:
        down, across = self.stencil.image.windows
        lines = (self.own[0] - 1) * down.stride + (self._band - 1) * down.dilation + 1
        return lines, (self.own[1] - 1) * across.stride + across.reach + 1

    @property
    def registers(self) -> int:
        weights = self._band * self.stencil.image.windows[1].taps if self.stencil.weight else 0
        return _WORKING_REGISTERS + self.width * (math.prod(self.own) + weights + 2 * self._lines_and_length[1])

    def work(self) -> WarpWork:
        """Of a warp, for one slice. As in a loop nest, a multiplication and an addition count apart."""
        stencil, width, results = self.stencil, self.width, math.prod(self.own)
        down, across = stencil.image.windows
        taps, reads = down.taps * across.taps, math.prod(self._lines_and_length) * (down.taps // self._band)

        def access(dtype: DType, instructions: int, *, is_shared: bool) -> WarpWork:
            moved = width * dtype.bytes * WARP
            converting = width if dtype.is_half else 0
            return WarpWork(instructions + converting, math.ceil(moved / _LINE_BYTES), 0 if is_shared else moved)

        waits = bool(stencil.weight) and not self.early_registers
        task = WarpWork(30 + results * taps * width * (2 if stencil.weight else 1), round_trips=waits)
        task = task.then(access(self.patch.dtype, 1, is_shared=True), reads)
        for load in self._weight_loads:
            task = task.then(access(stencil.slots[load.buffer].dtype, 1, is_shared=True), taps)  # From L1.

        values = sc.walk(*(store.value for store in stencil.stores))
        calls = sum(costs.nest_instructions(node.name) for node in values if isinstance(node, sc.Call))
        task = task.then(WarpWork(width * calls), results)
        places: list[sc.Load | Store] = [*epilogue_of(stencil, width).inputs, *stencil.stores]
        for place in places:
            task = task.then(access(stencil.slots[place.buffer].dtype, 2 + len(place.mask), is_shared=False), results)
        return WarpWork().then(task, math.ceil(self.tasks / self.threads))

    def definitions(self) -> list[str]:
        stencil, tiles = self.stencil, self.patch.tiles
        values = {"CHANNELS": self.patch.channels, "BAND": self._band, "POINTS_X": tiles.patch[1]}
        values["EARLY_WEIGHTS"] = self.early_registers > 0
        for axis, window, results, own in zip(
            "YX", stencil.image.windows, (tiles.height, tiles.width), self.own, strict=True
        ):
            sides = {
                "TAPS": window.taps,
                "STRIDE": window.stride,
                "DILATION": window.dilation,
                "RESULTS": results,
                "OWN": own,
            }
            values |= {f"{name}_{axis}": value for name, value in sides.items()}

        members = [
            *self.patch.members(self.threads),
            *source.constants(values),
            f"using Combine = {stencil.combine.capitalize()};",
            source.method("float identity()", [f"return {spell_literal(stencil.padding, DType.FLOAT32)};"]),
            self._weight_method(),
        ]
        epilogue = epilogue_of(stencil, self.width).definition()
        return [source.struct("Window", members), epilogue, "using Kernel = Stencil<Window, Epilogue>;"]

    def _weight_method(self) -> str:
        stencil = self.stencil
        chunk, lane, in_bounds = split_into_lanes(stencil.column, self.width)
        weight = stencil.weight or sc.literal(1, DType.FLOAT32)
        weight = sc.masked(sc.substitute(weight, ix.bind([stencil.column], [chunk * self.width + lane])), in_bounds)

        emitter, vector = Emitter(stencil, lane), f"Vector<float, {self.width}>"
        value = emitter.value(weight)
        emitter.write(f"{vector} weights;")
        emitter.each_lane(f"weights[lane] = {value};")
        head = f"{vector} weight(const Parameters& p, int tap0, int tap1, int chunk)"
        return source.method(head, [*emitter.lines, "return weights;"])
