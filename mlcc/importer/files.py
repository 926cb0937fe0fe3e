"""Reads a model file, and says what it is when it is not one."""

from __future__ import annotations

from pathlib import Path

import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped, unused-ignore]

from mlcc.errors import ModelError

_PROTOBUF_LIMIT = 2**31
_EXPORT = "export the model with torch.onnx.export"
_DOWNLOAD = "download the model again, from the link to the raw file"
# How a file begins, what it then is, and what to do about it.
_LOOKALIKES = (
    ((b"version https://git-lfs",), "a Git LFS pointer", "run `git lfs pull` to fetch the real file"),
    ((b"PK\x03\x04",), "a zip archive, such as a PyTorch checkpoint", f"unpack it, or {_EXPORT}"),
    ((b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05"), "a pickle, such as a PyTorch checkpoint", _EXPORT),
    ((b"<!doctype", b"<html", b"<?xml", b"<head"), "an HTML web page", _DOWNLOAD),
    ((b"\x1f\x8b",), "a gzip archive", "unpack it first"),
    ((b"\x89HDF",), "an HDF5 file, such as a Keras model", "convert it with tf2onnx"),
    ((b"GGUF",), "a GGUF file", "export the original model to ONNX"),
    ((b"{",), "JSON text", _DOWNLOAD),
)


def read_model(path: Path) -> onnx.ModelProto:
    """The parsed file. Its external data is not opened."""
    model = onnx.ModelProto()
    try:
        if not path.is_file():
            problem = "this is a folder" if path.is_dir() else "not a regular file" if path.exists() else "no such file"
            raise ModelError(problem, needed="an .onnx file")
        with path.open("rb") as file:
            _check_beginning(file.read(64))
        if path.stat().st_size >= _PROTOBUF_LIMIT:
            raise ModelError("the file is too large for ONNX", needed="under 2 GiB", hint="save it with external data")
        model.ParseFromString(path.read_bytes())
    except OSError as error:
        raise ModelError(f"the file cannot be read: {error.strerror}") from error
    except DecodeError as error:
        message = "not a valid ONNX model: the file is truncated, corrupt or of another format"
        raise ModelError(message, hint="download or export it again") from error
    return model


def _check_beginning(head: bytes) -> None:
    if not head:
        raise ModelError("the file is empty", hint="download or export it again")
    for beginnings, kind, hint in _LOOKALIKES:
        if head.startswith(beginnings) or head.lstrip().lower().startswith(beginnings):
            raise ModelError("not an ONNX model", found=kind, hint=hint)
    if head[8:10] == b'{"':
        raise ModelError("not an ONNX model", found="safetensors weights, with no graph", hint=_EXPORT)
