"""Runs the tests marked `simulated`, and without a GPU those marked `gpu`, on the simulator.

It changes torch for the whole process, so each file's such tests go to a pytest of their own,
which sends their reports back.
"""

import os
import subprocess
import sys
from multiprocessing import Pipe
from multiprocessing.connection import Connection

import pytest
import torch
from _pytest.runner import runtestprotocol

from tests import simulated_gpu

_CHANNEL = "CM_SIMULATED_TESTS_CHANNEL"
_channel = os.environ.pop(_CHANNEL, None)
_children = {}


def _card_for(item):
    """The simulated card that the test must be sent to, or None if it runs here."""
    if _channel or torch.version.cuda:
        return None
    if marker := item.get_closest_marker("simulated"):
        return marker.args[0] if marker.args else os.environ.get("CM_SIMULATED_GPU", "h100")
    return "h100" if item.get_closest_marker("gpu") and not torch.cuda.is_available() else None


def pytest_runtest_setup(item):
    if item.get_closest_marker("simulated") and not simulated_gpu.is_on():
        pytest.skip("the simulated GPU needs torch's CPU build")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a GPU, or torch's CPU build for the simulated one")


class _Child:
    def __init__(self, item, card):
        folder = item.config._tmp_path_factory.mktemp("simulated")
        self._log = folder / "output.txt"
        self._pipe, theirs = Pipe()
        line = [sys.executable, "-m", "pytest", str(item.path), f"--basetemp={folder / 'tmp'}"]
        line += ["-p", "no:cacheprovider", f"--tb={item.config.option.tbstyle}"]
        dropped = ("PYTEST_ADDOPTS", "CUDA_VISIBLE_DEVICES")
        env = {name: value for name, value in os.environ.items() if name not in dropped}
        env |= simulated_gpu.environment(card) | {_CHANNEL: str(theirs.fileno())}
        with theirs, self._log.open("w") as log:
            self._process = subprocess.Popen(
                line, cwd=item.config.rootpath, env=env, pass_fds=[theirs.fileno()],
                stdin=subprocess.DEVNULL, stdout=log, stderr=log,
            )  # fmt: skip

    def run(self, item):
        try:
            self._pipe.send(item.nodeid)
            sent = self._pipe.recv()
        except (EOFError, OSError):
            _close_children()
            why = f"The simulated process ended:\n{self._log.read_text()[-8000:]}"
            return [pytest.TestReport(item.nodeid, item.location, {}, "failed", why, "call")]
        config = item.config
        return [config.hook.pytest_report_from_serializable(config=config, data=d) for d in sent]

    def close(self):
        self._pipe.close()
        self._process.wait()


def _close_children():
    while _children:
        _children.popitem()[1].close()


@pytest.hookimpl(tryfirst=True)
def pytest_runtest_protocol(item, nextitem):
    card = _card_for(item)
    if card is None:
        return None
    if (item.path, card) not in _children:
        _close_children()
        _children[item.path, card] = _Child(item, card)
    item.ihook.pytest_runtest_logstart(nodeid=item.nodeid, location=item.location)
    for report in _children[item.path, card].run(item):
        item.ihook.pytest_runtest_logreport(report=report)
    item.session._setupstate.teardown_exact(nextitem)
    item.ihook.pytest_runtest_logfinish(nodeid=item.nodeid, location=item.location)
    return True


@pytest.hookimpl(tryfirst=True)
def pytest_runtestloop(session):
    """In a child, runs the tests that the parent names, until it hangs up."""
    if not _channel:
        return None
    config, items = session.config, {item.nodeid: item for item in session.items}
    with Connection(int(_channel)) as parent:
        while True:
            try:
                item = items[parent.recv()]
            except EOFError:
                return True
            reports = runtestprotocol(item, log=False, nextitem=item.getparent(pytest.Module))
            serialize = config.hook.pytest_report_to_serializable
            parent.send([serialize(config=config, report=report) for report in reports])


def pytest_sessionfinish():
    _close_children()


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    uses_gpu = item.get_closest_marker("gpu") or item.get_closest_marker("simulated")
    report.is_simulated = bool(uses_gpu) and simulated_gpu.is_on()
    return report


def _ran_simulated(report):
    return getattr(report, "is_simulated", False) and report.when == "call" and not report.skipped


@pytest.hookimpl(tryfirst=True)
def pytest_report_teststatus(report):
    if _ran_simulated(report):
        return (
            report.outcome,
            "." if report.passed else "F",
            f"{report.outcome.upper()} (simulated)",
        )
    return None


def pytest_terminal_summary(terminalreporter):
    reports = terminalreporter.getreports("passed") + terminalreporter.getreports("failed")
    if count := sum(map(_ran_simulated, reports)):
        terminalreporter.write_line(f"{count} tests ran on a simulated GPU, not on a real one.")
