"""The losses, as graphs. Each is a sum over rows, weighted so that a batch's parts add up to its mean."""

from __future__ import annotations

from mlcc.autodiff.rules import softmax_of
from mlcc.errors import InputError
from mlcc.ir import Builder, DType, Node
from mlcc.ir import index as ix
from mlcc.ir import scalar as sc


def class_axis(scores: ix.Shape, labels: ix.Shape) -> int:
    """The last, as a language model has it, or else the second, as a segmentation has."""
    for axis in (len(scores) - 1, 1):
        if axis >= 1 and ix.product(labels[1:]) == 1 == ix.product(scores[1:axis] + scores[axis + 1 :]):
            return axis
        if axis >= 1 and scores[:axis] + scores[axis + 1 :] == labels:
            return axis
    raise InputError(
        "'labels' does not fit the model's first output",
        found=f"labels of shape {list(labels)} for scores of shape {list(scores)}",
        needed="one class number for each vector of scores",
    )


def cross_entropy(b: Builder, scores: Node, labels: Node) -> Node:
    """Of each label. A negative one is ignored. If the model ends in a softmax, that one's input is used."""
    axis = class_axis(scores.shape, labels.shape)
    if (softmax := softmax_of(scores)) and softmax[1] == (axis,):
        scores = softmax[0]
    scores = b.cast(scores, DType.FLOAT32)
    labels = b.reshape(labels, [1 if other == axis else extent for other, extent in enumerate(scores.shape)])
    classes = b.generate([scores.shape[axis], *[1] * (scores.rank - 1 - axis)], lambda at, *_: sc.index_value(at))

    # Any shift gives the same loss. A whole number passes no gradient, which would only cancel.
    top = b.call("ceil", b.reduce("maximum", scores, [axis]))
    total = b.reduce("add", b.map(lambda x, top: sc.call("exp", x - top), scores, top), [axis])
    own = b.map(lambda x, number, label: sc.where(sc.call("equal", number, label), x, 0), scores, classes, labels)

    def loss(total: sc.Scalar, top: sc.Scalar, chosen: sc.Scalar, label: sc.Scalar) -> sc.Scalar:
        return sc.where(label < 0, 0, sc.call("log", total) + (top - chosen))

    return b.map(loss, total, top, b.reduce("add", own, [axis]), labels)


def squared_error(b: Builder, values: Node, labels: Node) -> Node:
    if [x for x in values.shape if x != 1] != [x for x in labels.shape if x != 1]:
        found, needed = f"the shape {list(labels.shape)}", f"{list(values.shape)}"
        raise InputError("'labels' does not fit the model's first output", found=found, needed=needed)
    return b.map(lambda x, y: (x - y) * (x - y), b.cast(values, DType.FLOAT32), b.reshape(labels, values.shape))


def weighted_sum(b: Builder, terms: Node, shares: Node) -> Node:
    """`shares` has a factor for each row."""
    weighted = b.call("multiply", terms, b.unsqueeze(shares, range(1, terms.rank)))
    return b.reshape(b.reduce("add", weighted, range(terms.rank)), ())
