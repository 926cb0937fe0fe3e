"""What `mlcc inspect --mutants` lists."""

from __future__ import annotations

from mlcc.costing import Costing
from mlcc.description import FORMAT, Json
from mlcc.ir import Graph
from mlcc.passes.pipeline import Runner, prepare
from mlcc.passes.search.levels import list_mutants


def describe_mutants(imported: Graph, costing: Costing) -> Json:
    """Each mutant with its corrected regions, and the time of the kernels that it changes, before and after."""
    options = costing.options
    mutants = [
        {
            "name": one.move.name,
            "nodes": list(one.move.origins),
            "corrected_fraction": one.move.corrected_fraction,
            "regions": [[list(span) for span in region] for region in one.move.regions],
            "original_us": round(one.replaced_us, 3),
            "cost_us": round(one.replaced_us - one.gain.us, 3),
            "gain_us": round(one.gain.us, 3),
            "gain_source": one.gain.source,
        }
        for one in list_mutants(prepare(imported, options, Runner(imported)), options, costing)
    ]
    return {"format": FORMAT, "target": costing.target.name, "precision": options.precision.value, "mutants": mutants}
