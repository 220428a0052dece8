"""Runs a blocking host function in the order of a stream, while the caller's thread goes on.

The stream writes a request into host memory, and then waits for the answer of a thread that polls for it.
Every request writes the same words, so a CUDA graph can hold it. The wait is a combine with a `ready` signal,
on an exchange of this rank alone. So it takes one SM, and ends after a timeout.

CUDA's own host functions would not do: they share one thread, so one that blocks holds up all others.
"""

import mmap
import threading
from collections.abc import Callable
from typing import Final

import torch
from torch._C._distributed_c10d import HashStore

from ferry_ep import Exchange
from ferry_ep.backend import Backend

from ._shared_memory import device_view
from ._stores import Subgroup

_NO_REQUEST: Final = -1  # In place of the request's size.
_NAN_BYTE: Final = 0xFF
_MIN_PAUSE_SECONDS: Final = 2e-5
_MAX_PAUSE_SECONDS: Final = 1e-3


class StreamWorker:
    def __init__(
        self, backend: Backend, work: Callable[[torch.Tensor], None], max_bytes: int, timeout: float
    ) -> None:
        """`work` reads or fills bytes in host memory. It must make no CUDA call, and end within `timeout`."""
        self._work = work
        self._error: Exception | None = None
        self._requests = self._answers = 0  # Outside graphs.
        self._captured = self._closed = False
        self._changed = threading.Condition()
        with torch.inference_mode(False):
            memory = torch.frombuffer(mmap.mmap(-1, mmap.PAGESIZE + max_bytes), dtype=torch.uint8)
            self._size, self._answered, self._timed_out = _words(memory)
            on_device = _words(device_view(memory, backend))
            self._size_on_device, self._answered_on_device, self._timed_out_on_device = on_device
            self._bytes = memory[mmap.PAGESIZE :]

            alone = Subgroup(HashStore(), [0], 0)
            self._exchange = Exchange(alone, 1, 4, 1, 1, backend.device, num_sms=1, timeout=2 * timeout)
            self._row, self._sum = torch.zeros(2, 1, 4, dtype=torch.float32, device=backend.device)
            ids = torch.zeros(1, 1, dtype=torch.int32, device=backend.device)
            self._route = self._exchange.dispatch(self._row, ids, capacity=1).route
            self._failed = self._exchange.status.view(torch.bool)[:1]

            # Loading a kernel later could wait for another worker's wait, so each runs once now.
            self._size_on_device.fill_(_NO_REQUEST)
            self._answered_on_device.fill_(1)
            self._await_answer()
            ids.new_zeros(64, dtype=torch.uint8).masked_fill_(self._failed, _NAN_BYTE)
            self._exchange.synchronize()
        self._thread = threading.Thread(target=self._serve, name="ferry-pipeline", daemon=True)
        self._thread.start()

    def read(self, data: torch.Tensor) -> None:
        """Queues `work` on a copy of these bytes."""
        self._bytes[: len(data)].copy_(data, non_blocking=True)
        self._request(len(data))

    def fill(self, data: torch.Tensor) -> None:
        """Queues `work`, and a copy of what it wrote. After a failure the bytes are those of NaN."""
        self._request(len(data))
        data.copy_(self._bytes[: len(data)], non_blocking=True)
        data.masked_fill_(self._failed, _NAN_BYTE)

    def check(self) -> None:
        """Raises what has failed since the last check. Until then it does not wait."""
        error, self._error = self._error, None
        if error is not None:
            raise error
        if not self._closed:
            self._exchange.check()

    def close(self) -> None:
        """Lets the queued requests end."""
        try:
            self._exchange.close()
        finally:
            with self._changed:
                self._closed = True
                self._changed.notify()
            self._thread.join()

    def _request(self, size: int) -> None:
        self._answered_on_device.fill_(0)
        self._size_on_device.fill_(size)
        with self._changed:
            self._captured |= self._exchange.backend.capturing()
            self._requests += 1
            self._changed.notify()
        self._await_answer()

    def _await_answer(self) -> None:
        self._exchange.combine(self._row, self._route, ready=self._answered_on_device, out=self._sum)
        self._timed_out_on_device.bitwise_or_(self._exchange.status)

    def _may_get_request(self) -> bool:
        """No one tells the thread of a replay, so after a capture it always polls."""
        return self._captured or self._requests > self._answers

    def _serve(self) -> None:
        pause = _MIN_PAUSE_SECONDS
        # After a timeout the stream no longer waits, and may overwrite the bytes of a request.
        while not self._closed and not self._timed_out:
            if (size := int(self._size)) != _NO_REQUEST:
                self._answer(size)
                pause = _MIN_PAUSE_SECONDS
                continue
            with self._changed:
                notified = self._closed or self._changed.wait(pause if self._may_get_request() else None)
            pause = _MIN_PAUSE_SECONDS if notified else min(2 * pause, _MAX_PAUSE_SECONDS)

    def _answer(self, size: int) -> None:
        self._size.fill_(_NO_REQUEST)
        try:
            self._work(self._bytes[:size])
        except Exception as error:
            self._bytes[:size].fill_(_NAN_BYTE)
            self._error = self._error or error
        with self._changed:  # The lock also orders the writes above before the answer.
            self._answers += 1
        self._answered.fill_(1)


def _words(memory: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The size of the request, whether it has been answered, and whether a wait has timed out."""
    return memory[:8].view(torch.int64), *memory[8:16].view(torch.int32).split(1)
