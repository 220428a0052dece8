"""Starts a command's ranks as processes on this host, or finds this rank's index under torchrun."""

import contextlib
import multiprocessing
import os
import tempfile
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from multiprocessing.process import BaseProcess
from typing import Any

import torch

from . import mps
from .options import Options, under_torchrun
from .session import Session


@dataclass(frozen=True)
class RankInfo:
    """A rank's index in the group and on its host, and the number of ranks on that host."""

    rank: int
    local_rank: int
    local_ranks: int


def rank_from_torchrun(options: Options) -> RankInfo:
    local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", options.ranks))
    return RankInfo(int(os.environ["RANK"]), int(os.environ.get("LOCAL_RANK", "0")), local_ranks)


def ranks_on_this_host(options: Options) -> list[RankInfo]:
    return [RankInfo(rank, rank, options.ranks) for rank in range(options.ranks)]


@contextlib.contextmanager
def prepared_host(options: Options) -> Iterator[tuple[str, dict[str, str]]]:
    """For ranks that all run here. Yields a path for their store, and what to add to their environment."""
    sharing = options.device == "cuda" and options.ranks > torch.cuda.device_count() > 0
    with (
        mps.private_daemon(sharing) as settings,
        tempfile.TemporaryDirectory(prefix="ferry-ranks-") as folder,
    ):
        yield f"{folder}/store", {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **settings}


def start(target: Callable[..., None], environment: dict[str, str], *arguments: Any) -> BaseProcess:
    # The server imports torch once, and has touched no GPU when it forks the ranks. It may be older than
    # this process's environment, so all of that is passed on.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload([target.__module__])
    process = context.Process(
        target=_enter, args=(target, {**os.environ, **environment}, arguments), daemon=True
    )
    process.start()
    return process


def _enter(target: Callable[..., None], environment: dict[str, str], arguments: tuple[Any, ...]) -> None:
    os.environ.update(environment)
    target(*arguments)


def open_session(options: Options, info: RankInfo) -> Session:
    """Takes this rank's share of the host's cores, and its GPU."""
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // info.local_ranks))
    if options.device == "cpu":
        return Session(options, torch.device("cpu"), info.rank, 0)
    device = torch.device("cuda", info.local_rank % torch.cuda.device_count())
    torch.cuda.set_device(device)
    # With srun's --gpus-per-task, a rank sees only its own.
    own_gpus = (
        "SLURM_GPUS_PER_TASK" in os.environ and under_torchrun() and "TORCHELASTIC_RUN_ID" not in os.environ
    )
    return Session(
        options, device, info.rank, 1 if own_gpus else -(-info.local_ranks // torch.cuda.device_count())
    )
