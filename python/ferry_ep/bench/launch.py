"""Starts the benchmark's ranks, or joins those of torchrun."""

import argparse
import datetime
import json
import sys

import torch
import torch.distributed as dist

from .. import Error
from . import decode, measure, mps, plot, processes, report
from .options import Options, resolve, under_torchrun
from .processes import RankInfo


def run(arguments: argparse.Namespace) -> int:
    """Returns the exit status."""
    options = resolve(arguments)
    joined = processes.rank_from_torchrun(options) if under_torchrun() else None
    # Rank 0 draws, and other hosts need neither matplotlib nor the folder.
    if options.plot is not None and (joined is None or joined.rank == 0):
        plot.check(options.plot)
    if joined is not None:
        return _run_rank(options, "env://", joined)

    with processes.prepared_host(options) as (store, environment):
        ranks = [
            processes.start(_child, environment, options, f"file://{store}", info)
            for info in processes.ranks_on_this_host(options)
        ]
        # When one rank fails, the others end at their next wait for it.
        for process in ranks:
            process.join()
        for rank, process in enumerate(ranks):
            if (signal := -(process.exitcode or 0)) > 0:
                raise Error(f"rank {rank} was ended by signal {signal}; if memory ran out, lower --tokens")
        return int(any(process.exitcode for process in ranks))


def _child(options: Options, store: str, info: RankInfo) -> None:
    try:
        sys.exit(_run_rank(options, store, info))
    except (RuntimeError, ValueError) as error:
        sys.exit(f"ferry bench: rank {info.rank}: {error}")
    except KeyboardInterrupt:
        sys.exit(130)


def _run_rank(options: Options, store: str, info: RankInfo) -> int:
    session = processes.open_session(options, info)
    if session.sharing and info.rank == 0 and not mps.running():
        print("warning: ranks take turns on a GPU without MPS, so the times mean little", file=sys.stderr)

    # Checking a result can take longer than any wait inside a call.
    timeout = datetime.timedelta(seconds=max(options.timeout, 300))
    dist.init_process_group("gloo", store, timeout, options.ranks, info.rank)
    try:
        with torch.no_grad():
            result = (decode.Decode if options.decode else measure.Benchmark)(session).run()
    finally:
        dist.destroy_process_group()
    if info.rank == 0:
        print(json.dumps(result) if options.json else report.table(result), flush=True)
        if options.plot is not None:
            plot.save(result, options.plot)
    return 0 if result["verified"] else 1
