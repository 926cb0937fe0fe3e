"""The stand-in for the CUDA runtime."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from mlcc.targets.gpus import TARGETS
from tests.targets.emulator.machine import LaunchError, Machine, address, arguments


@pytest.mark.parametrize(
    ("name", "shape", "cause"),
    [
        ("absent", {}, "no kernel named absent"),
        ("count_threads", {"grid": (0,)}, "grid of 0x1x1"),
        ("count_threads", {"grid": (1, 65536)}, "grid of 1x65536x1"),
        ("count_threads", {"threads": 1025}, "limit of 1024"),
        ("block_barrier", {"threads": 160}, "limit of 128"),
        ("count_threads", {"shared": 227 * 1024 + 1}, "shared memory"),
        ("count_threads", {"grid": (3,), "cluster": 2}, "must divide the grid"),
        ("count_threads", {"grid": (9,), "cluster": 9}, "at most 8"),
        ("count_threads", {"grid": (133,), "shared": 200_000, "cooperative": True}, "the 132 that fit"),
    ],
)
def test_a_launch_beyond_the_limits_is_refused_and_does_no_harm(machine, name, shape, cause):
    out = machine.array([0])
    with pytest.raises(LaunchError, match=cause):
        machine.launch(name, out, values=[1], **shape)
    machine.launch("count_threads", out, values=[1])
    assert out[0] == 128


def test_limits_are_the_targets(kernels_folder):
    ampere = Machine(kernels_folder, strict=True, target=TARGETS["sm_86"])
    with pytest.raises(LaunchError, match="beyond the device's 101376"):
        ampere.launch("count_threads", shared=100 * 1024)
    with pytest.raises(LaunchError, match="at most 1 blocks"):
        ampere.launch("count_threads", grid=(2,), cluster=2)
    with pytest.raises(LaunchError, match="TMA needs"):
        ampere.tensor_map(ampere.empty(4), [4])


def test_every_block_of_a_large_grid_runs_once(machine):
    out = machine.array(np.zeros((5, 7, 60)))
    machine.launch("count_threads", out, values=[1], grid=(60, 7, 5), threads=70)
    assert (out == 70).all()


def test_a_graph_runs_only_when_launched_and_can_be_patched(machine):
    first, second = machine.array([5]), machine.array([0])
    machine.call("begin_graph")
    machine.call("fill", address(first), 0, 4)
    machine.launch("count_threads", first, values=[1])
    with pytest.raises(LaunchError, match="while it is capturing"):
        machine.call("synchronize")
    machine.call("end_graph")
    assert (first[0], machine.counters()[0]) == (5, 0)
    machine.call("launch_graph")
    assert (first[0], machine.counters()[0]) == (128, 2)
    machine.call("patch_graph", 1, b"count_threads", 32, arguments(second, values=[2]))
    machine.call("launch_graph")
    assert (first[0], second[0]) == (0, 64)
    with pytest.raises(LaunchError, match="not one of this graph's kernels"):
        machine.call("patch_graph", 0, b"count_threads", 32, arguments(second))


def test_strict_mode_refuses_a_fill_beyond_its_allocation(strict):
    with pytest.raises(LaunchError, match="not within a device allocation"):
        strict.call("fill", address(strict.empty(4)), 0, 17)


def test_libraries_keep_their_own_state_under_several_host_threads(fast, strict):
    def work(machine):
        out = machine.array(np.zeros(8))
        for _ in range(50):
            machine.launch("count_threads", out, values=[1], grid=(8,))
        return out.tolist()

    with ThreadPoolExecutor(5) as pool:
        assert list(pool.map(work, [fast, strict, fast, strict, fast])) == [[50 * 128] * 8] * 5
    assert (fast.counters()[0], strict.counters()[0]) == (150, 100)
