"""Gives types to the tensors that `--from` makes inputs, and keeps the size flags that still apply after a cut.

A tensor's type is the one that importing what lies before it gives. If that part does not import, or a flag sizes the
tensor itself, ONNX's inference and the file's declarations serve.
"""

from __future__ import annotations

import math
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace

import onnx
from onnx import TensorProto, helper

from mlcc.errors import InputError
from mlcc.importer.cutting import cut_model, declarations, defined_in
from mlcc.importer.dimensions import declared_shape
from mlcc.importer.registry import schema_of
from mlcc.importer.structure import canonical_domain, opsets_of
from mlcc.importer.tensors import code_of, type_name
from mlcc.ir import Graph, TensorType
from mlcc.ir import index as ix
from mlcc.options import DimensionRange, Options

Declarations = Mapping[str, onnx.ValueInfoProto]

_MOST_SHAPE_ELEMENTS = 64  # Inference reads the values only of tensors this small.
_INVENTED = "unk__"  # How the names begin that inference gives to the sizes that it cannot work out.
_LIKELY_TYPES = (TensorProto.FLOAT, TensorProto.INT64, TensorProto.INT32, TensorProto.BOOL, TensorProto.UINT8)


def apply_cut(
    model: onnx.ModelProto, options: Options, import_part: Callable[[Options], Graph]
) -> tuple[onnx.ModelProto, Options, list[str]]:
    """The cut model, the options for it, and notices. `import_part` imports the same model with other options."""
    part = cut_model(model, options.from_tensors, options.to_tensors)
    if part is model:
        return model, options, []

    typing = _Typing(model, part, options)
    types = typing.declare(import_part)
    for info in (*part.graph.input, *part.graph.output):
        if info.name in types:
            info.CopyFrom(types[info.name])

    inputs = {info.name for info in part.graph.input}
    dropped = [info for info in model.graph.input if info.name not in inputs]
    dims = {**dict(_sizes_fixed_by_shapes(dropped, options)), **typing.new_dims, **options.dims}
    gone = _size_names([*dropped, *typing.inferred.values()]) - _size_names(part.graph.input)
    dropped_inputs = {info.name for info in dropped}
    dropped_tensors = set(defined_in(model.graph)).difference(defined_in(part.graph))
    remaining = replace(
        options,
        dims={name: sizes for name, sizes in dims.items() if name not in gone},
        shapes={name: shape for name, shape in options.shapes.items() if name not in dropped_inputs},
        bounds={name: bound for name, bound in options.bounds.items() if name not in dropped_tensors},
    )
    return part, remaining, typing.notices


class _Typing:
    def __init__(self, model: onnx.ModelProto, part: onnx.ModelProto, options: Options) -> None:
        self._model, self._part, self._options = model, part, options
        computed = {name for node in model.graph.node for name in node.output}
        names = [name for name in options.from_tensors if name in computed]
        self._known = _infer(cut_model(model, (), names), options) if names else {}
        self.inferred = {name: self._known[name] for name in names}
        self.new_dims: dict[str, DimensionRange] = {}
        self.notices: list[str] = []
        kept = (info for info in part.graph.input if info.name not in computed and info.name not in options.shapes)
        self._kept_sizes = {dim for info in kept for dim in declared_shape(info) or () if isinstance(dim, str)}
        self._labels: dict[ix.Dim, str] = {}

    def declare(self, import_part: Callable[[Options], Graph]) -> dict[str, onnx.ValueInfoProto]:
        imported = self._import([name for name in self.inferred if not self._is_sized_by_flags(name)], import_part)
        return {
            name: self._from_import(name, imported[name]) if name in imported else self._from_inference(name)
            for name in self.inferred
        }

    def _is_sized_by_flags(self, name: str) -> bool:
        own_names = _size_names([self.inferred[name]]) - _size_names(self._model.graph.input)
        return name in self._options.shapes or not own_names.isdisjoint(self._options.dims)

    def _import(self, names: Sequence[str], import_part: Callable[[Options], Graph]) -> dict[str, TensorType]:
        if not names:
            return {}
        options, inputs = self._options, self._model.graph.input
        sizes, input_names = _size_names(inputs), {info.name for info in inputs}
        before = replace(
            options,
            from_tensors=(),
            to_tensors=tuple(names),
            dims={name: given for name, given in options.dims.items() if name in sizes},
            shapes={name: shape for name, shape in options.shapes.items() if name in input_names},
        )
        try:
            return {name: node.type for name, node in import_part(before).outputs.items()}
        except InputError:  # That part is often cut off because it does not import.
            return {}

    def _from_import(self, name: str, tensor: TensorType) -> onnx.ValueInfoProto:
        shape = [self._label(dim, _axis_name(name, axis)) for axis, dim in enumerate(tensor.shape)]
        self.notices.append(f"input {name!r} is taken as {tensor.dtype}[{', '.join(map(str, shape))}]")
        return helper.make_tensor_value_info(name, code_of(tensor.dtype), shape)

    def _label(self, dim: ix.Dim, own_name: str) -> int | str:
        """A run learns sizes from the inputs, so a formula of those that are gone becomes a size of its own."""
        if own_name in self._options.dims:
            return own_name
        if isinstance(dim, int):
            return dim
        if isinstance(size := ix.as_atom(dim), ix.Size) and size.name in self._options.dims:
            return size.name
        if _is_formula_of(str(dim), self._kept_sizes):
            return str(dim)
        if dim not in self._labels:
            low, high = ix.bounds(dim)
            self._labels[dim] = own_name
            self.new_dims[own_name] = DimensionRange(max(low, 0), ix.concrete(dim), high)
        return self._labels[dim]

    def _from_inference(self, name: str) -> onnx.ValueInfoProto:
        info = self.inferred[name]
        if info.type.WhichOneof("value") not in (None, "tensor_type"):
            return info
        code = info.type.tensor_type.elem_type or self._type_for_readers(name)
        declared = declared_shape(info)
        if (given := self._options.shapes.get(name)) is not None:
            if declared is None or len(declared) != len(given):
                return helper.make_tensor_value_info(name, code, None)
            declared = tuple(dim if isinstance(dim, str) else None for dim in declared)  # Numbers may be stale.
        if declared is None:
            return helper.make_tensor_value_info(name, code, None)
        shape = [self._known_label(dim, _axis_name(name, axis)) for axis, dim in enumerate(declared)]
        return helper.make_tensor_value_info(name, code, shape)

    def _known_label(self, dim: int | str | None, own_name: str) -> int | str | None:
        if own_name in self._options.dims:
            return own_name
        is_invented = isinstance(dim, str) and dim.startswith(_INVENTED) and dim not in self._options.dims
        return None if is_invented else dim

    def _type_for_readers(self, name: str) -> int:
        """The element type that a reader ties to that of a known tensor, or else the likeliest that all accept."""
        opsets, known = opsets_of(self._part), {**declarations(self._part.graph), **self._known}
        candidates = list(_LIKELY_TYPES)
        for node in (node for node in self._part.graph.node if name in node.input):
            domain = canonical_domain(node.domain)
            if (schema := schema_of(domain, node.op_type, opsets.get(domain, 1))) is None:
                continue
            formals = {**_formals(node.output, schema.outputs), **_formals(node.input, schema.inputs)}
            own = formals.get(name)
            if own is None:
                continue
            for other, formal in formals.items():
                is_tied = formal.type_str == own.type_str and formal.is_homogeneous and other in known
                if is_tied and (code := known[other].type.tensor_type.elem_type):
                    return int(code)
            candidates = [code for code in candidates if _schema_type(code) in own.types] or candidates
        self.notices.append(f"the file gives {name!r} no element type; it is taken as {type_name(candidates[0])}")
        return candidates[0]


