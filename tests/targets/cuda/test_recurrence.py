"""The persistent recurrent kernel against the interpreter, which the importer's tests hold to onnxruntime."""

import numpy as np

from mlcc.ir import DType, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.ops.recurrence import Cell, Stage
from tests.support.nests import Bench

HALF, SINGLE, DOUBLE = DType.FLOAT16, DType.FLOAT32, DType.FLOAT64
STEPS, ROWS = ix.size("steps", 0, 20, 1024), ix.size("rows", 0, 2, 9)


def one_stage(dtype):
    """Two gates and two states, like a small LSTM."""
    keep, new, h, c, x, shift = (sc.argument(position, dtype) for position in range(6))
    next_c = sc.call("sigmoid", keep + shift) * c + sc.call("tanh", new + x)
    return Cell((Stage(h, 0, 2),), (sc.call("tanh", next_c), next_c))


def two_stages(dtype):
    """The second product needs the first, as in a GRU."""
    reset, new, h, x, shift = (sc.argument(position, dtype) for position in range(5))
    stages = Stage(h, 0, 1), Stage(sc.call("sigmoid", reset + shift) * h, 1, 2)
    return Cell(stages, (sc.call("tanh", new + x) - h * 0.5,))


class Layers(Bench):
    """Recurrences that differ in their number of units, each under the knobs that it names."""

    def __init__(self):
        super().__init__()
        self.knobs = {}

    def layer(self, make_cell, dtype, units, backward, *, rows=ROWS, steps=STEPS, fed_weights=False, knobs):
        cell, directions = make_cell(dtype), len(backward)
        self.knobs[units] = knobs

        def small(shape):
            return (self.values(dtype, shape) / np.sqrt(units)).astype(dtype.numpy)

        shape = directions, cell.gates, units, units
        weights = self.tensor(dtype, *shape, make=small) if fed_weights else self.constant(small(shape))
        lengths = self.tensor(DType.INT32, rows, make=lambda shape: np.resize([3, 2000, 0, -1, 1], shape))
        if rows == 1:
            lengths = self.generate((1,), lambda _: sc.index_value(steps))
        initial = [self.tensor(dtype, rows, directions, units) for _ in range(cell.states)]

        # The kernel before writes this term, and the recurrence may not read it early.
        x = self.reduce("add", self.tensor(dtype, steps, rows, directions, units, 2), [-1])
        terms = self.squeeze(x, [-1]), self.weights(dtype, 1, 1, directions, units)
        result = self.add(ops.Recurrence(cell, backward), weights, lengths, *initial, *terms)
        self.keep(f"units{units}", self.call("negate", result))

    def choose(self, problem, schedules):
        if schedules[0].template != "recurrence":
            return schedules[0]
        wanted = self.knobs[ix.upper(problem.unit) + 1]
        return min(schedules, key=lambda schedule: sum(schedule.knobs[name] != wanted[name] for name in wanted))

    def check_knobs(self, program):
        launches = [launch.usual for launch in program.launches if launch.usual.schedule.template == "recurrence"]
        assert len(launches) == len(self.knobs)
        for launch in launches:
            assert self.knobs[ix.upper(launch.code.problem.unit) + 1].items() <= launch.schedule.knobs.items()


def test_every_way_to_divide_the_work():
    b = Layers()
    b.layer(one_stage, SINGLE, 61, (False, True), knobs={"split_n": 8, "team": 8, "rows": 2})
    b.layer(two_stages, HALF, 40, (True,), knobs={"split_n": 4, "team": 16, "rows": 4, "held": 0})
    b.layer(two_stages, DOUBLE, 35, (False, True), fed_weights=True, knobs={"split_n": 2, "team": 4, "rows": 4})
    b.layer(one_stage, DType.BFLOAT16, 3, (True,), knobs={"split_n": 1, "team": 1, "rows": 1})
    b.layer(two_stages, SINGLE, 18, (False,), knobs={"split_n": 1, "team": 8, "rows": 8})
    b.check(b.choose, [{"steps": steps, "rows": rows} for steps, rows in ((6, 5), (1, 1), (0, 2), (3, 0))])
