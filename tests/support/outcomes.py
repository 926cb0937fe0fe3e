"""A pytest plugin for `make hardware`: a JSON line for each test as it ends, so that a killed run loses nothing.

pytest -p tests.support.outcomes --outcomes=FILE
"""

import json

import pytest

from tests.support import execution

MOST_REASON_CHARACTERS = 300


def pytest_addoption(parser):
    parser.addoption("--outcomes", metavar="FILE", help="add each test's outcome and kernel forms to this file")


def pytest_configure(config):
    is_worker = hasattr(config, "workerinput")  # xdist's workers send their reports to the main process.
    if config.getoption("--outcomes") and not is_worker:
        config.pluginmanager.register(OutcomeWriter(config.getoption("--outcomes")))


@pytest.hookimpl(wrapper=True)
def pytest_runtest_call(item):
    execution.forms_run.clear()
    result = yield  # Raises unless the test passed.
    item.user_properties.append(("forms", sorted(execution.forms_run)))
    return result


class OutcomeWriter:
    def __init__(self, path):
        self.path = path

    def pytest_collectreport(self, report):
        if report.failed:
            self.write(report, forms=[])

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            self.write(report, forms=dict(report.user_properties).get("forms", []))

    def write(self, report, forms):
        crash = getattr(report.longrepr, "reprcrash", None)
        reason = crash.message[:MOST_REASON_CHARACTERS] if crash else report.longreprtext[-MOST_REASON_CHARACTERS:]
        line = {"test": report.nodeid, "outcome": report.outcome, "reason": reason, "forms": forms}
        with open(self.path, "a", encoding="utf-8") as file:
            print(json.dumps(line), file=file)
