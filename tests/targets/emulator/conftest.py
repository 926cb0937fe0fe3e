import pytest

from tests.targets.emulator.machine import Machine, write_source


@pytest.fixture(scope="session")
def kernels_folder(tmp_path_factory):
    return write_source(tmp_path_factory.mktemp("emulator") / "src", "planted.cu", "instructions.cu")


@pytest.fixture(scope="session")
def machines(kernels_folder):
    return {mode: Machine(kernels_folder, strict=mode == "strict") for mode in ("fast", "strict")}


@pytest.fixture
def fast(machines):
    return machines["fast"].reset()


@pytest.fixture
def strict(machines):
    return machines["strict"].reset()


@pytest.fixture(params=["fast", "strict"])
def machine(request, machines):
    return machines[request.param].reset()
