"""Brings the plan of a balanced dispatch to the host, without waiting for the rows or holding them up."""

import functools
from typing import NamedTuple

import torch


class PlanLists(NamedTuple):
    slot_experts: list[list[int]]  # [rank][slot]
    counts: list[int]  # The rows in each slot of this rank.


@functools.cache
def _reading_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device, priority=-1)


class HostPlan:
    """It copies at the first `read`, on a stream of its own.

    On the dispatch's stream, the rows would wait for the copy engine, and for the host to queue the copies.
    """

    def __init__(self, slot_experts: torch.Tensor) -> None:
        self._tensors = [slot_experts]
        self._lists: PlanLists | None = None
        self._stream: torch.cuda.Stream | None = None
        self._planned = torch.cuda.Event() if slot_experts.is_cuda else None

    def before_planning(self, counts: torch.Tensor) -> None:
        """On the stream that will plan the dispatch, and fill `counts`."""
        self._tensors[1:] = [counts]
        if self._planned is not None:
            self._stream = torch.cuda.current_stream(counts.device)

    def after_planning(self) -> None:
        """Before the rows are queued. The GPU is idle meanwhile, so this does as little as it can."""
        if self._planned is not None:
            self._planned.record(self._stream)

    def read(self) -> PlanLists:
        if self._lists is None:
            self._lists = PlanLists(*(copy.tolist() for copy in self._copies()))
        return self._lists

    def _copies(self) -> list[torch.Tensor]:
        if self._planned is None:
            return [tensor.clone() for tensor in self._tensors]
        stream = _reading_stream(self._tensors[0].device)
        stream.wait_event(self._planned)
        with torch.cuda.stream(stream):
            copies = [tensor.to("cpu", non_blocking=True) for tensor in self._tensors]
        stream.record_event().synchronize()
        return copies
