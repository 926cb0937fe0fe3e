"""What `mlcc run` prints."""

from __future__ import annotations

import numpy as np

from mlcc.ir import Array
from mlcc.report.terminal import print_json, print_table, say
from mlcc.report.units import counted, format_type
from mlcc.verify.running import RunResult


def print_run(run: RunResult, *, as_json: bool) -> None:
    """A row for each output, and what the emulator executed. As JSON, that alone; or from a GPU, the outputs' types."""
    if as_json and run.counters:
        print_json({key: run.counters[key] for key in ("launches", "tensor_core_macs")}, indent=None)
    elif as_json:
        outputs = [
            {"name": name, "dtype": array.dtype.name, "shape": array.shape} for name, array in run.outputs.items()
        ]
        print_json({"outputs": outputs})
    else:
        rows = [
            (name, format_type(array.dtype, array.shape), *_statistics(array)) for name, array in run.outputs.items()
        ]
        print_table(["output", "type", ">min", ">mean", ">max"], rows)
        if run.counters:
            launches = counted(run.counters["launches"], "launch", "launches")
            say(f"the emulator executed {launches} and {run.counters['tensor_core_macs']:,} tensor-core multiply-adds")


def _statistics(array: Array) -> list[str]:
    values = array.astype(np.float64)
    with np.errstate(all="ignore"):
        return [f"{reduce(values):.6g}" if values.size else "-" for reduce in (np.min, np.mean, np.max)]
