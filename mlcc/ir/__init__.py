"""The intermediate representation: graphs of a few operators, over symbolic shapes."""

from mlcc.ir.builder import Builder
from mlcc.ir.control import Procedure
from mlcc.ir.graph import Graph, Node
from mlcc.ir.interpreter import interpret
from mlcc.ir.rewriter import Rewriter, rewrite
from mlcc.ir.types import Array, DType, TensorType
from mlcc.ir.verifier import verify

__all__ = [
    "Array", "Builder", "DType", "Graph", "Node", "Procedure", "Rewriter", "TensorType", "interpret", "rewrite",
    "verify",
]  # fmt: skip
