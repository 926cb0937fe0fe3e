"""Random products, and graphs around them."""

import numpy as np

from mlcc.ir import ops
from mlcc.ir.ops import Window
from mlcc.passes.mutation import moves
from mlcc.passes.mutation.products import Product
from tests.support.passes import Case


def conv_product(shape, filters=8, taps=3, stride=1, dilation=1):
    """With a bias, and the padding that keeps the size."""
    pad = taps // 2 * dilation
    windows = (Window(taps, stride, dilation, pad, pad),) * (len(shape) - 2)
    return Product(ops.Conv(windows), (shape, (filters, *[taps] * len(windows), shape[-1]), (filters,)))


def random_conv(rng):
    def pick(*options):
        return options[rng.integers(len(options))]

    rank = pick(1, 2, 2, 2, 3)
    windows, image = [], []
    for _ in range(rank):
        taps, dilation = pick(1, 2, 3, 3, 3, 5 - rank), pick(1, 1, 2, 2, 3, 4)
        reach = (taps - 1) * dilation
        pads = pick((reach // 2, reach - reach // 2), (0, 0), tuple(rng.integers(0, reach + 3, 2).tolist()))
        windows.append(Window(taps, pick(1, 1, 1, 2, 3), dilation, *pads))
        image.append(max(reach + 1 - sum(pads), 1) + int(rng.integers(0, pick(3, 30 // rank, 30 // rank))))
    groups, channels = pick((1, 1), (1, 3), (1, 8), (1, 9), (2, 4), (3, 1))
    filters = groups * pick(1, 2, 3)
    shapes = [
        (pick(1, 1, 2, 3, 4, 5), *image, groups * channels),
        (filters, *(window.taps for window in windows), channels),
    ]
    return Product(ops.Conv(tuple(windows), groups), (*shapes, *pick([], [(filters,)])))


def random_matmul(rng):
    batch = rng.integers(1, 6, rng.integers(3)).tolist()
    rows, depth, columns = rng.integers(1, 14, 3).tolist()
    left, right = ([extent if rng.random() < 0.7 else 1 for extent in batch] for _ in range(2))
    return Product(ops.MatMul(), ((*left, rows, depth), (*right, depth, columns)))


def random_product(seed):
    rng = np.random.default_rng(seed)
    return random_matmul(rng) if seed % 4 == 0 else random_conv(rng)


def layer(case, product, name="layer", x=None, constant=True):
    """The product on `x` or a new input."""
    case.origins = (name,)
    first = x or case.fed(*product.shapes[0])
    return case.add(
        product.op, first, *((case.weight if constant else case.fed)(*shape) for shape in product.shapes[1:])
    )


def graph_of(product, constant=True):
    """`(graph, feeds)`."""
    case = Case()
    return case.graph(layer(case, product, constant=constant)), case.feeds


def by_name(graph, effort=1):
    return {move.name: move for move in moves(graph, effort=effort)}
