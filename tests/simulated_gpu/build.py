"""Compiles native/ once for each build of torch. It runs before torch is imported."""

import fcntl
import hashlib
import os
import subprocess
from pathlib import Path

SOURCES = Path(__file__).resolve().parent / "native"
CACHE = SOURCES.parents[2] / "build" / "simulated_gpu"


def build_library(torch_folder):
    """The path of the library for the torch in that folder. Many processes may ask at once."""
    files = [torch_folder / "version.py", *sorted(SOURCES.iterdir())]
    key = hashlib.sha256(b"".join([bytes(torch_folder), *map(Path.read_bytes, files)]))
    library = CACHE / f"device-{key.hexdigest()[:16]}.so"
    if not library.exists():
        CACHE.mkdir(parents=True, exist_ok=True)
        with open(CACHE / "lock", "w") as lock:
            fcntl.flock(lock, fcntl.LOCK_EX)
            if not library.exists():
                _compile(torch_folder, CACHE / "unfinished.so")
                (CACHE / "unfinished.so").rename(library)
    return library


def _compile(torch_folder, target):
    libraries = torch_folder / "lib"
    if (libraries / "libtorch_cuda.so").exists():
        raise RuntimeError("The simulated GPU needs torch's CPU build, and this one has CUDA.")
    line = [os.environ.get("CXX", "g++"), "-std=c++20", "-O1", "-shared", "-fPIC", "-o", target]
    line += [SOURCES / "device.cpp", "-isystem", torch_folder / "include"]
    line += [f"-L{libraries}", f"-Wl,-rpath,{libraries}", "-ltorch_cpu", "-lc10"]
    subprocess.run(line, check=True)
