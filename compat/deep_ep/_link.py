"""A buffer's connection to its peers: Ferry exchanges that take any shape, and new dispatches on them."""

import contextlib
import os
import threading
from typing import Any, Final

import torch

from ferry_ep import Error, _native, window_bytes_for
from ferry_ep._calls import Calls, Flight
from ferry_ep._group import Group
from ferry_ep._native import Output
from ferry_ep._requests import DispatchCall

from . import _sizes
from ._handles import Later
from ._routes import Received, Route

# vLLM and SGLang give up after 300 s. Across nodes a wait lasts up to 1.5 timeouts, and must end first.
_TIMEOUT_SECONDS: Final = 180.0
_MOST_EXPERTS: Final = 8192


def _node_size(*settings: str) -> int | None:
    for name in settings:
        if text := os.environ.get(name):
            if not text.isdecimal() or not 0 < int(text) < 1 << 31:
                raise ValueError(f'{name} is "{text}"; unset it, or use a number of ranks')
            return int(text)
    return None


def _row_bytes(*matrices: torch.Tensor | None) -> int:
    return sum(each.shape[1] * each.element_size() for each in matrices if each is not None)


def copied(call: DispatchCall) -> DispatchCall:
    fields: list[Any] = list(call)
    for index, field in enumerate(fields):
        if isinstance(field, torch.Tensor):
            fields[index] = field.clone(memory_format=torch.contiguous_format)
    return DispatchCall(*fields)


class _Awaited(Flight):
    """A dispatch whose counts go straight to host memory, so that reading them waits for no row."""

    __slots__ = ("counts", "planned", "queue")
    counts: torch.Tensor
    planned: torch.cuda.Event
    queue: torch.cuda.Stream

    def __call__(self, what: Output, rows: int, size: int) -> int:
        if what is Output.COUNTS:
            return self.counts.data_ptr()
        # Ferry asks for the rows after it has queued the plan, and before it queues their move.
        if what is Output.X:
            self.planned.record(self.queue)
        return super().__call__(what, rows, size)


