"""Array files, dependency files and atomic replacement."""

import os
import subprocess
from pathlib import Path

import numpy as np
import pytest

from mlcc.errors import InputError
from mlcc.files import format_depfile, read_arrays, replacing, write_arrays, write_text


def test_arrays_keep_any_name(tmp_path):
    names = ["file", "allow_pickle", "/encoder/out:0", "../up", "x.npy", "x", 'qu"ote\\', "größe"]
    arrays = {name: np.full((2,) * (rank % 3), rank, np.int16) for rank, name in enumerate(names)}
    write_arrays(tmp_path / "arrays", arrays)
    assert os.listdir(tmp_path) == ["arrays"]
    np.testing.assert_equal(read_arrays(tmp_path / "arrays"), arrays)
    assert list(np.load(tmp_path / "arrays")) == names


def test_only_numeric_archives_are_read(tmp_path):
    np.savez(tmp_path / "pickled.npz", x=np.array([{}], object))
    np.save(tmp_path / "single.npy", np.ones(3))
    for name in ("pickled.npz", "single.npy"):
        with pytest.raises(InputError, match=r"not an \.npz archive"):
            read_arrays(tmp_path / name)
    with pytest.raises(InputError, match=r"missing\.npz: No such file"):
        read_arrays(tmp_path / "missing.npz")


def test_an_interrupted_write_leaves_the_old_file_and_nothing_else(tmp_path):
    path = tmp_path / "report.html"
    write_text(path, "old")
    with pytest.raises(KeyboardInterrupt), replacing(path) as stream:
        stream.write(b"half")
        raise KeyboardInterrupt
    assert path.read_text() == "old"
    assert os.listdir(tmp_path) == ["report.html"]


def test_a_pipe_is_written_to_and_not_replaced(tmp_path):
    os.mkfifo(pipe := tmp_path / "pipe")
    reader = os.open(pipe, os.O_RDONLY | os.O_NONBLOCK)
    write_text(pipe, "text")
    assert os.read(reader, 10) == b"text"
    assert pipe.is_fifo()
    os.close(reader)


def test_make_understands_the_dependency_file(tmp_path):
    source, product = tmp_path / "my model #1: $5.data", tmp_path / "lib.so"
    write_text(tmp_path / "Makefile", "lib.so:\n\ttrue\n" + format_depfile(Path(product.name), [Path(source.name)]))

    def status():
        return subprocess.run(["make", "--question", "lib.so"], cwd=tmp_path, check=False).returncode

    for path, time in ((source, 1000), (product, 2000)):
        path.touch()
        os.utime(path, (time, time))
    assert status() == 0
    source.touch()
    assert status() == 1
    source.unlink()
    assert status() == 1  # Out of date, and not an error.
