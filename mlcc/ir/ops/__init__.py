"""The operators. Every ONNX operator is lowered to these few."""

from mlcc.ir.ops.base import Op, Tensor
from mlcc.ir.ops.custom import Custom
from mlcc.ir.ops.elementwise import BatchNorm, Elementwise
from mlcc.ir.ops.indexing import Gather, Scatter
from mlcc.ir.ops.matrices import Attention, MatMul
from mlcc.ir.ops.memory import Fetch, Local
from mlcc.ir.ops.movement import Concat, View
from mlcc.ir.ops.recurrence import Recurrence
from mlcc.ir.ops.reductions import Merge, Moments, Reduce, Scan, Search, Sort
from mlcc.ir.ops.sources import Constant, Generate, Input, Stored
from mlcc.ir.ops.suppression import Suppress
from mlcc.ir.ops.unpacking import Unpack
from mlcc.ir.ops.updating import Update
from mlcc.ir.ops.windows import Conv, Pool, Window

__all__ = [
    "Attention", "BatchNorm", "Concat", "Constant", "Conv", "Custom", "Elementwise", "Fetch", "Gather", "Generate",
    "Input", "Local", "MatMul", "Merge", "Moments", "Op", "Pool", "Recurrence", "Reduce", "Scan", "Scatter", "Search",
    "Sort", "Stored", "Suppress", "Tensor", "Unpack", "Update", "View", "Window",
]  # fmt: skip
