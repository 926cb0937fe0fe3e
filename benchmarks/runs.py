"""The files that `make hardware` writes, and the latest figures in them. docs/performance.md gives their format."""

from __future__ import annotations

import json
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks.cases import Case, Row

Run = dict[str, Any]

FORMAT = 1
DATA_FOLDER = Path(__file__).resolve().parent / "data"


def load_runs(folder: Path = DATA_FOLDER) -> list[Run]:
    """Newest first. Runs with no date are the oldest, and go by their files' names."""
    runs = []
    for path in folder.glob("*.json"):
        try:
            run = json.loads(path.read_bytes())
        except ValueError as error:
            raise SystemExit(f"{path} is damaged: {error}") from error
        if not isinstance(run, dict) or run.get("format") != FORMAT:
            raise SystemExit(f"{path} is not a run of format {FORMAT}, as `make hardware` writes")
        if run["emulated"]:
            raise SystemExit(f"{path} is a rehearsal on the emulator, and measured nothing: remove it")
        runs.append(run | {"file": path.name})
    return sorted(runs, key=lambda run: (run["date"] or "", run["file"]), reverse=True)


@dataclass(frozen=True)
class Baseline:
    """The time of one of PyTorch's modes."""

    mode: str
    us: float
    run: Run


def rows_of(runs: Sequence[Run], card: str, case: Case) -> Iterator[tuple[Run, Row]]:
    """What each run on this card says of the case, newest first."""
    for run in runs:
        if run["card"] == card:
            yield from ((run, row) for row in run["rows"] if Case.of(row) == case)


def baselines(runs: Sequence[Run], card: str, case: Case) -> list[Baseline]:
    """The latest time of each mode on this card, fastest first."""
    latest: dict[str, Baseline] = {}
    for run, row in rows_of(runs, card, case):
        for mode, us in row["peers"].items():
            latest.setdefault(mode, Baseline(mode, us, run))
    return sorted(latest.values(), key=lambda baseline: baseline.us)


def troubles(run: Run) -> dict[str, str]:
    """All that was wrong or failed, with the reasons. Running out of budget is not among them."""
    rows = {str(Case.of(row)): row["reason"] for row in run["rows"] if row["status"] in ("wrong", "failed")}
    return {**run["problems"], **(run["tests"]["failures"] if run["tests"] else {}), **rows}
