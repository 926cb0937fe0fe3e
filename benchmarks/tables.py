"""The docs' tables, as Markdown, from the runs in data/.

A table never mixes cards. It shows the card that ran last among those that have all of its rows, and for each row that
card's latest result. Notes mark whatever comes from an earlier run than the rest.
"""

from __future__ import annotations

import itertools
import statistics
import textwrap
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from benchmarks.cases import AUTOTUNED_CASE, GROUPS, Case, Row
from benchmarks.runs import Baseline, Run, baselines, rows_of, troubles
from benchmarks.variable_shapes import USUAL_SHAPE

HEADLINES = {
    "resnet50_b1": "ResNet-50",
    "mobilenetv2_b1": "MobileNetV2",
    "bert_b1": "BERT-base, 128 tokens",
    "vit_b1": "ViT-base",
    "gpt2_s512": "GPT-2, 512 tokens",
    "resnet50_b32": "ResNet-50, batch 32",
    "bert_b32": "BERT-base, batch 32",
    "llama1b_decode": "One token of a 1B Llama-style decoder",
}
WRONG = "wrong result"
_SUPERSCRIPTS = str.maketrans("0123456789", "⁰¹²³⁴⁵⁶⁷⁸⁹")


@dataclass(frozen=True)
class CheckedRow:
    """A checked row, with PyTorch's times for the same case, fastest first."""

    case: Case
    run: Run
    row: Row
    peers: list[Baseline]

    @property
    def is_right(self) -> bool:
        return bool(self.row["status"] == "right")

    @property
    def speed_up(self) -> float:
        return float(self.peers[0].us / self.row["us"])


class Notes:
    """A table's footnotes. Equal ones share a mark."""

    def __init__(self) -> None:
        self.marks: dict[str, str] = {}

    def mark(self, texts: Iterable[str | None]) -> str:
        """What to put behind a cell."""
        marks = (self.marks.setdefault(text, self._next_mark()) for text in texts if text)
        return "".join(f" {mark}" for mark in marks)

    def _next_mark(self) -> str:
        return str(len(self.marks) + 1).translate(_SUPERSCRIPTS)

    def paragraphs(self) -> list[str]:
        return [paragraph(f"{mark} {text}") for text, mark in self.marks.items()]


# ---- The tables ----


def headline(runs: Sequence[Run]) -> list[str]:
    """The README's: fewer rows and columns, and only the notes that change what a speed-up means."""
    results = _latest(runs, GROUPS["fp16"] + GROUPS["decoder"])
    notes, rows = Notes(), []
    for result in results:
        if title := HEADLINES.get(result.case.model):
            peer = _whole(result.peers[0].us) + notes.mark([_mode_note(result)])
            speed_up = f"{result.speed_up:.1f}" if result.is_right else ""
            rows.append([title, _time(result, whole=True), peer, speed_up])

    newest = _newest(runs, results)
    source = f"Microseconds per run at fp16 on an {newest['card']}, against {_pytorch(newest)} with CUDA graphs."
    return [
        paragraph(source),
        table(["Model", "mlcc", "torch.compile", "Speed-up"], rows),
        *notes.paragraphs(),
        paragraph(
            "**The schedules of these models, all but the decoder, were tuned on an H100 and ship with mlcc.** "
            f"Yours starts from estimates until you run `mlcc tune`. {_untuned_range(runs)}"
        ),
    ]


def scoreboard(runs: Sequence[Run], cases: Sequence[Case]) -> list[str]:
    results = _latest(runs, cases)
    newest, notes, rows = _newest(runs, results), Notes(), []
    for result in results:
        row, floor = result.row, result.row.get("floor_us")
        cells = [
            result.case.model,
            _time(result) + notes.mark([_age_note(result, newest)]),
            str(result.peers[0].us) + notes.mark([_mode_note(result), _peer_age_note(result)]),
        ]
        if result.is_right:
            cells.append(f"{result.speed_up:.2f}")
            cells += [f"{floor:.{int(floor < 10)}f}", f"{row['us'] / floor:.1f}"] if floor else ["", ""]
            cells += [str(row.get("launches", "")), f"{row['error']:.1e}".replace("e-0", "e-")]
        rows.append(cells)

    headings = ["Model", "mlcc, µs", "torch.compile, µs", "Speed-up"]
    headings += ["Floor, µs", "mlcc over the floor", "Launches", "Error"]
    return [paragraph(_source(newest)), table(headings, rows), *_means(results), *notes.paragraphs()]


