"""Strict mode passes each kernel as written, and catches each bug that is planted in it."""

import numpy as np
import pytest

from tests.targets.emulator.machine import LaunchError

DATA = np.arange(128, dtype=np.float32)
KERNELS = ["block_barrier", "warp_barrier", "copy_wait", "mbarrier_wait", "multiply_wait", "store_wait"]
SHARED_BYTES = {"multiply_wait": 8192, "addresses": 512}
EVERY_THREAD, THROUGH_BARRIER, THROUGH_MBARRIER, ONE_THREAD_ONLY, AT_END, AT_END_HAVING_TRIGGERED, NEVER = range(7)


def is_right(machine, kernel, bug):
    out = machine.empty(128)
    maps = [machine.tensor_map(out, [128])]
    machine.launch(kernel, out, machine.array(DATA), [bug], maps, shared=SHARED_BYTES.get(kernel, 1024))
    return np.array_equal(out, np.full(128, 8) if kernel == "multiply_wait" else DATA[::-1])


def copy(machine, destination, source, ordering):
    machine.launch("dependent_copy", destination, source, [ordering], shared=8, dependent=True)


@pytest.mark.parametrize("kernel", [*KERNELS, "addresses", "deadlock"])
def test_kernels_without_bugs_are_right(machine, kernel):
    assert all(is_right(machine.reset(seed), kernel, 0) for seed in range(5))


@pytest.mark.parametrize("kernel", KERNELS)
def test_a_missing_barrier_or_a_late_wait_spoils_the_result(strict, kernel):
    assert not any(is_right(strict.reset(seed), kernel, 1) for seed in range(5))


@pytest.mark.parametrize(
    ("kernel", "bug", "cause"),
    [
        ("mbarrier_wait", 2, "copy to shared memory never waited for"),
        ("mbarrier_wait", 3, "deadlock: warp . waits at an mbarrier"),
        ("multiply_wait", 2, "read of an accumulator before its wgmma_wait"),
        ("store_wait", 2, "exited before its TMA store had read"),
        ("addresses", 1, "out-of-bounds write of 4 bytes at offset 512 of 512 bytes of shared memory"),
        ("addresses", 2, "out-of-bounds read of 4 bytes at offset -4 of a 512-byte allocation"),
        ("addresses", 3, r"out-of-bounds write of 4 bytes at offset 512 of a 512-byte .*thread 127,0,0"),
        ("addresses", 4, r"misaligned address: .*planted.cu:\d+ needs 16-byte"),
        ("addresses", 5, "misaligned address: .* needs 8-byte"),
        ("addresses", 7, "out-of-bounds .* offset 512"),
    ],
)
def test_strict_mode_names_the_kernel_and_the_cause(strict, kernel, bug, cause):
    with pytest.raises(LaunchError, match=f"kernel {kernel}: .*{cause}"):
        is_right(strict, kernel, bug)


@pytest.mark.parametrize(
    ("kernel", "bug", "cause"),
    [
        ("addresses", 6, "cp.async needs 16-byte alignment"),
        ("addresses", 8, "division by zero"),
        ("deadlock", 1, "deadlock: warp 0 waits at an mbarrier, warp 1 waits at __syncthreads"),
        ("deadlock", 2, "deadlock: warp 0 waits at a named barrier"),
        ("deadlock", 3, "deadlock: it spins"),
        ("deadlock", 4, "only some lanes"),
        ("deadlock", 5, "not initialised"),
    ],
)
def test_both_modes_survive_hangs_and_traps(machine, kernel, bug, cause):
    with pytest.raises(LaunchError, match=f"kernel {kernel}: .*{cause}"):
        is_right(machine, kernel, bug)
    with pytest.raises(LaunchError, match=cause):
        machine.call("synchronize")
    assert is_right(machine.reset(), kernel, 0)