def _formals(
    names: Iterable[str], formals: Sequence[onnx.defs.OpSchema.FormalParameter]
) -> dict[str, onnx.defs.OpSchema.FormalParameter]:
    """The last one may be variadic."""
    return {name: formals[min(place, len(formals) - 1)] for place, name in enumerate(names) if formals}


def _schema_type(code: int) -> str:
    return f"tensor({TensorProto.DataType.Name(code).lower()})"


def _is_formula_of(text: str, sizes: set[str]) -> bool:
    """Whether it has only those names, numbers, and the arithmetic that a dimension's name may spell."""
    return all(word.isdigit() or word in sizes for word in re.findall(r"[^-+*/%() ]+", text))


def _axis_name(tensor: str, axis: int) -> str:
    return f"{tensor}_axis{axis}"


def _infer(head: onnx.ModelProto, options: Options) -> Declarations:
    """What ONNX can tell of the tensors in `head`, at the sizes that the flags fix. It edits `head`."""
    graph = head.graph
    declared, inputs = declarations(graph), {info.name for info in graph.input}
    for position in reversed(range(len(graph.initializer))):  # Without its weights, a model of any size serialises.
        tensor = graph.initializer[position]
        if tensor.data_location == TensorProto.EXTERNAL or math.prod(tensor.dims) > _MOST_SHAPE_ELEMENTS:
            graph.input.extend([] if tensor.name in inputs else [declared[tensor.name]])
            del graph.initializer[position]

    for info in graph.input:
        if info.name in options.shapes:
            code = info.type.tensor_type.elem_type
            info.CopyFrom(helper.make_tensor_value_info(info.name, code, options.shapes[info.name]))
        for dim in info.type.tensor_type.shape.dim:
            if (given := options.dims.get(dim.dim_param)) and given.low == given.high:
                dim.dim_value = given.low
    try:
        return declarations(onnx.shape_inference.infer_shapes(head, data_prop=True).graph)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError, RuntimeError, ValueError):
        return declared


def _size_names(infos: Iterable[onnx.ValueInfoProto]) -> set[str]:
    """The names of dimensions, and the words in those that are formulas."""
    labels = {dim for info in infos for dim in declared_shape(info) or () if isinstance(dim, str)}
    return labels.union(*(re.findall(r"\w+", label) for label in labels))


def _sizes_fixed_by_shapes(
    inputs: Iterable[onnx.ValueInfoProto], options: Options
) -> Iterator[tuple[str, DimensionRange]]:
    for info in inputs:
        for dim, size in zip(declared_shape(info) or (), options.shapes.get(info.name, ()), strict=False):
            if isinstance(dim, str):
                yield dim, DimensionRange(size, size, size)
