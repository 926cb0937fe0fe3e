"""Gives each input a type, from the file's declaration and the user's `--dim` and `--shape`."""

from __future__ import annotations

import ast
import operator
import shlex
from collections.abc import Callable, Mapping, Sequence

import onnx

from mlcc.errors import InputError, ModelError
from mlcc.importer.tensors import dtype_of, type_name
from mlcc.ir import DType, TensorType
from mlcc.ir import index as ix
from mlcc.ir.index import Dim
from mlcc.options import Options

Declared = tuple[int | str | None, ...]  # For each axis a size, a name, or nothing.

_ARITHMETIC: dict[type, Callable[[Dim, Dim], Dim]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}
# Decoders exported for onnxruntime name the length of the mask without saying what it is the sum of.
_CONVENTIONS = {"total_sequence_length": "past_sequence_length + sequence_length"}
_LONGEST_FORMULA = 200


def declared_shape(value: onnx.ValueInfoProto) -> Declared | None:
    """None if not even the rank is declared."""
    if not value.type.tensor_type.HasField("shape"):
        return None
    return tuple(
        dim.dim_value if dim.HasField("dim_value") and dim.dim_value >= 0 else _name_of(str(dim.dim_param))
        for dim in value.type.tensor_type.shape.dim
    )


def spell_type(value: onnx.ValueInfoProto) -> str:
    """The declaration as text, such as `int64[batch, 128]`."""
    if (kind := value.type.WhichOneof("value")) != "tensor_type":
        return (kind or "unknown").removesuffix("_type")
    shape = declared_shape(value)
    dims = "..." if shape is None else ", ".join("?" if dim is None else str(dim) for dim in shape)
    return f"{type_name(value.type.tensor_type.elem_type)}[{dims}]"


def input_types(
    inputs: Sequence[onnx.ValueInfoProto],
    options: Options,
    known: Mapping[str, tuple[int, ...]],
    meanings: Mapping[str, Dim] | None = None,
) -> tuple[dict[str, TensorType], list[str]]:
    """The type of each input, and notices about what was assumed.

    `known` has the shapes of the inputs with values, and `meanings` overrules what some names of axes spell.
    """
    declared = {info.name: info for info in inputs}
    for info in inputs:
        if info.type.WhichOneof("value") != "tensor_type":
            raise ModelError(f"input {info.name!r} is not a dense tensor", found=spell_type(info))
    for name in options.shapes:
        if name not in declared:
            raise InputError(f"--shape names {name!r}, which is not an input", needed=f"one of {list(declared)}")
    sizes = _Sizes({name: declared_shape(info) or () for name, info in declared.items()}, options)
    for name, shape in options.shapes.items():
        sizes.fix(declared[name], shape)
    for label, meaning in (meanings or {}).items():
        sizes.overrule(label, meaning)
    fixed = {**known, **options.shapes}
    shapes: dict[str, Sequence[Dim | None] | None] = {}
    for name, info in declared.items():
        shapes[name] = tuple(fixed[name]) if name in fixed else sizes.resolve(info)
    if unresolved := [declared[name] for name, dims in shapes.items() if dims is None or None in dims]:
        raise sizes.missing(unresolved)
    types = {
        name: TensorType(_input_dtype(declared[name]), tuple(dim for dim in dims or () if dim is not None))
        for name, dims in shapes.items()
    }
    _check_sizes(types)
    return types, list(dict.fromkeys(sizes.notices))


def formula_labels(inputs: Sequence[onnx.ValueInfoProto], options: Options) -> list[str]:
    """The names of axes that are read as arithmetic."""
    labels = dict.fromkeys(dim for info in inputs for dim in declared_shape(info) or () if isinstance(dim, str))
    return [label for label in labels if label not in options.dims and _formula(label, labels)]


