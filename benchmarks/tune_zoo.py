"""Tunes several models at once, on one pool of compilers and one budget. A task that they share is searched once.

    python -m benchmarks.tune_zoo FOLDER ... --records all.jsonl [--precision fp16 tf32] [--budget 240]
    python -m benchmarks.tune_zoo FOLDER ... --records all.jsonl --ship

Each folder holds a model.onnx. The first form adds every measurement to the file as it goes, and resumes from it. The
second needs no GPU: it condenses the file into the records and the cost model's examples that mlcc ships.

To refit an estimate, `measurements(...)` gives each task's problem with its timed knobs.
"""

from __future__ import annotations

import argparse
import logging
import math
import multiprocessing
import random
import sys
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

from mlcc.importer import import_model
from mlcc.options import Options, Precision
from mlcc.schedules.database import SHIPPED_FOLDER, Database
from mlcc.schedules.records import Record, format_line
from mlcc.targets.backend import Backend, find_backend
from mlcc.targets.measuring import Status
from mlcc.targets.template import Schedule
from mlcc.targets.toolchain.tools import worker_count
from mlcc.tuning.cost_model import EXPERIENCE_FOLDER, format_experience
from mlcc.tuning.measuring.runner import LocalRunner
from mlcc.tuning.search import Limits
from mlcc.tuning.space import Space, spaces_of
from mlcc.tuning.tuner import Session, tune
from mlcc.tuning.workload import Workload, workload_of

Cases = Mapping[str, tuple[Path, str]]  # A folder and a precision, by name.

SHIPPED_PER_TASK = 2  # Besides the choices: a lookalike may not be able to use the best.
MOST_SHIPPED_LOSS = 1.15
MOST_EXAMPLES = 4000
SECONDS_BETWEEN_LINES = 15


def named_cases(folders: Sequence[Path], precisions: Sequence[str]) -> Cases:
    return {f"{folder.name} {precision}": (folder, precision) for precision in precisions for folder in folders}


def load_workload(name: str, folder: Path, precision: str, backend: Backend, path: Path | None) -> Workload:
    options = Options(precision=Precision(precision))
    database = Database.load(backend, [path] if path else [], warn=False)
    return workload_of(name, import_model(folder / "model.onnx", options).graph, options, database)


def load_workloads(cases: Cases, backend: Backend, path: Path | None = None) -> list[Workload]:
    """In parallel, with the records at `path`. A model that does not compile is reported and left out."""
    with ProcessPoolExecutor(min(worker_count(), len(cases)), multiprocessing.get_context("spawn")) as pool:
        jobs = {name: pool.submit(load_workload, name, *case, backend, path) for name, case in cases.items()}
    for name, job in jobs.items():
        if job.exception():
            print(f"left out {name}: {job.exception()!r}", file=sys.stderr)
    return [job.result() for job in jobs.values() if not job.exception()]


def measurements(path: Path, folders: Sequence[Path], precisions: Sequence[str], backend: Backend) -> Sequence[Space]:
    """A space for each task: `.task.problem`, `.task.sizes`, and `.times` from schedules to measured microseconds."""
    workloads = load_workloads(named_cases(folders, precisions), backend, path)
    spaces = spaces_of(workloads, Database.load(backend, [path]))
    for space in spaces:
        space.resume(None)
    return spaces


def travels(choice: Record, space: Space) -> bool:
    """Shipped records serve other models too. A template that lost clearly on its own won only for its neighbours."""
    fastest = min(space.times, key=space.times.__getitem__)
    return choice.schedule.template == fastest.template or choice.time_us <= MOST_SHIPPED_LOSS * space.times[fastest]


def worth_shipping(space: Space, database: Database) -> list[Record]:
    """Each model's latest choice for the task, then its fastest other schedules."""
    preferred = database.own.preferred(space.task.key)
    measured = [record for record in preferred if record.schedule in space.times and record.status is Status.MEASURED]

    choices = {record.choice.plan: record for record in reversed(measured) if record.choice and travels(record, space)}
    chosen = {record.schedule for record in choices.values()}
    fastest = [record for record in measured if not record.choice][:SHIPPED_PER_TASK]
    return [*choices.values(), *(record for record in fastest if record.schedule not in chosen)]


