"""Files that people bring to an ONNX compiler by mistake, and what a good error says about each.

`CASES` maps each file name to its builder and to lower-case words; a good error
message, once lower-cased, contains at least one of them. No word occurs in its own
file's name, so echoing the path is not enough.
"""

from __future__ import annotations

import hashlib
import io
import zipfile
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

Builder = Callable[[Path], bytes]

WEIGHTS = np.linspace(-1, 1, 16 * 16, dtype=np.float32).reshape(16, 16)


@dataclass(frozen=True)
class Case:
    """A builder, which may put side files in the folder it is given, and the words for its error."""

    build: Builder
    words: tuple[str, ...]


CASES: dict[str, Case] = {}


def case(*words: str) -> Callable[[Builder], Builder]:
    """Register a builder as <its name>.onnx, with the words of which its error needs one."""

    def register(builder: Builder) -> Builder:
        file_name = f"{builder.__name__}.onnx"
        if any(word in file_name for word in words):
            raise ValueError(f"{file_name} gives away one of its own words")
        CASES[file_name] = Case(builder, words)
        return builder

    return register


def serialise(
    nodes: Sequence[onnx.NodeProto],
    initializers: Sequence[TensorProto] = (),
    x_shape: Sequence[int] = (2, 16),
    y_shape: Sequence[int] = (2, 16),
) -> bytes:
    """Return an unchecked model from float input `x` to float output `y`."""
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, x_shape)
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, y_shape)
    opsets = [helper.make_opsetid("", 17)]
    opsets += [helper.make_opsetid(domain, 1) for domain in sorted({node.domain for node in nodes} - {""})]
    graph = helper.make_graph(nodes, "main", [x], [y], initializers)
    model = helper.make_model(graph, opset_imports=opsets, ir_version=10)
    return bytes(model.SerializeToString())


def linear_layer(weights: TensorProto | None = None) -> bytes:
    """Return the model y = x @ w, which is valid unless `weights` spoils it."""
    if weights is None:
        weights = numpy_helper.from_array(WEIGHTS, "w")
    return serialise([helper.make_node("MatMul", ["x", "w"], ["y"])], [weights])


def external_weights(location: str) -> TensorProto:
    """Return a tensor `w` whose bytes are said to be in the file at `location`."""
    tensor = TensorProto(name="w", data_type=TensorProto.FLOAT, dims=WEIGHTS.shape)
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in {"location": location, "offset": "0", "length": str(WEIGHTS.nbytes)}.items():
        tensor.external_data.add(key=key, value=value)
    return tensor


@case("empty", "0 bytes", "zero bytes")
def touched_only(folder: Path) -> bytes:
    """A file of no bytes, which protobuf happily parses as a model with nothing in it."""
    return b""


@case("truncated", "incomplete", "corrupt", "cut short", "damaged")
def interrupted_download(folder: Path) -> bytes:
    """The first half of a valid model."""
    whole = linear_layer()
    return whole[: len(whole) // 2]


@case("lfs")
def cloned_pointer_file(folder: Path) -> bytes:
    """The Git LFS pointer that a clone leaves in place of the model."""
    whole = linear_layer()
    digest = hashlib.sha256(whole).hexdigest()
    return f"version https://git-lfs.github.com/spec/v1\noid sha256:{digest}\nsize {len(whole)}\n".encode()


@case("pytorch", "checkpoint", "zip")
def renamed_pt_file(folder: Path) -> bytes:
    """A zip archive laid out as torch.save lays it out, renamed instead of exported."""
    members = {
        "model/data.pkl": b"\x80\x02}q\x00.",  # An empty dict.
        "model/byteorder": b"little",
        "model/data/0": WEIGHTS.tobytes(),
        "model/version": b"3\n",
    }
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w") as archive:
        for name, content in members.items():
            archive.writestr(zipfile.ZipInfo(name), content)
    return buffer.getvalue()


@case("html", "web page")
def saved_404_response(folder: Path) -> bytes:
    """A web server's error page, saved under the model's name."""
    return b"<!DOCTYPE html>\n<html><head><title>404</title></head><body><h1>Not Found</h1></body></html>\n"


@case("left_behind.data")
def weights_not_copied(folder: Path) -> bytes:
    """A model copied without its external data file; the error should name that file."""
    return linear_layer(external_weights("left_behind.data"))


@case("partial.data", "too short", "too small", "truncated", "exceeds")
def weights_half_copied(folder: Path) -> bytes:
    """A model whose external data file holds half the bytes it should."""
    (folder / "partial.data").write_bytes(WEIGHTS.tobytes()[: WEIGHTS.nbytes // 2])
    return linear_layer(external_weights("partial.data"))


@case("outside", "escape", "inside", "within")
def weights_in_parent_folder(folder: Path) -> bytes:
    """External data outside the model's folder; the path must be refused, not just reported as missing."""
    return linear_layer(external_weights("../other_export/weights.data"))


@case("fusedwarp")
def vendor_plugin_node(folder: Path) -> bytes:
    """An operator from a custom domain; the error should name the operator."""
    return serialise([helper.make_node("FusedWarp", ["x"], ["y"], domain="com.example.plugins")])


@case("shape", "dimension", "mismatch", "incompatible")
def wrong_layer_width(folder: Path) -> bytes:
    """A MatMul of a 2x16 input with 12x16 weights."""
    return linear_layer(numpy_helper.from_array(WEIGHTS[:12], "w"))


@case("cycle", "cyclic", "circular", "topological")
def nodes_feed_each_other(folder: Path) -> bytes:
    """Two nodes that each need the other's result, as a slip in graph surgery leaves them."""
    return serialise(
        [
            helper.make_node("Add", ["x", "state"], ["total"]),
            helper.make_node("Relu", ["total"], ["state"]),
            helper.make_node("Neg", ["state"], ["y"]),
        ]
    )


@case("encoder_bias")
def producer_deleted(folder: Path) -> bytes:
    """A node reads a tensor that nothing defines; the error should name the tensor."""
    return serialise([helper.make_node("Add", ["x", "encoder_bias"], ["y"])])


@case("too large", "too big", "exceed", "memory", "terabyte")
def million_squared_mask(folder: Path) -> bytes:
    """A tiny file whose constant, and whose output, would each take 4 TB; nothing should try to allocate it."""
    side = 1_000_000
    fill = numpy_helper.from_array(np.ones(1, np.float32))
    nodes = [
        helper.make_node("ConstantOfShape", ["extent"], ["mask"], value=fill),
        helper.make_node("Add", ["x", "mask"], ["y"]),
    ]
    extent = numpy_helper.from_array(np.array([side, side], np.int64), "extent")
    return serialise(nodes, [extent], x_shape=[1], y_shape=[side, side])


def write(file_name: str, folder: Path) -> Path:
    """Write a case, and any side files, into `folder`."""
    path = folder / file_name
    path.write_bytes(CASES[file_name].build(folder))
    return path
