"""Joins the tasks of srun or mpirun, by translating their variables into those that torchrun would set."""

import os
import re
import sys
import zlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Final

from .options import under_torchrun


@dataclass(frozen=True)
class Launcher:
    """The names of a launcher's variables."""

    rank: str
    ranks: str
    local_rank: str
    local_ranks: str


# mpirun's come first, because inside a Slurm job it uses srun to start its own daemons. Slurm's come before
# plain PMI's, which srun may set too, and which say nothing of the host.
_LAUNCHERS: Final = (
    Launcher(*(f"OMPI_COMM_WORLD_{name}" for name in ("RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE"))),
    Launcher("PMI_RANK", "PMI_SIZE", "MPI_LOCALRANKID", "MPI_LOCALNRANKS"),
    # A batch script has SLURM_PROCID too, but is no step.
    Launcher("SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_LOCALID", "SLURM_STEP_TASKS_PER_NODE"),
    Launcher("PMI_RANK", "PMI_SIZE", "PMI_LOCAL_RANK", "PMI_LOCAL_SIZE"),
)
_JOB_IDS: Final = ("SLURM_JOB_ID", "SLURM_STEP_ID", "PMIX_NAMESPACE")
# These lie below the ports that Linux hands out to outgoing connections.
_PORTS: Final = range(20000, 30000)


def join_job() -> None:
    """Sets nothing under torchrun, or if this process is not one of several tasks."""
    os.environ.update(missing_variables(os.environ) if under_torchrun() else torchrun_variables(os.environ))
    if under_torchrun():
        port = os.environ.get("MASTER_PORT", "")
        if not (port.strip().isdecimal() and int(port) < 1 << 16):
            raise ValueError(
                f"MASTER_PORT is {port!r}; set it to a free TCP port of MASTER_ADDR in each task"
            )


def missing_variables(given: Mapping[str, str]) -> dict[str, str]:
    """A job's script may set RANK, WORLD_SIZE and MASTER_ADDR alone. All tasks would then take GPU 0."""
    try:
        found = torchrun_variables(given)
    except ValueError:
        return {}
    if "TORCHELASTIC_RUN_ID" in given or found.get("WORLD_SIZE") != given["WORLD_SIZE"]:
        return {}
    if given["RANK"] == "0" != found["RANK"]:
        print(
            f"warning: RANK is 0 in the launcher's task {found['RANK']}; if all tasks inherit it, unset it",
            file=sys.stderr,
        )
    return {name: value for name, value in found.items() if name not in given}


def torchrun_variables(given: Mapping[str, str]) -> dict[str, str]:
    present = [each for each in _LAUNCHERS if each.rank in given and each.ranks in given]
    if not present:
        return {}
    launcher = next((each for each in present if each.local_rank in given), present[0])
    ranks = _number(given, launcher.ranks)
    if ranks == 1:
        return {}  # As in a shell that srun started. The command then starts its own ranks.
    if launcher.local_rank not in given or launcher.local_ranks not in given:
        launcher = Launcher(launcher.rank, launcher.ranks, "LOCAL_RANK", "LOCAL_WORLD_SIZE")
    if launcher.local_ranks == "SLURM_STEP_TASKS_PER_NODE":
        local_ranks = _tasks_on_node(given[launcher.local_ranks], _number(given, "SLURM_NODEID"))
    else:
        local_ranks = _number(given, launcher.local_ranks)
    one_host = local_ranks == ranks
    job = " ".join(given.get(name, "") for name in _JOB_IDS)
    variables = {
        "RANK": str(_number(given, launcher.rank)),
        "WORLD_SIZE": str(ranks),
        "LOCAL_RANK": str(_number(given, launcher.local_rank)),
        "LOCAL_WORLD_SIZE": str(local_ranks),
        "MASTER_ADDR": given.get("MASTER_ADDR")
        or ("127.0.0.1" if one_host else _first_host(given, launcher)),
        "MASTER_PORT": given.get("MASTER_PORT") or str(_PORTS[zlib.crc32(job.encode()) % len(_PORTS)]),
    }
    if one_host:
        variables["GLOO_SOCKET_IFNAME"] = given.get("GLOO_SOCKET_IFNAME", "lo")
    return variables


def _number(given: Mapping[str, str], name: str) -> int:
    value = given.get(name, "")
    if not value.strip().isdecimal():
        raise ValueError(f"{name} is {value!r}, in a job of several tasks; set it to a number in each task")
    return int(value)


def _tasks_on_node(counts: str, node: int) -> int:
    """Slurm writes three nodes with 8, 8 and 4 tasks as "8(x2),4"."""
    runs = re.findall(r"(\d+)(?:\(x(\d+)\))?", counts)
    tasks = [int(count) for count, repeats in runs for _ in range(int(repeats or 1))]
    if node >= len(tasks):
        raise ValueError(
            f"SLURM_STEP_TASKS_PER_NODE is {counts!r}, which has no node {node}; start it with srun"
        )
    return tasks[node]


def _first_host(given: Mapping[str, str], launcher: Launcher) -> str:
    """The host of rank 0, from a list of Slurm's such as "gpu-[07-09,12],login"."""
    hosts = given.get("SLURM_STEP_NODELIST" if launcher.rank == "SLURM_PROCID" else "SLURM_JOB_NODELIST")
    if not hosts:
        raise ValueError(
            "MASTER_ADDR is not set, and the job spans several hosts; set it to the host of rank 0 in every "
            "task, as with mpirun -x MASTER_ADDR=HOST"
        )
    return re.sub(r"\[(\d+)[^\]]*\]", r"\1", hosts).split(",")[0]
