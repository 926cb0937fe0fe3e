"""A compiled model's C interface, as ctypes sees it. `targets/host/runtime/library.h.in` documents it."""

from __future__ import annotations

from ctypes import (
    CFUNCTYPE,
    POINTER,
    Structure,
    c_char_p,
    c_double,
    c_float,
    c_int,
    c_int64,
    c_size_t,
    c_uint64,
    c_void_p,
)
from enum import IntEnum
from typing import Any

VERSION = 1


class StatusCode(IntEnum):
    OK = 0
    INVALID_ARGUMENT = 1
    NO_DEVICE = 2
    WRONG_DEVICE = 3
    WRONG_CONTEXT = 4
    OUT_OF_MEMORY = 5
    CUDA_ERROR = 6
    FILE_ERROR = 7
    RANK_ERROR = 8


# NumPy's and onnxruntime's names for each `mlcc_type`.
TYPE_NAMES = {
    1: ("float32", "float"),
    2: ("uint8", "uint8"),
    3: ("int8", "int8"),
    4: ("uint16", "uint16"),
    5: ("int16", "int16"),
    6: ("int32", "int32"),
    7: ("int64", "int64"),
    9: ("bool", "bool"),
    10: ("float16", "float16"),
    11: ("float64", "double"),
    12: ("uint32", "uint32"),
    13: ("uint64", "uint64"),
    16: ("bfloat16", "bfloat16"),
}


class AxisInfo(Structure):
    _fields_ = (("extent", c_int64), ("formula", c_char_p))


class TensorInfo(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("type", c_int),
        ("element_bytes", c_int),
        ("rank", c_int),
        ("axes", POINTER(AxisInfo)),
        ("optional", c_int),
    )


class DimensionInfo(Structure):
    _fields_ = (("name", c_char_p), ("low", c_int64), ("usual", c_int64), ("high", c_int64))


class ModelInfo(Structure):
    _fields_ = (
        ("name", c_char_p),
        ("target", c_char_p),
        ("input_count", c_int),
        ("output_count", c_int),
        ("dimension_count", c_int),
        ("launch_count", c_int),
        ("inputs", POINTER(TensorInfo)),
        ("outputs", POINTER(TensorInfo)),
        ("dimensions", POINTER(DimensionInfo)),
        ("weights_bytes", c_size_t),
        ("arena_bytes", c_size_t),
    )


class StateInfo(Structure):
    _fields_ = (
        ("tensor_count", c_int),
        ("size_count", c_int),
        ("tensors", POINTER(TensorInfo)),
        ("sizes", POINTER(DimensionInfo)),
        ("most_length", c_int64),
        ("pads_in_front", c_int),
        ("can_sample", c_int),
    )


class Sampling(Structure):
    _fields_ = (("temperature", c_float), ("top_k", c_int), ("top_p", c_float))


class Verb(IntEnum):
    SEND = 0
    RECEIVE = 1
    SUM = 2


class Message(Structure):
    _fields_ = (
        ("verb", c_int),
        ("peer", c_int),
        ("type", c_int),
        ("data", c_void_p),
        ("count", c_size_t),
        ("bytes", c_size_t),
    )


FormGroup = CFUNCTYPE(c_int, c_void_p, c_int, c_int)
Start = CFUNCTYPE(c_int, c_void_p, POINTER(Message), c_int)
Test = CFUNCTYPE(c_int, c_void_p, POINTER(c_int))


class Transport(Structure):
    _fields_ = (
        ("user", c_void_p),
        ("rank", c_int),
        ("ranks", c_int),
        ("device", c_int),
        ("form_group", FormGroup),
        ("start", Start),
        ("test", Test),
    )


class Share(Structure):
    _fields_ = (("axis", c_int), ("first", c_int64), ("extent", c_int64))


class RankInfo(Structure):
    _fields_ = (("rank", c_int), ("ranks", c_int), ("state", POINTER(StateInfo)), ("shares", POINTER(Share)))


_HANDLE = _STREAM = c_void_p
_POINTERS = POINTER(c_void_p)

# The parameters of the functions that return a status.
CHECKED_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "model_create_from": (c_char_p, _POINTERS),
    "context_create": (_HANDLE, _POINTERS),
    "set_dimension": (_HANDLE, c_char_p, c_int64),
    "input_shape": (_HANDLE, c_int, POINTER(c_int64), POINTER(c_size_t)),
    "output_shape": (_HANDLE, c_int, POINTER(c_int64), POINTER(c_size_t)),
    "enqueue": (_HANDLE, _POINTERS, _POINTERS, _STREAM),
    "run": (_HANDLE, _POINTERS, _POINTERS),
    "benchmark": (_HANDLE, _POINTERS, _POINTERS, c_int, c_int, POINTER(c_double)),
    "profile": (_HANDLE, _POINTERS, c_double, POINTER(c_double)),
    "device_allocate": (_HANDLE, c_size_t, _POINTERS),
    "device_copy": (c_void_p, c_void_p, c_size_t, _STREAM),
    "event_record": (_HANDLE, _STREAM),
    "event_wait": (_HANDLE, _STREAM),
    "event_synchronize": (_HANDLE,),
}
# The result and the parameters of the rest.
PLAIN_FUNCTIONS: dict[str, tuple[Any, tuple[Any, ...]]] = {
    "info": (POINTER(ModelInfo), ()),
    "last_error": (c_char_p, ()),
    "model_destroy": (None, (_HANDLE,)),
    "context_destroy": (None, (_HANDLE,)),
    "device_free": (None, (c_void_p,)),
}
# Older libraries of this version lack these. They have no random draws, bounds, threads or state, so 0 is their answer.
LATER_FUNCTIONS: dict[str, tuple[Any, ...]] = {
    "model_create_for": (c_char_p, c_char_p, _POINTERS),
    "model_create_rank": (POINTER(Transport), c_char_p, _POINTERS),
    "seed": (_HANDLE, c_uint64),
    "has_bounded_outputs": (),
    "model_set_threads": (_HANDLE, c_int),
    "output_bound": (_HANDLE, c_int, POINTER(c_int64), POINTER(c_size_t)),
    "reset": (_HANDLE,),
    "state_length": (_HANDLE, POINTER(c_int64), POINTER(c_int64)),
    "state_truncate": (_HANDLE, c_int64),
    "state_copy": (_HANDLE, _HANDLE),
    "state_shape": (_HANDLE, c_int, POINTER(c_int64)),
    "state_read": (_HANDLE, c_int, c_void_p),
    "state_write": (_HANDLE, c_int, POINTER(c_int64), c_void_p),
    "row_length": (_HANDLE, c_int64, POINTER(c_int64)),
    "row_reset": (_HANDLE, c_int64),
    "row_copy": (_HANDLE, c_int64, _HANDLE, c_int64),
    "next_tokens": (_HANDLE, _POINTERS, POINTER(Sampling), c_void_p),
}


def text(value: bytes) -> str:
    return value.decode(errors="surrogateescape")


def c_text(value: str) -> bytes:
    return value.encode(errors="surrogateescape")
