"""The tables of `mlcc inspect`, and the summary that `mlcc compile` ends with."""

from __future__ import annotations

from collections import Counter
from pathlib import Path

from mlcc.description import Json
from mlcc.description.reading import file_sizes, kernels_of_a_run, state_of
from mlcc.report.memory import print_memory
from mlcc.report.sharding import format_mesh, print_sharding
from mlcc.report.terminal import print_table, say
from mlcc.report.units import counted, format_bytes, format_flops, format_names, format_type
from mlcc.runtime.cpu import CPU_TARGETS


def print_compiled(folder: Path, manifest: Json) -> None:
    """One line about each target of a fresh build."""
    for own in manifest.get("targets", [manifest]):
        memory = own["memory"]
        say(
            f"{folder / ('lib' + manifest['name'] + '.so')}: {own['target']}, {own['precision']}, "
            f"{counted(own['launches'], 'launch', 'launches')}, {format_bytes(memory['weights_bytes'])} of weights, "
            f"{format_bytes(memory['arena_bytes'])} of arena"
            + (f", {format_bytes(memory['host_bytes'])} on the host" if memory["host_bytes"] else "")
            + (f", on the fullest of {format_mesh(own['sharding'])}" if "sharding" in own else "")
        )


def print_description(description: Json) -> None:
    """Whatever the description has: a file's contents, what the compiler makes of it, and what stops it."""
    say(f"{description['name']}: {description['target']}, {description['precision']}", "bold")
    if file := description.get("file"):
        opsets = ", ".join(f"{domain} {version}" for domain, version in file["opsets"].items())
        say(f"from {file['producer'] or 'an unnamed producer'}; IR version {file['ir_version']}; opsets {opsets}")

    _print_needs(description)
    _print_ports(description)
    _print_steps(description)
    if operators := description.get("operators"):
        print_table(["operator", ">nodes"], operators.items(), "Operators")
    if unsupported := description.get("unsupported"):
        rows = [(entry["operator"], entry["node"]) for entry in unsupported]
        print_table(["operator", "node"], rows, "Unsupported")

    for problem in description.get("problems", ()):
        say()
        say("What stops it compiling", "bold red")
        for line in problem.splitlines():
            say(line)
    if not description.get("problems"):
        print_sharding(description)
        _print_passes(description)
        print_kernels(description)
        print_memory(description)
        _print_totals(description)


def print_kernels(manifest: Json) -> None:
    """A row for each launch."""
    totals: Counter[str | None] = Counter()
    for kernel in manifest["kernels"]:
        totals[kernel.get("plan")] += kernel["time_us"]
    rows = [
        (
            number,
            _title(kernel),
            f"{kernel['time_us']:.1f}",
            _percent(kernel["time_us"], totals[kernel.get("plan")]),
            _percent(kernel["roofline_us"], kernel["time_us"]),
            kernel["time_source"],
            kernel.get("registers") or "-",
            format_bytes(kernel["shared_bytes"]),
            " ".join([kernel["template"], *(f"{knob}={value}" for knob, value in kernel["schedule"].items())]),
            format_names(kernel["nodes"], 6),
        )
        for number, kernel in enumerate(manifest["kernels"])
    ]
    numbers = [">us", ">of run", ">of roofline", "time is", ">registers", ">shared"]
    print_table([">#", "kernel", *numbers, "schedule", "ONNX nodes"], rows, "Kernels", wordy=2)

    if any("within" in kernel for kernel in manifest["kernels"]):
        say("Totals count each kernel once, whichever branches a run takes and however many trips it makes.")
    if totals.keys() - {None}:
        say("Shares are of each kernel's own plan. Totals are for a run at the usual sizes, with no sampling.")
    if untried := sum(map(_is_untried, manifest["kernels"])):
        say(f"* {counted(untried, 'kernel')} of a form never run on hardware: use `mlcc verify` on a GPU", "yellow")


def _title(kernel: Json) -> str:
    words = kernel.get("plan"), *kernel.get("within", ()), kernel.get("recomputes") and "again", kernel["name"]
    return ": ".join(filter(None, words)) + (" *" if _is_untried(kernel) else "")


def _print_steps(description: Json) -> None:
    if reads := description.get("reads"):
        rows = [(size["name"], size["low"], size["usual"], size["high"]) for size in reads]
        print_table(["size", ">least", ">tuned at", ">bound"], rows, "Read from the data during a run")
    if assumptions := description.get("assumptions"):
        print_table(["assumption"], [[text] for text in assumptions], "Checked when sizes are set", wordy=1)


