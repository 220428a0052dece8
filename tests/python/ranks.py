"""Runs a test's body in real processes, one per rank, joined by a gloo group."""

import contextlib
import datetime
import functools
import gc
import importlib
import inspect
import multiprocessing
import os
import time
import traceback
from dataclasses import dataclass

import pytest
import torch
import torch.distributed as dist

import ferry_ep

PATIENCE = 240
HAS_GPU = ferry_ep.built_with_cuda() and torch.cuda.device_count() > 0
NEEDS_GPU = pytest.mark.skipif(not HAS_GPU, reason="no GPU")
ONLY_ON_GPU = pytest.mark.parametrize("device", [pytest.param("cuda", marks=NEEDS_GPU)])
# The arguments of Python that start two ranks under torchrun, on loopback.
TORCHRUN = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--rdzv-backend=c10d"]
TORCHRUN += ["--rdzv-endpoint=127.0.0.1:0", "--local-addr=127.0.0.1"]


@dataclass
class Rank:
    index: int
    size: int
    device: torch.device
    provider: str | None = None

    @property
    def per_node(self):
        """Between them, the tests' groups get nodes of 1, 2, 3 and mixed sizes."""
        if self.provider is None:
            return self.size
        return min(2, self.size - 1) if self.provider == "tcp" else 3 if self.size > 3 else 1

    @property
    def on_gpu(self):
        return self.device.type == "cuda"

    def exchange(self, num_experts=4, hidden=512, topk=2, max_tokens=16, **options):
        if self.provider is not None:
            options = {"transport": f"libfabric:{self.provider}", "ranks_per_node": self.per_node} | options
        options = {"device": self.device, "timeout": 20, "group": dist.group.WORLD} | options
        return ferry_ep.Exchange(
            num_experts=num_experts, hidden=hidden, topk=topk, max_tokens=max_tokens, **options
        )

    def new_stream(self):
        """A context with a stream of its own, which starts after the work queued so far."""
        if not self.on_gpu:
            return contextlib.nullcontext()
        stream = torch.cuda.Stream(self.device)
        stream.wait_stream(torch.cuda.current_stream(self.device))
        return torch.cuda.stream(stream)

    def wait_for_device(self):
        if self.on_gpu:
            torch.cuda.synchronize(self.device)

    def delay(self, seconds):
        """Holds up the current stream, or on CPU this rank."""
        if self.on_gpu:
            torch.cuda._sleep(int(seconds * 1.5e9))
        else:
            time.sleep(seconds)


def _serve(pipe, index, size, device, store, environment):
    os.environ.update(environment, GLOO_SOCKET_IFNAME="lo")
    torch.set_num_threads(1)
    if device == "cuda":
        device = f"cuda:{index % torch.cuda.device_count()}"
        torch.cuda.set_device(device)
    dist.init_process_group("gloo", store, datetime.timedelta(seconds=PATIENCE / 4), size, index)
    while request := pipe.recv():
        module, name, provider, arguments = request
        try:
            getattr(importlib.import_module(module), name).body(
                Rank(index, size, torch.device(device), provider), **arguments
            )
            if device != "cpu":
                gc.collect()  # A graph that is collected during a later capture would break it.
            pipe.send(None)
        except BaseException:
            pipe.send(traceback.format_exc())
            return


class Pool:
    def __init__(self, size, device, folder, environment):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "ferry_ep", "pytest"])
        self.pipes, self.processes = [], []
        for index in range(size):
            ours, theirs = context.Pipe()
            arguments = (theirs, index, size, device, f"file://{folder}/store", environment)
            self.processes.append(context.Process(target=_serve, args=arguments, daemon=True))
            self.processes[-1].start()
            self.pipes.append(ours)
            theirs.close()

    def run(self, request):
        """Returns what went wrong on each rank where anything did."""
        for pipe in self.pipes:
            pipe.send(request)
        deadline, problems = time.monotonic() + PATIENCE, []
        for index, pipe in enumerate(self.pipes):
            try:
                problem = pipe.recv() if pipe.poll(max(0, deadline - time.monotonic())) else "no answer"
            except (EOFError, ConnectionResetError):
                self.processes[index].join(PATIENCE)
                problem = self.processes[index].exitcode and f"exit code {self.processes[index].exitcode}"
            if problem:
                problems.append(f"rank {index}: {problem}")
        return problems

    def close(self):
        for pipe, process in zip(self.pipes, self.processes, strict=True):
            if process.is_alive():
                with contextlib.suppress(OSError):
                    pipe.send(None)
        for process in self.processes:
            process.join(30)


def on_ranks(size, fresh=False, across=True):
    """Makes `body(rank, **parameters)` a test for each device, in one node and, if `across`, in several.

    `fresh` ranks serve that test alone.
    """

    def decorate(body):
        @functools.wraps(body)
        def test(device, pools, provider=None, **arguments):
            pool = pools.take(size, device, fresh)
            problems = pool.run((body.__module__, body.__name__, provider, arguments))
            pools.give_back(pool, size, device, reuse=not fresh and not problems)
            if problems:
                pytest.fail("\n".join(problems), pytrace=False)

        names = ["device", "pools", *list(inspect.signature(body).parameters)[1:]]
        names += ["provider"] if across and size > 1 else []
        test.__signature__ = inspect.Signature(
            [inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY) for name in names]
        )
        test.body = body
        return test

    return decorate
