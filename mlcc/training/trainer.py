"""A compiled training step, with the weights and the optimiser's state that it keeps."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Iterable, Mapping
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, Self

import numpy as np
from onnx import numpy_helper

from mlcc.building import read_model
from mlcc.compiler import for_each_device, lower, shard
from mlcc.description import Json
from mlcc.description.manifest import make_manifest
from mlcc.description.sharding import describe_sharding
from mlcc.errors import CheckError, InputError
from mlcc.flags import Flags, parse_options, parse_paths
from mlcc.importer import describe, files
from mlcc.ir import Array, Graph
from mlcc.library import Member, write_members
from mlcc.options import Options, Precision, Vetting
from mlcc.quantiser.writing import save
from mlcc.runtime import Model, load
from mlcc.runtime.gpu import count_gpus
from mlcc.runtime.ranks.environment import is_first_rank, launched_rank
from mlcc.schedules.database import Database
from mlcc.targets.backend import Backend, find_backend
from mlcc.training import data, step
from mlcc.training.settings import CROSS_ENTROPY, MSE, Settings

log = logging.getLogger("mlcc")


class Trainer:
    """Trains an ONNX file a batch at a time. Each run of its library is a whole step, or one micro-batch of that."""

    def __init__(
        self,
        path: str | os.PathLike[str],
        example: Mapping[str, Any],
        target: str = "cpu",
        precision: str | None = None,
        *,
        wrt: Iterable[str] = (),
        level: int = 1,
        plugins: Iterable[str | os.PathLike[str]] = (),
        seed: int = 0,
        memory: int | str | None = None,
        devices: int = 1,
        split: str = "auto",
        folder: str | os.PathLike[str] | None = None,
        **settings: Any,
    ) -> None:
        """`example` is any data, whose rows give the shapes. The other keywords are the fields of `Settings`.

        A `folder` keeps the step's build, for `mlcc inspect` or for a C program.
        """
        self.settings, self._path, self._seed = Settings(**settings), Path(path), seed
        backend, rows = find_backend(target), self.settings.rows
        inputs = list(describe(self._path, plugins=parse_paths(plugins)).inputs)
        self._ports = {name: name for name in inputs}  # By the data's name.
        if self.settings.loss in (CROSS_ENTROPY, MSE):
            self._ports[data.LABELS] = step.LABELS
        shapes = {name: (rows, *x.shape[1:]) for name, x in data.checked_arrays(example, self._ports).items()}

        flags = Flags(level=level, plugins=plugins, memory=memory, devices=devices, split=split)
        options = parse_options(precision or backend.default_precision, flags)
        globs = (wrt,) if isinstance(wrt, str) else tuple(wrt)
        model = read_model(self._path, replace(options, shapes={x: shapes[x] for x in inputs}, wrt=globs, trains=True))
        self._scales_loss = options.precision is Precision.FP16
        built = step.training_step(model, self.settings, shapes.get(data.LABELS, ()), scales_loss=self._scales_loss)

        self._types = {name: built.graph.inputs[port].type for name, port in self._ports.items()}
        self._classes, self._dtypes = (
            built.classes,
            {x: y.dtype for x, y in {**model.weights, **model.statistics}.items()},
        )
        self.check(example)
        options = replace(options, state=(step.STATE_PATTERN,), trains=True)
        with TemporaryDirectory(prefix="mlcc-") as scratch:
            kept = folder if folder is not None and is_first_rank() else Path(scratch, "step")
            self.manifest, self._model = _compiled(built.graph, options, backend, Path(kept))
        self._context = self._model.context()
        self._context.state.write(built.initial)
        self.steps = 0

    def check(self, batch: Mapping[str, Any]) -> dict[str, Array]:
        """The arrays that a step would use, in the model's types."""
        arrays = data.checked_arrays(batch, self._ports)
        arrays = {
            name: data.converted(name, arrays[name], x.dtype.numpy, x.shape[1:]) for name, x in self._types.items()
        }
        if self._classes is not None:
            data.check_classes(arrays[data.LABELS], self._classes)
        return arrays

    def step(self, batch: Mapping[str, Any], rate: float | None = None) -> float:
        """Updates the weights once, from up to `settings.batch` rows, and returns their loss before that.

        A loss or a gradient that is not finite is a `CheckError`, and changes nothing.
        """
        arrays, rows = self.check(batch), self.settings.rows
        if (count := len(next(iter(arrays.values())))) > self.settings.batch:
            raise InputError(f"the batch has {count} rows", needed=f"at most {self.settings.batch}")
        self._context.seed(self._seed * 2**32 + self.steps)

        loss, share = 0.0, 1 / max(self._terms(arrays, count), 1)
        for first in range(0, count, rows):
            chosen = np.arange(first, first + rows)  # Rows past the end repeat earlier ones, and count for nothing.
            feeds = {self._ports[name]: array[chosen % count] for name, array in arrays.items()} | {
                step.SHARES: np.where(chosen < count, share, 0).astype(np.float32),
                step.RATE: np.array(self.settings.rate if rate is None else rate, np.float32),
                step.IS_LAST: np.array(first + rows >= count),
            }
            part, norm = map(float, self._context.run([step.LOSS, step.NORM], feeds))
            loss += part

        if not math.isfinite(loss) or not (math.isfinite(norm) or self._scales_loss):
            what = f"the loss is {loss}" if not math.isfinite(loss) else "a gradient is not finite"
            raise CheckError(f"{what} in step {self.steps + 1}", hint="lower --rate, or add --clip")
        self.steps += 1
        return loss

    def _terms(self, arrays: Mapping[str, Array], rows: int) -> int:
        """What the loss is a mean of."""
        if self.settings.loss == CROSS_ENTROPY:
            return int(np.count_nonzero(arrays[data.LABELS] >= 0))
        return arrays[data.LABELS].size if self.settings.loss == MSE else rows

    def state(self) -> dict[str, Array]:
        """The weights, the optimiser's moments and the counts, as of the last whole step."""
        state = {name.removeprefix(step.STATE): array for name, array in self._context.state.read().items()}
        return {name: array for name, array in state.items() if not name.startswith(step.SUM)}

    def restore(self, state: Mapping[str, Array]) -> None:
        """From what `state` gave, for the same model and optimiser."""
        self._context.reset()
        self._context.state.write({step.STATE + name: array for name, array in state.items()})
        self.steps = int(state[step.BATCHES])

    def weights(self) -> dict[str, Array]:
        """The initializers that training changes."""
        state = self.state()
        return {name: state[step.WEIGHT + name].astype(dtype) for name, dtype in self._dtypes.items()}

    def save(self, output: str | os.PathLike[str]) -> None:
        """Writes the original file with those."""
        model, weights = files.read_model(self._path), self.weights()
        for tensor in model.graph.initializer:
            if tensor.name in weights:
                tensor.CopyFrom(numpy_helper.from_array(weights[tensor.name], tensor.name))
        if is_first_rank():
            save(model, self._path.parent, Path(output))

    def agreed(self, value: bool) -> bool:
        """As `Model.agreed`."""
        return self._model.agreed(value)

    def close(self) -> None:
        self._model.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


def _compiled(graph: Graph, options: Options, backend: Backend, folder: Path) -> tuple[Json, Model]:
    is_native = backend.is_host or count_gpus() >= (options.devices if launched_rank() is None else 1)
    database, vet = Database.load(backend), Vetting.ALL if is_native else Vetting.NONE
    log.info("optimising %d nodes for %s", graph.operation_count, backend.target)
    sharding = shard(graph, options, backend)

    def member(share: Graph) -> Member:
        program = lower(share, options, database, vet=vet)
        manifest = make_manifest(graph, program, options, backend) | describe_sharding(sharding, program.plan.rank)
        return Member(program, backend, manifest)

    manifest = write_members(folder, "step", for_each_device(member, graph, sharding), link=is_native)
    if not is_native:
        log.warning("using the emulator, since there are too few GPUs; -t cpu is far faster")
    return manifest, load(folder, emulate=not is_native, build=backend.build_emulated)
