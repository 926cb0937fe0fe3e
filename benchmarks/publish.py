"""Rewrites all that is generated from the runs in data/: the docs' tables, and the kernel forms that mlcc ships.

python -m benchmarks.publish
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from benchmarks import cpu_tables, tables
from benchmarks.cases import GROUPS
from benchmarks.jobs import ROOT
from benchmarks.runs import Run, load_runs
from mlcc.description.kernel_forms import RUN_ON_HARDWARE
from mlcc.files import write_text


def generated_files(runs: Sequence[Run]) -> dict[Path, str]:
    """Each file, with the text that it should have."""
    pages = {
        "README.md": {"headline": tables.headline(runs), "CPU headline": cpu_tables.headline("all-threads")},
        "docs/cpu.md": {
            "all threads": cpu_tables.speed("all-threads"),
            "one thread": cpu_tables.speed("one-thread"),
            "start-up": cpu_tables.start_up("all-threads"),
        },
        "docs/deploying.md": {"OpenBLAS": cpu_tables.blas()},
        "docs/fusion.md": {"GPU": tables.fused(runs)},
        "docs/generation.md": {"CPU": cpu_tables.generation(), "GPU": tables.with_state(runs)},
        "docs/performance.md": {
            "fp16": tables.scoreboard(runs, GROUPS["fp16"] + GROUPS["decoder"]),
            "tf32": tables.scoreboard(runs, GROUPS["tf32"]),
            "variable": tables.variable_shapes(runs),
            "tests": tables.tests(runs),
        },
        "docs/quantising.md": {
            "images": cpu_tables.agreement(),
            "text": cpu_tables.perplexity(),
            "speed": cpu_tables.quantised_speed(),
            "GPU": tables.quantised(runs),
        },
        "docs/sharding.md": {"CPU": cpu_tables.sharding()},
        "docs/slow-kernels.md": {"survey": cpu_tables.survey()},
        "docs/training.md": {"CPU": cpu_tables.training()},
        "docs/tuning.md": {"untuned": tables.untuned(runs)},
    }
    files = {ROOT / page: _with_sections(ROOT / page, sections) for page, sections in pages.items()}

    forms = sorted({form for run in runs for form in run["forms"]})
    return files | {RUN_ON_HARDWARE: "".join(f"{form}\n" for form in forms)}


def _with_sections(page: Path, sections: dict[str, list[str]]) -> str:
    text = page.read_text(encoding="utf-8")
    for name, blocks in sections.items():
        begin, end = f"<!-- {name}: written by benchmarks.publish -->", f"<!-- end of {name} -->"
        found = re.search(f"{re.escape(begin)}.*?{re.escape(end)}", text, re.DOTALL)
        if not found:
            raise SystemExit(f"{page} needs the lines {begin} and {end}")
        text = text.replace(found[0], "\n\n".join([begin, *blocks, end]))
    return text


if __name__ == "__main__":
    for path, content in generated_files(load_runs()).items():
        if path.read_text(encoding="utf-8") != content:
            write_text(path, content)
            print(f"wrote {path}")
