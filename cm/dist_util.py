"""From a launcher's rank to a GPU and a process group, and the collectives that cm uses.

A single process needs neither MPI nor a process group; every function here works without one.
"""

import atexit
import io
import json
import os
import pickle
import socket
import sys
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, NoReturn, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from cm import log, storage, torch_files
from cm.errors import UserError, explain, first_line
from cm.ranks import devices, launchers, lifeline, network, rendezvous

__all__ = ["dev", "load_state_dict", "rank", "setup_dist", "sync_params", "world_size"]

T = TypeVar("T")
_ADVICE = (
    "Check that the hosts reach each other; set MASTER_ADDR, GLOO_SOCKET_IFNAME and "
    "NCCL_SOCKET_IFNAME if they have several networks. If GPUs hang on one host, try "
    "NCCL_P2P_DISABLE=1. CM_STARTUP_TIMEOUT sets the wait in seconds."
)
_MPI_ABI = {"MPICH": "mpich", "Open MPI": "openmpi"}


@dataclass
class _Job:
    device: torch.device | None = None
    lifeline: "lifeline.Hub | lifeline.Spoke | None" = None
    mpi_library: str = "not used"
    ranks_here: int = 1
    host_group: "dist.ProcessGroup | None" = None
    failure: str = ""


job = _Job()


def setup_dist(gpus: Sequence[int] = ()) -> None:
    """Select this rank's device and, with several ranks, start NCCL or gloo.

    `gpus` are indices among the visible GPUs. Later calls do nothing, and a process group that
    the caller has started is used as it is, with the current CUDA device.
    """
    if job.device is not None:
        return
    launch = launchers.detect()
    if dist.is_initialized():
        log.state.rank = rank()
        on_gpu = torch.cuda.is_available()
        device = torch.device(f"cuda:{torch.cuda.current_device()}" if on_gpu else "cpu")
        if "gloo" not in dist.get_backend_config():
            job.host_group = dist.new_group(backend="gloo")
    elif launch.size > 1:
        log.state.rank = launch.rank
        device = _join(launch, gpus)
    else:
        device = _select(gpus, 0, 1)
        if launch.launcher != "none":
            devices.share_cores(1)
    job.device = device
    where = f"{socket.gethostname()}, {devices.describe(device)}"
    log.say(f"rank {rank()} of {world_size()}: {where}", every_rank=True)


def dev() -> torch.device:
    """This rank's device."""
    setup_dist()
    assert job.device is not None
    return job.device


def rank() -> int:
    """This process's rank; 0 without a process group."""
    return dist.get_rank() if dist.is_initialized() else 0


def world_size() -> int:
    """The number of ranks; 1 without a process group."""
    return dist.get_world_size() if dist.is_initialized() else 1


def load_state_dict(path: str | os.PathLike[str], map_location: Any = "cpu") -> Any:
    """Read a torch file once for the job, without running code from it. All ranks must call."""
    state = from_rank0(lambda: torch_files.read(storage.absolute(os.fspath(path))))
    if str(map_location) != "cpu":
        for key, value in state.items():
            if isinstance(value, Tensor):
                state[key] = value.to(map_location)
    return state


def sync_params(params: Iterable[Tensor], source: int = 0) -> None:
    """Overwrite tensors with those of rank `source`. All ranks must call."""
    if world_size() > 1:
        for param in params:
            dense = param.detach().contiguous()
            dist.broadcast(dense, source, _group_for(dense))
            param.detach().copy_(dense)


def from_rank0(work: Callable[[], T]) -> T:
    """Do `work` on rank 0 only. Every rank gets its result, or raises its UserError."""
    if world_size() == 1:
        return work()
    tensors: list[Tensor] = []

    class Packer(pickle.Pickler):  # tensors travel beside the pickle, to spare a copy of them
        def persistent_id(self, obj: Any) -> Any:
            if not isinstance(obj, Tensor):
                return None
            tensors.append(obj.detach().contiguous())
            return tuple(obj.shape), obj.dtype

    class Unpacker(pickle.Unpickler):
        def persistent_load(self, pid: Any) -> Tensor:
            tensors.append(torch.empty(pid[0], dtype=pid[1]))
            return tensors[-1]

    packet: list[Any] = [None]
    result: T | UserError
    if rank() == 0:
        try:
            result = work()
        except UserError as error:
            result = error
        Packer(buffer := io.BytesIO()).dump(result)
        packet = [buffer.getvalue()]
    dist.broadcast_object_list(packet, 0)
    if rank() != 0:
        result = Unpacker(io.BytesIO(packet[0])).load()
    for tensor in tensors:
        dist.broadcast(tensor, 0, _group_for(tensor))
    if isinstance(result, UserError):
        raise result
    return result


