"""The benchmarks are too slow to run here, but they must not lose track of the package."""

import ast
import json
import pkgutil
import time
from pathlib import Path

import pytest

from benchmarks import gpu
from tests.support import ROOT


@pytest.mark.parametrize("path", sorted(ROOT.glob("benchmarks/*.py")), ids=lambda path: path.name)
def test_what_they_import_from_cm_exists(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.ImportFrom) and node.module.partition(".")[0] == "cm":
            for alias in node.names:
                assert pkgutil.resolve_name(f"{node.module}.{alias.name}") is not None


def part(name, code, seconds=60, needs=()):
    return gpu.Part(name, seconds, ["-c", code], needs)


def run(*parts, hardware="NVIDIA H100"):
    results = gpu.Results(Path("out"), hardware)
    failed = gpu.run_parts(parts, results)
    return failed, [json.loads(line) for line in results.path.read_text().splitlines()]


RESULT = """print('{"ms": 3}')\n"""


def test_each_call_of_the_gpu_benchmark_ends_within_ten_minutes_and_all_in_25():
    limits = [sum(part.seconds for part in parts) for parts in gpu.CALLS.values()]
    assert max(limits) <= 540  # which leaves a minute for finding the GPU
    assert sum(limits) <= 25 * 60


def test_a_failure_costs_only_its_part():
    failed, rows = run(
        part("broken", RESULT + "raise OSError('no luck')"),
        part("silent", ""),
        part("absent", RESULT, needs=["no_such_package"]),
        part("sound", RESULT),
    )
    assert failed == ["broken", "silent"]
    assert [(row["part"], row.get("status", row.get("ms"))) for row in rows] == [
        ("broken", 3), ("broken", "failed"), ("silent", "failed"), ("absent", "skipped"),
        ("sound", 3), ("sound", "ok"),
    ]  # fmt: skip
    assert "no luck" in rows[1]["output"]
    assert "no_such_package" in rows[3]["cause"]
    assert {(row["hardware"], row["simulated"]) for row in rows} == {("NVIDIA H100", False)}


def test_a_part_that_hangs_is_killed_with_its_ranks_and_keeps_its_results():
    code = f"""
import json, pathlib, subprocess, time
print(json.dumps(dict(rank=subprocess.Popen(["sleep", "600"], start_new_session=True).pid)))
while "rank" not in pathlib.Path({str(Path("out/gpu-results.jsonl").absolute())!r}).read_text():
    time.sleep(0.05)
print('{{"saw_its_result": true}}')
time.sleep(600)
"""
    Path("out").mkdir()
    Path("out/gpu-results.jsonl").touch()
    failed, (first, second, end, *rest) = run(part("hung", code, seconds=4), part("next", RESULT))
    assert (failed, end["status"], rest[-1]["status"]) == (["hung"], "timed out", "ok")
    assert second["saw_its_result"]
    command_line, deadline = Path(f"/proc/{first['rank']}/cmdline"), time.monotonic() + 30
    while command_line.exists() and command_line.read_bytes():  # a zombie's is empty
        assert time.monotonic() < deadline, "the rank lives on"


def test_a_fallback_is_told_with_every_later_result():
    code = f"import sys; sys.path.insert(0, {str(ROOT)!r}); from cm import log\n" + RESULT
    code += "log.notice('running without CUDA graphs, because it rains.')\n" + RESULT
    failed, (before, after, end) = run(part("steps", code))
    assert "fallbacks" not in before
    assert after["fallbacks"] == ["running without CUDA graphs, because it rains."]
    assert (failed, end["status"]) == ([], "fell back")


def test_simulated_results_stay_out_of_the_real_ones():
    _, rows = run(part("steps", RESULT), hardware="simulated NVIDIA H100")
    assert [row["simulated"] for row in rows] == [True, True]
    assert not list(Path("out").glob("gpu-*"))
