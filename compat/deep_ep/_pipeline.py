"""Sends between the neighbours of a ring of pipeline stages, which DeepEP calls PP.

A send must return before its receive is called, and only its two ranks take part. Ferry's calls are
collective, and an NCCL send holds its stream until the peer receives. So the bytes go through host memory, on
a gloo group of their own. Each rank keeps a receive posted for every tensor that may be in flight, and
returns a receipt for each that it takes.

On a GPU each direction to each neighbour has a `StreamWorker`, so the stream waits and the host does not.
"""

import contextlib
import datetime
import functools
import itertools
import sys
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Final

import torch
import torch.distributed as dist

from ferry_ep import PeerError
from ferry_ep.backend import Backend, adapt_group, checks, watch

from . import _arguments, _captures
from ._arguments import at_least, public_call
from ._bytes import bytes_of
from ._sizes import PAGE_BYTES, TMA_BYTES, align
from ._stores import private_store
from ._stream_worker import StreamWorker
from .buffers.base import BufferBase

_HEADER_BYTES: Final = 16  # A message starts with its tensor's size, as int64.
_TENSOR_TAG: Final = 0
_RECEIPT_TAG: Final = 1


@dataclass
class _Message:
    memory: torch.Tensor
    work: Any = None  # Of gloo, until the message has been sent or has come.

    @property
    def size(self) -> torch.Tensor:
        return self.memory[:8].view(torch.int64)

    def wait(self) -> None:
        if self.work is not None:
            self.work.wait()
            self.work = None


class _Link:
    """The messages to and from one neighbour. `gloo` is None if that is this rank itself.

    One thread may send while another receives.
    """

    def __init__(self, gloo: Any, peer: int, max_bytes: int, in_flight: int, timeout: float) -> None:
        self._gloo, self.peer, self._max_bytes, self._in_flight = gloo, peer, max_bytes, in_flight
        self._timeout = timeout
        self.sent = self.received = 0
        self.failed = False
        self._sent_to_itself = threading.Condition()
        self._outgoing: deque[tuple[_Message, _Message]] = deque()  # Each with the receipt that is to come.
        # An older receipt has arrived, or the neighbour could not have sent the later tensors.
        self._receipts: deque[_Message] = deque(maxlen=in_flight)
        self._incoming: deque[_Message] = deque()
        for _ in range(in_flight):
            self._post_receive()

    def send(self, data: torch.Tensor) -> None:
        message = self._new_message(len(data))
        message.size.fill_(len(data))
        message.memory[_HEADER_BYTES:].copy_(data)
        self._post_send(message)
        self.sent += 1

    def receive(self, data: torch.Tensor) -> None:
        if self._gloo is None:
            with self._sent_to_itself:
                self._sent_to_itself.wait_for(lambda: self._incoming, self._timeout)
        if not self._incoming:
            raise RuntimeError("nothing was sent")
        message = self._incoming[0]
        message.wait()
        size = int(message.size)
        if len(data) > size:
            raise ValueError(
                f"the tensor has {len(data)} bytes, but rank {self.peer} sent {size}; pass as many"
            )
        data.copy_(message.memory[_HEADER_BYTES:][: len(data)])
        self._incoming.popleft()
        self.received += 1
        self._post_receive()
        self._send_receipt()

    def close(self) -> None:
        """Waits until the neighbour has taken all that was sent, since gloo discards what is on its way."""
        while self._outgoing and not self.failed:
            self._await_receipt()

    def _await_receipt(self) -> None:
        """It never waits for a send: gloo may not end that wait when the neighbour closes."""
        self._outgoing[0][1].wait()
        self._outgoing.popleft()

    def _send_receipt(self) -> None:
        if self._gloo is None:
            return
        receipt = self._new_message(0)
        with contextlib.suppress(RuntimeError):  # The neighbour has gone.
            receipt.work = self._gloo.send([receipt.memory.zero_()], self.peer, _RECEIPT_TAG)
            self._receipts.append(receipt)

    def _new_message(self, size: int) -> _Message:
        with torch.inference_mode(False):  # It may be written outside that mode.
            return _Message(torch.empty(_HEADER_BYTES + size, dtype=torch.uint8, device="cpu"))

    def _post_send(self, message: _Message) -> None:
        if self._gloo is None:
            with self._sent_to_itself:
                self._incoming.append(message)
                self._sent_to_itself.notify()
            return
        if len(self._outgoing) == self._in_flight:
            self._await_receipt()
        receipt = self._new_message(0)
        receipt.work = self._gloo.recv([receipt.memory], self.peer, _RECEIPT_TAG)
        message.work = self._gloo.send([message.memory], self.peer, _TENSOR_TAG)
        self._outgoing.append((message, receipt))

    def _post_receive(self) -> None:
        if self._gloo is None:
            return
        message = self._new_message(self._max_bytes)
        with contextlib.suppress(RuntimeError):  # The neighbour has gone. What it sent before still counts.
            message.work = self._gloo.recv([message.memory], self.peer, _TENSOR_TAG)
            self._incoming.append(message)


def _transfer(link: _Link, sends: bool, rank: int, data: torch.Tensor) -> None:
    try:
        (link.send if sends else link.receive)(data)
    except RuntimeError as error:
        link.failed = True
        action = "sending to" if sends else "receiving from"
        raise PeerError(f"rank {rank}: {action} rank {link.peer} failed: {error}", [link.peer]) from None


def _close(workers: list[StreamWorker], links: list[_Link]) -> None:
    if hasattr(sys, "last_value"):  # The program has crashed, and should not wait for its peers.
        return
    for close in [worker.close for worker in workers] + [link.close for link in links]:
        with contextlib.suppress(RuntimeError):
            close()