def gather(value: T) -> list[T]:
    """Every rank's value on rank 0, in rank order; an empty list on the others."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size() if rank() == 0 else []
    dist.gather_object(value, values or None, dst=0)
    return values


def all_gather(value: T) -> list[T]:
    """Every rank's value on every rank, in rank order."""
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def total(tensor: Tensor) -> Tensor:
    """Sum over the ranks, in place. A CPU tensor goes through gloo and stalls no GPU."""
    if world_size() > 1:
        dist.all_reduce(tensor, group=_group_for(tensor))
    return tensor


def _group_for(tensor: Tensor) -> dist.ProcessGroup | None:
    """A caller's own group may be NCCL alone, which takes no CPU tensors."""
    return None if tensor.is_cuda else job.host_group


@contextmanager
def deadline(what: str) -> Iterator[None]:
    """End the job if the collectives inside hang, as they do on a broken network."""
    stuck = f"error: {what} took over {_timeout():g} s. {_ADVICE}"
    watchdog = threading.Timer(_timeout(), abort, [stuck])
    watchdog.daemon = True
    watchdog.start()
    try:
        yield
    except RuntimeError as error:
        raise UserError(f"{what} failed: {first_line(error)}. {_ADVICE}") from error
    finally:
        watchdog.cancel()


def _timeout() -> float:
    text = os.environ.get("CM_STARTUP_TIMEOUT", "120")
    if not text.replace(".", "", 1).isdecimal():
        raise UserError(f"CM_STARTUP_TIMEOUT={text} is not a number of seconds. Unset it.")
    return float(text)


def abort(text: str) -> NoReturn:
    """End the whole job with a non-zero status. Only the first rank's text is shown."""
    if job.lifeline is not None:
        job.lifeline.fail(text)
    lifeline.die(text)


@contextmanager
def noting_failure() -> Iterator[None]:
    """A caller may catch this rank's error and exit, while the others wait in a collective."""
    job.failure = ""
    try:
        yield
    except Exception as error:
        job.failure = explain(error)
        raise


def _select(gpus: Sequence[int], local_rank: int, local_size: int) -> torch.device:
    device = devices.choose(gpus, local_rank, local_size)
    if device.type == "cuda":
        torch.cuda.set_device(device)  # before any other call creates a context on GPU 0
    return device


def _join(launch: launchers.Launch, gpus: Sequence[int]) -> torch.device:
    timeout = _timeout()
    try:
        meeting = rendezvous.meet(launch, *_meeting_point(launch), timeout)
    except (OSError, dist.DistError) as error:
        raise UserError(f"The ranks could not meet: {first_line(error)}. {_ADVICE}") from error
    job.lifeline = meeting.lifeline
    sys.excepthook = lambda _, error, __: abort(explain(error))
    atexit.register(_leave)

    here = [r for r, host in enumerate(meeting.hosts) if host == meeting.hosts[launch.rank]]
    job.ranks_here = len(here)
    local_rank = here.index(launch.rank) if launch.local_rank is None else launch.local_rank
    device = _select(gpus, local_rank, max(len(here), local_rank + 1))
    mine = json.dumps([devices.identity(device), sorted(devices.cores())])
    peers = [
        json.loads(p) for p in rendezvous.exchange(meeting.store, launch, "gpu", mine, timeout)
    ]
    devices.check_distinct([card for card, _ in peers])
    devices.share_cores(sum(not devices.cores().isdisjoint(peers[r][1]) for r in here))

    if meeting.interface:  # left alone, gloo listens on whatever the host's name resolves to
        os.environ.setdefault("GLOO_SOCKET_IFNAME", meeting.interface)
        if len(here) == launch.size:
            os.environ.setdefault("NCCL_SOCKET_IFNAME", meeting.interface)
    with deadline("A first collective"):
        dist.init_process_group(
            "cpu:gloo,cuda:nccl" if device.type == "cuda" else "gloo",
            store=meeting.store,
            rank=launch.rank,
            world_size=launch.size,
            timeout=timedelta(hours=2),  # rank 0 may list or download for long; deaths end sooner
        )
        total(torch.ones(1, device=device)).item()
    return device


