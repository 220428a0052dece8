"""The command `ferry doctor`: starts the ranks, gathers their findings and prints the report.

Each rank's checks run in a child process, the probe, also under torchrun. A crash or a hang in a driver or a
plugin then ends only the probe, and appears in the report.
"""

import argparse
import contextlib
import json
import multiprocessing
import multiprocessing.connection
import os
import signal
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from multiprocessing.process import BaseProcess
from typing import Final

import torch

from .. import window_bytes_for
from ..bench import launchers, processes
from ..bench import options as shared
from ..bench.options import Options, under_torchrun
from ..bench.processes import RankInfo
from . import report, summary
from .checks import Findings, RankChecks, empty_findings
from .store import MAX_POLL_SECONDS, RankStore, StoreAddress

SUMMARY = "Check the GPUs, the network and the settings, and try an exchange between the ranks."
_HIDDEN: Final = 4096
_TOPK: Final = 4
_MAX_MEGABYTES: Final = 4096
_EXIT_SECONDS: Final = 5
_DEBUG_HINT: Final = "read its standard error with FERRY_LOG=debug, and dmesg for a driver's faults"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    shared.add_rank_arguments(parser)
    parser.add_argument(
        "--megabytes", type=int, metavar="M", help="of each timed call; default: 64 on GPUs, 8 on CPU"
    )


def _resolve(arguments: argparse.Namespace) -> Options:
    """The options of the exchange that is tested."""
    shared.check_rank_arguments(arguments)
    # A GPU that was asked for and is missing is a finding, and not a mistake in the arguments.
    device = arguments.device or shared.choose_device(None)
    ranks = shared.choose_ranks(arguments.ranks, torch.cuda.device_count() if device == "cuda" else 0)
    megabytes = shared.given(arguments, "megabytes", 64 if device == "cuda" else 8, maximum=_MAX_MEGABYTES)
    tokens = (megabytes << 20) // (_HIDDEN * torch.bfloat16.itemsize)
    window_bytes_for(ranks, ranks * _TOPK, _HIDDEN, _TOPK, tokens)
    values = shared.values_for(Options, arguments, device=device, ranks=ranks, tokens=tokens, calls=2, runs=3)
    return Options(**values, hidden=_HIDDEN, experts=ranks * _TOPK, topk=_TOPK, routing="uniform", seed=0)


def run(arguments: argparse.Namespace) -> int:
    """Returns the exit status."""
    launchers.join_job()
    options = _resolve(arguments)
    if under_torchrun():
        return _run_under_torchrun(options, processes.rank_from_torchrun(options))
    with processes.prepared_host(options) as (path, environment):
        address = StoreAddress(path, options.ranks, options.timeout)
        infos = processes.ranks_on_this_host(options)
        findings = _run_probes(options, infos, address, address.connect(), environment)
    return _print_report(options, findings)


def _step_timeout(options: Options) -> float:
    """A wait across nodes lasts up to 1.5 timeouts, and a driver can take long to load."""
    return 3 * options.timeout + 30


def _run_under_torchrun(options: Options, info: RankInfo) -> int:
    address, store, status = StoreAddress(None, options.ranks, options.timeout), None, None
    # If this fails, the probe's own attempt fails too, and reports the error.
    with contextlib.suppress(RuntimeError, KeyError, ValueError):
        store = address.connect(may_serve=info.rank == 0)
        store.put("present", info.rank, None)
    findings = _run_probes(options, [info], address, store, {})

    if store is not None:
        with contextlib.suppress(RuntimeError):
            store.put("findings", info.rank, findings[info.rank])
            # The probe's rendezvous has already waited a whole timeout for the other ranks.
            present = list(store.collect("present", range(options.ranks), 0))
            if info.rank == 0:
                status = _print_report(options, store.collect("findings", present, _step_timeout(options)))
                store.put("status", 0, status)
            elif 0 in present:
                status = store.collect("status", [0], 2 * _step_timeout(options)).get(0)
            # When one process fails, torchrun ends the others, and the store with them.
            store.put("exit", info.rank, None)
            store.collect("exit", present, _EXIT_SECONDS)
            time.sleep(MAX_POLL_SECONDS)
    return _print_report(options, findings) if status is None else status


def _print_report(options: Options, findings: dict[int, Findings]) -> int:
    result = summary.summarize(options, findings)
    print(json.dumps(result) if options.json else report.text(result), flush=True)
    return 0 if result["ok"] else 1


def _child(options: Options, info: RankInfo, address: StoreAddress, pipe: Connection) -> None:
    # Libraries print to standard output, which is for the report alone.
    os.dup2(2, 1)
    with contextlib.suppress(KeyboardInterrupt):
        RankChecks(options, info, address, pipe.send).run()


@dataclass
class Probe:
    rank: int
    process: BaseProcess
    pipe: Connection
    findings: Findings = field(default_factory=empty_findings)
    last_update: float = field(default_factory=time.monotonic)


def _run_probes(
    options: Options,
    infos: list[RankInfo],
    address: StoreAddress,
    store: RankStore | None,
    environment: dict[str, str],
) -> dict[int, Findings]:
    if infos[0].rank == 0:
        print(f"Checking {options.ranks} ranks on {options.device}.", file=sys.stderr, flush=True)
    probes = []
    for info in infos:
        ours, theirs = multiprocessing.Pipe(duplex=False)
        with theirs:
            process = processes.start(_child, environment, options, info, address, theirs)
        probes.append(Probe(info.rank, process, ours))
    monitor(probes, _step_timeout(options), store.abort if store else lambda: None)
    return {probe.rank: probe.findings for probe in probes}


def monitor(probes: list[Probe], step_timeout: float, on_failure: Callable[[], None]) -> None:
    """Receives each probe's findings until it exits. Kills one that is silent for `step_timeout` seconds."""
    waiting = list(probes)
    try:
        while waiting:
            ready = multiprocessing.connection.wait([each.pipe for each in waiting], min(step_timeout, 1))
            for probe in list(waiting):
                if probe.pipe in ready:
                    with contextlib.suppress(EOFError, OSError):
                        probe.findings, probe.last_update = probe.pipe.recv(), time.monotonic()
                        continue
                    probe.process.join(_EXIT_SECONDS)
                elif time.monotonic() - probe.last_update < step_timeout:
                    continue
                waiting.remove(probe)
                if (step := probe.findings["running"]) is not None:
                    probe.findings["failures"][step] = _cause_of_exit(probe.process.exitcode, step_timeout)
                    on_failure()
                probe.process.kill()
    finally:
        for probe in waiting:
            probe.process.kill()


def _cause_of_exit(exit_code: int | None, step_timeout: float) -> str:
    if exit_code is None:
        return f"the process made no progress for {step_timeout:g} s, and was ended; {_DEBUG_HINT}"
    if exit_code == -signal.SIGKILL:
        return "the process was killed; if memory ran out, lower --megabytes or --ranks"
    if exit_code < 0:
        return f"the process was ended by signal {-exit_code} ({signal.strsignal(-exit_code)}); {_DEBUG_HINT}"
    return f"the process exited with status {exit_code}; {_DEBUG_HINT}"