def variable_shapes(runs: Sequence[Run]) -> list[str]:
    pairs = [(replace(case, build="static"), case) for case in GROUPS["variable"] if case.build == "variable"]
    return _comparison(runs, pairs, ["Batch by sequence", "Static build, µs", "Variable build, µs"])


def untuned(runs: Sequence[Run]) -> list[str]:
    return _comparison(runs, _UNTUNED_PAIRS, ["Model", "Untuned, µs", "Tuned, µs"])


def quantised(runs: Sequence[Run]) -> list[str]:
    pairs = [(case, replace(case, build="default")) for case in GROUPS["quantised"]]
    return _on_each_card(runs, pairs, ["Quantised, µs", "fp16, µs"])


def with_state(runs: Sequence[Run]) -> list[str]:
    pairs = list(zip(GROUPS["state"], GROUPS["decoder"], strict=True))
    return _on_each_card(runs, pairs, ["With state, µs", "The scoreboard's, µs"])


def fused(runs: Sequence[Run]) -> list[str]:
    pairs = [(case, replace(case, build="default")) for case in GROUPS["fused"] if case.build == "fused"]
    return _on_each_card(runs, pairs, ["Fused, µs", "By default, µs"])


def tests(runs: Sequence[Run]) -> list[str]:
    """What each card's latest run of the tests found, and what went wrong in its latest run of anything."""
    lines = []
    for card in dict.fromkeys(run["card"] for run in runs):
        own = [run for run in runs if run["card"] == card]
        tested = [run for run in own if run["tests"]]
        complete = next((run for run in tested if run["tests"]["complete"]), None)
        if complete:
            counts = complete["tests"]
            line = f"{counts['passed']} tests passed at {_commit(complete)}, {len(counts['failures'])} failed, and "
            line += f"{counts['skipped']} were skipped."
        else:
            line = "no complete run of the tests is on record."

        if failed := troubles(own[0]):
            line += f" Its latest run, at {_commit(own[0])}, failed on {', '.join(f'`{name}`' for name in failed)}."
        lines.append(paragraph(f"{card}: {line}"))
    return lines


# ---- Choosing the results ----

_UNTUNED_PAIRS = [(case, replace(case, build="default")) for case in GROUPS["untuned"]]


def _results(runs: Sequence[Run], card: str, case: Case) -> list[CheckedRow]:
    """Newest first. A wrong result counts, so that an older time cannot hide it."""
    peers = baselines(runs, card, replace(case, build="default"))
    checked = ((run, row) for run, row in rows_of(runs, card, case) if row["status"] in ("right", "wrong"))
    return [CheckedRow(case, run, row, peers) for run, row in checked]


def _latest(runs: Sequence[Run], cases: Sequence[Case]) -> list[CheckedRow]:
    """A result for each case, beside a peer."""
    tables = []
    for card in {run["card"] for run in runs}:
        found = [_results(runs, card, case) for case in cases]
        if all(results and results[0].peers for results in found):
            tables.append([results[0] for results in found])
    return _most_recent(runs, tables)


def _latest_pairs(runs: Sequence[Run], pairs: Sequence[tuple[Case, Case]]) -> list[tuple[CheckedRow, CheckedRow]]:
    """The two results of a pair are always from one run."""
    tables = []
    for card in {run["card"] for run in runs}:
        rows: list[CheckedRow] = []
        for first, second in pairs:
            partners = {result.run["file"]: result for result in _results(runs, card, second)}
            if result := next((found for found in _results(runs, card, first) if found.run["file"] in partners), None):
                rows += [result, partners[result.run["file"]]]
        if len(rows) == 2 * len(pairs):
            tables.append(rows)

    chosen = _most_recent(runs, tables)
    return list(zip(chosen[::2], chosen[1::2], strict=True))


def _most_recent(runs: Sequence[Run], tables: list[list[CheckedRow]]) -> list[CheckedRow]:
    if not tables:
        raise SystemExit("no card has every row of a table: run `make hardware`")
    return min(tables, key=lambda results: runs.index(_newest(runs, results)))


def _newest(runs: Sequence[Run], results: Iterable[CheckedRow]) -> Run:
    return min((result.run for result in results), key=runs.index)


# ---- Wording ----


def _comparison(runs: Sequence[Run], pairs: Sequence[tuple[Case, Case]], headings: list[str]) -> list[str]:
    found = _latest_pairs(runs, pairs)
    newest, notes, rows = _newest(runs, (first for first, _ in found)), Notes(), []
    for first, second in found:
        title = first.case.shape.replace("x", " by ") or first.case.model
        if first.case.shape == USUAL_SHAPE:
            title += ", the usual size"
        title += notes.mark([_age_note(first, newest)])
        rows.append([title, _time(first), _time(second)])

    source = f"Measured on an {newest['card']}, at {_commit(newest)}. {newest.get('note', '')}"
    return [paragraph(source), table(headings, rows), *notes.paragraphs()]


