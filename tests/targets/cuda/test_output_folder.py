"""Replacing a build leaves it whole, and leaves other files alone."""

import errno
import json
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from mlcc import library, output_folder
from mlcc.errors import InputError
from tests.support.host_cases import contents, write_affine

ROOT = Path(__file__).resolve().parents[3]


def write(folder, **keywords):
    return write_affine(folder, link=False, **keywords)


def add_files(folder, *paths):
    for path in paths:
        (folder / path).parent.mkdir(parents=True, exist_ok=True)
        (folder / path).write_bytes(b"mine")
    return dict.fromkeys(paths, b"mine")


@pytest.fixture(params=[(), ("notes.txt", "src/mine.c", "src/kernels/mine.cu", "other/.hidden")], ids=["own", "shared"])
def own_files(request):
    return request.param


def test_a_new_build_replaces_all_of_the_old_and_nothing_else(tmp_path, own_files, monkeypatch):
    folder = tmp_path / "build"
    with monkeypatch.context() as patch:
        patch.setattr("mlcc.targets.host.library.MOST_EMBEDDED_BYTES", 0)
        write(folder, extra_files={"src/kernels/old.cu": b""})
    kept = add_files(folder, *own_files)
    assert contents(write(folder, scale=2)) == contents(write(tmp_path / "fresh", scale=2)) | kept
    assert sorted(path.name for path in tmp_path.iterdir()) == ["build", "fresh"]


def test_a_full_disk_leaves_the_previous_build(tmp_path, own_files, monkeypatch):
    def fill_up(folder, files):
        if "manifest.json" in files:
            raise OSError(errno.ENOSPC, "No space left on device")
        write_files(folder, files)

    add_files(write(tmp_path / "build"), *own_files)
    before, write_files = contents(tmp_path), library.write_files
    monkeypatch.setattr(library, "write_files", fill_up)
    for folder in ("build", "new"):
        with pytest.raises(InputError, match=r"cannot write .*No space left"):
            write(tmp_path / folder, scale=2)
    assert contents(tmp_path) == before
    assert not (tmp_path / "new").exists()


def test_a_killed_build_leaves_the_previous_one_and_is_cleaned_up(tmp_path, own_files):
    folder = write(tmp_path / "build")
    add_files(folder, *own_files)
    before = contents(tmp_path)
    script = (
        "import os, pathlib, sys\n"
        "from mlcc.output_folder import replacing\n"
        "with replacing(pathlib.Path(sys.argv[1])) as staging:\n"
        "    (staging / 'model.h').write_text('half')\n"
        "    os.kill(os.getpid(), 9)\n"
    )
    assert subprocess.run([sys.executable, "-c", script, folder], cwd=ROOT, check=False).returncode == -signal.SIGKILL
    assert before.items() < contents(tmp_path).items()
    write(folder)
    assert contents(tmp_path) == before


def test_builds_side_by_side_do_not_disturb_each_other(tmp_path):
    with output_folder.replacing(tmp_path / "slow") as staging:
        write(tmp_path / "quick")
        add_files(staging, "file")
    assert contents(tmp_path / "slow") == {"file": b"mine"}


@pytest.mark.parametrize("path", ["model.h", "manifest.json", "src/model.cpp", "src/runtime/types.h"])
def test_a_file_in_the_way_is_not_overwritten(tmp_path, path):
    before = add_files(tmp_path, path)
    with pytest.raises(InputError, match="is in the way"):
        write(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("damage", [Path.unlink, lambda path: path.write_text("{")], ids=["deleted", "cut"])
def test_a_build_whose_manifest_is_lost_can_be_replaced(tmp_path, damage):
    before = contents(write(tmp_path, extra_files={"trace": b""}))
    damage(tmp_path / "manifest.json")
    assert contents(write(tmp_path, extra_files={"trace": b""})) == before


def test_a_manifest_cannot_have_other_files_deleted(tmp_path):
    folder = write(tmp_path / "build")
    kept = add_files(tmp_path, "outside", "build/notes.txt")
    manifest = json.loads((folder / "manifest.json").read_text())
    manifest["files"] += ["../outside", "src/../../outside", str(tmp_path / "outside"), "src/../notes.txt"]
    (folder / "manifest.json").write_text(json.dumps(manifest))
    write(folder)
    assert kept.items() <= contents(tmp_path).items()


def test_the_working_folder_and_links_to_folders_stay_what_they_are(tmp_path, monkeypatch):
    folder = write(tmp_path / "build")
    (tmp_path / "link").symlink_to(folder)
    write(tmp_path / "link", scale=2)
    assert (tmp_path / "link").is_symlink()
    monkeypatch.chdir(folder)
    assert contents(write(Path("."), scale=3)) == contents(write(tmp_path / "fresh", scale=3))


def test_a_file_is_not_a_folder(tmp_path):
    add_files(tmp_path, "file")
    with pytest.raises(InputError, match="is not a folder"):
        write(tmp_path / "file")
    with pytest.raises(InputError, match="cannot write"):
        write(tmp_path / "file/below")
