"""Records: their file, and what they make the compiler choose."""

import json
import multiprocessing
import pickle
import random
import subprocess
import sys
from dataclasses import replace

import pytest

from mlcc.errors import InputError
from mlcc.schedules.ranking import estimates
from mlcc.schedules.records import SHIPPED_FOLDER, Choice, Record, Records, Shelf, Status, append_records, read_records
from mlcc.schedules.selection import estimate_plan, schedule_plan
from mlcc.schedules.tasks import Task, plan_key
from mlcc.targets.cuda.template import Schedule
from tests.support.commands import ROOT
from tests.support.tuning import TARGET, layers, program_of


@pytest.fixture(scope="module")
def plan():
    return program_of(layers(widths=(256, 192))).plan


@pytest.fixture(scope="module")
def task(plan):
    return Task.of(plan.kernels[0].problem)


@pytest.fixture(scope="module")
def record(task):
    """Makes a record of the schedule at this place in the estimate's order."""
    schedules = list(estimates(task, TARGET))
    return lambda place, status, *time, **more: Record.of(task, TARGET, schedules[place], status, *time, **more)


def chosen(plan, own=(), shipped=()):
    return schedule_plan(plan, TARGET, records=Records(Shelf(own), Shelf(shipped)))[0].usual


def test_keys_are_the_same_in_another_process(task):
    script = "from tests.support.tuning import *; t = workload_of(layers(widths=(256, 192))).steps[0].task; "
    command = [sys.executable, "-c", script + "print(t.key, t.signature)"]
    assert subprocess.check_output(command, cwd=ROOT, text=True).split() == [task.key, task.signature]
    assert pickle.loads(pickle.dumps(task)) == task


def test_a_file_gives_back_its_records(tmp_path, record):
    records = [record(0, Status.MEASURED, 3.5, card="H100", choice=Choice("p", 1, 9.0)), record(1, Status.WRONG)]
    append_records(tmp_path / "new folder" / "r.jsonl", records)
    assert read_records(tmp_path / "new folder" / "r.jsonl") == records


def test_torn_and_stale_lines_are_skipped_with_a_warning(tmp_path, record, caplog):
    path, good = tmp_path / "r.jsonl", record(0, Status.MEASURED, 3.5)
    changes = [{"version": 999}, {"template": "gone"}, {"format": 2}, {"time_us": -1}, {"knobs": {"a": []}}]
    path.write_text("".join(json.dumps(json.loads(good.line()) | one) + "\n" for one in changes) + good.line()[:40])
    append_records(path, [good])
    assert read_records(path) == [good]
    assert "3 stale line(s), first line 1" in caplog.text and "3 torn line(s), first line 4" in caplog.text


def test_another_kind_of_file_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("some notes\n")
    with pytest.raises(InputError, match="not a file of tuning records"):
        read_records(tmp_path / "notes.txt")
    with pytest.raises(InputError, match="cannot read"):
        read_records(tmp_path / "absent.jsonl")


def test_two_writers_lose_and_tear_nothing(tmp_path, record):
    def write(card):
        for number in range(1, 201):
            append_records(tmp_path / "r.jsonl", [record(0, Status.MEASURED, number, card=card, detail="x" * 9000)])

    writers = [multiprocessing.get_context("fork").Process(target=write, args=[card]) for card in "ab"]
    for step in ("start", "join"):
        for writer in writers:
            getattr(writer, step)()
    found = sorted((one.card, one.time_us) for one in read_records(tmp_path / "r.jsonl"))
    assert found == [(card, number) for card in "ab" for number in range(1, 201)]


def test_measured_outranks_predicted_and_own_outranks_shipped(plan, record):
    predicted, measured, shipped = (
        record(1, Status.PREDICTED, 1.0),
        record(2, Status.MEASURED, 9.0),
        record(3, Status.MEASURED, 5.0),
    )
    for own, given, expected in (
        ([predicted], [], predicted),
        ([predicted], [shipped], shipped),
        ([predicted, measured], [shipped], measured),
    ):
        variant = chosen(plan, own, given)
        assert (variant.schedule, variant.time_us) == (expected.schedule, expected.time_us)
        assert variant.measured == (expected.status is Status.MEASURED)


def test_the_latest_choice_in_this_model_wins_in_any_order_of_lines(plan, task, record):
    key = plan_key([task])
    records = [
        record(1, Status.MEASURED, 3.0, choice=Choice(key, 2, 50.0)),
        record(2, Status.MEASURED, 3.0, choice=Choice(key, 2, 51.0)),
        record(3, Status.MEASURED, 3.0, choice=Choice(key, 1, 40.0)),
        record(4, Status.MEASURED, 3.0, choice=Choice("another model", 7, 1.0)),
        record(5, Status.MEASURED, 1.0),
    ]
    for seed in range(5):
        assert chosen(plan, random.Random(seed).sample(records * 2, 10)).schedule == records[0].schedule


@pytest.mark.parametrize("status", [Status.WRONG, Status.FAILED, Status.SPILLS])
def test_a_bad_schedule_is_not_chosen(plan, record, status):
    assert chosen(plan, [record(0, status)]).schedule == record(1, status).schedule


def test_records_of_other_targets_and_of_withdrawn_knobs_do_not_count(plan, record, caplog):
    fast = record(2, Status.MEASURED, 0.1)
    withdrawn = replace(fast, schedule=Schedule(fast.schedule.template, {**fast.schedule.knobs, "tile_m": 7}))
    assert chosen(plan, [replace(fast, target="sm_80"), withdrawn]).schedule == chosen(plan).schedule
    assert "1 stale record(s)" in caplog.text


def test_a_lookalike_borrows_a_measurement_as_a_prediction(record):
    measured = record(3, Status.MEASURED, 2.5)
    variant = chosen(program_of(layers(widths=(256, 192), bias=False)).plan, [measured])
    assert (variant.schedule, variant.time_us, variant.measured) == (measured.schedule, 2.5, False)
    wider = program_of(layers(widths=(256, 256))).plan
    assert chosen(wider, [measured]).time_us == chosen(wider).time_us


def test_a_plans_estimate_follows_the_records(plan, record):
    assert estimate_plan(plan, TARGET) == chosen(plan).time_us
    assert estimate_plan(plan, TARGET, Records(Shelf([record(4, Status.MEASURED, 7.0)]), Shelf(()))) == 7.0


def test_shipped_records_are_current_and_measured(caplog):
    for path in SHIPPED_FOLDER.glob("*.jsonl"):
        assert {one.status for one in read_records(path)} == {Status.MEASURED}
    assert not caplog.text


def test_a_record_of_format_1_is_still_honoured(tmp_path):
    """Users commit their records. If a task's key or this line's form has to change, old files need a migration."""
    path = tmp_path / "old.jsonl"
    path.write_text(
        '{"format":1,"target":"sm_90","task":"4f60fcfabdd01c82","signature":"3cfb227d2d4b49f2",'
        '"description":"Product Float16 1x96x192x256","template":"wgmma","version":1,"knobs":{"tile_m":64,"tile_n":96,'
        '"stages":4,"consumers":1,"order":"one_tile","depth_groups":1,"split_k":1,"patch_width":0},'
        '"status":"measured","time_us":1.5}\n'
    )
    (launch,) = program_of(layers(widths=(256, 192)), path).launches
    assert (launch.usual.measured, launch.usual.time_us, launch.usual.schedule.knobs["tile_n"]) == (True, 1.5, 96)
