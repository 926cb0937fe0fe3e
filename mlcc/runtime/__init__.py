"""Loads and runs compiled models. It needs only NumPy: neither onnx nor the compiler is imported."""

from mlcc.runtime.arrays import DeviceArray
from mlcc.runtime.context import Context
from mlcc.runtime.gpu import Gpu, find_gpu, has_gpu, native_target
from mlcc.runtime.model import Model, find_library, is_for_cpu, load
from mlcc.runtime.state import State
from mlcc.runtime.tensors import Dimension, Tensor

__all__ = [
    "Context",
    "DeviceArray",
    "Dimension",
    "Gpu",
    "Model",
    "State",
    "Tensor",
    "find_gpu",
    "find_library",
    "has_gpu",
    "is_for_cpu",
    "load",
    "native_target",
]
