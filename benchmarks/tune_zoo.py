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
from mlcc.schedules.records import SHIPPED_FOLDER, Record, Records, Status
from mlcc.targets.cuda.template import Schedule
from mlcc.targets.cuda.toolchain import worker_count
from mlcc.targets.gpus import DEFAULT_TARGET, Target, find_target
from mlcc.tuning.cost_model import EXPERIENCE_FOLDER, format_experience
from mlcc.tuning.measuring.builder import Builder, EmulatedBuilder
from mlcc.tuning.measuring.rig import LocalRig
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


def load_workload(name: str, folder: Path, precision: str, target: Target, path: Path | None) -> Workload:
    options, records = Options(precision=Precision(precision)), Records.load([path] if path else [], warn=False)
    return workload_of(name, import_model(folder / "model.onnx", options).graph, options, target, records)


def load_workloads(cases: Cases, target: Target, path: Path | None = None) -> list[Workload]:
    """In parallel, with the records at `path`. A model that does not compile is reported and left out."""
    with ProcessPoolExecutor(min(worker_count(), len(cases)), multiprocessing.get_context("spawn")) as pool:
        jobs = {name: pool.submit(load_workload, name, *case, target, path) for name, case in cases.items()}
    for name, job in jobs.items():
        if job.exception():
            print(f"left out {name}: {job.exception()!r}", file=sys.stderr)
    return [job.result() for job in jobs.values() if not job.exception()]


def measurements(
    path: Path, folders: Sequence[Path], precisions: Sequence[str], target: Target = DEFAULT_TARGET
) -> Sequence[Space]:
    """A space for each task: `.task.problem`, `.task.sizes`, and `.times` from schedules to measured microseconds."""
    workloads = load_workloads(named_cases(folders, precisions), target, path)
    spaces = spaces_of(workloads, target, Records.load([path]))
    for space in spaces:
        space.resume(None)
    return spaces


def travels(choice: Record, space: Space) -> bool:
    """Shipped records serve other models too. A template that lost clearly on its own won only for its neighbours."""
    fastest = min(space.times, key=space.times.__getitem__)
    return choice.schedule.template == fastest.template or choice.time_us <= MOST_SHIPPED_LOSS * space.times[fastest]


def ship(path: Path, spaces: Sequence[Space], target: Target) -> None:
    """Writes each task's choices and fastest schedules, and examples for the cost model."""
    shelf, lines = Records.load([path]).own, []
    for space in spaces:
        usable = (one for one in shelf.preferred(space.task.key, target) if one.schedule in space.times)
        preferred = [one for one in usable if one.status is Status.MEASURED]
        latest = {one.choice.plan: one for one in reversed(preferred) if one.choice and travels(one, space)}
        fastest = [one for one in preferred if not one.choice][:SHIPPED_PER_TASK]
        kept = [*latest.values(), *(one for one in fastest if all(one.schedule != c.schedule for c in latest.values()))]
        lines += [record.line() for record in kept]
    examples = [example for space in spaces for example in space.examples()]
    examples = random.Random(0).sample(examples, MOST_EXAMPLES) if len(examples) > MOST_EXAMPLES else examples
    files = {
        SHIPPED_FOLDER / f"{target.name}.jsonl": "".join(sorted(lines)),
        EXPERIENCE_FOLDER / f"{target.name}.json": format_experience(examples),
    }
    for file, text in files.items():
        file.parent.mkdir(exist_ok=True)
        file.write_text(text)
        print(f"{file}: {text.count(chr(10))} lines, {len(text) // 1024} KiB")


def brief(schedule: Schedule) -> str:
    return "/".join(map(str, [schedule.template, *schedule.knobs.values()]))


def print_report(session: Session) -> None:
    """The models come last, where they survive a log that is cut short."""
    for space in session.spaces.values():
        first, times = next(iter(space.estimates)), space.times
        line = f"{space.task.key[:6]} {space.task.description:44} {len(space.results):3}/{len(space.estimates):<3}"
        line += f" estimate {space.estimates[first]:6.2f} took {times.get(first, float('nan')):6.2f} {brief(first):40}"
        line += f" best {space.best_us:6.2f} {brief(next(iter(times)))}" if times else ""
        chosen = {result.schedules.get(space.task.key) for result in session.results} - {None, next(iter(times), None)}
        print(line + "".join(f" chosen {times.get(one, float('nan')):.2f} {brief(one)}" for one in chosen))
    records = [record for space in session.spaces.values() for record in space.results.values()]
    for record in sorted((one for one in records if not one.status.has_time), key=lambda one: one.status != "spills"):
        print(
            f"{record.status.upper()} {record.task[:6]} {record.description} {brief(record.schedule)}: {record.detail}"
        )
    print(", ".join(f"{count} {status}" for status, count in Counter(one.status for one in records).items()))
    for result in session.results:
        times_us = f"untuned {result.untuned_us:8.1f} us, tuned {result.tuned_us:8.1f} us"
        print(f"{result.workload.name:24} {times_us} ({Status.MEASURED if result.measured else Status.PREDICTED})")


def main() -> None:
    start = last_line = time.monotonic()
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("folders", nargs="+", type=Path)
    parser.add_argument("--records", type=Path, required=True)
    parser.add_argument("--precision", nargs="+", default=["fp16"], choices=list(Precision))
    parser.add_argument("--target", type=find_target, default=DEFAULT_TARGET)
    parser.add_argument("--budget", type=float, default=240, help="seconds in all, loading the models included")
    parser.add_argument("--trials", type=int, help="at most so many for each task, earlier runs included")
    parser.add_argument("--exhaustive", action="store_true", help="also try schedules that are predicted to be slow")
    parser.add_argument("--emulate", action="store_true", help="rehearse on the emulator, with predictions for times")
    parser.add_argument("--ship", action="store_true", help="measure nothing, and condense the records")
    options = parser.parse_args()
    logging.basicConfig(format="%(message)s")
    target = options.target
    if options.ship:
        return ship(options.records, measurements(options.records, options.folders, options.precision, target), target)

    def show(session: Session) -> None:
        nonlocal last_line
        if time.monotonic() > last_line + SECONDS_BETWEEN_LINES:
            last_line, trials = time.monotonic(), sum(len(space.results) for space in session.spaces.values())
            progress = f"{trials} trials of {len(session.spaces)} tasks, {len(session.results)} models settled"
            print(f"{last_line - start:4.0f} s: {progress}", file=sys.stderr, flush=True)

    def replan(names: Sequence[str]) -> list[Workload]:
        return load_workloads({name: cases[name] for name in names}, target, path)

    cases, path = named_cases(options.folders, options.precision), options.records
    with closing(LocalRig(target, emulated=options.emulate)) as rig, ThreadPoolExecutor(1) as starter:
        card = starter.submit(rig.card)
        workloads = load_workloads(cases, target, path if path.exists() else None)
        print(f"{time.monotonic() - start:4.0f} s: {len(workloads)} models, on {card.result()}", file=sys.stderr)
        limits = Limits(start + options.budget, options.trials, options.exhaustive)
        builder = (EmulatedBuilder if options.emulate else Builder)(target)
        session = tune(workloads, target, path, limits, rig, builder, show=show, replan=replan)
    print_report(session)
    print(f"{time.monotonic() - start:.0f} s in all")


if __name__ == "__main__":
    main()
