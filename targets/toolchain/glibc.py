"""Keeps a library from needing the glibc of the machine that links it.

A linker binds each function to its newest version, and 2.34 gave a new one to all that it moved out of libpthread,
libdl and librt. Linked against a stub instead, such a function has no version, and any glibc supplies its own. The few
functions that an old one lacks altogether are in `old_glibc.cpp`.
"""

from __future__ import annotations

import re
from collections import defaultdict
from functools import cache
from pathlib import Path

from mlcc.runtime.elf import defined_functions, dynamic_names
from mlcc.targets.toolchain.tools import run_tool, scratch_folder

OLDEST_MINOR = 28  # 2.28, as RHEL 8 and Debian 10 have.
STUB_NAME = "libpthread.so.0"
# With the stub's namesake, these hold the unversioned functions on an old system.
HOMES = ("-l:libdl.so.2", "-l:librt.so.1", "-l:libm.so.6")


@cache
def stub_library(gxx: str) -> bytes:
    """A shared library that only names the functions which glibc has long had, and has since given a new version."""
    minors: defaultdict[str, list[int]] = defaultdict(list)
    for name in ("libc.so.6", "libm.so.6"):
        path = Path(run_tool([gxx, f"-print-file-name={name}"], Path("/")).strip())
        for function, version in defined_functions(path):
            minors[function] += _minors(version)

    renewed = sorted(
        function for function, found in minors.items() if found and min(found) <= OLDEST_MINOR < max(found)
    )
    source = "".join(f".globl {function}\n.type {function}, %function\n{function}:\n" for function in renewed)
    with scratch_folder({"stub.s": f"{source}nop\n"}) as folder:
        flags = ["-shared", "-nostdlib", f"-Wl,-soname={STUB_NAME},-z,noexecstack"]
        run_tool([gxx, *flags, "stub.s", "-o", STUB_NAME], folder, "to link the stub of glibc")
        return (folder / STUB_NAME).read_bytes()


def needed_glibc(library: Path) -> str:
    """The oldest release that has all the versions which the library asks for."""
    return f"2.{max(_minors(b' '.join(dynamic_names(library)).decode()))}"


def _minors(versions: str) -> list[int]:
    return [int(minor) for minor in re.findall(r"\bGLIBC_2\.(\d+)", versions)]
