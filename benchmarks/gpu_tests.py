"""A group of the tests marked gpu, for gpu.py. Counts and failures are reported as they come."""

import argparse
import json
import os
import re
import sys
from collections import Counter
from importlib.util import find_spec
from pathlib import Path

import pytest

ROOT = Path(__file__).resolve().parent.parent
GROUPS = {
    "nccl": ("test_nccl.py", 3),  # each starts two more processes
    "text": ("prompt", 1),
    "graphs": ("test_graphs.py", 4),
    "others": ("not (test_nccl.py or prompt or test_graphs.py)", 8),
}
"""What pytest's -k selects, and the most processes. The tests wait for the host, not the GPU."""
# What a bare machine may lack.
_ABSENT = re.compile(r"No module named '(?!cm\b|tests\b)\w+'|No such file or directory: 'mpiexec'")


class Reporter:
    """A pytest plug-in."""

    def __init__(self) -> None:
        self.counts: Counter[str] = Counter()
        self._causes: set[str] = set()

    def pytest_collectreport(self, report: pytest.CollectReport) -> None:
        if not report.passed:
            self._count(report)

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        if report.when == "call" or not report.passed:
            self._count(report)

    def _count(self, report: pytest.CollectReport | pytest.TestReport) -> None:
        errors = "\n".join(re.findall(r"^E .*", report.longreprtext, re.MULTILINE))
        absent = _ABSENT.search(errors)
        outcome = "skipped" if absent else report.outcome
        self.counts[outcome] += 1
        if outcome == "failed":
            self.say(failed=report.nodeid, error=(errors or report.longreprtext)[-400:])
        elif outcome == "skipped":
            why = report.longrepr  # a skip's is its file, line and reason
            cause = absent[0] if absent else why[-1] if isinstance(why, tuple) else str(why)[-200:]
            if cause not in self._causes:
                self._causes.add(cause)
                self.say(skipped=report.nodeid, cause=cause)
        if self.counts.total() % 20 == 0:
            self.say(tests_so_far=self.counts)

    def say(self, **result: object) -> None:
        print(f"\n{json.dumps(result)}", flush=True)  # after pytest's unfinished line


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("group", choices=GROUPS)
    args, for_pytest = parser.parse_known_args()
    os.chdir(ROOT)
    selection, most = GROUPS[args.group]
    line = ["-m", "gpu", "-k", selection, "-v", "--tb=short"]
    line += ["--continue-on-collection-errors", "-p", "no:cacheprovider"]
    workers = min(len(os.sched_getaffinity(0)) // 2, most)
    if workers > 1 and find_spec("xdist"):
        line += ["-n", str(workers)]
    reporter = Reporter()
    code = pytest.main([*line, *for_pytest], [reporter])
    reporter.say(tests=reporter.counts)
    ended = code in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED)
    sys.exit(not ended or reporter.counts["failed"] > 0 or not reporter.counts["passed"])


if __name__ == "__main__":
    main()
