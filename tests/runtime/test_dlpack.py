"""Arrays that are lent through DLPack, in both directions."""

import gc
import weakref

import ml_dtypes
import numpy as np
import pytest

import mlcc
from mlcc.errors import InputError
from mlcc.runtime import dlpack
from tests.support.commands import normal, save_model

X = normal(4, 8)


class Foreign:
    """Has nothing but the protocol. The emulator's GPU memory is the host's, so it can claim to be on one."""

    def __init__(self, pointer, example, owner, kind=dlpack.CPU):
        self.lent = owner, pointer, example.dtype, example.shape, (kind, 0)
        self.streams = []

    def __dlpack_device__(self):
        return self.lent[-1]

    def __dlpack__(self, stream=None):
        self.streams.append(stream)
        return dlpack.lend(*self.lent)


def foreign(array):
    return Foreign(array.ctypes.data, array, array)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return save_model(
        tmp_path_factory.mktemp("dlpack") / "m.onnx", "m (float[4, 8] x) => (float[4, 8] y) { y = Neg(x) }"
    )


def test_a_cpu_reads_and_writes_lent_arrays_in_place(model):
    with mlcc.load(mlcc.compile(model, "cpu", model.parent / "cpu")) as loaded, loaded.context() as context:
        assert np.array_equal(loaded.run(None, {"x": foreign(X)})[0], -X)
        y = np.zeros_like(X)
        context.enqueue({"x": foreign(X)}, {"y": foreign(y)})
        assert np.array_equal(y, -X)
        with pytest.raises(InputError, match="wrong type"):
            loaded.run(None, {"x": foreign(X.astype(np.float16))})
        with pytest.raises(InputError, match="neither the CPU nor"):
            loaded.run(None, {"x": Foreign(X.ctypes.data, X, X, kind=10)})


def test_a_gpu_takes_and_gives_arrays_with_no_copy(model):
    with mlcc.load(mlcc.compile(model, "sm_80", model.parent / "gpu"), emulate=True) as loaded:
        on_device = loaded.context().to_device(X)
        given = Foreign(on_device.pointer, X, on_device, dlpack.CUDA)
        (y,) = loaded.run(None, {"x": given})
        shared, alive = np.from_dlpack(y), weakref.ref(y)
        assert given.streams == [1] and shared.ctypes.data == y.pointer

        del y
        gc.collect()
        assert alive() is not None and np.array_equal(shared, -X)
        del shared
        gc.collect()
        assert alive() is None


@pytest.mark.parametrize("dtype", [bool, np.int64, np.uint8, np.float16, ml_dtypes.bfloat16])
@pytest.mark.parametrize("shape", [(), (0, 3), (2, 3)])
def test_types_and_shapes_survive(dtype, shape):
    array = np.ones(shape, dtype)
    back = dlpack.borrow(foreign(array), None).on_host()
    assert back.dtype == dtype and np.array_equal(back, array)


def test_strides_are_followed():
    assert np.array_equal(dlpack.borrow(X.T[::2], None).on_host(), X.T[::2])
