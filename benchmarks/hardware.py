"""Everything to run with ten minutes on a GPU: the numerical tests, then the scoreboard beside its peers.

    python -m benchmarks.hardware [--budget SECONDS] [--only PART ...] [--output FILE] [--commit HASH]
    python -m benchmarks.hardware --emulate        # a rehearsal: tiny models, a few tests, no peers and no times

The result is one JSON file, saved after every step. `python -m benchmarks.publish` then updates the docs from it.

Models are exported and compiled in the background, most valuable first, with the GPU hidden from them. All that uses
the GPU goes one after another: the tests, each build that is ready, the fp16 peers, more builds, the tf32 peers, the
remaining builds, a training step beside PyTorch's, and each split over all the GPUs if there are several.
"""

from __future__ import annotations

import argparse
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import asdict
from datetime import UTC, datetime
from functools import partial
from pathlib import Path

from benchmarks import cases, peers, sharding
from benchmarks.cases import AUTOTUNED_CASE, Case
from benchmarks.jobs import ROOT, JobFailed, Jobs, OutOfTime
from benchmarks.runs import DATA_FOLDER, FORMAT, Run, baselines, load_runs, troubles
from mlcc.errors import MlccError
from mlcc.files import write_text
from mlcc.runtime import find_gpu
from mlcc.runtime.gpu import count_gpus

PARTS = ["tests", *cases.GROUPS, "training", "sharding"]
GPU_TESTS = ["--gpu", "-n", "logical", "--maxprocesses", "32", "-m", "numerical or gpu"]  # As in `make test-gpu`.
REHEARSAL_TESTS = "tests/test_tricky_models.py -n 1 -k 'O0 and softmax'"

# Shares of the budget, so that a hang in one step leaves time for those after it.
TESTS_SHARE, PEERS_SHARE = 0.45, 0.33
SECONDS_TO_MEASURE = 45  # A limit for one build or peer.
SECONDS_FOR_EACH_ROW = 3  # What peers that are still compiling must leave for each row that is not yet timed.
LEAST_SECONDS_FOR_PEERS = 40

# Exports go before builds, and both give way to the tests and the peers.
EXPORT_NICENESS, BUILD_NICENESS = 3, 12


