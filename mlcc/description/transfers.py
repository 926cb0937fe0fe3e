"""What the manifest says of the copies and the exchanges that run beside the launches."""

from __future__ import annotations

from mlcc.description import Json
from mlcc.description.steps import with_places
from mlcc.ir import index as ix
from mlcc.ir.control import Verb
from mlcc.plan.kernels import Collective, Copy, Home, Kernel, Plan, Transfer, Wait
from mlcc.targets.backend import Backend


def describe_transfers(plan: Plan, backend: Backend) -> list[Json]:
    """Each starts before the launch `starts`, and is over before the launch `ends`."""
    entries: dict[Transfer, Json] = {}
    launches = 0
    for action, place in with_places(plan.steps):
        if isinstance(action, Kernel):
            launches += 1
        elif isinstance(action, Wait):
            entries[action.transfer]["ends"] = launches
        else:
            own = _copy(action, backend) if isinstance(action, Copy) else _collective(action)
            entries[action] = {**own, **place, "starts": launches}
    return list(entries.values())


def _copy(copy: Copy, backend: Backend) -> Json:
    kind = "weights in" if copy.source.home is Home.HOST_WEIGHT else "swap in" if copy.is_inbound else "swap out"
    size = ix.concrete(copy.bytes)
    return {"kind": kind, "bytes": size, "time_us": round(backend.host_link.time_us(size), 3)}


def _collective(collective: Collective) -> Json:
    """Its bytes are those that this rank sums, or else the greater of what it sends and what it receives."""
    parcels = collective.exchange.parcels
    sizes = (sum(ix.concrete(x.elements) * x.local.dtype.bytes for x in parcels if x.verb is verb) for verb in Verb)
    return {"kind": collective.exchange.title, "bytes": max(sizes), "time_us": round(collective.exchange.time_us, 3)}
