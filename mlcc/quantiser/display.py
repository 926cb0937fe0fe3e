"""What `mlcc quantize` prints."""

from __future__ import annotations

from collections import Counter

from mlcc.quantiser.command import Report
from mlcc.report.terminal import print_table, say
from mlcc.report.units import format_bytes


def print_report(report: Report) -> None:
    rows = [
        (x.name, x.operator, f"{x.weights:,}", x.format + ", smoothed" * x.is_smoothed, f"{x.weight_error:.1e}")
        for x in report.layers
    ]
    print_table(["layer", "operator", ">weights", "format", ">weight error"], rows)

    counts = Counter(layer.format for layer in report.layers)
    say()
    say(f"{report.path}: layers as {', '.join(f'{format} {count}' for format, count in counts.most_common())}")
    say(f"size   {format_bytes(report.bytes_before)} before, {format_bytes(report.bytes_after)} after")
    if report.error is None:
        say("error  not measured, for want of --calibration")
    elif report.error == report.error_before_widening:
        say(f"error  0 before, {report.error:.3g} after (relative L2, on the calibration data)")
    else:
        widened = f"{report.error_before_widening:.3g} before widening, {report.error:.3g} after"
        say(f"error  {widened} (relative L2, on the calibration data)")
