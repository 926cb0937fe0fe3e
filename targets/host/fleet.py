"""The front of a library of several targets or ranks: its source, and how it is linked with theirs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from mlcc.plan.kernels import Plan
from mlcc.targets.common.source import braced
from mlcc.targets.host.header import RUNTIME_FOLDER, header_source
from mlcc.targets.spelling import GENERATED_MARK, c_identifier, c_string
from mlcc.targets.toolchain.linking import Unlinked
from mlcc.targets.toolchain.sources import read_files

_TABLE = "mlcc_functions"  # Each member's model.cpp defines it.


def front_files(name: str, plan: Plan, targets: Sequence[str]) -> dict[str, str]:
    """One target for each member, from the best to the worst, or by rank."""
    tables = [f"{_TABLE}_{number}" for number in range(len(targets))]
    names = dict.fromkeys(targets)
    lines = [
        f"{GENERATED_MARK} The targets of one model.",
        f"#define MLCC_EXPORTED_NAME(function) {c_identifier(name)}_##function",
        '#include "runtime/fleet.h"\n',
        f'extern "C" const mlcc::Functions {", ".join(tables)};',
        f"static const mlcc::Functions* const members[] = {braced(f'&{table}' for table in tables)};",
        f"const mlcc::Fleet mlcc::fleet = {braced([c_string(','.join(names)), len(targets), 'members'])};\n",
    ]
    runtime = read_files(RUNTIME_FOLDER, "*.h", "failure.cpp") | read_files(RUNTIME_FOLDER.with_name("dispatch"), "*")
    return {
        f"{name}.h": header_source(name, plan, ", ".join(names)),
        "src/model.cpp": "\n".join(lines),
        **{f"src/runtime/{path}": text for path, text in runtime.items()},
    }


def compile_front(source_folder: Path, members: Sequence[Unlinked]) -> Unlinked:
    """The objects of the whole library."""
    libraries = dict.fromkeys(member.gxx.link_flags for member in members)
    gxx = replace(members[0].gxx, link_flags=tuple(flag for flags in libraries for flag in flags))
    sealed = (gxx.seal(member.objects, _TABLE, f"{_TABLE}_{number}") for number, member in enumerate(members))
    return Unlinked(gxx, [*gxx.compile_host_code(source_folder), *sealed])
