"""What the manifest says of how devices share a model. All its times are predictions from before there were kernels."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import asdict

from mlcc.description import Json
from mlcc.ir import index as ix
from mlcc.ir.graph import merged_origins
from mlcc.ir.mesh import Mesh, Rank
from mlcc.passes.sharding import Sharding
from mlcc.passes.sharding.layouts import Split


def describe_sharding(plan: Sharding | None, rank: Rank | None) -> Json:
    """The rest of the manifest is of that `rank`."""
    if not plan or not rank:
        return {}
    whole = {
        "devices": plan.mesh.devices,
        "rank": rank.number,
        **_mesh(plan.mesh, plan.time_us),
        "one_device_us": round(plan.one_device_us, 3),
        "stage_plans": [_stage(plan, stage) for stage in range(plan.mesh.stages)],
        "weights": _weights(plan),
        "traffic": _traffic(plan),
        "alternatives": [_mesh(mesh, time_us) for mesh, time_us in plan.alternatives],
    }
    return {"sharding": whole}


def _mesh(mesh: Mesh, time_us: float) -> Json:
    counts = {"pipeline": mesh.stages, "data": mesh.replicas, "tensor": mesh.shards}
    split = "+".join(name for name, count in counts.items() if count > 1)
    return {"split": split, **asdict(mesh), "time_us": round(time_us, 3)}


def _stage(plan: Sharding, stage: int) -> Json:
    names = merged_origins(node for node in plan.flow.nodes if not plan.stages or plan.stages.get(node) == stage)
    ends = {"first_node": names[0], "last_node": names[-1]} if names else {}
    return {**ends, "held_bytes": round(plan.held_bytes[stage]), "time_us": round(plan.stage_us[stage], 3)}


def _weights(plan: Sharding) -> list[Json]:
    """Counted by their shapes and the axes that the shards divide."""
    layouts = ((node, plan.placement(node).tensor) for node in plan.flow.weights)
    counts = Counter((node.shape, x.axis if isinstance(x, Split) else None) for node, x in layouts)
    return [{"shape": [*map(ix.upper, shape)], "axis": axis, "count": n} for (shape, axis), n in counts.items()]


def _traffic(plan: Sharding) -> list[Json]:
    """Of a run, by the tensors that are exchanged. The bytes are what one device of each stage sends."""
    by_kind = defaultdict(list)
    for traffic in plan.traffic:
        by_kind[traffic.collective].append(traffic)
    return [
        {
            "kind": kind,
            "count": sum(x.count for x in own),
            "bytes": round(sum(x.bytes for x in own)),
            "time_us": round(sum(x.time_us for x in own), 3),
        }
        for kind, own in by_kind.items()
    ]
