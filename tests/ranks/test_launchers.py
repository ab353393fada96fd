"""The same command under each launcher, and the ways that a launch goes wrong."""

import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from cm.errors import UserError
from cm.ranks import launchers, network
from cm.ranks.launchers import Launch
from tests import support
from tests.support import TINY, difference, finish, launch, script, start

STEP = {
    "SLURM_PROCID": "3",
    "SLURM_LOCALID": "1",
    "SLURM_STEP_NUM_TASKS": "4",
    "SLURM_STEP_ID": "0",
}


def srun(line, size=2):
    """What srun sets, by its manual."""
    shared = {"SLURM_STEP_ID": "0", "SLURM_STEP_NUM_TASKS": str(size), "SLURM_NTASKS": str(size)}
    shared |= {"SLURM_STEP_NODELIST": "node7", "MASTER_PORT": str(support.free_port())}
    tasks = [
        start(line, env=shared | {"SLURM_PROCID": str(r), "SLURM_LOCALID": str(r)})
        for r in range(size)
    ]
    return [finish(task) for task in tasks]


@pytest.mark.parametrize("kind", ["openmpi", "torchrun", "srun"])
def test_every_launcher_trains_the_same_model(kind, tmp_path_factory):
    reference = tmp_path_factory.getbasetemp() / "by-mpiexec"
    if not reference.exists():
        out = launch(script("image_train", out_dir=reference, **TINY), 2).ok().out
        assert all(f"rank {rank} of 2: {os.uname().nodename}, cpu" in out for rank in (0, 1))
    line = script("image_train", out_dir="run", **TINY)
    for result in srun(line) if kind == "srun" else [launch(line, 2, kind)]:
        result.ok()
    assert difference(reference / "model000006.pt", "run/model000006.pt") == 0


@pytest.mark.parametrize(
    "env, expected",
    [
        (STEP, Launch("Slurm", 3, 4, 1)),
        ({"SLURM_PROCID": "0", "SLURM_LOCALID": "0", "SLURM_NTASKS": "8"}, Launch()),
        (STEP | {"SLURM_STEP_ID": "4294967290"}, Launch()),
        (STEP | {"RANK": "5", "WORLD_SIZE": "8", "LOCAL_RANK": "2"}, Launch("torchrun", 5, 8, 2)),
        (STEP | {"PMI_RANK": "3", "PMI_SIZE": "4"}, Launch("Slurm", 3, 4, 1)),
        (
            STEP | {"PMI_RANK": "6", "PMI_SIZE": "8", "MPI_LOCALRANKID": "0"},
            Launch("MPICH", 6, 8, 0),
        ),
    ],
)
def test_detection(env, expected):
    assert launchers.detect(env) == expected


def test_slurm_meets_at_its_first_node():
    assert (
        launchers.slurm_address(STEP | {"SLURM_STEP_NODELIST": "gpu-[007-009,012],big1"})[0]
        == "gpu-007"
    )
    with pytest.raises(UserError, match="RANK"):
        launchers.detect({"RANK": "two", "WORLD_SIZE": "4"})


def test_a_host_is_reached_by_its_nearest_address(monkeypatch):
    monkeypatch.setattr("socket.gethostbyname", lambda _: "127.0.1.1")
    theirs, mine = (
        ["127.0.0.1", "172.17.0.1", "192.168.9.4", "10.1.0.7"],
        ["172.17.0.1", "10.1.0.8"],
    )
    assert network.address_of("other", theirs, mine) == "10.1.0.7"