def _on_each_card(runs: Sequence[Run], pairs: Sequence[tuple[Case, Case]], headings: list[str]) -> list[str]:
    """Each case's latest result that has its partner's in the same run."""
    rows = []
    for (case, partner), card in itertools.product(pairs, dict.fromkeys(run["card"] for run in runs)):
        others = {result.run["file"]: result for result in _results(runs, card, partner)}
        if result := next((found for found in _results(runs, card, case) if found.run["file"] in others), None):
            rows.append([f"{case.model}, {case.build}", card, _time(result), _time(others[result.run["file"]])])
    return [table(["Model", "Card", *headings], rows) if rows else "No GPU has run these kernels."]


def _untuned_range(runs: Sequence[Run]) -> str:
    pairs = [pair for pair in _latest_pairs(runs, _UNTUNED_PAIRS) if all(result.is_right for result in pair)]
    if not pairs:
        return ""

    losses = [first.row["us"] / second.row["us"] - 1 for first, second in pairs]
    text = f"[Untuned](docs/tuning.md#what-it-gains), they took {min(losses):.0%} to {max(losses):.0%} longer"
    text += f" on an {pairs[0][0].run['card']}"
    if all(first.peers for first, _ in pairs):
        speed_ups = [first.speed_up for first, _ in pairs]
        text += f", for speed-ups of {min(speed_ups):.1f} to {max(speed_ups):.1f}"
    return text + "."


def _means(results: Sequence[CheckedRow]) -> list[str]:
    if not all(result.is_right for result in results):
        return []

    tuned = [result for result in results if result.case not in GROUPS["decoder"]]
    large = [result.speed_up for result in tuned if result.case.model.endswith("_b32")]
    small = [result.speed_up for result in tuned if not result.case.model.endswith("_b32")]
    text = f"The geometric mean is {statistics.geometric_mean(small):.2f} over the first {len(small)} models, and "
    return [paragraph(text + f"{statistics.geometric_mean(large):.2f} over the {len(large)} at batch 32.")]


def _source(run: Run) -> str:
    driver = f"driver {run['driver']}" if run["driver"] else "an unrecorded driver"
    text = f"Measured on an {run['card']} with {driver} and {_pytorch(run)}, at {_commit(run)}."
    if "tflops" in run:
        text += f" The card reached {run['tflops']} TFLOP/s and {run['gb_per_s'] / 1000:.1f} TB/s."
    return text


def _mode_note(result: CheckedRow) -> str | None:
    """Says so if the baseline is not PyTorch's default mode, or if a mode that may be faster is missing."""
    times = {peer.mode: peer.us for peer in result.peers}
    if (best := result.peers[0].mode) != "compile":
        note = f"A different baseline: torch.compile's `{best}` mode."
        return note + (f" Its default mode took {times['compile']:.0f} µs." if "compile" in times else "")
    if result.case == AUTOTUNED_CASE and "max-autotune" not in times:
        return "torch.compile's `max-autotune` mode was not timed on this card. On an H100 it is the faster one here."
    return None


def _age_note(result: CheckedRow, newest: Run) -> str | None:
    return None if result.run is newest else f"From an earlier run, at {_commit(result.run)}."


def _peer_age_note(result: CheckedRow) -> str | None:
    return None if result.peers[0].run is result.run else "From another run than mlcc's time, on the same kind of card."


def _time(result: CheckedRow, *, whole: bool = False) -> str:
    if not result.is_right:
        return WRONG
    return _whole(result.row["us"]) if whole else str(result.row["us"])


def _whole(us: float) -> str:
    return str(int(us + 0.5))  # `round` would take half of the halves down.


def _commit(run: Run) -> str:
    return f"commit `{run['commit']}`" if run["commit"] else "an unrecorded commit"


def _pytorch(run: Run) -> str:
    return f"PyTorch {'.'.join(run['torch'].split('.')[:2])}" if "torch" in run else "PyTorch"


def paragraph(text: str) -> str:
    return textwrap.fill(text, 120, break_long_words=False, break_on_hyphens=False)


def table(headings: Sequence[str], rows: Iterable[list[str]]) -> str:
    lines = [f"| {' | '.join([*cells, *[''] * (len(headings) - len(cells))])} |" for cells in (headings, *rows)]
    lines.insert(1, "|---|" + "--:|" * (len(headings) - 1))
    return "\n".join(lines)
