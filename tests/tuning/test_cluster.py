"""Tuning on a real Dask cluster of two emulating workers, all on 127.0.0.1."""

import os
import signal
import socket
import time
from contextlib import closing

import pytest

from mlcc.errors import DeviceError
from mlcc.ir import DType
from mlcc.targets.measuring import Status
from mlcc.tuning.measuring.cluster import ClusterRunner
from tests.support.backends import BACKEND
from tests.support.nests import Bench
from tests.support.tuning import records_in, tuned, workload_of

distributed = pytest.importorskip("distributed")


@pytest.fixture
def cluster():
    # With threads for workers or a wildcard host, Dask would ask an outside address for its own.
    with distributed.LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        protocol="tcp://",
        processes=True,
        dashboard_address="127.0.0.1:0",
        worker_dashboard_address="127.0.0.1:0",
        scheduler_kwargs={"dashboard": False},
    ) as started:
        yield started


@pytest.mark.slow
def test_a_worker_that_is_lost_during_a_job_costs_no_trial(cluster, tmp_path):
    casualty = tmp_path / "casualty"

    class Sabotage(distributed.WorkerPlugin):
        """Kills the first worker that starts a job."""

        def transition(self, key, start, finish, **_):
            if finish == "executing" and not casualty.exists():
                casualty.write_text(key)
                os.kill(os.getpid(), signal.SIGKILL)

    b = Bench()
    b.keep("y", b.call("exp", b.tensor(DType.FLOAT32, 70, 333)))
    with distributed.Client(cluster) as client:
        client.register_plugin(Sabotage())
    with closing(ClusterRunner(cluster.scheduler_address, BACKEND, emulated=True)) as runner:
        assert runner.slots == 2
        session = tuned(
            [workload_of(b.finish(b.outputs))], tmp_path / "r", runner, BACKEND.builder(emulated=True), trials=2
        )
    assert "measure" in casualty.read_text()
    records = records_in(tmp_path / "r")
    assert [(record.status, bool(record.choice)) for record in records] == [
        (Status.PREDICTED, chosen) for chosen in (0, 0, 1)
    ]
    assert not session.results[0].measured

    with closing(ClusterRunner(cluster.scheduler_address, BACKEND, emulated=True, patience=2)) as runner:
        cluster.scale(0)
        with pytest.raises(DeviceError, match="has no workers"):
            for _ in range(600):
                time.sleep(0.1)
                runner.card()


def test_an_address_that_does_not_answer_is_a_clear_error():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(DeviceError, match="no Dask scheduler answers"):
            ClusterRunner(f"tcp://127.0.0.1:{silent.getsockname()[1]}", BACKEND, patience=0.2)
