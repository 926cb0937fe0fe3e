"""Records: their file, and what they make the compiler choose."""

import json
import multiprocessing
import pickle
import random
import subprocess
import sys
from codecs import BOM_UTF8
from dataclasses import fields, replace
from pathlib import Path
from unittest import mock

import pytest

from mlcc.building import analyse
from mlcc.costing import Costing
from mlcc.errors import InputError
from mlcc.ir import Builder, DType, ops
from mlcc.ir import scalar as sc
from mlcc.options import Options
from mlcc.schedules.database import SHIPPED_FOLDER, Database, RecordIndex
from mlcc.schedules.ranking import estimates
from mlcc.schedules.records import Choice, Record, append_records, format_line
from mlcc.schedules.selection import schedule_plan
from mlcc.schedules.tasks import Task, plan_key, tasks_of
from mlcc.targets.measuring import Status
from mlcc.targets.template import Schedule
from tests.support.backends import BACKEND
from tests.support.commands import ROOT, normal, save_model
from tests.support.tuning import layers, program_of, records_in

HALF, SINGLE = DType.FLOAT16, DType.FLOAT32


@pytest.fixture(scope="module")
def plan():
    return program_of(layers(widths=(256, 192))).plan


@pytest.fixture(scope="module")
def task(plan):
    return Task.of(plan.kernels[0].problem)


@pytest.fixture(scope="module")
def record(task):
    """Makes a record of the schedule at this place in the estimate's order."""
    schedules = list(estimates(task, BACKEND))
    return lambda place, status, *time, **more: Record.of(task, BACKEND, schedules[place], status, *time, **more)


def database_of(own):
    return Database(BACKEND, {Path("own.jsonl"): own})


def chosen(plan, own=(), shipped=()):
    with mock.patch.object(Database, "shipped", RecordIndex(shipped, BACKEND.target)):
        return schedule_plan(plan, database_of(own)).launches[0].usual


@pytest.fixture(scope="module")
def program_of_every_kind():
    b, outputs = Builder(), {}

    def tensor(dtype, *shape):
        return b.input(f"x{len(b.inputs)}", dtype, shape)

    def weights(*shape):
        return b.constant(normal(*shape), HALF)

    outputs["gemm"] = b.matmul(tensor(HALF, 96, 200), weights(200, 72))
    row = tensor(HALF, 1, 136)
    gate, value = b.matmul(row, weights(136, 40)), b.matmul(row, b.call("negate", weights(136, 40)))
    outputs["gated"] = b.call("multiply", b.call("sigmoid", gate), value)
    stem = ops.Conv((ops.Window(3, 2, 1, 1, 1),) * 2, 1)
    outputs["stem"] = b.add(stem, tensor(HALF, 1, 64, 64, 3), weights(24, 3, 3, 3), weights(24))
    for queries in (200, 1):
        operands = tensor(HALF, 2, queries, 64), tensor(HALF, 2, 300, 64), tensor(HALF, 2, 300, 64)
        outputs[f"attention{queries}"] = b.add(ops.Attention(sc.argument(0, SINGLE) * 0.25), *operands)

    outputs["softmax"] = b.softmax(tensor(SINGLE, 5, 3001))
    outputs["map"] = b.call("exp", tensor(SINGLE, 70, 333))
    outputs["scan"] = b.add(ops.Scan("add", 1), tensor(SINGLE, 3, 1100))
    outputs["sort"] = b.add(ops.Sort(1, 10, True), tensor(SINGLE, 2, 3000))
    operands = tensor(SINGLE, 300, 10), tensor(SINGLE, 900, 10), tensor(DType.INT64, 900, 1)
    outputs["scatter"] = b.add(ops.Scatter((None, 1), "add"), *operands)
    return program_of(b.finish(outputs))


def test_renaming_a_problems_class_leaves_its_key_alone(program_of_every_kind):
    for task in tasks_of(program_of_every_kind.plan):
        problem = task.problem
        renamed_class = type("Renamed", (type(problem),), {})
        renamed = Task.of(renamed_class(**{field.name: getattr(problem, field.name) for field in fields(problem)}))
        assert (renamed.key, renamed.signature) == (task.key, task.signature), task.description


