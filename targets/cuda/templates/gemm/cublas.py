"""cuBLASLt's product, as one more candidate under `--library cublas`. See runtime/cublas.h.

It takes a GEMM whose epilogue is at most a bias and a ReLU or GELU. Its kernel is a plain loop nest of the same maths,
which only the emulator runs.
"""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace

import numpy as np

from mlcc.ir import Array, DType
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Evaluator, Sizes
from mlcc.ir.index import Dim
from mlcc.ir.strided import stride_along
from mlcc.problems import ACCUMULATOR, Access, Format, Gemm, LoopNest, Slot, Strided, extent_of
from mlcc.targets.common.vendors import plain_matrices
from mlcc.targets.cuda.kernel import CudaKernel
from mlcc.targets.cuda.templates.base import CudaTemplate
from mlcc.targets.cuda.templates.nests.loop_nest import LoopNestTemplate, ThreadTiling
from mlcc.targets.template import Knobs

_FORMATS = (Format.FLOAT32, Format.TFLOAT32, Format.FLOAT16, Format.BFLOAT16)  # As `LibraryProduct` numbers them.
_LAUNCH_US, _SHARE_OF_PEAK = 4, 0.6  # Guesses, which only decide when the tuner gets to it.

# An activation is known by its values, however it was spelled.
_MAGNITUDES = np.concatenate([np.linspace(0, 8, 513), np.geomspace(8, 1e9, 512)]).astype(np.float32)
_POINTS = np.concatenate([-_MAGNITUDES, _MAGNITUDES])
_ACTIVATIONS = (
    _POINTS,
    np.maximum(_POINTS, 0),
    _POINTS / 2 * (1 + np.tanh(math.sqrt(2 / math.pi) * (_POINTS + 0.044715 * _POINTS**3))),
)


@dataclass(frozen=True)
class _Rounded:
    """cuBLASLt takes a bias in the type of the result."""

    dtype: DType

    def __call__(self, bias: Array) -> Array:
        return bias.astype(self.dtype.numpy)


@dataclass(frozen=True)
class _Offload:
    numbers: tuple[Dim, ...]
    bias: sc.Load | None


class CublasGemm(CudaTemplate[Gemm]):
    name = "cublas"
    solves = Gemm
    handicap = math.inf  # A dependency has to be earned by a measurement.

    def candidates(self, problem: Gemm, sizes: Sizes) -> Iterator[Knobs]:
        if _offload(problem):
            yield {}

    def estimate(self, problem: Gemm, knobs: Knobs, sizes: Sizes) -> float:
        work = problem.work(sizes)
        tflops = self.target.tensor_tflops * 2 / problem.format.dtype.bytes * _SHARE_OF_PEAK
        return _LAUNCH_US + max(2 * work.multiply_adds / (tflops * 1e6), work.bytes / self.target.bytes_per_us)

    def generate(self, problem: Gemm, knobs: Knobs) -> CudaKernel:
        offload, (store,), slots = _offload(problem), problem.stores, list(problem.slots)
        assert offload
        result, bias = slots[store.buffer].dtype, offload.bias

        def term(depth: tuple[ix.Index, ...]) -> sc.Scalar:
            return sc.substitute(problem.left.element * problem.right.element, ix.bind([problem.depth], depth))

        value = store.value
        if bias:
            slots[bias.buffer] = Slot(result, Access.WEIGHT)
            value = _replaced(value, bias, sc.load(result, bias.buffer, bias.offset))
        value = sc.apply(value, [sc.reduction("add", [extent_of(problem.depth)], term)])
        variables = tuple(variable for variable in problem.variables() if variable != 0)
        nest = LoopNest(
            tuple(slots), (replace(store, value=value),), problem.exact, variables, outer_sizes=problem.sizes
        )

        twin = LoopNestTemplate(self.target).generate(nest, {**asdict(ThreadTiling()), "threads": 128})
        packing = {bias.buffer: _Rounded(result)} if bias else {}
        return replace(twin, product=offload.numbers, packing=packing, libraries=(self.name,))


def _offload(problem: Gemm) -> _Offload | None:
    operands = plain_matrices(problem)
    if not operands or problem.format not in _FORMATS or len(problem.stores) != 1:
        return None
    (store,) = problem.stores
    dtype = problem.slots[store.buffer].dtype
    result = Strided.of(sc.load(dtype, store.buffer, store.offset, store.mask), problem.row, problem.column, 1)
    if not result or result.is_transposed or dtype not in (DType.FLOAT32, problem.format.dtype):
        return None
    if ix.bounds(extent_of(problem.depth))[0] < 1 or (epilogue := _epilogue(problem, store.value)) is None:
        return None

    numbers = [*map(extent_of, (*problem.variables(), problem.depth))]
    formats = problem.format, problem.format, Format.of(dtype, dtype, exact=True)
    for matrix, format in zip((*operands, result), formats, strict=True):
        linear = (matrix.start, 0) if problem.batch == 0 else stride_along(matrix.start, problem.batch)
        if linear is None or not ix.is_dim(linear[0]):
            return None
        numbers += [matrix.buffer, _FORMATS.index(format), *linear, matrix.pitch, int(matrix.is_transposed)]
    bias, activation = epilogue
    return _Offload((*numbers, bias.buffer if bias else -1, activation), bias)


def _epilogue(problem: Gemm, value: sc.Scalar) -> tuple[sc.Load | None, int] | None:
    """The bias, and the number of the activation."""
    bias = next((node for node in sc.walk(value) if isinstance(node, sc.Load)), None)
    if bias:
        is_vector = problem.slots[bias.buffer].access is Access.WEIGHT and bias.offset == problem.column
        sums = (node for node in sc.walk(value) if isinstance(node, sc.Call) and node.name == "add")
        biased = next((node for node in sums if set(node.operands) == {ACCUMULATOR, bias}), None)
        if not is_vector or bias.mask or biased is None or ACCUMULATOR in sc.walk(_replaced(value, biased, bias)):
            return None
        value = _replaced(value, biased, ACCUMULATOR)
    if value.leaves or any(isinstance(node, sc.Load) for node in sc.walk(value)):
        return None

    with np.errstate(all="ignore"):
        found = Evaluator(arguments=[_POINTS]).scalar(value)
    matches = (number for number, known in enumerate(_ACTIVATIONS) if np.allclose(found, known, 1e-5, 1e-6))
    return next(((bias, number) for number in matches), None)


def _replaced(root: sc.Scalar, old: sc.Scalar, new: sc.Scalar) -> sc.Scalar:
    return sc.transform(root, lambda node: new if node is old else node)
