"""Divides a model among several devices: a procedure for each rank, with exchanges among its steps.

`strategies` reads from an operator's formula how it can be divided. `batch`, `tensors` and `stages` each decide one
axis of the mesh, and `choosing` compares meshes. `ranks` then writes one rank's procedure, in the order of `timetable`.
"""

from mlcc.passes.sharding.choosing import plan_sharding
from mlcc.passes.sharding.plan import Sharding
from mlcc.passes.sharding.ranks import procedure_of

__all__ = ["Sharding", "plan_sharding", "procedure_of"]
