"""How the devices that share a model are arranged."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import IntEnum


class Axis(IntEnum):
    """Those that sums run along. The C interface numbers its groups alike."""

    DATA = 0
    TENSOR = 1


@dataclass(frozen=True)
class Mesh:
    """A pipeline of `stages`. Each has `replicas`, which divide the batch, of `shards`, which divide tensors."""

    stages: int = 1
    replicas: int = 1
    shards: int = 1
    micro_batches: int = 1  # Of each replica's part of the batch.

    @property
    def devices(self) -> int:
        return self.stages * self.replicas * self.shards

    @property
    def batch_parts(self) -> int:
        return self.replicas * self.micro_batches

    def rank(self, number: int) -> Rank:
        stage, rest = divmod(number, self.replicas * self.shards)
        return Rank(self, stage, *divmod(rest, self.shards))


@dataclass(frozen=True)
class Rank:
    """One device. Shards talk most, so their numbers are adjacent."""

    mesh: Mesh
    stage: int
    replica: int
    shard: int

    @property
    def number(self) -> int:
        return (self.stage * self.mesh.replicas + self.replica) * self.mesh.shards + self.shard

    def group(self, axis: Axis) -> list[Rank]:
        """The ranks that differ from this one only along the axis, itself included."""
        if axis is Axis.DATA:
            return [replace(self, replica=replica) for replica in range(self.mesh.replicas)]
        return [replace(self, shard=shard) for shard in range(self.mesh.shards)]
