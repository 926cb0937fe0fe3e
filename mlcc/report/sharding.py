"""What `mlcc inspect` shows of how devices share a model."""

from __future__ import annotations

from mlcc.description import Json
from mlcc.report.terminal import print_table, say
from mlcc.report.units import counted, format_bytes

_MOST_ALTERNATIVES = 8


def format_mesh(mesh: Json) -> str:
    """`2 stages of 4 shards, in 8 micro-batches`."""
    parts = (counted(mesh[f"{noun}s"], noun) for noun in ("stage", "replica", "shard") if mesh[f"{noun}s"] > 1)
    return " of ".join(parts) + (f", in {mesh['micro_batches']} micro-batches" if mesh["micro_batches"] > 1 else "")


def print_sharding(manifest: Json) -> None:
    if not (plan := manifest.get("sharding")):
        return
    rows = [
        (n, x.get("first_node", ""), x.get("last_node", ""), format_bytes(x["held_bytes"]), f"{x['time_us']:.1f}")
        for n, x in enumerate(plan["stage_plans"])
    ]
    title = f"{plan['devices']} devices, split by {plan['split']}: {format_mesh(plan)}"
    print_table([">stage", "first node", "last node", ">weights and state a device", ">predicted us"], rows, title)

    if plan["shards"] > 1:
        weights = [(str(x["shape"]), x["count"], "none" if x["axis"] is None else x["axis"]) for x in plan["weights"]]
        print_table(["shape", ">count", ">split axis"], weights, "Weights")
    if traffic := [(x["kind"], x["count"], format_bytes(x["bytes"]), f"{x['time_us']:.1f}") for x in plan["traffic"]]:
        print_table(["collective", ">tensors", ">sent", ">predicted us"], traffic, "Traffic")
    if len(plan["alternatives"]) > 1:
        meshes = [(format_mesh(x), f"{x['time_us']:.1f}") for x in plan["alternatives"][:_MOST_ALTERNATIVES]]
        print_table(["mesh", ">predicted us"], meshes, "The best that were compared")

    say(f"A run is predicted to take {plan['time_us']:.1f} us, and {plan['one_device_us']:.1f} on one device.")
    say(f"What follows is of rank {plan['rank']}, which holds the most.")