def _leave() -> None:
    if job.lifeline is not None:
        job.lifeline.leave(job.failure)
    if dist.is_initialized():
        dist.destroy_process_group()


def _meeting_point(launch: launchers.Launch) -> tuple[str, int, socket.socket | None]:
    """The store's host and port, and on the rank that serves it, its socket."""
    if launch.launcher in _MPI_ABI:
        return _meeting_point_by_mpi(launch)
    if launch.launcher == "Slurm":
        host, port = launchers.slurm_address()
    elif "MASTER_ADDR" in os.environ and os.environ.get("MASTER_PORT", "").isdigit():
        host, port = os.environ["MASTER_ADDR"], int(os.environ["MASTER_PORT"])
    else:
        raise UserError(
            "RANK and WORLD_SIZE are set without MASTER_ADDR and MASTER_PORT. "
            "Set those too, or start with torchrun or mpiexec."
        )
    serves = launch.rank == 0 and os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True"
    return host, port, rendezvous.listen(host, port) if serves else None


def _meeting_point_by_mpi(launch: launchers.Launch) -> tuple[str, int, socket.socket | None]:
    mpi, ours = _start_mpi(launch)
    world, addresses = mpi.COMM_WORLD, list(network.interfaces())
    hosts = world.allgather(socket.gethostname())
    alone = len(set(hosts)) == 1
    listener = rendezvous.listen(network.LOOPBACK if alone else "") if launch.rank == 0 else None
    port, its_addresses = world.bcast((listener and listener.getsockname()[1], addresses))
    if ours:  # MPI's waits spin, and an initialised MPI hangs a failing job at exit
        mpi.Finalize()
    if hosts[launch.rank] == hosts[0]:
        return network.LOOPBACK, port, listener
    host = os.environ.get("MASTER_ADDR") or network.address_of(hosts[0], its_addresses, addresses)
    return host, port, listener


def _start_mpi(launch: launchers.Launch) -> tuple[Any, bool]:
    """mpi4py's MPI module on the launcher's own library, and whether we initialised it."""
    abi = _MPI_ABI[launch.launcher]
    mend = (
        f"Install {launch.launcher}'s library and set MPI4PY_LIBMPI to its libmpi.so, use the "
        'mpiexec that comes with pip install ".[mpi]", or start with torchrun, which needs no MPI.'
    )
    try:
        import mpi4py

        if "mpi4py.MPI" not in sys.modules:
            mpi4py.rc.initialize = False
            if abi == "openmpi" and sys.platform == "linux":  # else the mpich wheel would win
                names = ["libmpi.so.40", os.path.join(sys.prefix, "lib", "libmpi.so.40")]
                os.environ.setdefault("MPI4PY_LIBMPI", os.pathsep.join(names))
        from mpi4py import MPI
    except (ImportError, RuntimeError) as error:
        raise UserError(
            f"mpi4py cannot load an MPI library ({first_line(error)}). {mend}"
        ) from error
    vendor, version = MPI.get_vendor()
    job.mpi_library = f"{vendor} {'.'.join(map(str, version))}"
    mismatch = f"The launcher is {launch.launcher}'s, but mpi4py loaded {job.mpi_library}"
    if (vendor == "Open MPI") != (abi == "openmpi"):
        raise UserError(f"{mismatch}. {mend}")
    ours = not MPI.Is_initialized()
    if ours:
        MPI.Init()
    if MPI.COMM_WORLD.size != launch.size:
        raise UserError(f"{mismatch}, which sees {MPI.COMM_WORLD.size} rank(s). {mend}")
    return MPI, ours
