"""All that is to be tested and measured on a GPU, in three calls of under ten minutes each.

Each part is a process with a time limit, and each result is printed and written as it comes.
The exit status is 1 if a part failed or ran out of time. Without a GPU, rehearse it:

    python -m tests.simulated_gpu h100 python benchmarks/gpu.py --stretch 5
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Sequence
from contextlib import closing, suppress
from importlib.util import find_spec
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

HERE = Path(__file__).resolve().parent
_FALLBACK = re.compile(r"note: (.*(without CUDA graphs|without its fused|falls back from).*)")
_PROBE = """
import torch
if torch.cuda.is_available():
    count, name = torch.cuda.device_count(), torch.cuda.get_device_name()
    print(f"{count} x {name}, torch {torch.__version__}")
"""


class Part(NamedTuple):
    """`arguments` are Python's. Each line of JSON that the process prints is a result."""

    name: str
    seconds: float
    arguments: Sequence[object]
    needs: Sequence[str] = ()


_PARTS, _TESTS, _MEMORY = (HERE / f"{name}.py" for name in ("gpu_parts", "gpu_tests", "memory"))
CALLS = {
    "1": [
        Part("readme", 100, [_PARTS, "readme"]),
        Part("nccl_tests", 120, [_TESTS, "nccl"], ["pytest"]),
        Part("text_tests", 30, [_TESTS, "text"], ["pytest", "diffusers", "transformers"]),
        Part("graph_tests", 90, [_TESTS, "graphs"], ["pytest"]),
        Part("memory_imagenet64", 70, [_MEMORY, "imagenet64-low"]),
        Part("memory_lsun256", 80, [_MEMORY, "lsun256-low"]),
    ],
    "2": [
        Part("steps_replayed", 140, [_PARTS, "steps", "--graphs"]),
        Part("steps_eager", 180, [_PARTS, "steps"]),
        Part("diffusers_128", 220, [_PARTS, "diffusers", "--batch", 128], ["diffusers"]),
    ],
    "3": [
        Part("dit", 100, [_PARTS, "dit"]),
        Part("diffusers_16", 190, [_PARTS, "diffusers", "--batch", 16], ["diffusers"]),
        Part("other_tests", 180, [_TESTS, "others"], ["pytest"]),
    ],
}


class Results:
    """The files in `folder`. A simulated GPU's have names of their own."""

    def __init__(self, folder: Path, hardware: str) -> None:
        self._origin = {"hardware": hardware, "simulated": "simulated" in hardware}
        stem = "simulated" if self._origin["simulated"] else "gpu"
        folder.mkdir(parents=True, exist_ok=True)
        self.path, self.log = folder / f"{stem}-results.jsonl", folder / f"{stem}-log.txt"

    def add(self, part: Part, **result: Any) -> None:
        text = json.dumps({"part": part.name, **result, **self._origin})
        with self.path.open("a") as file:
            file.write(text + "\n")
        print(text, flush=True)


def descendants(pid: int) -> list[int]:
    children: dict[int, list[int]] = {}
    for path in Path("/proc").glob("[0-9]*/stat"):
        with suppress(OSError, IndexError):
            parent = int(path.read_text().rpartition(")")[2].split()[1])
            children.setdefault(parent, []).append(int(path.parent.name))
    family = [pid]
    for member in family:
        family += children.get(member, [])
    return family[1:]


def kill(process: subprocess.Popen[bytes]) -> None:
    """Kill its process group, and the ranks that it started in groups of their own."""
    ranks = descendants(process.pid) if process.poll() is None else []
    for target in (-process.pid, *ranks):
        with suppress(ProcessLookupError):
            os.kill(target, signal.SIGKILL)
    process.wait()


def follow(part: Part, log: Path, deadline: float) -> Iterator[str]:
    """Run the part and yield its lines. They pass through a file, which no survivor can block."""
    line = [sys.executable, *map(str, part.arguments)]
    with TemporaryDirectory(ignore_cleanup_errors=True) as folder, log.open("a") as sink:
        print(f"\n=== {part.name} ===", file=sink, flush=True)
        env = os.environ | {"PYTHONUNBUFFERED": "1", "TMPDIR": folder}
        with log.open(errors="replace") as source:
            source.seek(0, os.SEEK_END)
            process = subprocess.Popen(
                line, cwd=folder, env=env, start_new_session=True,
                stdin=subprocess.DEVNULL, stdout=sink, stderr=sink,
            )  # fmt: skip
            try:
                unfinished, running = "", True
                while running:
                    time.sleep(0.1)
                    running = process.poll() is None and time.monotonic() < deadline
                    *lines, unfinished = (unfinished + source.read()).split("\n")
                    yield from lines
                yield unfinished
                if process.returncode is None:
                    raise TimeoutError
                if process.returncode:
                    raise subprocess.CalledProcessError(process.returncode, line)
            finally:
                kill(process)


