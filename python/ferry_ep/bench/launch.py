"""Starts the benchmark's ranks, or joins those of torchrun."""

import contextlib
import datetime
import json
import multiprocessing
import os
import sys
import tempfile

import torch
import torch.distributed as dist

from .. import Error
from . import decode, measure, mps, report
from .options import Options, under_torchrun
from .session import Session


def launch(options: Options) -> int:
    """Returns the exit status."""
    if under_torchrun():
        local_rank = int(os.environ.get("LOCAL_RANK", "0"))
        local_ranks = int(os.environ.get("LOCAL_WORLD_SIZE", options.ranks))
        return _run_rank(options, "env://", int(os.environ["RANK"]), local_rank, local_ranks)

    sharing = options.device == "cuda" and options.ranks > torch.cuda.device_count()
    daemon: contextlib.AbstractContextManager[dict[str, str]]
    daemon = mps.private_daemon() if sharing else contextlib.nullcontext({})
    with daemon as settings, tempfile.TemporaryDirectory(prefix="ferry-bench-") as folder:
        environment = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", **settings}
        # The server imports torch once, and has touched no GPU when it forks the ranks.
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload([__name__])
        ranks = [
            context.Process(
                target=_child, args=(options, f"file://{folder}/store", rank, environment), daemon=True
            )
            for rank in range(options.ranks)
        ]
        for process in ranks:
            process.start()
        # When one rank fails, the others end at their next wait for it.
        for process in ranks:
            process.join()
        for rank, process in enumerate(ranks):
            if (signal := -(process.exitcode or 0)) > 0:
                raise Error(f"rank {rank} was ended by signal {signal}; if memory ran out, lower --tokens")
        return int(any(process.exitcode for process in ranks))


def _child(options: Options, store: str, rank: int, environment: dict[str, str]) -> None:
    os.environ.update(environment)
    try:
        sys.exit(_run_rank(options, store, rank, rank, options.ranks))
    except (RuntimeError, ValueError) as error:
        sys.exit(f"ferry bench: rank {rank}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _run_rank(options: Options, store: str, rank: int, local_rank: int, local_ranks: int) -> int:
    torch.set_num_threads(max(1, len(os.sched_getaffinity(0)) // local_ranks))
    device = torch.device("cpu")
    ranks_per_gpu = 0
    if options.device == "cuda":
        device = torch.device("cuda", local_rank % torch.cuda.device_count())
        torch.cuda.set_device(device)
        ranks_per_gpu = -(-local_ranks // torch.cuda.device_count())
    session = Session(options, device, rank, ranks_per_gpu)
    if session.sharing and rank == 0 and not mps.running():
        print("warning: ranks take turns on a GPU without MPS, so the times mean little", file=sys.stderr)

    # Checking a result can take longer than any wait inside a call.
    timeout = datetime.timedelta(seconds=max(options.timeout, 300))
    dist.init_process_group("gloo", store, timeout, options.ranks, rank)
    try:
        with torch.no_grad():
            result = (decode.Decode if options.decode else measure.Benchmark)(session).run()
    finally:
        dist.destroy_process_group()
    if rank == 0:
        print(json.dumps(result) if options.json else report.table(result), flush=True)
    return 0 if result["verified"] else 1
