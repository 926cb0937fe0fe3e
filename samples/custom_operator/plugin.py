"""Two operators that mlcc does not have: one stated in terms of ONNX's, and one with kernels of its own.

python make_model.py model.onnx
mlcc compile model.onnx --plugin plugin.py -t sm_90,cpu -o build
mlcc verify model.onnx build --plugin plugin.py
"""

import math
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from mlcc import plugin


@plugin.composite("com.example", "Snake")
def snake(op: Any, x: Any, frequency: float = 1.0) -> Any:
    """The easy way. It fuses into the product before it, on any target."""
    return x + op.Sin(frequency * x) ** 2 / frequency


def median_shape(x: plugin.Tensor, window: int = 3) -> plugin.Tensor:
    if x.dtype != np.float32 or window % 2 == 0:
        raise ValueError("it takes float32, and an odd window")
    return x


def median_launch(x: plugin.Tensor, window: int = 3) -> plugin.Launch:
    """A block for each row."""
    *rows, length = x.shape
    return plugin.Launch(blocks=math.prod(rows), arguments=(length, window))


def median_reference(x: NDArray[np.float32], window: int = 3) -> NDArray[np.float32]:
    padded = np.pad(x, [(0, 0)] * (x.ndim - 1) + [(window // 2, window // 2)], mode="edge")
    return np.median(np.lib.stride_tricks.sliding_window_view(padded, window, axis=-1), axis=-1)


# The hard way: the median of a sliding window along the last axis.
MEDIAN_FILTER = plugin.Kernel(
    "com.example",
    "MedianFilter",
    shape=median_shape,
    launch=median_launch,
    reference=median_reference,
    cuda=Path(__file__).with_name("median.cu"),
    cpp=Path(__file__).with_name("median.cpp"),
)