def has_streams(backend: Backend) -> bool:
    """A CPU rank has none, so its calls do the work themselves."""
    return backend.on_gpu


class Ring:
    def __init__(self, group: Any, backend: Backend, limits: tuple[int, int], timeout: float) -> None:
        """Collective. `limits` are the most bytes of a tensor, and the most tensors in flight."""
        rank, ranks, store = backend.rank, backend.ranks, private_store(group)
        gloo = (
            dist.ProcessGroupGloo(store, rank, ranks, datetime.timedelta(seconds=timeout))
            if ranks > 1
            else None
        )
        self.limits, self._backend = limits, backend
        self._neighbours = sorted({(rank - 1) % ranks, (rank + 1) % ranks})
        self._links = links = [_Link(gloo, peer, *limits, timeout) for peer in self._neighbours]
        self._workers: list[StreamWorker] = []
        self.close = weakref.finalize(self, _close, self._workers, links)
        self._moves: dict[tuple[int, bool], Callable[[torch.Tensor], None]] = {}
        for link, sends in itertools.product(links, (True, False)):
            move: Callable[[torch.Tensor], None] = functools.partial(_transfer, link, sends, rank)
            if has_streams(backend):
                self._workers.append(worker := StreamWorker(backend, move, limits[0], timeout))
                move = worker.read if sends else worker.fill
            self._moves[link.peer, sends] = move
        watch(self)
        _captures.check_before_replays(backend)

    def move(self, sends: bool, name: str, tensor: Any, rank: Any) -> None:
        """Sends or receives the tensor. `name` is that of its argument."""
        rank_name = "dst_rank_idx" if sends else "src_rank_idx"
        data = bytes_of(_arguments.contiguous(name, tensor, self._backend.device))
        if len(data) > self.limits[0]:
            raise ValueError(
                f"{name} has {len(data)} bytes, but num_max_tensor_bytes is {self.limits[0]}; raise that"
            )
        peer = checks.integer(rank_name, rank)
        if peer not in self._neighbours:
            choices = " or ".join(map(str, self._neighbours))
            raise ValueError(f"{rank_name} is {peer}; use a neighbour: {choices}")
        self.check()
        self._moves[peer, sends](data)

    def check(self) -> None:
        for worker in self._workers:
            worker.check()

    def can_serve(self, group: Any, limits: tuple[int, int]) -> bool:
        """Collective, once no call is queued. If it returns False, `close` has no tensor to wait for."""
        mine = [(link.sent - link.received, link.failed) for link in self._links]
        links = list(itertools.chain.from_iterable(adapt_group(group).all_gather(mine)))
        if any(failed for _, failed in links):  # gloo never opens such a link again.
            for link in self._links:
                link.failed = True
            return False
        if limits != self.limits and (unreceived := sum(count for count, _ in links)):
            raise ValueError(
                f"the limits change from {self.limits} to {limits}, but the ring has {unreceived} "
                "tensor(s) in flight, which would be lost; call pp_recv for them first"
            )
        return limits == self.limits


class RingBuffer(BufferBase):
    """What `ElasticBuffer` and `PPBuffer` share."""

    _ring: Ring | None = None

    def _open_ring(self, max_bytes: Any, in_flight: Any, alignment: int) -> None:
        limits = _limits(max_bytes, in_flight, alignment)
        self._require_equal(num_max_tensor_bytes=limits[0], num_max_inflight_tensors=limits[1])
        self._barrier(False, with_cpu_sync=True)
        if self._ring is not None and self._ring.can_serve(self.group, limits):
            return
        with self._closing_ring():
            self._ring = Ring(self.group, self._backend, limits, self._timeout)

    @contextlib.contextmanager
    def _closing_ring(self) -> Iterator[None]:
        """The block runs before a queued call's failure is raised, since the other ranks may wait in it."""
        ring, self._ring = self._ring, None
        if ring is not None:
            ring.close()
        yield
        if ring is not None:
            ring.check()

    def _move(self, sends: bool, name: str, tensor: Any, rank: Any) -> None:
        _ = self._backend  # It raises if the buffer was destroyed.
        if self._ring is None:
            raise ValueError("the pipeline has no limits yet; call pp_set_config first")
        self._ring.move(sends, name, tensor, rank)

    def _release(self) -> None:
        with self._closing_ring():
            super()._release()


class PipelineCalls(RingBuffer):
    @staticmethod
    @public_call
    def get_pp_buffer_size_hint(num_max_tensor_bytes: int, num_max_inflight_tensors: int) -> int:
        """DeepEP's figure: room to send to and to receive from both neighbours."""
        size, count = _limits(num_max_tensor_bytes, num_max_inflight_tensors, TMA_BYTES)
        return align(4 * size * count, PAGE_BYTES)

    @public_call
    def pp_set_config(self, num_max_tensor_bytes: int, num_max_inflight_tensors: int) -> None:
        """Collective."""
        self._open_ring(num_max_tensor_bytes, num_max_inflight_tensors, TMA_BYTES)

    @public_call
    def pp_send(self, t: torch.Tensor, dst_rank_idx: int, num_sms: int = 0) -> None:
        """On the current stream. It does not wait for the receive."""
        self._move(True, "t", t, dst_rank_idx)

    @public_call
    def pp_recv(self, t: torch.Tensor, src_rank_idx: int, num_sms: int = 0) -> None:
        self._move(False, "t", t, src_rank_idx)


def _limits(max_bytes: Any, in_flight: Any, alignment: int) -> tuple[int, int]:
    size = align(at_least("num_max_tensor_bytes", max_bytes, 1), alignment)
    return size, at_least("num_max_inflight_tensors", in_flight, 1)
