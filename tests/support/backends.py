"""The backend that tests use unless they are about another, and shorthands for asking it things."""

from mlcc.compiler import lower
from mlcc.schedules.database import Database
from mlcc.schedules.ranking import estimates
from mlcc.schedules.tasks import Task
from mlcc.targets.backend import find_backend

BACKEND = find_backend("sm_90")


def lower_for(graph, options, backend=BACKEND, *, records=(), **more):
    return lower(graph, options, Database.load(backend, records), **more)


def schedules_for(problem, backend=BACKEND, sizes=None):
    """Every legal schedule with its estimate, the fastest first."""
    return estimates(Task.of(problem, sizes), backend)
