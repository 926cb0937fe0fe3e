"""One library, two plans: a decoder is compiled once for a single token and once for a prompt.

The graph is optimised once, and judged by its cost for one token. Only then is it specialised, so both plans have the
same weights. Each is fused and scheduled on its own, and the host chooses between them by a branch on the size.
"""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import dataclass, replace

from mlcc.ir import Graph, Node, Procedure, ops
from mlcc.ir import scalar as sc
from mlcc.ir.blocks import Block, Partition
from mlcc.ir.control import Branch, Let, expand, sizes_in
from mlcc.ir.index import Size
from mlcc.ir.specialising import specialise
from mlcc.passes.common.products import PRODUCTS
from mlcc.passes.search.rounds import tidy

PROMPT, TOKEN = "prompt", "token"
_USUAL_PROMPT = 256  # Tokens.


@dataclass(frozen=True)
class Regimes:
    tokens: Size  # How many a run adds to the cache.
    positions: Size | None = None  # The rows of logits, which are never more.

    @property
    def usual(self) -> str:
        """The plan that runs at the usual sizes."""
        return TOKEN if self.tokens.usual == 1 else PROMPT

    def for_one(self, graph: Graph) -> Graph:
        return specialise(graph, {size: 1 for size in (self.tokens, self.positions) if size})

    def split(self, partition: Partition) -> tuple[Partition, list[Block]]:
        """Each block that multiplies a number of tokens becomes two. Also returns the new blocks."""
        tokens = self.tokens
        usual = tokens.usual if tokens.usual > 1 else min(tokens.high, _USUAL_PROMPT)
        several = Size(f"{tokens.name} of a prompt", 2 if tokens.low else 0, usual, tokens.high)
        blocks: list[Block] = []

        def both(block: Block) -> list[Block | Branch[Block]]:
            if not any(isinstance(x.op, PRODUCTS) and tokens in sizes_in(x.type) for x in block.graph.nodes):
                return [block]
            graphs = self.for_one(block.graph), specialise(block.graph, {tokens: several.expression})
            token, prompt = pair = [replace(block, graph=tidy(graph)) for graph in graphs]
            blocks.extend(pair)
            naming = Let(several, sc.index_value(tokens.expression))
            return [Branch(tokens.expression - 1, (naming, prompt), (token,), (PROMPT, TOKEN))]

        steps = expand(partition.steps, both)
        return replace(partition, steps=steps), blocks  # type: ignore[arg-type]


def find_regimes(graph: Graph) -> Regimes | None:
    """A decoder appends to a cache. It has two regimes if it may add one token, or more."""
    state = graph.state if isinstance(graph, Procedure) else None
    held = sizes_in(tuple(tensor.type for tensor in state.tensors)) if state else {}
    found = {size for entries, cache in _appended(graph) for size in sizes_in(entries.type) if size not in cache}
    sizes = [size for size in graph.sizes if size in found and size not in held and size.low <= 1 < size.high]
    if len(sizes) != 1:
        return None
    return Regimes(sizes[0], state.sampler.positions if state and state.sampler else None)


def has_cache(graph: Graph) -> bool:
    return any(_appended(graph))


def _appended(graph: Graph) -> Iterator[tuple[Node, dict[Size, None]]]:
    """The new entries of each cache, be it state or a pair of ports, and the sizes that the cache has itself."""
    for node in graph.nodes:
        if isinstance(node.op, ops.Update):
            yield node.inputs[1], {}
        elif isinstance(node.op, ops.Concat) and node in graph.results and isinstance(node.inputs[0].op, ops.Input):
            past = node.inputs[0]
            if not isinstance(past.shape[node.op.axis], int):
                yield node.inputs[-1], sizes_in(past.type)