def run_part(part: Part, deadline: float, results: Results) -> bool:
    """Whether nothing failed. The part's last result has its status."""
    if missing := [name for name in part.needs if not find_spec(name)]:
        results.add(part, status="skipped", cause=f"{missing[0]} is not installed")
        return True
    began, output, fallbacks, count = time.monotonic(), "", [], 0
    try:
        with closing(follow(part, results.log, deadline)) as lines:
            for line in lines:
                if (result := parse_result(line)) is not None:
                    results.add(part, **result, **({"fallbacks": fallbacks} if fallbacks else {}))
                    count += 1
                    continue
                output = f"{output}\n{line}"[-1500:]
                if (notice := _FALLBACK.match(line)) and notice[1] not in fallbacks:
                    fallbacks.append(notice[1])
        end = {"status": "fell back" if fallbacks else "ok"}
        if not count:
            end = {"status": "failed", "cause": "it gave no result"}
    except TimeoutError:
        end = {"status": "timed out", "cause": "--stretch gives it longer"}
    except subprocess.CalledProcessError as error:
        end = {"status": "failed", "cause": f"exit status {error.returncode}"}
    failed = "cause" in end
    details = {"fallbacks": fallbacks, "output": output.strip() if failed else ""}
    seconds = round(time.monotonic() - began)
    results.add(part, **end, seconds=seconds, **{k: v for k, v in details.items() if v})
    return not failed


def parse_result(line: str) -> dict[str, Any] | None:
    with suppress(ValueError):
        return json.loads(line) if line.startswith("{") else None
    return None


def run_parts(parts: Sequence[Part], results: Results, stretch: float = 1) -> list[str]:
    """The names of those that failed. Time that a part leaves over goes to the next."""
    failed, deadline = [], time.monotonic()
    for part in parts:
        deadline += stretch * part.seconds
        if not run_part(part, deadline, results):
            failed.append(part.name)
    return failed


def probe_hardware(seconds: float) -> str:
    """In a process of its own, so that this one holds none of the GPU's memory."""
    try:
        line = [sys.executable, "-c", _PROBE]
        done = subprocess.run(line, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        sys.exit(f"error: torch did not reach the GPU in {seconds:.0f} s. Check nvidia-smi.")
    if done.returncode or not done.stdout:
        sys.exit(f"{done.stderr}error: torch finds no GPU. --help tells how to rehearse without.")
    return done.stdout.splitlines()[-1]


def main() -> None:
    choices = CALLS | {part.name: [part] for parts in CALLS.values() for part in parts}
    listing = (f"call {n}: {' '.join(part.name for part in parts)}" for n, parts in CALLS.items())
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(listing),
        formatter_class=argparse.RawTextHelpFormatter,
    )
    parser.add_argument("names", nargs="*", help="calls or parts; default: all")
    parser.add_argument(
        "--out", type=Path, default=os.environ.get("OUT") or "results",
        help="the folder for the results and the log; default: $OUT, or else results",
    )  # fmt: skip
    parser.add_argument("--stretch", type=float, default=1, help="multiplies the time limits")
    args = parser.parse_args()
    if unknown := [name for name in args.names if name not in choices]:
        parser.error(f"there is no call or part {unknown[0]}. Choose from {', '.join(choices)}.")
    if not args.stretch > 0:
        parser.error("--stretch takes a number above 0.")
    for number in (signal.SIGTERM, signal.SIGHUP):  # unwinding kills the running part
        signal.signal(number, lambda number, _: sys.exit(128 + number))
    results = Results(args.out, probe_hardware(60 * max(1, args.stretch)))
    parts = [part for name in args.names or CALLS for part in choices[name]]
    failed = run_parts(parts, results, args.stretch)
    print(f"The results are in {results.path}, and all output is in {results.log}.")
    sys.exit(f"error: {', '.join(failed)} failed." if failed else 0)


if __name__ == "__main__":
    main()
