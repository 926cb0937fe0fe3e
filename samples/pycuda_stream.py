"""Passes PyCUDA arrays and a stream through a compiled model. It needs a GPU, and `pip install 'mlcc[gpu]'`.

python samples/pycuda_stream.py build/cnn
"""

from __future__ import annotations

import argparse

import numpy as np
import pycuda.autoprimaryctx  # noqa: F401  The context that PyTorch, CuPy and the CUDA runtime use too.
from pycuda import driver, gpuarray

import mlcc
from mlcc.runtime import Model


def made_up_inputs(model: Model, seed: int) -> dict[str, np.ndarray]:
    """Zeros and ones, which suit any type, at the usual sizes."""
    random = np.random.default_rng(seed)
    usual = {dimension.name: dimension.usual for dimension in model.get_dimensions()}
    return {
        tensor.name: random.integers(0, 2, [usual.get(axis, axis) for axis in tensor.shape]).astype(tensor.dtype)
        for tensor in model.get_inputs()
    }


def main(folder: str) -> None:
    stream = driver.Stream()
    with mlcc.load(folder) as model:
        batches = [made_up_inputs(model, seed) for seed in range(4)]
        device_batches = [
            {name: gpuarray.to_gpu_async(array, stream=stream) for name, array in batch.items()} for batch in batches
        ]

        # Each call returns at once, with new GPUArrays that the stream will fill.
        results = [model.run(None, feeds, stream=stream) for feeds in device_batches]
        stream.synchronize()

        for batch, outputs in zip(batches, results, strict=True):
            for on_gpu, on_host in zip(outputs, model.run(None, batch), strict=True):
                np.testing.assert_array_equal(on_gpu.get(), on_host)
        for tensor, array in zip(model.get_outputs(), results[0], strict=True):
            print(f"{tensor.name}: {type(array).__name__} {array.dtype}{list(array.shape)}")
        print(f"{len(batches)} runs on a stream equal the same runs on NumPy arrays")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description="Run a compiled model on PyCUDA arrays and a stream.")
    parser.add_argument("folder", help="what mlcc compile wrote")
    main(parser.parse_args().folder)