class HardwareSession:
    """One run in progress. Each public method is a step, which adds to `run` and saves it."""

    def __init__(self, run: Run, chosen: Sequence[Case], options: argparse.Namespace) -> None:
        self.run, self.options = run, options
        self.started = time.monotonic()
        self.deadline = self.started + options.budget

        self.rows = {case: {**asdict(case), "status": "not run", "peers": {}} for case in chosen}
        self.run["rows"] = list(self.rows.values())
        self.builds: dict[Case, Future[None]] = {}  # Of the cases that are still to be measured.

        self.gpu_jobs = Jobs(options.log)
        self.cpu_jobs = Jobs(options.log, {"CUDA_VISIBLE_DEVICES": "", "OMP_NUM_THREADS": "2"})
        self.pool = ThreadPoolExecutor(max(2, len(os.sched_getaffinity(0)) * 5 // 8))

    def start_builds(self) -> None:
        """The pool works in order, so a build's export has always started before it. The decoders' take longest."""
        exports = {}
        models = dict.fromkeys(case.model for case in self.rows)
        for model in sorted(models, key=lambda model: model not in (cases.DECODER, cases.EXPORTED_DECODER)):
            export = partial(cases.export, self.options.folder, model)
            exports[model] = self.pool.submit(
                self.cpu_jobs.call, f"export {model}", export, self.deadline, EXPORT_NICENESS
            )

        def build_when_exported(case: Case) -> None:
            exports[case.model].result()
            build = partial(cases.build, self.options.folder, case, self.run["target"])
            self.cpu_jobs.call(f"build {case}", build, self.deadline, BUILD_NICENESS)

        libraries: dict[Path, Future[None]] = {}
        for case in self.rows:
            if case.library not in libraries:
                libraries[case.library] = self.pool.submit(build_when_exported, case)
            self.builds[case] = libraries[case.library]

    def run_tests(self) -> None:
        selection = shlex.split(self.options.tests or (REHEARSAL_TESTS if self.options.emulate else ""))
        pytest = [sys.executable, "-m", "pytest", "-q", "--tb=short", "--continue-on-collection-errors"]
        pytest += selection if self.options.emulate else GPU_TESTS + selection
        share = TESTS_SHARE if self.rows else 1

        stopped = None
        with tempfile.NamedTemporaryFile("r", encoding="utf-8") as file:
            command = [*pytest, "-p", "tests.support.outcomes", f"--outcomes={file.name}"]
            try:
                self.gpu_jobs.run("tests", command, self._within(share * self.options.budget))
            except JobFailed as failure:
                stopped = failure
            outcomes = [json.loads(line) for line in file if line.endswith("\n")]

        counts = Counter(outcome["outcome"] for outcome in outcomes)
        failures = {outcome["test"]: outcome["reason"] for outcome in outcomes if outcome["outcome"] == "failed"}
        ended = stopped is None or (stopped.status == 1 and bool(failures))  # pytest's status when some tests fail.
        if not ended:
            self.run["problems"]["tests"] = str(stopped)

        self.run["tests"] = {
            "complete": ended and not selection,
            "passed": counts["passed"],
            "skipped": counts["skipped"],
            "failures": failures,
        }
        passed = (outcome for outcome in outcomes if outcome["test"] not in failures)
        self._add_forms([form for outcome in passed for form in outcome["forms"]])
        self.report(f"tests: {counts['passed']} passed, {len(failures)} failed, {counts['skipped']} skipped")

    def measure_card(self) -> None:
        measured = self.gpu_jobs.call("card", peers.measure_card, self._within(SECONDS_TO_MEASURE))
        self.run |= {key: measured[key] for key in ("torch", "tflops", "gb_per_s")}
        self.report("card: {tflops} TFLOP/s, {gb_per_s} GB/s".format(**self.run))

    def measure_ready_builds(self) -> None:
        """Always takes the most valuable that is ready."""
        while time.monotonic() < self.deadline:
            case = next((case for case, build in self.builds.items() if build.done()), None)
            if case is None:
                return
            self._measure(case)

    def measure_remaining_builds(self) -> None:
        while self.builds and (seconds := self.deadline - time.monotonic()) > 0:
            wait(set(self.builds.values()), seconds, FIRST_COMPLETED)
            self.measure_ready_builds()

    def _measure(self, case: Case) -> None:
        row, card = self.rows[case], {key: self.run[key] for key in ("tflops", "gb_per_s") if key in self.run}
        measure = partial(cases.measure, self.options.folder, case, card, emulate=self.options.emulate)
        deadline = self.deadline if self.options.emulate else self._within(SECONDS_TO_MEASURE)
        try:
            self.builds.pop(case).result()
            with self.cpu_jobs.paused():
                row |= self.gpu_jobs.call(f"measure {case}", measure, deadline)
        except JobFailed as failure:
            budget_ended = isinstance(failure, OutOfTime) and time.monotonic() >= self.deadline
            row |= {"status": "not run" if budget_ended else "failed", "reason": str(failure)}

        self._add_forms(row.pop("forms", []))
        self.report(f"{case}: {row['status']}" + (f", {row['us']} us" if "us" in row else ""))

    def measure_peers(self, chosen: Sequence[Case], mode: str) -> None:
        """Peers use the GPU as they compile, so none is timed until all are ready or stopped."""
        reserve = SECONDS_FOR_EACH_ROW * (len(self.builds) + len(chosen))
        ready_by = min(self._within(PEERS_SHARE * self.options.budget), self.deadline - reserve)
        if not chosen or ready_by - time.monotonic() < LEAST_SECONDS_FOR_PEERS:
            return

        with ExitStack() as stack:
            started = {}
            for case in chosen:
                started[case] = peers.Peer(case.model, case.precision, mode)
                stack.callback(started[case].stop)
            ready = {case for case, peer in started.items() if peer.wait_until_ready(ready_by)}

            with self.cpu_jobs.paused():
                for case, peer in started.items():
                    if case in ready and (us := peer.measure(self._within(SECONDS_TO_MEASURE))):
                        self.rows[case]["peers"][mode] = us
                        self.report(f"{case}: PyTorch's {mode}, {us} us")
                    else:
                        self.rows[case].setdefault("peer_failures", {})[mode] = peer.failure
                        self.report(f"{case}: PyTorch's {mode}: {peer.failure}")

    def measure_autotuned_peer(self) -> None:
        """It compiles for minutes, so it is measured once for each card."""
        known = baselines(load_runs(), self.run["card"], AUTOTUNED_CASE)
        if AUTOTUNED_CASE in self.rows and all(baseline.mode != "max-autotune" for baseline in known):
            self.measure_peers([AUTOTUNED_CASE], "max-autotune")

    def measure_training(self) -> None:
        for name in ("bert", "resnet50"):
            self._measure_whole("training", name, partial(_training_ms, name, self.options.folder, self.run["target"]))

    def measure_sharding(self, gpus: int) -> None:
        for name in sharding.MODELS:
            measure = partial(sharding.measure, name, self.options.folder, self.run["target"], gpus)
            self._measure_whole("sharding", name, measure)

    def _measure_whole(self, part: str, name: str, measure: Callable[[], object]) -> None:
        """These export and compile for themselves, so they come last and take whatever time is left."""
        if self.deadline - time.monotonic() < LEAST_SECONDS_FOR_PEERS:
            return
        try:
            self.run.setdefault(part, {})[name] = self.gpu_jobs.call(f"{part} {name}", measure, self.deadline)
            self.report(f"{part} {name}: {self.run[part][name]}")
        except OutOfTime:
            self.report(f"{part} {name}: not run, for want of time")

    def attempt(self, title: str, step: Callable[[], None]) -> None:
        """Whatever goes wrong in a step is recorded, and the next one still runs."""
        try:
            step()
        except Exception as error:  # noqa: BLE001
            traceback.print_exc()
            self.run["problems"][title] = f"{type(error).__name__}: {error}"
            self.report(f"{title}: failed")

    def report(self, progress: str) -> None:
        """Saves the run, and prints a line."""
        self.run["seconds"] = round(time.monotonic() - self.started)
        write_text(self.options.output, json.dumps(self.run, indent=1) + "\n")
        print(f"{self.run['seconds']:4} s  {progress}", flush=True)

    def close(self) -> None:
        self.cpu_jobs.close()
        self.pool.shutdown(cancel_futures=True)

    def _add_forms(self, forms: Sequence[str]) -> None:
        self.run["forms"] = sorted({*self.run["forms"], *forms})

    def _within(self, seconds: float) -> float:
        return min(self.deadline, time.monotonic() + seconds)


def _training_ms(name: str, folder: Path, target: str) -> dict[str, float]:
    from benchmarks import training  # It imports PyTorch.

    return training.measure(name, folder / "training", 20, True, target)


def steps_of(session: HardwareSession, options: argparse.Namespace) -> dict[str, Callable[[], None]]:
    steps: dict[str, Callable[[], None]] = {"starting the builds": session.start_builds}
    if "tests" in options.only:
        steps["tests"] = session.run_tests

    if session.rows and not options.emulate:
        steps["card"] = session.measure_card
        for precision in ("fp16", "tf32"):
            compared = [case for case in session.rows if case == Case(case.model, precision)]
            steps[f"builds before the {precision} peers"] = session.measure_ready_builds
            steps[f"{precision} peers"] = partial(session.measure_peers, compared, "compile")

    steps["remaining builds"] = session.measure_remaining_builds
    if "training" in options.only and not options.emulate:
        steps["training"] = session.measure_training
    if "sharding" in options.only and not options.emulate and (gpus := count_gpus()) > 1:
        steps["sharding"] = partial(session.measure_sharding, gpus)
    if not options.emulate:
        steps["max-autotune peer"] = session.measure_autotuned_peer
    return steps


def new_run(options: argparse.Namespace) -> Run:
    if options.emulate:
        card, target, driver = "emulator", "sm_90", None
    else:
        gpu = find_gpu()
        card, target = gpu.name, gpu.target
        driver = first_line_of("nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader")

    return {
        "format": FORMAT,
        "emulated": options.emulate,
        "date": datetime.now(UTC).isoformat(timespec="seconds"),
        "commit": options.commit or first_line_of("git", "describe", "--always", "--dirty", "--exclude=*"),
        "card": card,
        "target": target,
        "driver": driver,
        "tests": None,
        "problems": {},
        "rows": [],
        "forms": [],
    }


def first_line_of(*command: str) -> str | None:
    """None if the program is missing or fails."""
    try:
        printed = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, check=True, timeout=20).stdout
    except (OSError, subprocess.SubprocessError):
        return None
    return printed.strip().partition("\n")[0] or None


def output_file(run: Run, asked: Path | None) -> Path:
    """The file that was asked for, or one named after the run in the folder that was."""
    location = (asked or (ROOT / "build" if run["emulated"] else DATA_FOLDER)).resolve()
    if run["emulated"] and location.is_relative_to(DATA_FOLDER):
        raise SystemExit(f"a rehearsal measures nothing, so it may not write into {DATA_FOLDER}")
    if location.suffix == ".json":
        return location

    minute = run["date"][:16].replace(":", "")
    return location / (re.sub(r"\W+", "-", f"{minute} {run['card'].removeprefix('NVIDIA ').lower()}") + ".json")


def parse_options(arguments: Sequence[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--budget", type=float, default=540, help="seconds for everything")
    parser.add_argument("--only", nargs="+", default=PARTS, choices=PARTS, help="the parts to run")
    parser.add_argument("--tests", metavar="ARGUMENTS", help="for pytest, to run only some tests")
    parser.add_argument("--output", type=Path, help="a .json file or a folder; by default benchmarks/data")
    parser.add_argument("--log", type=Path, default=ROOT / "build/hardware.log", help="for all that the steps print")
    parser.add_argument("--commit", help="what is being measured, where git cannot say")
    parser.add_argument("--folder", type=Path, default=ROOT / "build/zoo", help="for the models and their builds")
    parser.add_argument("--emulate", action="store_true", help="rehearse on the emulator")
    options = parser.parse_args(arguments)
    options.folder, options.log = options.folder.resolve(), options.log.resolve()
    return options


def main(arguments: Sequence[str] | None = None) -> int:
    options = parse_options(arguments)
    groups = cases.REHEARSAL_GROUPS if options.emulate else cases.GROUPS
    chosen = [case for part, group in groups.items() if part in options.only for case in group]

    run = new_run(options)
    options.output = output_file(run, options.output)
    write_text(options.log, "")

    session = HardwareSession(run, chosen, options)
    session.report(f"{run['card']}, at commit {run['commit'] or 'unknown (--commit names it)'}")
    try:
        for title, step in steps_of(session, options).items():
            session.attempt(title, step)
    finally:
        session.close()

    for title, reason in troubles(run).items():
        print(f"FAILED {title}: {reason}")
    statuses = Counter(row["status"] for row in run["rows"])
    print("rows:", ", ".join(f"{count} {status}" for status, count in statuses.items()) or "none")
    session.report(f"wrote {options.output}, and the log {options.log}")
    return int(bool(troubles(run)))


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the jobs are ended too.
    try:
        sys.exit(main())
    except MlccError as refusal:
        sys.exit(f"{refusal}\nWithout a GPU, --emulate rehearses the run.")