@pytest.mark.parametrize(("bug", "cause"), [(1, "before any cluster barrier"), (2, "which has exited")])
def test_a_peer_must_have_started_and_not_exited(strict, bug, cause):
    shape = {"grid": (64,), "cluster": 2, "threads": 32, "shared": 8}
    strict.launch("cluster_barrier", values=[0], **shape)
    with pytest.raises(LaunchError, match=cause):
        strict.launch("cluster_barrier", values=[bug], **shape)


def test_only_fast_mode_takes_host_memory(fast, strict):
    out = np.zeros(128, np.float32)
    copy(fast, out, DATA, EVERY_THREAD)
    np.testing.assert_array_equal(out, DATA)
    with pytest.raises(LaunchError, match="not device memory"):
        copy(strict, strict.empty(128), DATA, EVERY_THREAD)


def test_fresh_memory_holds_nan(strict):
    assert np.isnan(strict.empty(100)).all() and np.isnan(strict.empty(100, np.float16)).all()


def test_the_seed_decides_the_order_of_blocks_and_warps(strict):
    def order(seed):
        out = strict.reset(seed).array(np.zeros(33))
        strict.launch("running_order", out, grid=(8,))
        return out[1:].astype(int).tolist()

    assert order(1) == order(1) != order(2)
    assert sorted(order(1)) == list(range(32))
    assert len({order(seed)[0] // 4 for seed in range(8)}) > 1 and len({order(seed)[0] % 4 for seed in range(8)}) > 1


@pytest.mark.parametrize("ordering", [EVERY_THREAD, THROUGH_BARRIER, THROUGH_MBARRIER])
def test_a_dependent_launch_is_ordered_by_a_wait_or_through_a_barrier(strict, ordering):
    a, b, c = strict.array(DATA), strict.empty(128), strict.empty(128)
    copy(strict, b, a, EVERY_THREAD)
    copy(strict, c, b, ordering)
    np.testing.assert_array_equal(c, DATA)


@pytest.mark.parametrize("ordering", [ONE_THREAD_ONLY, AT_END])
@pytest.mark.parametrize(
    ("second", "cause"), [("cb", "read .* may write"), ("ac", "write .* may read"), ("bc", "write")]
)
def test_every_kind_of_conflict_before_the_wait_is_caught(strict, ordering, second, cause):
    arrays = {name: strict.array(DATA) for name in "abc"}
    copy(strict, arrays["b"], arrays["a"], EVERY_THREAD)
    with pytest.raises(LaunchError, match=f"kernel dependent_copy: (?=.*before pdl_wait){cause}"):
        copy(strict, arrays[second[0]], arrays[second[1]], ordering)


def test_an_independent_launch_may_wait_at_its_end_even_within_one_allocation(strict):
    a, b, c = strict.array([DATA] * 3)
    copy(strict, b, a, EVERY_THREAD)
    copy(strict, c, a, AT_END)
    assert strict.counters()[0] == 2


def test_an_early_trigger_leaves_the_launch_before_running(strict):
    def chain(middle):
        a, b, c, d = strict.reset().array([DATA] * 4)
        copy(strict, b, a, EVERY_THREAD)
        copy(strict, c, a, middle)
        copy(strict, d, b, AT_END)

    chain(AT_END)
    with pytest.raises(LaunchError, match="read before pdl_wait"):
        chain(AT_END_HAVING_TRIGGERED)


def test_a_dependent_launch_must_wait(strict):
    with pytest.raises(LaunchError, match="never called pdl_wait"):
        copy(strict, strict.empty(128), strict.array(DATA), NEVER)


def test_tma_obeys_the_dependent_launch_rule(strict):
    def chain(bug):
        a, b = strict.array([DATA] * 2)
        copy(strict, b, a, EVERY_THREAD)
        maps = [strict.tensor_map(b, [128])]
        strict.launch("tma_before_wait", values=[bug], maps=maps, threads=1, shared=520, dependent=True)

    chain(0)
    with pytest.raises(LaunchError, match="kernel tma_before_wait: read before pdl_wait"):
        chain(1)