def later(flight: Flight, what: Output, *shape: int, dtype: torch.dtype = torch.int32) -> Later:
    """An output of a masked dispatch, which lies in its block if that had room."""
    apart, memory, block = flight.made.get(what), flight.memory, flight.block

    def find() -> torch.Tensor:
        if apart is not None:
            return apart
        assert block is not None
        start, end = block.spot_of(what)
        return memory[0][start // 4 : end // 4]

    return Later(lambda: find().view(dtype).view(shape))


class Link:
    def __init__(
        self,
        peers: Group,
        asked_bytes: int,
        timeout: float | None = None,
        node_settings: tuple[str, ...] = (),
        auto_exclude: bool = False,
        default_timeout: float = _TIMEOUT_SECONDS,
    ) -> None:
        """Without a `timeout` it is FERRY_TIMEOUT, or else `default_timeout`."""
        self.peers, self.rank, self.ranks = peers, peers.rank, peers.size
        self.on_gpu = torch.cuda.is_available()
        self.device = (
            torch.device("cuda", torch.cuda.current_device()) if self.on_gpu else torch.device("cpu")
        )
        self._refuse_capture("construct the buffer before the capture")
        self._config = config = _native.Config()
        config.device, config.auto_exclude = str(self.device), auto_exclude
        config.timeout_seconds = _native.default_timeout(default_timeout) if timeout is None else timeout
        if (node_size := _node_size(*node_settings)) is not None:
            config.ranks_per_node = node_size

        gpu = torch.cuda.get_device_properties(self.device) if self.on_gpu else None
        asked, gpus = zip(*peers.all_gather((asked_bytes, gpu and str(gpu.uuid))), strict=True)
        config.window_bytes = _sizes.first_window(self.ranks, max(asked))
        self.first = self._latest = self._open()
        self._exchanges = [self.first]
        self._by_shape: dict[tuple[int, int, int], Calls] = {}
        native = self.first.native
        self.nodes, self.default_sms = native.nodes(), native.num_sms()
        self.cycles_per_ns = native.cycles_per_ns()
        self.across = max(self.nodes) > 0
        self.neighbours = [rank for rank, node in enumerate(self.nodes) if node == self.nodes[self.rank]]
        self.gpu_sms: int = 0 if gpu is None else gpu.multi_processor_count
        # A caller's count of SMs is meant for a GPU of its own. On a shared one it could block a peer's GEMM.
        shared = gpus.count(gpus[self.rank]) > 1
        self._most_sms = native.most_default_sms() if shared else self.gpu_sms
        self._lock = threading.Lock()
        self._block_bytes = 0
        if self.on_gpu:
            self._counts = torch.empty(_MOST_EXPERTS, dtype=torch.int32, device="cpu", pin_memory=True)
            self._planned = torch.cuda.Event()

    def close(self) -> None:
        for calls in self._exchanges:
            calls.close()

    def alone(self) -> "Link":
        """A link of this rank with itself."""
        link = Link(Group(0, 1, lambda mine: [mine]), self._config.window_bytes, self._config.timeout_seconds)
        self._exchanges.append(link.first)
        return link

    def as_current(self) -> contextlib.AbstractContextManager[object]:
        """Makes its GPU the current one, as a new thread needs."""
        return torch.cuda.device(self.device) if self.on_gpu else contextlib.nullcontext()

    def capturing(self) -> bool:
        return self.on_gpu and torch.cuda.is_current_stream_capturing()

    def sms(self, asked: int | None) -> int:
        """0 leaves the choice to Ferry."""
        return min(asked or 0, self._most_sms)

    def local_experts(self, experts: int) -> range:
        per_rank, rest = divmod(experts, self.ranks)
        if rest != 0:
            # Callers place such experts in different ways, so any guess would give some the wrong rows.
            raise ValueError(
                f"num_experts is {experts}, which {self.ranks} ranks cannot share equally; use a multiple of "
                f"{self.ranks}, with redundant experts if need be"
            )
        return range(self.rank * per_rank, (self.rank + 1) * per_rank)

    def dispatch(
        self,
        x: torch.Tensor,
        routing: torch.Tensor,
        experts: int,
        layout: str,
        *,
        scales: torch.Tensor | None = None,
        weights: torch.Tensor | None = None,
        side: torch.Tensor | None = None,
        capacity: int | None = None,
        **options: Any,
    ) -> Received:
        """`side` is a small matrix that travels row for row. `options` are fields of `DispatchCall`."""
        tokens, width = routing.shape
        is_map, local = routing.dtype is torch.bool, len(self.local_experts(experts))
        calls = self._fit(_row_bytes(x, scales, side), experts, 1 if is_map else width)
        cells = local if is_map else width
        second = side if scales is None else scales
        fields = (x, weights, second, routing, None, layout, capacity, local, cells)
        call = DispatchCall(*fields, zero_unused=False, num_experts=experts, **options)
        counts = None
        if capacity is None:
            flight, counts = self._await(calls, call)
        else:
            flight = calls.run(Flight(calls, call))
        rows = flight.made[Output.X].shape[-2]
        route = Route(
            calls, flight.plan, layout, tokens, width, rows, local, cells, routing.dtype is torch.int64
        )
        return route.received(flight, side, scales is None, counts)

    def dispatch_masked(
        self, call: DispatchCall, split: bool, wait_ns: torch.Tensor | None
    ) -> tuple[Flight, Route]:
        """A send half is the last to read the call's tensors, as upstream's is."""
        assert call.capacity is not None
        calls = self.fit_masked(call)
        if split and calls.reads_late(Flight(calls, call), call.capacity // self.ranks):
            call = copied(call)
        flight = Flight(calls, call)
        flight.memory.append(call.x.new_empty(self._block_bytes // 4, dtype=torch.int32))
        block = flight.block = _native.Block(flight.memory[0].data_ptr(), flight.memory[0].nbytes)
        flight.wait_ns = wait_ns
        calls.start(flight, split)
        self._block_bytes = block.needed_bytes()
        return flight, Route.masked(flight)

    def dispatch_nothing(self, call: DispatchCall) -> Flight:
        """The outputs of `dispatch_masked`, undefined, without a word to any peer."""
        assert call.capacity is not None
        flight, local = Flight(self.fit_masked(call), call), call.local_experts
        sizes = {Output.X: 0, Output.COUNTS: local * 4, Output.SOURCE_TOKENS: local * call.capacity * 4}
        sizes[Output.SOURCE_RANGES] = local * self.ranks * 8
        for what, given in ((Output.SCALES, call.quantize), (Output.WEIGHTS, call.weights)):
            if given is not None:
                sizes[what] = 0
        for what, size in sizes.items():
            flight(what, local * call.capacity, size)
        return flight

    def fit_masked(self, call: DispatchCall) -> Calls:
        assert call.routing is not None
        return self._fit(call.x.shape[1] * call.x.element_size(), call.num_experts, call.routing.shape[1])

    def all_to_all(self, rows: torch.Tensor) -> torch.Tensor:
        """Row r goes to rank r, with no host wait."""
        routing = torch.eye(self.ranks, dtype=torch.bool, device=self.device)
        return self.dispatch(rows, routing, self.ranks, "rank", capacity=self.ranks, num_sms=self.sms(1)).x

    def barrier(self) -> None:
        self.all_to_all(torch.zeros(self.ranks, 4, dtype=torch.float32, device=self.device))

    def check_host_wait(self) -> None:
        if self.capturing():
            raise ValueError(
                "this dispatch waits on the host, which a CUDA graph cannot capture; pass a handle, or "
                "num_worst_tokens, do_cpu_sync=False or non_blocking=True, whichever this buffer has"
            )

    def _await(self, calls: Calls, call: DispatchCall) -> tuple[Flight, list[int]]:
        if not self.on_gpu:
            flight = calls.run(Flight(calls, call))
            return flight, flight.made.pop(Output.COUNTS).tolist()
        self.check_host_wait()
        awaited = _Awaited(calls, call)
        awaited.counts, awaited.planned = self._counts, self._planned
        awaited.queue = torch.cuda.current_stream(self.device)
        with self._lock:
            calls.run(awaited)
            self._planned.synchronize()
            return awaited, self._counts[: call.local_experts].tolist()

    def _fit(self, row_bytes: int, experts: int, topk: int) -> Calls:
        """The exchange for a shape. All ranks pass the same shapes, so they grow together, unasked.

        A shape stays on its first exchange, where handles and graphs expect it.
        """
        calls = self._by_shape.get((row_bytes, experts, topk))
        if calls is not None:
            return calls
        config, shape = self._config, (self.ranks, experts, (row_bytes + 1) // 2, topk)
        window = window_bytes_for(*shape, 1)
        message = _native.message_bytes_for(*shape, 1) if self.across else 0
        if window > config.window_bytes or message > config.message_bytes:
            self._refuse_capture("this shape needs a larger buffer, so make the call once before the capture")
            if self._latest.native.excluded():
                raise Error("this shape needs a larger buffer, which takes all ranks; unmask them first")
            faster = _sizes.hint(self.ranks, shape[2], experts, topk)
            config.window_bytes = max(config.window_bytes, window, faster)
            config.message_bytes = max(config.message_bytes, message)
            self._latest = self._open()
            self._exchanges.append(self._latest)
            if config.auto_exclude:  # Survivors must wait for each other on the same exchange.
                self._by_shape.clear()
        calls = self._by_shape[row_bytes, experts, topk] = self._latest
        return calls

    def _open(self) -> Calls:
        return Calls(
            _native.Exchange(self.rank, self.ranks, self.peers.all_gather, self._config), self.device
        )

    def _refuse_capture(self, remedy: str) -> None:
        if self.capturing():
            raise Error(f"ranks cannot be connected during CUDA graph capture; {remedy}")


def alive(link: Link | None) -> Link:
    if link is None:
        raise Error("the buffer was destroyed; make a new one")
    return link
