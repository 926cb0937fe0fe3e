"""What a model may ask for. Each limit is checked before the work that it bounds."""

from __future__ import annotations

from mlcc.errors import ModelError
from mlcc.ir import TensorType
from mlcc.ir import index as ix
from mlcc.ir.types import MAX_STORED_BYTES

OLDEST_OPSET = 7
MAX_EXTENT = 2**31 - 1  # Of one axis: sizes, and positions along an axis, are C ints.
MAX_ELEMENTS = 2**48  # In one tensor, even one that is never stored. Indices stay far from the end of 64 bits.
MAX_BUILT_ELEMENTS = 2**31 - 1  # In a constant that the importer itself has to fill in.
MAX_RANK = 32
MAX_NODES = 200_000  # ONNX nodes, with functions inlined and loops unrolled.
MAX_NESTING = 32  # Subgraphs and function calls inside each other.
MAX_STEPS = 4096  # Of a loop that is unrolled.
MAX_EVALUATED_ELEMENTS = 2**26  # In a tensor that is computed only to learn a shape.


def negative_dims(tensor: TensorType) -> list[ix.Dim]:
    """Those that are negative at the smallest sizes."""
    doubtful = (dim for dim in tensor.shape if not isinstance(dim, int) and ix.bounds(dim)[0] < 0)
    return [dim for dim in doubtful if ix.concrete(dim, lowest_sizes(dim)) < 0]


def lowest_sizes(dim: ix.Dim) -> dict[str, int]:
    return {leaf.name: leaf.low for leaf in ix.leaves(dim) if isinstance(leaf, ix.Size)}


def check_size(tensor: TensorType, most_elements: int = MAX_ELEMENTS) -> None:
    """Refuses a tensor that kernels could not address."""
    if tensor.rank > MAX_RANK:
        raise ModelError("a tensor has too many axes", found=str(tensor.rank), needed=f"at most {MAX_RANK}")

    longest = max(map(ix.upper, tensor.shape), default=0)
    for count, limit, what in (
        (longest, MAX_EXTENT, "elements along one axis"),
        (ix.upper(tensor.elements), most_elements, "elements"),
    ):
        if count > limit:
            raise ModelError(
                "a tensor is too large",
                found=f"{tensor}, with {'' if tensor.is_static else 'up to '}{count:,} {what}",
                needed=f"at most {limit:,} {what}",
                hint="" if tensor.is_static else "lower a --bound, or the maximum of a --dim",
            )


def check_port(name: str, tensor: TensorType) -> None:
    """Refuses an input or an output that no GPU could hold. Whether other tensors are stored is not known yet."""
    if (size := ix.upper(tensor.elements) * tensor.dtype.bytes) > MAX_STORED_BYTES:
        raise ModelError(
            f"{name!r} is too large for a GPU's memory",
            found=f"{tensor}, with {'' if tensor.is_static else 'up to '}{size:,} bytes",
            needed=f"at most {MAX_STORED_BYTES:,} bytes",
            hint="" if tensor.is_static else "lower a --bound, or the maximum of a --dim",
        )


def check_node_count(count: int) -> None:
    """Refuses a graph that would take too long to compile."""
    if count > MAX_NODES:
        found = f"at least {count:,} nodes, with functions inlined and loops unrolled"
        raise ModelError("the model is too large", found=found, needed=f"at most {MAX_NODES:,} nodes")


def check_nesting(depth: int) -> None:
    """Refuses subgraphs and calls that nest too deeply, as a function that calls itself does."""
    if depth > MAX_NESTING:
        needed = f"at most {MAX_NESTING} levels, and no function that calls itself"
        raise ModelError("subgraphs or functions are nested too deeply", needed=needed)


def check_steps(steps: ix.Dim) -> int:
    """The number of times to unroll a loop whose trip count is `steps`."""
    if (most := ix.upper(steps)) > MAX_STEPS:
        raise ModelError("a loop is too long to unroll", found=f"{most:,} steps", needed=f"at most {MAX_STEPS:,}")
    return max(most, 0)
