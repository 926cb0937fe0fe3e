"""The real wrappers, which the emulator twins, assemble for every target."""

import pytest

from mlcc.targets.cuda.toolchain.nvcc import compile_kernels
from mlcc.targets.gpus import TARGETS
from tests.targets.emulator.machine import HERE


@pytest.mark.parametrize("name", TARGETS)
def test_every_wrapper_assembles(name):
    [kernel] = compile_kernels([(HERE / "every_wrapper.cu").read_text()], TARGETS[name])
    assert kernel.image and kernel.registers
