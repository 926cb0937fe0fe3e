"""The search and the choice within a model, on an imaginary GPU."""

import multiprocessing
import os
import signal
from dataclasses import replace

import numpy as np
import pytest

from mlcc.errors import DeviceError
from mlcc.schedules.tasks import Task
from mlcc.targets.measuring import Status
from mlcc.tuning.cost_model import CostModel, Example
from mlcc.tuning.measuring.descent import descend
from tests.support.backends import BACKEND
from tests.support.tuning import BATCH, ImaginaryGpu, layers, program_of, records_in, schedules_of, tuned, workload_of

GRAPH = layers()


@pytest.fixture(scope="module")
def workload():
    return workload_of(GRAPH)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "records.jsonl"


def trials_in(path):
    return [(record.task, record.schedule) for record in records_in(path) if not record.choice]


def test_an_exhaustive_search_finds_the_best_and_compile_takes_it(workload, path):
    session = tuned([workload], path, ImaginaryGpu(), exhaustive=True)
    assert all(space.results.keys() == space.estimates.keys() for space in session.spaces.values())
    program, (result,) = program_of(GRAPH, path), session.results
    for launch in program.launches:
        space = session.spaces[Task.of(launch.kernel.problem).key]
        codes = (BACKEND.generate(space.task.problem, schedule) for schedule in space.estimates)
        assert ImaginaryGpu.time_of(launch.usual.code) == min(map(ImaginaryGpu.time_of, codes))
    assert result.measured and result.tuned_us < result.untuned_us
    assert result.tuned_us == pytest.approx(sum(launch.usual.time_us for launch in program.launches), 1e-4)


def test_the_model_as_a_whole_overrules_kernels_on_their_own(workload, path):
    session = tuned([workload], path, ImaginaryGpu(lambda code: 9 - ImaginaryGpu.time_of(code)), trials=6)
    slowest = [list(session.spaces[launch.task.key].times)[-1] for launch in workload.launches]
    assert schedules_of(program_of(GRAPH, path)) == slowest


def test_the_untuned_model_stays_unless_it_is_beaten(workload, path):
    session = tuned([workload], path, ImaginaryGpu(lambda code: 1.0), trials=10)
    untuned = schedules_of(program_of(GRAPH))
    assert [next(iter(session.spaces[launch.task.key].times)) for launch in workload.launches] != untuned
    assert schedules_of(program_of(GRAPH, path)) == untuned


def test_shared_tasks_are_tried_once_and_costly_ones_first(path):
    small, large = workload_of(layers(widths=(64, 64)), "small"), workload_of(layers(widths=(64, 64, 8192, 4096)))
    gpu = ImaginaryGpu()
    session = tuned([small, large], path, gpu, trials=BATCH)
    assert len(gpu.measured) == len(set(gpu.measured)) == 3 * BATCH and len(session.results) == 2
    assert list(session.spaces) == [large.launches[position].task.key for position in (0, 2, 1)]


def test_no_time_means_no_trials_but_still_a_result(workload, path):
    (result,) = tuned([workload], path, ImaginaryGpu(), seconds=0).results
    assert not trials_in(path) and result.tuned_us == result.untuned_us


def test_a_killed_tuner_loses_nothing_and_the_next_resumes(workload, path):
    class Doomed(ImaginaryGpu):
        def measure(self, trials):
            for number, measurement in enumerate(super().measure(trials)):
                if number == 3:
                    os.kill(os.getpid(), signal.SIGKILL)
                yield measurement

    single_task = replace(workload, launches=workload.launches[:1])
    tuner = multiprocessing.get_context("fork").Process(
        target=lambda: tuned([single_task], path, Doomed(), trials=BATCH)
    )
    tuner.start()
    tuner.join()
    assert tuner.exitcode == -signal.SIGKILL and len(trials_in(path)) == 3
    gpu = ImaginaryGpu()
    tuned([single_task], path, gpu, trials=8)
    assert len(gpu.measured) == 5 and len(set(trials_in(path))) == len(trials_in(path)) == 8


def test_a_task_that_cannot_be_set_up_costs_only_itself(workload, path, caplog):
    class Small(ImaginaryGpu):
        def measure(self, trials):
            if trials.launch is workload.launches[0]:
                raise DeviceError("out of memory")
            return super().measure(trials)

    tuned([workload], path, Small(), trials=BATCH)
    assert {task for task, _ in trials_in(path)} == {workload.launches[1].task.key} and "out of memory" in caplog.text


def test_a_graph_that_the_measurements_change_is_the_one_that_is_refined(workload, path):
    other = workload_of(layers(widths=(256, 64, 128)))
    undecided = replace(workload, alternatives=other.launches[:1])
    (result,) = tuned([undecided], path, ImaginaryGpu(), trials=BATCH, replan=lambda names: [other]).results
    assert result.workload is other
    assert {task for task, _ in trials_in(path)} == {
        launch.task.key for launch in (*workload.launches, *other.launches)
    }


@pytest.mark.slow
def test_without_a_gpu_records_are_predicted_and_written_once(workload, path):
    for _ in range(2):
        (result,) = tuned([workload], path, None).results
    assert not result.measured and [record.status for record in records_in(path)] == [Status.PREDICTED] * 2


def test_noise_alone_seldom_changes_a_schedule_but_a_gain_does():
    def changes(gain, seed):
        random = np.random.default_rng(seed)

        def watch(alternatives):
            true_times = [300 - gain if picks[0] == 2 else 300 for picks in alternatives]
            return true_times + random.normal(0, 0.5, (20, len(alternatives)))

        return descend([4] * 5, (0,) * 5, [], watch, np.inf).picks

    assert sum(changes(0, seed) != (0,) * 5 for seed in range(20)) == 0
    assert all(changes(2, seed)[0] == 2 for seed in range(20))


def test_the_cost_model_learns_what_the_estimate_misses():
    def features(estimate, width):
        return {"estimate_us": estimate, "width": width}

    cases = [(estimate, width) for estimate in range(1, 40) for width in (1, 2)]
    model = CostModel(Example.of("a", features(time, width), time * width, time) for time, width in cases)
    predicted = model.predict(["a", "a", "b"], [features(100, 1), features(100, 2), features(100, 2)])
    np.testing.assert_allclose(predicted, [100, 200, 100], rtol=0.02)


def test_nothing_is_compiled_after_the_deadline(workload, path, caplog):
    session = tuned([workload], path, ImaginaryGpu(), BACKEND.builder(), seconds=0)
    assert not session.results and not records_in(path) and "the budget ran out" in caplog.text