@pytest.mark.slow
def test_keys_are_the_same_in_another_process(task):
    script = "from tests.support.tuning import *; t = workload_of(layers(widths=(256, 192))).launches[0].task; "
    command = [sys.executable, "-c", script + "print(t.key, t.signature)"]
    assert subprocess.check_output(command, cwd=ROOT, text=True).split() == [task.key, task.signature]
    assert pickle.loads(pickle.dumps(task)) == task


def test_a_file_gives_back_its_records(tmp_path, record):
    records = [record(0, Status.MEASURED, 3.5, card="H100", choice=Choice("p", 1, 9.0)), record(1, Status.WRONG)]
    append_records(tmp_path / "new folder" / "r.jsonl", records)
    assert records_in(tmp_path / "new folder" / "r.jsonl") == records


def test_torn_and_stale_lines_are_skipped_with_a_warning(tmp_path, record, caplog):
    path, good = tmp_path / "r.jsonl", record(0, Status.MEASURED, 3.5)
    changes = [{"version": 999}, {"template": "gone"}, {"format": 2}, {"time_us": -1}, {"knobs": {"a": []}}]
    line = format_line(good)
    path.write_text("".join(json.dumps(json.loads(line) | change) + "\n" for change in changes) + line[:40])
    append_records(path, [good])
    assert records_in(path) == [good]
    assert "3 stale line(s), first line 1" in caplog.text and "3 torn line(s), first line 4" in caplog.text


@pytest.mark.parametrize(
    "saved",
    [
        pytest.param(lambda text: text.replace(b"\n", b"\r\n"), id="CRLF"),
        pytest.param(lambda text: BOM_UTF8 + text, id="byte order mark"),
        pytest.param(lambda text: b"\n" + text.replace(b"\n", b"\n \t\n\n"), id="blank lines"),
        pytest.param(lambda text: text.rstrip(), id="no final newline"),
        pytest.param(lambda text: BOM_UTF8 + b"\r\n" + text.replace(b"\n", b"\r\n\r\n").rstrip(), id="all at once"),
        pytest.param(lambda text: text.replace(b'{"format"', BOM_UTF8 + b'{"format"'), id="marked files, joined"),
    ],
)
def test_a_file_as_people_save_it_reads_like_a_clean_one_and_can_be_added_to(tmp_path, record, caplog, saved):
    path = tmp_path / "r.jsonl"
    records = [record(0, Status.MEASURED, 3.5), record(1, Status.WRONG, detail="off by 1 µ")]
    append_records(path, records)
    path.write_bytes(saved(path.read_bytes()))
    assert records_in(path) == records

    append_records(path, records[:1])
    assert records_in(path) == [*records, records[0]]
    assert not caplog.text


def test_an_empty_file_with_a_byte_order_mark_is_empty(tmp_path, caplog):
    (tmp_path / "r.jsonl").write_bytes(BOM_UTF8 + b"\r\n")
    assert records_in(tmp_path / "r.jsonl") == [] and not caplog.text


def test_another_kind_of_file_is_refused(tmp_path):
    (tmp_path / "notes.txt").write_text("some notes\n")
    with pytest.raises(InputError, match="not a file of tuning records"):
        records_in(tmp_path / "notes.txt")
    with pytest.raises(InputError, match="cannot read"):
        records_in(tmp_path / "absent.jsonl")


def test_two_writers_lose_and_tear_nothing(tmp_path, record):
    def write(card):
        for number in range(1, 201):
            append_records(tmp_path / "r.jsonl", [record(0, Status.MEASURED, number, card=card, detail="x" * 9000)])

    writers = [multiprocessing.get_context("fork").Process(target=write, args=[card]) for card in "ab"]
    for step in ("start", "join"):
        for writer in writers:
            getattr(writer, step)()
    found = sorted((written.card, written.time_us) for written in records_in(tmp_path / "r.jsonl"))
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


def test_a_graphs_cost_follows_the_records(plan, record):
    def cost_us(own):
        return sum(kernel.time_us for kernel in Costing(Options(level=1), database_of(own))(layers(widths=(256, 192))))

    assert cost_us([]) == chosen(plan).time_us
    assert cost_us([record(4, Status.MEASURED, 7.0)]) == 7.0


