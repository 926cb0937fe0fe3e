"""Interprets all the ranks of a sharded model, with a thread for each."""

import queue
from concurrent.futures import ThreadPoolExecutor

from mlcc.compiler import for_each_device
from mlcc.ir.control import Verb
from mlcc.ir.interpreter import StatementMachine, implied_sizes
from mlcc.ir.mesh import Axis


class RankMachine(StatementMachine):
    def __init__(self, procedure, feeds, mail):
        super().__init__(implied_sizes(procedure.declared, feeds), feeds)
        self.procedure, self.rank, self.mail = procedure, procedure.rank, mail

    def outputs(self):
        self.run(self.procedure.steps)
        return {name: self.value_of(node) for name, node in self.procedure.outputs.items()}

    def exchange(self, step):
        own = self.rank.number

        def peers(parcel):
            return [x.number for x in self.rank.group(Axis(parcel.peer))] if parcel.verb is Verb.SUM else [parcel.peer]

        for parcel in step.parcels:
            for peer in () if parcel.verb is Verb.RECEIVE else peers(parcel):
                self.mail[own, peer].put(self.fetch(parcel.local, 0, (parcel.elements,)))
        for parcel in (parcel for parcel in step.parcels if parcel.verb is not Verb.SEND):
            first, *others = (self.mail[peer, own].get(timeout=20) for peer in peers(parcel))
            assert first.shape == self.fetch(parcel.local, 0, (parcel.elements,)).shape
            self.assign(parcel.local, 0, sum(others, first))


def interpret_ranks(graph, sharding, feeds):
    """Each rank's outputs."""
    devices = range(sharding.mesh.devices)
    mail = {(sender, receiver): queue.Queue() for sender in devices for receiver in devices}
    machines = for_each_device(lambda procedure: RankMachine(procedure, feeds, mail), graph, sharding)
    with ThreadPoolExecutor(len(machines)) as pool:
        results = list(pool.map(RankMachine.outputs, machines))
    assert all(box.empty() for box in mail.values())
    return results
