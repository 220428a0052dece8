"""Processes that a test starts, kills and replaces, and the commands that it sends them."""

import contextlib
import ctypes
import datetime
import gc
import multiprocessing
import os
import resource
import time
import traceback
from pathlib import Path
from types import SimpleNamespace

import torch
import torch.distributed as dist

import ferry_ep
from ranks import PATIENCE

EXPERTS, HIDDEN, TOPK = 12, 64, 3


class Failed(Exception):
    """A command raised `error`."""

    def __init__(self, error, text):
        super().__init__(text)
        self.error = error


def _obey(pipe, device, environment, host):
    if host is not None:
        with Path(f"/proc/{host}/ns/net").open() as namespace:
            assert ctypes.CDLL(None).setns(namespace.fileno(), 0) == 0
    os.environ.update(environment)
    torch.set_num_threads(1)
    own = SimpleNamespace(device=device)
    while request := pipe.recv():
        command, arguments, options = request
        try:
            pipe.send((command(own, *arguments, **options), None))
        except Exception as error:
            pipe.send((error, traceback.format_exc()))


def _exit_when_idle(own):
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
    os._exit(1)


class Process:
    """`host` is a process whose network namespace this one enters."""

    def __init__(self, device, environment, host=None):
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["torch", "ferry_ep", "pytest"])
        self.device = device
        self.pipe, theirs = context.Pipe()
        self.process = context.Process(target=_obey, args=(theirs, device, environment, host), daemon=True)
        self.process.start()
        theirs.close()

    def start(self, command, *arguments, **options):
        self.pipe.send((command, arguments, options))
        return self

    def result(self):
        assert self.pipe.poll(PATIENCE), "no answer"
        value, trace = self.pipe.recv()
        if trace is not None:
            raise Failed(value, trace)
        return value

    def run(self, command, *arguments, **options):
        return self.start(command, *arguments, **options).result()

    def error(self):
        try:
            value = self.result()
        except Failed as failed:
            return failed.error
        raise AssertionError(f"the command returned {value!r}")

    def kill(self):
        # Under MPS, killing a process whose kernel runs can fail all the others.
        if self.device == "cuda" and self.process.is_alive():
            self.start(_exit_when_idle).process.join(PATIENCE)
        self.process.kill()
        self.process.join()
        self.pipe.close()


class Group(contextlib.AbstractContextManager):
    """The processes that hold ranks, by rank. `hosts` has the `host` of those that start on another."""

    def __init__(self, folder, size, device="cpu", environment=None, hosts=None, **options):
        self.device, self.started = device, []
        self.environment = {"FERRY_CONTROL_INTERFACE": "lo", "GLOO_SOCKET_IFNAME": "lo"} | (environment or {})
        self.members = {rank: self.new_process((hosts or {}).get(rank)) for rank in range(size)}
        for rank, member in self.members.items():
            member.start(construct, f"file://{folder}/store", rank, size, **options)
        self.results()

    def new_process(self, host=None):
        self.started.append(Process(self.device, self.environment, host))
        return self.started[-1]

    def start(self, command, *arguments, **options):
        for member in self.members.values():
            member.start(command, *arguments, **options)

    def results(self):
        return [member.result() for member in self.members.values()]

    def run(self, command, *arguments, **options):
        self.start(command, *arguments, **options)
        return self.results()

    def errors(self, command, *arguments, **options):
        self.start(command, *arguments, **options)
        return [member.error() for member in self.members.values()]

    def kill(self, *ranks):
        for rank in ranks:
            self.members.pop(rank).kill()
        self.run(call, "exclude", ranks)

    def invite(self, rank, inviter=None, host=None):
        """Returns a new process that has prepared, and waits to be included."""
        ticket = self.members[min(self.members) if inviter is None else inviter].run(call, "invite", rank)
        process = self.new_process(host).start(join, ticket)
        self.run(await_joining, rank)
        return process

    def include(self, processes, **options):
        """Takes processes by rank. Returns the longest pause of a member, in seconds."""
        pauses = self.run(timed_include, list(processes), **options)
        for rank, process in processes.items():
            assert process.result() == rank
        self.members |= processes
        return max(pauses)

    def __exit__(self, *error):
        for process in self.started:
            process.kill()


