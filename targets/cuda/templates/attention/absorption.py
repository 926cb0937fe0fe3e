"""What the attention templates tell fusion."""

from __future__ import annotations

from mlcc.ir import Node, ops
from mlcc.ir import index as ix
from mlcc.plan.absorption import Absorption, Prologue
from mlcc.problems import Format
from mlcc.targets.cuda.templates.base import VECTOR_BYTES
from mlcc.targets.cuda.templates.gemm.absorption import PER_RESULT, in_memory

_LARGEST_HEAD = 256
_FEW_QUERIES = 4


def flash_absorption(node: Node, format: Format) -> Absorption | None:
    """Tensor cores need three matrices of one type in memory, with their heads adjacent."""
    if not _has_usual_heads(node) or format is Format.FLOAT32 or len({matrix.dtype for matrix in node.inputs[:3]}) > 1:
        return None
    matrices = (in_memory(matrix, may_be_transposed=False) for matrix in node.inputs[:3])
    return Absorption(format, (*matrices, *(PER_RESULT for _ in node.inputs[3:])), VECTOR_BYTES)


def decoding_absorption(node: Node) -> Absorption | None:
    """A few queries read each key and value once, so those can be any formula: a cache need not be copied."""
    if not _has_usual_heads(node) or ix.upper(node.shape[-2]) > _FEW_QUERIES:
        return None
    cache = Prologue(reads_once=True, reads_appended=True)
    matrices = Prologue(), cache, cache
    return Absorption(Format.FLOAT32, (*matrices, *(PER_RESULT for _ in node.inputs[3:])), VECTOR_BYTES)


def _has_usual_heads(node: Node) -> bool:
    if not isinstance(node.op, ops.Attention):
        return False
    heads = (matrix.shape[-1] for matrix in node.inputs[:3])
    return all(isinstance(head, int) and head % 8 == 0 and head <= _LARGEST_HEAD for head in heads)
