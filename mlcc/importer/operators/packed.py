"""DequantizePacked: the block formats of GGUF files."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

from mlcc.importer.lowering import Lowering, one_of, require
from mlcc.importer.operators.arithmetic import convert
from mlcc.importer.operators.bits import float16_from_bits
from mlcc.importer.registry import operator
from mlcc.importer.tensors import dtype_of
from mlcc.ir import DType, Node
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.scalar import Scalar

_NON_LINEAR = (-127, -104, -83, -65, -49, -35, -22, -10, 1, 13, 25, 38, 53, 69, 89, 113)  # What IQ4's codes mean.
_E2M1 = [sign * magnitude for sign in (1, -1) for magnitude in (0, 1, 2, 3, 4, 6, 8, 12)]  # Twice each 4-bit float.
# Half of each 8-bit scale, to make up for that. NVFP4 ignores the sign bit, and takes 127 for 0.
_E8M0 = [2.0 ** (code - 128) for code in range(256)]
_E4M3 = [(code % 8 + 8 * (code >= 8)) * 2.0 ** (max(code // 8, 1) - 11) for code in range(128)]
_UNSIGNED_E4M3 = [*_E4M3[:127], 0.0, *_E4M3]


@dataclass(frozen=True)
class _Blocks:
    """Reads the bytes of every block at once. Each result has a row for each block."""

    b: Lowering
    data: Node

    def fields(self, start: int, size: int, bits: int = 8, plane: int = 1) -> Node:
        """The fields in `size` bytes. Each `plane` bytes give all their lowest fields, and then all their next."""
        b, each = self.b, 8 // bits
        shape = self.data.shape[0], size * each
        sources = b.view(self.data, shape, lambda block, at: (block, start + at // (plane * each) * plane + at % plane))
        shifts = b.generate(shape[1:], lambda at: sc.index_value(at // plane % each * bits, DType.INT32))

        def field(byte: Scalar, shift: Scalar) -> Scalar:
            return sc.call("shift_right", sc.cast(byte, DType.INT32), shift) & ((1 << bits) - 1)

        return b.map(field, sources, shifts)

    def signed(self, start: int, size: int) -> Node:
        return self.b.map(lambda byte: sc.where(byte < 128, byte, byte - 256), self.fields(start, size))

    def word(self, start: int) -> Node:
        return self.joined(self.fields(start, 1), self.fields(start + 1, 1), 8)

    def half(self, start: int) -> Node:
        return self.b.map(float16_from_bits, self.word(start))

    def joined(self, low: Node, high: Node, low_bits: int) -> Node:
        return self.b.map(lambda below, above: below | sc.call("shift_left", above, low_bits), low, high)

    def less(self, codes: Node, zero: int) -> Node:
        return self.b.map(lambda code: code - zero, codes)

    def decoded(self, table: Sequence[float], codes: Node) -> Node:
        return self.b.take(self.b.constant(table, DType.FLOAT32), codes, 0)

    def combined(self, primitive: str, left: Node, right: Node) -> Node:
        """In float32. Each element of `left` serves an equal run of those of `right`, or the other way round."""
        b, width = self.b, max(ix.upper(side.shape[1]) for side in (left, right))

        def stretched(x: Node) -> Node:
            run = width // ix.upper(x.shape[1])
            return b.view(b.cast(x, DType.FLOAT32), (x.shape[0], width), lambda block, at: (block, at // run))

        return b.call(primitive, stretched(left), stretched(right))

    def scaled(self, scales: Node, codes: Node) -> Node:
        return self.combined("multiply", scales, codes)


def _small_block(blocks: _Blocks, *, bits: int, has_offset: bool) -> Node:
    """Q4_0, Q4_1, Q5_0 and Q5_1."""
    start = 4 if has_offset else 2
    if bits == 4:
        codes = blocks.fields(start, 16, 4, 16)
    else:
        codes = blocks.joined(blocks.fields(start + 4, 16, 4, 16), blocks.fields(start, 4, 1), 4)
    if has_offset:
        return blocks.combined("add", blocks.scaled(blocks.half(0), codes), blocks.half(2))
    return blocks.scaled(blocks.half(0), blocks.less(codes, 2 ** (bits - 1)))


def _above_minima(blocks: _Blocks, start: int, scales: Node, minima: Node, codes: Node) -> Node:
    """The two float16 at `start` scale the scales and the minima."""
    steps = blocks.scaled(blocks.scaled(blocks.half(start), scales), codes)
    return blocks.combined("subtract", steps, blocks.scaled(blocks.half(start + 2), minima))


def _q2_k(blocks: _Blocks) -> Node:
    nibbles = blocks.fields(0, 16, 4, 16)
    scales, minima = (blocks.b.slice(nibbles, 1, start, 16) for start in (0, 16))
    return _above_minima(blocks, 80, scales, minima, blocks.fields(16, 64, 2, 32))


def _q3_k(blocks: _Blocks) -> Node:
    scales = blocks.joined(blocks.fields(96, 8, 4, 8), blocks.fields(104, 4, 2, 4), 4)
    codes = blocks.joined(blocks.fields(32, 64, 2, 32), blocks.fields(0, 32, 1, 32), 2)
    return blocks.scaled(blocks.scaled(blocks.half(108), blocks.less(scales, 32)), blocks.less(codes, 4))


def _q4_k(blocks: _Blocks, *, has_fifth_bit: bool) -> Node:
    b = blocks.b

    def six_bit_numbers(which: int) -> Node:
        """Four have a byte each. The other four are a nibble and the top two bits of those bytes."""
        own, nibbles = blocks.fields(4 + 4 * which, 4), b.slice(blocks.fields(12, 4, 4, 4), 1, 4 * which, 4)
        tops = b.map(lambda byte: sc.call("shift_right", byte, 6), own)
        return b.concat([b.map(lambda byte: byte & 63, own), blocks.joined(nibbles, tops, 4)], 1)

    if has_fifth_bit:
        codes = blocks.joined(blocks.fields(48, 128, 4, 32), blocks.fields(16, 32, 1, 32), 4)
    else:
        codes = blocks.fields(16, 128, 4, 32)
    return _above_minima(blocks, 0, six_bit_numbers(0), six_bit_numbers(1), codes)


def _q6_k(blocks: _Blocks) -> Node:
    codes = blocks.joined(blocks.fields(0, 128, 4, 64), blocks.fields(128, 64, 2, 32), 4)
    return blocks.scaled(blocks.scaled(blocks.half(208), blocks.signed(192, 16)), blocks.less(codes, 32))


def _q8_k(blocks: _Blocks) -> Node:
    scale = blocks.b.call("from_bits", blocks.joined(blocks.word(0), blocks.word(2), 16))
    return blocks.scaled(scale, blocks.signed(4, 256))


def _iq4_xs(blocks: _Blocks) -> Node:
    scales = blocks.less(blocks.joined(blocks.fields(4, 4, 4), blocks.fields(2, 2, 2), 4), 32)
    values = blocks.decoded(_NON_LINEAR, blocks.fields(8, 128, 4, 16))
    return blocks.scaled(blocks.scaled(blocks.half(0), scales), values)


def _tq1_0(blocks: _Blocks) -> Node:
    """A byte is a fraction of 256, whose leading digits in base 3 are the codes."""

    def digit(place: int, byte: Scalar) -> Scalar:
        return sc.call("shift_right", ((byte * 3**place) & 255) * 3, 8) - 1

    planes = [
        blocks.b.map(partial(digit, place), blocks.fields(start, size))
        for start, size, digits in ((0, 32, 5), (32, 16, 5), (48, 4, 4))
        for place in range(digits)
    ]
    return blocks.scaled(blocks.half(52), blocks.b.concat(planes, 1))


def _four_bit_floats(blocks: _Blocks, *, scale_table: Sequence[float], scales: int, plane: int) -> Node:
    values = blocks.decoded(_E2M1, blocks.fields(scales, scales * plane, 4, plane))
    return blocks.scaled(blocks.decoded(scale_table, blocks.fields(0, scales)), values)


# The elements in a block, its bytes, and its decoding.
_FORMATS: dict[str, tuple[int, int, Callable[[_Blocks], Node]]] = {
    "gguf:q1_0": (128, 18, lambda x: x.scaled(x.half(0), x.decoded((-1, 1), x.fields(2, 16, 1)))),
    "gguf:q2_0": (64, 18, lambda x: x.scaled(x.half(0), x.less(x.fields(2, 16, 2), 1))),
    "gguf:q4_0": (32, 18, partial(_small_block, bits=4, has_offset=False)),
    "gguf:q4_1": (32, 20, partial(_small_block, bits=4, has_offset=True)),
    "gguf:q5_0": (32, 22, partial(_small_block, bits=5, has_offset=False)),
    "gguf:q5_1": (32, 24, partial(_small_block, bits=5, has_offset=True)),
    "gguf:q8_0": (32, 34, lambda x: x.scaled(x.half(0), x.signed(2, 32))),
    "gguf:q8_1": (32, 36, lambda x: x.scaled(x.half(0), x.signed(4, 32))),
    "gguf:q2_k": (256, 84, _q2_k),
    "gguf:q3_k": (256, 110, _q3_k),
    "gguf:q4_k": (256, 144, partial(_q4_k, has_fifth_bit=False)),
    "gguf:q5_k": (256, 176, partial(_q4_k, has_fifth_bit=True)),
    "gguf:q6_k": (256, 210, _q6_k),
    "gguf:q8_k": (256, 292, _q8_k),
    "gguf:iq4_nl": (32, 18, lambda x: x.scaled(x.half(0), x.decoded(_NON_LINEAR, x.fields(2, 16, 4, 16)))),
    "gguf:iq4_xs": (256, 136, _iq4_xs),
    "gguf:tq1_0": (256, 54, _tq1_0),
    "gguf:tq2_0": (256, 66, lambda x: x.scaled(x.half(64), x.less(x.fields(0, 64, 2, 32), 1))),
    "gguf:mxfp4": (32, 17, partial(_four_bit_floats, scale_table=_E8M0, scales=1, plane=16)),
    "gguf:nvfp4": (64, 36, partial(_four_bit_floats, scale_table=_UNSIGNED_E4M3, scales=4, plane=8)),
}


@operator("DequantizePacked")
def dequantise_packed(b: Lowering, x: Node, *, format: str, shape: Sequence[int], output_dtype: int = 1) -> Node:
    one_of(format, "format", *_FORMATS)
    elements, size, decode = _FORMATS[format]
    dtype, dims = dtype_of(output_dtype), b.shape(shape)
    require(dtype.is_float, "output_dtype must be a float")
    require(dims and shape[-1] % elements == 0, f"the last axis must be a multiple of {elements}")
    count = ix.product(dims) // elements
    require(x.dtype is DType.UINT8 and x.shape == (count * size,), f"the shape {dims} needs {count * size} bytes")
    return convert(b, b.reshape(decode(_Blocks(b, b.reshape(x, (count, size)))), dims), dtype)