def _is_untried(kernel: Json) -> bool:
    """Older manifests do not say, and their kernels get no mark."""
    return not kernel.get("run_on_hardware", True)


def _print_needs(description: Json) -> None:
    if not (needs := description.get("needs")):
        return
    gpus = needs["gpus"] and f"{', '.join(needs['gpus'])}, with driver {needs['driver']} or later"
    rows = {
        "system": f"Linux on {needs['machine']}, with glibc {needs['glibc']} or later",
        "GPU": gpus,
        "or else CPU" if gpus else "CPU": ", ".join(needs["cpus"]),
        "libraries": ", ".join(needs.get("libraries", ())),
        "files": ", ".join(needs["files"]),
    }
    print_table(["kind", "needed"], [row for row in rows.items() if row[1]], "To deploy")
    if "targets" in description:
        say(f"what follows is of {description['target']}; -t shows another of the library's targets")


def _print_ports(description: Json) -> None:
    rows = [
        (f"{kind} (optional)" if port.get("optional") else kind, port["name"], _type_of(port))
        for kind in ("input", "output")
        for port in description[kind + "s"]
    ]
    rows += [
        (f"state ({tensor['writing']})", tensor["name"], format_type(tensor["stored_as"], tensor["shape"]))
        for tensor in state_of(description)
    ]
    rows += [
        ("dimension", size["name"], f"{size['low']} to {size['high']}, usually {size['usual']}")
        for size in file_sizes({"sizes": (), **description})
    ]
    print_table(["kind", "name", "type"], rows, "Interface")


def _type_of(port: Json) -> str:
    return str(port["declared"]) if "declared" in port else format_type(port["dtype"], port["shape"])


def _print_passes(manifest: Json) -> None:
    rows = []
    for record in manifest["passes"]:
        before, after = record["nodes_before"], record["nodes_after"]
        rows.append((record["name"], before, after, f"{after - before:+}"))
    print_table(["pass", ">nodes before", ">after", ">change"], rows, "Passes")

    if manifest["rewrites"]:
        headings = ["kind", "name", ">gain, us", "gain is", ">corrected", "ONNX nodes"]
        print_table(headings, map(_rewrite_row, manifest["rewrites"]), "Rewrites")


def _rewrite_row(rewrite: Json) -> tuple[str, ...]:
    gain_us = rewrite.get("gain_us")
    gain = ("-", "not costed") if gain_us is None else (f"{gain_us:.2f}", rewrite["gain_source"])
    corrected = f"{rewrite['corrected_fraction']:.1%}"
    return rewrite["kind"], rewrite["name"], *gain, corrected, format_names(rewrite["nodes"])


def _print_totals(manifest: Json) -> None:
    kernels, memory = kernels_of_a_run(manifest), manifest["memory"]
    sources = " and ".join(sorted({kernel["time_source"] for kernel in kernels})) or "predicted"
    is_tuned_cpu = manifest["target"] in CPU_TARGETS and "measured" in sources
    device = manifest.get("measured_on", "the tuning machine" if is_tuned_cpu else manifest["gpu"]["card"])
    rows = [
        ("launches", manifest["launches"]),
        ("kernel time", f"{sum(kernel['time_us'] for kernel in kernels):.1f} us, {sources} ({device})"),
        ("work", format_flops(manifest["flops"])),
        ("memory traffic", f"at least {format_bytes(manifest['bytes'])}"),
        ("weights", format_bytes(memory["weights_bytes"])),
        ("arena", format_bytes(memory["arena_bytes"])),
        ("live at the peak", format_bytes(memory["peak_live_bytes"])),
    ]
    if host_bytes := memory.get("host_bytes"):
        rows.append(("left on the host", format_bytes(host_bytes)))
    if state := manifest.get("state"):
        rows.insert(6, ("state in the arena", format_bytes(state["bytes"])))
    if megakernel := manifest.get("megakernel"):
        tasks = f"{counted(megakernel['tasks'], 'task')} on {counted(megakernel['blocks'], 'block')}"
        rows.insert(2, ("as a megakernel", f"{megakernel['time_us']:.1f} us, {megakernel['time_source']}: {tasks}"))
    print_table(["total", "for one run"], rows, "Totals")


def _percent(part: float, whole: float) -> str:
    return f"{part / whole:.1%}" if whole else "-"
