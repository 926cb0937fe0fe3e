"""What `mlcc inspect --mutants` lists."""

from __future__ import annotations

from mlcc.costing import Costing
from mlcc.description import FORMAT, Json
from mlcc.ir import Graph
from mlcc.passes.manager import PassManager
from mlcc.passes.mixed_precision import check_patterns
from mlcc.passes.partition import partition
from mlcc.passes.pipeline import prepare
from mlcc.passes.search.levels import list_mutants


def describe_mutants(imported: Graph, costing: Costing) -> Json:
    """Each mutant with its corrected regions, and the time of the kernels that it changes, before and after."""
    options, backend = costing.options, costing.database.backend
    check_patterns(imported, options.keep_fp32)
    graphs = (prepare(block.graph, options, backend, PassManager(block.graph)) for block in partition(imported).blocks)
    mutants = [
        {
            "name": mutant.move.name,
            "nodes": list(mutant.move.origins),
            "corrected_fraction": mutant.move.corrected_fraction,
            "regions": [[list(span) for span in region] for region in mutant.move.regions],
            "original_us": round(mutant.replaced_us, 3),
            "cost_us": round(mutant.replaced_us - mutant.gain.us, 3),
            "gain_us": round(mutant.gain.us, 3),
            "gain_source": mutant.gain.source,
        }
        for graph in graphs
        for mutant in list_mutants(graph, options, costing, backend)
    ]
    return {"format": FORMAT, "target": backend.target, "precision": options.precision.value, "mutants": mutants}
