"""Examines a shared library before it is loaded. The system's loader would crash on one that is cut short."""

from __future__ import annotations

import mmap
import platform
import re
import struct
from pathlib import Path

from mlcc.errors import DeviceError, InputError

_ELF_64_LITTLE_ENDIAN = b"\x7fELF\x02\x01"
_MACHINES = {62: "x86_64", 183: "aarch64"}
_DYNAMIC_SYMBOLS, _DEFINED_VERSIONS, _VERSIONS_OF_SYMBOLS = 11, 0x6FFFFFFD, 0x6FFFFFFF  # Types of section.
_FUNCTIONS = (2, 10)  # Types of symbol: plain, and chosen on loading.


def symbol_prefix(path: Path) -> str:
    """What the library's symbols start with, from its table of dynamic symbols. The file may have been renamed."""
    try:
        with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
            if content[:6] != _ELF_64_LITTLE_ENDIAN:
                raise _not_a_library(path, "it is no shared library")
            if len(content) < (length := _stated_length(content)):
                raise _not_a_library(path, f"it is cut short, at {len(content)} of {length} bytes")
            names = _dynamic_names(content)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from error
    except InputError:
        raise
    except (ValueError, IndexError, OverflowError, struct.error) as error:
        raise _not_a_library(path, "it is cut short, or its headers are garbled") from error

    if match := re.search(rb"\0(\w+)_model_create_from\0", names):
        return match[1].decode()
    raise _not_a_library(path, "it exports no model")


def check_machine(path: Path) -> None:
    """The system's loader would only say that a library for another architecture does not exist."""
    with path.open("rb") as file:
        (number,) = struct.unpack("<18xH", file.read(20))
    if (machine := _MACHINES.get(number, f"machine {number}")) != platform.machine():
        message = f"{path} was compiled for {machine}, and this processor is {platform.machine()}"
        raise DeviceError(message, hint="run it on such a machine, or compile it with -t cpu here")


def has_section(path: Path, name: bytes) -> bool:
    symbol_prefix(path)  # The headers are sound.
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        table, entry_bytes, names = struct.unpack_from("<40xQ10xH2xH", content)
        offset, size = struct.unpack_from("<24xQQ", content, table + names * entry_bytes)
        return name in content[offset : offset + size].split(b"\0")


def dynamic_names(path: Path) -> list[bytes]:
    """All that the system's loader looks up: libraries, symbols and their versions."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        return _dynamic_names(content).split(b"\0")


def defined_functions(path: Path) -> list[tuple[str, str]]:
    """The name and the version of each, in a library that has versions."""
    with path.open("rb") as file, mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content:
        names = _dynamic_names(content)
        symbols, numbers, definitions = (
            _section(content, x) for x in (_DYNAMIC_SYMBOLS, _VERSIONS_OF_SYMBOLS, _DEFINED_VERSIONS)
        )

    def name_at(offset: int) -> str:
        return names[offset : names.index(0, offset)].decode()

    versions = {}
    while definitions:
        number, to_name, to_next = struct.unpack_from("<4xH6xII", definitions)
        versions[number] = name_at(*struct.unpack_from("<I", definitions, to_name))
        definitions = definitions[to_next:] if to_next else b""

    entries = zip(struct.iter_unpack("<IBxH16x", symbols), struct.iter_unpack("<H", numbers), strict=True)
    return [
        (name_at(name), versions[number & 0x7FFF])
        for (name, kind, home), (number,) in entries
        if home and kind & 15 in _FUNCTIONS
    ]


def _not_a_library(path: Path, evidence: str) -> InputError:
    message = f"{path} is not a library that mlcc wrote, or it is damaged"
    return InputError(message, found=evidence, hint="compile the model again")


def _stated_length(content: mmap.mmap) -> int:
    """Where the last segment or the table of sections ends, by the file's own headers."""
    header = struct.unpack_from("<32xQQ6xHHHH", content)
    segments, sections, segment_bytes, segment_count, section_bytes, section_count = header

    ends = [sections + section_count * section_bytes]
    for index in range(segment_count):
        offset, size = struct.unpack_from("<8xQ16xQ", content, segments + index * segment_bytes)
        ends.append(offset + size)
    return int(max(ends))


def _section(content: mmap.mmap, wanted: int, *, linked: bool = False) -> bytes:
    """The first of that type, or the one that it is `linked` to."""
    table, entry_bytes, count = struct.unpack_from("<40xQ10xHH", content)
    sections = [struct.unpack_from("<4xI16xQQI20x", content, table + index * entry_bytes) for index in range(count)]
    for kind, offset, size, link in sections:
        if kind == wanted:
            start, length = sections[link][1:3] if linked else (offset, size)
            return content[start : start + length]
    return b""


def _dynamic_names(content: mmap.mmap) -> bytes:
    return _section(content, _DYNAMIC_SYMBOLS, linked=True)
