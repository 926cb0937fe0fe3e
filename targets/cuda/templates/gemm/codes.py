"""The one layout of quantised weights, which the GEMV and the tiled GEMM both read. See gemm/codes.cuh."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.index import Index
from mlcc.ir.types import Array, DType
from mlcc.problems import Codes, Format, Gemm
from mlcc.problems.base import count_points
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.emitter import index_method
from mlcc.targets.template import ElementPacking, Packing, ReadablePacking

STRIP = 8  # Columns.
OCTET = 8  # Weights.
SPARE_FRAGMENTS = 7  # After the last, since a GEMV copies up to eight at a time.
_COLUMN_BITS = 512  # In a fragment.
_LINEAR_ORDER = [0, 2, 4, 6, 1, 3, 5, 7]


@dataclass(frozen=True)
class CodeLayout:
    depth: int
    bits: int
    group: int
    coding: str
    has_zero: bool
    parameter_dtype: DType
    format: Format

    @staticmethod
    def of(problem: Gemm) -> CodeLayout | None:
        """That of all the right operands, if they are quantised."""
        if not isinstance(codes := problem.right.layout, Codes):
            return None
        code, parameter = (problem.slots[slot].dtype for slot in (codes.buffer, codes.parameters))
        coding = source.C_TYPES[code] if code.is_float8 else "Linear" if codes.codebook is None else "Codebook"
        return CodeLayout(
            codes.op.depth, codes.op.bits, codes.op.group, coding, codes.has_zero, parameter, problem.format
        )

    @property
    def fragment_depth(self) -> int:
        return _COLUMN_BITS // self.bits

    @property
    def fragments(self) -> int:
        return math.ceil(self.depth / self.fragment_depth)

    @property
    def groups(self) -> int:
        """In a fragment. A longer group has its parameters repeated."""
        return 1 if self.group >= self.depth else self.fragment_depth // math.gcd(self.group, self.fragment_depth)

    @property
    def parameter_bytes(self) -> int:
        """Of a fragment."""
        return STRIP * self.groups * (1 + self.has_zero) * self.parameter_dtype.bytes

    @property
    def expansion(self) -> int:
        """The bytes that one of the codes' unpacks into."""
        return 8 * self.format.dtype.bytes // self.bits

    @property
    def is_in_pairs(self) -> bool:
        return self.format is Format.FLOAT16 and self.parameter_dtype is DType.FLOAT16

    @property
    def instructions(self) -> float:
        """About how many it takes to unpack 16 bytes of the format."""
        if self.is_in_pairs:
            return 28 if self.coding == "Codebook" else 16
        return (5 if self.coding == "Linear" else 7) * 16 / self.format.dtype.bytes

    def members(self) -> list[str]:
        values = {"BITS": self.bits, "GROUPS": self.groups, "FRAGMENTS": self.fragments, "HAS_ZERO": self.has_zero}
        return [
            f"static constexpr Coding CODING = Coding::{self.coding};",
            *source.constants(values | {"ROUNDS": self.format is not Format.FLOAT32}),
            f"using Parameter = {source.C_TYPES[self.parameter_dtype]};",
        ]

    def packing(self, problem: Gemm) -> dict[int, Packing]:
        packing: dict[int, Packing] = {}
        for codes in codes_of(problem):
            packing |= {codes.buffer: _CodePacking(self), codes.parameters: _ParameterPacking(self)}
            if codes.codebook is not None and self.is_in_pairs:
                packing[codes.codebook] = _into_planes
        return packing


def codes_of(problem: Gemm) -> list[Codes]:
    return [right.layout for right in problem.rights if isinstance(right.layout, Codes)]