# The commands. Each takes its process's own state first.


def _choose_device(own, rank):
    if own.device == "cuda":
        torch.cuda.set_device(rank % torch.cuda.device_count())


def construct(own, store, rank, size, **options):
    _choose_device(own, rank)
    dist.init_process_group("gloo", store, datetime.timedelta(seconds=PATIENCE), size, rank)
    own.ex = ferry_ep.Exchange(None, EXPERTS, HIDDEN, TOPK, 32, own.device, **{"timeout": 30} | options)
    dist.barrier()
    dist.destroy_process_group()


def join(own, ticket, **options):
    _choose_device(own, ferry_ep._native.read_ticket(ticket).rank)
    own.ex = ferry_ep.Exchange.join(ticket, **options)
    return own.ex.rank


def call(own, method, *arguments, **options):
    return getattr(own.ex, method)(*arguments, **options)


def read(own, name):
    return getattr(own.ex, name)


def execute(own, code, **names):
    """Runs a block of the docs, and returns any ticket that it has."""
    names |= {"ferry_ep": ferry_ep, "ex": getattr(own, "ex", None)}
    exec(code, names)
    own.ex = names["ex"]
    return names.get("ticket")


def limit_windows(own, limited):
    """While `limited`, this process cannot make a larger window than it has."""
    most = resource.getrlimit(resource.RLIMIT_FSIZE)[1]
    resource.setrlimit(resource.RLIMIT_FSIZE, (own.ex.window_bytes if limited else most, most))


def await_joining(own, rank, present=True):
    for _ in range(PATIENCE * 500):
        if (rank in own.ex.joining) == present:
            return
        time.sleep(0.002)
    raise AssertionError(f"joining stays {own.ex.joining}")


def timed_include(own, ranks, **options):
    start = time.perf_counter()
    own.ex.include(ranks, **options)
    return time.perf_counter() - start


class Layer:
    """Expert `e` multiplies by `e + 1`. All values are small integers, so every order of a sum is exact."""

    def __init__(self, ex, device, seed, tokens):
        random = torch.Generator().manual_seed(seed * 1000 + ex.rank)
        self.ex, self.capacity = ex, len(ex.nodes) * tokens
        self.x = torch.randint(-8, 9, (tokens, HIDDEN), generator=random).float().to(device)
        self.ids = torch.rand(tokens, EXPERTS, generator=random).topk(TOPK).indices.to(device)
        self.weights = torch.randint(1, 5, (tokens, TOPK), generator=random).float().to(device)
        self.factors = torch.tensor(ex.local_experts, device=device) + 1.0

    def prefill(self):
        got = self.ex.dispatch(self.x, self.ids, self.weights)
        y = got.x * self.factors.repeat_interleave(got.counts)[:, None]
        return self.ex.combine(y, got.route, got.weights)

    def decode(self):
        got = self.ex.send_dispatch(self.x, self.ids, layout="masked", capacity=self.capacity).receive()
        y = got.x * self.factors[:, None, None]
        return self.ex.send_combine(y, got.route, self.weights, round_once=True).receive()

    def balanced(self):
        """Returns the output, and how many replicas this rank had."""
        got = self.ex.dispatch(self.x, self.ids, self.weights)
        factors = torch.cat([self.factors, self.ex.replicate(self.factors, got.route)])
        y = got.x * factors.repeat_interleave(got.counts)[:, None]
        return self.ex.combine(y, got.route, got.weights), (got.spare_experts >= 0).sum().item()

    def recover(self, recovery):
        got = recovery.dispatch(self.x, self.ids, capacity=self.capacity)
        return recovery.combine(got.x * self.factors[:, None, None], got.route, self.weights)

    def check(self, out, excluded):
        owners = self.ids // (EXPERTS // len(self.ex.nodes))
        present = ~torch.isin(owners, owners.new_tensor(excluded))
        assert torch.equal(out, self.x * (self.weights * (self.ids + 1) * present).sum(1, keepdim=True))