def open_labels(inputs: Sequence[onnx.ValueInfoProto], options: Options) -> list[str]:
    """The names of sizes that need a `--dim`, and have none."""
    shapes = {info.name: declared_shape(info) or () for info in inputs}
    given = {dim for name in options.shapes for dim in shapes.get(name, ())}
    sizes = _Sizes(shapes, options)
    return [label for shape in shapes.values() for label in sizes.unknown(shape) if label not in given]


def _input_dtype(value: onnx.ValueInfoProto) -> DType:
    try:
        return dtype_of(value.type.tensor_type.elem_type)
    except ModelError as error:
        raise ModelError(f"input {value.name!r}: {error.message}", needed=error.needed) from error


class _Sizes:
    """The values of named dimensions."""

    def __init__(self, shapes: Mapping[str, Declared], options: Options) -> None:
        self.notices: list[str] = []
        labels = dict.fromkeys(dim for shape in shapes.values() for dim in shape if isinstance(dim, str))
        self._formulas = {
            label: formula for label in labels if label not in options.dims and (formula := _formula(label, labels))
        }
        self._batches = {shape[0] for shape in shapes.values() if _leads_with_batch(shape)}
        self._given = options.dims
        in_formulas = [name for formula in self._formulas.values() for name in _names_in(formula)]
        names = list(dict.fromkeys([*labels, *in_formulas]))
        self._values: dict[str, Dim] = {}
        for name, given in options.dims.items():
            if name not in names:
                needed = f"one of {names}" if names else "no --dim: the inputs have no named dimensions"
                raise InputError(f"--dim names {name!r}, which is not a dimension of any input", needed=needed)
            if not 0 <= given.low <= given.usual <= given.high:
                raise InputError(f"the range of --dim {name!r} is out of order", needed="0 <= min <= usual <= max")
            self._values[name] = ix.size(name, given.low, given.usual, given.high)

    def fix(self, value: onnx.ValueInfoProto, shape: Sequence[int]) -> None:
        """Checks a `--shape`, and gives its sizes to the names that it covers."""
        declared = declared_shape(value)
        if declared is None:
            declared = (None,) * len(shape)
        pairs = list(zip(declared, shape, strict=False))
        if len(declared) != len(shape) or any(
            size < 0 or (isinstance(dim, int) and dim != size) for dim, size in pairs
        ):
            raise InputError(
                f"--shape does not fit input {value.name!r}", found=str(list(shape)), needed=spell_type(value)
            )
        for dim, size in pairs:
            if isinstance(dim, str) and self._values.setdefault(dim, size) != size and dim in self._given:
                raise InputError(f"--shape of {value.name!r} makes {dim!r} {size}, but --dim says otherwise")

    def overrule(self, label: str, meaning: Dim) -> None:
        if self._value(label) != meaning:
            self.notices.append(f"the axis named {label!r} is taken as {meaning}, which is what the graph needs")
        self._values[label] = meaning

    def resolve(self, value: onnx.ValueInfoProto) -> list[Dim | None] | None:
        """The input's shape, with None where no size is known."""
        if (declared := declared_shape(value)) is None:
            return None
        shape = [self._value(dim) if isinstance(dim, str) else dim for dim in declared]
        if _leads_with_batch(declared) and declared[0] is None:
            self.notices.append(f"the batch dimension of {value.name!r} is taken as 1; set it with --shape")
            shape[0] = 1
        return shape

    def unknown(self, shape: Declared) -> list[str]:
        """The names that the shape needs a value for."""
        labels = (dim for dim in shape if isinstance(dim, str))
        parts = (_names_in(self._formulas[label]) if label in self._formulas else [label] for label in labels)
        return [name for names in parts for name in names if self._value(name) is None]

    def missing(self, inputs: Sequence[onnx.ValueInfoProto]) -> ModelError:
        """The error that shows the flags to add."""
        names: dict[str, None] = {}
        flags = []
        for info in inputs:
            declared = declared_shape(info)
            if declared is None or None in declared[_leads_with_batch(declared) :]:
                example = "x".join(str(dim) if isinstance(dim, int) else "N" for dim in declared or "NN")
                flags.append(f"--shape {shlex.quote(f'{info.name}={example}')}")
                continue
            names.update(dict.fromkeys(self.unknown(declared)))
        flags += [f"--dim {shlex.quote(f'{name}=N')}" for name in names]
        return ModelError(
            f"input {inputs[0].name!r} has no fixed size",
            found=", ".join(f"{info.name!r} is {spell_type(info)}" for info in inputs[:4]),
            needed=f"a number, or min:usual:max, for {' and '.join(map(repr, names))}" if names else "a whole shape",
            hint="add " + " ".join(flags),
        )

    def _value(self, name: str) -> Dim | None:
        if name not in self._values and name in self._formulas:
            return self._evaluate(self._formulas[name])
        if name not in self._values and name in self._batches:
            flag = shlex.quote(f"{name}=N")
            self.notices.append(f"the batch dimension {name!r} is taken as 1; set it with --dim {flag}")
            self._values[name] = 1
        return self._values.get(name)

    def _evaluate(self, formula: ast.expr) -> Dim | None:
        match formula:
            case ast.Constant(value=int(number)):
                return number
            case ast.Name():
                return self._value(formula.id)
            case ast.BinOp():
                left, right = self._evaluate(formula.left), self._evaluate(formula.right)
                return None if left is None or right is None else _ARITHMETIC[type(formula.op)](left, right)
        return None


