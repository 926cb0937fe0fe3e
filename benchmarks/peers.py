"""Times PyTorch at its best: frozen weights, channels last, cuDNN tuning, inputs on the GPU, CUDA-graph replay.

Each peer compiles in a process of its own, and is timed only when asked, so that the GPU is otherwise idle.
"""

from __future__ import annotations

import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from contextlib import suppress
from multiprocessing.connection import Connection
from typing import Any

MODES = {"compile": "default", "max-autotune": "max-autotune-no-cudagraphs"}
MOST_ERROR = 1e-2  # Against its own float32 result: the bound that mlcc is held to.
_SECONDS_TO_DIE = 5


class Peer:
    """One model under torch.compile, in `fp16` or in float32 with `tf32` on."""

    def __init__(self, name: str, precision: str, mode: str) -> None:
        self.failure = ""
        context = multiprocessing.get_context("spawn")
        self._pipe, theirs = context.Pipe()
        self._process = context.Process(target=_serve, args=(name, precision, mode, theirs))
        self._process.start()
        theirs.close()

    def wait_until_ready(self, deadline: float) -> bool:
        """Gives up, and stops the process, if it fails or is still compiling at the deadline."""
        if self._receive(deadline) == "ready":
            return True
        self.stop()
        return False

    def measure(self, deadline: float) -> float | None:
        """Its microseconds, or None if it is wrong or fails. Either way the process ends."""
        with suppress(OSError):
            self._pipe.send("go")
        result = self._receive(deadline)
        self.stop()
        if result and not result["error"] <= MOST_ERROR:
            self.failure = f"the relative error is {result['error']}"
        return None if self.failure else result["us"]

    def stop(self) -> None:
        """Afterwards it has left the GPU."""
        self._process.kill()
        self._process.join(_SECONDS_TO_DIE)

    def _receive(self, deadline: float) -> Any:
        try:
            if self._pipe.poll(max(0.0, deadline - time.monotonic())):
                return self._pipe.recv()
            self.failure = "stopped at its time limit"
        except (EOFError, OSError):
            self.failure = "its process failed"
        return None


def replay_microseconds(step: Callable[[], object], rounds: int = 15, replays: int = 20) -> float:
    """The median over rounds of the mean time of back-to-back calls."""
    import torch

    samples = []
    for _ in range(rounds + 2):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        for _ in range(replays):
            step()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1000 / replays)
    return float(statistics.median(samples[2:]))


def measure_card() -> dict[str, Any]:
    """The card's name, and the two rates that floors are computed from."""
    import torch

    left, right = torch.randn(2, 8192, 8192, dtype=torch.float16, device="cuda")
    source = torch.randn(1 << 28, device="cuda")
    copy = torch.empty_like(source)
    return {
        "card": torch.cuda.get_device_name(),
        "torch": str(torch.__version__),
        "tflops": round(2 * 8192**3 / replay_microseconds(lambda: left @ right.T, 3, 3) / 1e6),
        "gb_per_s": round(2 * source.nbytes / replay_microseconds(lambda: copy.copy_(source), 5, 5) / 1e3),
    }


def _serve(name: str, precision: str, mode: str, parent: Connection) -> None:
    os.environ.update(TORCHINDUCTOR_FREEZING="1", TORCHINDUCTOR_COMPILE_THREADS="3")
    import torch

    from benchmarks import zoo

    torch.set_num_threads(2)
    torch.set_grad_enabled(False)
    model, inputs = zoo.build(name)

    def bound(module: Any, dtype: torch.dtype) -> Callable[[], torch.Tensor]:
        arguments = [x.to("cuda", dtype if x.is_floating_point() else x.dtype) for x in inputs.values()]
        return lambda: result[0] if isinstance(result := module(*arguments), tuple) else result

    torch.backends.cudnn.allow_tf32 = False
    exact = bound(model.cuda(), torch.float32)()
    torch.backends.cudnn.benchmark = torch.backends.cudnn.allow_tf32 = torch.backends.cuda.matmul.allow_tf32 = True
    dtype = torch.float16 if precision == "fp16" else torch.float32
    step = bound(torch.compile(model.to(dtype).to(memory_format=torch.channels_last), mode=MODES[mode]), dtype)
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(3):
            step()
    torch.cuda.synchronize()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        output = step()
    graph.replay()
    error = float((output.float() - exact).norm() / exact.norm())
    parent.send("ready")
    parent.recv()
    parent.send({"us": round(replay_microseconds(graph.replay), 1), "error": float(f"{error:.2g}")})