def definition(problem: Gemm, layout: CodeLayout) -> str:
    """The struct `Codes`. Its pointers are for one of the right operands."""
    operands = codes_of(problem)

    def pointer(name: str, slots: list[int | None]) -> str:
        *earlier, last = ("nullptr" if slot is None else f"p.b{slot}" for slot in slots)
        chosen = "".join(f"matrix == {number} ? {text} : " for number, text in enumerate(earlier))
        return source.method(f"const void* {name}(const Parameters& p, int matrix = 0)", [f"return {chosen}{last};"])

    members = [
        *layout.members(),
        *source.constants({"STRIPS": math.ceil(count_points([problem.column]) / STRIP)}),
        index_method(problem, "matrix", problem.matrix, {"batch": "int"}),
        pointer("codes", [codes.buffer for codes in operands]),
        pointer("parameters", [codes.parameters for codes in operands]),
        pointer("codebook", [codes.codebook for codes in operands]),
    ]
    return source.struct("Codes", members)


def _in_fragments(columns: Array, fragments: int) -> Array:
    """From `[batch, column, fragment * item]` to `[fragment, column, item]`, strip after strip."""
    whole = np.pad(columns, [(0, 0), (0, -columns.shape[1] % STRIP), (0, 0)])
    strips = whole.reshape(-1, STRIP, fragments, columns.shape[2] // fragments).swapaxes(1, 2)
    return np.pad(strips.reshape(-1, *strips.shape[2:]), [(0, SPARE_FRAGMENTS), (0, 0), (0, 0)])


def _column_in_fragments(layout: CodeLayout, column: Index, fragment: Index) -> Index:
    return (column // STRIP * layout.fragments + fragment) * STRIP + column % STRIP


@dataclass(frozen=True)
class _CodePacking(ReadablePacking):
    layout: CodeLayout

    def __call__(self, codes: Array) -> Array:
        layout = self.layout
        padded = np.pad(codes.view(np.uint8), [(0, 0), (0, 0), (0, -codes.shape[2] % (_COLUMN_BITS // 8))])
        octets = np.ascontiguousarray(_in_fragments(padded, layout.fragments)).view(f"u{layout.bits}")
        if layout.bits == 4 and layout.coding == "Linear":
            nibbles = ((octets >> 4 * weight & 15) << 4 * place for place, weight in enumerate(_LINEAR_ORDER))
            octets = sum(nibbles, np.zeros_like(octets))
        lanes = octets.reshape(len(octets), STRIP, -1, 4).swapaxes(2, 3)
        return np.ascontiguousarray(lanes).view(codes.dtype)

    def read(
        self, load: Callable[[Index], sc.Scalar], shape: tuple[int, int], column: Index, depth: Index
    ) -> sc.Scalar:
        layout = self.layout
        octets = _COLUMN_BITS // (OCTET * layout.bits)  # In a column of a fragment. Each has as many bytes as bits.
        fragment, later, quarter, byte = ix.unflatten(depth, (layout.fragments, octets // 4, 4, layout.bits))
        first = (
            _column_in_fragments(layout, column, fragment) * octets + quarter * (octets // 4) + later
        ) * layout.bits
        if layout.bits == 8 or layout.coding != "Linear":
            return load(first + byte)

        def weight(half: int) -> sc.Scalar:
            pair = load(first + 2 * half + byte // 2)
            return sc.where(sc.holds([byte % 2 - 1]), sc.call("shift_right", pair, 4), pair & 15)

        return weight(0) | weight(1) * 16


@dataclass(frozen=True)
class _ParameterPacking(ElementPacking):
    layout: CodeLayout

    def __call__(self, parameters: Array) -> Array:
        layout = self.layout
        starts = np.arange(layout.fragments * layout.groups) * (layout.fragment_depth // layout.groups)
        repeated = parameters[:, :, np.minimum(starts, layout.depth - 1) // layout.group]
        return _in_fragments(repeated.reshape(*parameters.shape[:2], -1), layout.fragments)

    def locate(self, shape: tuple[int, int], column: Index, depth: Index) -> Index:
        layout, items = self.layout, 1 + self.layout.has_zero
        place = depth // items * (layout.group // (layout.fragment_depth // layout.groups))
        line = _column_in_fragments(layout, column, place // layout.groups)
        return (line * layout.groups + place % layout.groups) * items + depth % items


def _into_planes(codebook: Array) -> Array:
    return np.ascontiguousarray(codebook.astype(np.float16).view(np.uint8).reshape(-1, 2).T).view(np.float32)
