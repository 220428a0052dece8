"""Hooks that keep the results of a failed step from reaching a client.

vLLM itself asks for faults only on the last stage of a data-parallel pipeline, and only when it samples.
"""

import functools
from collections.abc import Callable
from typing import Any, Protocol

import torch
from vllm.distributed import pp_transport
from vllm.v1.worker.gpu import async_utils

from .._watched import any_failed, raise_failures
from . import _seams
from ._pipeline import EarlierStages


class Failures(Protocol):
    """What a worker knows of its all-to-all."""

    @property
    def earlier_stages(self) -> EarlierStages: ...

    def query_fault(self) -> torch.Tensor:
        """A bool on the device, in stream order."""

    def raise_failure(self) -> None:
        """For the steps that have ended."""


class DropInFailures:
    """Those of the `deep_ep` package's buffers."""

    def __init__(self, worker: Any) -> None:
        self._worker = worker

    @functools.cached_property
    def earlier_stages(self) -> EarlierStages:
        return EarlierStages(self._worker.device)

    def query_fault(self) -> torch.Tensor:
        failed = any_failed()
        return self.earlier_stages.flag if failed is None else failed

    def raise_failure(self) -> None:
        raise_failures()
        self.earlier_stages.raise_failure()


def install(current: Callable[[], Failures | None]) -> None:
    def checked_output(get_output: Callable[[Any], Any], output: Any) -> Any:
        result = get_output(output)  # It has waited for the step.
        if failures := current():
            failures.raise_failure()
        return result

    def mark_and_send(send: Callable[..., None], tensors: Any, group: Any) -> None:
        if failures := current():
            failures.earlier_stages.mark(tensors, failures.query_fault())
        send(tensors, group)

    def receive_and_take_mark(receive: Callable[..., Any], group: Any) -> Any:
        received = receive(group)
        if failures := current():
            failures.earlier_stages.take_mark(received.tensors)
        return received

    def marking_transport(create: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
        transport = create(*args, **kwargs)
        if transport is not None:
            with _seams.VLLM.checked():
                _seams.wrap(transport, "send", mark_and_send)
                _seams.wrap(transport, "recv", receive_and_take_mark)
        return transport

    for output in (async_utils.AsyncOutput, async_utils.AsyncPoolingOutput):
        _seams.wrap(output, "get_output", checked_output)
    _seams.wrap(pp_transport, "create_pp_transport", marking_transport)
