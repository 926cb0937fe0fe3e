"""The launcher writes each argument at the offset where nvcc's kernel reads it."""

import struct

from mlcc.targets.cuda.codegen.parameters import KernelSignature, Member, Role
from mlcc.targets.cuda.codegen.source import namespace
from mlcc.targets.cuda.megakernel.block import megakernel_signature
from mlcc.targets.cuda.toolchain.nvcc import compile_kernels
from mlcc.targets.gpus import DEFAULT_TARGET

BUFFERS = tuple(
    Member(Role.BUFFERS, pointer, f"b{slot}") for slot, pointer in enumerate(["const Half*", "const bool*", "double*"])
)
SIGNATURES = [
    KernelSignature(0, BUFFERS[:1], ()),
    KernelSignature(0, BUFFERS, ("size0",)),
    KernelSignature(0, BUFFERS, ("size0", "size1")),
    KernelSignature(1, BUFFERS[:2], ()),
    KernelSignature(3, BUFFERS, ("size0", "size1", "size2")),
    megakernel_signature(bases=5, argument_maps=0),
    megakernel_signature(bases=4, argument_maps=2),
]
MARK = 0x1A70_0000  # Plus a signature's number, it begins that signature's row in the compiled file.


def row_source(number, signature):
    """Device data: the mark, the offset of each role's first member (or 0 if it has none), and the struct's size."""
    first_members = {member.role: member.name for member in reversed(list(signature.members()))}
    offsets = [f"offsetof(Parameters, {first_members[role]})" if role in first_members else "0" for role in Role]
    row = f"__device__ uint32_t row[] = {{{MARK + number}, {', '.join(offsets)}, sizeof(Parameters)}};"
    return namespace(f"signature{number}", ["using namespace mlcc;", signature.declaration(), row])


def test_the_layout_is_the_one_that_nvcc_gives_the_declaration():
    rows = [row_source(number, signature) for number, signature in enumerate(SIGNATURES)]
    (compiled,) = compile_kernels(["\n".join(["#include <mlcc/megakernel.cuh>", *rows])], DEFAULT_TARGET)

    for number, signature in enumerate(SIGNATURES):
        start = compiled.image.index(struct.pack("<I", MARK + number))
        _, *layout = struct.unpack_from(f"<{1 + len(Role) + 1}I", compiled.image, start)
        assert signature.layout() == tuple(layout), signature.declaration()
