"""Exit codes and messages."""

import errno

import pytest

from mlcc.errors import CheckError, DeviceError
from tests.support import broken_models
from tests.support.commands import mlcc, save_embedder


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("name", broken_models.CASES)
def test_a_broken_model_is_explained_and_touches_nothing(name, tmp_path):
    (folder := tmp_path / "out").mkdir()
    (folder / "libnet.so").write_bytes(b"the previous build")
    model = broken_models.write(name, tmp_path)
    result = mlcc("compile", model, "-o", folder, "--name", "net", "--depfile", folder / "net.d", status=2)
    message = result.stderr[result.stderr.index("error: ") :].replace(str(tmp_path), "").lower()
    assert any(word in message for word in broken_models.CASES[name].words)
    assert result.stdout == ""
    assert contents(folder) == {"libnet.so": b"the previous build"}


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ("compile missing.onnx", "no such file"),
        ("compile m.onnx", "--dim seq=N"),
        ("compile m.onnx --dim seq=x", "MIN:USUAL:MAX"),
        ("compile m.onnx --shape idz=1x4", "'idz'"),
        ("compile m.onnx -t sm_70", "sm_80"),
        ("compile m.onnx --precision int8", "bf16"),
        ("compile m.onnx -O7", "0<=x<=3"),
        ("compile m.onnx --name my-model", "--name my_model"),
        ("compile m.onnx --dim seq=4 --precision fp16 --keep-fp32 nothing", "matches no node"),
        ("compile m.onnx --dim seq=4 -o m.onnx", "m.onnx"),
        ("compile m.onnx --dim seq=4 --depfile m.onnx", "would overwrite"),
        ("inspect m.onnx --dim seq=4 --html m.onnx", "would overwrite"),
        ("run missing", "does not exist"),
        ("run .", "manifest.json"),
        ("verify m.onnx m.onnx", "not a folder"),
        ("bench missing", "does not exist"),
        ("inspect .", "manifest.json"),
        ("inspect m.onnx --json --ir", "one of them"),
    ],
)
def test_bad_usage_is_exit_2_and_writes_nothing(arguments, words, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    save_embedder(tmp_path / "m.onnx")
    before = contents(tmp_path)
    result = mlcc(*arguments.split(), status=2)
    assert words in result.stderr
    assert (result.stdout, contents(tmp_path)) == ("", before)


@pytest.mark.parametrize("text", ["", "[]", '{"format": 2}', '{"format": 1}'])
def test_a_damaged_manifest(text, tmp_path):
    (tmp_path / "manifest.json").write_text(text)
    assert "compile the model again" in mlcc("inspect", tmp_path, status=2).stderr


@pytest.fixture
def failing_with(monkeypatch):
    def install(exception):
        def fail(*arguments, **keywords):
            raise exception

        monkeypatch.setattr("mlcc.api.compile", fail)

    return install


@pytest.mark.parametrize(
    ("exception", "status", "words"),
    [
        (CheckError("differs"), 1, "error: differs"),
        (OSError(errno.ENOSPC, "No space left on device", "out/lib.so"), 2, "out/lib.so: No space left"),
        (DeviceError("no GPU"), 3, "error: no GPU"),
        (MemoryError(), 3, "out of memory"),
        (KeyError("surprise"), 3, "internal error"),
        (KeyboardInterrupt(), 130, "interrupted"),
    ],
)
def test_each_failure_has_its_exit_code(exception, status, words, failing_with):
    failing_with(exception)
    assert words in mlcc("compile", "m.onnx", status=status).stderr


@pytest.mark.parametrize("arguments", ["--debug compile m.onnx", "compile m.onnx --debug"])
def test_debug_adds_the_traceback(arguments, failing_with):
    failing_with(KeyError("surprise"))
    assert "Traceback" in mlcc(*arguments.split(), status=3).stderr
