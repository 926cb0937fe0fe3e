"""Small cells for recurrences that are built without the importer."""

from mlcc.ir import scalar as sc
from mlcc.ir.ops.recurrence import Cell, Stage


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
