"""The command `ferry bench`: starts the ranks, or joins those of a launcher."""

import argparse
import json
import os
import sys

import torch
import torch.distributed as dist

from .. import Error, _native
from . import decode, launchers, loads, measure, mps, plot, processes, report
from . import options as shared
from .options import Options, given, under_torchrun
from .process_group import open_process_group
from .processes import RankInfo

SUMMARY = "Check and time dispatch and combine, beside a baseline in plain torch."
_MAX_LINK_DELAY = 1000


def add_arguments(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("--decode", action="store_true", help="small batches: each half of a call, and graph replays")
    shared.add_rank_arguments(parser)
    add(
        "--tokens",
        type=int,
        metavar="T",
        help="per rank; default: 4096 on GPUs, 1024 on CPU, 128 for --decode",
    )
    shared.add_model_arguments(parser)
    loads.add_arguments(parser)
    add("--num-sms", type=int, metavar="S", help="per rank; default: what fills the link, 16 for --decode")
    add("--calls", type=int, help="per timed run; default: 10 on GPUs, 3 on CPU")
    add("--runs", type=int, default=5, help="a figure is their median; default: %(default)s")
    add(
        "--link-delay",
        type=float,
        metavar="US",
        help="plays a link on which a load from a peer takes this long; on GPUs; default: FERRY_LINK_DELAY",
    )
    add("--no-baseline", dest="baseline", action="store_false", help="skip the baseline")
    add(
        "--plot",
        metavar="FILE",
        help="also draws time against batch size, traffic and loads; needs matplotlib",
    )


def _link_delay_in_force() -> float:
    setting = next(setting for setting in _native.settings() if setting["name"] == "FERRY_LINK_DELAY")
    if setting["problem"]:
        raise ValueError(setting["problem"])
    return float(setting["value"] or 0)


def _resolve(arguments: argparse.Namespace) -> Options:
    shared.check_rank_arguments(arguments)
    device = shared.choose_device(arguments.device)
    gpus = torch.cuda.device_count() if device == "cuda" else 0
    ranks = shared.choose_ranks(arguments.ranks, gpus)
    # Ranks that can only take turns on a GPU lose milliseconds at each wait.
    usual = 1024 if device == "cpu" else 4096 if ranks <= gpus or mps.available() else 128
    tokens = given(arguments, "tokens", 128 if arguments.decode else usual, minimum=int(arguments.decode))
    if arguments.plot is not None and tokens == 0:
        raise ValueError("--tokens is 0, which leaves --plot nothing to draw; use 1 or more")
    if arguments.link_delay is None:
        arguments.link_delay = _link_delay_in_force()
    if not 0 <= arguments.link_delay <= _MAX_LINK_DELAY:
        raise ValueError(
            f"--link-delay is {arguments.link_delay}; use microseconds from 0 to {_MAX_LINK_DELAY}"
        )
    if arguments.link_delay and device != "cuda":
        raise ValueError(f"--link-delay is {arguments.link_delay}, but the ranks are on CPU; leave it out")
    values = shared.values_for(Options, arguments, device=device, ranks=ranks, tokens=tokens)
    for name, default in (("num_sms", 0), ("calls", 10 if device == "cuda" else 3), ("runs", 5)):
        values[name] = given(arguments, name, default) or None
    values |= shared.model_of(arguments, ranks, tokens)
    values |= loads.resolve(arguments, values["experts"], ranks)
    if values["spare_experts"] and (arguments.decode or tokens == 0):
        other = "--decode is set" if arguments.decode else "--tokens is 0"
        raise ValueError(f"--spare-experts is {values['spare_experts']}, but {other}; leave one of them out")
    return Options(**values)


def run(arguments: argparse.Namespace) -> int:
    """Returns the exit status."""
    launchers.join_job()
    options = _resolve(arguments)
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
    os.environ.update(FERRY_LINK_DELAY=str(options.link_delay))
    session = processes.open_session(options, info)
    if session.sharing and info.rank == 0 and not mps.running():
        print("warning: ranks take turns on a GPU without MPS, so the times mean little", file=sys.stderr)

    open_process_group(store, info.rank, options.ranks, options.timeout)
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
