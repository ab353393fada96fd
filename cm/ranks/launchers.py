"""Who this process is, read from the variables of the launcher that started it."""

import os
import re
from collections.abc import Mapping
from dataclasses import dataclass

from cm.errors import UserError

# torchrun and mpiexec come before Slurm, because inside an allocation they inherit its variables.
_VARIABLES = {
    "torchrun": ("RANK", "WORLD_SIZE", "LOCAL_RANK"),
    "Open MPI": ("OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_RANK"),
    "MPICH": ("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID"),
    "Slurm": ("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID"),
}
_LAST_REAL_STEP = 0xFFFFFFF0  # higher ids mark the batch script and interactive shells


@dataclass(frozen=True)
class Launch:
    """`local_rank` is None where the launcher doesn't tell."""

    launcher: str = "none"
    rank: int = 0
    size: int = 1
    local_rank: int | None = 0


def detect(env: Mapping[str, str] = os.environ) -> Launch:
    """The first launcher whose variables are set."""
    in_step = "SLURM_STEP_NUM_TASKS" in env and (
        _number(env, "SLURM_STEP_ID") <= _LAST_REAL_STEP if "SLURM_STEP_ID" in env else False
    )
    for launcher, (rank, size, local) in _VARIABLES.items():
        if rank not in env or size not in env or (launcher == "Slurm" and not in_step):
            continue
        if launcher == "MPICH" and in_step and local not in env:
            continue  # srun --mpi=pmi2 sets the PMI variables too
        local_rank = _number(env, local) if local in env else None
        launch = Launch(launcher, _number(env, rank), _number(env, size), local_rank)
        if launch.rank >= launch.size:
            raise UserError(f"{rank}={env[rank]} is not below {size}={env[size]}. Unset both.")
        return launch
    return Launch()


def slurm_address(env: Mapping[str, str] = os.environ) -> tuple[str, int]:
    """Where the ranks of a Slurm step meet: its first node, at a port derived from its ids."""
    nodes = env.get("SLURM_STEP_NODELIST", "")
    first = re.sub(r"\[(\d+)[^\]]*\]", r"\1", nodes).split(",")[0]
    alone = not re.search(r",|\[\d+-", nodes)
    # Below Linux's ephemeral ports, which any connection on the node may hold.
    port = 15000 + (int(env.get("SLURM_JOB_ID", 0)) * 101 + int(env["SLURM_STEP_ID"])) % 17000
    host = "127.0.0.1" if alone else env.get("MASTER_ADDR", first)
    return host, _number(env, "MASTER_PORT") if "MASTER_PORT" in env else port


def _number(env: Mapping[str, str], name: str) -> int:
    if not env[name].isdigit():
        raise UserError(f"{name}={env[name]!r} is not a number. Unset it or let a launcher set it.")
    return int(env[name])
