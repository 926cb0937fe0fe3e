"""Options and markers for the whole suite."""

import functools
import sys
import types

import pytest

EXECUTION = "tests.support.execution"
MARKERS = {
    "numerical": "executes kernels: on the emulator or, with --gpu, on hardware",
    "gpu": "needs hardware, and is skipped without --gpu",
    "slow": "left out unless -m names it",
    "models": "needs exported real models, and is left out unless -m names it",
}


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="build with nvcc and run on the GPU, not on the emulator")
    parser.addoption("--cpu", metavar="LEVEL", help="compile the tests that serve any backend for this CPU target")
    parser.addoption("--models", metavar="FOLDER", help="the folder of exported real models, for -m models")


def pytest_configure(config):
    for name, meaning in MARKERS.items():
        config.addinivalue_line("markers", f"{name}: {meaning}")
    if level := config.getoption("--cpu"):
        from tests.support import execution

        execution.cpu_target = level
    if config.getoption("--gpu"):
        from mlcc.errors import DeviceError
        from mlcc.runtime import native_target
        from tests.support import execution

        try:
            execution.gpu_target = native_target()
        except DeviceError as error:
            raise pytest.UsageError(f"--gpu: {error}") from error


@pytest.hookimpl(tryfirst=True)  # The markers must be there before -m selects by them.
def pytest_collection_modifyitems(config, items):
    for item in items:
        if item.get_closest_marker("gpu") or executes_kernels(item.module.__name__):
            item.add_marker("numerical")
        if item.get_closest_marker("gpu") and not config.getoption("--gpu"):
            item.add_marker(pytest.mark.skip(reason="needs a GPU and --gpu"))
    unasked = [name for name in ("slow", "models") if name not in config.getoption("markexpr")]
    left_out = {item: None for item in items if any(item.get_closest_marker(name) for name in unasked)}
    config.hook.pytest_deselected(items=list(left_out))
    items[:] = [item for item in items if item not in left_out]


@functools.cache
def executes_kernels(module_name):
    """Whether the module imports the execution helpers, itself or through other modules of tests/support."""
    values = vars(sys.modules[module_name]).values()
    homes = {
        value.__name__ if isinstance(value, types.ModuleType) else getattr(value, "__module__", None)
        for value in values
    }
    helpers = [home for home in homes - {module_name} if str(home).startswith("tests.support.")]
    return EXECUTION in helpers or any(map(executes_kernels, helpers))
