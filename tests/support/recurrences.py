"""Small cells for recurrences that are built without the importer."""

import numpy as np

from mlcc.ir import DType, ops
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.ops.recurrence import Cell, Stage
from tests.support.nests import Bench

STEPS, ROWS = ix.size("steps", 0, 20, 1024), ix.size("rows", 0, 2, 9)


def one_stage(dtype):
    """Two gates and two states, like a small LSTM. It has two terms."""
    keep, new, h, c, x, shift = (sc.argument(position, dtype) for position in range(6))
    next_c = sc.call("sigmoid", keep + shift) * c + sc.call("tanh", new + x)
    return Cell((Stage(h, 0, 2),), (sc.call("tanh", next_c), next_c))


def two_stages(dtype):
    """Two gates and one state. The second product needs the first, as in a GRU. It has two terms."""
    reset, new, h, x, shift = (sc.argument(position, dtype) for position in range(5))
    stages = Stage(h, 0, 1), Stage(sc.call("sigmoid", reset + shift) * h, 1, 2)
    return Cell(stages, (sc.call("tanh", new + x) - h * 0.5,))


class Layers(Bench):
    """Recurrences that differ in their number of units, each under knobs of its own."""

    def __init__(self):
        super().__init__()
        self.knobs = {}

    def layer(self, make_cell, dtype, units, backward, *, fed_weights=False, **knobs):
        cell, directions = make_cell(dtype), len(backward)
        self.knobs[units] = knobs

        def small(shape):
            return (self.values(dtype, shape) / np.sqrt(units)).astype(dtype.numpy)

        shape = directions, cell.gates, units, units
        weights = self.computed(dtype, *shape, make=small) if fed_weights else self.constant(small(shape))
        lengths = self.tensor(DType.INT32, ROWS, make=lambda shape: np.resize([3, 2000, 0, -1, 1], shape))
        initial = [self.tensor(dtype, ROWS, directions, units) for _ in range(cell.states)]
        terms = self.computed(dtype, STEPS, ROWS, directions, units), self.weights(dtype, 1, 1, directions, units)
        result = self.add(ops.Recurrence(cell, backward), weights, lengths, *initial, *terms)
        self.keep(f"units{units}", self.call("negate", result))

    def computed(self, dtype, *shape, make=None):
        """An earlier kernel writes it, so the strict emulator sees a read that comes before the wait."""
        return self.squeeze(self.reduce("maximum", self.tensor(dtype, *shape, 2, make=make), [-1]), [-1])