def _name_of(text: str) -> str | None:
    return None if text in ("", "?", "-1", "None") else text


def _leads_with_batch(shape: Declared) -> bool:
    """Whether the first axis is open, and neither the rank nor its name says that it is something else."""
    if not shape or isinstance(shape[0], int):
        return False
    name = (shape[0] or "").lower()
    return "batch" in name or (len(shape) > 1 and not any(word in name for word in ("seq", "len", "time")))


def _formula(label: str, labels: Mapping[str, None]) -> ast.expr | None:
    """The arithmetic that a dimension's name spells, such as `past + seq`."""
    text = _CONVENTIONS.get(label, label)
    try:
        tree = ast.parse(text[:_LONGEST_FORMULA].strip(), mode="eval").body
    except (SyntaxError, ValueError):
        return None
    if len(text) > _LONGEST_FORMULA or not isinstance(tree, ast.BinOp) or not _is_arithmetic(tree):
        return None
    names = _names_in(tree)
    # A name such as `batch-size` is a subtraction only if the file also has its parts.
    needs_parts = label in _CONVENTIONS or ("-" in label and " " not in label)
    return None if not names or (needs_parts and not all(name in labels for name in names)) else tree


def _is_arithmetic(tree: ast.expr) -> bool:
    if isinstance(tree, ast.BinOp):
        zero = isinstance(tree.right, ast.Constant) and tree.right.value == 0
        return type(tree.op) in _ARITHMETIC and not zero and _is_arithmetic(tree.left) and _is_arithmetic(tree.right)
    return isinstance(tree, ast.Name) or (isinstance(tree, ast.Constant) and type(tree.value) is int)


def _names_in(formula: ast.expr) -> list[str]:
    return [term.id for term in ast.walk(formula) if isinstance(term, ast.Name)]


def _check_sizes(types: Mapping[str, TensorType]) -> None:
    """A run learns each variable size from an input's shape, so it must be a dimension by itself."""
    bare = {ix.as_atom(dim) for tensor in types.values() for dim in tensor.shape}
    for name, tensor in types.items():
        if any(ix.bounds(dim)[1] < 0 for dim in tensor.shape):
            raise InputError(f"input {name!r} gets a negative size", found=str(tensor))
        for leaf in (leaf for dim in tensor.shape for leaf in ix.leaves(dim)):
            if leaf not in bare:
                message = f"{str(leaf)!r} cannot vary, because no input has it as a whole dimension"
                raise InputError(message, found=f"{name!r} is {tensor}", hint="fix it, or give --dim the whole formula")
