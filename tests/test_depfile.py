"""GNU Make reads every name in a dependency file as the file that was meant."""

import os
import subprocess
from pathlib import Path

import pytest

from mlcc.errors import InputError
from mlcc.files import format_depfile

NAMES = [
    "lr=0.1", "a+=b", "a:=b", "a;b", "a=b;c", "50%", "a|b", "a*b", "a?b", "a[x]b", "a\\b", "a\\ b", "a\\#b", "a\\;b",
    "a\\*b", "a\\=b", "a\tb", "a&", "~", "define", "export", "include", "copy (1).onnx", "$(x) ${y}", "a,b'c\"d", " a ",
]  # fmt: skip


def touch(path, time):
    path.touch()
    os.utime(path, (time, time))


def make(folder, *arguments):
    return subprocess.run(["make", "--question", *arguments], cwd=folder, check=False).returncode


@pytest.mark.parametrize("name", NAMES)
def test_a_source_of_any_name_decides_what_is_out_of_date(name, tmp_path):
    (tmp_path / "Makefile").write_text("lib.so:\n\ttrue\n" + format_depfile(Path("lib.so"), [Path(name), Path("z")]))
    for path, time in ((name, 1000), ("z", 1000), ("lib.so", 2000), ("axb", 3000)):
        touch(tmp_path / path, time)
    assert make(tmp_path) == 0

    touch(tmp_path / name, 3000)
    assert make(tmp_path) == 1

    (tmp_path / name).unlink()
    assert make(tmp_path) == 1  # Out of date, and not an error.


@pytest.mark.parametrize("folder", ["lr=0.1", "a;b", "50%", "a|b", "a[x]b", "a b#c:d"])
def test_a_product_of_any_name_has_its_sources(folder, tmp_path):
    product = Path(folder, "lib.so")
    (tmp_path / folder).mkdir()
    (tmp_path / "Makefile").write_text(format_depfile(product, [Path("model")]) + "%.so:\n\ttrue\n")
    touch(tmp_path / product, 2000)
    goal = [product] if "%" in folder else []  # Make takes no default goal with % in it, and no named one with =.

    for time, status in ((1000, 0), (3000, 1)):
        touch(tmp_path / "model", time)
        assert make(tmp_path, *goal) == status


@pytest.mark.parametrize("name", ["a\nb", "model(2)"])
def test_a_name_that_make_cannot_hold_is_refused(name):
    with pytest.raises(InputError, match="no way to name"):
        format_depfile(Path("lib.so"), [Path(name)])