def ship(path: Path, spaces: Sequence[Space], backend: Backend) -> None:
    """Writes each task's choices and fastest schedules, and examples for the cost model."""
    database = Database.load(backend, [path])
    lines = [format_line(record) for space in spaces for record in worth_shipping(space, database)]

    examples = [example for space in spaces for example in space.examples()]
    examples = random.Random(0).sample(examples, MOST_EXAMPLES) if len(examples) > MOST_EXAMPLES else examples
    files = {
        SHIPPED_FOLDER / f"{backend.target}.jsonl": "".join(sorted(lines)),
        EXPERIENCE_FOLDER / f"{backend.target}.json": format_experience(examples, backend),
    }
    for file, text in files.items():
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)
        print(f"{file}: {text.count(chr(10))} lines, {len(text) // 1024} KiB")


def brief(schedule: Schedule) -> str:
    return "/".join(map(str, [schedule.template, *schedule.knobs.values()]))


def task_line(space: Space, session: Session) -> str:
    """The schedule of the least estimate, the fastest, and any others that a model chose."""
    estimated, times = next(iter(space.estimates)), space.times
    fastest = next(iter(times), None)

    line = f"{space.task.key[:6]} {space.task.description:44} {len(space.results):3}/{len(space.estimates):<3}"
    line += f" estimate {space.estimates[estimated]:6.2f} took {times.get(estimated, math.nan):6.2f}"
    line += f" {brief(estimated):40}"
    if fastest:
        line += f" best {space.best_us:6.2f} {brief(fastest)}"
    for chosen in {result.schedules.get(space.task.key) for result in session.results}:
        if chosen and chosen != fastest:
            line += f" chosen {times.get(chosen, math.nan):.2f} {brief(chosen)}"
    return line


def print_report(session: Session) -> None:
    """The models come last, where they survive a log that is cut short."""
    for space in session.spaces.values():
        print(task_line(space, session))

    records = [record for space in session.spaces.values() for record in space.results.values()]
    for record in sorted(records, key=lambda record: record.status is not Status.SPILLS):
        if not record.status.has_time:
            task = f"{record.task[:6]} {record.description}"
            print(f"{record.status.upper()} {task} {brief(record.schedule)}: {record.detail}")
    print(", ".join(f"{count} {status}" for status, count in Counter(record.status for record in records).items()))

    for result in session.results:
        times_us = f"untuned {result.untuned_us:8.1f} us, tuned {result.tuned_us:8.1f} us"
        print(f"{result.workload.name:24} {times_us} ({Status.MEASURED if result.measured else Status.PREDICTED})")


def main() -> None:
    start = last_line = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--records", type=Path, required=True)
    parser.add_argument("--precision", nargs="+", default=["fp16"], choices=list(Precision))
    parser.add_argument("--target", type=find_backend, default="sm_90")
    parser.add_argument("--budget", type=float, default=240, help="seconds in all, loading the models included")
    parser.add_argument("--trials", type=int, help="at most so many for each task, earlier runs included")
    parser.add_argument("--exhaustive", action="store_true", help="also try schedules that are predicted to be slow")
    parser.add_argument("--emulate", action="store_true", help="rehearse on the emulator, with predictions for times")
    parser.add_argument("--ship", action="store_true", help="measure nothing, and condense the records")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    backend = options.target
    if options.ship:
        spaces = measurements(options.records, options.folders, options.precision, backend)
        ship(options.records, spaces, backend)
        return

    def show(session: Session) -> None:
        nonlocal last_line
        if time.monotonic() > last_line + SECONDS_BETWEEN_LINES:
            last_line, trials = time.monotonic(), sum(len(space.results) for space in session.spaces.values())
            progress = f"{trials} trials of {len(session.spaces)} tasks, {len(session.results)} models refined"
            print(f"{last_line - start:4.0f} s: {progress}", file=sys.stderr, flush=True)

    def replan(names: Sequence[str]) -> list[Workload]:
        return load_workloads({name: cases[name] for name in names}, backend, path)

    cases, path = named_cases(options.folders, options.precision), options.records
    with closing(LocalRunner(backend, emulated=options.emulate)) as runner, ThreadPoolExecutor(1) as starter:
        card = starter.submit(runner.card)
        workloads = load_workloads(cases, backend, path if path.exists() else None)
        print(f"{time.monotonic() - start:4.0f} s: {len(workloads)} models, on {card.result()}", file=sys.stderr)
        limits = Limits(start + options.budget, options.trials, options.exhaustive)
        builder = backend.builder(emulated=options.emulate)
        session = tune(workloads, backend, path, limits, runner, builder, show=show, replan=replan)
    print_report(session)
    print(f"{time.monotonic() - start:.0f} s in all")


if __name__ == "__main__":
    main()