def test_doctor_reports_every_rank():
    out = launch(
        script("doctor"), 2, env={"CUDA_VISIBLE_DEVICES": "98,99", "OMP_NUM_THREADS": None}
    )
    assert out.ok().err.count("names no usable GPU") == 1
    threads = max(1, len(os.sched_getaffinity(0)) // 2)
    for word in (
        "rank 1: host",
        f"cpu ({threads} threads)",
        "MPI library",
        "attention",
        "collective: ok",
    ):
        assert word in out.out


def test_a_mistake_is_told_once_and_fails_every_rank():
    launch(script("image_train", data_dri="x"), 2).refused("Did you mean --data_dir")
    results = srun(script("image_sample", model_path="nowhere.pt"))
    assert [result.code for result in results] == [1, 1]
    assert sum(result.err.count("nowhere.pt does not exist") for result in results) == 1


def test_the_wrong_mpi_library_never_gives_lone_ranks():
    support.launcher("openmpi", 1)
    hydra = subprocess.run(
        [support.launcher("mpiexec", 1)[0], "--version"], capture_output=True, text=True
    )
    if "HYDRA" not in hydra.stdout:
        pytest.skip("needs MPICH beside Open MPI")
    launch(script("doctor"), 2, env={"MPI4PY_LIBMPI": "libmpi.so.40"}).refused(
        "Open MPI", "MPI4PY_LIBMPI"
    )


def test_one_process_needs_no_mpi_group_or_lookup():
    Path("broken").mkdir()
    Path("broken/mpi4py.py").write_text("raise ImportError('DLL load failed')")
    env = {"PYTHONPATH": os.pathsep.join(["broken", str(support.ROOT)])}
    code = f"""
import socket, torch, cm
socket.getaddrinfo = socket.gethostbyname = torch.distributed.init_process_group = None
print(cm.sample(cm.load(cm.train(**{TINY})), 2).shape)
"""
    assert "[2, 1, 8, 8]" in launch([sys.executable, "-c", code], env=env).ok().out
    launch(script("doctor"), 2, env=env).refused("DLL load failed", "pip install")


def test_a_missing_rank_times_out_with_advice():
    env = {"RANK": "0", "WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "CM_STARTUP_TIMEOUT": "1"}
    result = launch(script("doctor"), env=env | {"MASTER_PORT": str(support.free_port())})
    result.refused("ranks [1]", "NCCL_P2P_DISABLE=1")


def test_a_hung_first_collective_ends_every_rank():
    code = """
import os, time
from cm import dist_util
total = dist_util.total
def stuck(tensor):
    time.sleep(60 * dist_util.rank())
    return total(tensor)
def choose(*arguments, real=dist_util._select):
    os.environ["CM_STARTUP_TIMEOUT"] = "2"
    return real(*arguments)
dist_util.total, dist_util._select = stuck, choose
dist_util.setup_dist()
"""
    finish(start([sys.executable, "-c", code], 2), 50).refused(
        "first collective", "NCCL_P2P_DISABLE=1"
    )


def test_several_gpus_without_a_launcher_start_a_process_each():
    """The GPUs are pretended; the processes and their group are real."""
    Path("two.py").write_text("""
import torch
from cm.cli.main import run
from cm.ranks import devices
devices.check_visible = lambda gpus: None
devices.choose = lambda gpus, i, _: print("takes", gpus[i], flush=True) or torch.device("cpu")
run("doctor")
""")
    out = launch([sys.executable, "two.py", "--multi_gpu", "2,0"]).ok().out
    assert all(text in out for text in ("takes 2", "takes 0", "summed over 2 ranks"))
    launch(script("doctor", gpus="1,")).refused("GPU 1", "0 GPU(s)")


def test_ranks_listen_on_loopback_and_wait_without_spinning():
    code = """
import os, time
from cm import dist_util
dist_util.setup_dist()
began = time.process_time()
dist_util.from_rank0(lambda: time.sleep(1.5))
assert time.process_time() - began < 0.5, "it spins"
links = (f"/proc/self/fd/{fd}" for fd in os.listdir("/proc/self/fd"))
mine = {os.readlink(link) for link in links if os.path.exists(link)}
tables = filter(os.path.exists, ("/proc/net/tcp", "/proc/net/tcp6"))
rows = [row.split() for table in tables for row in open(table)]
hosts = {r[1].split(":")[0] for r in rows if r[3] == "0A" and f"socket:[{r[9]}]" in mine}
assert hosts == {"0100007F"}, hosts
"""
    launch([sys.executable, "-c", code], 2, "openmpi").ok()  # MPICH leaves a listener of its own


def test_openais_helpers_load_and_sync():
    code = """
import torch
from cm import dist_util
dist_util.setup_dist()
if dist_util.rank() == 0:
    torch.save({"w": torch.arange(3.0)}, "only0.pt")
path = "only0.pt" if dist_util.rank() == 0 else "never-read.pt"
assert dist_util.load_state_dict(path, map_location=dist_util.dev())["w"].tolist() == [0, 1, 2]
weight = torch.nn.Parameter(torch.full((2, 2), dist_util.rank() + 1.0))
dist_util.sync_params([weight])
assert weight.sum() == 4
"""
    launch([sys.executable, "-c", code], 2).ok()


@pytest.mark.netns
def test_two_hosts_in_network_namespaces():
    names = {f"cm{os.getpid()}{side}": f"10.231.0.{n}" for n, side in enumerate("ab", 1)}
    a, b = names
    setup = [
        f"netns add {a}",
        f"netns add {b}",
        f"link add eth9 netns {a} type veth peer name eth9 netns {b}",
    ]
    for name, address in names.items():
        setup += [
            f"-n {name} addr add {address}/24 dev eth9",
            f"-n {name} link set eth9 up",
            f"-n {name} link set lo up",
        ]
    remote = Path("remote-shell").absolute()  # stands in for ssh
    remote.write_text(
        f'#!/bin/sh\nhost=$1; shift\n[ "$host" = {names[a]} ] && space={a} || space={b}\n'
        'exec ip netns exec $space unshare --uts sh -c "hostname $space; $*"\n'
    )
    remote.chmod(0o755)
    try:
        for line in setup:
            subprocess.run([shutil.which("ip"), *line.split()], check=True)
        hydra = [
            *support.launcher("mpiexec", 2),
            "-hosts",
            ",".join(names.values()),
            "-iface",
            "eth9",
        ]
        hydra += ["-launcher", "rsh", "-launcher-exec", str(remote)]
        out = (
            launch(
                ["ip", "netns", "exec", a, *hydra, *script("image_train", out_dir="far", **TINY)]
            )
            .ok()
            .out
        )
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name])
    assert f"rank 1 of 2: {b}" in out
    launch(script("image_train", out_dir="near", **TINY), 2).ok()
    assert difference("far/model000006.pt", "near/model000006.pt") == 0
