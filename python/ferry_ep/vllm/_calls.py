"""The calls of one exchange, which all of a model's layers share: whole, or beside other work."""

import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from vllm.v1.worker.ubatching import dbo_enabled

import ferry_ep

from ._engine import logger


class Calls:
    def __init__(
        self, exchange: ferry_ep.Exchange, tokens_in_halves: int, direct_bytes: int, fault_tolerant: bool
    ) -> None:
        self.exchange, self.fault_tolerant = exchange, fault_tolerant
        self.overlap_sms = exchange.num_sms
        self.failure: ferry_ep.PeerError | None = None  # Until the ranks regroup.
        self.barrier: Callable[[], object] | None = None  # Precedes each call while the engine warms up.
        self._tokens_in_halves = tokens_in_halves
        self._pool = exchange.empty(direct_bytes, torch.uint8)
        device = self._pool.device
        self._stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None

    def run(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Makes a whole call, or a send half."""
        if self.barrier and not (self._stream is not None and torch.cuda.is_current_stream_capturing()):
            self.barrier()
        return self._guarded(call, *args, **kwargs)

    def _guarded(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        """Gives None for a failure, if the step must reach its end. vLLM then hears of it from `query_fault`.

        After an exception the other micro-batch, or the other workers of a tensor-parallel group that is to
        recover, would wait for this one for ever.
        """
        if not (self.fault_tolerant or dbo_enabled()):
            return call(*args, **kwargs)
        return self.noting_failure(call, *args, **kwargs)

    def noting_failure(self, call: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        if self.failure is not None:
            return None
        try:
            return call(*args, **kwargs)
        except ferry_ep.PeerError as error:
            logger.error("%s", error)
            self.failure = error.with_traceback(None)  # Its frames hold the step's tensors.
            return None

    def start(
        self, whole: Callable[..., Any], send: Callable[..., Any], tokens: int, *args: Any, **kwargs: Any
    ) -> Callable[[], Any]:
        """Starts a call whose largest batch has `tokens`. The result ends it, and can be called again.

        The rows of a small batch travel between its halves, with no SM held. Those of a large one would wait
        for the receive half, so it runs whole, on a stream of its own.
        """
        if tokens <= self._tokens_in_halves:
            pending = self.run(send, *args, **kwargs)
            return functools.cache(lambda: None if pending is None else self._guarded(pending.receive))
        if self._stream is None:
            result = self.run(whole, *args, **kwargs)
            return lambda: result
        # This wait also lets torch reuse the outputs of earlier calls on this stream.
        self._stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self._stream):
            result = self.run(whole, *args, **kwargs, num_sms=self.overlap_sms)
        done, inputs = self._stream.record_event(), [args, kwargs]

        def end() -> Any:
            if inputs:
                torch.cuda.current_stream().wait_event(done)
                inputs.clear()  # Only now may torch give their memory to other work.
            return result

        return end

    def direct_output(self, shape: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor | None:
        """Memory that a combine reads in place, if there is enough. Each layer gets the same."""
        size = math.prod(shape) * dtype.itemsize
        return self._pool[:size].view(dtype).view(shape) if size <= len(self._pool) else None