def warnings_of_compiling(tmp_path, caplog, columns, record):
    """For the layer of the `plan` fixture, or for one of another width."""
    text = f"layer (float16[96, 256] x) => (float16[96, {columns}] y) {{ p = MatMul(x, w) y = Add(p, b) }}"
    weights = {"w": normal(256, columns).astype("float16"), "b": normal(columns).astype("float16")}
    model, path = save_model(tmp_path / "layer.onnx", text, **weights), tmp_path / "r.jsonl"
    append_records(path, [record, replace(record, time_us=9.0)])
    analyse(model, "layer", Options(), BACKEND, records=[path])
    return [logged.getMessage() for logged in caplog.records if logged.levelname == "WARNING"]


def test_a_file_that_matches_gives_no_warning(tmp_path, record, caplog):
    assert warnings_of_compiling(tmp_path, caplog, 192, record(0, Status.MEASURED, 3.5)) == []


@pytest.mark.parametrize(
    ("columns", "target", "cause"),
    [(64, "sm_90", "tune with the same model"), (192, "sm_80", "its records are for sm_80, and the target is sm_90")],
)
def test_a_file_that_matches_nothing_gives_one_warning_with_the_cause(tmp_path, record, caplog, columns, target, cause):
    elsewhere = replace(record(0, Status.MEASURED, 3.5), target=target)
    (warning,) = warnings_of_compiling(tmp_path, caplog, columns, elsewhere)
    assert "r.jsonl matches none" in warning and cause in warning


def test_shipped_records_are_current_and_measured(caplog):
    for path in SHIPPED_FOLDER.glob("*.jsonl"):
        assert {shipped.status for shipped in records_in(path)} == {Status.MEASURED}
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


# Spelled out, and not taken from the templates: for each, the names that released records have for today's knobs.
FORMER_KNOBS = {
    "decode_attention": {"split_k": "split", "items": "keys"},
    "fma": {
        "tile_m": "rows", "tile_n": "columns", "thread_m": "thread_rows", "thread_n": "thread_columns",
        "depth_groups": "split",
    },
    "loop_nest": {"items": "tile"},
    "mma": {
        "tile_m": "rows", "tile_n": "columns", "warps_m": "warps_down", "warps_n": "warps_across",
        "depth_groups": "split",
    },
    "mma_attention": {"tile_m": "queries", "tile_n": "keys", "depth_groups": "teams"},
    "row_nest": {"split_k": "cluster", "items": "steps"},
    "scatter": {"tile_m": "rows", "tile_n": "columns"},
    "stem": {"patch_width": "columns"},
    "stream": {},
    "wgmma_attention": {"tile_m": "queries", "tile_n": "keys", "depth_groups": "teams"},
}  # fmt: skip
FORMER_TEMPLATES = {"stream": "fused_stream"}


@pytest.mark.parametrize("template", FORMER_KNOBS)
def test_a_record_with_former_names_chooses_the_schedule_that_it_names(
    program_of_every_kind, template, tmp_path, caplog
):
    plan = program_of(layers(37, (45, 29), dtype=SINGLE), precision="fp32").plan
    plan = plan if template == "fma" else program_of_every_kind.plan
    position, task, schedule = [
        (position, task, schedule)
        for position, task in enumerate(tasks_of(plan))
        for schedule in list(estimates(task, BACKEND))[1:]  # The first would be chosen anyway.
        if schedule.template == template
    ][-1]

    former = FORMER_KNOBS[template]
    assert former.keys() <= schedule.knobs.keys()
    line = json.loads(format_line(Record.of(task, BACKEND, schedule, Status.MEASURED, 1.5)))
    line["template"] = FORMER_TEMPLATES.get(template, template)
    line["knobs"] = {former.get(knob, knob): value for knob, value in schedule.knobs.items()}
    (tmp_path / "old.jsonl").write_text(json.dumps(line))

    variant = schedule_plan(plan, Database.load(BACKEND, [tmp_path / "old.jsonl"])).launches[position].usual
    assert (variant.schedule, variant.measured) == (schedule, True)
    assert not caplog.text
