"""Kernel forms, and how the manifest and `inspect` say that hardware has never run one."""

import json

import pytest

from mlcc.building import analyse, write_build
from mlcc.description.kernel_forms import form_of, forms_run_on_hardware
from mlcc.options import Options
from mlcc.problems import Format
from mlcc.schedules.database import Database
from mlcc.targets.backend import find_backend
from mlcc.targets.template import Schedule
from tests.support.backends import BACKEND
from tests.support.commands import mlcc, mlcc_json, normal, save_model

MARK = "never run on hardware"
KNOBS = {"tile_m": 64, "stages": 4, "order": "one_tile", "split_k": 1}


@pytest.fixture
def product(tmp_path):
    text = "g (float[64, 32] x) => (float[64, 16] y) { y = MatMul(x, w) }"
    return save_model(tmp_path / "model.onnx", text, w=normal(32, 16))


def form(architecture="sm_90", number_format="Float16", in_megakernel=False, **knobs):
    return form_of(architecture, Schedule("wgmma", KNOBS | knobs), number_format, in_megakernel=in_megakernel)


def test_paths_make_a_form_and_sizes_do_not():
    assert form(tile_m=128, stages=2) == form()
    assert form(split_k=2) == form(split_k=8)

    others = [form("sm_100"), form(number_format="BFloat16"), form(in_megakernel=True)]
    others += [form(order="ping_pong"), form(split_k=2)]
    assert len({form(), *others}) == 6


def test_the_shipped_records_forms_have_run():
    for record in Database.load(BACKEND).shipped.records:
        number_format = next((word for word in record.description.split() if "Float" in word), Format.FLOAT32)
        assert form_of(record.target, record.schedule, number_format) in forms_run_on_hardware()


@pytest.mark.parametrize(("target", "has_run"), [("sm_90", True), ("sm_120", False)])
def test_inspect_marks_what_hardware_has_never_run(product, target, has_run):
    kernels = mlcc_json("inspect", product, "-t", target)["kernels"]
    assert {kernel["run_on_hardware"] for kernel in kernels} == {has_run}
    assert (MARK not in mlcc("inspect", product, "-t", target).stdout) == has_run


def test_an_older_manifest_opens_with_no_mark(product, tmp_path):
    folder = tmp_path / "build"
    write_build(analyse(product, "model", Options(), find_backend("sm_120")), folder, link=False)
    assert MARK in mlcc("inspect", folder).stdout

    manifest = json.loads((folder / "manifest.json").read_text())
    for kernel in manifest["kernels"]:
        del kernel["form"], kernel["run_on_hardware"]
    (folder / "manifest.json").write_text(json.dumps(manifest))

    assert MARK not in mlcc("inspect", folder).stdout
    mlcc("inspect", folder, "--html", tmp_path / "report.html")
