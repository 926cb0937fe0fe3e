"""Builds megakernels, and rearranges their tables."""

import ctypes
from collections import Counter
from dataclasses import replace

from mlcc.ir import interpret
from mlcc.options import Options, Precision
from tests.support import execution
from tests.support.backends import lower_for
from tests.support.decoders import Layers
from tests.support.execution import backend_for, load_executable, relative_error, run_model


def with_multiprocessors(backend, count):
    return replace(backend, architecture=replace(backend.architecture, multiprocessors=count))


def small_backend(name="sm_90"):
    """On the emulator, few multiprocessors: that is quicker, and gives tasks several tiles."""
    return backend_for(name) if execution.gpu_target else with_multiprocessors(backend_for(name), 12)


def encoder(tokens=80, width=128, heads=2, layers=2):
    """A transformer whose first GEMM reads the input, and whose last reads an output, through tensor maps."""
    m = Layers()
    b, x = m.b, m.input(tokens, width)
    for _ in range(layers):
        projected = m.linear(x, 3 * width)
        parts = (b.slice(projected, -1, start * width, width) for start in range(3))
        q, k, v = (b.move_axis(b.reshape(part, (1, tokens, heads, width // heads)), 1, 2) for part in parts)
        mixed = b.reshape(b.move_axis(m.attend(q, k, v), 1, 2), (tokens, width))
        x = m.layer_norm(b.call("add", x, m.linear(mixed, width)))
    return b.finish({"hidden": x, "logits": m.linear(x, 40)})


def lower_megakernel(graph, backend, precision=Precision.FP16, level=1, choose=None):
    return lower_for(graph, Options(precision, level, megakernel=True), backend, choose=choose)


def load_megakernel(program, backend, megakernel=None, **settings):
    """`megakernel` takes the place of the program's own."""
    return load_executable(replace(program, megakernel=megakernel or program.megakernel), backend, **settings)


def shuffle(model, seed):
    """Seeds the order in which the emulator runs warps."""
    if model.is_emulated:
        model._library.emulator_function("set_seed")(ctypes.c_uint64(seed))


def worst_error(model, graph, feeds):
    found = run_model(model, feeds)
    return max(relative_error(found[name], expected) for name, expected in interpret(graph, feeds).items())


def most_eager(megakernel, *, backwards=False):
    """The same tasks in one queue, each as early as its waits allow, so that any missing wait shows."""
    waits, missing = {}, Counter(task.signal for task in megakernel.tasks)
    earlier = ()
    for task in megakernel.tasks:
        waits[task], earlier = (earlier + task.waits, ()) if task.tiles else (None, earlier + task.waits)
    pending = [task for task in megakernel.tasks if task.tiles]
    pending.sort(key=lambda task: (-task.launch, task.tiles.start * (-1 if backwards else 1)))
    order = []
    while pending:
        task = next(task for task in pending if not any(missing[counter] for counter in waits[task]))
        pending.remove(task)
        missing[task.signal] -= 1
        order.append(task)
    # The last queue stays as it was, since the number of queues is in the generated code.
    return replace(megakernel, tasks=tuple(replace(task, queue=megakernel.queues - 1) for task in order))
