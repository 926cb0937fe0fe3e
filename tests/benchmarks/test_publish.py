"""The docs' tables and the shipped list of forms follow the runs in benchmarks/data."""

import json
from dataclasses import asdict

import pytest

from benchmarks import tables
from benchmarks.cases import GROUPS
from benchmarks.publish import generated_files
from benchmarks.runs import load_runs

H100, H200 = "NVIDIA H100 80GB HBM3", "NVIDIA H200"
FP16 = GROUPS["fp16"] + GROUPS["decoder"]
SEEDS = [run for run in load_runs() if run["file"].startswith("seed-")]


def new_run(card, cases, **changes):
    """mlcc takes 100 µs on everything, and PyTorch 900."""
    result = {"status": "right", "us": 100.0, "error": 1e-3, "peers": {"compile": 900.0}} | changes
    rows = [asdict(case) | result for case in cases]
    return SEEDS[0] | {"file": "new.json", "card": card, "commit": "abc1234", "rows": rows}


def row_of(blocks, title):
    (line,) = (line for line in "\n".join(blocks).splitlines() if line.startswith(f"| {title} "))
    return [cell.strip() for cell in line.strip("|").split("|")]


def test_the_generated_files_are_current():
    for path, text in generated_files(load_runs()).items():
        assert path.read_text(encoding="utf-8") == text, "run python -m benchmarks.publish"


def test_a_newer_run_keeps_the_stronger_baseline_of_an_older():
    blocks = tables.headline([new_run(H100, FP16), *SEEDS])
    assert row_of(blocks, "ViT-base") == ["ViT-base", "100", "811 ¹", "8.1"]
    assert row_of(blocks, "MobileNetV2") == ["MobileNetV2", "100", "900", "9.0"]


def test_a_partial_run_replaces_its_own_rows_and_the_rest_are_marked():
    blocks = tables.scoreboard([new_run(H100, FP16[:1]), *SEEDS], FP16)
    assert row_of(blocks, "resnet50_b1")[1] == "100.0"
    assert row_of(blocks, "vit_b1")[1] == "288.1 ¹"
    assert "¹ From an earlier run, at commit `1569b02`." in blocks


def test_another_card_takes_a_table_only_with_all_of_its_rows():
    assert tables.headline([new_run(H200, FP16[:-1]), *SEEDS]) == tables.headline(SEEDS)
    assert tables.headline([new_run(H200, FP16, peers={}), *SEEDS]) == tables.headline(SEEDS)

    runs = [new_run(H200, FP16), *SEEDS]
    blocks = tables.headline(runs)
    assert H200 in blocks[0]
    assert row_of(blocks, "GPT-2,")[2] == "900 ¹"
    assert "`max-autotune` mode was not timed" in blocks[2]
    assert H100 in tables.scoreboard(runs, GROUPS["tf32"])[0]


def test_an_older_time_does_not_hide_a_wrong_result():
    runs = [new_run(H100, FP16[:1], status="wrong", reason="the relative error is 0.5"), *SEEDS]
    assert row_of(tables.headline(runs), "ResNet-50")[1] == tables.WRONG
    assert row_of(tables.scoreboard(runs, FP16), "resnet50_b1")[1] == tables.WRONG
    assert "`resnet50_b1 fp16`" in tables.tests(runs)[0]


def test_untuned_and_tuned_times_come_from_one_run():
    assert tables.untuned([new_run(H100, FP16), *SEEDS]) == tables.untuned(SEEDS)
    blocks = tables.untuned([new_run(H100, FP16 + GROUPS["untuned"]), *SEEDS])
    assert row_of(blocks, "bert_b32") == ["bert_b32", "100.0", "100.0"]


@pytest.mark.parametrize(("change", "complaint"), [({"emulated": True}, "rehearsal"), ({"format": 2}, "format 1")])
def test_files_that_are_no_measurements_are_refused(tmp_path, change, complaint):
    (tmp_path / "run.json").write_text(json.dumps(SEEDS[0] | change))
    with pytest.raises(SystemExit, match=complaint):
        load_runs(tmp_path)
