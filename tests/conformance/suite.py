"""Runs ONNX's core node cases through `mlcc.backend`, and writes the table in docs/conformance.md.

    python -m tests.conformance.suite [--resume] [--cpu LEVEL] [PATTERN]

It uses the GPU if there is one, and otherwise the strict emulator. Outcomes are kept in build/conformance.jsonl.
With --cpu it runs natively, and only prints them.
"""

import argparse
import json
import re
import sys
import traceback
from collections import Counter, defaultdict
from pathlib import Path

import onnx
from rich.progress import track

from mlcc import backend
from mlcc.errors import ModelError
from tests.support import node_cases

ROOT = Path(__file__).parents[2]
RECORD, PAGE = ROOT / "build" / "conformance.jsonl", ROOT / "docs" / "conformance.md"
PASSED, REFUSED, EXCUSED, WRONG, CRASHED = "passed", "refused", "excused", "wrong", "crashed"
NOT_RUN = "not run"
LEAST_SHARE = 0.98


def outcome_of(case, device=None, level=None):
    """What became of the case, and why."""
    try:
        settings = {"level": level} if level else {"strict": True}
        prepared = backend.prepare(case.model, "CPU" if level else device, **settings)
        for inputs, outputs in case.data_sets:
            for pair in zip(prepared.run(node_cases.arrays(inputs)), node_cases.arrays(outputs), strict=True):
                node_cases.assert_matches(case, *pair)
    except ModelError as error:
        return REFUSED, str(error)
    except AssertionError as error:
        return (EXCUSED, reason) if (reason := node_cases.excuse(case)) else (WRONG, str(error))
    except Exception:  # noqa: BLE001
        return CRASHED, traceback.format_exc()
    return PASSED, ""


def page(cases, outcomes, device):
    """The text of docs/conformance.md."""
    by_operator, excuses = defaultdict(Counter), defaultdict(list)
    for case in cases:
        kind, reason = outcomes.get(case.name, (NOT_RUN, ""))
        by_operator[node_cases.operator_of(case)][kind] += 1
        if kind == EXCUSED:
            excuses[reason].append(f"`{case.name.removeprefix('test_')}`")
    total = sum(by_operator.values(), Counter())
    rows = (
        f"| {name} | {counts.total()} | "
        + " | ".join(str(counts[outcome] or "") for outcome in (PASSED, REFUSED, EXCUSED))
        for name, counts in sorted(by_operator.items())
    )
    ran = len(cases) - total[NOT_RUN]
    rest = f" The other {total[NOT_RUN]:,} of the {len(cases):,} have not been run." if total[NOT_RUN] else ""
    return f"""# Conformance

`make conformance` writes this page. It runs ONNX's node cases through `mlcc.backend`, at each case's own tolerance. The
core cases are those for inference in the standard domain, on dense tensors of 8 bits or more other than float8.

With onnx {onnx.__version__} on {device},
**{total[PASSED]:,} of {ran:,} pass ({total[PASSED] / ran:.1%})**.{rest}
{total[REFUSED]} are refused with an error that names the node, {total[EXCUSED]} differ for the reasons below, and \
{total[WRONG] + total[CRASHED]} fail otherwise.
[operators.md](operators.md) has each operator's restrictions.

| Cases that differ | Why |
|---|---|
{"".join(f"| {', '.join(names)} | {reason} |{chr(10)}" for reason, names in excuses.items())}
| Operator | Cases | Pass | Refused | Differ |
|---|--:|--:|--:|--:|
{"".join(f"{row} |{chr(10)}" for row in rows)}"""


def main():
    parser = argparse.ArgumentParser(description="Run ONNX's core node cases through mlcc.backend.")
    parser.add_argument("pattern", nargs="?", default="", help="run only the cases whose names match")
    parser.add_argument("--resume", action="store_true", help="skip the cases that passed last time")
    parser.add_argument("--cpu", metavar="LEVEL", help="compile for this CPU target")
    arguments = parser.parse_args()
    record_file = RECORD.with_suffix(f".{arguments.cpu}.jsonl") if arguments.cpu else RECORD
    record_file.parent.mkdir(exist_ok=True)
    keeps = record_file.exists() and (arguments.resume or arguments.pattern)
    outcomes = {name: rest for name, *rest in map(json.loads, record_file.read_text().splitlines())} if keeps else {}
    done = {name for name, (kind, _) in outcomes.items() if kind == PASSED and arguments.resume}
    cases = node_cases.core_cases()
    chosen = [case for case in cases if case.name not in done and re.search(arguments.pattern, case.name)]
    with record_file.open("a" if keeps else "w", buffering=1) as record:
        for case in track(chosen, "node cases"):
            kind, reason = outcomes[case.name] = outcome_of(case, level=arguments.cpu)
            print(json.dumps([case.name, kind, reason]), file=record)
            if kind in (WRONG, CRASHED):
                print(f"{case.name}: {kind}: {reason}", file=sys.stderr)
    counts = Counter(outcomes[case.name][0] for case in cases if case.name in outcomes)
    print(", ".join(f"{count} {kind}" for kind, count in counts.most_common()))
    if counts.total() == len(cases) and not arguments.cpu:
        PAGE.write_text(page(cases, outcomes, "a GPU" if backend.supports_device("CUDA") else "the emulator"))
    return bool(
        counts[WRONG] or counts[CRASHED] or (not arguments.pattern and counts[PASSED] < LEAST_SHARE * len(cases))
    )


if __name__ == "__main__":
    sys.exit(main())