@torch.inference_mode()
def serve(own, seed, excluded=()):
    """Makes calls of both modes."""
    assert own.ex.excluded == sorted(excluded)
    large, small = Layer(own.ex, own.device, seed, 600), Layer(own.ex, own.device, seed, 8)
    large.check(large.prefill(), excluded)
    small.check(small.decode(), excluded)
    own.ex.synchronize()


@torch.inference_mode()
def serve_a_hot_expert(own):
    layer = Layer(own.ex, own.device, 0, 200)
    layer.ids[:, :2] = layer.ids.new_tensor([0, 1])
    out, replicas = layer.balanced()
    layer.check(out, own.ex.excluded)
    return replicas


def libfabric_major(own):
    return ctypes.CDLL("libfabric.so.1").fi_version() >> 16


class _HeapInfo(ctypes.Structure):
    """glibc's `mallinfo2`."""

    _fields_ = (("words", ctypes.c_size_t * 10),)


def resources(own):
    """Descriptors, threads, mappings of windows, bytes in use on the heap, and resident private bytes."""
    # Each number of rows is a form of call, and the caches keep thousands.
    own.ex._dispatches.clear()
    own.ex._combines.clear()
    gc.collect()
    libc = ctypes.CDLL(None)
    libc.malloc_trim(0)
    libc.mallinfo2.restype = _HeapInfo
    _, _, _, _, mapped, _, _, allocated, _, _ = libc.mallinfo2().words
    status = dict(line.split(":") for line in Path("/proc/self/status").read_text().splitlines())
    # A control message has a connection for a moment.
    descriptors = []
    for _ in range(10):
        descriptors.append(len(list(Path("/proc/self/fd").iterdir())))
        time.sleep(0.01)
    windows = Path("/proc/self/maps").read_text().count("ferry-window")
    return (
        min(descriptors),
        int(status["Threads"]),
        windows,
        mapped + allocated,
        int(status["RssAnon"].split()[0]) << 10,
    )


def set_step(own, step):
    own.ex.step = step


def serve_until_a_rank_fails(own):
    with contextlib.suppress(ferry_ep.PeerError):
        while True:
            serve(own, 0)


def wrap_in_recovery(own):
    own.recovery = ferry_ep.Recovery(own.ex)


def recover(own, seed, excluded, unmask=None):
    if not hasattr(own, "recovery"):
        wrap_in_recovery(own)
    if unmask is not None:
        own.recovery.update_mask(unmask, False)
    layer = Layer(own.ex, own.device, seed, 8)
    layer.check(layer.recover(own.recovery), excluded)
    masks = torch.empty(len(own.ex.nodes), dtype=torch.int32, device=own.device)
    own.recovery.query_masks(masks)
    assert masks.nonzero().flatten().tolist() == excluded


@torch.inference_mode()
def capture(own):
    own.layer, own.graph = Layer(own.ex, own.device, 0, 8), torch.cuda.CUDAGraph()
    own.layer.decode()
    own.ex.step = 0
    with torch.cuda.graph(own.graph):
        own.out = own.layer.decode()


def replay(own, excluded):
    own.graph.replay()
    torch.cuda.synchronize()
    own.layer.check(own.out, excluded)


def decode(own, excluded):
    layer = Layer(own.ex, own.device, 0, 8)
    with torch.inference_mode():
        layer.check(layer.decode(), excluded)


def describe_failure(own, ticket, **options):
    """Returns all that a log could hold of a failed join, with the variables of the package's frames."""
    try:
        ferry_ep.Exchange.join(ticket, **options)
    except (ValueError, ferry_ep.Error) as error:
        return "".join(traceback.TracebackException.from_exception(error, capture_locals=True).format())
    raise AssertionError("it joined")


def join_with_bytes(own, ticket):
    ferry_ep.Exchange.join(ticket.encode())
