"""What `model.cpp` says of CUDA kernels: their blocks, their grids, their tensor maps and what they prefetch."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from mlcc.errors import InternalError
from mlcc.plan.kernels import Plan
from mlcc.targets.common.source import block, braced
from mlcc.targets.cuda.codegen.parameters import KernelSignature
from mlcc.targets.cuda.host.prefetch import plan_prefetches
from mlcc.targets.cuda.kernel import CudaKernel, TensorMap
from mlcc.targets.executable import Launch
from mlcc.targets.gpus import Target
from mlcc.targets.host.model_source import BaseModelSource
from mlcc.targets.host.tables import table
from mlcc.targets.spelling import c_string
from mlcc.targets.weights import WeightWriter


@dataclass(frozen=True)
class LibraryKernel:
    """A distinct kernel of the library, with what the runtime's `KernelInfo` says of it."""

    symbol: str
    source: str
    threads: int
    shared_bytes: int
    cluster: int
    signature: KernelSignature

    @property
    def path(self) -> str:
        return f"src/kernels/{self.symbol}.cu"

    def row(self) -> str:
        block_shape = self.threads, self.shared_bytes, self.cluster
        return braced([c_string(self.symbol), *block_shape, braced(self.signature.layout())])


def name_kernels(launches: Sequence[Launch[CudaKernel]]) -> dict[str, LibraryKernel]:
    """The distinct kernels by digest, each named after its first use."""
    kernels: dict[str, LibraryKernel] = {}
    for launch in launches:
        codes = [variant.code for variant in launch.variants]
        for code in (*codes, *(code.on_any_grid for code in codes if code.on_any_grid)):
            block_shape = code.threads, code.shared_bytes, code.cluster
            known = kernels.get(code.digest)
            if known is None:
                symbol = code.symbol(launch.kernel.name)
                kernels[code.digest] = LibraryKernel(symbol, code.source(symbol), *block_shape, code.signature)
            elif (known.threads, known.shared_bytes, known.cluster) != block_shape:
                raise InternalError(f"kernel {known.symbol} is launched with two different kinds of block")
    return kernels


class ModelSource(BaseModelSource[CudaKernel]):
    launch_arguments = "Kernel, blocks, order, buffers, sizes, tensor maps."

    def __init__(
        self,
        plan: Plan,
        launches: Sequence[Launch[CudaKernel]],
        kernels: Mapping[str, LibraryKernel],
        weights: WeightWriter,
        target: Target,
    ) -> None:
        self._kernels, self._target = kernels, target
        self.calls_cublas = any(variant.code.product for launch in launches for variant in launch.variants)
        prefetches = plan_prefetches([launch.kernel for launch in launches], target)
        self._prefetches = {early: (launches[later], slot) for early, (later, slot) in prefetches.items()}
        super().__init__(plan, launches, weights)

    def _kernel_tables(self) -> Iterator[str]:
        kernels = self._kernels.values()
        yield block("enum Kernel", (f"k_{kernel.symbol}," for kernel in kernels), ";")
        columns = "// Symbol, threads, bytes of shared memory, blocks in a cluster, offsets of the parameters.\n"
        yield columns + table("KernelInfo", "kernels", [kernel.row() for kernel in kernels])
        for name, writer in (("weight_pieces", self.weights), ("host_weight_pieces", self.host_weights)):
            yield table("WeightPiece", name, [braced([piece.start, len(piece)]) for piece in writer.pieces()])

    def _own_fields(self) -> Mapping[str, object]:
        target = self._target
        return {
            "capability": target.capability,
            "exact_capability": str(target.nvcc_architecture.endswith("a")).lower(),
            "dependent_launch": str(target.has_dependent_launch).lower(),
            "kernel_count": len(self._kernels),
            "kernels": "kernels",
            "megakernel": self._megakernel(),
            "weight_pieces": "weight_pieces",
            "calls_cublas": str(self.calls_cublas).lower(),
            "host_weight_pieces": "host_weight_pieces",
            "host_weights_bytes": self.host_weights.bytes,
            "host_arena_bytes": self._plan.host_arena.bytes,
        }

    def _megakernel(self) -> str:
        return "nullptr"

    def _before_launch(self, position: int) -> Iterator[str]:
        if position in self._prefetches:
            later, slot = self._prefetches[position]
            prefetched = self._weight_range(later, slot)
            yield f"to.prefetch(weights({prefetched.start}), {len(prefetched)});"

    def _weight_range(self, launch: Launch[CudaKernel], slot: int) -> range:
        """The bytes of the weights file that a launch has in this slot."""
        offset = self.weights.add_buffer(launch.kernel.buffers[slot], launch.usual.code.packing.get(slot))
        return range(offset, offset + self.weights.lengths[offset])

    def _call(self, launch: Launch[CudaKernel], code: CudaKernel) -> str:
        grid = code.grid
        call = self._call_code(launch, code, self._dim(code.blocks))
        if not grid or not code.on_any_grid:
            return call

        blocks = f"persistent_blocks({self._dim(grid.tiles)}, to.multiprocessors() * {grid.resident}, {grid.width})"
        on_target_card = block(f"if (to.multiprocessors() == {grid.multiprocessors})", [call])
        return f"{on_target_card} {block('else', [self._call_code(launch, code.on_any_grid, blocks)])}"

    def _call_code(self, launch: Launch[CudaKernel], code: CudaKernel, blocks: str) -> str:
        places = [self._place(buffer, code, slot) for slot, buffer in enumerate(launch.kernel.buffers)]
        order = "Order::OverlapsPrevious" if launch.kernel.overlaps_previous else "Order::AfterPrevious"
        lines = [
            f"k_{self._kernels[code.digest].symbol}, {blocks}, {order}",
            self._arguments(launch, code),
        ]
        if code.maps:
            maps = (self._map(tensor, places[tensor.buffer]) for tensor in code.maps)
            lines.append("{" + ",\n           ".join(maps) + "}")
        offload = f"to.offload({braced(map(self._dim, code.product))});\n" if code.product else ""
        return f"{offload}to.launch(" + ",\n          ".join(lines) + ");"

    def _map(self, tensor: TensorMap, place: str) -> str:
        lists = ", ".join(braced(map(self._dim, dims)) for dims in tensor.lists)
        return f"tensor_map({place}, {self._dim(tensor.start)}, MapFormat::{tensor.format}, {lists})"
