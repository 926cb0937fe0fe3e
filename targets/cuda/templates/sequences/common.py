"""What this family's templates share. Their algorithms are in the headers; this spells out the elements."""

from __future__ import annotations

from collections.abc import Mapping, Sequence

from mlcc.ir import index as ix
from mlcc.ir import scalar as sc
from mlcc.ir.evaluate import Sizes
from mlcc.ir.primitives import identity_of
from mlcc.ir.strided import stride_along
from mlcc.ir.types import DType
from mlcc.problems import SequenceProblem, extent_of
from mlcc.targets.common.emitter import spell_literal
from mlcc.targets.cuda.codegen import source
from mlcc.targets.cuda.codegen.emitter import Emitter, index_method
from mlcc.targets.cuda.kernel import CudaKernel


def element_method(problem: SequenceProblem, name: str, value: sc.Scalar, along: str = "source") -> str:
    emitter = Emitter(problem)
    result = emitter.value(value)
    signature = f"{source.C_TYPES[value.dtype]} {name}(const Parameters& p, int row, int {along})"
    return source.method(signature, [*emitter.lines, f"return {result};"])


def sequence_kernel(
    problem: SequenceProblem,
    name: str,
    constants: Mapping[str, int | bool],
    more: Sequence[str],
    *,
    blocks: ix.Dim,
    shared_bytes: int,
) -> CudaKernel:
    """An instance of the class template `name`, whose `Body` has the constants, the elements, and `more`."""
    emitter = Emitter(problem)
    emitter.bind(problem.result, "result")
    emitter.stores(problem.stores)

    extents = {"rows": problem.row, "sources": problem.source, "columns": problem.column}
    result_type = source.C_TYPES[problem.result.dtype]
    members = [
        *source.constants(constants),
        f"using Value = {source.C_TYPES[problem.term.dtype]};",
        *(index_method(problem, name, extent_of(variable)) for name, variable in extents.items()),
        element_method(problem, "term", problem.term),
        source.method(f"void store(const Parameters& p, int row, int column, {result_type} result)", emitter.lines),
    ]
    return CudaKernel(
        problem=problem,
        header=f"sequences/{name.lower()}.cuh",
        definitions=[source.struct("Body", [*members, *more]), f"using Kernel = {name}<Body>;"],
        blocks=blocks,
        threads=constants["THREADS"],
        shared_bytes=shared_bytes,
    )


def combining(combine: str, dtype: DType) -> list[str]:
    """The members of a `Body` whose terms are combined."""
    identity = spell_literal(identity_of(combine, dtype), dtype)
    return [f"using Combine = {combine.capitalize()};", source.method("Value identity()", [f"return {identity};"])]


def counts(problem: SequenceProblem, sizes: Sizes) -> tuple[int, int, int]:
    """Rows, sources and columns."""
    variables = problem.row, problem.source, problem.column
    rows, sources, columns = (ix.concrete(extent_of(variable), sizes) for variable in variables)
    return rows, sources, columns


def columns_are_adjacent(problem: SequenceProblem) -> bool:
    along = stride_along(problem.stores[0].offset, problem.column)
    return problem.row == 0 or (along is not None and along[1] == 1)
